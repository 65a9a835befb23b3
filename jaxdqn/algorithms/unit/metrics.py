"""Translation metrics: the positions of the two players and the ball, and the players' appearance.

They read preprocessed frames of a court with a player at item end and a ball between them.
"""

from typing import NamedTuple

import numpy as np

_FOREGROUND_THRESHOLD = 20  # In gray levels.
_BALL_PEAK = 60
_PLAYER_PEAK = 110  # A paddle that is mostly behind a wall is as is_small as a ball, but dimmer.
_BALL_SPAN = 5  # In pixels. Anything longer is a player.
_SPRITE_RADIUS = 8


class ObjectPositions(NamedTuple):
    """The (row, column) of item object's center, or NaN where there is none."""

    top: np.ndarray
    bottom: np.ndarray
    ball: np.ndarray


def detect_objects(frames: np.ndarray) -> ObjectPositions:
    """Locates the objects in uint8 [N, 84, 84]. A ball that touches a player is part of it."""
    from scipy import ndimage  # Here, since it would add to every trainer's start-up.

    centers = np.full((3, len(frames), 2), np.nan)
    for index, frame in enumerate(frames):
        foreground = frame > _FOREGROUND_THRESHOLD
        # Sprites have gaps of a pixel, such as between a player and a racket.
        labels = (
            ndimage.label(ndimage.maximum_filter(foreground, 2), np.ones((3, 3)))[0] * foreground
        )
        objects = [
            (frame[box] * (labels[box] == label).astype(float), [box[0].start, box[1].start])
            for label, box in enumerate(ndimage.find_objects(labels), 1)
        ]
        for intensity, origin in sorted(objects, key=lambda item: -item[0].sum()):
            center = np.add(ndimage.center_of_mass(intensity), origin)
            half, is_small = int(center[0] > len(frame) / 2), max(intensity.shape) <= _BALL_SPAN
            missing = np.isnan(centers[:, index, 0])
            if missing[half] and (not is_small or intensity.max() <= _PLAYER_PEAK):
                centers[half, index] = center
            elif missing[2] and is_small and intensity.max() >= _BALL_PEAK:
                centers[2, index] = center
    return ObjectPositions(*centers)


def measure_translation(
    original: np.ndarray, translated: np.ndarray, real: np.ndarray
) -> dict[str, float]:
    """Compares preprocessed uint8 [N, 84, 84] frames before and after translation.

    Args:
        original: Frames of the source game.
        translated: Their translations.
        real: Frames of the target game.

    Returns:
        The metrics of docs/translation.md, except those of an object that `original` never shows.
    """
    before, after = detect_objects(original), detect_objects(translated)
    metrics = {}
    for name, positions_before, positions_after in zip(
        ObjectPositions._fields, before, after, strict=True
    ):
        if (is_visible := ~np.isnan(positions_before[:, 0])).any():
            is_preserved = is_visible & ~np.isnan(positions_after[:, 0])
            metrics[f"{name}_kept"] = float(is_preserved.sum() / is_visible.sum())
            metrics[f"{name}_column_r"] = _compute_correlation(
                positions_before[is_preserved, 1], positions_after[is_preserved, 1]
            )
            if name == "ball":
                metrics["ball_row_r"] = _compute_correlation(
                    positions_before[is_preserved, 0], positions_after[is_preserved, 0]
                )
    sprites, examples = (
        _extract_sprites(translated, after),
        _extract_sprites(real, detect_objects(real)),
    )
    similarities = (sprites @ examples.T).max(axis=1, initial=0)
    return metrics | {"likeness": float(similarities.mean()) if len(similarities) else 0.0}


def compute_translation_score(metrics: dict[str, float]) -> float:
    """Returns a score from 0 to 1, which is low for both an empty court and an unchanged frame."""
    geometry = [max(value, 0) for name, value in metrics.items() if name != "likeness"]
    return metrics["likeness"] * float(np.mean(geometry or [1]))


def _compute_correlation(a: np.ndarray, b: np.ndarray) -> float:
    varies = len(a) > 2 and np.ptp(a) > 0 and np.ptp(b) > 0
    return float(np.corrcoef(a, b)[0, 1]) if varies else 0.0


def _extract_sprites(frames: np.ndarray, positions: ObjectPositions) -> np.ndarray:
    """Returns the patch around item player, flattened and with unit norm."""
    size = 2 * _SPRITE_RADIUS + 1
    padded = np.pad(frames, [(0, 0), *[(_SPRITE_RADIUS, _SPRITE_RADIUS)] * 2])
    patches = np.lib.stride_tricks.sliding_window_view(padded, (size, size), axis=(1, 2))
    centers = np.stack([positions.top, positions.bottom], axis=1)
    is_visible = ~np.isnan(centers[..., 0])
    rows, columns = np.rint(centers[is_visible]).astype(int).T
    flat = patches[np.nonzero(is_visible)[0], rows, columns].reshape(-1, size**2).astype(np.float32)
    return flat / np.maximum(np.linalg.norm(flat, axis=1, keepdims=True), 1)
