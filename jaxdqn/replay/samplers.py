"""Samplers: each turns the buffer into the batch of one update, on one device."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxdqn.losses.q_learning import compute_lambda_returns
from jaxdqn.replay import buffer
from jaxdqn.replay.buffer import ReplayState, SampleIndices, Transitions
from jaxdqn.replay.priorities import Priorities, sample_prioritized
from jaxdqn.runtime.devices import AXIS


class SampleRequest(NamedTuple):
    """The inputs of `sample_batch` that change from update to update."""

    insert_count: jax.Array
    key: jax.Array  # Shared by the updates at one step.
    gradient_step: jax.Array  # The update's index among those at its step.
    priorities: Priorities | None
    importance_exponent: jax.Array


@dataclasses.dataclass(frozen=True)
class ReplaySampler:
    """n-step transitions: uniform, or prioritized if the request has priorities."""

    batch_size: int
    n_step: int
    discount: float

    def sample_batch(
        self, replay: ReplayState, request: SampleRequest
    ) -> tuple[SampleIndices, Transitions]:
        """Returns the indices, with weights of at most 1, and their transitions."""
        key = jax.lax.select(
            request.gradient_step == 0,
            request.key,
            jax.random.fold_in(request.key, request.gradient_step),
        )
        if request.priorities is None:
            samples = buffer.sample_uniform(
                replay, request.insert_count, key, self.batch_size, self.n_step
            )
        else:
            samples = sample_prioritized(
                request.priorities, key, self.batch_size, request.importance_exponent
            )
            max_weight = jnp.maximum(jax.lax.pmax(samples.weight.max(), AXIS), 1)
            samples = samples._replace(weight=samples.weight / max_weight)
        return samples, buffer.gather_transitions(replay, samples, self.n_step, self.discount)


@dataclasses.dataclass(frozen=True)
class RolloutSampler:
    """Shuffled minibatches of the latest rollout, with Q(lambda) returns (PQN).

    The buffer's `extras[value_key]` must be each frame's largest Q-value.
    """

    batch_size: int
    unroll_length: int
    discount: float
    td_lambda: float
    value_key: str

    def sample_batch(
        self, replay: ReplayState, request: SampleRequest
    ) -> tuple[SampleIndices, Transitions]:
        """Returns the indices and their transitions, whose `r_t` is the whole return."""
        num_envs, capacity = replay.last.shape
        successors = (request.insert_count + jnp.arange(-self.unroll_length, 0)) % capacity
        reward, terminal, last, value = (
            x[:, successors].T
            for x in (replay.reward, replay.terminal, replay.last, replay.extras[self.value_key])
        )
        returns = compute_lambda_returns(
            reward, self.discount * ~terminal, value, self.td_lambda * ~last
        )

        epoch, minibatch = jnp.divmod(request.gradient_step, returns.size // self.batch_size)
        order = jax.random.permutation(jax.random.fold_in(request.key, epoch), returns.size)
        time, env = jnp.divmod(order.reshape(-1, self.batch_size)[minibatch], num_envs)
        index = (successors[time] - 1) % capacity
        samples = SampleIndices(env, index, (~replay.last[env, index]).astype(jnp.float32))
        batch = buffer.gather_transitions(replay, samples, 1, 0.0)
        return samples, batch._replace(r_t=returns[time, env])
