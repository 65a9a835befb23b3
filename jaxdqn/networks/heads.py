"""The heads: each declares its layers, its Q-values and its loss."""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxdqn.config.config import Config
from jaxdqn.errors import UserError
from jaxdqn.losses import distributional
from jaxdqn.losses.q_learning import PENALTIES, LossOutputs, TdTarget, select_action_values
from jaxdqn.networks.layers import Dense
from jaxdqn.networks.torsos import Torso
from jaxdqn.runtime.devices import ComputeSpec

ACTION_LAYERS = frozenset({"q", "advantage", "policy"})  # These have outputs for each action.
HEAD_LAYERS = ACTION_LAYERS | {
    "value",
    "q_hidden",
    "value_hidden",
    "advantage_hidden",
    "tau_embedding",
}

# Small initial outputs keep early targets near the rewards.
_OUTPUT_INIT = nn.initializers.variance_scaling(0.01, "fan_in", "uniform")
_COSINE_COUNT = 64


class NetworkOutputs(NamedTuple):
    """What a network computes. A head leaves the fields that it does not have as None."""

    q_values: Any = None  # [batch, actions]
    distribution: Any = None  # [batch, actions, n]: logits over atoms, or quantile values.
    tau: Any = None  # [batch, n]: the cumulative probability of each quantile.
    policy_logits: Any = None  # [batch, actions]
    value: Any = None  # [batch]

    @property
    def scores(self) -> Any:
        """[batch, actions], whose argmax is the greedy action."""
        return self.policy_logits if self.q_values is None else self.q_values


@dataclasses.dataclass(frozen=True)
class LayerFactory:
    """Creates a head's layers, with the run's LayerNorm, noise and dueling settings."""

    torso: Torso
    num_actions: int
    dueling: bool
    layer_norm: bool
    noisy_sigma: float | None
    compute: ComputeSpec
    key: jax.Array | None = None  # None in evaluation, which is deterministic.
    in_loss: bool = False  # False when the outputs only select an action.

    def compute_action_outputs(self, features: jax.Array, size: int) -> jax.Array:
        """Applies the hidden and output layers: [..., features] to [..., actions, size]."""
        x = self.apply_hidden_layer(features, self.torso.hidden_units, "hidden")
        if not self.dueling:
            return self._apply_stream(x, self.num_actions, size, "q")
        value_input, advantage_input = jnp.split(x, 2, -1) if self.torso.split_streams else (x, x)
        advantage = self._apply_stream(advantage_input, self.num_actions, size, "advantage")
        value = self._apply_stream(value_input, 1, size, "value")
        return value + advantage - advantage.mean(-2, keepdims=True)

    def apply_hidden_layer(self, x: jax.Array, units: int, name: str) -> jax.Array:
        """Applies a dense layer and ReLU, or nothing if `units` is 0."""
        if not units:
            return x
        layer = Dense(
            units,
            layer_norm=self.layer_norm,
            noisy_sigma=self.noisy_sigma,
            compute=self.compute,
            name=name,
        )
        return nn.relu(layer(x, self.key))

    def apply_output_layer(self, x: jax.Array, units: int, name: str) -> jax.Array:
        """Applies a linear float32 layer."""
        return Dense(units, _OUTPUT_INIT, noisy_sigma=self.noisy_sigma, name=name)(x, self.key)

    def _apply_stream(self, x: jax.Array, row_count: int, size: int, name: str) -> jax.Array:
        x = self.apply_hidden_layer(x, self.torso.stream_units, f"{name}_hidden")
        outputs = self.apply_output_layer(x, row_count * size, name)
        return outputs.reshape(*x.shape[:-1], row_count, size)


@dataclasses.dataclass(frozen=True)
class Head:
    """The base class of heads. A subclass is a frozen dataclass: equal heads share programs."""

    metric_names: ClassVar[tuple[str, ...]] = ()  # The keys of `LossOutputs.metrics`.

    @property
    def rows_per_sample(self) -> int:
        """How many copies of one sample's features the head processes in a loss."""
        return 1

    def __call__(self, features: jax.Array, layers: LayerFactory) -> NetworkOutputs:
        """Maps features [batch, features] to outputs. It runs inside a Flax module."""
        raise NotImplementedError

    def compute_loss(
        self,
        outputs_tm1: NetworkOutputs,
        a_tm1: jax.Array,
        outputs_t: NetworkOutputs,
        target: TdTarget,
    ) -> LossOutputs:
        """Returns each sample's loss and error.

        Args:
            outputs_tm1: The online network's outputs for the first observation.
            a_tm1: int [batch], the actions taken.
            outputs_t: The target network's outputs for the last observation.
            target: The reward, discount and next-action policy, which include double Q-learning
                and the Munchausen terms.
        """
        raise NotImplementedError


@dataclasses.dataclass(frozen=True)
class ScalarHead(Head):
    """One Q-value for each action (Mnih et al., 2015)."""

    penalty: str = "huber"

    def __call__(self, features: jax.Array, layers: LayerFactory) -> NetworkOutputs:
        return NetworkOutputs(q_values=layers.compute_action_outputs(features, 1)[..., 0])

    def compute_loss(
        self,
        outputs_tm1: NetworkOutputs,
        a_tm1: jax.Array,
        outputs_t: NetworkOutputs,
        target: TdTarget,
    ) -> LossOutputs:
        q_tm1 = select_action_values(outputs_tm1.q_values, a_tm1)
        error = target.compute_return(outputs_t.q_values) - q_tm1
        return LossOutputs(PENALTIES[self.penalty](error), error)


