"""The rollout collector, through which every trainer and evaluation steps a pool of environments.

A step is one upload, one program and one wait for the action scores. Work that the caller
dispatches with that program is queued before the wait, so the device stays busy.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxdqn.config.constants import FRAME_SIZE, STACK_SIZE
from jaxdqn.envs.atari import AtariEnv, TimeStep
from jaxdqn.runtime import devices, distributed
from jaxdqn.runtime.packing import PackedArrays, pack_arrays

# (actor state, packed `StepInputs`) -> (actor state, scores [envs, actions]), on the device.
type Policy = Callable[[Any, PackedArrays], tuple[Any, jax.Array]]
type ActionSelector = Callable[[np.ndarray], np.ndarray]  # From scores to action indices [envs].


class StepInputs(NamedTuple):
    """What the device receives of one step, as [envs, ...]."""

    frame: Any  # uint8 [envs, 84, 84]
    reward: Any
    action: Any  # The index of the action that led to `frame`.
    terminal: Any
    last: Any
    first: Any  # `frame` starts an episode.


class RolloutCollector:
    """Alternates `receive` and `act`. The emulator steps between `act` and the next `receive`.

    Attributes:
        actor_state: The policy's device state, such as its frame stacks.
        actions: int [envs], the index of each environment's latest action.
    """

    def __init__(self, envs: AtariEnv, action_ids: Sequence[int], actor_state: Any) -> None:
        self.actor_state = actor_state
        self.actions = np.zeros(envs.num_envs, np.uint8)
        self._envs, self._action_ids = envs, np.array(action_ids, np.int32)
        self._inputs = make_initial_inputs(envs.num_envs)
        self._stepped_envs: np.ndarray | None = None

    def receive(self) -> TimeStep:
        """Waits for the emulator. The result has a row for each environment that stepped."""
        timestep = self._envs.receive()
        fields = [timestep.frames[:, -1], timestep.reward, timestep.terminal, timestep.last]
        if self._stepped_envs is not None:
            # Every step has the same shapes, so that the policy compiles once.
            rows, fields = (
                fields,
                [np.zeros((len(self.actions), *x.shape[1:]), x.dtype) for x in fields],
            )
            for field, new_rows in zip(fields, rows, strict=True):
                field[self._stepped_envs] = new_rows
        frame, reward, terminal, last = fields
        self._inputs = StepInputs(frame, reward, self.actions, terminal, last, self._inputs.last)
        return timestep

    def act(
        self, policy: Policy, select_actions: ActionSelector, active_envs: np.ndarray | None = None
    ) -> np.ndarray:
        """Starts the next step.

        Args:
            policy: Dispatches the program that consumes the last received step.
            select_actions: Runs on the host.
            active_envs: The sorted indices of the environments to step. None: all. One that is
                left out must stay out.

        Returns:
            The scores [envs, actions].
        """
        self.actor_state, device_scores = policy(self.actor_state, pack_arrays(self._inputs))
        scores = devices.get_local_shard(device_scores)
        self.actions = select_actions(scores).astype(np.uint8)
        action_ids = self._action_ids[self.actions]
        self._envs.send(action_ids if active_envs is None else action_ids[active_envs], active_envs)
        self._stepped_envs = active_envs
        return scores


class RewardAverager:
    """Computes `train/reward_per_step`, over all hosts."""

    def __init__(self) -> None:
        self._total, self._step_count = 0.0, 0

    def add_rewards(self, raw_rewards: np.ndarray) -> None:
        self._total += float(raw_rewards.sum())
        self._step_count += raw_rewards.size

    def pop_metrics(self) -> dict[str, float]:
        """Returns the mean since the last call."""
        total, step_count = np.sum(distributed.all_gather((self._total, self._step_count)), axis=0)
        self._total, self._step_count = 0.0, 0
        return {"train/reward_per_step": float(total / step_count)} if step_count else {}


def make_initial_inputs(num_envs: int) -> StepInputs:
    """Returns the step before the first, in which every episode has ended."""
    return StepInputs(
        frame=np.zeros((num_envs, FRAME_SIZE, FRAME_SIZE), np.uint8),
        reward=np.zeros(num_envs, np.float32),
        action=np.zeros(num_envs, np.uint8),
        terminal=np.zeros(num_envs, bool),
        last=np.ones(num_envs, bool),
        first=np.zeros(num_envs, bool),
    )


def make_empty_stacks(num_envs: int, frame_size: int) -> np.ndarray:
    return np.zeros((num_envs, STACK_SIZE, frame_size, frame_size), np.uint8)


def select_epsilon_greedy(
    epsilon: float, rng: np.random.Generator, scores: np.ndarray
) -> np.ndarray:
    """Returns each row's argmax, or a uniform action index with probability `epsilon`."""
    random_actions = rng.integers(scores.shape[1], size=len(scores))
    return np.where(rng.random(len(scores)) < epsilon, random_actions, scores.argmax(axis=1))


def sample_softmax(rng: np.random.Generator, logits: np.ndarray) -> np.ndarray:
    """Samples an action index from each row of `logits`."""
    return np.argmax(logits + rng.gumbel(size=logits.shape), axis=1)
