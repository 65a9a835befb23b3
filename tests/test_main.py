"""The command line under signals and a full disk."""

import os
import resource
import shutil
import signal
import threading

import pytest

import jaxdqn
from jaxdqn.main import main
from jaxdqn.storage.checkpoints import CheckpointManager
from jaxdqn.storage.metrics import load_metrics
from tests import toy


def write_flagfile(directory, **changes):
    """Returns the flag for a toy run in `directory / "run"`."""
    path = directory / "toy.flags"
    settings = toy.TOY | changes | {"workdir": directory / "run"}
    path.write_text("".join(f"--{name}={value}\n" for name, value in settings.items()))
    return f"--flagfile={path}"


@pytest.mark.parametrize(
    ("trainer", "signal_number"), [("dqn", signal.SIGTERM), ("impala", signal.SIGINT)]
)
def test_signal_saves_checkpoint_and_sets_exit_code(tmp_path, capsys, trainer, signal_number):
    finished = threading.Event()

    def send_signal_during_training():
        while not finished.wait(0.02):
            if (tmp_path / "run/metrics.jsonl").exists() and load_metrics(tmp_path / "run"):
                os.kill(os.getpid(), signal_number)
                return

    flagfile = write_flagfile(tmp_path, trainer=trainer, total_steps=10**7)
    threading.Thread(target=send_signal_during_training, daemon=True).start()
    try:
        assert main([flagfile]) == 128 + signal_number
    finally:
        finished.set()
    assert "resume" in capsys.readouterr().err.splitlines()[-1]
    last_step = load_metrics(tmp_path / "run")[-1]["step"]
    assert jaxdqn.load_agent(tmp_path / "run").step == last_step >= 40


def test_run_resumes_after_sigkill(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "2")  # The same cache keys as in this process.
    run = tmp_path / "run"
    # With a save after every row of metrics, the kill most likely interrupts one.
    with toy.spawn(write_flagfile(tmp_path, total_steps=10**7, checkpoint_every=40)) as process:
        toy.wait_for_step(run, 160, process)
        process.kill()
    saved_step = CheckpointManager(run).list_steps("full")[-1]
    kept_rows = [row for row in load_metrics(run) if row["step"] <= saved_step]
    rows = load_metrics(toy.train(run, total_steps=saved_step + 80))
    assert saved_step >= 120 and rows[: len(kept_rows)] == kept_rows
    assert [row["step"] for row in rows] == list(range(40, saved_step + 81, 40))


def test_full_disk_prints_one_line_and_keeps_checkpoint(finished_run, tmp_path, capfd):
    run = shutil.copytree(finished_run, tmp_path / "run")
    flagfile = write_flagfile(tmp_path, total_steps=200)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10**6, limits[1]))
    try:
        exit_code = main([flagfile])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    errors = capfd.readouterr().err
    assert exit_code == 1 and "Traceback" not in errors
    assert errors.splitlines()[-1].startswith("jaxdqn: cannot write")
    assert jaxdqn.load_agent(run, "latest").step == 160
