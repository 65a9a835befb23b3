"""The outputs of one launch: the directory's lock, the record, the callbacks and checkpoints."""

import contextlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from jaxdqn.config.config import Config
from jaxdqn.errors import UserError
from jaxdqn.runtime import distributed
from jaxdqn.storage import paths, run_directory
from jaxdqn.storage.array_schema import TrainerState
from jaxdqn.storage.checkpoints import CheckpointManager
from jaxdqn.storage.schema import Notes
from jaxdqn.training.callbacks import Callback, CallbackDispatcher
from jaxdqn.training.loggers import JsonlLogger, TensorBoardLogger
from jaxdqn.training.progress import ProgressDisplay


class RunWriter:
    """Writes to `config.workdir`. Every host makes each call, and the first host holds the lock.

    Args:
        config: The resolved settings.
        stack: Ends the callbacks and releases the lock when it closes.
    """

    def __init__(self, config: Config, stack: contextlib.ExitStack) -> None:
        self._config, self._stack = config, stack
        self._workdir = paths.parse_path(config.workdir)
        self.checkpoints = CheckpointManager(self._workdir)
        self._extension_source = Path(config.extension).read_bytes() if config.extension else None
        self.extension_sha256: str | None = None
        if self._extension_source is not None:
            self.extension_sha256 = run_directory.hash_extension(self._extension_source)
        distributed.run_on_primary(self._lock_directory)
        # This also refuses a newer format before anything changes.
        self.has_valid_record = run_directory.read_launches(self._workdir) is not None

    def record_launch(self, step: int, hardware: dict[str, Any], origin: Any) -> None:
        """Writes run.json and config.flags, and checks that every host sees them."""
        distributed.run_on_primary(
            lambda: run_directory.record_launch(
                self._config, step, hardware, origin, self._extension_source
            )
        )
        distributed.run_on_all_hosts(self._check_shared_directory)

    def start_callbacks(self, extra: Sequence[Callback], get_step: Callable[[], int]) -> None:
        """Calls `on_start` of the built-in and `extra` callbacks, and schedules their `on_end`."""
        callbacks: list[Callback] = [ProgressDisplay()]
        if distributed.is_primary():
            callbacks = [self._jsonl_logger, TensorBoardLogger(self._workdir), *callbacks, *extra]
        self.callbacks = CallbackDispatcher(callbacks)

        def end_callback(callback: Callback) -> None:
            callback.on_end(get_step())

        def start_all() -> None:
            for callback in callbacks:
                callback.on_start(self._config, get_step())
                self._stack.callback(end_callback, callback)

        distributed.run_on_all_hosts(start_all)

    def save(self, kind: str, step: int, state: TrainerState, notes: Notes) -> Path:
        """Stores the logged rows and then a checkpoint. Returns the checkpoint's directory."""
        distributed.run_on_primary(lambda: self._jsonl_logger.sync())
        self.checkpoints.save(kind, step, self._config, state, notes)
        return self.checkpoints.get_path(kind, step)

    def _lock_directory(self) -> None:
        check_lock = self._stack.enter_context(run_directory.claim_directory(self._workdir))
        self._jsonl_logger = JsonlLogger(self._workdir, check_lock)

    def _check_shared_directory(self) -> None:
        if not run_directory.is_run_directory(self._workdir):
            raise UserError(
                f"--workdir={self._workdir} is not shared; use a directory that all hosts can read"
            )
