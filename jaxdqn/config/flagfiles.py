"""Reads the command line, flagfiles and recipes into settings, and writes flagfiles.

Each source of flags (a command line, a file or a mapping) is one layer. In increasing precedence,
a layer consists of the flagfiles and recipes that it includes, its protocol, and its own flags.
"""

import dataclasses
import os
import re
import shlex
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from jaxdqn.config import games, parsers
from jaxdqn.config.config import (
    EXPANDING_FLAGS,
    OPTIONS,
    Config,
    UnparsedValue,
    make_config,
    parse_extension_settings,
    parse_value,
)
from jaxdqn.config.recipes import find_recipe
from jaxdqn.errors import UserError, prefix_errors

# A single quote that follows a letter cannot open a string, nor close one if a letter follows it.
_QUOTED = r""""[^"]*"|(?<!\w)'.*?'(?!\w)"""
_TOKEN = re.compile(rf"(?:{_QUOTED}|\S)+")
_QUOTED_OR_UNCLOSED = re.compile(rf"""{_QUOTED}|"|(?<!\w)'""")
_RUN_FILES = ("run.json", "checkpoints")  # Either one marks a run directory.


class Arguments(NamedTuple):
    settings: dict[str, Any]  # Those of the command line and its includes, for `make_config`.
    positionals: list[str]
    flagfiles: list[Path]  # The flagfiles and recipes on the command line, in order.
    explicit_names: set[str]  # The options on the command line itself.


def parse_arguments(argv: Sequence[str], commands: Collection[str] = ()) -> Arguments:
    """Parses a command line. Its flags override its flagfiles, wherever they are placed.

    Args:
        argv: The arguments, without the program's name.
        commands: Positional arguments that are never the value of an extension's flag.
    """
    flags, positionals = _parse_flags(argv, "", commands)
    layer = _Layer(Path())
    for name, value in flags:
        layer.add_flag(name, value)
    return Arguments(layer.merge(), positionals, layer.flagfiles, set(layer.explicit))


def read_flagfile(path: Path) -> dict[str, Any]:
    """Returns the parsed settings of a flagfile and its includes, for `Config(**settings)`."""
    return parse_extension_settings(_read_layer(path, ()))


def expand_settings(settings: Mapping[str, Any], base_directory: Path) -> dict[str, Any]:
    """Replaces the keys `recipe`, `flagfile` and `protocol` by the settings that they stand for.

    Args:
        settings: Values by flag name. `recipe` and `flagfile` may be lists. In increasing
            precedence come the recipes, the flagfiles, the protocol and the other keys.
        base_directory: The directory that `flagfile` is relative to.

    Returns:
        Settings for `make_config`, which validates them. An unknown name is not refused here,
        since settings that are merged later may name the extension that declares it.
    """
    return _make_layer(settings, base_directory).merge()


def load_config(
    recipe: str | None = None, flagfile: str | os.PathLike[str] | None = None, **flags: Any
) -> Config:
    """Returns the `Config` of the command line `--recipe=... --flagfile=... --name=value ...`.

    Args:
        recipe: A name that `jaxdqn recipes` lists.
        flagfile: A flagfile's path. It overrides the recipe.
        **flags: Built-in options, the extension's options and `protocol`. They override both.
    """
    layer = _make_layer({"recipe": recipe, "flagfile": flagfile} | flags, Path())
    config = make_config(layer.merge())
    if config.workdir or not layer.flagfiles:
        return config
    return dataclasses.replace(config, workdir=config.get_default_workdir(layer.flagfiles[-1].stem))


def format_flagfile(config: Config) -> str:
    """Returns the text of a flagfile that sets every option to its value in `config`."""
    return "".join(
        f"--{name}={shlex.quote(text) if text else ''}\n"
        for name, text in config.to_settings().items()
    )


