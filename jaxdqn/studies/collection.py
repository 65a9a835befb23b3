"""Collects the curves of a report from a study, a run or a directory of runs."""

import collections
import dataclasses
import functools
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from jaxdqn.config.config import OPTIONS, Config
from jaxdqn.config.option_spec import get_options
from jaxdqn.config.options.game import GameOptions
from jaxdqn.config.options.study import EVALUATION_METRIC, REWARD_RATE_METRIC, SCORE_METRICS
from jaxdqn.errors import UserError
from jaxdqn.inference.model_io import count_inherited_steps
from jaxdqn.runtime.console import log_message
from jaxdqn.storage.run_directory import is_run_directory
from jaxdqn.storage.study_schema import Curve, RunId, StudyRecord
from jaxdqn.studies import results

FINISHED = "finished"
# A resume may change these, but they change what an evaluation measures.
EVALUATION_OPTIONS = ("eval_epsilon", "eval_episodes", "eval_steps")
AUTOMATIC_GAME_OPTIONS = [n for n, option in get_options(GameOptions).items() if option.automatic]


class Collection(NamedTuple):
    """The input of a report. Each key of `curves` has its game, and its arm is in `record`."""

    record: StudyRecord
    curves: dict[RunId, Curve]
    statuses: dict[str, str]  # By run name, including the runs that have not started.


def collect_runs(workdir: Path, score_metric: str | None = None, baseline: str = "") -> Collection:
    """Reads a study, a run, or all runs under a directory.

    Args:
        workdir: The directory to read.
        score_metric: Replaces the study's, or the first of `SCORE_METRICS` that all runs log.
        baseline: The arm to move to the front.
    """
    if results.is_study_directory(workdir) and (record := results.load_study_record(workdir)):
        record = _select_score_metric(record, score_metric or record.score_metric)
        collection = _separate_evaluation_settings(_collect_study(workdir, record))
    else:
        collection = _collect_ordinary_runs(workdir, score_metric)
    rows = (row for curve in collection.curves.values() for row in curve.rows)
    if score_metric and collection.curves and not any(score_metric in row for row in rows):
        raise UserError(f"--score={score_metric}: no run in {workdir} has logged this metric")
    return collection._replace(record=select_baseline(collection.record, baseline))


def _select_score_metric(record: StudyRecord, metric: str) -> StudyRecord:
    if (metric == REWARD_RATE_METRIC) != (record.score_metric == REWARD_RATE_METRIC):
        # These are in the units of the study's own metric.
        primary = "area" if record.primary_measure == "steps" else record.primary_measure
        record = dataclasses.replace(
            record, primary_measure=primary, thresholds=[], floor=None, margin=None
        )
    return dataclasses.replace(record, score_metric=metric)


def select_baseline(record: StudyRecord, baseline: str) -> StudyRecord:
    """Returns `record` with the arm `baseline` first, unless `baseline` is empty."""
    if baseline and baseline not in record.arms:
        raise UserError(f"--baseline={baseline}: give one of {', '.join(record.arms)}")
    return dataclasses.replace(record, arms=sorted(record.arms, key=lambda arm: arm != baseline))


def describe_run(curve: Curve) -> dict[str, str]:
    """Returns the text of everything but the seed that could explain a difference in score."""
    layers = ", ".join(curve.origin.get("layers", []))
    return _format_flags(results.parse_curve_config(curve)) | {
        "copied": f"{layers} from {curve.origin['game']}" if layers else "nothing",
        "pretraining steps": f"{count_inherited_steps(curve.origin):,}",
        "code": "; ".join(curve.code_versions),
        "hardware": curve.hardware,
    }


@functools.lru_cache(maxsize=1024)
def _format_flags(config: Config) -> dict[str, str]:
    return {
        f"--{name}": text
        for name, text in config.to_portable_settings().items()
        if OPTIONS[name].trainers and name != "seed"
    }


def _collect_study(root: Path, record: StudyRecord) -> Collection:
    curves, statuses = {}, {}
    for arm in record.arms:
        for game in record.games or [""]:
            for seed in record.seeds:
                run = results.resolve_run_id(root, RunId(arm, seed, game))
                if curve := results.load_latest_curve(root, run):
                    curves[RunId(arm, seed, curve.settings["game"])] = curve
                statuses[str(run)] = _get_status(curve, root / run.get_log_path("status"))
    return Collection(record, curves, statuses)


def _get_status(curve: Curve | None, status_path: Path | None = None) -> str:
    if curve and curve.is_finished:
        return FINISHED
    if status_path and status_path.exists():
        status = status_path.read_text(encoding="utf-8")
        if status != FINISHED:  # Or it is from before --total_steps was raised.
            return status
    return "unfinished" if curve else "not started"


def _separate_evaluation_settings(collection: Collection) -> Collection:
    """Splits each arm whose runs were evaluated differently, so that they are not pooled."""
    record = collection.record
    if record.score_metric != EVALUATION_METRIC:
        return collection
    arms: list[str] = []
    curves: dict[RunId, Curve] = {}
    for arm in record.arms:
        settings = {
            run: {name: describe_run(curve)[f"--{name}"] for name in EVALUATION_OPTIONS}
            for run, curve in collection.curves.items()
            if run.name == arm
        }
        labels = _format_distinguishing_settings(settings)
        names = {run: f"{arm} ({label})" if label else arm for run, label in labels.items()}
        arms += list(dict.fromkeys(names.values())) or [arm]
        curves |= {run._replace(name=name): collection.curves[run] for run, name in names.items()}
    return collection._replace(record=dataclasses.replace(record, arms=arms), curves=curves)


