import concurrent.futures
import errno
import threading
import time
from pathlib import Path

import filelock
import pytest

from jaxdqn.storage import locks
from jaxdqn.storage.locks import LockUnavailableError, hold_lock


@pytest.fixture
def lease_path(tmp_path, monkeypatch):
    """The lease of job.lock, on a file system that poll_results ENOLCK."""

    def raise_enolck(*_, **__):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(filelock.FileLock, "acquire", raise_enolck)
    monkeypatch.setattr(locks, "LEASE_RENEWAL_SECONDS", 0.25)
    return tmp_path / "job.lease"


@pytest.fixture(params=["file_lock", "lease"])
def lock_path(request, tmp_path):
    if request.param == "lease":
        request.getfixturevalue("lease_path")
    return tmp_path / "job.lock"


def test_nonblocking_acquisition_raises_while_held(lock_path):
    with hold_lock(lock_path) as check_ownership:
        with pytest.raises(LockUnavailableError), hold_lock(lock_path, blocking=False):
            pass
        check_ownership()
    with hold_lock(lock_path, blocking=False) as check_ownership:
        check_ownership()


def test_cancel_check_ends_the_wait(lock_path):
    poll_results = iter([False, False, True])

    def wait_for_lock():
        with hold_lock(lock_path, lambda: next(poll_results)):
            pass

    with hold_lock(lock_path), concurrent.futures.ThreadPoolExecutor(1) as executor:
        assert isinstance(executor.submit(wait_for_lock).exception(), LockUnavailableError)
    assert next(poll_results, None) is None


def test_blocking_holders_exclude_each_other(lock_path):
    events = []

    def record_critical_section(_):
        with hold_lock(lock_path):
            events.append("enter")
            time.sleep(0.1)
            events.append("exit")

    with concurrent.futures.ThreadPoolExecutor(3) as executor:
        list(executor.map(record_critical_section, range(3)))
    assert events == ["enter", "exit"] * 3


def test_expired_lease_is_taken_over(lease_path):
    lease_path.write_text("dead holder")
    with hold_lock(lease_path.with_suffix(".lock"), blocking=False):
        assert lease_path.read_text() != "dead holder"
    assert not lease_path.exists()


def test_lease_check_raises_after_takeover(lease_path):
    with hold_lock(lease_path.with_suffix(".lock")) as check_ownership:
        lease_path.write_text("other holder")
        with pytest.raises(LockUnavailableError):
            check_ownership()
    assert lease_path.read_text() == "other holder"


def test_lease_check_waits_for_its_own_renewal(lease_path, monkeypatch):
    renewing = threading.Event()

    def write_slowly(path, data):
        path.write_text("")
        renewing.set()
        time.sleep(0.1)
        path.write_text(data.decode())

    with hold_lock(lease_path.with_suffix(".lock")) as check_ownership:
        monkeypatch.setattr(Path, "write_bytes", write_slowly)
        assert renewing.wait(60)
        check_ownership()
