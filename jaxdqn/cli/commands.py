"""Parses the command line, and runs its command."""

import dataclasses
import importlib
import os
from collections.abc import Sequence
from pathlib import Path

import jaxdqn
from jaxdqn.cli.reference import COMMANDS, format_help
from jaxdqn.cli.validation import check_command_flags, check_model_flags
from jaxdqn.config.config import OPTIONS, Config, make_config
from jaxdqn.config.flagfiles import Arguments, parse_arguments
from jaxdqn.config.option_spec import MODEL_COMMANDS
from jaxdqn.config.recipes import PRETRAINED_PREFIX, resolve_model_path
from jaxdqn.errors import UserError, format_suggestion
from jaxdqn.runtime.extensions import pin_extensions

_HELP_FLAGS = {"-h", "--help", "--helpfull", "--helpshort"}
_COMMAND_SYNONYMS = {"eval": "evaluate", "test": "evaluate", "run": "train", "resume": "train"}


def dispatch_command(argv: Sequence[str]) -> None:
    """Runs the command in `argv`, which excludes the program's name."""
    if "--version" in argv:
        print(f"jaxdqn {jaxdqn.__version__}")
        return
    arguments = parse_arguments([text for text in argv if text not in _HELP_FLAGS], COMMANDS)
    positionals = arguments.positionals
    if _HELP_FLAGS & set(argv) or positionals[:1] == ["help"]:
        positionals = [text for text in positionals if text != "help"]
        topic = _get_command(positionals) if positionals else None
        print(format_help(topic, arguments.settings.get("extension", "")))
        return

    command = _get_command(positionals or ["train"])
    config = _make_command_config(command, arguments)
    if config.backend == "cpu":
        os.environ["JAX_PLATFORMS"] = "cpu"  # Or JAX would still claim most of a GPU's memory.
    if command in MODEL_COMMANDS:
        check_model_flags(command, config, arguments.explicit_names)
    given = {name for name in arguments.settings if hasattr(config, name)}
    # Imported only now, so that an invalid flag is reported without waiting for JAX.
    with pin_extensions():
        importlib.import_module(f"jaxdqn.cli.{command}").run(config, given)


def _get_command(positionals: list[str]) -> str:
    command, *extra = positionals
    if command not in COMMANDS:
        hint = format_suggestion(_COMMAND_SYNONYMS.get(command, command), COMMANDS)
        hint = hint or f"; give one of {', '.join(COMMANDS)}, and write flags as --name=value"
        raise UserError(f"'{command}' is not a command{hint}")
    if extra:
        raise UserError(f"'{extra[0]}' is not a flag; write --name=value")
    return command


def _make_command_config(command: str, arguments: Arguments) -> Config:
    settings = dict(arguments.settings)
    if command in MODEL_COMMANDS and "workdir" in settings:
        settings["workdir"] = resolve_model_path(settings["workdir"])
    # A flagfile's --output may be a video for `play`, which `evaluate` must not overwrite.
    is_inherited = command == "evaluate" and "output" not in arguments.explicit_names
    if is_inherited and not settings.get("output", "").endswith(".json"):
        settings.pop("output", None)
    config = make_config(settings)
    check_command_flags(command, config, arguments.explicit_names)
    workdir = config.workdir or _get_default_workdir(command, config, arguments)
    return dataclasses.replace(config, workdir=workdir)


def _get_default_workdir(command: str, config: Config, arguments: Arguments) -> str:
    if config.study:
        return f"runs/{Path(config.study).stem}"
    recipe = arguments.flagfiles[-1].stem if arguments.flagfiles else None
    donor = config.source_game or Path(config.transfer_from.removeprefix(PRETRAINED_PREFIX)).name
    if config.games or config.source_games:
        sources = config.source_games or (donor,)
        targets = config.games or ((config.game,) if "game" in arguments.settings else sources)
        games = "-to-".join(filter(None, ("-".join(names)[:100] for names in (sources, targets))))
        return f"runs/{f'{recipe}-' if recipe else ''}{games}".lower()
    names_study = config.source_game and config.trainer not in OPTIONS["source_game"].trainers
    if command == "study" or names_study:
        return f"runs/{donor}-to-{config.game}".lower()
    return config.get_default_workdir(recipe)