def _format_distinguishing_settings[Key](
    settings: Mapping[Key, Mapping[str, str]],
) -> dict[Key, str]:
    """Returns "name=value ..." for each entry, with enough names to tell unequal entries apart."""
    selected: list[str] = []

    def count_groups(names: list[str]) -> int:
        return len({tuple(map(values.get, names)) for values in settings.values()})

    for name in dict.fromkeys(name for values in settings.values() for name in values):
        if count_groups([*selected, name]) > count_groups(selected):
            selected.append(name)
    return {
        key: " ".join(f"{name}={values[name]}" for name in selected if name in values)
        for key, values in settings.items()
    }


def _find_run_directories(directory: Path) -> Iterator[Path]:
    for path, subdirectories, _ in directory.walk():
        subdirectories.sort()
        if is_run_directory(path):
            subdirectories.clear()
            yield path


def _collect_ordinary_runs(directory: Path, score_metric: str | None) -> Collection:
    """Makes an arm of each set of runs that differ only in game, seed and length."""
    found = {
        path: curve
        for path in _find_run_directories(directory)
        if (curve := results.read_run_curve(path))
        and (path == directory or results.parse_curve_config(curve).has_episode_score)
    }
    if not found:
        raise UserError(f"--workdir={directory} contains no study and no agent's run")
    score_metric = score_metric or _choose_score_metric(list(found.values()))
    signatures = {path: _get_signature(curve, score_metric) for path, curve in found.items()}
    arm_names = _name_arms(found, signatures)

    curves: dict[RunId, Curve] = {}
    statuses = {}
    for path, curve in sorted(found.items(), key=lambda item: -item[1].last_step):
        run = RunId(arm_names[path], int(curve.settings["seed"]), curve.settings["game"])
        if run in curves:
            log_message(f"Skipping {path}, which repeats the settings and seed of another run")
            continue
        curves[run] = curve
        name = directory.resolve().name if path == directory else path.relative_to(directory)
        statuses[str(name)] = _get_status(curve)
    question = f"Runs in {directory.resolve().name}"
    if directory in found:
        settings = found[directory].settings
        question = f"{settings['game']} by {settings['trainer'].upper()}"
    record = StudyRecord(
        question=question,
        arms=list(dict.fromkeys(arm_names.values())),
        seeds=sorted({run.seed for run in curves}),
        score_metric=score_metric,
    )
    return Collection(record, dict(sorted(curves.items())), dict(sorted(statuses.items())))


def _choose_score_metric(curves: list[Curve]) -> str:
    """Returns the first metric that most of the finished runs, or else of all runs, logged."""
    curves = [curve for curve in curves if curve.is_finished] or curves
    return max(
        SCORE_METRICS,
        key=lambda metric: sum(any(metric in row for row in curve.rows) for curve in curves),
    )


def get_input_checksums(curves: Mapping[RunId, Curve], arm: str, flag: str) -> list[int]:
    """Returns the checksum of the model that `flag` gave to each run of `arm` that had one."""
    entries = [
        results.get_input_origins(curve).get(flag)
        for run, curve in curves.items()
        if run.name == arm
    ]
    return [entry["checksum"] for entry in entries if entry and "checksum" in entry]


def _get_signature(curve: Curve, score_metric: str) -> tuple[tuple[str, str], ...]:
    """Returns the settings that runs must share to be seeds of one arm."""
    config, properties = results.parse_curve_config(curve), describe_run(curve)
    evaluation_options = EVALUATION_OPTIONS if score_metric == EVALUATION_METRIC else ()
    settings = {
        name: properties[f"--{name}"]
        for name, option in OPTIONS.items()
        if f"--{name}" in properties and name != "game" and config.trainer in option.trainers
        if (option.fixed and name not in AUTOMATIC_GAME_OPTIONS) or name in evaluation_options
    }
    return (*settings.items(), ("donor", curve.origin.get("game", "none")))


def _name_arms(
    curves: Mapping[Path, Curve], signatures: Mapping[Path, tuple[tuple[str, str], ...]]
) -> dict[Path, str]:
    """Names each arm after its directories, and where that is ambiguous, after its settings."""
    stems = collections.defaultdict(set)
    for path, curve in curves.items():
        seed, game = curve.settings["seed"], curve.settings["game"]
        pattern = rf"(?i)(^|[-_])((seed[-_]?|s)?{seed}|{game})(?=$|[-_])"
        stem = re.sub(pattern, "", path.resolve().name).strip("-_")
        stems[signatures[path]].add(stem or curve.settings["trainer"])
    common_stems = {key: min(own) if len(own) == 1 else "" for key, own in stems.items()}
    names = {}
    for stem in set(common_stems.values()):
        settings = {key: dict(key) for key in stems if common_stems[key] == stem}
        for key, label in _format_distinguishing_settings(settings).items():
            names[key] = " ".join(filter(None, [stem, label])) or "runs"
    return {path: names[signature] for path, signature in signatures.items()}
