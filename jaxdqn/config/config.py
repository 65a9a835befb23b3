"""`Config`: every option of every group, as one flat, validated dataclass."""

import contextlib
import dataclasses
import itertools
import json
import shlex
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, Self

from jaxdqn.config import component_registry, games, parsers
from jaxdqn.config.extension_options import ExtensionOption, read_extension_options
from jaxdqn.config.option_spec import TrainerDefault, get_options
from jaxdqn.config.options.game import GameOptions
from jaxdqn.config.options.learning import (
    DqnOptions,
    EvaluationOptions,
    ImpalaOptions,
    KickstartOptions,
    LearningOptions,
    PqnOptions,
    PretrainingOptions,
    TransferOptions,
)
from jaxdqn.config.options.logging import LoggingOptions
from jaxdqn.config.options.machine import MachineOptions
from jaxdqn.config.options.network import NetworkOptions, PreprocessingOptions
from jaxdqn.config.options.run import RunOptions
from jaxdqn.config.options.study import StudyOptions
from jaxdqn.config.options.translation import TranslationOptions, UnitOptions
from jaxdqn.config.suggestions import suggest_flag
from jaxdqn.errors import UserError, prefix_errors

# Flags that stand for other flags, in increasing precedence. They are not fields of `Config`.
EXPANDING_FLAGS = ("recipe", "flagfile", "protocol")


@dataclasses.dataclass(frozen=True, kw_only=True)
class _DefaultTracking:
    """Records which options are at a per-trainer default, for `dataclasses.replace`.

    `replace` calls the constructor with its changes first, and then with the other fields in
    order of declaration. `_defaulted_names` is the first field, so the arguments before it are
    the changes, even where one equals the old value.
    """

    _defaulted_names: dataclasses.InitVar[frozenset[str]] = frozenset()

    def __new__(cls, **values: Any) -> Self:
        instance = super().__new__(cls)
        names = itertools.takewhile(lambda name: name != "_defaulted_names", values)
        vars(instance)["_changed_names"] = frozenset(names)
        return instance


# Dataclass fields follow the bases from last to first.
@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(
    MachineOptions,
    LoggingOptions,
    EvaluationOptions,
    StudyOptions,
    PretrainingOptions,
    UnitOptions,
    TranslationOptions,
    KickstartOptions,
    TransferOptions,
    ImpalaOptions,
    PqnOptions,
    DqnOptions,
    LearningOptions,
    NetworkOptions,
    PreprocessingOptions,
    GameOptions,
    RunOptions,
    _DefaultTracking,
):
    """The settings of a run. Each field is a flag, and accepts whatever its flag accepts.

    A step is one agent action (four emulator frames), summed over all environments, or one
    iteration of UNIT. `network`, `loss`, `head` and `optimizer` also accept objects. An
    extension's options are readable as attributes.
    """

    def __post_init__(self, _defaulted_names: frozenset[str]) -> None:
        attributes = vars(self)
        changed_names = attributes.pop("_changed_names")
        defaulted_names = set(_defaulted_names - changed_names)
        for name in OPTIONS:
            value = getattr(Config, name) if name in defaulted_names else attributes[name]
            if isinstance(value, TrainerDefault):
                defaulted_names.add(name)
                value = value.by_trainer.get(self.trainer, value.default)
            attributes[name] = parse_value(name, value)
        attributes["_defaulted_names"] = frozenset(defaulted_names)
        if changed_names & {"extension", "extension_options"}:
            # Stored settings may name a file that is gone. Whatever needs the file reports that.
            with contextlib.suppress(UserError, OSError):
                options = read_extension_options(self.extension)
                defaults = {name: option.default for name, option in options.items()}
                attributes["extension_options"] = parse_value(
                    "extension_options", defaults | self.get_extension_values()
                )

    if not TYPE_CHECKING:  # Or mypy would accept any misspelled option.

        def __getattr__(self, name: str) -> Any:
            if name not in (values := self.get_extension_values()):
                raise AttributeError(f"Config has no option {name!r}", name=name, obj=self)
            return values[name]

    def get_defaulted_names(self) -> frozenset[str]:
        """Returns the options with a `TrainerDefault` that the user has not set."""
        return self._defaulted_names  # type: ignore[attr-defined]

    def get_extension_values(self) -> dict[str, Any]:
        """Returns the value of each option that the extension declares."""
        return dict(json.loads(self.extension_options or "{}"))

    @classmethod
    def from_stored_settings(cls, settings: Mapping[str, Any]) -> Self:
        """Parses the settings of a checkpoint, an export or a curve, from any release."""
        defaults: dict[str, Any] = {
            name: option.stored_default
            for name, option in OPTIONS.items()
            if option.stored_default is not None
        }
        return cls(**defaults | dict(settings))

    def inherit_automatic_options(self, stored: "Config") -> Self:
        """Replaces each automatic option that is 0 by its value in `stored`."""
        names = [name for name in OPTIONS if OPTIONS[name].automatic and not getattr(self, name)]
        return dataclasses.replace(self, **{name: getattr(stored, name) for name in names})

    @property
    def action_ids(self) -> tuple[int, ...]:
        """The ALE action id of each network output."""
        return games.get_action_ids(self.game, self.action_set)

    @property
    def has_episode_score(self) -> bool:
        """Whether the trainer plays `game`, so that a study can compare its runs."""
        return self.trainer in OPTIONS["eval_episodes"].trainers

    @property
    def source(self) -> "Config":
        """These settings, with the game and the preprocessing of the source game."""
        return dataclasses.replace(
            self,
            game=self.source_game or self.game,
            mode=None,
            difficulty=None,
            action_set="minimal",
            crop=self.source_crop,
            rotation=self.source_rotation,
        )

    def get_default_workdir(self, recipe: str | None = None) -> str:
        """Returns a path such as runs/dqn-seaquest-seed0, or runs/pong-seed0 for a recipe."""
        name, game = recipe or self.trainer, self.game.lower()
        return f"runs/{name if game in name.split('_') else f'{name}-{game}'}-seed{self.seed}"

    def to_settings(self) -> dict[str, str]:
        """Returns the text of every flag."""
        return {name: parsers.format_value(getattr(self, name)) for name in OPTIONS}

    def to_portable_settings(self) -> dict[str, str]:
        """Returns `to_settings()` without the paths, which are specific to one machine."""
        return {name: text for name, text in self.to_settings().items() if name not in PATH_FLAGS}

    def format_differing_flags(self, other: "Config", names: Iterable[str]) -> str:
        """Returns the flags that would give these settings the values of `other` for `names`."""
        actual, expected = self.to_settings(), other.to_settings()
        return " ".join(
            f"--{name}={expected[name] and shlex.quote(expected[name])}"
            for name in names
            if actual[name] != expected[name]
        )


