import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxdqn.algorithms.unit import losses


def make_frame(*objects):
    pixels = np.zeros((1, 84, 84, 1), np.float32)
    for row, column, intensity in objects:
        pixels[0, row, column] = intensity
    return pixels


def test_gan_loss_sums_scales():
    patch_scores = [np.array([0.0, 1.0]), np.array([3.0])]
    assert losses.compute_gan_loss(patch_scores, 1) == 0.5 + 4
    assert losses.compute_gan_loss(patch_scores, 0) == 0.5 + 9


def test_reconstruction_weights_foreground_pixels():
    actual, expected = np.array([0.5, 0.5, 0, 0]), np.array([2.0, 0, 0, 0])
    assert losses.compute_reconstruction_loss(actual, expected, 0) == (1.5 + 0.5) / 4
    assert losses.compute_reconstruction_loss(actual, expected, 3) == (4 * 1.5 + 0.5) / 4


def test_latent_loss_is_mean_square():
    assert losses.compute_latent_loss(np.array([1.0, -3.0])) == 5


BALL, PLAYER = (40, 40, 2), (slice(10, 12), slice(7, 13), 0.25)


@pytest.mark.parametrize(
    ("translated", "expected"),
    [
        ([(41, 41, 1), (14, 10, 2)], 0),
        ([PLAYER], np.log(1 / 1e-8)),
        ([(40, 40, 0.25), PLAYER], np.log(4)),
        ([BALL, (43, 40, 1), PLAYER], 0.5),
        ([(60, 60, 2), PLAYER], np.log(1 / 1e-8) + 1),
        ([BALL], np.log(1.5 / 1e-8)),
        ([BALL, (*PLAYER[:2], 2)], 0),
        ([BALL, (slice(9, 13), slice(7, 13), 2)], np.log(2)),
        ([(40, 40, 2), (41, 41, 2), (39, 39, 2), (41, 39, 2), PLAYER], np.log(2)),
    ],
    ids=[
        "moved a little",
        "no ball",
        "dim",
        "grown",
        "elsewhere",
        "no player",
        "whole player",
        "too bright player",
        "too bright ball",
    ],
)
def test_geometry_counts_each_object_once(translated, expected):
    actual = losses.compute_geometry_loss(make_frame(*translated), make_frame(BALL, PLAYER))
    assert actual == pytest.approx(expected, abs=1e-4)


def test_geometry_penalizes_player_covering_ball():
    original = make_frame((16, 10, 2), PLAYER)
    assert losses.compute_geometry_loss(make_frame((16, 10, 2), (12, 10, 1), PLAYER), original) == 0
    assert (
        losses.compute_geometry_loss(make_frame((16, 10, 2), (14, 10, 1), PLAYER), original) == 0.5
    )
    assert losses.compute_geometry_loss(make_frame((12, 10, 1), PLAYER), original) > 10


class FakeUnit:
    """Networks simple enough to follow by hand."""

    def encode(self, params, pixels, domain):
        return pixels * (2, 3)[domain]

    def decode(self, params, latent, domain):
        return latent * (0.25, 0.5)[domain]

    def discriminate(self, discriminators, pixels, domain):
        return [pixels + domain]


REAL = [jnp.full((1, 84, 84, 1), 1.0), jnp.full((1, 84, 84, 1), 2.0)]


def test_translator_terms_match_worked_example(monkeypatch):
    monkeypatch.setattr(jax.random, "normal", lambda key, shape: jnp.full(shape, 2.0))
    terms, fakes = losses.compute_translator_terms(FakeUnit(), {}, {}, REAL, jax.random.key(0), 0)
    # Latents 2 and 6, and with noise 4 and 8. Reconstructions 1 and 4, and translations 2 and 2.
    # Those encode to 6 and 4, and with noise decode to 2 and 3.
    assert [float(fake.mean()) for fake in fakes] == [2, 2]
    expected = {"gan": 4 + 1, "reconstruction": 0 + 2, "cycle": 1 + 1, "code": 4 + 36 + 36 + 16}
    assert terms == pytest.approx(expected | {"geometry": 0}, rel=1e-5)


def test_discriminator_labels_are_one_for_real_and_zero_for_fake():
    fakes = [REAL[0] * 0.5, REAL[0] * 3]
    assert losses.compute_discriminator_loss(FakeUnit(), {}, REAL, fakes) == (0 + 0.25) + (4 + 16)
