"""The declaration of one option: its default, its parser, its help and its readers."""

import dataclasses
from collections.abc import Callable
from typing import Any

TRAINERS = ("dqn", "pqn", "impala", "unit", "pretrain")
AGENT_TRAINERS = ("dqn", "pqn", "impala", "pretrain")
REPLAY_TRAINERS = ("dqn", "pretrain")
MODEL_COMMANDS = ("evaluate", "play", "export", "translate")


@dataclasses.dataclass(frozen=True)
class Option:
    """The metadata of one `Config` field.

    Attributes:
        parse: Converts the flag's text to a validated value, or raises `UserError`.
        help: One line for `--help` and docs/flags.md.
        trainers: The trainers that read the option.
        commands: The commands other than `train` that read it for themselves.
        fixed: Whether a resume must repeat the stored value.
        per_host: Whether the hosts of one run may have different values.
        automatic: Whether the value 0 means that a new run chooses and a resume keeps that choice.
        stored_default: The text to assume for stored settings that predate the option, if that
            is not its default.
    """

    parse: Callable[[str], Any]
    help: str
    trainers: tuple[str, ...] = TRAINERS
    commands: tuple[str, ...] = ()
    fixed: bool = True
    per_host: bool = False
    automatic: bool = False
    stored_default: str | None = None


class TrainerDefault:
    """A default that depends on `--trainer` or on the donor. `Config` records where it applied."""

    def __init__(self, default: Any, **by_trainer: Any) -> None:
        self.default, self.by_trainer = default, by_trainer


def define_option(default: Any, parse: Callable[[str], Any], help: str, **attributes: Any) -> Any:
    """Returns a dataclass field whose metadata is `Option(parse, help, **attributes)`."""
    return dataclasses.field(
        default=default, metadata={"option": Option(parse, help, **attributes)}
    )


def get_options(group: type) -> dict[str, Option]:
    """Returns the options of a group in `jaxdqn.config.options`, or of `Config`, by name."""
    return {field.name: field.metadata["option"] for field in dataclasses.fields(group)}
