"""The torsos: from pixels [batch, size, size, 4] to features [batch, ...].

A torso is a function that runs inside a Flax module, so the layers that it names are at the top
level of the parameter tree. `conv` creates a `Conv` with the run's precision and LayerNorm.
"""

import dataclasses
import functools
from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxdqn.networks.layers import Conv

type ConvFactory = Callable[..., Conv]


@dataclasses.dataclass(frozen=True)
class Torso:
    """A feature extractor, and the dense layers that follow it.

    Attributes:
        features: Maps `(pixels, conv)` to features [batch, ...].
        hidden_units: The width of the shared dense layer `hidden`. 0: none.
        stream_units: The width of a hidden layer in each stream of a Q-network. 0: none.
        split_streams: Whether the dueling streams each take half of the features.
    """

    features: Callable[[jax.Array, ConvFactory], jax.Array]
    hidden_units: int = 0
    stream_units: int = 0
    split_streams: bool = False


def _apply_nature(x: jax.Array, conv: ConvFactory, **options: object) -> jax.Array:
    """Mnih et al. (2015)."""
    x = nn.relu(conv(32, 8, stride=4, name="conv1", **options)(x))
    x = nn.relu(conv(64, 4, stride=2, name="conv2", **options)(x))
    return nn.relu(conv(64, 3, name="conv3", **options)(x))


def _apply_conv4(x: jax.Array, conv: ConvFactory) -> jax.Array:
    """The four-layer network of He, Yang & Shen."""
    x = _apply_nature(x, conv, use_bias=False)
    return nn.relu(conv(1024, 7, use_bias=False, name="conv4")(x))


def _apply_conv3(x: jax.Array, conv: ConvFactory) -> jax.Array:
    """The three-layer network of He, Yang & Shen."""
    x = nn.relu(conv(16, 8, stride=4, padding="SAME", name="conv1")(x))
    x = nn.relu(conv(32, 4, stride=2, padding="SAME", name="conv2")(x))
    return nn.relu(conv(256, 11, name="conv3")(x))


def _apply_resnet(
    x: jax.Array,
    conv: ConvFactory,
    widths: tuple[int, ...] = (16, 32, 32),
    spectral_norm: bool = False,
) -> jax.Array:
    """The large network of Espeholt et al. (2018), without its LSTM: conv1 to conv15."""
    names = (f"conv{number}" for number in range(1, 16))
    for width in widths:
        x = conv(width, 3, padding="SAME", name=next(names))(x)
        x = nn.max_pool(x, (3, 3), strides=(2, 2), padding="SAME")
        residual = functools.partial(conv, width, 3, padding="SAME", spectral_norm=spectral_norm)
        for _ in range(2):
            inner = residual(name=next(names))(nn.relu(x))
            x += residual(name=next(names))(nn.relu(inner))
    return nn.relu(x)


def _apply_btr(x: jax.Array, conv: ConvFactory) -> jax.Array:
    """Beyond the Rainbow (Clark et al., 2025)."""
    return apply_adaptive_max_pool(_apply_resnet(x, conv, (32, 64, 64), spectral_norm=True), 6)


def apply_adaptive_max_pool(x: jax.Array, size: int) -> jax.Array:
    """Pools [batch, height, width, channels] to [batch, size, size, channels], as PyTorch does."""
    for axis in (1, 2):
        length = x.shape[axis]
        bounds = [(i * length // size, -(-(i + 1) * length // size)) for i in range(size)]
        windows = [jax.lax.slice_in_dim(x, start, stop, axis=axis) for start, stop in bounds]
        x = jnp.stack([window.max(axis) for window in windows], axis)
    return x


def _apply_small(x: jax.Array, conv: ConvFactory) -> jax.Array:
    """Mnih et al. (2013). The first layer scales with the frame: 8x8/4 at 84, 4x4/2 at 42."""
    stride = x.shape[1] // 21
    x = nn.relu(conv(16, 2 * stride, stride=stride, name="conv1")(x))
    return nn.relu(conv(32, 4, stride=2, name="conv2")(x))


TORSOS = {
    "nature": Torso(_apply_nature, hidden_units=512),
    "dopamine": Torso(functools.partial(_apply_nature, padding="SAME"), hidden_units=512),
    "conv4": Torso(_apply_conv4, split_streams=True),
    "conv3": Torso(_apply_conv3, stream_units=512),
    "resnet": Torso(_apply_resnet, hidden_units=256),
    "btr": Torso(_apply_btr, stream_units=512),
    "small": Torso(_apply_small, hidden_units=256),
}