OPTION_GROUPS = [group for group in Config.__bases__[::-1] if group is not _DefaultTracking]
OPTIONS = get_options(Config)
PATH_FLAGS = {
    name
    for name, option in OPTIONS.items()
    if option.parse in (parsers.parse_local_path, parsers.parse_directory, parsers.parse_workdir)
}
AGENT_FLAGS = (
    "transfer_from",
    "source_agent",
    "target_agent",
    "teacher",
    "translator",
    "kickstart_from",
)


@dataclasses.dataclass(frozen=True)
class UnparsedValue:
    """The value of a flag that is not built in, until the extension is known."""

    text: str | None  # None for `--name` or `--noname` alone.
    location: str = dataclasses.field(compare=False)  # A file and line, or "" on the command line.


def make_config(settings: Mapping[str, Any]) -> Config:
    """Returns the `Config` for values of built-in options and of the extension's options.

    Raises:
        UserError: A name is unknown, or a value is invalid.
    """
    _read_declared_options(settings)  # Validates the declarations even if all are at default.
    return Config(**parse_extension_settings(settings))


def parse_value(name: str, value: Any) -> Any:
    """Validates a built-in option's text or Python value, and returns its canonical value."""
    if isinstance(value, component_registry.ComponentName):
        return value
    if component_registry.is_component_object(name, value):
        return component_registry.register_component(name, value)
    # Python values are formatted and parsed like flags, so both get the same validation.
    text = parsers.format_value(value)
    try:
        return OPTIONS[name].parse(text)
    except UserError as error:
        raise UserError(f"--{name}={text}: {error}") from None


def parse_extension_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Returns `settings` with the extension's options parsed and moved to `extension_options`."""
    built_in = {name: value for name, value in settings.items() if name in OPTIONS}
    if len(built_in) == len(settings):
        return built_in
    options = _read_declared_options(settings)
    values: dict[str, Any] = {}
    for name, value in settings.items():
        if name == "extension_options":
            values |= json.loads(parse_value(name, value) or "{}")
        elif name not in OPTIONS:
            location = value.location if isinstance(value, UnparsedValue) else ""
            with prefix_errors(location) if location else contextlib.nullcontext():
                values |= _parse_extension_flag(name, value, options)
    return built_in | {"extension_options": parse_value("extension_options", values)}


def _read_declared_options(settings: Mapping[str, Any]) -> dict[str, ExtensionOption]:
    extension = parse_value("extension", settings.get("extension", ""))
    options = read_extension_options(extension)
    for name in options:
        if hasattr(Config, name) or name in (*EXPANDING_FLAGS, "help", "version"):
            raise UserError(f"--extension={extension}: {name} is built in; rename it in OPTIONS")
    return options


def _parse_extension_flag(
    name: str, value: Any, options: Mapping[str, ExtensionOption]
) -> dict[str, Any]:
    text = value.text if isinstance(value, UnparsedValue) else parsers.format_value(value)
    boolean_names = [key for key, option in options.items() if isinstance(option.default, bool)]
    if text is None and name in boolean_names:
        return {name: True}
    if text is None and name.removeprefix("no") in boolean_names:
        return {name.removeprefix("no"): False}
    if name not in options:
        suggestion = suggest_flag(name, [*OPTIONS, *EXPANDING_FLAGS, *options])
        raise UserError(f"unknown flag --{name}{suggestion or '; jaxdqn --help lists the flags'}")
    if text is None:
        raise UserError(f"--{name} requires a value; write --{name}=VALUE")
    with prefix_errors(f"--{name}={text}"):
        return {name: options[name].parse(text)}
