"""A stand-in for Cloud Storage, backed by a local directory. Nothing leaves the machine."""

import io
import os
import shutil
import time
import uuid
from pathlib import Path

from etils.epath import backend, gpath
from fsspec.implementations.local import LocalFileSystem
from orbax.checkpoint import v1 as ocp

from jaxdqn.storage import buckets, locks

WRITE_INTERVAL_SECONDS = 0.1  # One second in Cloud Storage.


class HttpError(Exception):
    """Like gcsfs's exception of this name, it is not an `OSError`."""


class Upload(io.BytesIO):
    """An object appears, complete, when its writer closes it."""

    def __init__(self, bucket, url):
        self.bucket, self.url = bucket, url

    def close(self):
        if not self.closed:
            data = self.getvalue()
            super().close()
            self.bucket.store_object(self.url, data)


class FakeBucket(LocalFileSystem):
    """Has these behaviours of gcsfs.

    - There is no append, and a directory exists only while it has an object or a marker.
    - A directory's marker object is listed as an entry with the directory's own path.
    - A write soon after another to the same object fails with HTTP 429.
    - `is_failing(operation, url)` selects the requests that fail with HTTP 503.
    """

    cachable = False

    def __init__(self, root):
        super().__init__()
        self.root, self.markers, self.write_times, self.rejected_urls = root, set(), {}, []
        self.is_failing = lambda operation, url: False

    def get_local_path(self, url):
        return Path(os.fspath(url).replace("gs://", f"{self.root}/"))

    def check_request(self, operation, url):
        if self.is_failing(operation, os.fspath(url)):
            raise HttpError("Service Unavailable, 503")

    def store_object(self, url, data):
        self.check_request("write", url)
        path = self.get_local_path(url)
        if time.monotonic() - self.write_times.get(path, -1) < WRITE_INTERVAL_SECONDS:
            self.rejected_urls.append(url)
            raise HttpError("Rate limit exceeded for object mutations, 429")
        self.write_times[path] = time.monotonic()
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary_path = self.root / uuid.uuid4().hex
        temporary_path.write_bytes(data)
        temporary_path.replace(path)

    def open(self, url, mode):
        assert mode in ("rb", "wb"), f"a bucket cannot open {url} with mode {mode}"
        if mode == "wb":
            return Upload(self, url)
        self.check_request("read", url)
        return self.get_local_path(url).open("rb")

    def info(self, url):
        self.check_request("stat", url)
        path = self.get_local_path(url)
        if path.is_file():
            return {"type": "file"}
        if url in self.markers or any(files for _, _, files in os.walk(path)):
            return {"type": "directory"}
        raise FileNotFoundError(url)

    def exists(self, url):
        try:
            return bool(self.info(url))
        except FileNotFoundError:
            return False

    def isdir(self, url):
        return self.exists(url) and self.info(url)["type"] == "directory"

    def listdir(self, url, detail):
        self.check_request("list", url)
        self.info(url)
        urls = [f"{url}/{path.name}" for path in self.get_local_path(url).glob("*")]
        return [*filter(self.exists, urls), *self.markers & {url}]

    def makedirs(self, *_, **__):
        pass

    mkdir = makedirs

    def rm(self, url, recursive):
        self.check_request("delete", url)
        (shutil.rmtree if recursive else os.unlink)(self.get_local_path(url))

    def rename(self, source, destination, recursive):
        self.get_local_path(source).rename(self.get_local_path(destination))


def install_fake_bucket(root, monkeypatch):
    """Redirects gs:// to `root` for epath and Orbax, and returns the `FakeBucket`."""
    bucket = FakeBucket(root)
    root.mkdir()

    def redirect(operation, function):
        def call(url, *arguments):
            bucket.check_request(operation, url)
            result = function(bucket.get_local_path(url), *arguments)
            if operation == "write":
                written = bucket.get_local_path(url).rglob("*")
                bucket.write_times |= dict.fromkeys(written, time.monotonic())
            return result

        return call

    monkeypatch.setattr(gpath, "_is_tf_installed", lambda: False)
    monkeypatch.setattr(backend.fsspec_backend, "fs", lambda url: bucket)
    for name, operation in {"save": "write", "load": "read", "metadata": "read"}.items():
        monkeypatch.setattr(ocp, name, redirect(operation, getattr(ocp, name)))
    monkeypatch.setattr(buckets, "MIN_WRITE_INTERVAL_SECONDS", WRITE_INTERVAL_SECONDS)
    monkeypatch.setattr(locks, "LEASE_RENEWAL_SECONDS", 2 * WRITE_INTERVAL_SECONDS)
    return bucket
