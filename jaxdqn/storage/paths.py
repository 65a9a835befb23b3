"""File operations that work both on a file system and in a Cloud Storage bucket.

Every failure is an `OSError`. The predicates of `pathlib` and `fsspec` return False when a read
fails, so a caller that deletes or overwrites on their answer must use the ones here.
"""

import contextlib
import os
import stat
from pathlib import Path
from typing import Any, cast

from etils import epath

from jaxdqn.config.parsers import is_bucket_path
from jaxdqn.storage.buckets import make_bucket_path

_NOT_FOUND = (FileNotFoundError, NotADirectoryError)


def parse_path(path: str | os.PathLike[str]) -> Path:
    """Returns a path object for a local path or a gs:// URL."""
    return cast(Path, make_bucket_path(path)) if is_bucket_path(path) else Path(path).expanduser()


def resolve_path(path: Path) -> Path:
    """Returns the absolute form of `path`."""
    return path if is_bucket_path(path) else path.resolve()


def is_file(path: Path) -> bool:
    """Returns whether `path` is a file, and raises `OSError` if that cannot be determined."""
    try:
        status: Any = path.stat()
    except _NOT_FOUND:
        return False
    return not (status.is_directory if is_bucket_path(path) else stat.S_ISDIR(status.st_mode))


def list_directory(directory: Path) -> list[Path]:
    """Returns the sorted entries of `directory`, or none if it does not exist."""
    try:
        entries = sorted(directory.iterdir())
    except _NOT_FOUND:
        return []
    # gcsfs lists the marker object of a directory as an entry with the directory's own name.
    if is_bucket_path(directory) and (marker := directory / directory.name) in entries:
        try:
            marker.stat()
        except FileNotFoundError:
            entries.remove(marker)
    return entries


def read_optional_bytes(path: Path) -> bytes:
    """Returns the content of a file, or b"" if it does not exist."""
    try:
        return path.read_bytes()
    except _NOT_FOUND:
        return b""


def copy_tree(source: Path, destination: Path) -> None:
    """Copies a file or a directory to a new path on a file system."""
    if is_file(source):
        destination.write_bytes(source.read_bytes())
        return
    destination.mkdir()
    for entry in list_directory(source):
        copy_tree(entry, destination / entry.name)


def remove_directory(directory: Path) -> None:
    """Deletes `directory` and its contents, if it exists."""
    path: Any = directory if is_bucket_path(directory) else epath.Path(directory)
    path.rmtree(missing_ok=True)


def get_temporary_name(name: str) -> str:
    """Returns the name under which `write_bytes_atomic` prepares the file `name`."""
    return f".{name}.draft"


def write_bytes_atomic(path: Path, data: bytes) -> None:
    """Replaces a file, so that a crash leaves either the old content or the new."""
    if is_bucket_path(path):
        path.write_bytes(data)
        return
    temporary_path = path.with_name(get_temporary_name(path.name))
    try:
        with temporary_path.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    except OSError:
        with contextlib.suppress(OSError):
            temporary_path.unlink()
        raise


def write_text_atomic(path: Path, text: str) -> None:
    """`write_bytes_atomic` for UTF-8 text."""
    write_bytes_atomic(path, text.encode())
