"""The replay buffer: a circular buffer of single frames for each environment.

Frame stacks and n-step returns are built at sampling. The buffer has no cursor: callers pass
`insert_count`, the number of vector steps inserted so far, and vector step `t` is at index
`t % capacity`.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxdqn.config.constants import STACK_SIZE

HISTORY = STACK_SIZE - 1  # Earlier indices that a frame stack reads.
_CANDIDATE_COUNT = 4  # Rejection-sampling attempts at avoiding an episode's last frame.


class ReplayState(NamedTuple):
    """A whole buffer as [env, capacity, ...], or one vector step as [env, ...]."""

    frame: jax.Array  # uint8 [..., size, size]
    action: jax.Array  # The action that led to this frame.
    reward: jax.Array  # The reward of that action.
    terminal: jax.Array  # Do not bootstrap from this frame.
    last: jax.Array  # No transition starts at this frame, and the next index starts a new stack.
    extras: Any = None  # Further arrays that an algorithm stores with each frame.


class Transitions(NamedTuple):
    """A batch of n-step transitions: the target is `r_t + discount_t * value(s_t)`."""

    s_tm1: jax.Array  # uint8 [batch, 4, size, size]
    a_tm1: jax.Array
    r_t: jax.Array
    discount_t: jax.Array
    s_t: jax.Array
    extras: Any = None  # Of the frame that `a_tm1` led to.
    key: Any = None  # A PRNG key for the loss, unique to this update and device.
    step: Any = None  # The run's step at this update.


class SampleIndices(NamedTuple):
    """Where each sample starts, and its weight in the loss: 0 if no transition starts there."""

    env: jax.Array
    start: jax.Array
    weight: jax.Array


def make_buffer(num_envs: int, capacity: int, frame_size: int, extras: Any = None) -> ReplayState:
    """Returns an empty buffer. `extras` has the shapes and dtypes of one frame's extras."""
    shape = (num_envs, capacity)
    return ReplayState(
        frame=jnp.zeros((*shape, frame_size, frame_size), jnp.uint8),
        action=jnp.zeros(shape, jnp.uint8),
        reward=jnp.zeros(shape, jnp.float32),
        terminal=jnp.zeros(shape, bool),
        last=jnp.ones(shape, bool),  # Excludes unwritten indices from samples and stacks.
        extras=jax.tree.map(lambda x: jnp.zeros(shape + x.shape, x.dtype), extras),
    )


def get_min_capacity(n_step: int) -> int:
    """Returns the capacity for each environment that holds one n-step transition."""
    return HISTORY + 1 + n_step


def insert_step(
    replay: ReplayState, insert_count: jax.Array, new: ReplayState, first_env: Any = 0
) -> ReplayState:
    """Writes vector step `insert_count` of the environments from `first_env` on.

    The write is in place if the caller donates `replay`.
    """
    index = insert_count % replay.last.shape[1]

    def write(stored: jax.Array, rows: jax.Array) -> jax.Array:
        start = (first_env, index, *[0] * (stored.ndim - 2))
        return jax.lax.dynamic_update_slice(stored, rows[:, None].astype(stored.dtype), start)

    return ReplayState(*jax.tree.map(write, replay, new))


def truncate_episodes(replay: ReplayState, insert_count: int) -> ReplayState:
    """Ends the running episodes as a time limit would, so that no sample spans a resume."""
    capacity = replay.last.shape[1]
    is_newest = jnp.arange(capacity) == (insert_count - 1) % capacity
    return replay._replace(last=replay.last | is_newest)


def sample_uniform(
    replay: ReplayState, insert_count: jax.Array, key: jax.Array, batch_size: int, n_step: int
) -> SampleIndices:
    """Samples among the indices that have a whole stack and `n_step` successors."""
    num_envs, capacity = replay.last.shape
    oldest = jnp.maximum(insert_count - capacity + HISTORY, 0)
    limit = (insert_count - n_step - oldest) * num_envs
    flat_index = jax.random.randint(key, (batch_size, _CANDIDATE_COUNT), 0, limit)
    env, index = flat_index % num_envs, (oldest + flat_index // num_envs) % capacity
    is_valid = ~replay.last[env, index]
    selected = (jnp.arange(batch_size), jnp.argmax(is_valid, axis=1))
    return SampleIndices(env[selected], index[selected], is_valid[selected].astype(jnp.float32))


def gather_transitions(
    replay: ReplayState, samples: SampleIndices, n_step: int, discount: float
) -> Transitions:
    """Returns the transitions at `samples`. One ends early at a terminal or last frame."""
    capacity = replay.last.shape[1]
    env = samples.env[:, None]
    successors = (samples.start[:, None] + jnp.arange(1, n_step + 1)) % capacity
    is_boundary = replay.terminal[env, successors] | replay.last[env, successors]
    length = jnp.where(is_boundary, jnp.arange(1, n_step + 1), n_step).min(axis=1)
    weights = jnp.where(jnp.arange(n_step) < length[:, None], discount ** jnp.arange(n_step), 0)
    end = (samples.start + length) % capacity
    return Transitions(
        s_tm1=_gather_stacks(replay, env, samples.start),
        a_tm1=replay.action[samples.env, successors[:, 0]].astype(jnp.int32),
        r_t=(replay.reward[env, successors] * weights).sum(axis=1),
        discount_t=jnp.where(replay.terminal[samples.env, end], 0, discount**length),
        s_t=_gather_stacks(replay, env, end),
        extras=jax.tree.map(lambda x: x[samples.env, successors[:, 0]], replay.extras),
    )


def _gather_stacks(replay: ReplayState, env: jax.Array, newest: jax.Array) -> jax.Array:
    capacity = replay.last.shape[1]
    ages = jnp.arange(HISTORY)
    is_previous_episode = replay.last[env, (newest[:, None] - 1 - ages) % capacity]
    # A new episode repeats its first frame, as EnvPool does.
    max_age = jnp.where(is_previous_episode, ages, HISTORY).min(axis=1, keepdims=True)
    rows = (newest[:, None] - jnp.minimum(jnp.arange(HISTORY, -1, -1), max_age)) % capacity
    # Two indices, since one flat int32 index into pixels overflows at 304,349 frames. The barriers
    # stop XLA from recomputing the indices for every pixel.
    env, rows = jax.lax.optimization_barrier((env, rows))
    return jax.lax.optimization_barrier(replay.frame.at[env, rows].get(mode="promise_in_bounds"))
