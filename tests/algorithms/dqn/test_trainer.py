import jax
import numpy as np
import pytest

import jaxdqn
from jaxdqn.algorithms.dqn import learner as learner_module
from jaxdqn.algorithms.dqn.trainer import choose_pool_count
from jaxdqn.networks.torsos import Torso
from jaxdqn.replay import buffer
from jaxdqn.runtime import devices
from tests import toy
from tests.fake_envs import CORRIDOR, CorridorEnv, record_envs

TRAINER_MODULE = "jaxdqn.algorithms.dqn.trainer"


def subsample_pixels(pixels, conv):
    return pixels[:, ::3, 2::4] / 4


def test_actor_and_replay_match_envpool(monkeypatch):
    recording = record_envs(monkeypatch, TRAINER_MODULE)
    settings = {
        "game": "Breakout",
        "action_set": "minimal",
        "frame_size": 84,
        "max_episode_steps": 90,
    }
    config = toy.make_config(**settings, learning_starts=10_000, replay_capacity=600)
    with toy.make_initialized_trainer(config) as trainer:
        for step in range(0, 520, 2):
            trainer.advance(step)
            assert np.array_equal(trainer.collectors[0].actor_state, recording.timesteps[-1].frames)
    stacks, rewards, terminal, last = (
        np.array([timestep[field] for timestep in recording.timesteps]) for field in range(4)
    )
    assert terminal.any() and (last & ~terminal).any() and rewards.any()

    @jax.jit
    def sample(replay):
        samples = buffer.sample_uniform(replay, 260, jax.random.key(0), 2000, 1)
        return samples, buffer.gather_transitions(replay, samples, 1, 0.5)

    (env, start, _), batch = jax.device_get(sample(trainer.learner.replay))
    assert not last[start, env].any() and last[start + 1, env].any()
    assert np.array_equal(batch.s_tm1, stacks[start, env])
    assert np.array_equal(batch.s_t, stacks[start + 1, env])
    assert np.array_equal(
        np.array([0, 1, 3, 4])[batch.a_tm1], np.array(recording.actions)[start, env]
    )
    assert np.array_equal(batch.r_t, rewards[start + 1, env])
    assert np.array_equal(batch.discount_t, 0.5 * ~terminal[start + 1, env])
    assert trainer.get_metrics(520)["train/reward_per_step"] == pytest.approx(rewards.mean())


@pytest.mark.parametrize(
    "settings",
    [
        {"munchausen": True, "augmentation": True, "learning_starts": 42},
        {"prioritized": True},
        {"trainer": "pqn", "batch_size": 4},
    ],
    ids=["uniform", "prioritized", "pqn"],
)
def test_accelerator_path_learns_same_parameters_as_cpu_path(settings):
    """Two pools and device loops, against one pool and a dispatch for each update."""
    states = []
    for num_pools in (1, 2):
        # Without exploration, since pools draw their random actions in another order.
        config = toy.make_config(
            **settings,
            network=Torso(subsample_pixels, hidden_units=8),
            num_envs=4,
            num_pools=num_pools,
            epsilon=0,
            update_every=2,
            target_every=10,
            precision="float32",
        )
        with toy.make_initialized_trainer(config) as trainer:
            trainer.learner.uses_device_loops = num_pools == 2
            initial_params = jax.device_get(trainer.get_state().agent["params"])
            initial_params = jax.tree.map(np.copy, initial_params)
            assert len(toy.advance_to(trainer, 128)) == 4
        states.append(jax.device_get(trainer.get_state()))
    assert not toy.are_trees_equal(initial_params, states[0].agent["params"])
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, atol=2e-5, rtol=1e-3),
        *(state[:3] for state in states),
    )


