"""Loads the translator of `evaluate`, `export` and `translate`, and records frames for it."""

import numpy as np

from jaxdqn.algorithms.unit import dataset
from jaxdqn.config.config import Config
from jaxdqn.inference.model_io import find_checkpoint
from jaxdqn.inference.translator import Translator, load_translator
from jaxdqn.runtime import devices
from jaxdqn.runtime.rng import make_rng


def has_translator(config: Config) -> bool:
    """Returns whether `config.workdir` has a translator, and not an agent."""
    return find_checkpoint(config.workdir, config.checkpoint)[1].trainer == "unit"


def load_command_translator(config: Config) -> Translator:
    """Loads the translator in `config.workdir`, reversed if `config.reverse`."""
    devices.find_devices(config)
    translator = load_translator(config.workdir, config.checkpoint)
    return translator.reversed() if config.reverse else translator


def record_source_frames(
    config: Config, translator: Translator, num_envs: int, length: int, stride: int = 1
) -> np.ndarray:
    """Records new episodes of the translator's source game.

    Args:
        config: The command's settings: the seed, and the agents that play.
        translator: Its `source` is the game to record.
        num_envs: The number of environments.
        length: The number of frames from each environment.
        stride: The number of steps per recorded frame.

    Returns:
        uint8 [num_envs * length, 84, 84] standard frames, ordered by environment.
    """
    policy = dataset.load_policy(config, translator.source_domain, translator.source.game)
    rng = make_rng(config.seed, "fresh frames", translator.source_domain)
    return np.concatenate(
        dataset.record_frames(translator.source, policy, rng, num_envs, length, stride)
    )
