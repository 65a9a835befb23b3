"""Expands the arms and stages of a study over its sweep values and source games."""

import dataclasses
import itertools
import math
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from jaxdqn.config import parsers
from jaxdqn.config.config import AGENT_FLAGS, make_config
from jaxdqn.config.flagfiles import expand_settings
from jaxdqn.config.option_spec import get_options
from jaxdqn.config.options import study as options
from jaxdqn.config.options.learning import TransferOptions
from jaxdqn.config.recipes import PRETRAINED_PREFIX
from jaxdqn.errors import UserError, format_suggestion, prefix_errors

MAX_RUN_COUNT = 20_000
DONOR = "donor"  # The stage that `source_games` trains in each of its games.

_RESERVED_FLAGS = {"seed", "workdir", "coordinator"} | get_options(options.StudyOptions).keys()
_TRANSFER_FLAGS = get_options(TransferOptions).keys()
INCLUDE_KEYS = ("recipe", "flagfile")
_RUN_KEYS = (*INCLUDE_KEYS, "flags", "needs")
_NAME_PATTERN = r"\w[\w.+=-]{0,150}"

type Table = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class RunSpec:
    """An arm, or a stage that other runs depend on.

    Attributes:
        settings: Flag values. Without `game`, the run is repeated in each of the study's games.
        needs: By agent flag, the stage that supplies it.
        is_shared: Whether one run of the stage serves every seed.
        agents: Finished agents that replace the stage's runs. The seeds take them in turn.
    """

    settings: dict[str, Any]
    needs: dict[str, str] = dataclasses.field(default_factory=dict)
    is_shared: bool = False
    agents: tuple[str, ...] = ()


class SpecBuilder:
    """Expands a study's tables into one `RunSpec` for each stage, sweep value and source game."""

    def __init__(self, table: Table, directory: Path, overrides: Table, has_games: bool) -> None:
        self.specs: dict[str, RunSpec] = {}
        self.arms: list[str] = []
        self.matrix_rows: dict[str, list[str]] = {}
        self._directory, self._has_games = directory, has_games
        self._shared_includes, self._shared_flags = self._read_layers(table)
        self._shared_sweep = get_table(table, "sweep")
        self._overrides = _check_flags(overrides)
        if has_games:
            self._overrides = _omit_keys(overrides, ["game"])

    def add_stage(self, name: str, entry: Any, source_games: list[str]) -> None:
        """Adds a stage. The stage `DONOR` is added once for each of `source_games`, if any."""
        check_keys(entry, [*_RUN_KEYS, "shared", "agent"])
        if name == DONOR and source_games:
            check_keys(entry, [*_RUN_KEYS, "shared"])
            for game in source_games:
                self.add_donor(f"{DONOR}-{game}", entry, game, keeps_full_actions=True)
        elif "agent" in entry:
            if len(entry) > 1 or not entry["agent"]:
                raise UserError("agent takes a path or a list of paths, and excludes other keys")
            agents = entry["agent"] if isinstance(entry["agent"], list) else [entry["agent"]]
            self._add(name, RunSpec({}, agents=tuple(map(self._resolve_agent_path, agents))))
        else:
            spec = self._make_spec(entry, {})
            # The study's game is the arms'. A stage keeps its own, unless --game replaces both.
            includes, flags = self._read_layers(entry)
            own_settings = includes | flags | self._overrides
            settings = _omit_keys(spec.settings, ["game"] if self._has_games else [])
            if "game" in own_settings:
                settings["game"] = own_settings["game"]
            self._add(name, dataclasses.replace(spec, settings=settings))

    def add_donor(self, name: str, entry: Table, game: str, keeps_full_actions: bool) -> None:
        """Adds a stage in `game`, without the study's settings that are specific to one game."""
        spec = self._make_spec(entry, {})
        specific = ["mode", "difficulty"]
        if not (keeps_full_actions and spec.settings.get("action_set") == "full"):
            specific.append("action_set")
        own_flags = self._read_layers(entry)[1]
        settings = own_flags | _omit_keys(spec.settings, specific) | {"game": game}
        self._add(name, dataclasses.replace(spec, settings=settings))

    def add_arm(self, name: str, entry: Any, source_games: list[str]) -> None:
        """Adds an arm for each combination of sweep values and source game."""
        check_keys(entry, [*_RUN_KEYS, "sweep"])
        sweep = self._shared_sweep if self._has_donor(entry) else {}
        sweep = _omit_keys(self._shared_sweep, _TRANSFER_FLAGS) | sweep | get_table(entry, "sweep")
        if (self._has_games and "game" in get_table(entry, "flags")) or "game" in sweep:
            raise UserError("games sets the game of every arm; remove flags.game and sweep.game")
        for label, values in _expand_sweep(sweep):
            full_name, spec = ".".join(filter(None, [name, label])), self._make_spec(entry, values)
            if self._has_games:
                spec = dataclasses.replace(spec, settings=_omit_keys(spec.settings, ["game"]))
            variants = {full_name: spec}
            if source_games and spec.needs.get("transfer_from") == DONOR:
                variants = {}
                for game in source_games:
                    arm = "_".join(filter(None, [full_name, "from", game]))
                    needs = spec.needs | {"transfer_from": f"{DONOR}-{game}"}
                    variants[arm] = dataclasses.replace(spec, needs=needs)
                    self.matrix_rows[arm] = [full_name or "transfer", game]
            for arm, variant in variants.items():
                self._add(arm, variant)
                self.arms.append(arm)

    def check_transfer_flags(self) -> None:
        """Refuses a transfer flag for all runs if none of them has a donor."""
        settings = [{*spec.settings, *spec.needs} for spec in self.specs.values()]
        for name in _TRANSFER_FLAGS & {*self._shared_flags, *self._shared_sweep, *self._overrides}:
            if not any(name in names for names in settings):
                raise UserError(f"--{name} requires an arm with a donor")

    def _add(self, name: str, spec: RunSpec) -> None:
        if not re.fullmatch(_NAME_PATTERN, name) or name.lower() in map(str.lower, self.specs):
            raise UserError(f"{name}: give a unique, short name of letters, digits and underscores")
        for stage in spec.needs.values():
            if stage not in self.specs or stage in self.arms:
                raise UserError(f"it needs {stage}; add [stages.{stage}] before it")
        if len(self.specs) >= MAX_RUN_COUNT:
            raise UserError(f"it has more than {MAX_RUN_COUNT:,} runs, which is the limit")
        make_config(spec.settings)
        self.specs[name] = spec

    def _has_donor(self, entry: Table) -> bool:
        layers = [self._shared_includes, self._shared_flags, self._overrides]
        layers += [*self._read_layers(entry), get_table(entry, "needs")]
        layers += [self._shared_sweep, get_table(entry, "sweep")]
        return any(layer.get("transfer_from") for layer in layers)

    def _make_spec(self, entry: Table, sweep_values: Table) -> RunSpec:
        """Merges the layers of settings. Single flags override any flagfile or recipe."""
        needs = {flag: str(stage) for flag, stage in get_table(entry, "needs").items()}
        check_keys(needs, AGENT_FLAGS, "needs.")
        includes, flags = self._read_layers(entry)
        sweep_includes, sweep_flags = self._read_layers({"flags": sweep_values})
        ignored = () if self._has_donor(entry) else _TRANSFER_FLAGS
        settings = _omit_keys(self._shared_includes, ignored) | includes | sweep_includes
        settings |= _omit_keys(self._shared_flags, ignored) | flags | sweep_flags
        settings |= _omit_keys(self._overrides, ignored)
        with prefix_errors("shared"):
            return RunSpec(settings, needs, parsers.parse_bool(str(entry.get("shared", False))))

    def _read_layers(self, entry: Table) -> tuple[Table, Table]:
        """Returns the settings of an entry's recipe and flagfile, and those of its `flags`."""
        flags = _check_flags(get_table(entry, "flags"))
        includes = {key: (flags | entry).get(key) for key in INCLUDE_KEYS}
        return (
            _omit_keys(expand_settings(includes, self._directory), _RESERVED_FLAGS),
            expand_settings(_omit_keys(flags, INCLUDE_KEYS), self._directory),
        )

    def _resolve_agent_path(self, value: Any) -> str:
        path = parsers.parse_directory(str(value))
        return str(self._directory / path) if is_local_path(path) else path


