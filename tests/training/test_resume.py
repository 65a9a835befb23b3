"""Resuming from a run directory that is intact, damaged, unreadable or incompatible."""

import errno
import hashlib
import json
import os
import shlex
import shutil
from pathlib import Path

import pytest
from orbax.checkpoint import v1 as ocp

import jaxdqn
from jaxdqn import UserError
from jaxdqn.config.flagfiles import parse_arguments
from jaxdqn.inference.model_io import find_checkpoint
from jaxdqn.storage import run_directory
from jaxdqn.storage.metrics import load_metrics
from jaxdqn.training.loop import run_training_loop
from tests import toy
from tests.training.fake_trainer import (
    FakeTrainer,
    list_checkpoint_names,
    list_logged_steps,
    read_weight,
    train_fake,
)


def assert_raises_without_changes(workdir, error_type, pattern, **changes):
    """Resumes `workdir`, and returns the error's message."""
    files = toy.read_files(workdir)
    with pytest.raises(error_type, match=pattern) as raised:
        train_fake(workdir, **{"total_steps": 100} | changes)
    assert toy.read_files(workdir) == files
    return str(raised.value)


def truncate_files(path):
    for file in [path] if path.is_file() else toy.read_files(path):
        os.truncate(file, file.stat().st_size // 2)


def test_finished_run_is_unchanged(fake_run):
    files = toy.read_files(fake_run)
    train_fake(fake_run)
    assert toy.read_files(fake_run) == files


def test_resume_restores_the_state(fake_run):
    train_fake(fake_run, total_steps=100)
    assert read_weight(find_checkpoint(fake_run, "latest")[0]) == 100
    assert [row["updates"] for row in load_metrics(fake_run)] == [2, 4, 6, 8, 10]
    launches = json.loads((fake_run / "run.json").read_text())["launches"]
    assert [launch["step"] for launch in launches] == [0, 80]
    assert not (fake_run / "superseded").exists()


@pytest.mark.parametrize(
    ("function_name", "error"),
    [
        ("load", TimeoutError("read timed out")),
        ("load", ValueError("UNAVAILABLE: connection reset")),
        ("load", ValueError("UNKNOWN: Error reading shard entry [os_error_code='5']")),
        ("metadata", RuntimeError("an I/O error that Orbax does not identify")),
    ],
)
def test_transient_read_error_stops_the_resume(fake_run, monkeypatch, function_name, error):
    errors, function = [error], getattr(ocp, function_name)

    def fail_once(*arguments):
        if errors:
            raise errors.pop()
        return function(*arguments)

    monkeypatch.setattr(ocp, function_name, fail_once)
    assert_raises_without_changes(fake_run, OSError, "cannot read")


@pytest.mark.parametrize("name", ["full-80/jaxdqn.json", "full-80/learner/state/manifest.ocdbt"])
def test_unreadable_file_stops_the_resume(fake_run, name):
    path = fake_run / "checkpoints" / name
    path.unlink()
    path.symlink_to(path)  # Every access fails with ELOOP, even for root.
    assert_raises_without_changes(fake_run, OSError, os.strerror(errno.ELOOP))


def test_read_only_directory_stops_the_resume(fake_run, monkeypatch):
    def open_read_only(path, mode="r", *arguments, open_path=Path.open, **options):
        if "r" not in mode:  # Permissions would not stop root.
            raise OSError(errno.EROFS, os.strerror(errno.EROFS), str(path))
        return open_path(path, mode, *arguments, **options)

    monkeypatch.setattr(Path, "open", open_read_only)
    assert_raises_without_changes(fake_run, OSError, "Read-only")


@pytest.mark.parametrize(
    ("damage", "name"),
    [
        (truncate_files, "jaxdqn.json"),
        (truncate_files, "agent"),
        (truncate_files, "replay-0"),
        (shutil.rmtree, "learner"),
        (shutil.rmtree, ""),
    ],
)
def test_resume_from_older_checkpoint_moves_later_results_aside(fake_run, capsys, damage, name):
    old_metrics = (fake_run / "metrics.jsonl").read_bytes()
    damage(fake_run / "checkpoints/full-80" / name)
    train_fake(fake_run, total_steps=60)

    superseded, stderr = fake_run / "superseded/resume-40-0", capsys.readouterr().err
    assert str(superseded) in stderr
    assert (superseded / "metrics.jsonl").read_bytes() == old_metrics
    assert read_weight(find_checkpoint(superseded / "snapshot-60", "best")[0]) == 60
    assert list_logged_steps(fake_run) == [20, 40, 60]
    expected = {"best-40", "full-40", "full-60", "snapshot-30"}
    assert set(list_checkpoint_names(fake_run)) - expected == ({"damaged-80-0"} if name else set())
    assert ("damaged-80-0" in stderr) == bool(name)


def test_uncommitted_checkpoint_keeps_its_agent_and_a_later_best_is_superseded(fake_run):
    train_fake(fake_run, FakeTrainer({100: 9.0}), total_steps=100, eval_every=20)
    (fake_run / "checkpoints/full-100/jaxdqn.json").unlink()
    train_fake(fake_run, total_steps=100, eval_every=20)
    superseded = fake_run / "superseded/resume-80-0"
    assert [path.name for path in (superseded / "full-100").iterdir()] == ["agent"]
    assert ocp.load(superseded / "full-100/agent")["params.weight"][0] == 100
    assert find_checkpoint(superseded / "best-100", "best")[0].notes["score"] == 9
    assert find_checkpoint(fake_run, "best")[0].step == 40


@pytest.mark.parametrize("line", [b'{"step": 2', b"\xff\x00\x00", b"[1]", b'{"loss": 1}'])
def test_invalid_metrics_line_is_moved_aside(fake_run, line):
    first, *others = (fake_run / "metrics.jsonl").read_bytes().splitlines()
    (fake_run / "metrics.jsonl").write_bytes(b"\n".join([first, line, *others, line]))
    train_fake(fake_run, total_steps=100)
    lines = (fake_run / "metrics.jsonl").read_text().splitlines()
    assert [json.loads(line)["step"] for line in lines] == [20, 40, 60, 80, 100]
    assert line in (fake_run / "superseded/resume-80-0/metrics.jsonl").read_bytes()


@pytest.mark.parametrize("name", ["run.json", "config.flags", "checkpoints/best-40/jaxdqn.json"])
def test_empty_file_does_not_block_a_resume(fake_run, name):
    (fake_run / name).write_text("")
    train_fake(fake_run, total_steps=100, eval_every=20)
    assert list_logged_steps(fake_run) == [20, 40, 60, 80, 100]
    assert json.loads((fake_run / "run.json").read_text())["launches"][-1]["step"] == 80
    assert find_checkpoint(fake_run, "best")[0].step == (100 if "best" in name else 40)


def test_missing_record_of_a_finished_run_is_rewritten(fake_run):
    (fake_run / "run.json").unlink()
    train_fake(fake_run)
    assert find_checkpoint(fake_run, "best")[0].step == 40


def test_newer_format_is_refused(fake_run):
    (fake_run / "run.json").write_text('{"format": 2}')
    assert_raises_without_changes(fake_run, UserError, "format 2")


def test_run_without_a_full_checkpoint_is_not_restarted(fake_run):
    shutil.rmtree(fake_run / "checkpoints/full-40")
    truncate_files(fake_run / "checkpoints/full-80/agent")
    assert_raises_without_changes(fake_run, UserError, "cannot resume.*full-80 is corrupt")
    shutil.rmtree(fake_run / "checkpoints/full-80")
    assert_raises_without_changes(fake_run, UserError, "cannot resume")


def test_run_without_results_restarts_with_other_flags(tmp_path):
    with pytest.raises(ZeroDivisionError):
        train_fake(tmp_path, FakeTrainer(on_advance=lambda _: 1 / 0))
    assert list_checkpoint_names(tmp_path) == ["full-0"]
    assert run_directory.load_stored_config(tmp_path) is None
    train_fake(tmp_path, seed=3, total_steps=10)
    assert find_checkpoint(tmp_path, 0)[1].seed == 3


@pytest.mark.parametrize("flags", [None, "", "--trainer=dqn\n--seed=9\n--workdir=other\n"])
def test_conflict_message_has_a_command_that_resumes(fake_run, flags):
    workdir = fake_run.rename(fake_run.with_name("my run"))
    if flags is not None:
        (workdir / "config.flags").write_text(flags)
    message = assert_raises_without_changes(
        workdir, UserError, r"--seed=3 \(it has 0\).*--game=Boxing", seed=3, game="Boxing"
    )
    arguments = shlex.split(message.rpartition(": jaxdqn")[2])
    run_training_loop(jaxdqn.Config(**parse_arguments(arguments).settings), FakeTrainer(), "", {})
    assert list_logged_steps(workdir)[-1] == 100


def test_config_flags_of_a_copy_does_not_name_the_original(fake_run, finished_fake_run):
    assert str(finished_fake_run) not in (fake_run / "config.flags").read_text()
    assert parse_arguments([f"--flagfile={fake_run}/config.flags"]).settings["workdir"] == str(
        fake_run
    )


def test_changed_extension_is_refused_and_the_kept_copy_resumes(tmp_path):
    extension, workdir = tmp_path / "mine.py", tmp_path / "run"
    extension.write_text("SCALE = 1\n")
    train_fake(workdir, extension=extension, total_steps=10)
    (launch,) = json.loads((workdir / "run.json").read_text())["launches"]
    assert launch["extension_sha256"] == hashlib.sha256(b"SCALE = 1\n").hexdigest()

    extension.write_text("SCALE = 2\n")
    message = assert_raises_without_changes(workdir, UserError, "differs", extension=extension)
    assert str(workdir / "extension.py") in message
    train_fake(workdir, extension=workdir / "extension.py", total_steps=20)
    assert list_logged_steps(workdir) == [10, 20]


def test_run_without_an_extension_hash_adopts_the_file(fake_run, tmp_path):
    (tmp_path / "mine.py").write_text("SCALE = 1\n")
    train_fake(fake_run, extension=tmp_path / "mine.py", total_steps=90)
    assert (fake_run / "extension.py").read_text() == "SCALE = 1\n"


def test_directory_with_other_content_is_refused(tmp_path):
    (tmp_path / "thesis.tex").write_text("mine")
    for workdir in (tmp_path, tmp_path / "thesis.tex"):
        with pytest.raises(UserError, match="not a run"):
            train_fake(workdir)
    assert toy.read_files(tmp_path) == {tmp_path / "thesis.tex": b"mine"}


def test_locked_directory_is_refused(fake_run):
    with run_directory.claim_directory(fake_run):
        assert_raises_without_changes(fake_run, UserError, "in use")
