import envpool
import numpy as np
import pytest

from jaxdqn import Config, UserError
from jaxdqn.config.games import FIRE, NOOP, PROTOCOLS
from jaxdqn.envs.atari import AtariEnv, Episode, describe_protocol, resolve_game_options
from tests.envs.rollouts import HAS_ENVPOOL_1_4, collect_timesteps, get_frame_checksum


@pytest.mark.parametrize("env_threads", [1, 2])
def test_seed_reproduces_frames_of_first_release(env_threads):
    """The checksum depends on each env's seed, no-ops and sticky actions."""
    config = Config(sticky_actions=0.25, max_episode_steps=30, env_threads=env_threads)
    assert get_frame_checksum(collect_timesteps(config, 60, num_envs=2)) == 3406930207


def test_truncation_bootstraps_and_next_step_resets():
    timesteps = collect_timesteps(Config(max_episode_steps=40), 81, action=NOOP, stack=4)
    assert [step for step, timestep in enumerate(timesteps) if timestep.last[0]] == [40, 81]
    assert not any(timestep.terminal[0] for timestep in timesteps)
    assert timesteps[40].episodes == timesteps[81].episodes == {0: Episode(0, 40, truncated=True)}
    last_stack, first_stack = timesteps[40].frames[0], timesteps[41].frames[0]
    assert first_stack.shape == (4, 84, 84) and first_stack.dtype == np.uint8
    assert (first_stack == first_stack[0]).all() and not (last_stack == last_stack[0]).all()


@pytest.mark.parametrize(("life_signal", "expected_count"), [(True, 5), (False, 1)])
def test_lost_life_is_terminal_and_episode_continues(life_signal, expected_count):
    timesteps = collect_timesteps(Config(game="Breakout", life_signal=life_signal), 200, FIRE)
    end = next(step for step, timestep in enumerate(timesteps) if timestep.last[0])
    assert sum(timestep.terminal[0] for timestep in timesteps[: end + 2]) == expected_count
    assert timesteps[end].episodes[0][1:] == (end, False)


@pytest.mark.parametrize("clip_rewards", [True, False])
def test_score_sums_raw_rewards_of_one_episode(clip_rewards):
    config = Config(game="SpaceInvaders", max_episode_steps=150, clip_rewards=clip_rewards)
    timesteps = collect_timesteps(config, 301)
    rewards, raw_rewards = np.array([(t.reward[0], t.raw_reward[0]) for t in timesteps]).T
    np.testing.assert_array_equal(rewards, np.sign(raw_rewards) if clip_rewards else raw_rewards)
    assert timesteps[150].episodes[0].score == raw_rewards[:151].sum() >= 5
    assert timesteps[301].episodes[0].score == raw_rewards[151:].sum() >= 5


def test_send_steps_only_the_given_envs():
    with AtariEnv(Config(max_episode_steps=2), 2, np.random.default_rng(0)) as env:
        env.receive()
        ended = []
        for envs in ([1], [1, 0], [0]):
            env.send(np.zeros(len(envs), int), np.array(envs))
            timestep = env.receive()
            ended.append((timestep.last.tolist(), list(timestep.episodes)))
    assert ended == [([False], []), ([True, False], [1]), ([True], [0])]


def test_send_rejects_invalid_actions():
    """The first reset is never received, so this also exits with a reset in progress."""
    with AtariEnv(Config(), 1, np.random.default_rng(0)) as env:
        for actions in ([-1], [18], [0, 0]):
            with pytest.raises(ValueError, match="action ids"):
                env.send(np.array(actions))


@pytest.mark.parametrize("fire_on_reset", [True, False])
def test_breakout_serves_only_with_fire_on_reset(fire_on_reset):
    config = Config(game="Breakout", noop_max=0, fire_on_reset=fire_on_reset)
    timesteps = collect_timesteps(config, 60, action=NOOP)
    assert any(timestep.terminal[0] for timestep in timesteps) == fire_on_reset


def test_machado_protocol_starts_every_episode_from_one_state():
    config = Config(game="Freeway", **PROTOCOLS["machado"] | {"max_episode_steps": 1})
    first_timesteps = collect_timesteps(config, 8, action=NOOP)[::2]
    assert len({timestep.frames.tobytes() for timestep in first_timesteps}) == 1
    assert f"up to {0 if HAS_ENVPOOL_1_4 else 1} no-ops" in describe_protocol(config)


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_protocol_has_only_valid_settings(protocol):
    config = Config(**PROTOCOLS[protocol])
    assert {name: getattr(config, name) for name in PROTOCOLS[protocol]} == PROTOCOLS[protocol]


@pytest.mark.parametrize(
    ("settings", "expected_message"),
    [({"mode": 3}, "--mode=3.*Breakout.*0, 4, 8"), ({"difficulty": 2}, "--difficulty=2.*0, 1")],
)
def test_unknown_variant_is_refused_before_envpool_loads(settings, expected_message, monkeypatch):
    monkeypatch.delattr(envpool, "make_gymnasium")
    config = Config(game="Breakout", **settings)
    with pytest.raises(UserError, match=expected_message):
        resolve_game_options(config)
    with pytest.raises(UserError, match=expected_message):
        AtariEnv(config, 1, np.random.default_rng(0))
