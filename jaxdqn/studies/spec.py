"""The specification of a study, from a TOML table or from the command line alone."""

import dataclasses
import tomllib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from jaxdqn.config import parsers
from jaxdqn.config.config import AGENT_FLAGS, make_config
from jaxdqn.config.flagfiles import read_text
from jaxdqn.config.games import parse_game
from jaxdqn.config.options import study as options
from jaxdqn.errors import UserError, prefix_errors
from jaxdqn.storage.study_schema import StudyRecord
from jaxdqn.studies import game_suites
from jaxdqn.studies.collection import select_baseline
from jaxdqn.studies.expansion import (
    DONOR,
    INCLUDE_KEYS,
    MAX_RUN_COUNT,
    RunSpec,
    SpecBuilder,
    Table,
    check_keys,
    get_table,
)
from jaxdqn.studies.measures import SCORE_MEASURES

_parse_score = parsers.make_float_parser(-1e9, 1e9)
_KEY_PARSERS: dict[str, Callable[[str], Any]] = {
    "question": str,
    "seeds": parsers.parse_seeds,
    "games": lambda text: game_suites.expand_suites(options.parse_games(text)),
    "source_games": lambda text: game_suites.expand_suites(options.parse_games(text)),
    "primary": parsers.make_choice_parser(*SCORE_MEASURES, "steps", "length"),
    "score": options.parse_score_metric,
    "thresholds": lambda text: [_parse_score(word) for word in text.split(",") if word],
    "floor": _parse_score,
    "baseline": str,
}


@dataclasses.dataclass(frozen=True)
class Study:
    record: StudyRecord
    specs: dict[str, RunSpec]  # Each stage comes before the runs that need it.


def read_study(path: Path, keys: Table, overrides: Table) -> Study:
    """Reads a study file.

    Args:
        path: The TOML file.
        keys: Top-level keys that replace the file's, such as `seeds`.
        overrides: Flags that apply to every arm and stage.
    """
    text = read_text(path, "study")
    with prefix_errors(path):
        try:
            table = tomllib.loads(text)
        except tomllib.TOMLDecodeError as error:
            raise UserError(str(error)) from None
        return _parse_study({"question": path.stem} | table | keys, path.parent, overrides)


def make_study(keys: Table, flags: Table) -> Study:
    """Makes the study of a command line: scratch against transfer, or without a donor, one arm."""
    flags = dict(flags)
    source_game, agent = flags.pop("source_game", None), flags.pop("transfer_from", None)
    sources = [source for source in (source_game, agent, keys.get("source_games")) if source]
    if len(sources) > 1 or not (sources or keys.get("games")):
        raise UserError(
            "study requires --study=FILE, --games, or exactly one of --source_game, "
            "--source_games and --transfer_from"
        )
    targets = ", ".join(keys.get("games") or [flags.get("game", "Pong")])
    table: Table = {"question": f"Scores in {targets}" if not sources else "Transfer between games"}
    if source_game or agent:
        donor_flags = {name: flags.pop(name) for name in ["checkpoint"] if name in flags}
        transfer: Table = {"flags": donor_flags | {"transfer_from": agent}}
        if source_game:
            transfer = {"flags": donor_flags, "needs": {"transfer_from": DONOR}}
        source = source_game or Path(agent).name
        table["question"] = f"Does what was learned in {source} help in {targets}?"
        table["arms"] = {"scratch": {}, "transfer": transfer}
    return _parse_study(table | keys, Path(), flags, source_game)


