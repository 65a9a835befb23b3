"""Restores a run from its newest intact checkpoint, and rewinds its directory to that step."""

import contextlib
import shlex
from collections.abc import Callable
from pathlib import Path

from jaxdqn.config.config import Config
from jaxdqn.config.flagfiles import read_flagfile
from jaxdqn.config.parsers import is_bucket_path
from jaxdqn.errors import UserError
from jaxdqn.runtime import distributed
from jaxdqn.runtime.console import log_message
from jaxdqn.storage import metrics, paths, run_directory, schema, serialization
from jaxdqn.storage.checkpoints import CheckpointManager, find_unused_path
from jaxdqn.storage.schema import BEST, FULL
from jaxdqn.storage.serialization import Checkpoint, CorruptCheckpointError


def initialize_or_resume(
    config: Config, init_trainer: Callable[[Checkpoint | None], None], extension_sha256: str | None
) -> Checkpoint | None:
    """Initialises the trainer for the run in `config.workdir`. Every host must call it.

    The directory is changed only after the trainer has read a whole checkpoint.

    Args:
        config: The resolved settings.
        init_trainer: `Trainer.init`.
        extension_sha256: The hash of `config.extension`, if there is one.

    Returns:
        The restored checkpoint, or None for a new run.

    Raises:
        UserError: `config` contradicts the stored run, or no full checkpoint is intact.
        OSError: The storage failed.
    """
    manager = CheckpointManager(paths.parse_path(config.workdir))
    if not run_directory.has_results(manager.workdir):
        init_trainer(None)
        distributed.run_on_primary(lambda: paths.remove_directory(manager.get_path(FULL, 0)))
        return None

    corruptions: dict[tuple[str, int], str] = {}
    for step in reversed(manager.list_steps(FULL)):
        try:
            checkpoint = manager.open(FULL, step)
            _check_extension(config, checkpoint, extension_sha256)
            _check_settings(config, checkpoint)
            init_trainer(checkpoint)
            break
        except CorruptCheckpointError as error:
            corruptions[FULL, step] = str(error)
    else:
        cause = "; ".join(corruptions.values()) or "it has no full checkpoint"
        raise UserError(f"{config.workdir} cannot resume: {cause}; use a new --workdir")
    distributed.run_on_primary(lambda: _rewind_run(manager, checkpoint, corruptions))
    return checkpoint


def _check_settings(config: Config, checkpoint: Checkpoint) -> None:
    stored = run_directory.parse_stored_config(checkpoint, config.extension)
    if conflicts := run_directory.describe_conflicts(stored.to_settings(), config.to_settings()):
        raise UserError(
            f"the run in {config.workdir} cannot resume with {conflicts}; use a new --workdir, "
            f"or resume with: {_format_resume_command(config, stored)}"
        )


def _format_resume_command(config: Config, stored: Config) -> str:
    """Returns a command with the stored settings, and the higher of the two `total_steps`."""
    arguments, baseline = [f"--trainer={stored.trainer}"], Config(trainer=stored.trainer)
    flagfile = Path(config.workdir, schema.FLAGS_FILE)
    if not is_bucket_path(config.workdir):
        with contextlib.suppress(UserError):  # The file is missing or invalid.
            settings = read_flagfile(flagfile)
            if settings.get("trainer") == stored.trainer:
                arguments, baseline = [f"--flagfile={flagfile}"], Config(**settings)
    expected = stored.to_settings() | {
        "total_steps": str(max(config.total_steps, stored.total_steps)),
        "extension": config.extension or baseline.extension,
    }
    actual = baseline.to_settings()
    arguments += [
        f"--{name}={text}"
        for name, text in expected.items()
        if name != "workdir" and text != actual.get(name)
    ]
    return shlex.join(["jaxdqn", *arguments, f"--workdir={config.workdir}"])


def _check_extension(config: Config, checkpoint: Checkpoint, actual_sha256: str | None) -> None:
    def compare_hashes() -> None:
        expected_sha256 = checkpoint.notes.get("extension_sha256")
        if expected_sha256 and actual_sha256 and actual_sha256 != expected_sha256:
            raise UserError(
                f"--extension={config.extension} differs from the file that trained "
                f"{config.workdir}; resume with the run's copy, "
                f"{config.workdir}/{schema.EXTENSION_FILE}, or use a new --workdir"
            )

    distributed.run_on_all_hosts(compare_hashes)  # Each host has its own file.


def _rewind_run(
    manager: CheckpointManager, checkpoint: Checkpoint, corruptions: dict[tuple[str, int], str]
) -> None:
    """Quarantines corrupt checkpoints, and moves what is newer than `checkpoint` to superseded/."""
    for step in manager.list_steps(BEST):
        try:
            manager.open(BEST, step)
        except CorruptCheckpointError as error:
            corruptions[BEST, step] = str(error)
    uncommitted_paths, newer_paths = [], []
    for kind, step, path in manager.list_entries():
        if not serialization.is_committed(path):
            uncommitted_paths.append(path)
        elif step > checkpoint.step and (kind, step) not in corruptions:
            newer_paths.append(path)
    metrics_path = manager.workdir / schema.METRICS_FILE
    metrics_content = paths.read_optional_bytes(metrics_path)
    rows, invalid_line_count = metrics.parse_rows(metrics_content)
    logged_step = checkpoint.notes.get("logged_at", checkpoint.step)
    retained_rows = [row for row in rows if row["step"] <= logged_step]

    for (kind, step), message in corruptions.items():
        log_message(f"{message}; moved it to {manager.quarantine(kind, step)}")
    newer_paths += filter(_reduce_to_agent, uncommitted_paths)
    if not (newer_paths or invalid_line_count or len(retained_rows) < len(rows)):
        return
    destination = find_unused_path(
        manager.workdir / schema.SUPERSEDED_DIRECTORY, f"resume-{checkpoint.step}"
    )
    destination.mkdir(parents=True)
    # This comes first because a directory in a bucket exists only once it contains a file.
    paths.write_bytes_atomic(destination / schema.METRICS_FILE, metrics_content)
    for path in newer_paths:
        path.rename(destination / path.name)
    paths.write_bytes_atomic(metrics_path, metrics.format_rows(retained_rows))
    moved = [path.name for path in newer_paths]
    if newer_row_count := len(rows) - len(retained_rows):
        moved.append(f"{newer_row_count} later row(s) of {schema.METRICS_FILE}")
    if invalid_line_count:
        moved.append(f"{invalid_line_count} invalid line(s) of {schema.METRICS_FILE}")
    log_message(
        f"To resume from step {checkpoint.step:,}, moved {', '.join(moved)} to {destination}"
    )


def _reduce_to_agent(path: Path) -> bool:
    """Deletes an uncommitted checkpoint except for its agent. Returns whether it has one."""
    if not paths.list_directory(path / schema.AGENT_PART):
        paths.remove_directory(path)
        return False
    for entry in paths.list_directory(path):
        if entry.name != schema.AGENT_PART and not paths.is_file(entry):
            paths.remove_directory(entry)
    return True
