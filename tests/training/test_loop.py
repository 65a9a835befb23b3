"""The loop's periods, stopping and evaluation, with a fake trainer."""

import concurrent.futures
import errno
import itertools
import math
import signal
import threading
import time

import pytest

import jaxdqn
from jaxdqn import UserError
from jaxdqn.inference.model_io import find_checkpoint
from jaxdqn.storage import serialization
from jaxdqn.storage.checkpoints import CheckpointManager
from jaxdqn.storage.metrics import load_metrics
from jaxdqn.training.callbacks import Callback
from tests import toy
from tests.training.fake_trainer import (
    SCORES,
    FakeTrainer,
    list_checkpoint_names,
    list_logged_steps,
    read_weight,
    train_fake,
)

TIMEOUT_SECONDS = 60


def send_sigterm_at(expected_step):
    def send_sigterm(step, *_):
        if step == expected_step:
            signal.raise_signal(signal.SIGTERM)

    return send_sigterm


def run_until_cancelled(on_step):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        on_step()
        time.sleep(0.005)
    raise AssertionError("the evaluation was not cancelled")


def test_rows_have_trainer_episode_and_evaluation_metrics(finished_fake_run):
    rows = load_metrics(finished_fake_run)
    assert {row["step"]: row["eval/return"] for row in rows} == SCORES
    expected = {
        "updates": 4,
        "train/reward_per_step": 0.5,
        "train/return": 35,
        "train/max_return": 40,
        "train/episodes": 2,
        "train/return_100": 25,
        "eval/weight": 40,
    }
    assert {name: rows[1][name] for name in expected} == expected
    assert {"wall_s", "steps_per_s", "seconds/evaluation", "seconds/saving"} <= rows[1].keys()


@pytest.mark.parametrize(("selector", "step"), [("best", 40), ("latest", 80), (30, 30)])
def test_selector_opens_the_agent_of_its_step(finished_fake_run, selector, step):
    checkpoint, _ = find_checkpoint(finished_fake_run, selector)
    assert checkpoint.step == read_weight(checkpoint) == step


def test_best_score_and_return_window_survive_a_resume(fake_run):
    train_fake(fake_run, FakeTrainer({100: 4.0}), total_steps=100, eval_every=20)
    assert find_checkpoint(fake_run, "best")[0].step == 40
    assert load_metrics(fake_run)[-1]["train/return_100"] == 55
    train_fake(fake_run, FakeTrainer({120: 6.0}), total_steps=120, eval_every=20)
    assert find_checkpoint(fake_run, "best")[0].step == 120


def test_best_is_latest_after_an_extension_without_evaluation(fake_run):
    train_fake(fake_run, total_steps=100, eval_every=0)
    assert find_checkpoint(fake_run, "best")[0].step == 100
    assert read_weight(find_checkpoint(fake_run, 40)[0]) == 40


def test_cadences_fire_when_a_multiple_is_crossed(tmp_path):
    train_fake(tmp_path, total_steps=41, log_every=15, snapshot_every=25)
    assert list_logged_steps(tmp_path) == [20, 30, 50]
    assert list_checkpoint_names(tmp_path) == ["full-0", "full-50", "snapshot-30", "snapshot-50"]
    assert read_weight(find_checkpoint(tmp_path, 0)[0]) == 0


def test_checkpoint_minutes_triggers_saves(tmp_path):
    train_fake(tmp_path, total_steps=30, checkpoint_minutes=1e-9)
    assert list_checkpoint_names(tmp_path) == ["full-20", "full-30"]
    assert 0 < jaxdqn.Config().checkpoint_minutes < 10


class SlicedTrainer(FakeTrainer):
    """Returns an unchanged step from two calls in three."""

    def __init__(self, signal_at_call=None):
        super().__init__()
        self.call_counter, self.signal_at_call = itertools.count(1), signal_at_call

    def advance(self, step):
        if (call_index := next(self.call_counter)) == self.signal_at_call:
            signal.raise_signal(signal.SIGTERM)
        return (step, []) if call_index % 3 else super().advance(step)


def test_unchanged_step_polls_for_signals_and_repeats_no_row(tmp_path):
    trainer = SlicedTrainer(signal_at_call=7)
    with pytest.raises(jaxdqn.Interrupted):
        train_fake(tmp_path, trainer, total_steps=40, eval_every=20)
    assert next(trainer.call_counter) == 8
    assert find_checkpoint(tmp_path, "latest")[0].step == 20
    train_fake(tmp_path, SlicedTrainer(), total_steps=40, eval_every=20)
    assert list_logged_steps(tmp_path) == [20, 40]


@pytest.mark.parametrize("background", [False, True])
def test_signal_saves_and_starts_no_evaluation(tmp_path, background):
    evaluated_steps = []
    trainer = FakeTrainer(
        on_advance=send_sigterm_at(20), on_evaluate=lambda step, _: evaluated_steps.append(step)
    )
    with pytest.raises(jaxdqn.Interrupted) as raised:
        train_fake(tmp_path, trainer, background=background, eval_every=20)
    assert raised.value.exit_code == 143 and evaluated_steps == []
    assert list_checkpoint_names(tmp_path) == ["full-0", "full-20"]
    assert list_logged_steps(tmp_path) == [20]


def test_signals_are_not_deferred_while_environments_are_created_or_closed(tmp_path):
    observations = []

    class ObservingTrainer(FakeTrainer):
        def __enter__(self):
            observations.append(signal.getsignal(signal.SIGTERM))

        def __exit__(self, *error):
            observations.extend([signal.getsignal(signal.SIGTERM), list_checkpoint_names(tmp_path)])

    with pytest.raises(jaxdqn.Interrupted):
        train_fake(tmp_path, ObservingTrainer(on_advance=send_sigterm_at(10)))
    assert observations == [*[signal.getsignal(signal.SIGTERM)] * 2, ["full-0", "full-10"]]


