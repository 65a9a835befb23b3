import jax
import numpy as np
import pytest

from jaxdqn.inference import evaluation
from jaxdqn.inference.agent import make_agent
from jaxdqn.networks.network import build_network
from jaxdqn.runtime.rng import make_rng
from tests import toy


def run_idle_agent(**changes):
    """Breakout by an agent that always presses NOOP."""
    config = toy.make_config(**{"game": "Breakout", "action_set": "minimal"} | changes)
    params = jax.tree.map(
        lambda x: np.zeros(x.shape, x.dtype), build_network(config).get_parameter_shapes()
    )
    agent = make_agent(config, 0, {"params": params, "background": np.zeros((84, 84), np.uint8)})
    return evaluation.run_episodes(agent, config, make_rng(0, "test"))


def test_idle_agent_is_truncated_at_time_limit():
    episodes = run_idle_agent(eval_epsilon=0, max_episode_steps=100)
    assert [(episode.length, episode.truncated) for episode in episodes] == [(100, True)] * 2


def test_each_env_supplies_fixed_number_of_episodes(monkeypatch):
    finished_envs = []

    class RecordingEnv(evaluation.AtariEnv):
        def receive(self):
            timestep = super().receive()
            finished_envs.extend(timestep.episodes)
            return timestep

    monkeypatch.setattr(evaluation, "AtariEnv", RecordingEnv)
    monkeypatch.setattr(evaluation, "MAX_EVALUATION_ENVS", 3)
    episodes = run_idle_agent(eval_episodes=7, eval_epsilon=1, max_episode_steps=27_000)
    assert np.bincount(finished_envs).tolist() == [3, 2, 2]
    # Losing five lives takes over 100 steps, so every episode is whole.
    assert all(episode.length > 100 and not episode.truncated for episode in episodes)


@pytest.mark.parametrize(("budget", "count"), [(1, 1), (60, 2), (61, 3)])
def test_step_budget_finishes_every_started_episode(budget, count):
    assert [
        episode.length for episode in run_idle_agent(eval_steps=budget, max_episode_steps=30)
    ] == [30] * count
