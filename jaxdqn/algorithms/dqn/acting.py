"""The compiled acting step, which inserts one pool's step into replay and scores its actions."""

import dataclasses
from collections.abc import Hashable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from jaxdqn.envs.rollout import StepInputs, make_empty_stacks
from jaxdqn.inference.policy import observe_step
from jaxdqn.networks.network import Network
from jaxdqn.replay import buffer, priorities
from jaxdqn.runtime.devices import AXIS
from jaxdqn.runtime.packing import PackedArrays
from jaxdqn.storage.array_schema import MAX_Q_VALUE


class ActorOutputs(NamedTuple):
    """Arrays of shape [envs, ...]."""

    state: Any
    scores: jax.Array
    frame: jax.Array  # The prepared frame to store.
    extras: Any = None  # To store with it.


class Actor(Hashable, Protocol):
    """A hashable behavior policy."""

    def make_initial_state(self, num_envs: int) -> Any: ...

    def __call__(
        self, variables: Any, state: Any, inputs: StepInputs, key: jax.Array
    ) -> ActorOutputs: ...


@dataclasses.dataclass(frozen=True)
class QActor:
    """Acts with the network that learns. Its state is the frame stacks."""

    network: Network
    stores_values: bool = False  # Whether each frame's extras have its largest Q-value.

    def make_initial_state(self, num_envs: int) -> np.ndarray:
        return make_empty_stacks(num_envs, self.network.preprocessor.frame_size)

    def __call__(
        self, variables: Any, state: Any, inputs: StepInputs, key: jax.Array
    ) -> ActorOutputs:
        stacks, q_values = observe_step(self.network, variables, state, inputs, key)
        return ActorOutputs(
            stacks,
            q_values,
            stacks[:, -1],
            {MAX_Q_VALUE: q_values.max(1)} if self.stores_values else None,
        )


class InsertionState(NamedTuple):
    """What an acting step changes. The counters are on the device, so that nothing is uploaded."""

    replay: buffer.ReplayState
    priorities: priorities.Priorities | None
    insert_count: jax.Array  # Whole vector steps.
    pool_index: jax.Array


def insert_and_act(
    actor: Actor,
    n_step: int,
    state: InsertionState,
    actor_state: Any,
    variables: Any,
    key: jax.Array,
    packed: PackedArrays,
) -> tuple[InsertionState, Any, jax.Array]:
    """Runs on one device's shard. It only writes to replay, so XLA never copies the buffer.

    Returns:
        The new state, the new actor state, and the scores [envs, actions].
    """
    inputs: StepInputs = packed.unpack()
    for index in (state.insert_count, state.pool_index, jax.lax.axis_index(AXIS)):
        key = jax.random.fold_in(key, index)
    outputs = actor(variables, actor_state, inputs, key)

    pool_size = len(inputs.frame)
    first_env = state.pool_index * pool_size
    new = buffer.ReplayState(
        outputs.frame, inputs.action, inputs.reward, inputs.terminal, inputs.last, outputs.extras
    )
    replay = buffer.insert_step(state.replay, state.insert_count, new, first_env)
    new_priorities = state.priorities and priorities.insert_step(
        state.priorities, replay, state.insert_count, n_step, first_env + jnp.arange(pool_size)
    )
    carry, pool_index = jnp.divmod(state.pool_index + 1, len(replay.last) // pool_size)
    state = InsertionState(replay, new_priorities, state.insert_count + carry, pool_index)
    return state, outputs.state, outputs.scores
