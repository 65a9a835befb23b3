"""UNIT's compiled iteration. Every function is pure, and runs on one device's shard."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxdqn.algorithms.unit import losses
from jaxdqn.config.constants import FRAME_SIZE
from jaxdqn.networks.network import Params
from jaxdqn.networks.unit import Unit, to_pixels
from jaxdqn.runtime.devices import AXIS, compute_mean_gradient
from jaxdqn.training.optimizers import Optimizer

METRIC_NAMES = ("loss", "loss/discriminator", *(f"loss/{name}" for name in losses.TERM_NAMES))


@dataclasses.dataclass(frozen=True)
class UpdateSpec:
    """The compile-time constants of an iteration."""

    unit: Unit
    optimizer: Optimizer
    batch_size: int  # For each device and domain.
    training_frame_count: int  # The frames from this index on are held out.
    roll: bool
    term_weights: tuple[float, ...]  # By `losses.TERM_NAMES`.
    object_weight: float


class LearnerState(NamedTuple):
    params: Params
    discriminators: Params
    optimizer_state: optax.OptState
    discriminator_optimizer_state: optax.OptState
    update_count: Any
    metric_sums: Any  # By METRIC_NAMES, since they were last logged.


def make_state(unit: Unit, optimizer: Optimizer, key: jax.Array) -> LearnerState:
    translator_key, discriminator_key = jax.random.split(key)
    params, discriminators = unit.init(translator_key), unit.init_discriminators(discriminator_key)
    optimizer_states = optimizer.init(params), optimizer.init(discriminators)
    return LearnerState(
        params, discriminators, *optimizer_states, jnp.int32(0), jnp.zeros(len(METRIC_NAMES))
    )


def apply_update(
    spec: UpdateSpec, state: LearnerState, frames: jax.Array, key: jax.Array
) -> LearnerState:
    """Updates the translator and the discriminators, from the same fakes.

    Args:
        spec: The constants.
        state: The state before the iteration.
        frames: The dataset, as preprocessed uint8 [2, N, 84, 84].
        key: The run's key.
    """
    step = state.update_count + 1
    key = jax.random.fold_in(jax.random.fold_in(key, step), jax.lax.axis_index(AXIS))
    index_key, roll_key, noise_key = jax.random.split(key, 3)
    shape = (2, spec.batch_size)
    batch = frames[
        jnp.arange(2)[:, None], jax.random.randint(index_key, shape, 0, spec.training_frame_count)
    ]
    if spec.roll:
        # Otherwise the discriminators reject a player at a position that only paddles reach.
        roll = jnp.vectorize(lambda x, shift: jnp.roll(x, shift, 1), signature="(y,x),()->(y,x)")
        batch = roll(batch, jax.random.randint(roll_key, shape, 0, FRAME_SIZE))
    real = list(to_pixels(batch))
    frozen_discriminators = jax.lax.pcast(state.discriminators, AXIS, to="varying")

    def compute_translator_loss(params: Params) -> tuple[jax.Array, Any]:
        by_name, fakes = losses.compute_translator_terms(
            spec.unit, params, frozen_discriminators, real, noise_key, spec.object_weight
        )
        terms = [by_name[name] for name in losses.TERM_NAMES]
        weighted = [
            weight * term for weight, term in zip(spec.term_weights, terms, strict=True) if weight
        ]
        return jnp.asarray(sum(weighted, jnp.float32(0))), (jnp.stack(terms), fakes)

    (loss, (terms, fakes)), grads = compute_mean_gradient(compute_translator_loss, state.params)
    params, optimizer_state = spec.optimizer.apply_gradients(
        state.params, grads, state.optimizer_state, step
    )
    (discriminator_loss, _), grads = compute_mean_gradient(
        lambda params: (losses.compute_discriminator_loss(spec.unit, params, real, fakes), None),
        state.discriminators,
    )
    discriminators, discriminator_optimizer_state = spec.optimizer.apply_gradients(
        state.discriminators, grads, state.discriminator_optimizer_state, step
    )
    metrics = jnp.hstack([loss, discriminator_loss, jax.lax.pmean(terms, AXIS)])
    return LearnerState(
        params,
        discriminators,
        optimizer_state,
        discriminator_optimizer_state,
        step,
        state.metric_sums + metrics,
    )


def loop_updates(
    spec: UpdateSpec, state: LearnerState, frames: jax.Array, key: jax.Array, count: jax.Array
) -> LearnerState:
    """Applies a run-time number of iterations."""
    return jax.lax.fori_loop(
        0, count, lambda _, state: apply_update(spec, state, frames, key), state
    )
