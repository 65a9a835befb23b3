"""An agent's network: input normalization, a torso and a head."""

import dataclasses
import functools
from typing import Any, TypedDict, cast

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxdqn.config.config import Config
from jaxdqn.config.constants import FRAME_SIZE, STACK_SIZE
from jaxdqn.envs.preprocessing import Preprocessor, augment_pixels
from jaxdqn.errors import UserError
from jaxdqn.networks.heads import (
    HEADS,
    ActorCriticHead,
    Head,
    LayerFactory,
    NetworkOutputs,
    ScalarHead,
)
from jaxdqn.networks.layers import Conv, FrameTooSmallError
from jaxdqn.networks.torsos import TORSOS, Torso
from jaxdqn.runtime.devices import FLOAT32, ComputeSpec
from jaxdqn.runtime.extensions import find_component

type Params = dict[str, Any]  # By layer, then "kernel", "bias" and so on.

# The trainers that do not read --head.
_FIXED_HEADS = {"impala": ActorCriticHead(), "pqn": ScalarHead(), "pretrain": ScalarHead()}


class Variables(TypedDict):
    """The arrays of a model. The keys are those of a checkpoint's `agent` part."""

    params: Params
    background: Any  # uint8 [84, 84]. A translator has one for each domain.


class _Module(nn.Module):
    head: Head
    layers: LayerFactory
    conv_layer_norm: bool

    @nn.compact
    def __call__(self, pixels: jax.Array, key: jax.Array | None, in_loss: bool) -> NetworkOutputs:
        conv = functools.partial(Conv, compute=self.layers.compute, layer_norm=self.conv_layer_norm)
        features = self.layers.torso.features(pixels, conv)
        self.sow("intermediates", "torso_features", features)
        layers = dataclasses.replace(self.layers, key=key, in_loss=in_loss)
        return self.head(features.reshape(len(features), -1), layers)


@dataclasses.dataclass(frozen=True)
class Network:
    """A network without its parameters. Equal networks share compiled programs."""

    module: _Module
    preprocessor: Preprocessor

    @property
    def head(self) -> Head:
        return self.module.head

    @property
    def has_q_values(self) -> bool:
        return not isinstance(self.head, ActorCriticHead)

    @functools.partial(jax.jit, static_argnums=0)
    def init(self, key: jax.Array) -> Params:
        """Returns initial parameters."""
        size = self.preprocessor.frame_size
        pixels = jnp.zeros((1, size, size, STACK_SIZE))
        return dict(self.module.init(key, pixels, None, False)["params"])

    def get_parameter_shapes(self) -> Params:
        return dict(jax.eval_shape(self.init, jax.ShapeDtypeStruct((2,), jnp.uint32)))

    def apply(
        self,
        variables: Variables,
        observations: jax.Array,
        key: jax.Array | None = None,
        *,
        in_loss: bool = False,
        augmentation_key: jax.Array | None = None,
    ) -> NetworkOutputs:
        """Computes the head's outputs.

        Args:
            variables: The parameters and the game's background.
            observations: Prepared uint8 [batch, 4, size, size].
            key: For noisy layers and quantile samples. None gives deterministic outputs.
            in_loss: Whether the outputs enter a loss, as opposed to selecting an action.
            augmentation_key: If given, the pixels are augmented.
        """
        pixels = self.preprocessor.normalize(observations, variables["background"])
        if augmentation_key is not None:
            pixels = augment_pixels(pixels, augmentation_key)
        return cast(NetworkOutputs, self._apply_module(variables, pixels, key, in_loss))

    def compute_activations(self, variables: Variables, observations: jax.Array) -> dict[str, Any]:
        """Returns each layer's deterministic output, before its nonlinearity, by layer name."""
        pixels = self.preprocessor.normalize(observations, variables["background"])
        captured = self._capture_intermediates(variables, pixels)
        return {
            name: captured[name]["__call__"][0] for name in variables["params"] if name in captured
        }

    def get_feature_shape(self) -> tuple[int, ...]:
        """Returns the shape of one sample's torso output, before it is flattened."""
        size = self.preprocessor.frame_size
        variables = Variables(params=self.get_parameter_shapes(), background=None)
        captured = jax.eval_shape(
            self._capture_intermediates, variables, jnp.zeros((1, size, size, STACK_SIZE))
        )
        return tuple(captured["torso_features"][0].shape[1:])

    def _capture_intermediates(self, variables: Variables, pixels: jax.Array) -> Any:
        _, state = self._apply_module(variables, pixels, None, False, capture_intermediates=True)
        return state["intermediates"]

    def _apply_module(self, variables: Variables, *arguments: Any, **options: Any) -> Any:
        with self.module.layers.compute.set_matmul_precision():
            return self.module.apply({"params": variables["params"]}, *arguments, **options)


def build_network(config: Config, compute: ComputeSpec = FLOAT32) -> Network:
    """Returns the network that `config` describes.

    Raises:
        UserError: A component is unknown, or the frames are too small for the torso.
    """
    torso = find_component("network", config.network, TORSOS, "TORSOS", config.extension)
    if not isinstance(torso, Torso):
        raise UserError(f"--extension={config.extension}: wrap each entry of TORSOS in Torso(...)")
    fixed_head = _FIXED_HEADS.get(config.trainer)
    head = fixed_head or find_component("head", config.head, HEADS, "HEADS", config.extension)(
        config
    )
    if not isinstance(head, Head):
        raise UserError(f"--head={config.head}: its entry in HEADS must return a Head")
    layers = LayerFactory(
        torso=torso,
        num_actions=len(config.action_ids),
        dueling=config.dueling,
        layer_norm=config.layer_norm,
        noisy_sigma=config.noisy_sigma if config.noisy and not fixed_head else None,
        compute=compute,
    )
    module = _Module(head, layers, config.layer_norm and config.layer_norm_scope == "all")
    network = Network(module, Preprocessor.from_config(config))
    try:
        network.get_parameter_shapes()
    except FrameTooSmallError as layer_name:
        raise UserError(
            f"--frame_size={config.frame_size} is too small for {layer_name} of "
            f"--network={config.network}; use --frame_size={FRAME_SIZE} or --network=small"
        ) from None
    return network
