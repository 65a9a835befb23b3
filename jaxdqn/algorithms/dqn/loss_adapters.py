"""Adapts a head's loss, or the user's loss function, to the learner."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp

from jaxdqn.algorithms.dqn.update import Loss, NetworkFunction
from jaxdqn.config.config import Config
from jaxdqn.errors import UserError
from jaxdqn.losses.q_learning import PENALTIES, LossOutputs, QFunction, TargetSpec
from jaxdqn.networks.heads import Head
from jaxdqn.replay.buffer import Transitions
from jaxdqn.runtime.extensions import find_component


@dataclasses.dataclass(frozen=True)
class HeadLoss:
    """The head's own loss, toward the target that the flags select."""

    head: Head
    target_spec: TargetSpec

    @property
    def metric_names(self) -> tuple[str, ...]:
        return self.head.metric_names

    def __call__(
        self, online: NetworkFunction, target: NetworkFunction, batch: Transitions
    ) -> LossOutputs:
        td_target = self.target_spec.make_target(
            _to_q_function(online), _to_q_function(target), batch
        )
        outputs = self.head.compute_loss(
            online(batch.s_tm1), batch.a_tm1, target(batch.s_t), td_target
        )
        return _validate_outputs(outputs, batch, f"{type(self.head).__name__}.compute_loss")


@dataclasses.dataclass(frozen=True)
class CustomLoss:
    """A function `loss(online, target, batch, config)` of Q-values, as in docs/extending.md."""

    function: Callable[..., Any]
    config: Config
    metric_names = ()

    def __call__(
        self, online: NetworkFunction, target: NetworkFunction, batch: Transitions
    ) -> LossOutputs:
        outputs = self.function(_to_q_function(online), _to_q_function(target), batch, self.config)
        return _validate_outputs(outputs, batch, f"--loss={self.config.loss}")


def build_loss(config: Config, head: Head) -> Loss:
    """Returns the head's loss if `--loss` is built in, and otherwise the user's."""
    function = find_component("loss", config.loss, PENALTIES, "LOSSES", config.extension)
    if config.loss in PENALTIES:
        return HeadLoss(head, TargetSpec.from_config(config))
    return CustomLoss(function, config)


def _to_q_function(network: NetworkFunction) -> QFunction:
    return lambda observations: network(observations).q_values


def _validate_outputs(outputs: Any, batch: Transitions, source: str) -> LossOutputs:
    shapes = [jnp.shape(x) for x in outputs[:2]] if isinstance(outputs, tuple | list) else []
    if shapes != [batch.a_tm1.shape] * 2:
        raise UserError(f"{source} must return a loss and an error, each of shape [batch]")
    return LossOutputs(*outputs)
