"""Runs whole episodes with an agent, and reports their unclipped returns."""

import functools
from collections.abc import Callable, Iterator
from statistics import fmean

import jax
import numpy as np

from jaxdqn.config.config import Config
from jaxdqn.envs.atari import AtariEnv, Episode, TimeStep, is_one_game_tennis
from jaxdqn.envs.rollout import RolloutCollector, make_empty_stacks, select_epsilon_greedy
from jaxdqn.inference.agent import Agent, make_agent
from jaxdqn.inference.dormancy import DormancyMonitor
from jaxdqn.inference.policy import make_policy
from jaxdqn.networks.network import Variables
from jaxdqn.runtime.rng import make_rng
from jaxdqn.storage.metrics import Metrics

# Constants, so that a seed gives the same episodes on any machine.
MAX_EVALUATION_ENVS = 32
_STEPS_PER_ENV = 4_000  # With a budget in steps, each environment exceeds it by half an episode.
_MIN_TENNIS_GAME_RETURN = -4


def run_episodes(
    agent: Agent,
    config: Config,
    rng: np.random.Generator,
    on_step: Callable[[], None] = lambda: None,
    on_observations: Callable[[jax.Array, np.ndarray], None] = lambda stacks, envs: None,
) -> list[Episode]:
    """Runs `config.eval_episodes` episodes, or starts episodes until `eval_steps` are taken.

    Every episode that starts is finished and counted: taking the first to finish would be biased
    toward short ones.

    Args:
        agent: The policy, which acts with `config.eval_epsilon`.
        config: The game and the evaluation flags.
        rng: Seeds the environments and the random actions.
        on_step: Called at every vector step. It may raise to abandon the evaluation.
        on_observations: Called at every vector step, with the prepared stacks [envs, 4, size, size]
            and the indices of those that are in an episode.
    """
    if config.eval_steps:
        num_envs = min(-(-config.eval_steps // _STEPS_PER_ENV), MAX_EVALUATION_ENVS)
        remaining_episodes = np.full(num_envs, np.inf)
    else:
        num_envs = min(config.eval_episodes, MAX_EVALUATION_ENVS)
        remaining_episodes = np.bincount(np.arange(config.eval_episodes) % num_envs).astype(float)

    episodes: list[Episode] = []
    step_count = 0
    with AtariEnv(config, num_envs, rng) as envs:
        collector, act = _make_collector(agent, envs, config.eval_epsilon, rng)
        while True:
            on_step()
            finished = collector.receive().episodes
            for env, episode in finished.items():
                episodes.append(episode)
                remaining_episodes[env] -= 1
                if 0 < config.eval_steps <= step_count:
                    remaining_episodes[env] = 0
            active_envs = np.flatnonzero(remaining_episodes)
            if not len(active_envs):
                return episodes
            act(active_envs)
            on_observations(collector.actor_state, active_envs)
            # The step after an episode's last frame is a reset.
            step_count += len(active_envs) - sum(remaining_episodes[env] > 0 for env in finished)


def iterate_timesteps(
    agent: Agent, envs: AtariEnv, epsilon: float, rng: np.random.Generator
) -> Iterator[TimeStep]:
    """Yields every step of an epsilon-greedy agent, without end. `envs` is idle at each yield."""
    collector, act = _make_collector(agent, envs, epsilon, rng)
    while True:
        yield collector.receive()
        act()


def render_episode(
    agent: Agent, config: Config, rng: np.random.Generator, on_end: Callable[[Episode], None]
) -> Iterator[np.ndarray]:
    """Yields the uint8 [height, width, 3] screen at each step of one episode."""
    with AtariEnv(config, 1, rng, render=True) as envs:
        for timestep in iterate_timesteps(agent, envs, config.eval_epsilon, rng):
            yield envs.render()
            if timestep.episodes:
                on_end(timestep.episodes[0])
                return


def evaluate_in_training(
    config: Config, step: int, variables: Variables, on_step: Callable[[], None]
) -> tuple[float, Metrics]:
    """Returns the score that selects the best checkpoint, and the `eval/` metrics."""
    rng = make_rng(config.seed, "evaluation in training", step)
    agent = make_agent(config, step, variables)
    monitor = DormancyMonitor(agent.network, agent.variables)
    episodes = run_episodes(agent, config, rng, on_step, monitor.add_observations)
    # An endless rally has a return of 0, and must not outrank an agent that finishes its games.
    truncation_loses = is_one_game_tennis(config)
    score = fmean(
        _MIN_TENNIS_GAME_RETURN if episode.truncated and truncation_loses else episode.score
        for episode in episodes
    )
    return score, summarize_episodes("eval", episodes) | monitor.get_metrics()


def summarize_episodes(prefix: str, episodes: list[Episode]) -> Metrics:
    """Returns `PREFIX/return` and its siblings, or nothing for no episodes."""
    if not episodes:
        return {}
    return {
        f"{prefix}/return": fmean(episode.score for episode in episodes),
        f"{prefix}/max_return": max(episode.score for episode in episodes),
        f"{prefix}/length": fmean(episode.length for episode in episodes),
        f"{prefix}/episodes": len(episodes),
        f"{prefix}/truncated": sum(episode.truncated for episode in episodes),
    }


def _make_collector(
    agent: Agent, envs: AtariEnv, epsilon: float, rng: np.random.Generator
) -> tuple[RolloutCollector, Callable[..., np.ndarray]]:
    """Returns a collector, and its `act` bound to the agent."""
    stacks = make_empty_stacks(envs.num_envs, agent.config.frame_size)
    collector = RolloutCollector(envs, agent.config.action_ids, stacks)
    policy = make_policy(agent.network, agent.variables)
    select_actions = functools.partial(select_epsilon_greedy, epsilon, rng)
    return collector, functools.partial(collector.act, policy, select_actions)
