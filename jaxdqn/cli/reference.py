"""Describes the commands and flags: for `--help`, and as Markdown for docs/flags.md."""

import textwrap

from jaxdqn.config import games
from jaxdqn.config.config import OPTION_GROUPS, OPTIONS, Config
from jaxdqn.config.extension_options import read_extension_options
from jaxdqn.config.option_spec import MODEL_COMMANDS, TRAINERS, TrainerDefault, get_options
from jaxdqn.config.options.game import GameOptions
from jaxdqn.config.parsers import format_value

COMMANDS = {
    "train": "Trains an agent or translator in --workdir, or resumes it. (The default.)",
    "evaluate": "Scores the agent or translator in --workdir, and prints JSON.",
    "play": "Writes an episode of the agent in --workdir to --output, a .gif or .mp4 file.",
    "export": "Writes the agent or translator in --workdir to the new directory --output.",
    "translate": "Writes source frames beside their translations to --output: .png, .gif or .mp4.",
    "study": "Trains every arm of a study on every seed under --workdir, and writes the report.",
    "report": "Writes report.html and summary.json for the run or study in --workdir.",
    "recipes": "Lists the names for --recipe and pretrained:NAME.",
}
_EXPANDING_FLAGS = {
    "recipe": "A flagfile that ships with jaxdqn. `jaxdqn recipes` lists them.",
    "flagfile": "A file with one flag a line. The command line overrides it.",
    "protocol": f"Sets the game's flags to a standard protocol: {' or '.join(games.PROTOCOLS)}.",
}
_STEP_NOTE = (
    "A step is one agent action (4 emulator frames), summed over all environments, "
    "or one UNIT iteration."
)
_COMMAND_NOTES = {
    **dict.fromkeys(MODEL_COMMANDS, "Without --workdir, a run's training flags select that run."),
    "train": _STEP_NOTE,
    "study": "The flags of `jaxdqn train --help` apply to every run.",
}
_LINE_WIDTH, _FLAG_WIDTH = 100, 32
_DEFAULT_CONFIG = Config()


def format_help(command: str | None = None, extension: str = "") -> str:
    """Returns the help of `command`, with only its flags, or of the program, with all flags.

    Args:
        command: A key of `COMMANDS`, or None.
        extension: An extension file whose options to list too, or "".
    """
    if command:
        lines = [f"Usage: jaxdqn {command} [--name=value ...]", "", COMMANDS[command]]
        lines += [_COMMAND_NOTES[command]] if command in _COMMAND_NOTES else []
    else:
        lines = ["Usage: jaxdqn [COMMAND] [--name=value ...]", "", "Commands"]
        lines += [f"  {name:<11}{text}" for name, text in COMMANDS.items()]
        lines += [
            "",
            "`jaxdqn COMMAND --help` lists one command's flags, and --version prints the version.",
        ]
        lines += [_STEP_NOTE]

    sections: dict[str, dict[str, str]] = {}
    if command not in ("recipes", "report"):
        sections["Sets of flags"] = {f"--{name}=": text for name, text in _EXPANDING_FLAGS.items()}
    shows_training = command in (None, "train")
    for group in OPTION_GROUPS:
        sections[str(group.__doc__)] = {
            _format_flag(name, command): _describe_option(name, shows_training)
            for name, option in get_options(group).items()
            if command in (None, *option.commands) or (command == "train" and option.trainers)
        }
    if shows_training or command == "study":
        sections["Extension"] = {
            f"--{name}={format_value(option.default)}": option.help
            for name, option in read_extension_options(extension).items()
        }
    for title, flags in sections.items():
        lines += ["", title] if flags else []
        for flag, text in flags.items():
            line = f"{'  ' + flag:<{_FLAG_WIDTH}} {text}"
            lines += textwrap.wrap(line, _LINE_WIDTH, subsequent_indent=" " * (_FLAG_WIDTH + 1))
    return "\n".join(lines)


def format_markdown() -> str:
    """Returns the content of docs/flags.md."""
    lines = ["# Flags", "", "<!-- python -m jaxdqn.cli.reference > docs/flags.md -->", ""]
    lines += [_STEP_NOTE, "A flag marked * may change when a run resumes."]
    lines += ['"Read by" names the trainers, then the other commands.']
    lines += ["", "## Sets of flags", "", "| Flag | Meaning |", "|---|---|"]
    lines += [f"| `--{name}` | {text} |" for name, text in _EXPANDING_FLAGS.items()]
    defaults = _DEFAULT_CONFIG.to_settings()
    for group in OPTION_GROUPS:
        lines += ["", f"## {group.__doc__}", ""]
        lines += ["| Flag | Default | Meaning | Read by |", "|---|---|---|---|"]
        for name, option in get_options(group).items():
            trainers = "all trainers" if option.trainers == TRAINERS else ", ".join(option.trainers)
            commands = ", ".join(f"`{command}`" for command in option.commands)
            cells = (
                f"`--{name}`{'' if option.fixed else ' *'}",
                f"`{defaults[name]}`" if defaults[name] else "",
                option.help + _format_trainer_defaults(name),
                "; ".join(filter(None, (trainers, commands))),
            )
            lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def _format_flag(name: str, command: str | None) -> str:
    if command in MODEL_COMMANDS and name in get_options(GameOptions):
        return f"--{name}=(the agent's)"
    return f"--{name}={format_value(getattr(_DEFAULT_CONFIG, name))}"


def _describe_option(name: str, shows_training: bool) -> str:
    option = OPTIONS[name]
    if not shows_training:
        return option.help
    is_restricted = option.trainers not in (TRAINERS, ())
    trainers = f" [{', '.join(option.trainers)}]" if is_restricted else ""
    return option.help + _format_trainer_defaults(name) + trainers


def _format_trainer_defaults(name: str) -> str:
    default = getattr(Config, name)
    by_trainer = default.by_trainer if isinstance(default, TrainerDefault) else {}
    text = ", ".join(f"{format_value(value)} for {key}" for key, value in by_trainer.items())
    return f" Default {text}." if text else ""


if __name__ == "__main__":
    print(format_markdown())
