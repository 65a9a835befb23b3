"""A trained translator between two games' frames."""

import dataclasses
import functools
import os
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxdqn.config.config import Config
from jaxdqn.config.constants import FRAME_SIZE
from jaxdqn.envs.preprocessing import Preprocessor
from jaxdqn.errors import UserError
from jaxdqn.inference.model_io import find_checkpoint
from jaxdqn.networks.network import Params
from jaxdqn.networks.unit import Unit, build_unit

_BATCH_SIZE = 16  # Frames per call. It bounds the memory, and the number of compilations.


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Translator:
    """UNIT's autoencoders, with the frame preprocessing of both games.

    Attributes:
        config: The settings that it was trained with. `config.reverse` is its direction.
        step: The number of iterations that it was trained for.
        params: UNIT's parameters.
        background: uint8 [2, 84, 84], of `config.source_game` and of `config.game`.
    """

    config: Config
    step: int
    params: Params
    background: jax.Array

    @property
    def source_domain(self) -> int:
        """The index of the domain that it translates from: 0 as trained, and 1 once reversed."""
        return int(self.config.reverse)

    def translate(self, frames: Any) -> np.ndarray:
        """Translates frames of the source game.

        Args:
            frames: uint8 [N, 84, 84] standard grayscale frames.

        Returns:
            uint8 [N, 84, 84] preprocessed frames of the target game.
        """
        return self.translate_processed(self.process(frames))

    def process(self, frames: Any) -> np.ndarray:
        """Preprocesses uint8 [N, 84, 84] standard frames of the source game, to the same shape."""
        frames = np.asarray(frames)
        if frames.dtype != np.uint8 or frames.shape[1:] != (FRAME_SIZE, FRAME_SIZE):
            raise UserError(
                f"a translator takes uint8 [N, {FRAME_SIZE}, {FRAME_SIZE}] grayscale frames, "
                f"not {frames.dtype} {list(frames.shape)}"
            )
        return np.asarray(
            prepare_frames(
                Preprocessor.from_config(self.source), frames, self.background[self.source_domain]
            )
        )

    def translate_processed(self, frames: np.ndarray) -> np.ndarray:
        """Translates uint8 [N, 84, 84] frames that `process` returned, to the same shape."""
        batches = [
            _translate(
                self._unit, self.params, frames[start : start + _BATCH_SIZE], self.source_domain
            )
            for start in range(0, len(frames), _BATCH_SIZE)
        ]
        return np.concatenate([frames[:0], *batches])

    def reversed(self) -> "Translator":
        """Returns the translator for the opposite direction, with the same parameters."""
        config = dataclasses.replace(self.config, reverse=not self.config.reverse)
        return dataclasses.replace(self, config=config)

    @functools.cached_property
    def source(self) -> Config:
        """The settings of the game that it translates from."""
        return (self.config.source, self.config)[self.source_domain]

    @functools.cached_property
    def target(self) -> Config:
        """The settings of the game that it translates to."""
        return self.reversed().source

    @functools.cached_property
    def _unit(self) -> Unit:
        return build_unit(self.config)

    def __repr__(self) -> str:
        return f"Translator({self.source.game} to {self.target.game}, step {self.step})"


prepare_frames = jax.jit(Preprocessor.prepare, static_argnums=0)
_translate = jax.jit(Unit.translate, static_argnums=(0, 3))


def make_translator(config: Config, step: int, part: dict[str, Any]) -> Translator:
    """Returns a translator from the source game, with its own copy of a state's `agent` part."""
    config = dataclasses.replace(config, reverse=False)
    return Translator(config, step, **jax.tree.map(jnp.array, jax.device_get(part)))


def load_translator(path: str | os.PathLike[str], checkpoint: str | int = "best") -> Translator:
    """Loads a translator. An export keeps the direction in which it was exported.

    Args:
        path: A run directory, an export or `pretrained:NAME`.
        checkpoint: For a run directory: "best", "latest" or a step.
    """
    stored, config = find_checkpoint(path, checkpoint)
    if config.trainer != "unit":
        raise UserError(f"{path} holds an agent; give a translator, from --trainer=unit")
    shapes = {
        "params": build_unit(config).get_parameter_shapes(),
        "background": jax.ShapeDtypeStruct((2, FRAME_SIZE, FRAME_SIZE), np.uint8),
    }
    translator = make_translator(config, stored.step, stored.read("agent", shapes))
    # `reverse` is a direction only in an export, whose settings have no paths. In a run, and in an
    # export that predates `extension_options`, it is a flag that training ignored.
    has_direction = "workdir" not in stored.settings and "extension_options" in stored.settings
    return translator.reversed() if has_direction and config.reverse else translator
