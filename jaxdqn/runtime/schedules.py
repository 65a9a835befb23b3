"""Quantities that are functions of the step."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxdqn.config.parsers import Schedule, get_breakpoints


def has_crossed_multiple(period: int, before: Any, after: Any) -> Any:
    """Returns whether a multiple of `period` is in (before, after]. False if `period` is 0."""
    return period > 0 and after // period > before // period


def evaluate_schedule(schedule: Schedule, step: jax.Array) -> jax.Array:
    """Returns a piecewise-linear schedule's value at `step`, on the device."""
    steps, values = get_breakpoints(schedule)
    # A chain of selects fuses into one kernel, whereas `jnp.interp` searches in a loop.
    value = jnp.float32(values[0])
    for start, end, before, after in zip(steps, steps[1:], values, values[1:], strict=False):
        fraction = jnp.minimum((step - start) / (end - start), 1)
        value = jnp.where(step > start, (1 - fraction) * before + fraction * after, value)
    return value
