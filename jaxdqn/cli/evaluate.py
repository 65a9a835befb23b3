"""The `evaluate` command."""

import json
from pathlib import Path
from statistics import fmean
from typing import Any

from jaxdqn.algorithms.unit.metrics import measure_translation
from jaxdqn.cli import translator_loading
from jaxdqn.cli.agent_loading import load_command_agent
from jaxdqn.config.config import Config
from jaxdqn.errors import UserError
from jaxdqn.inference.evaluation import run_episodes
from jaxdqn.runtime import devices
from jaxdqn.runtime.rng import make_rng
from jaxdqn.storage.paths import write_text_atomic

# The frames on which a translator is measured: environments, frames of each, and steps per frame.
DATASET_SHAPE = (8, 250, 4)


def run(config: Config, given: set[str]) -> None:
    """Prints the model's step and scores as JSON, and writes the same to any `config.output`."""
    output = Path(config.output)
    if config.output and output.exists() and not output.is_file():
        raise UserError(f"--output={output} is not a regular file; give a .json file's path")
    devices.configure_allocator()
    if translator_loading.has_translator(config):
        text = json.dumps(_evaluate_translator(config))
    else:
        text = json.dumps(_evaluate_agent(config, given))
    print(text)
    if config.output:
        output.parent.mkdir(parents=True, exist_ok=True)
        write_text_atomic(output, text + "\n")


def _evaluate_agent(config: Config, given: set[str]) -> dict[str, Any]:
    agent, config = load_command_agent(config, given)
    episodes = run_episodes(agent, config, make_rng(config.seed, "evaluate"))
    return {
        "step": agent.step,
        "mean": fmean(episode.score for episode in episodes),
        "returns": [episode.score for episode in episodes],
        "lengths": [episode.length for episode in episodes],
        "truncated": [episode.truncated for episode in episodes],
    }


def _evaluate_translator(config: Config) -> dict[str, Any]:
    translator = translator_loading.load_command_translator(config)
    source, target = (
        direction.process(
            translator_loading.record_source_frames(config, direction, *DATASET_SHAPE)
        )
        for direction in (translator, translator.reversed())
    )
    references, held_out = target[: len(target) // 2], target[len(target) // 2 :]
    return {
        "step": translator.step,
        "translated": measure_translation(
            source, translator.translate_processed(source), references
        ),
        "untranslated": measure_translation(source, source, references),
        "real_likeness": measure_translation(held_out, held_out, references)["likeness"],
    }
