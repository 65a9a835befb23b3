import json
import shlex
import threading

import pytest

import jaxdqn
from jaxdqn.config.flagfiles import parse_arguments
from jaxdqn.inference.model_io import find_checkpoint
from jaxdqn.main import main
from jaxdqn.storage import paths
from jaxdqn.storage.locks import hold_lock
from jaxdqn.training.loop import run_training_loop
from tests import toy
from tests.bucket import install_fake_bucket
from tests.training.fake_trainer import (
    FakeTrainer,
    list_checkpoint_names,
    list_logged_steps,
    read_weight,
    train_fake,
)

URL = "gs://bucket/run"


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    bucket = install_fake_bucket(tmp_path / "cloud", monkeypatch)
    yield bucket
    assert bucket.rejected_urls == []
    assert [path.name for path in tmp_path.iterdir()] == ["cloud"]


def test_commands_train_and_evaluate_in_a_bucket(bucket, capsys):
    assert main(toy.make_flags(workdir=URL, total_steps=8)) == 0
    assert main(["evaluate", f"--workdir={URL}", "--eval_episodes=2"]) == 0
    assert json.loads(capsys.readouterr().out)["lengths"] == [30, 30]


def test_killed_run_resumes(bucket):
    train_fake(URL, checkpoint_every=40, snapshot_every=60)
    directory = bucket.get_local_path(URL)
    # What a kill during the last save leaves behind.
    (directory / "checkpoints/full-80/jaxdqn.json").unlink()
    (directory / ".lease").write_text("dead holder")

    train_fake(URL, total_steps=100)
    assert list_logged_steps(URL) == [20, 40, 60, 80, 100]
    assert list_checkpoint_names(URL) == ["full-100", "full-40"]
    snapshot, _ = find_checkpoint(f"{URL}/superseded/resume-40-0/snapshot-60", "best")
    assert read_weight(snapshot) == 60
    assert len(list(directory.glob("tensorboard/*"))) == 1 and not (directory / ".lease").exists()


def test_directory_marker_is_not_foreign_content(bucket):
    bucket.markers |= {URL, f"{URL}/checkpoints"}
    train_fake(URL, total_steps=10)
    assert list_checkpoint_names(URL) == ["full-0", "full-10"]


def test_entry_with_the_name_of_its_directory_is_foreign_content(bucket):
    bucket.store_object(f"{URL}/run", b"mine")
    with pytest.raises(jaxdqn.UserError, match="not a run"):
        train_fake(URL)


def test_frequent_saves_obey_the_write_rate_limit(bucket):
    train_fake(URL, total_steps=40, log_every=10, eval_every=10, snapshot_every=10)
    assert list_logged_steps(URL) == [10, 20, 30, 40]


def test_lease_renewal_continues_after_an_http_error(bucket):
    has_renewed, write_count = threading.Event(), 0

    def fail_first_renewal(operation, url):
        nonlocal write_count
        write_count += operation == "write"
        if write_count == 3:
            has_renewed.set()
        return operation == "write" and write_count == 2

    bucket.is_failing = fail_first_renewal
    with hold_lock(paths.parse_path(URL) / ".lock"):
        assert has_renewed.wait(60)


def test_http_error_during_a_resume_is_an_os_error_and_changes_nothing(bucket):
    train_fake(URL, total_steps=20)
    files = toy.read_files(bucket.root)
    requests = [
        ("list", "checkpoints"),
        ("stat", "full-20/jaxdqn.json"),
        ("read", "metrics.jsonl"),
        ("read", "full-20/agent"),
        ("write", "run.json"),
    ]
    for request in requests:
        bucket.is_failing = lambda operation, url, request=request: (
            operation == request[0] and url.endswith(request[1])
        )
        with pytest.raises(OSError):
            train_fake(URL)
        assert toy.read_files(bucket.root) == files, request


def test_http_error_during_a_save_is_an_os_error(bucket):
    bucket.is_failing = lambda operation, url: url.endswith("full-80/learner")
    with pytest.raises(OSError, match="503"):
        train_fake(URL)
    assert list_checkpoint_names(URL) == ["full-0"]


def test_tensorboard_upload_failure_prevents_no_checkpoint(bucket):
    bucket.is_failing = lambda operation, url: "tfevents" in url
    train_fake(URL, total_steps=20)
    assert list_checkpoint_names(URL) == ["full-0", "full-20"]


def test_conflict_message_has_a_command_that_resumes(bucket):
    train_fake(URL, total_steps=10, seed=1)
    with pytest.raises(jaxdqn.UserError, match="--seed") as raised:
        train_fake(URL, total_steps=20)
    arguments = shlex.split(str(raised.value).rpartition(": jaxdqn")[2])
    run_training_loop(jaxdqn.Config(**parse_arguments(arguments).settings), FakeTrainer(), "", {})
    assert list_logged_steps(URL) == [10, 20]
