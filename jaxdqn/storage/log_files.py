"""Append-only files, on a file system or in a bucket."""

import math
import os
import time
from pathlib import Path

from jaxdqn.config.parsers import is_bucket_path
from jaxdqn.storage import paths

_BUCKET_FLUSH_INTERVAL_SECONDS = 10


class LogFile:
    """Buffers appended data. The first flush replaces the file, as does every flush in a bucket."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._content = bytearray()
        self._stored_size: int | None = None  # None before the first write and after a failed one.
        self._flush_time = -math.inf

    def append(self, data: bytes) -> None:
        self._content += data

    def is_flush_due(self) -> bool:
        """Returns False for some seconds after each upload to a bucket."""
        elapsed_seconds = time.monotonic() - self._flush_time
        return not is_bucket_path(self._path) or elapsed_seconds >= _BUCKET_FLUSH_INTERVAL_SECONDS

    def flush(self, *, sync: bool = False) -> None:
        """Writes the buffered data. With `sync`, it also survives a power loss."""
        in_bucket = is_bucket_path(self._path)
        if self._stored_size == len(self._content) and (in_bucket or not sync):
            return
        stored_size, self._stored_size = self._stored_size, None
        self._flush_time = time.monotonic()
        if stored_size is None or in_bucket:
            paths.write_bytes_atomic(self._path, bytes(self._content))
        else:
            with self._path.open("ab") as file:
                file.write(self._content[stored_size:])
                if sync:
                    file.flush()
                    os.fsync(file.fileno())
        self._stored_size = len(self._content)
