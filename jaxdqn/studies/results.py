"""Reads and writes the record and the curves of a study directory."""

import dataclasses
import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxdqn.config.config import AGENT_FLAGS, Config
from jaxdqn.config.flagfiles import read_flagfile
from jaxdqn.errors import UserError, prefix_errors
from jaxdqn.storage import locks, run_directory, serialization
from jaxdqn.storage import study_schema as schema
from jaxdqn.storage.metrics import load_metrics
from jaxdqn.storage.study_schema import Curve, RunId, StudyRecord


def is_study_directory(path: Path) -> bool:
    return (path / schema.STUDY_FILE).is_file()


def load_study_record(root: Path) -> StudyRecord | None:
    """Returns the record of the study in `root`, or None if `root` is new or empty.

    Raises:
        UserError: `root` contains something other than a study.
    """
    names = {path.name for path in root.glob("*")}
    if schema.STUDY_FILE in names:
        return schema.read_record(root / schema.STUDY_FILE, StudyRecord)
    if root.is_file() or names - {schema.LOGS_DIRECTORY, f".{schema.STUDY_FILE}.draft"}:
        raise UserError(
            f"--workdir={root} is not empty and has no {schema.STUDY_FILE}; use an empty directory"
        )
    return None


def save_study_record(root: Path, record: StudyRecord) -> StudyRecord:
    """Creates or updates the study in `root`, and returns the record as saved.

    Stored automatic options take precedence, so that the tasks of an array job agree on them.
    """
    (root / schema.LOGS_DIRECTORY).mkdir(parents=True, exist_ok=True)
    with locks.hold_lock(root / schema.LOCK_PATH):
        if stored := load_study_record(root):
            record = dataclasses.replace(
                record,
                automatic_options=record.automatic_options | stored.automatic_options,
                inputs=stored.inputs | record.inputs,
            )
        schema.write_record(root / schema.STUDY_FILE, record)
    (root / schema.CURVES_DIRECTORY).mkdir(exist_ok=True)
    return record


def read_run_curve(workdir: Path) -> Curve | None:
    """Extracts the curve of the run in `workdir`. Returns None if no run has started there."""
    flagfile = workdir / run_directory.FLAGS_FILE
    if not flagfile.is_file():
        return None
    try:
        record = serialization.read_record(workdir / run_directory.RECORD_FILE)
    except (FileNotFoundError, serialization.CorruptCheckpointError):
        return None  # A resume rewrites the file.
    config = Config.from_stored_settings(read_flagfile(flagfile))
    launches, origin = record["launches"], record["origin"]
    hardware = launches[-1]["hardware"]
    code_versions = {
        ", ".join(f"{name} {version}" for name, version in launch["versions"].items())
        + (f", commit {launch['commit']}" if launch["commit"] else "")
        + (f", extension {sha256[:12]}" if (sha256 := launch.get("extension_sha256")) else "")
        for launch in launches
    }
    return Curve(
        settings=config.to_portable_settings(),
        code_versions=sorted(code_versions),
        hardware=f"{len(hardware['devices'])} x {hardware['devices'][0]}, "
        f"{hardware['cores']} cores of {hardware['processor']}",
        origin=origin | {"donor": Path(origin["donor"]).name} if "donor" in origin else origin,
        rows=[
            {key: round(row[key], n) for key, n in schema.CURVE_COLUMNS.items() if key in row}
            for row in load_metrics(workdir)
        ],
    )


def read_last_step(workdir: Path) -> int:
    """Returns the last step that the run in `workdir` has logged, or 0."""
    return next((int(row["step"]) for row in reversed(load_metrics(workdir))), 0)


def save_curve(root: Path, run: RunId) -> None:
    """Stores the curve of a finished run. The run then counts as done on any machine."""
    if curve := read_run_curve(root / run.workdir):
        with locks.hold_lock(root / schema.LOCK_PATH):  # Two tasks may finish the same stage.
            schema.write_record(root / run.curve_path, curve)


def load_saved_curve(root: Path, run: RunId) -> Curve | None:
    path = root / run.curve_path
    return schema.read_record(path, Curve) if path.exists() else None


def load_latest_curve(root: Path, run: RunId) -> Curve | None:
    """Returns the curve in the run's directory or the saved one, whichever has more steps."""
    curves = [read_run_curve(root / run.workdir), load_saved_curve(root, run)]
    return max(filter(None, curves), key=lambda curve: curve.last_step, default=None)


def resolve_run_id(root: Path, run: RunId) -> RunId:
    """Returns the id under which `run` is stored.

    A run that started before its study had `games` keeps the name without the game.
    """
    plain_run = run._replace(game="")
    curve = load_latest_curve(root, plain_run) if run.game else None
    return plain_run if curve and curve.settings["game"] == run.game else run


def get_input_origins(curve: Curve) -> dict[str, dict[str, Any] | None]:
    """Returns the origin entry of each model that a run started from or used, by flag."""
    origins = {flag: curve.origin[flag] for flag in AGENT_FLAGS if flag in curve.origin}
    return origins | {"transfer_from": curve.origin if "donor" in curve.origin else None}


def parse_curve_config(curve: Curve) -> Config:
    """Returns the settings of `curve` at seed 0, including options that are newer than it."""
    return _parse_settings(tuple((curve.settings | {"seed": "0"}).items()))


@functools.lru_cache(maxsize=1024)
def _parse_settings(items: tuple[tuple[str, str], ...]) -> Config:
    settings: Mapping[str, Any] = dict(items)
    with prefix_errors("a stored curve"):
        return Config.from_stored_settings(settings)
