"""The files of a study directory. The paths and JSON keys here are the on-disk format.

A key that is added needs a default, with which the files that lack it keep their meaning.
"""

import dataclasses
import json
from pathlib import Path
from typing import Any, NamedTuple

from jaxdqn.errors import UserError
from jaxdqn.storage import paths
from jaxdqn.storage.metrics import Metrics

FORMAT = 1
STUDY_FILE = "study.json"
RUNS_DIRECTORY, CURVES_DIRECTORY, LOGS_DIRECTORY = "runs", "curves", "logs"
LOCK_PATH = Path(LOGS_DIRECTORY, "study.lock")

# The metrics that a curve stores, and the decimal places of each.
CURVE_COLUMNS = {
    "step": 0,
    "wall_s": 3,
    "eval/return": 3,
    "eval/length": 3,
    "train/return_100": 3,
    "train/length": 3,
    "eval/truncated": 0,
    "train/truncated": 0,
    "train/reward_per_step": 7,
}


class RunId(NamedTuple):
    """Identifies a run. Its paths are relative to the study directory, which can thus move."""

    name: str  # Of the arm or stage.
    seed: int
    game: str = ""  # Empty unless the arm or stage runs once for each game.

    def __str__(self) -> str:
        return "-".join(filter(None, [self.name, self.game, f"seed{self.seed}"]))

    @property
    def workdir(self) -> Path:
        return Path(RUNS_DIRECTORY, str(self))

    @property
    def curve_path(self) -> Path:
        return Path(CURVES_DIRECTORY, f"{self}.json")

    def get_log_path(self, suffix: str) -> Path:
        """Returns the path of the run's "log", "flags", "status" or "lock" file."""
        return Path(LOGS_DIRECTORY, f"{self}.{suffix}")


def _define_field(key: str, **default: Any) -> Any:
    return dataclasses.field(metadata={"key": key}, **default)


@dataclasses.dataclass(frozen=True)
class StudyRecord:
    """The contents of study.json: how to analyse the runs, and what later launches must repeat.

    Attributes:
        question: The report's title.
        arms: The names of the arms. The first one in a game is that game's baseline.
        seeds: The seeds of every arm.
        primary_measure: The measure that the findings report.
        score_metric: The metric that the measures are computed from.
        thresholds: Scores to count the steps to.
        floor: A comparison is not tested unless a score exceeds this.
        common_sources: By arm, the flags through which all its donors used the same agent.
        games: The games of every arm. Empty: each arm has the one game of its own settings.
        margin: The smallest difference that matters, as one number or by game.
        matrix_rows: By arm of a transfer matrix, the matrix's name and the donor's game.
        automatic_options: The value chosen for each automatic option.
        inputs: By arm or stage and then by flag, the stage or the checksums of what it reads.
    """

    question: str = _define_field("question")
    arms: list[str] = _define_field("arms")
    seeds: list[int] = _define_field("seeds")
    primary_measure: str = _define_field("primary", default="area")
    score_metric: str = _define_field("score", default="eval/return")
    thresholds: list[float] = _define_field("thresholds", default_factory=list)
    floor: float | None = _define_field("floor", default=None)
    common_sources: dict[str, list[str]] = _define_field("common_sources", default_factory=dict)
    games: list[str] = _define_field("games", default_factory=list)
    margin: float | dict[str, float] | None = _define_field("margin", default=None)
    matrix_rows: dict[str, list[str]] = _define_field("matrix", default_factory=dict)
    automatic_options: dict[str, int] = _define_field("automatic", default_factory=dict)
    inputs: dict[str, dict[str, str]] = _define_field("inputs", default_factory=dict)


@dataclasses.dataclass(frozen=True)
class Curve:
    """The contents of curves/RUN.json: what a report needs from a run. It contains no path.

    Attributes:
        settings: The text of each flag.
        code_versions: The package versions and commit of each launch.
        hardware: The devices and processor of the last launch.
        origin: The run's donor, teacher and translator, as run.json describes them.
        rows: The rows of metrics.jsonl, restricted to `CURVE_COLUMNS`.
    """

    settings: dict[str, str] = _define_field("settings")
    code_versions: list[str] = _define_field("code")
    hardware: str = _define_field("hardware")
    origin: dict[str, Any] = _define_field("origin")
    rows: list[Metrics] = _define_field("rows")

    @property
    def last_step(self) -> int:
        return int(self.rows[-1]["step"]) if self.rows else 0

    @property
    def is_finished(self) -> bool:
        return self.last_step >= int(self.settings["total_steps"])


def write_record(path: Path, record: StudyRecord | Curve) -> None:
    """Replaces the file at `path` atomically."""
    values = {f.metadata["key"]: getattr(record, f.name) for f in dataclasses.fields(record)}
    paths.write_text_atomic(path, json.dumps({"format": FORMAT} | values))


def read_record[Record: (StudyRecord, Curve)](path: Path, record_type: type[Record]) -> Record:
    """Reads a file of `write_record`, from this release or an earlier one.

    Raises:
        UserError: The file is invalid, or has a newer format.
    """
    names = {field.metadata["key"]: field.name for field in dataclasses.fields(record_type)}
    try:
        values = dict(json.loads(path.read_bytes()))
        is_supported = values.pop("format") <= FORMAT and values.keys() <= names.keys()
        if is_supported:
            return record_type(**{names[key]: value for key, value in values.items()})
    except (KeyError, TypeError, ValueError):
        raise UserError(f"{path} is not a valid study file; restore it or delete it") from None
    raise UserError(f"{path} was written by a newer jaxdqn; upgrade jaxdqn")
