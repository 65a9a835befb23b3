"""The optimizer as an Optax chain: freezing, clipping, weight decay, a base optimizer and rates."""

import dataclasses
import functools
from collections.abc import Callable, Collection
from typing import Any, Self

import jax
import optax
from jax.flatten_util import ravel_pytree

from jaxdqn.config.config import Config
from jaxdqn.config.parsers import MAX_STEPS, Schedule
from jaxdqn.errors import UserError
from jaxdqn.networks.network import Params
from jaxdqn.runtime.extensions import find_component
from jaxdqn.runtime.schedules import evaluate_schedule


@functools.cache
def _make_cached(factory: Callable[..., Any], **hyperparameters: Any) -> Any:
    return factory(1.0, **hyperparameters)


# Each takes the `Config`, and returns an optimizer with a learning rate of 1. Equal settings
# return the same object, so that runs share compiled programs.
OPTIMIZERS: dict[str, Callable[..., optax.GradientTransformation]] = {
    "adam": lambda config, b1=0.9: _make_cached(optax.adam, b1=b1, eps=config.adam_epsilon),
    "radam": lambda config, b1=0.9: _make_cached(optax.radam, b1=b1, eps=config.adam_epsilon),
    # Centered, as in Mnih et al. (2015).
    "rmsprop": lambda config, b1=0.9: _make_cached(
        optax.rmsprop, decay=0.95, eps=config.adam_epsilon, centered=True
    ),
}


@dataclasses.dataclass(frozen=True)
class Optimizer:
    """A hashable description of the chain. `copied_layers` are those that came from a donor."""

    base: optax.GradientTransformation
    learning_rate: Schedule
    max_grad_norm: float = 0.0
    weight_decay: float = 0.0
    copied_layers: frozenset[str] = frozenset()
    copied_learning_rate: Schedule | None = None
    freeze_steps: int = 0
    is_elementwise: bool = False  # Whether `base` ignores the shapes of the parameters.

    @classmethod
    def from_config(
        cls, config: Config, copied_layers: Collection[str] = (), **base_options: Any
    ) -> Self:
        """`base_options` are passed to a built-in base optimizer."""
        make_base = find_component(
            "optimizer", config.optimizer, OPTIMIZERS, "OPTIMIZERS", config.extension
        )
        base = make_base(config, **(base_options if config.optimizer in OPTIMIZERS else {}))
        if not isinstance(base, optax.GradientTransformation):
            raise UserError(
                f"--optimizer={config.optimizer}: its entry in OPTIMIZERS must return an "
                "optax.GradientTransformation"
            )
        return cls(
            base=base,
            learning_rate=config.learning_rate,
            max_grad_norm=config.max_grad_norm,
            copied_layers=frozenset(copied_layers),
            copied_learning_rate=config.transfer_learning_rate,
            freeze_steps=config.transfer_freeze,
            is_elementwise=config.optimizer in OPTIMIZERS,
        )

    def init(self, params: Params) -> optax.OptState:
        return self._build_chain().init(params)

    def apply_gradients(
        self, params: Params, grads: Params, state: optax.OptState, step: jax.Array
    ) -> tuple[Params, optax.OptState]:
        """Returns the parameters and state after one update, at the learning rates of `step`."""
        updates, state = self._build_chain().update(grads, state, params, step=step)
        return optax.apply_updates(params, updates), state

    def _build_chain(self) -> optax.GradientTransformationExtraArgs:
        links = []
        if self.freeze_steps == MAX_STEPS:
            # XLA then removes their backward pass. Layers that will be unfrozen keep theirs, so
            # that the optimizer's moments are ready for them.
            links.append(optax.masked(optax.set_to_zero(), self._get_copied_mask))
        if self.weight_decay:
            links.append(optax.add_decayed_weights(self.weight_decay))
        if self.max_grad_norm:
            links.append(optax.clip_by_global_norm(self.max_grad_norm))
        scale = optax.GradientTransformationExtraArgs(optax.init_empty_state, self._scale_updates)
        return optax.chain(*links, self.base, scale)

    def _get_copied_mask(self, params: Params) -> dict[str, bool]:
        return {name: name in self.copied_layers for name in params}

    def _scale_updates(
        self, updates: Params, state: optax.OptState, params: Params, *, step: jax.Array
    ) -> tuple[Params, optax.OptState]:
        rate = evaluate_schedule(self.learning_rate, step)
        schedule = self.copied_learning_rate
        copied_rate = rate if schedule is None else evaluate_schedule(schedule, step)
        copied_rate *= step > self.freeze_steps
        return {
            name: optax.tree.scale(copied_rate if name in self.copied_layers else rate, layer)
            for name, layer in updates.items()
        }, state


class ParameterLayout:
    """Converts parameters, and trees that contain them, to the layout that `optimizer` updates.

    The flat layout is one vector for the copied layers and one for the rest, so that clipping and
    an elementwise optimizer take a few GPU kernels in place of several for each array.
    """

    def __init__(self, optimizer: Optimizer, params: Params, flat: bool) -> None:
        self.optimizer = optimizer
        self._groups: dict[str, Params] = {}
        if flat and optimizer.is_elementwise:
            self.optimizer = dataclasses.replace(optimizer, copied_layers=frozenset({"copied"}))
            for name in params:
                group = "copied" if name in optimizer.copied_layers else "other"
                self._groups.setdefault(group, {})[name] = params[name]

    def ravel(self, tree: Any) -> Any:
        def ravel_params(params: Params) -> Params:
            return {
                group: ravel_pytree({name: params[name] for name in layers})[0]
                for group, layers in self._groups.items()
            }

        return self._map_params(ravel_params, tree)

    def unravel(self, tree: Any) -> Any:
        def unravel_params(vectors: Params) -> Params:
            groups = (
                ravel_pytree(layers)[1](vectors[group]) for group, layers in self._groups.items()
            )
            return {name: layer for layers in groups for name, layer in layers.items()}

        return self._map_params(unravel_params, tree)

    def _map_params(self, function: Callable[[Params], Params], tree: Any) -> Any:
        if not self._groups:
            return tree
        # The only dicts in the state of a built-in optimizer are parameter trees.
        return jax.tree.map(
            lambda node: function(node) if isinstance(node, dict) else node,
            tree,
            is_leaf=lambda node: isinstance(node, dict),
        )
