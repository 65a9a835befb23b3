"""Locks a run directory, and reads and writes the record of its settings and launches."""

import contextlib
import datetime
import hashlib
import importlib.metadata
import json
import platform
import shutil
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import Any

from jaxdqn.config.config import OPTIONS, Config
from jaxdqn.config.flagfiles import format_flagfile
from jaxdqn.errors import UserError
from jaxdqn.storage import locks, paths, schema, serialization
from jaxdqn.storage.checkpoints import CheckpointManager
from jaxdqn.storage.schema import FLAGS_FILE, RECORD_FILE
from jaxdqn.storage.serialization import Checkpoint, CorruptCheckpointError

_RECORDED_PACKAGES = (
    "jaxdqn",
    "jax",
    "jaxlib",
    "flax",
    "optax",
    "envpool",
    "orbax-checkpoint",
    "numpy",
)
# The files that a process can leave behind if it dies before it has written run.json.
_START_UP_FILES = {
    schema.LOCK_FILE,
    ".lease",
    paths.get_temporary_name(".lease"),
    paths.get_temporary_name(RECORD_FILE),
}


def is_run_directory(path: Path) -> bool:
    """Returns whether `path` has a run.json."""
    return paths.is_file(path / RECORD_FILE)


def claim_directory(workdir: Path) -> contextlib.AbstractContextManager[Callable[[], None]]:
    """Returns the lock (see `locks.hold_lock`) of a directory that is new, empty or a run."""
    if paths.is_file(workdir):
        raise UserError(f"--workdir={workdir} is a file, not a run; use an empty directory")
    if not (
        is_run_directory(workdir)
        or {path.name for path in paths.list_directory(workdir)} <= _START_UP_FILES
        or CheckpointManager(workdir).list_steps(schema.FULL)
    ):
        raise UserError(
            f"--workdir={workdir} is not a run: it is not empty and has no {RECORD_FILE}; "
            "use an empty directory"
        )
    workdir.mkdir(parents=True, exist_ok=True)
    return locks.hold_lock(workdir / schema.LOCK_FILE, blocking=False)


def has_results(workdir: Path) -> bool:
    """Returns whether a run has stored anything after step 0. If not, it can start again."""
    return any(entry.step for entry in CheckpointManager(workdir).list_entries()) or bool(
        paths.read_optional_bytes(workdir / schema.METRICS_FILE).strip()
    )


def describe_conflicts(stored: dict[str, str], current: dict[str, str]) -> str:
    """Lists the fixed options that differ between two results of `Config.to_settings`."""
    return ", ".join(
        f"--{name}={current[name]} (it has {stored[name] or 'none'})"
        for name, option in OPTIONS.items()
        if option.fixed and stored[name] != current[name]
    )


def parse_stored_config(checkpoint: Checkpoint, extension: str = "") -> Config:
    """Returns the settings of a checkpoint or an export.

    Args:
        checkpoint: The checkpoint.
        extension: Replaces the stored `--extension`, because stored data must not run code.
    """
    if unknown := checkpoint.settings.keys() - OPTIONS.keys():
        raise UserError(
            f"{checkpoint.path} has the unknown setting --{min(unknown)}; upgrade jaxdqn"
        )
    try:
        return Config.from_stored_settings(checkpoint.settings | {"extension": extension})
    except UserError as error:
        raise UserError(f"{checkpoint.path} has {error}") from None


def load_stored_config(workdir: Path) -> Config | None:
    """Returns the settings in the newest valid manifest, or None if there is no run to resume."""
    checkpoint = CheckpointManager(workdir).open_latest(schema.FULL)
    return parse_stored_config(checkpoint) if checkpoint and has_results(workdir) else None


def read_launches(workdir: Path) -> list[schema.Launch] | None:
    """Returns the launches in run.json, or None if the file is missing or corrupt."""
    try:
        launches = serialization.read_record(workdir / RECORD_FILE).get("launches")
    except (FileNotFoundError, CorruptCheckpointError):
        return None
    return launches if isinstance(launches, list) else None


def hash_extension(source: bytes) -> str:
    """Returns the SHA-256 of an extension file's content, in hexadecimal."""
    return hashlib.sha256(source).hexdigest()


def record_launch(
    config: Config, step: int, hardware: dict[str, Any], origin: Any, extension_source: bytes | None
) -> None:
    """Writes run.json, config.flags and the copy of the extension in `config.workdir`.

    Args:
        config: The resolved settings.
        step: The step at which this launch starts.
        hardware: The JSON description of the machine.
        origin: The JSON description of the donor or the teacher.
        extension_source: The content of `config.extension`, if there is one.
    """
    workdir = paths.parse_path(config.workdir)
    launch: schema.Launch = {
        "time": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        "step": step,
        "commit": _get_commit(),
        "versions": _get_versions(),
        "hardware": hardware,
    }
    if extension_source is not None:
        launch["extension_sha256"] = hash_extension(extension_source)
    launches = [*(read_launches(workdir) or []), launch]
    record: schema.RunRecord = {"format": schema.FORMAT, "origin": origin, "launches": launches}
    paths.write_text_atomic(workdir / RECORD_FILE, json.dumps(record, indent=1) + "\n")
    # With --workdir, the file of a copied run would name the original.
    lines = format_flagfile(config).splitlines(keepends=True)
    flags = "".join(line for line in lines if not line.startswith("--workdir="))
    paths.write_text_atomic(workdir / FLAGS_FILE, flags)
    if extension_source is not None:
        paths.write_bytes_atomic(workdir / schema.EXTENSION_FILE, extension_source)


def _get_versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for package in _RECORDED_PACKAGES:
        # A checkout can run without being installed.
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return versions


def _get_commit() -> str | None:
    checkout = Path(__file__).parents[2]
    if not ((checkout / ".git").exists() and shutil.which("git")):
        return None
    command = ["git", "-C", str(checkout), "describe", "--always", "--dirty", "--abbrev=12"]
    return subprocess.run(command, capture_output=True, text=True).stdout.strip() or None
