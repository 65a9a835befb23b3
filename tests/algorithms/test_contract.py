"""The contract that every trainer meets."""

import shutil
import signal

import jax
import numpy as np
import pytest

import jaxdqn
from jaxdqn.algorithms.registry import make_trainer
from jaxdqn.runtime import devices
from jaxdqn.storage.checkpoints import CheckpointManager
from jaxdqn.storage.metrics import load_metrics
from tests import toy


@pytest.fixture(scope="module", params=["dqn", "pqn", "impala", "unit", "pretrain"])
def settings(request, finished_run):
    overrides = {
        "dqn": toy.TINY | {"prioritized": True},
        "pqn": toy.TINY,
        "unit": toy.UNIT,
        "pretrain": toy.TINY | toy.PRETRAIN | {"teacher": finished_run},
    }
    return {"trainer": request.param, "epsilon": 0.3} | overrides.get(request.param, {})


@pytest.fixture(scope="module")
def period(settings):
    """The steps between rows of metrics. A toy run has four rows."""
    return toy.make_config(**settings).log_every


@pytest.fixture(autouse=True)
def shorten_pretraining_evaluation(monkeypatch):
    monkeypatch.setattr("jaxdqn.algorithms.dqn.pretraining._EVALUATION_STEP_COUNT", 10)
    monkeypatch.setattr("jaxdqn.algorithms.dqn.pretraining._TARGET_EPISODE_COUNT", 1)


@pytest.fixture(scope="module")
def run(settings, tmp_path_factory):
    return toy.train(tmp_path_factory.mktemp("run"), **settings)


def test_logging_evaluation_and_saving_do_not_change_run(settings, run, period, tmp_path):
    periods = {
        "log_every": 6,
        "eval_every": 3 * period,
        "checkpoint_every": 3 * period - 2,
        "env_threads": 1,
    }
    assert toy.get_checksums(toy.train(tmp_path, **settings | periods)) == toy.get_checksums(run)


def test_different_seed_changes_every_part(settings, run, tmp_path):
    other = toy.get_checksums(toy.train(tmp_path, **settings, seed=1))
    assert not set(other.values()) & set(toy.get_checksums(run).values())


def test_resumes_from_one_checkpoint_are_identical(settings, run, period, tmp_path):
    a, b = (
        toy.train(shutil.copytree(run, tmp_path / name), **settings | {"total_steps": 5 * period})
        for name in "ab"
    )
    assert toy.get_checksums(a) == toy.get_checksums(b) != toy.get_checksums(run)
    assert [row["step"] for row in load_metrics(a)] == list(range(period, 6 * period, period))


@pytest.mark.parametrize("num_devices", range(1, min(2, jax.local_device_count()) + 1))
def test_whole_state_is_restored_on_any_device_count(settings, run, period, num_devices):
    config = toy.make_config(**settings, num_devices=num_devices)
    trainer = make_trainer(config, devices.make_mesh(config))
    checkpoint = CheckpointManager(run).open("full", 4 * period)
    trainer.init(checkpoint)
    state = trainer.get_state()
    assert toy.are_trees_equal(state.agent, checkpoint.read("agent", state.agent))
    assert toy.are_trees_equal(state.learner, checkpoint.read("learner", state.learner))
    if state.replay:
        expected = checkpoint.read("replay-0", state.replay)
        expected["last"] = np.array(expected["last"])
        expected["last"][:, 79 % expected["last"].shape[1]] = True  # Episodes are truncated.
        assert expected["frame"].any() and toy.are_trees_equal(state.replay, expected)
    with trainer:
        assert trainer.get_metrics(4 * period)["updates"] == load_metrics(run)[-1]["updates"] > 0


@pytest.mark.skipif(jax.local_device_count() < 2, reason="one device")
def test_run_resumes_on_two_devices_and_back(settings, run, period, tmp_path):
    workdir = shutil.copytree(run, tmp_path / "run")
    toy.train(
        workdir, **settings | {"total_steps": 5 * period}, num_devices=2, eval_every=5 * period
    )
    toy.train(workdir, **settings | {"total_steps": 6 * period})
    rows = load_metrics(workdir)[-3:]
    assert [row["devices"] for row in rows] == [1, 2, 1]
    assert rows[0]["updates"] < rows[1]["updates"] < rows[2]["updates"]
    assert rows[0]["wall_s"] < rows[1]["wall_s"] < rows[2]["wall_s"]


def test_signal_saves_at_current_step(settings, period, tmp_path):
    class SignalAtFirstRow(jaxdqn.Callback):
        def on_step(self, step):
            if step == period:
                signal.raise_signal(signal.SIGTERM)

    with pytest.raises(jaxdqn.Interrupted) as stopped:
        jaxdqn.train(toy.make_config(workdir=tmp_path, **settings), [SignalAtFirstRow()])
    assert stopped.value.exit_code == 143 and CheckpointManager(tmp_path).list_steps("full") == [
        0,
        period,
    ]


def test_agent_loads_and_acts(settings, run):
    if settings["trainer"] == "unit":
        with pytest.raises(jaxdqn.UserError, match="holds a translator"):
            jaxdqn.load_agent(run)
        return
    stacks = np.random.default_rng(0).integers(256, size=(5, 4, 84, 84), dtype=np.uint8)
    actions = jaxdqn.load_agent(run, extension=toy.TINY["extension"]).act(stacks)
    assert actions.shape == (5,) and set(actions) <= set(toy.make_config(**settings).action_ids)
