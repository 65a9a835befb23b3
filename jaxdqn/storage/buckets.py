"""Paths in Cloud Storage, which has no append, no locks and a write rate limit for each object."""

import functools
import os
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from etils.epath.gpath import PosixGPath

# Cloud Storage rejects more than one write a second to the same object.
MIN_WRITE_INTERVAL_SECONDS = 1.0

_last_write_times: dict[str, float] = {}
_last_write_times_mutex = threading.Lock()


def _convert_errors(method: Callable[..., Any]) -> Callable[..., Any]:
    """gcsfs raises `HttpError`, and errors of aiohttp and google.auth: none is an `OSError`."""

    @functools.wraps(method)
    def call(path: Any, *arguments: Any, **options: Any) -> Any:
        try:
            return method(path, *arguments, **options)
        except (OSError, MemoryError):
            raise
        except Exception as error:
            raise OSError(f"{path}: {type(error).__name__}: {error}") from error

    return call


class _BucketPath(PosixGPath):
    """A gs:// path whose failures are all `OSError`, and whose writes obey the rate limit."""

    exists = _convert_errors(PosixGPath.exists)
    is_dir = _convert_errors(PosixGPath.is_dir)
    mkdir = _convert_errors(PosixGPath.mkdir)
    read_bytes = _convert_errors(PosixGPath.read_bytes)
    rename = _convert_errors(PosixGPath.rename)
    rmtree = _convert_errors(PosixGPath.rmtree)
    stat = _convert_errors(PosixGPath.stat)
    unlink = _convert_errors(PosixGPath.unlink)

    @_convert_errors
    def iterdir(self) -> Iterator[Any]:
        return iter(list(super().iterdir()))

    @_convert_errors
    def write_bytes(self, data: bytes) -> Any:
        if (last_time := _last_write_times.get(str(self))) is not None:
            time.sleep(max(0, last_time + MIN_WRITE_INTERVAL_SECONDS - time.monotonic()))
        try:
            return super().write_bytes(data)
        finally:
            _record_write(str(self))


def _record_write(url: str) -> None:
    with _last_write_times_mutex:
        now = time.monotonic()
        for other_url, write_time in list(_last_write_times.items()):
            if now - write_time > MIN_WRITE_INTERVAL_SECONDS:
                del _last_write_times[other_url]
        _last_write_times[url] = now


def make_bucket_path(url: str | os.PathLike[str]) -> Any:
    """Returns an object with the interface of `pathlib.Path` for a gs:// URL."""
    import fsspec  # Local runs do not wait for this import.

    # Other hosts and Orbax write to the bucket too, so a cached listing would be stale.
    fsspec.config.conf.setdefault("gcs", {})["use_listings_cache"] = False
    return _BucketPath(os.fspath(url))
