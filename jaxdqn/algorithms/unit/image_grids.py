"""Lays grayscale frames out as one image."""

from collections.abc import Sequence

import numpy as np

_BORDER = 90


def tile_frames(rows: Sequence[np.ndarray], zoom: int = 2) -> np.ndarray:
    """Joins rows of uint8 [N, height, width] into one image with borders."""
    padded = np.pad(np.stack(rows), [(0, 0), (0, 0), (1, 1), (1, 1)], constant_values=_BORDER)
    return np.vstack([np.hstack(row) for row in padded]).repeat(zoom, 0).repeat(zoom, 1)


def brighten_frames(frames: np.ndarray) -> np.ndarray:
    """Applies gamma 0.5, since preprocessed players and translation artifacts are dim."""
    return np.asarray(255 * np.sqrt(frames / 255), np.uint8)


def select_evenly(frames: np.ndarray, count: int = 8) -> np.ndarray:
    """Returns `count` frames at even intervals."""
    return frames[(2 * np.arange(count) + 1) * len(frames) // (2 * count)]