def is_local_path(path: str) -> bool:
    """Returns whether `path` is in the file system, and not a bucket or `pretrained:NAME`."""
    return bool(path) and not (path.startswith(PRETRAINED_PREFIX) or parsers.is_bucket_path(path))


def _expand_sweep(sweep: Table) -> Iterator[tuple[str, Table]]:
    """Yields a label and the flag values of each point of the grid."""
    for flag, values in sweep.items():
        if not (isinstance(values, list) and values):
            raise UserError(f"sweep.{flag} must be a list of values, as in sweep.{flag} = [1, 2]")
    if math.prod(map(len, sweep.values())) > MAX_RUN_COUNT:
        raise UserError(f"its sweep has more than {MAX_RUN_COUNT:,} runs, which is the limit")
    for combination in itertools.product(*sweep.values()):
        point = dict(zip(sweep, combination, strict=True))
        texts = [re.sub(r"[^\w.+-]+", "_", parsers.format_value(x)) for x in combination]
        yield "+".join(f"{flag}={text}" for flag, text in zip(sweep, texts, strict=True)), point


def _omit_keys(table: Table, keys: Collection[str]) -> Table:
    return {key: value for key, value in table.items() if key not in keys}


def _check_flags(flags: Table) -> Table:
    if reserved := flags.keys() & _RESERVED_FLAGS:
        raise UserError(f"--{min(reserved)} is not a flag of a study's runs; remove it")
    return flags


def get_table(parent: Table, key: str) -> Table:
    if not isinstance(table := parent.get(key, {}), dict):
        raise UserError(f"{key} must be a table, as in {key} = {{ name = value }}")
    return table


def check_keys(table: Any, known_keys: Collection[str], prefix: str = "") -> None:
    if not isinstance(table, dict):
        raise UserError(f"expected a table, not {table!r}")
    for key in table:
        if key not in known_keys:
            hint = format_suggestion(key, known_keys) or f"; give one of {', '.join(known_keys)}"
            raise UserError(f"unknown key {prefix}{key}{hint}")
