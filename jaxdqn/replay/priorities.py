"""Proportional prioritized experience replay (PER; Schaul et al., 2016).

Indices are grouped in blocks, and sampling selects a block and then an index in it. That is two
wide operations where a binary sum tree needs twenty narrow ones. An index that may not start a
sample has priority 0.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxdqn.replay.buffer import HISTORY, ReplayState, SampleIndices

_MIN_PRIORITY = 1e-6


class Priorities(NamedTuple):
    values: jax.Array  # [env, block, offset in the block]
    block_sums: jax.Array  # [env, block]
    max_priority: jax.Array  # [env]: the largest so far, which every new transition gets.


def make_priorities(num_envs: int, capacity: int, block_size: int) -> Priorities:
    """Returns the priorities of an empty buffer."""
    shape = (num_envs, -(-capacity // block_size))
    return Priorities(jnp.zeros((*shape, block_size)), jnp.zeros(shape), jnp.ones(num_envs))


def insert_step(
    priorities: Priorities, replay: ReplayState, insert_count: jax.Array, n_step: int, env: Any
) -> Priorities:
    """Follows `buffer.insert_step` of vector step `insert_count`, for the int [n] rows `env`."""
    capacity = replay.last.shape[1]
    # Index `insert_count - n_step` becomes sampleable, and `insert_count + HISTORY` invalid.
    sampleable, invalidated = (
        (insert_count - n_step) % capacity,
        (insert_count + HISTORY) % capacity,
    )
    initial = jnp.where(replay.last[env, sampleable], 0, priorities.max_priority[env])
    return _assign_priorities(
        priorities,
        jnp.tile(env, 2),
        jnp.repeat(jnp.stack([sampleable, invalidated]), len(env)),
        jnp.concatenate([initial, jnp.zeros_like(initial)]),
    )


def sample_prioritized(
    priorities: Priorities, key: jax.Array, batch_size: int, importance_exponent: jax.Array
) -> SampleIndices:
    """Stratified sampling, with unnormalized importance sampling weights p ** -exponent."""
    _, block_count, block_size = priorities.values.shape
    stratum_fraction, block_fraction = jax.random.uniform(key, (2, batch_size))
    cumulative = jnp.cumsum(priorities.block_sums.ravel())
    thresholds = (jnp.arange(batch_size) + stratum_fraction) / batch_size * cumulative[-1]
    flat_block = jnp.minimum((cumulative <= thresholds[:, None]).sum(axis=1), len(cumulative) - 1)
    env, block = jnp.divmod(flat_block, block_count)

    within_block = jnp.cumsum(priorities.values[env, block], axis=1)
    offset = jnp.argmax(within_block > block_fraction[:, None] * within_block[:, -1:], axis=1)
    priority = priorities.values[env, block, offset]
    weight = jnp.where(priority > 0, (priority / cumulative[-1]) ** -importance_exponent, 0)
    return SampleIndices(env, block * block_size + offset, weight)


def update_priorities(
    priorities: Priorities, samples: SampleIndices, errors: jax.Array, exponent: float
) -> Priorities:
    """Sets the priority of each valid sample to `abs(errors) ** exponent`."""
    new = jnp.where(samples.weight > 0, jnp.maximum(jnp.abs(errors) ** exponent, _MIN_PRIORITY), 0)
    priorities = _assign_priorities(priorities, samples.env, samples.start, new)
    return priorities._replace(max_priority=jnp.maximum(priorities.max_priority, new.max()))


def _assign_priorities(
    priorities: Priorities, env: jax.Array, index: jax.Array, new: jax.Array
) -> Priorities:
    block, offset = jnp.divmod(index, priorities.values.shape[-1])
    # A batch can repeat an index with different values, and a GPU's scatter would then keep an
    # arbitrary one. The maximum does not depend on the order.
    values = priorities.values.at[env, block, offset].set(0).at[env, block, offset].max(new)
    # Recomputed, so that rounding errors do not accumulate.
    block_sums = priorities.block_sums.at[env, block].set(values[env, block].sum(axis=1))
    return priorities._replace(values=values, block_sums=block_sums)
