"""User callbacks, the built-in loggers and the progress display."""

import importlib.util
import json
import re
import shutil

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import jaxdqn
from jaxdqn.storage.metrics import load_metrics
from jaxdqn.training.callbacks import Callback
from jaxdqn.training.loggers import WandbLogger
from jaxdqn.training.progress import ProgressDisplay
from tests import toy
from tests.training.fake_trainer import (
    FakeTrainer,
    list_checkpoint_names,
    list_logged_steps,
    train_fake,
)


class Recorder(Callback):
    def __init__(self, stop_step=None):
        self.stop_step, self.events, self.rows = stop_step, [], []

    def on_start(self, config, step):
        self.events.append(("start", step))

    def on_metrics(self, metrics):
        self.events.append(("metrics", metrics["step"]))
        self.rows.append(metrics)
        return metrics["step"] == self.stop_step

    def on_checkpoint(self, step, path):
        assert json.loads((path / "jaxdqn.json").read_text())["step"] == step
        self.events.append(("checkpoint", path.name))

    def on_end(self, step):
        self.events.append(("end", step))


def read_tensorboard(workdir, tag):
    scalars = EventAccumulator(str(workdir / "tensorboard")).Reload().Scalars(tag)
    return [(event.step, event.value) for event in scalars]


def test_callback_receives_every_event_in_order(tmp_path):
    recorder = Recorder()
    train_fake(tmp_path, callbacks=[recorder], total_steps=40, eval_every=40)
    assert recorder.events == [
        ("start", 0),
        ("checkpoint", "full-0"),
        ("metrics", 20),
        ("checkpoint", "best-40"),
        ("metrics", 40),
        ("checkpoint", "full-40"),
        ("end", 40),
    ]
    assert recorder.rows == load_metrics(str(tmp_path))


def test_early_stop_saves_and_the_run_resumes(tmp_path):
    train_fake(tmp_path, callbacks=[Recorder(stop_step=40)])
    assert list_checkpoint_names(tmp_path) == ["full-0", "full-40"]
    recorder = Recorder()
    train_fake(tmp_path, callbacks=[recorder])
    assert recorder.events[0] == ("start", 40)
    assert list_logged_steps(tmp_path) == [20, 40, 60, 80]


def test_callback_exception_is_raised_after_a_save(tmp_path):
    class Failing(Callback):
        def on_metrics(self, metrics):
            return metrics["misspelled"]

    recorder = Recorder()
    with pytest.raises(KeyError, match="misspelled"):
        train_fake(tmp_path, callbacks=[Failing(), recorder])
    assert recorder.events[-3:] == [("metrics", 20), ("checkpoint", "full-20"), ("end", 20)]


@pytest.mark.parametrize("callback", [print, Recorder])
def test_object_that_is_not_a_callback_is_refused(tmp_path, callback):
    with pytest.raises(jaxdqn.UserError, match="Callback"):
        jaxdqn.train(toy.make_config(workdir=tmp_path / "run"), callbacks=[callback])
    assert not (tmp_path / "run").exists()


def test_load_metrics_accepts_a_file_that_an_editor_saved(tmp_path):
    (tmp_path / "metrics.jsonl").write_bytes(b'\xef\xbb\xbf{"step": 1}\r\n\r\n{"step": 2}')
    assert load_metrics(str(tmp_path)) == [{"step": 1}, {"step": 2}]


def test_tensorboard_repeats_no_step_after_a_rewind(fake_run):
    shutil.rmtree(fake_run / "checkpoints/full-80")
    train_fake(fake_run, total_steps=100)
    assert read_tensorboard(fake_run, "updates") == [(20 * i, 2 * i) for i in range(1, 6)]


def test_tensorboard_failure_prevents_no_checkpoint_and_is_retried(tmp_path, capsys):
    directory = tmp_path / "tensorboard"

    def toggle_failure(step):
        if step == 30:
            shutil.rmtree(directory)
        if step == 70:
            assert "full-60" in list_checkpoint_names(tmp_path)
            directory.mkdir()

    train_fake(tmp_path, FakeTrainer(on_advance=toggle_failure), checkpoint_every=60)
    assert sum(str(directory) in line for line in capsys.readouterr().err.splitlines()) == 1
    assert [step for step, _ in read_tensorboard(tmp_path, "updates")] == [20, 40, 60, 80]


def test_progress_line_shows_the_score_of_recent_episodes(capsys):
    display = ProgressDisplay()
    display.on_start(jaxdqn.Config(), 0)
    for step, (score, episode_count) in enumerate([(-21, 88), (18, 5), (20, 5)]):
        row = {"train/return": score, "train/episodes": episode_count, "train/return_100": -17}
        display.on_metrics(row | {"step": step, "steps_per_s": 100})
    display.on_end(3)
    assert re.findall(r"score (\S+)", capsys.readouterr().err) == ["-21.0", "-1.5", "19.0"]


def test_wandb_project_without_the_package_is_refused(tmp_path, monkeypatch):
    def find_spec(name, *arguments, find_real_spec=importlib.util.find_spec):
        return None if name == "wandb" else find_real_spec(name, *arguments)

    monkeypatch.setattr(importlib.util, "find_spec", find_spec)
    with pytest.raises(jaxdqn.UserError, match="install wandb"):
        toy.train(tmp_path / "run", wandb_project="atari")
    assert not (tmp_path / "run").exists()


@pytest.fixture
def offline_wandb(tmp_path, monkeypatch):
    """The wandb module, with no network use and no files outside `tmp_path`."""
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("STATS", "META", "MACHINE_INFO"):
        monkeypatch.setenv(f"WANDB_X_DISABLE_{name}", "true")
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "wandb_home"))
    wandb = pytest.importorskip("wandb")
    yield wandb
    wandb.teardown()


def test_resumed_run_continues_its_wandb_run(tmp_path, offline_wandb, monkeypatch):
    wandb_runs, summaries = [], []

    def record_init(*, init=offline_wandb.init, **options):
        wandb_runs.append(init(**options))
        return wandb_runs[-1]

    class SummaryReader(Callback):
        def on_end(self, step):
            wandb_run = wandb_runs[-1]
            summaries.append((wandb_run.id, wandb_run.project, wandb_run.summary["updates"]))

    monkeypatch.setattr(offline_wandb, "init", record_init)
    workdir = tmp_path / "run"
    for total_steps in (20, 40):
        callbacks = [WandbLogger(), SummaryReader()]
        train_fake(workdir, callbacks=callbacks, wandb_project="atari", total_steps=total_steps)
    run_id = (workdir / "wandb_id.txt").read_text().strip()
    assert summaries == [(run_id, "atari", 2), (run_id, "atari", 4)]
    assert list(workdir.glob(f"wandb/offline-run-*/run-{run_id}.wandb"))
