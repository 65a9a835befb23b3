import jax
import numpy as np
import pytest

from jaxdqn import Config
from jaxdqn.envs.preprocessing import Preprocessor, augment_pixels, estimate_background, scale_width

BACKGROUND = np.full((84, 84), 100, np.uint8)


@pytest.mark.parametrize(
    ("mode", "darker", "brighter"), [("keep", 4, 25), ("subtract", -6, 15), ("remove", 0, 24.6)]
)
def test_background_modes(mode, darker, brighter):
    stacks = np.full((1, 4, 84, 84), 40, np.uint8)
    stacks[:, 3] = 250
    preprocessor = Preprocessor(42, mode, 10.0)
    prepared = preprocessor.prepare(stacks, BACKGROUND)
    pixels = preprocessor.normalize(prepared, BACKGROUND)
    assert prepared.dtype == np.uint8 and pixels.shape == (1, 42, 42, 4)
    np.testing.assert_allclose(pixels[0, 5, 5], [darker] * 3 + [brighter], rtol=1e-6)


def test_downscaling_averages_each_block():
    frame = np.random.default_rng(0).integers(256, size=(84, 84), dtype=np.uint8)
    mean = frame.reshape(42, 2, 42, 2).mean(axis=(1, 3))
    assert np.abs(Preprocessor(42, "keep", 1).prepare(frame, BACKGROUND) - mean).max() <= 0.5


def test_crop_is_resized_and_rotation_is_counter_clockwise():
    frame = np.zeros((84, 84), np.uint8)
    frame[:42] = 255  # Outside the crop.
    frame[42, 83] = 200  # The top right of what is kept.
    prepared = Preprocessor(84, "keep", 1, crop=(42, 84), rotation=90).prepare(frame, BACKGROUND)
    expected = np.zeros((84, 84), np.uint8)
    expected[0, :2] = 200
    assert np.array_equal(prepared, expected)


def test_pong_background_has_walls_and_no_ball():
    background = estimate_background(Config(game="Pong", seed=5))
    court = background[15:76, 12:72]
    assert court.min() == court.max() < background[11, 40]


def test_augmentation_is_scaled_crop_of_edge_padded_frame():
    frame = np.random.default_rng(0).uniform(1, 2, (12, 12, 2)).astype(np.float32)
    augmented = jax.jit(augment_pixels)(np.tile(frame, (600, 1, 1, 1)), jax.random.key(0))
    padded = np.pad(frame, [(4, 4), (4, 4), (0, 0)], "edge")
    crops = np.array([padded[i : i + 12, j : j + 12] for i in range(9) for j in range(9)])
    ratios = (np.asarray(augmented)[:, None] / crops).reshape(600, 81, -1)
    samples, offsets = np.nonzero(ratios.std(-1) < 1e-5)
    assert samples.tolist() == list(range(600)) and len(set(offsets)) > 75
    scales = ratios[samples, offsets, 0]
    assert (scales.min(), scales.max()) == pytest.approx((0.9, 1.1))
    assert scales.std() == pytest.approx(0.05, rel=0.15)


def test_scale_width_keeps_the_center_and_pads_with_zeros():
    frames = np.full((1, 84, 84), 200, np.uint8)
    expected = np.zeros_like(frames)
    expected[..., 21:63] = 200
    np.testing.assert_array_equal(scale_width(frames, 0.5), expected)
