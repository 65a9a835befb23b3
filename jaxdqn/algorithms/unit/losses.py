"""UNIT's losses, on pixels [batch, 84, 84, 1] from 0 to 2."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxdqn.networks.network import Params
from jaxdqn.networks.unit import Unit

# The logged terms. Each has the flag `--TERM_weight`; `code` is the latent loss.
TERM_NAMES = ("gan", "reconstruction", "cycle", "code", "geometry")

_FOREGROUND_THRESHOLD = 0.1  # About 13 gray levels.
_BALL_THRESHOLD = 0.8  # A ball is brighter, and paddles and players are dimmer.
_MAX_BALL_PIXELS = 12
_INTENSITY_TOLERANCE = 2.0  # The factor by which an object's total intensity may change.
_PADDLE_INTENSITY = 12.0  # Summed over a whole paddle.
# In pixels. A player is larger than the paddle that it replaces.
_BALL_RADIUS, _BALL_CLEARANCE_RADIUS, _PLAYER_RADIUS = 1, 3, 7


def compute_gan_loss(patch_scores: Sequence[jax.Array], label: float) -> jax.Array:
    """The least-squares loss (Mao et al., 2017), summed over scales. Real is 1 and fake is 0."""
    return jnp.sum(jnp.stack([jnp.square(scores - label).mean() for scores in patch_scores]))


def compute_reconstruction_loss(
    actual: jax.Array, expected: jax.Array, object_weight: float
) -> jax.Array:
    """Weighted L1. Frames are nearly all black, so plain L1 barely penalizes a missing ball."""
    weights = 1 + object_weight * (expected > _FOREGROUND_THRESHOLD)
    return (weights * jnp.abs(actual - expected)).mean()


def compute_latent_loss(latent: jax.Array) -> jax.Array:
    """Up to a constant factor, the KL divergence of N(latent, 1) from N(0, 1)."""
    return jnp.square(latent).mean()


def compute_geometry_loss(translated: jax.Array, original: jax.Array) -> jax.Array:
    """Penalizes objects whose intensity changes, plus half the intensity outside every object.

    An object counts about once, whatever its size. A ball must keep its position and size, with an
    empty ring around it. Any other object may change shape, and grow as far as a whole paddle may,
    so that one that is half behind a wall can still become a player.
    """
    foreground, bright = original > _FOREGROUND_THRESHOLD, original > _BALL_THRESHOLD
    is_small = _sum_window(bright, _PLAYER_RADIUS) <= _MAX_BALL_PIXELS
    ball = foreground & _dilate_mask(bright, 2) & is_small
    player = foreground & ~ball
    # A logarithm still has a gradient where the output has saturated at black.
    before, after = (
        jnp.log(
            jnp.where(ball, _sum_window(x, _BALL_RADIUS), _sum_window(x, _PLAYER_RADIUS)) + 1e-8
        )
        for x in (original, translated)
    )
    upper_bound = jnp.where(ball, before, jnp.maximum(before, np.log(_PADDLE_INTENSITY)))
    change = jnp.maximum(after - upper_bound, before - after)
    weights = sum(
        mask / jnp.maximum(_sum_window(mask, _PLAYER_RADIUS), 1) for mask in (ball, player)
    )
    allowed = _dilate_mask(foreground, _BALL_RADIUS) | (
        _dilate_mask(player, _PLAYER_RADIUS) & ~_dilate_mask(ball, _BALL_CLEARANCE_RADIUS)
    )
    penalty = (
        weights * jax.nn.relu(change - np.log(_INTENSITY_TOLERANCE)) + 0.5 * translated * ~allowed
    )
    return penalty.sum() / len(original)


def compute_translator_terms(
    unit: Unit,
    params: Params,
    discriminators: Params,
    real: Sequence[jax.Array],
    key: jax.Array,
    object_weight: float,
) -> tuple[dict[str, jax.Array], list[jax.Array]]:
    """Computes the translator's loss terms.

    Args:
        unit: The networks.
        params: The autoencoders' parameters.
        discriminators: The discriminators' parameters.
        real: Pixels of each domain.
        key: For the latent noise.
        object_weight: The extra weight on foreground pixels.

    Returns:
        Each of TERM_NAMES, summed over both directions, and the fakes in each domain.
    """
    keys = iter(jax.random.split(key, 4))

    def add_noise(latent: jax.Array) -> jax.Array:
        return latent + jax.random.normal(next(keys), latent.shape)

    latents = [unit.encode(params, real[domain], domain) for domain in range(2)]
    noisy_latents = jnp.concatenate([add_noise(latent) for latent in latents])
    decoded = [jnp.split(unit.decode(params, noisy_latents, domain), 2) for domain in range(2)]
    fakes = [decoded[domain][1 - domain] for domain in range(2)]

    def compute_direction_terms(source: int) -> dict[str, jax.Array]:
        target = 1 - source
        fake_latent = unit.encode(params, fakes[target], target)
        cycled = unit.decode(params, add_noise(fake_latent), source)
        return {
            "gan": compute_gan_loss(unit.discriminate(discriminators, fakes[target], target), 1),
            "reconstruction": compute_reconstruction_loss(
                decoded[source][source], real[source], object_weight
            ),
            "cycle": compute_reconstruction_loss(cycled, real[source], object_weight),
            "code": compute_latent_loss(latents[source]) + compute_latent_loss(fake_latent),
            "geometry": compute_geometry_loss(fakes[target], real[source]),
        }

    return jax.tree.map(jnp.add, compute_direction_terms(0), compute_direction_terms(1)), fakes


def compute_discriminator_loss(
    unit: Unit, discriminators: Params, real: Sequence[jax.Array], fakes: Sequence[jax.Array]
) -> jax.Array:
    """Returns the sum over both domains. `real` and `fakes` have the pixels of each."""

    def compute_domain_loss(domain: int) -> jax.Array:
        pixels = jnp.concatenate([real[domain], fakes[domain]])
        by_scale = (
            jnp.split(scores, 2) for scores in unit.discriminate(discriminators, pixels, domain)
        )
        real_scores, fake_scores = zip(*by_scale, strict=True)
        return compute_gan_loss(real_scores, 1) + compute_gan_loss(fake_scores, 0)

    return compute_domain_loss(0) + compute_domain_loss(1)


def _dilate_mask(mask: jax.Array, radius: int) -> jax.Array:
    return _sum_window(mask, radius) > 0


def _sum_window(pixels: jax.Array, radius: int) -> jax.Array:
    indices = np.arange(pixels.shape[1])
    band = (np.abs(indices[:, None] - indices) <= radius).astype(np.float32)
    with jax.default_matmul_precision("highest"):
        return (band @ pixels[..., 0] @ band)[..., None]