def read_text(path: Path, flag: str) -> str:
    """Returns the UTF-8 text of the file `--flag=path`, without any byte order mark."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise UserError(f"--{flag}={path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise UserError(f"--{flag}={path} is not UTF-8 text; save it as UTF-8") from None


class _Layer:
    """Accumulates the flags of one source."""

    def __init__(self, base_directory: Path, ancestors: tuple[Path, ...] = ()) -> None:
        self.base_directory, self.ancestors = base_directory, ancestors
        self.flagfiles: list[Path] = []
        self.included: dict[str, Any] = {}
        self.protocol: dict[str, Any] = {}
        self.explicit: dict[str, Any] = {}

    def add_flag(self, name: str, value: Any) -> None:
        if name == "protocol":
            self.protocol = _get_protocol_settings(str(value))
        elif name == "recipe":
            self._include(find_recipe(str(value)))
        elif name == "flagfile":
            with prefix_errors(f"--flagfile={value}"):
                path = self.base_directory / parsers.parse_local_path(str(value))
            self._include(path)
        else:
            self.explicit = _override(self.explicit, {name: value})

    def merge(self) -> dict[str, Any]:
        # A positive eval_steps disables eval_episodes, so one from a lower layer must be reset.
        reset = {"eval_steps": 0} if "eval_episodes" in self.explicit else {}
        return _override(self.included | self.protocol | reset, self.explicit)

    def _include(self, path: Path) -> None:
        self.flagfiles.append(path)
        self.included = _override(self.included, _read_layer(path, self.ancestors))


def _override(settings: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """Returns `settings | overrides`, with the keys in order of precedence."""
    return {name: value for name, value in settings.items() if name not in overrides} | overrides


def _make_layer(settings: Mapping[str, Any], base_directory: Path) -> _Layer:
    layer = _Layer(base_directory)
    for name in EXPANDING_FLAGS:
        values = settings.get(name) or []
        for value in values if isinstance(values, list | tuple) else [values]:
            layer.add_flag(name, value)
    layer.explicit = {key: value for key, value in settings.items() if key not in EXPANDING_FLAGS}
    return layer


def _read_layer(path: Path, ancestors: tuple[Path, ...]) -> dict[str, Any]:
    if path.resolve() in ancestors:
        raise UserError(f"--flagfile={path} includes itself; remove one of the includes")
    layer = _Layer(path.parent, (*ancestors, path.resolve()))
    for line_number, line in enumerate(read_text(path, "flagfile").splitlines(), start=1):
        location = f"{path}, line {line_number}"
        with prefix_errors(location):
            flags, positionals = _parse_flags(_split_line(line), location)
            if positionals:
                raise UserError(f"'{' '.join(positionals)}' is not a flag; write --name=value")
            for name, value in flags:
                layer.add_flag(name, value)
    if path.name != "config.flags" or not any((path.parent / name).exists() for name in _RUN_FILES):
        return layer.merge()
    # A run's own file. If the run was copied or moved, its stored workdir is another run's.
    stored_defaults = {
        name: option.parse(option.stored_default)
        for name, option in OPTIONS.items()
        if option.stored_default is not None and not option.automatic
    }
    return stored_defaults | layer.merge() | {"workdir": str(path.parent)}


def _get_protocol_settings(protocol: str) -> dict[str, Any]:
    with prefix_errors(f"--protocol={protocol}"):
        settings = games.PROTOCOLS[parsers.make_choice_parser(*games.PROTOCOLS)(protocol)]
    return {name: parse_value(name, value) for name, value in settings.items()}


def _split_line(line: str) -> list[str]:
    """Splits a flagfile's line into arguments. A value after `=` extends to the next flag."""
    arguments: list[str] = []
    for token in _TOKEN.findall(re.sub(r"\s\\\s*$", "", line)):
        if token.startswith(("#", "//")):
            break
        text = _QUOTED_OR_UNCLOSED.sub(_remove_quotes, token)
        if arguments and "=" in arguments[-1] and not text.startswith("--"):
            arguments[-1] += f" {text}"
        elif arguments and text.startswith("="):
            arguments[-1] += text
        else:
            arguments.append(text)
    return arguments


def _remove_quotes(match: re.Match[str]) -> str:
    if len(match[0]) == 1:
        raise UserError("a quote is never closed; close it, or quote the whole value")
    return match[0][1:-1]


def _parse_flags(
    arguments: Sequence[str], location: str, commands: Collection[str] = ()
) -> tuple[list[tuple[str, Any]], list[str]]:
    """Returns the (name, value) of each flag, and the positional arguments.

    The syntax is that of absl, whose parser needs every flag to be defined in advance. Here, an
    extension's flags may precede the `--extension` that declares them.
    """
    flags: list[tuple[str, Any]] = []
    positionals = []
    remaining = list(arguments)
    while remaining:
        argument = remaining.pop(0)
        if not (match := re.fullmatch(r"--?([^-=][^=]*)(?:=(.*))?", argument, re.DOTALL)):
            positionals.append(argument)
            continue
        name, text = match.groups()
        is_built_in = name in OPTIONS or name in EXPANDING_FLAGS
        if text is None:
            following = remaining[0] if remaining else "--"
            if _is_boolean(name) and following.lower() in ("true", "false"):
                raise UserError(
                    f"'{argument} {following}' is ambiguous; write {argument}={following}"
                )
            if _is_boolean(name):
                text = "true"
            elif _is_boolean(name.removeprefix("no")):
                name, text = name.removeprefix("no"), "false"
            elif is_built_in and not remaining:
                raise UserError(f"--{name} requires a value; write --{name}=VALUE")
            elif is_built_in or not (following.startswith("--") or following in commands):
                text = remaining.pop(0)
        flags.append((name, _parse_text(name, text and text.strip(), location)))
    return flags, positionals


def _parse_text(name: str, text: str | None, location: str) -> Any:
    if text is None or (name not in OPTIONS and name not in EXPANDING_FLAGS):
        return UnparsedValue(text, location)
    if name == "workdir":  # `Config` refuses pretrained:NAME, which read-only commands resolve.
        with prefix_errors(f"--workdir={text}"):
            return parsers.parse_directory(text)
    return parse_value(name, text) if name in OPTIONS else text


def _is_boolean(name: str) -> bool:
    return name in OPTIONS and OPTIONS[name].parse is parsers.parse_bool