@pytest.mark.parametrize("background", [False, True])
def test_resume_repeats_a_cancelled_final_evaluation(tmp_path, background):
    def interrupt_evaluation(step, on_step):
        signal.raise_signal(signal.SIGTERM)
        run_until_cancelled(on_step)

    settings = {"total_steps": 40, "eval_every": 1000, "background": background}
    with pytest.raises(jaxdqn.Interrupted):
        train_fake(tmp_path, FakeTrainer(on_evaluate=interrupt_evaluation), **settings)
    assert list_logged_steps(tmp_path) == [20]
    assert list_checkpoint_names(tmp_path) == ["full-0", "full-40"]
    train_fake(tmp_path, **settings)
    assert [row.get("eval/return") for row in load_metrics(tmp_path)] == [None, SCORES[40]]
    files = toy.read_files(tmp_path)
    train_fake(tmp_path, **settings)
    assert toy.read_files(tmp_path) == files


def test_background_evaluation_overlaps_training_and_keeps_row_order(tmp_path):
    has_reached_70 = threading.Event()

    def wait_for_training(step, _):
        assert has_reached_70.wait(TIMEOUT_SECONDS)

    trainer = FakeTrainer(
        on_advance=lambda step: step == 70 and has_reached_70.set(), on_evaluate=wait_for_training
    )
    train_fake(tmp_path, trainer, background=True, eval_every=40)
    rows = [(row["step"], row.get("eval/weight")) for row in load_metrics(tmp_path)]
    assert rows == [(20, None), (40, 40), (60, None), (80, 80)]
    best, _ = find_checkpoint(tmp_path, "best")
    assert (best.step, read_weight(best), best.notes["score"]) == (40, 40, SCORES[40])


@pytest.mark.parametrize(
    ("settings", "waiting_step"),
    [({"eval_every": 20}, 40), ({"eval_every": 20, "checkpoint_every": 30}, 30)],
    ids=["next_evaluation", "full_checkpoint"],
)
def test_training_waits_for_a_pending_evaluation(tmp_path, settings, waiting_step):
    steps, has_reached_waiting_step, steps_at_end = [], threading.Event(), []

    def record_step(step):
        steps.append(step)
        if step == waiting_step:
            has_reached_waiting_step.set()

    def delay_first_evaluation(step, _):
        if step == 20:
            assert has_reached_waiting_step.wait(TIMEOUT_SECONDS)
            time.sleep(0.3)
            steps_at_end.extend([steps[-1], CheckpointManager(tmp_path).list_steps("full")])

    trainer = FakeTrainer(on_advance=record_step, on_evaluate=delay_first_evaluation)
    train_fake(tmp_path, trainer, background=True, total_steps=60, **settings)
    assert steps_at_end == [waiting_step, [0]]
    assert [row["eval/weight"] for row in load_metrics(tmp_path)] == [20, 40, 60]


def test_signal_abandons_a_background_evaluation_and_keeps_its_rows(tmp_path):
    trainer = FakeTrainer(
        on_advance=send_sigterm_at(70), on_evaluate=lambda _, on_step: run_until_cancelled(on_step)
    )
    with pytest.raises(jaxdqn.Interrupted):
        train_fake(tmp_path, trainer, background=True, eval_every=40, total_steps=1000)
    assert list_logged_steps(tmp_path) == [20, 40, 60, 70]
    assert not any("eval/return" in row for row in load_metrics(tmp_path))
    assert list_checkpoint_names(tmp_path) == ["full-0", "full-70"]


def test_background_evaluation_error_reaches_the_caller(tmp_path):
    with pytest.raises(ZeroDivisionError):
        train_fake(
            tmp_path, FakeTrainer(on_evaluate=lambda *_: 1 / 0), background=True, eval_every=20
        )


def test_non_finite_metric_stops_the_run_before_a_save(tmp_path):
    class DivergingTrainer(FakeTrainer):
        def get_metrics(self, step):
            return {"loss": math.nan if step == 40 else 1.0}

    with pytest.raises(UserError, match="no longer finite at step 40"):
        train_fake(tmp_path, DivergingTrainer(), checkpoint_every=20)
    assert list_checkpoint_names(tmp_path) == ["full-0", "full-20"]


@pytest.mark.parametrize("is_new", [False, True])
def test_failed_save_raises_and_leaves_earlier_checkpoints(fake_run, monkeypatch, is_new):
    def raise_enospc(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    workdir = fake_run.with_name("new") if is_new else fake_run
    expected = list_checkpoint_names(workdir)
    monkeypatch.setattr(serialization, "write_manifest", raise_enospc)
    with pytest.raises(OSError, match="No space"):
        train_fake(workdir, total_steps=100)
    assert list_checkpoint_names(workdir) == expected


def test_runs_in_threads_save_concurrently(tmp_path):
    barrier = threading.Barrier(3, timeout=TIMEOUT_SECONDS)

    class Synchronizer(Callback):
        def on_step(self, step):
            barrier.wait()

    def train_run(name):
        return train_fake(tmp_path / name, callbacks=[Synchronizer()], snapshot_every=10)

    with concurrent.futures.ThreadPoolExecutor(3) as executor:
        workdirs = list(executor.map(train_run, "abc"))
    for workdir, step in itertools.product(workdirs, range(0, 81, 10)):
        assert read_weight(find_checkpoint(workdir, step)[0]) == step
