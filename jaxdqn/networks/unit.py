"""UNIT's networks (Liu, Breuel & Kautz, 2017), over pixels [batch, 84, 84, 1] from 0 to 2.

A domain is 0 for the source game and 1 for the target. The latent is 21x21 with 4 * width channels.
"""

import dataclasses
import functools
from typing import Any, cast

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxdqn.config.config import Config
from jaxdqn.config.constants import FRAME_SIZE
from jaxdqn.errors import UserError
from jaxdqn.networks.convolution import depth_to_space, space_to_depth
from jaxdqn.networks.layers import Conv
from jaxdqn.networks.network import Params
from jaxdqn.runtime.devices import FLOAT32, ComputeSpec

DOMAINS = ("source", "target")
_OUTPUT_BIAS = (
    -5.0
)  # Nearly black. Starting from gray, the first updates would saturate the output.


def to_pixels(frames: jax.Array) -> jax.Array:
    """uint8 [..., 84, 84] to float32 [..., 84, 84, 1] in [0, 2]: the usual [-1, 1] plus a bias."""
    return frames[..., None].astype(jnp.float32) / 127.5


def to_frames(pixels: jax.Array) -> jax.Array:
    """The inverse of `to_pixels`."""
    return (pixels[..., 0] * 127.5).astype(jnp.uint8)


@dataclasses.dataclass(frozen=True)
class _Architecture:
    width: int
    private_block_count: int
    shared_block_count: int
    fold: int
    compute: ComputeSpec

    @property
    def outer_kernel_size(self) -> int:
        return 7 if self.fold == 1 else 3

    @property
    def strided_widths(self) -> list[int]:
        """The channels after each halving of the frame that space-to-depth has not done."""
        return [self.width * factor for factor in (2, 4) if factor > self.fold]


def _apply_conv(
    x: jax.Array, features: int, size: int, name: str, compute: ComputeSpec, stride: int = 1
) -> jax.Array:
    pad = (size - stride) // 2
    x = jnp.pad(x, [(0, 0), (pad, pad), (pad, pad), (0, 0)], mode="reflect")
    return Conv(features, size, stride, compute=compute, name=name)(x)


def _apply_instance_norm(x: jax.Array) -> jax.Array:
    return nn.standardize(x, axis=(1, 2))


class _ResidualBlocks(nn.Module):
    count: int
    compute: ComputeSpec

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for block in range(1, self.count + 1):
            inner = _apply_instance_norm(
                _apply_conv(x, x.shape[-1], 3, f"block{block}a", self.compute)
            )
            x += _apply_instance_norm(
                _apply_conv(nn.relu(inner), x.shape[-1], 3, f"block{block}b", self.compute)
            )
        return x


class _Encoder(nn.Module):
    architecture: _Architecture

    @nn.compact
    def __call__(self, pixels: jax.Array) -> jax.Array:
        architecture = self.architecture
        x = space_to_depth(pixels, architecture.fold)
        x = _apply_conv(
            x,
            architecture.width * architecture.fold,
            architecture.outer_kernel_size,
            "stem",
            architecture.compute,
        )
        x = nn.relu(_apply_instance_norm(x))
        for width in architecture.strided_widths:
            x = nn.relu(
                _apply_instance_norm(
                    _apply_conv(x, width, 4, f"down{width}", architecture.compute, 2)
                )
            )
        return _ResidualBlocks(
            architecture.private_block_count, architecture.compute, name="blocks"
        )(x)


