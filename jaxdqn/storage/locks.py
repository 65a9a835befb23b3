"""Locks between processes, which are released when the holder dies.

A lock is the file system's own where it has them. In a bucket, and on a file system without
locks, it is a lease file that the holder rewrites periodically.
"""

import contextlib
import errno
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path

import filelock

from jaxdqn.config.parsers import is_bucket_path
from jaxdqn.errors import UserError
from jaxdqn.runtime.console import log_message

LEASE_RENEWAL_SECONDS = 5.0
_RENEWALS_UNTIL_EXPIRY = 4
_POLLS_PER_RENEWAL = 5
_UNSUPPORTED_ERRNOS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


class LockUnavailableError(UserError):
    """Another process holds the lock, and the caller has stopped waiting or lost its lease."""

    def __init__(self, path: Path) -> None:
        super().__init__(
            f"{path.parent} is in use by another process, which holds {path.name}; "
            "stop that process or use another directory"
        )


@contextlib.contextmanager
def hold_lock(
    path: Path, cancel_check: Callable[[], bool] | None = None, *, blocking: bool = True
) -> Iterator[Callable[[], None]]:
    """Holds an exclusive lock for the duration of a `with` block.

    Args:
        path: The lock file, in an existing directory. The lease of NAME.lock is NAME.lease.
        cancel_check: Polled during the wait, which ends when it returns True.
        blocking: Whether to wait for a holder that is alive.

    Yields:
        A function that raises `LockUnavailableError` if another process has taken over the lease.

    Raises:
        LockUnavailableError: The wait was cancelled, or the lock is held and `blocking` is False.
    """
    if lock := _acquire_file_lock(path, cancel_check, blocking):
        try:
            yield lambda: None
        finally:
            lock.release()
    else:
        lease = _Lease(path.with_name(f"{path.name.removesuffix('.lock')}.lease"))
        lease.acquire(cancel_check, blocking)
        try:
            yield lease.check_ownership
        finally:
            lease.release()


def _acquire_file_lock(
    path: Path, cancel_check: Callable[[], bool] | None, blocking: bool
) -> filelock.BaseFileLock | None:
    """Returns the acquired lock, or None if the file system has no locks."""
    if is_bucket_path(path):
        return None
    lock = filelock.FileLock(path, fallback_to_soft=False)
    try:
        lock.acquire(blocking=blocking, cancel_check=cancel_check)
    except filelock.Timeout:
        raise LockUnavailableError(path) from None
    except OSError as error:
        if error.errno not in _UNSUPPORTED_ERRNOS:
            raise
        return None
    return lock


class _Lease:
    """A file that its holder keeps rewriting. It expires when unchanged, so clocks may differ."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._holder_id = uuid.uuid4().hex
        self._released = threading.Event()
        # On such file systems, a read during a replacement can find a missing or partial file.
        self._file_mutex = threading.Lock()
        self._renewal_thread = threading.Thread(target=self._renew_periodically, daemon=True)

    def acquire(self, cancel_check: Callable[[], bool] | None, blocking: bool) -> None:
        while True:
            self._wait_until_free(cancel_check, blocking)
            self._write_content()
            # Of several processes that write at the same time, the last one holds the lease.
            time.sleep(LEASE_RENEWAL_SECONDS / _POLLS_PER_RENEWAL)
            if self._is_owned():
                self._renewal_thread.start()
                return
            if not blocking:
                raise LockUnavailableError(self._path)

    def release(self) -> None:
        self._released.set()
        self._renewal_thread.join()
        with contextlib.suppress(OSError):  # A lease that cannot be deleted expires.
            if self._is_owned():
                self._path.unlink()

    def check_ownership(self) -> None:
        if not self._is_owned():
            raise LockUnavailableError(self._path)

    def _wait_until_free(self, cancel_check: Callable[[], bool] | None, blocking: bool) -> None:
        content, unchanged_polls = self._read_content(), 0
        if content and not blocking:
            log_message(f"Waiting for {self._path} to be renewed or to expire")
        while content and unchanged_polls < _RENEWALS_UNTIL_EXPIRY * _POLLS_PER_RENEWAL:
            if cancel_check and cancel_check():
                raise LockUnavailableError(self._path)
            time.sleep(LEASE_RENEWAL_SECONDS / _POLLS_PER_RENEWAL)
            previous, content = content, self._read_content()
            if not content:  # Released, unless a renewal is replacing the file.
                time.sleep(LEASE_RENEWAL_SECONDS / _POLLS_PER_RENEWAL)
                content = self._read_content()
            unchanged_polls = unchanged_polls + 1 if content == previous else 0
            if content not in (previous, "") and not blocking:
                raise LockUnavailableError(self._path)

    def _renew_periodically(self) -> None:
        while not self._released.wait(LEASE_RENEWAL_SECONDS):
            with contextlib.suppress(OSError):  # The next renewal is the retry.
                if self._is_owned():
                    self._write_content()

    def _is_owned(self) -> bool:
        return self._read_content().startswith(self._holder_id)

    def _read_content(self) -> str:
        try:
            with self._file_mutex:
                return self._path.read_bytes().decode(errors="replace")
        except FileNotFoundError:
            return ""

    def _write_content(self) -> None:
        # In place: contenders would share the temporary file of an atomic replacement.
        with self._file_mutex:
            self._path.write_bytes(f"{self._holder_id} {time.monotonic()}\n".encode())