def test_pool_step_is_one_upload_one_program_and_one_wait_after_updates(monkeypatch):
    events = []

    def record_calls(owner, name):
        function = getattr(owner, name)

        def call(*arguments):
            is_program = hasattr(function, "lower")
            upload_count = (
                sum(not isinstance(x, jax.Array) for x in jax.tree.leaves(arguments))
                if is_program
                else 0
            )
            events.extend([*["upload"] * upload_count, name])
            return function(*arguments)

        monkeypatch.setattr(owner, name, call)

    monkeypatch.setattr(f"{TRAINER_MODULE}.AtariEnv", CorridorEnv)
    config = toy.make_config(**CORRIDOR, num_pools=2, update_every=1, target_every=1000)
    with toy.make_initialized_trainer(config) as trainer:
        trainer.learner.uses_device_loops = True
        toy.advance_to(trainer, 48)
        for name in (
            "insert_and_act",
            "scan_updates",
            "loop_updates",
            "apply_update",
            "copy_target",
        ):
            record_calls(trainer.learner.programs, name)
        for owner, name in [
            (CorridorEnv, "receive"),
            (CorridorEnv, "send"),
            (devices, "get_local_shard"),
            (jax, "block_until_ready"),
            (jax, "device_put"),
        ]:
            record_calls(owner, name)
        trainer.advance(48)
    dispatch, wait = ["receive", "upload", "insert_and_act"], ["get_local_shard", "send"]
    assert events == [*dispatch, *wait, *dispatch, "scan_updates", *wait]


def test_long_vector_step_is_split_without_changing_result(monkeypatch):
    monkeypatch.setattr(f"{TRAINER_MODULE}.AtariEnv", CorridorEnv)
    config, results = toy.make_config(**CORRIDOR, update_every=1, target_every=7), []
    for max_samples, expected_steps in ((2048, [52]), (8, [48, 48, 48, 52])):
        monkeypatch.setattr(learner_module, "_MAX_SAMPLES_PER_DISPATCH", max_samples)
        with toy.make_initialized_trainer(config) as trainer:
            toy.advance_to(trainer, 48)
            assert [trainer.advance(48)[0] for _ in expected_steps] == expected_steps
        results.append(trainer.get_state())
    assert toy.are_trees_equal(*results)


def test_target_is_copied_at_its_period(monkeypatch):
    monkeypatch.setattr(f"{TRAINER_MODULE}.AtariEnv", CorridorEnv)
    config, is_copied = toy.make_config(**CORRIDOR, update_every=1, target_every=7), []
    with toy.make_initialized_trainer(config) as trainer:
        toy.advance_to(trainer, 40)
        for step in range(41, 56):
            trainer.learner.dispatch_updates(step)
            state = trainer.get_state()
            is_copied.append(toy.are_trees_equal(state.agent["params"], state.learner["target"]))
        assert (np.flatnonzero(is_copied) + 1).tolist() == [7, 14]
        assert trainer.get_metrics(56)["target_updates"] == 2


def test_custom_loss_receives_key_and_step(monkeypatch):
    monkeypatch.setattr(f"{TRAINER_MODULE}.AtariEnv", CorridorEnv)

    def report_step_and_noise(online, target, batch, config):
        zeros = 0 * online(batch.s_tm1)[:, 0]
        return zeros + jax.random.uniform(batch.key), zeros + batch.step

    with toy.make_initialized_trainer(
        toy.make_config(**CORRIDOR, loss=report_step_and_noise)
    ) as trainer:
        toy.advance_to(trainer, 40)
        rows = [trainer.get_metrics(trainer.advance(step)[0]) for step in (40, 44, 48)]
    assert [row["td_error"] for row in rows] == [44, 48, 52]
    assert len({row["loss"] for row in rows}) == 3


def test_loss_with_wrong_shape_is_refused(tmp_path):
    def return_mean(online, target, batch, config):
        return online(batch.s_tm1).mean()

    with pytest.raises(jaxdqn.UserError, match=r"--loss=return_mean must return .* \[batch\]"):
        toy.train(tmp_path, loss=return_mean)


@pytest.mark.parametrize(
    ("platform", "num_envs", "expected"),
    [("cpu", 64, 1), ("gpu", 16, 1), ("gpu", 64, 2), ("tpu", 65, 1)],
)
def test_pool_count_follows_platform(platform, num_envs, expected):
    assert (
        choose_pool_count(toy.make_config(num_envs=num_envs, env_threads=16), platform, 1)
        == expected
    )
