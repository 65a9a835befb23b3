"""RGB screens for videos, including sprites that a game draws only on some emulator frames."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

_MAX_SPRITE_SPEED = 12  # Pixels per emulator frame. A faster sprite is drawn more than once.


class Renderer:
    """A replica of one env that advances one emulator frame at a time.

    EnvPool renders only the last frame of a step. With the env's seed and actions, the replica
    passes through the same states and can render all of them.
    """

    def __init__(self, make_pool: Callable[..., Any], frame_skip: int) -> None:
        """Creates the replica.

        Args:
            make_pool: Given further EnvPool options, returns a pool with a copy of the env.
            frame_skip: The number of emulator frames in a step of the env.
        """
        self._pool = make_pool(frame_skip=1, max_episode_steps=2**31 - 2, render_mode="rgb_array")
        self._frame_skip = frame_skip
        self._screens: list[np.ndarray] = []

    def reset(self) -> None:
        """Starts a new episode."""
        self._pool.reset()
        self._screens = [self._pool.render()[0]]

    def step(self, action: np.ndarray) -> None:
        """Repeats EnvPool's int [1] action index for one step, or until game over."""
        self._screens = []
        for _ in range(self._frame_skip):
            _, _, terminated, _, _ = self._pool.step(action)
            self._screens.append(self._pool.render()[0])
            if terminated[0]:
                break

    def render(self) -> np.ndarray:
        """Returns the uint8 [rows, 160, 3] screen of the latest step or reset."""
        return merge_flickering_sprites(self._screens)


def merge_flickering_sprites(screens: Sequence[np.ndarray]) -> np.ndarray:
    """Returns the last screen, plus the sprites that only earlier screens have.

    A maximum over the screens would erase dark sprites and smear moving ones. Instead, a pixel of
    an earlier screen is copied if its colour is nowhere near it in any later screen, so that its
    sprite was not merely moving, and is rarer than the colour it covers, so that it is not
    background.

    Args:
        screens: Consecutive uint8 [rows, columns, 3] screens, oldest first.

    Returns:
        uint8 [rows, columns, 3].
    """
    red, green, blue = np.moveaxis(np.stack(screens), -1, 0).astype(np.int32, order="C")
    colors = red << 16 | green << 8 | blue
    sorted_colors = np.sort(colors[-1], axis=None)

    def count_pixels(color: np.ndarray) -> np.ndarray:
        return sorted_colors.searchsorted(color, "right") - sorted_colors.searchsorted(color)

    radius = _MAX_SPRITE_SPEED
    padded = np.pad(colors, [(0, 0), (radius, radius), (radius, radius)], constant_values=-1)
    neighborhoods = np.lib.stride_tricks.sliding_window_view(padded, (2 * radius + 1,) * 2, (1, 2))
    merged = screens[-1].copy()
    for index in range(len(screens) - 1):
        rows, columns = np.nonzero(colors[index] != colors[-1])
        color = colors[index, rows, columns]
        is_rarer = count_pixels(color) < count_pixels(colors[-1, rows, columns])
        rows, columns, color = rows[is_rarer], columns[is_rarer], color[is_rarer]
        later_colors = neighborhoods[index + 1 :, rows, columns]
        is_missing = (later_colors != color[:, None, None]).all(axis=(0, 2, 3))
        rows, columns = rows[is_missing], columns[is_missing]
        merged[rows, columns] = screens[index][rows, columns]
    return merged