@dataclasses.dataclass(frozen=True)
class CategoricalHead(Head):
    """C51 (Bellemare et al., 2017). The loss is also the priority, as in Rainbow."""

    num_atoms: int
    v_min: float
    v_max: float
    metric_names = ("edge_atom_mass",)  # If it is large, the support is too narrow.

    def __post_init__(self) -> None:
        if self.v_min >= self.v_max:
            raise UserError(f"--v_min={self.v_min:g} must be below --v_max={self.v_max:g}")

    @property
    def support(self) -> jax.Array:
        return jnp.linspace(self.v_min, self.v_max, self.num_atoms)

    def __call__(self, features: jax.Array, layers: LayerFactory) -> NetworkOutputs:
        logits = layers.compute_action_outputs(features, self.num_atoms)
        return NetworkOutputs((jax.nn.softmax(logits) * self.support).sum(-1), logits)

    def compute_loss(
        self,
        outputs_tm1: NetworkOutputs,
        a_tm1: jax.Array,
        outputs_t: NetworkOutputs,
        target: TdTarget,
    ) -> LossOutputs:
        logits_tm1 = select_action_values(outputs_tm1.distribution, a_tm1)
        probabilities_t = target.average_actions(jax.nn.softmax(outputs_t.distribution))
        loss = distributional.compute_categorical_loss(
            logits_tm1, target.reward, target.discount, probabilities_t, self.support
        )
        probabilities = jax.nn.softmax(logits_tm1)
        return LossOutputs(
            loss, loss, {"edge_atom_mass": probabilities[:, 0] + probabilities[:, -1]}
        )


@dataclasses.dataclass(frozen=True)
class QuantileHead(Head):
    """QR-DQN (Dabney et al., 2018a). The loss is also the priority."""

    num_quantiles: int
    metric_names = ("return_std",)

    def __call__(self, features: jax.Array, layers: LayerFactory) -> NetworkOutputs:
        quantiles = layers.compute_action_outputs(features, self.num_quantiles)
        tau = _make_midpoints(len(features), self.num_quantiles)
        return NetworkOutputs(quantiles.mean(-1), quantiles, tau)

    def compute_loss(
        self,
        outputs_tm1: NetworkOutputs,
        a_tm1: jax.Array,
        outputs_t: NetworkOutputs,
        target: TdTarget,
    ) -> LossOutputs:
        quantiles_tm1 = select_action_values(outputs_tm1.distribution, a_tm1)
        loss = distributional.compute_quantile_loss(
            quantiles_tm1, outputs_tm1.tau, target.compute_return(outputs_t.distribution)
        )
        return LossOutputs(loss, loss, {"return_std": quantiles_tm1.std(-1)})


@dataclasses.dataclass(frozen=True)
class ImplicitQuantileHead(QuantileHead):
    """IQN (Dabney et al., 2018b). Evaluation uses evenly spaced quantiles in place of samples."""

    num_acting_quantiles: int

    @property
    def rows_per_sample(self) -> int:
        return self.num_quantiles

    def __call__(self, features: jax.Array, layers: LayerFactory) -> NetworkOutputs:
        shape = (len(features), self.num_quantiles if layers.in_loss else self.num_acting_quantiles)
        tau = (
            _make_midpoints(*shape) if layers.key is None else jax.random.uniform(layers.key, shape)
        )
        cosines = jnp.cos(jnp.pi * jnp.arange(1, _COSINE_COUNT + 1) * tau[..., None])
        embedding = Dense(features.shape[-1], compute=layers.compute, name="tau_embedding")(cosines)
        outputs = layers.compute_action_outputs(features[:, None] * nn.relu(embedding), 1)
        quantiles = outputs[..., 0].swapaxes(1, 2)
        return NetworkOutputs(quantiles.mean(-1), quantiles, tau)


@dataclasses.dataclass(frozen=True)
class ActorCriticHead(Head):
    """A policy and a state value. Its loss is over unrolls, and belongs to IMPALA's learner."""

    def __call__(self, features: jax.Array, layers: LayerFactory) -> NetworkOutputs:
        x = layers.apply_hidden_layer(features, layers.torso.hidden_units, "hidden")
        return NetworkOutputs(
            policy_logits=layers.apply_output_layer(x, layers.num_actions, "policy"),
            value=layers.apply_output_layer(x, 1, "value")[:, 0],
        )


def _make_midpoints(batch_size: int, count: int) -> jax.Array:
    return jnp.broadcast_to((jnp.arange(count) + 0.5) / count, (batch_size, count))


HEADS: dict[str, Callable[[Config], Head]] = {
    "scalar": lambda config: ScalarHead(config.loss),
    "categorical": lambda config: CategoricalHead(config.num_atoms, config.v_min, config.v_max),
    "quantile": lambda config: QuantileHead(config.num_quantiles),
    "implicit_quantile": lambda config: ImplicitQuantileHead(
        config.num_tau_samples, config.num_acting_tau_samples
    ),
}
