"""From standard grayscale frames to a network's input, on the device.

`prepare` runs once a frame, before replay, and keeps uint8. `normalize` runs at the network's
input. `background` is the game's empty screen: uint8 [84, 84].
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np

from jaxdqn.config.config import Config
from jaxdqn.config.constants import ALL_ROWS, FRAME_SIZE
from jaxdqn.config.option_spec import get_options
from jaxdqn.config.options.game import GameOptions
from jaxdqn.envs.atari import AtariEnv
from jaxdqn.runtime.rng import make_rng

type _Span = tuple[float, float]

_BACKGROUND_ENV_COUNT, _BACKGROUND_STEP_COUNT = 4, 400
_AUGMENTATION_PADDING, _INTENSITY_SCALE = 4, 0.05  # Kostrikov et al. (2021).


@dataclasses.dataclass(frozen=True)
class Preprocessor:
    """The settings that determine a network's input. Each is the flag of the same name."""

    frame_size: int
    background: str
    pixel_scale: float
    crop: tuple[int, int] = ALL_ROWS
    rotation: int = 0

    @classmethod
    def from_config(cls, config: Config) -> "Preprocessor":
        return cls(*(getattr(config, field.name) for field in dataclasses.fields(cls)))

    def prepare(self, frames: jax.Array, background: jax.Array) -> jax.Array:
        """uint8 [..., 84, 84] to uint8 [..., size, size]."""
        if self.background == "remove":
            # The excess over the background is rescaled to the full range.
            excess = (jnp.maximum(frames, background) - background).astype(jnp.uint16)
            frames = (excess * 255 // jnp.maximum(255 - background, 1)).astype(jnp.uint8)
        return self._crop_and_rotate(frames)

    def normalize(self, stacks: jax.Array, background: jax.Array) -> jax.Array:
        """Prepared uint8 [batch, 4, size, size] to float32 [batch, size, size, 4]."""
        pixels = jnp.moveaxis(stacks, 1, -1).astype(jnp.float32)
        if self.background == "subtract":
            pixels -= self._crop_and_rotate(background)[..., None]
        return pixels * (1 / self.pixel_scale)

    def _crop_and_rotate(self, frames: jax.Array) -> jax.Array:
        return jnp.rot90(
            resize_frames(frames, self.frame_size, self.crop), self.rotation // 90, (-2, -1)
        )


def resize_frames(
    frames: jax.Array, size: int, rows: _Span = ALL_ROWS, columns: _Span = ALL_ROWS
) -> jax.Array:
    """Area-resizes a region of uint8 [..., 84, 84] to [..., size, size]. Outside a frame is 0."""
    if size == FRAME_SIZE and rows == columns == ALL_ROWS:
        return frames
    row_weights, column_weights = _make_area_weights(rows, size), _make_area_weights(columns, size)
    narrow = jnp.einsum(
        "...yx,jx->...yj", frames.astype(jnp.float32), column_weights, precision="highest"
    )
    return (jnp.einsum("...yj,iy->...ij", narrow, row_weights, precision="highest") + 0.5).astype(
        jnp.uint8
    )


def scale_width(frames: jax.Array, factor: float) -> jax.Array:
    """Scales uint8 [..., 84, 84] horizontally about its center, within the same shape."""
    margin = FRAME_SIZE * (1 / factor - 1) / 2
    return resize_frames(frames, FRAME_SIZE, columns=(-margin, FRAME_SIZE + margin))


def _make_area_weights(span: _Span, size: int) -> np.ndarray:
    """[size, 84]: the fraction of each output pixel that each input pixel covers."""
    covered = np.clip(np.linspace(*span, size + 1)[:, None] - np.arange(FRAME_SIZE), 0, 1)
    return (np.diff(covered, axis=0) * size / (span[1] - span[0])).astype(np.float32)


def estimate_background(config: Config) -> np.ndarray:
    """Returns uint8 [84, 84]: each pixel's median under a random policy, for any `--seed`."""
    if config.background == "keep":
        return np.zeros((FRAME_SIZE, FRAME_SIZE), np.uint8)
    game_settings = {name: getattr(config, name) for name in get_options(GameOptions)}
    return _compute_median_frame(Config(**game_settings)).copy()


@functools.lru_cache(maxsize=128)
def _compute_median_frame(config: Config) -> np.ndarray:
    rng = make_rng(0, "background")
    frames = []
    with AtariEnv(config, _BACKGROUND_ENV_COUNT, rng) as envs:
        for _ in range(_BACKGROUND_STEP_COUNT):
            frames.append(envs.receive().frames[:, 0])
            envs.send(rng.choice(config.action_ids, _BACKGROUND_ENV_COUNT))
    return np.asarray(np.median(np.concatenate(frames), axis=0), np.uint8)


def push_frame(stacks: jax.Array, frame: jax.Array, first: jax.Array) -> jax.Array:
    """Appends [envs, ...] to stacks [envs, 4, ...]. An episode's first frame fills its stack."""
    # XLA's CPU loop is several times faster over flat frames, and if `stacks` is not donated.
    flat_stacks, flat_frame = (x.reshape(len(x), -1, frame[0].size) for x in (stacks, frame))
    older = jnp.where(first[:, None, None], flat_frame, flat_stacks[:, 1:])
    return jnp.concatenate([older, flat_frame], axis=1).reshape(stacks.shape)


def augment_pixels(pixels: jax.Array, key: jax.Array) -> jax.Array:
    """DrQ's random shift and intensity, drawn for each sample of [batch, size, size, channels]."""
    shift_key, intensity_key = jax.random.split(key)
    batch_size, size = pixels.shape[:2]
    limit = _AUGMENTATION_PADDING
    shifts = jax.random.randint(shift_key, (2, batch_size, 1), -limit, limit + 1)
    # Clipping the indices equals a crop of the edge-padded frame.
    rows, columns = jnp.clip(jnp.arange(size) + shifts, 0, size - 1)
    samples = jnp.arange(batch_size)[:, None, None]
    shifted = pixels.at[samples, rows[:, :, None], columns[:, None]].get(mode="promise_in_bounds")
    noise = jnp.clip(jax.random.normal(intensity_key, (batch_size, 1, 1, 1)), -2, 2)
    return shifted * (1 + _INTENSITY_SCALE * noise)
