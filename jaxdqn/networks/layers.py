"""Convolution and dense layers, with float32 parameters, inputs and outputs.

A layer's LayerNorm and noise parameters are stored beside its kernel, so they transfer with it.
"""

import zlib
from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxdqn.networks.convolution import convolve, multiply
from jaxdqn.runtime.devices import ComputeSpec

HE_INIT = nn.initializers.he_uniform()
NORM_PARAMETERS = frozenset({"norm_scale", "norm_bias"})
NOISE_PARAMETERS = frozenset({"kernel_sigma", "bias_sigma"})

# Background subtraction leaves many pre-activations at exactly 0, where the gradient of LayerNorm
# is 1 / sqrt(epsilon).
_LAYER_NORM_EPSILON = 1e-2
_NOISY_INIT = nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform")  # +-1 / sqrt(fan_in)
_GRAM_SQUARING_COUNT = 6  # Equivalent to 64 power iterations.


class FrameTooSmallError(ValueError):
    """A kernel is larger than its input. The argument is the layer's name."""


class Conv(nn.Module):
    """A square convolution over [batch, height, width, channels]."""

    features: int
    size: int
    stride: int = 1
    padding: str = "VALID"
    use_bias: bool = True
    layer_norm: bool = False
    spectral_norm: bool = False
    compute: ComputeSpec = ComputeSpec()

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        if self.padding == "VALID" and min(x.shape[1:3]) < self.size:
            raise FrameTooSmallError(self.name)
        kernel = self.param("kernel", HE_INIT, (self.size, self.size, x.shape[-1], self.features))
        if self.spectral_norm:
            kernel /= compute_spectral_norm(kernel.reshape(-1, self.features))
        y = convolve(x, kernel, self.stride, self.padding, self.compute)
        if self.use_bias:
            y += self.param("bias", nn.initializers.zeros, self.features)
        return _apply_layer_norm(self, y) if self.layer_norm else y


class Dense(nn.Module):
    """A dense layer, optionally with factorized Gaussian noise (Fortunato et al., 2018)."""

    features: int
    kernel_init: Callable[..., jax.Array] = HE_INIT
    layer_norm: bool = False
    noisy_sigma: float | None = None
    compute: ComputeSpec = ComputeSpec()

    @nn.compact
    def __call__(self, x: jax.Array, key: jax.Array | None = None) -> jax.Array:
        """Maps [..., inputs] to [..., features]. Without `key`, a noisy layer uses its means."""
        fan_in = x.shape[-1]
        kernel_init = self.kernel_init if self.noisy_sigma is None else _NOISY_INIT
        kernel = self.param("kernel", kernel_init, (fan_in, self.features))
        bias = self.param("bias", nn.initializers.zeros, self.features)
        if self.noisy_sigma is not None:
            sigma_init = nn.initializers.constant(self.noisy_sigma / fan_in**0.5)
            kernel_sigma = self.param("kernel_sigma", sigma_init, kernel.shape)
            bias_sigma = self.param("bias_sigma", sigma_init, bias.shape)
            if key is not None:
                key = jax.random.fold_in(key, zlib.crc32(str(self.name).encode()))
                noise = jax.random.normal(key, (fan_in + self.features,))
                noise = jax.lax.optimization_barrier(jnp.sign(noise) * jnp.sqrt(jnp.abs(noise)))
                kernel += kernel_sigma * jnp.outer(noise[:fan_in], noise[fan_in:])
                bias += bias_sigma * noise[fan_in:]
        y = multiply(x, kernel, self.compute) + bias
        return _apply_layer_norm(self, y) if self.layer_norm else y


def _apply_layer_norm(layer: nn.Module, x: jax.Array) -> jax.Array:
    scale = layer.param("norm_scale", nn.initializers.ones, x.shape[-1])
    bias = layer.param("norm_bias", nn.initializers.zeros, x.shape[-1])
    return nn.standardize(x, epsilon=_LAYER_NORM_EPSILON) * scale + bias


def compute_spectral_norm(matrix: jax.Array) -> jax.Array:
    """Returns the largest singular value of [rows, columns], with no power-iteration state."""
    gram = jax.lax.stop_gradient(matrix.T @ matrix)
    for _ in range(_GRAM_SQUARING_COUNT):
        gram /= jnp.trace(gram)
        gram @= gram
    # Every column is now nearly parallel to the first right singular vector.
    vector = gram[:, jnp.argmax(jnp.diagonal(gram))]
    return jnp.linalg.norm(matrix @ (vector / jnp.linalg.norm(vector)))