def _parse_study(
    table: Table, directory: Path, overrides: Table, source_game: str | None = None
) -> Study:
    run_keys = [*INCLUDE_KEYS, "flags", "sweep", "stages", "arms"]
    check_keys(table, [*_KEY_PARSERS, "margin", *run_keys])
    keys = {}
    for key in _KEY_PARSERS.keys() & table.keys():
        with prefix_errors(f"{key} = {table[key]}"):
            keys[key] = _KEY_PARSERS[key](parsers.format_value(table[key]))
    if "seeds" not in keys:
        raise UserError("seeds is required, as in seeds = 5")
    games, source_games = keys.get("games", []), keys.get("source_games", [])
    builder = SpecBuilder(table, directory, overrides, has_games=bool(games))
    for name, entry in get_table(table, "stages").items():
        with prefix_errors(f"stages.{name}"):
            builder.add_stage(name, entry, source_games)
    if source_game:
        builder.add_donor(DONOR, {}, source_game, keeps_full_actions=False)
    if DONOR not in get_table(table, "stages") and source_games:
        builder.add_stage(DONOR, {}, source_games)

    arms = get_table(table, "arms")
    if not arms and source_games:
        arms = {"scratch": {}, "": {"needs": {"transfer_from": DONOR}}}
    elif not arms and (games or "sweep" in table):
        arms = {"" if "sweep" in table else "agent": {}}
    elif not arms or "" in arms:
        raise UserError("it has no named arm; add a table such as [arms.scratch]")
    for name, entry in arms.items():
        with prefix_errors(f"arms.{name or 'transfer'}"):
            builder.add_arm(name, entry, source_games)
    if source_games and not builder.matrix_rows:
        raise UserError(f'source_games requires an arm with needs.transfer_from = "{DONOR}"')
    if source_games and not any("game" in builder.specs[arm].settings for arm in builder.arms):
        games = games or source_games

    is_evaluated = any(make_config(builder.specs[arm].settings).eval_every for arm in builder.arms)
    record = StudyRecord(
        question=keys["question"],
        arms=builder.arms,
        seeds=list(keys["seeds"]),
        primary_measure=keys.get("primary", "area"),
        score_metric=keys.get("score", options.SCORE_METRICS[not is_evaluated]),
        thresholds=keys.get("thresholds", []),
        floor=keys.get("floor"),
        common_sources=_find_common_sources(builder.arms, builder.specs),
        games=games,
        margin=_parse_margin(table.get("margin")),
        matrix_rows=builder.matrix_rows,
    )
    _validate_record(record)
    builder.check_transfer_flags()
    return Study(select_baseline(record, keys.get("baseline", "")), builder.specs)


def _parse_margin(value: Any) -> float | dict[str, float] | None:
    with prefix_errors(f"margin = {value}"):
        if isinstance(value, dict):
            return {parse_game(game): options.parse_margin(str(x)) for game, x in value.items()}
        return None if value is None else options.parse_margin(str(value))


def _validate_record(record: StudyRecord) -> None:
    if record.primary_measure == "steps" and not record.thresholds:
        raise UserError('primary = "steps" requires a score to reach, as in thresholds = [18]')
    run_count = len(record.arms) * len(record.seeds) * max(1, len(record.games))
    if run_count > MAX_RUN_COUNT:
        raise UserError(f"it has {run_count:,} runs, and the limit is {MAX_RUN_COUNT:,}")
    is_score_margin = isinstance(record.margin, float) and record.primary_measure in SCORE_MEASURES
    if is_score_margin or record.thresholds or record.floor is not None:
        for game in record.games:
            is_rate = record.score_metric == options.REWARD_RATE_METRIC
            if is_rate or not game_suites.get_reference_scores(game):
                raise UserError(
                    f"with games, margin, thresholds and floor are human-normalised, and {game} "
                    f"has no human {record.score_metric}; in a study file, give margin.GAME instead"
                )


def _find_common_sources(arms: list[str], specs: Mapping[str, RunSpec]) -> dict[str, list[str]]:
    """Returns, for arms with a donor for each seed, the flags whose agent those donors share."""

    def get_per_seed_stage(spec: RunSpec, flag: str) -> RunSpec | None:
        stage = specs.get(spec.needs.get(flag, ""))
        return stage if stage and not (stage.is_shared or stage.agents) else None

    def find_flags(spec: RunSpec) -> Iterator[str]:
        for flag in AGENT_FLAGS:
            if stage := get_per_seed_stage(spec, flag):
                yield from find_flags(stage)
            elif flag in spec.needs:
                if len(specs[spec.needs[flag]].agents) < 2:
                    yield flag
            elif spec.settings.get(flag):
                yield flag

    donors = {arm: get_per_seed_stage(specs[arm], "transfer_from") for arm in arms}
    flags = {arm: sorted(set(find_flags(donor))) for arm, donor in donors.items() if donor}
    return {arm: own_flags for arm, own_flags in flags.items() if own_flags}
