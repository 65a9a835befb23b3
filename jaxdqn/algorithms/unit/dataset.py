"""Records a game's standard frames, under a random policy or an agent."""

import dataclasses
import itertools
from collections.abc import Iterator

import numpy as np

from jaxdqn.config.config import Config
from jaxdqn.envs.atari import AtariEnv, TimeStep, check_model_compatibility
from jaxdqn.errors import UserError, prefix_errors
from jaxdqn.inference.agent import Agent, load_agent
from jaxdqn.inference.evaluation import iterate_timesteps

POLICY_FLAGS = ("source_agent", "target_agent")  # By domain.
_EPSILON = 0.05  # A greedy agent would repeat one rally.


def load_policy(config: Config, domain: int, game: str) -> Agent | None:
    """Returns the agent that collects the frames of `game`, or None for a random policy."""
    flag = POLICY_FLAGS[domain]
    if not (path := getattr(config, flag)):
        return None
    with prefix_errors(f"--{flag}"):
        agent = load_agent(path, extension=config.extension)
        if agent.config.game != game:
            raise UserError(f"{path} plays {agent.config.game}; give an agent for {game}")
        check_model_compatibility(agent.config, dataclasses.replace(config.source, game=game))
    return agent


def record_frames(
    config: Config,
    agent: Agent | None,
    rng: np.random.Generator,
    num_envs: int,
    length: int,
    stride: int = 1,
) -> np.ndarray:
    """Returns uint8 [num_envs, length, 84, 84]: the frame of every `stride`-th step."""
    with AtariEnv(config, num_envs, rng) as envs:
        timesteps = (
            iterate_timesteps(agent, envs, _EPSILON, rng)
            if agent
            else _iterate_random_timesteps(config, envs, rng)
        )
        selected = itertools.islice(timesteps, stride - 1, length * stride, stride)
        return np.stack([timestep.frames[:, -1].copy() for timestep in selected], axis=1)


def _iterate_random_timesteps(
    config: Config, envs: AtariEnv, rng: np.random.Generator
) -> Iterator[TimeStep]:
    while True:
        yield envs.receive()
        envs.send(rng.choice(config.action_ids, envs.num_envs))
