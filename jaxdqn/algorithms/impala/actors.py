"""IMPALA's actors, and the regrouping of their unrolls into batches."""

import functools
import threading
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxdqn.envs.atari import Episode, TimeStep
from jaxdqn.envs.rollout import Policy, RolloutCollector, sample_softmax
from jaxdqn.inference.policy import observe_step
from jaxdqn.networks.network import Network
from jaxdqn.runtime.packing import PackedArrays
from jaxdqn.runtime.timers import PhaseTimer
from jaxdqn.transfer.kickstarting import Kickstarter


class Unrolls(NamedTuple):
    """T steps of some environments. An unroll's last observation is the first of its next."""

    observations: Any  # uint8 [env, T + 1, 4, size, size], on a device.
    last: Any  # [env, T]: the episode had ended before this action, so the step is a reset.
    action: Any  # [env, T]
    logits: Any  # [env, T, actions], of the behavior policy.
    reward: Any  # [env, T], of the action.
    terminal: Any  # [env, T]: do not bootstrap from the observation that the action led to.
    policy_version: Any  # [env]: the update count of the behavior policy.
    teacher_policy: Any = None  # [env, T + 1, actions], with kickstarting.


class ActorState(NamedTuple):
    stacks: Any
    teacher_stacks: Any = None  # With kickstarting, as is the next field.
    teacher_policy: Any = None


class ActorResult(NamedTuple):
    unrolls: Unrolls
    episodes: list[Episode]
    raw_rewards: np.ndarray
    timer: PhaseTimer


class _StepRecord(NamedTuple):
    timestep: TimeStep
    observations: tuple[jax.Array, jax.Array | None]  # The stacks, and the teacher's policy.
    logits: np.ndarray
    action: np.ndarray


class Actor:
    """Collects unrolls from its own pool. It runs only single-device programs, on any thread."""

    def __init__(
        self,
        collector: RolloutCollector,
        unroll_length: int,
        rng: np.random.Generator,
        stop: threading.Event,
    ) -> None:
        self._collector, self._unroll_length, self._stop = collector, unroll_length, stop
        self._select_actions = functools.partial(sample_softmax, rng)
        self._carried_records: list[_StepRecord] = []

    def collect_unrolls(self, policy: Policy, policy_version: int) -> ActorResult:
        """Takes `unroll_length` steps. Raises `InterruptedError` once `stop` is set."""
        records, timer = list(self._carried_records), PhaseTimer()
        episodes: list[Episode] = []
        while len(records) <= self._unroll_length:
            if self._stop.is_set():
                raise InterruptedError
            with timer.measure("actors_emulator"):
                timestep = self._collector.receive()
            with timer.measure("actors_policy"):
                logits = self._collector.act(policy, self._select_actions)
            stacks, _, teacher_policy = self._collector.actor_state
            records.append(
                _StepRecord(timestep, (stacks, teacher_policy), logits, self._collector.actions)
            )
            episodes += timestep.episodes.values()
        self._carried_records = records[-1:]

        timesteps, observations, all_logits, actions = zip(*records, strict=True)
        stacks, teacher_policy = _stack_in_time(observations)
        unrolls = Unrolls(
            observations=stacks,
            teacher_policy=jax.device_get(teacher_policy),
            last=np.stack([timestep.last for timestep in timesteps[:-1]], 1),
            action=np.stack(actions[:-1], 1).astype(np.int32),
            logits=np.stack(all_logits[:-1], 1),
            reward=np.stack([timestep.reward for timestep in timesteps[1:]], 1),
            terminal=np.stack([timestep.terminal for timestep in timesteps[1:]], 1),
            policy_version=np.full(len(logits), policy_version, np.int32),
        )
        return ActorResult(
            unrolls, episodes, np.stack([step.raw_reward for step in timesteps[1:]]), timer
        )


def compute_policy_logits(
    network: Network,
    kickstarter: Kickstarter | None,
    variables: Any,
    state: ActorState,
    packed: PackedArrays,
) -> tuple[ActorState, jax.Array]:
    """An actor's policy. `variables` are the student's and the teacher's."""
    inputs = packed.unpack()
    stacks, logits = observe_step(network, variables[0], state.stacks, inputs)
    teacher = (
        kickstarter.observe_step(variables[1], state.teacher_stacks, inputs) if kickstarter else ()
    )
    return ActorState(stacks, *teacher), logits


class UnrollBatcher:
    """Regroups unrolls, first in first out, into batches of `batch_size` unrolls on `device`."""

    def __init__(self, batch_size: int, device: Any) -> None:
        self._batch_size, self._device = batch_size, device
        self._pending: list[Unrolls] = []

    def add_unrolls(self, unrolls: Unrolls) -> list[Unrolls]:
        """Returns the batches that `unrolls` complete."""
        if len(unrolls.action) == self._batch_size:
            return [unrolls]
        self._pending.append(
            unrolls._replace(observations=jax.device_put(unrolls.observations, self._device))
        )
        count = sum(len(pending.action) for pending in self._pending)
        if count < self._batch_size:
            return []
        boundaries = tuple(range(self._batch_size, count, self._batch_size))
        observations, *host_fields = zip(*self._pending, strict=True)
        fields = [
            np.split(np.concatenate(parts), boundaries)
            for parts in host_fields
            if parts[0] is not None
        ]
        batches = list(map(Unrolls, _regroup_rows(observations, boundaries), *fields))
        self._pending = [batches.pop()] if count % self._batch_size else []
        return batches


@jax.jit
def _stack_in_time(steps: tuple[Any, ...]) -> Any:
    return jax.tree.map(lambda *arrays: jnp.stack(arrays, axis=1), *steps)


@functools.partial(jax.jit, static_argnums=1)
def _regroup_rows(parts: tuple[jax.Array, ...], boundaries: tuple[int, ...]) -> list[jax.Array]:
    return jnp.split(jnp.concatenate(parts), boundaries)