class _Decoder(nn.Module):
    architecture: _Architecture

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        architecture = self.architecture
        x = _ResidualBlocks(architecture.private_block_count, architecture.compute, name="blocks")(
            x
        )
        for width in reversed(architecture.strided_widths):
            x = x.repeat(2, axis=1).repeat(2, axis=2)
            x = _apply_conv(x, width // 2, 5, f"up{width}", architecture.compute)
            x = nn.relu(nn.LayerNorm(reduction_axes=(1, 2, 3), name=f"norm{width}")(x))
        x = _apply_conv(
            0.2 * x,
            architecture.fold**2,
            architecture.outer_kernel_size,
            "output",
            architecture.compute,
        )
        # 1 + tanh, in a form that does not round low intensities, and its gradient, to 0.
        return 2 * nn.sigmoid(depth_to_space(x, architecture.fold) + _OUTPUT_BIAS)


class _Autoencoders(nn.Module):
    architecture: _Architecture

    def setup(self) -> None:
        architecture = self.architecture
        self.encoder = {domain: _Encoder(architecture) for domain in DOMAINS}
        self.decoder = {domain: _Decoder(architecture) for domain in DOMAINS}
        self.encoder_shared = _ResidualBlocks(architecture.shared_block_count, architecture.compute)
        self.decoder_shared = _ResidualBlocks(architecture.shared_block_count, architecture.compute)

    def encode(self, pixels: jax.Array, domain: int) -> jax.Array:
        return self.encoder_shared(self.encoder[DOMAINS[domain]](pixels))

    def decode(self, latent: jax.Array, domain: int) -> jax.Array:
        return self.decoder[DOMAINS[domain]](self.decoder_shared(latent))

    def __call__(self, pixels: jax.Array) -> list[jax.Array]:
        return [self.decode(self.encode(pixels, domain), domain) for domain in range(2)]


class _Discriminator(nn.Module):
    width: int
    depth: int
    compute: ComputeSpec

    @nn.compact
    def __call__(self, pixels: jax.Array) -> list[jax.Array]:
        """Returns a score for each patch, at 84, 42 and 21 pixels."""
        patch_scores = []
        for size in (FRAME_SIZE, FRAME_SIZE // 2, FRAME_SIZE // 4):
            x = space_to_depth(pixels, FRAME_SIZE // size).mean(axis=-1, keepdims=True)
            for layer in range(self.depth):
                name = f"scale{size}_conv{layer + 1}"
                x = nn.leaky_relu(
                    _apply_conv(x, self.width << layer, 4, name, self.compute, 2), 0.2
                )
            patch_scores.append(nn.Dense(1, name=f"scale{size}_verdict")(x))
        return patch_scores


@dataclasses.dataclass(frozen=True)
class Unit:
    """The networks without their parameters. Equal instances share compiled programs."""

    autoencoders: _Autoencoders
    discriminator: _Discriminator

    @functools.partial(jax.jit, static_argnums=0)
    def init(self, key: jax.Array) -> Params:
        return dict(
            self.autoencoders.init(key, jnp.zeros((1, FRAME_SIZE, FRAME_SIZE, 1)))["params"]
        )

    def init_discriminators(self, key: jax.Array) -> Params:
        zeros = jnp.zeros((1, FRAME_SIZE, FRAME_SIZE, 1))
        keys = zip(DOMAINS, jax.random.split(key), strict=True)
        return {
            domain: self.discriminator.init(domain_key, zeros)["params"]
            for domain, domain_key in keys
        }

    def get_parameter_shapes(self) -> Params:
        return dict(jax.eval_shape(self.init, jax.ShapeDtypeStruct((2,), jnp.uint32)))

    def encode(self, params: Params, pixels: jax.Array, domain: int) -> jax.Array:
        return self._apply(params, "encode", pixels, domain)

    def decode(self, params: Params, latent: jax.Array, domain: int) -> jax.Array:
        return self._apply(params, "decode", latent, domain)

    def discriminate(self, discriminators: Params, pixels: jax.Array, domain: int) -> Any:
        """Returns the patch scores at each of three scales."""
        with self.discriminator.compute.set_matmul_precision():
            return self.discriminator.apply({"params": discriminators[DOMAINS[domain]]}, pixels)

    def translate(self, params: Params, frames: jax.Array, domain: int) -> jax.Array:
        """Translates preprocessed uint8 [batch, 84, 84] from `domain` to the other domain."""
        return to_frames(
            self.decode(params, self.encode(params, to_pixels(frames), domain), 1 - domain)
        )

    def _apply(self, params: Params, method: str, x: jax.Array, domain: int) -> jax.Array:
        with self.autoencoders.architecture.compute.set_matmul_precision():
            output = self.autoencoders.apply({"params": params}, x, domain, method=method)
        return cast(jax.Array, output)


def build_unit(config: Config, compute: ComputeSpec = FLOAT32) -> Unit:
    if config.unit_shared > config.unit_depth:
        raise UserError(
            f"--unit_shared={config.unit_shared} exceeds --unit_depth={config.unit_depth}"
        )
    architecture = _Architecture(
        config.unit_width,
        config.unit_depth - config.unit_shared,
        config.unit_shared,
        config.unit_fold,
        compute,
    )
    discriminator = _Discriminator(config.discriminator_width, config.discriminator_depth, compute)
    return Unit(_Autoencoders(architecture), discriminator)
