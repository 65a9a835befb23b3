import threading

import jax
import numpy as np
import pytest

from jaxdqn import UserError
from jaxdqn.algorithms.impala import update
from jaxdqn.algorithms.impala.actors import UnrollBatcher, Unrolls
from jaxdqn.envs.atari import AtariEnv
from jaxdqn.runtime import devices
from jaxdqn.runtime.devices import REPLICATED, SHARDED
from jaxdqn.storage.metrics import load_metrics
from tests import toy
from tests.fake_envs import record_envs

TRAINER_MODULE = "jaxdqn.algorithms.impala.trainer"


def make_trainer(**changes):
    return toy.make_initialized_trainer(
        toy.make_config(trainer="impala", precision="float32", **changes)
    )


def make_random_unrolls(count=2):
    rng = np.random.default_rng(0)
    return Unrolls(
        observations=rng.integers(256, size=(count, 5, 4, 42, 42), dtype=np.uint8),
        last=np.zeros((count, 4), bool),
        action=rng.integers(3, size=(count, 4)),
        logits=rng.normal(size=(count, 4, 3)),
        reward=np.zeros((count, 4)),
        terminal=np.zeros((count, 4), bool),
        policy_version=np.arange(count),
    )


def compute_gradient_alone(spec, variables, batch):
    return update.compute_gradient(spec, variables, batch)[1]


def compute_raw_gradient(num_devices, batch):
    trainer = make_trainer(num_devices=num_devices)
    program = devices.compile_data_parallel(
        trainer.mesh,
        compute_gradient_alone,
        trainer.make_update_spec(),
        in_specs=(REPLICATED, SHARDED),
        out_specs=REPLICATED,
    )
    return jax.device_get(program(trainer.get_state().agent, batch))


@pytest.mark.skipif(jax.local_device_count() < 2, reason="one device")
def test_raw_gradients_agree_on_one_and_two_devices():
    one, two = (compute_raw_gradient(count, make_random_unrolls()) for count in (1, 2))
    assert max(jax.tree.leaves(jax.tree.map(toy.get_relative_error, two, one))) < 2e-3


def test_reward_on_last_step_reinforces_its_action():
    batch = make_random_unrolls()
    batch.terminal[:, -2] = True  # So that the reward reaches no earlier step.
    baseline = compute_raw_gradient(1, batch)["policy"]["bias"]
    batch.reward[0, -1] = 1
    assert (
        np.argmin(compute_raw_gradient(1, batch)["policy"]["bias"] - baseline)
        == batch.action[0, -1]
    )


def test_unrolls_match_envpool(monkeypatch):
    recording, received = record_envs(monkeypatch, TRAINER_MODULE), []
    monkeypatch.setattr(
        UnrollBatcher, "add_unrolls", lambda self, unrolls: received.append(unrolls) or []
    )
    with make_trainer(num_actors=1, frame_size=84, max_episode_steps=70) as trainer:
        toy.advance_to(trainer, 160)

    def join_field(name, time_slice=slice(None)):
        parts = [np.asarray(getattr(unrolls, name))[:, time_slice] for unrolls in received]
        return np.concatenate(parts, axis=1).swapaxes(0, 1)

    timesteps = recording.timesteps
    assert join_field("last").any() and join_field("reward").any()
    assert np.array_equal(join_field("observations", slice(-1)), [x.frames for x in timesteps[:80]])
    assert np.array_equal(
        join_field("observations", slice(1, None)), [x.frames for x in timesteps[1:81]]
    )
    assert np.array_equal(np.array([0, 3, 4])[join_field("action")], recording.actions[:80])
    assert np.array_equal(join_field("last"), [x.last for x in timesteps[:80]])
    assert np.array_equal(join_field("reward"), [x.reward for x in timesteps[1:81]])


@pytest.mark.parametrize("group_size", [1, 2, 3, 7])
def test_each_unroll_joins_one_batch_in_order(group_size):
    batcher, unrolls = UnrollBatcher(3, jax.devices()[0]), make_random_unrolls(3 * group_size)
    batches = [
        batch
        for first in range(0, 3 * group_size, group_size)
        for batch in batcher.add_unrolls(
            Unrolls(*(x[first : first + group_size] for x in unrolls[:-1]))
        )
    ]
    assert [len(batch.action) for batch in batches] == [3] * group_size
    assert toy.are_trees_equal(
        jax.tree.map(lambda *parts: np.concatenate(parts), *batches), unrolls
    )


def test_policy_lag_and_phase_times_are_logged(tmp_path):
    row = load_metrics(toy.train(tmp_path, trainer="impala", num_envs=4))[-1]
    # Each of two actors fills a batch, so an unroll is used two updates after its policy.
    assert (row["updates"], row["policy_lag"]) == (20, 2)
    assert {
        "seconds/actors",
        "seconds/learner",
        "seconds/actors_emulator",
        "train/reward_per_step",
    } <= row.keys()


def test_actor_error_stops_run_and_threads(tmp_path, monkeypatch):
    calls = iter(range(10))

    class FailingEnv(AtariEnv):
        def send(self, actions, envs=None):
            if next(calls, None) is None:
                raise RuntimeError("injected emulator error")
            super().send(actions)

    monkeypatch.setattr(f"{TRAINER_MODULE}.AtariEnv", FailingEnv)
    with pytest.raises(RuntimeError, match="injected emulator error"):
        toy.train(tmp_path, trainer="impala")
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("actor")]


@pytest.mark.parametrize("setting", [{"num_envs": 3}, {"batch_size": 10}], ids=str)
def test_indivisible_sizes_are_refused(setting):
    with pytest.raises(UserError, match=rf"^--{next(iter(setting))}=.*give a multiple"):
        make_trainer(**setting)
