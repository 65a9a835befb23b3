"""Locates stored agents and translators, and writes them as exports."""

import os
from pathlib import Path
from typing import Any

from jaxdqn.config.config import Config
from jaxdqn.config.recipes import resolve_model_path
from jaxdqn.errors import UserError
from jaxdqn.storage import paths, run_directory, schema, serialization
from jaxdqn.storage.checkpoints import CheckpointManager
from jaxdqn.storage.serialization import Checkpoint


def find_checkpoint(
    path: str | os.PathLike[str], checkpoint: str | int, extension: str | os.PathLike[str] = ""
) -> tuple[Checkpoint, Config]:
    """Opens a stored model.

    Args:
        path: A run directory, an export or `pretrained:NAME`.
        checkpoint: "best", "latest" or a step.
        extension: The Python file that defines the model's components, if they are not built in.

    Returns:
        The checkpoint, and the settings that it was trained with.
    """
    selector = Config(checkpoint=str(checkpoint)).checkpoint
    selected = _select_checkpoint(paths.parse_path(resolve_model_path(os.fspath(path))), selector)
    return selected, run_directory.parse_stored_config(selected, os.fspath(extension))


def count_inherited_steps(origin: dict[str, Any]) -> int:
    """Returns the training steps of a run's donor and teachers, and of their own ancestors."""
    parents = (origin, origin.get("teacher", {}), origin.get("kickstart_from", {}))
    return sum(parent.get("step", 0) + parent.get("inherited_steps", 0) for parent in parents)


def export_model(model: Any, output: Path) -> None:
    """Writes a model's parameters and settings, without paths or training state.

    Args:
        model: An `Agent` or a `Translator`.
        output: A directory that is new or empty.
    """
    if paths.is_file(output) or paths.list_directory(output):
        raise UserError(f"--output={output} already exists; use a new or empty directory")
    if output.is_dir():
        output.rmdir()
    arrays = {"params": model.params, "background": model.background}
    notes = {"origin": {"inherited_steps": getattr(model, "inherited_steps", 0)}}
    settings = model.config.to_portable_settings()
    parts = [(schema.AGENT_PART, arrays)]
    serialization.write_checkpoint(output, model.step, settings, notes, parts)


def _select_checkpoint(path: Path, selector: str) -> Checkpoint:
    if run_directory.is_run_directory(path):
        return CheckpointManager(path).select(selector)
    if not serialization.is_committed(path):
        cause = "is neither a run directory nor an export" if path.exists() else "does not exist"
        raise UserError(f"{path} {cause}; check the path")
    checkpoint = serialization.open_checkpoint(path)
    if selector not in ("best", "latest", str(checkpoint.step)):
        raise UserError(f"--checkpoint={selector}: {path} has only step {checkpoint.step}")
    return checkpoint
