"""The callbacks that write metrics: to metrics.jsonl, TensorBoard and Weights & Biases."""

import importlib.util
import struct
import tempfile
import time
import uuid
from collections.abc import Callable
from pathlib import Path

from jaxdqn.config.config import Config
from jaxdqn.config.parsers import is_bucket_path
from jaxdqn.errors import UserError
from jaxdqn.runtime.console import log_message
from jaxdqn.storage import paths, schema
from jaxdqn.storage.log_files import LogFile
from jaxdqn.storage.metrics import Metrics, format_rows, load_metrics
from jaxdqn.training.callbacks import Callback

_EVENT_FILE_PREFIX = "events.out.tfevents."


class JsonlLogger(Callback):
    """Appends rows to metrics.jsonl.

    Args:
        workdir: The run directory.
        check_lock: Raises if another process has taken over `workdir`.
    """

    def __init__(self, workdir: Path, check_lock: Callable[[], None]) -> None:
        self._workdir, self._check_lock = workdir, check_lock
        self._file = LogFile(workdir / schema.METRICS_FILE)

    def on_start(self, config: Config, step: int) -> None:
        self._file.append(format_rows(load_metrics(self._workdir)))

    def on_metrics(self, metrics: Metrics) -> None:
        self._file.append(format_rows([metrics]))
        if self._file.is_flush_due():
            self._check_lock()
            self._file.flush()

    def sync(self) -> None:
        """Makes every row durable. The loop calls it so that no checkpoint precedes its rows."""
        self._check_lock()
        self._file.flush(sync=True)


class TensorBoardLogger(Callback):
    """Mirrors metrics.jsonl in an event file. A failed write is a warning, and is retried.

    Event files cannot be edited, so each launch replaces them with one built from all the rows.
    """

    def __init__(self, workdir: Path) -> None:
        self._workdir = workdir
        self._directory = workdir / schema.TENSORBOARD_DIRECTORY
        self._file = LogFile(self._directory / f"{_EVENT_FILE_PREFIX}{int(time.time())}.jaxdqn")
        self._pending_rows: list[tuple[float, Metrics]] = []  # Each with its wall time.
        self._is_directory_prepared = self._has_warned = False

    def on_start(self, config: Config, step: int) -> None:
        self._pending_rows = [(time.time(), row) for row in load_metrics(self._workdir)]

    def on_metrics(self, metrics: Metrics) -> None:
        self._pending_rows.append((time.time(), metrics))
        if self._file.is_flush_due():
            self._flush()

    def on_end(self, step: int) -> None:
        self._flush()

    def _flush(self) -> None:
        try:
            if not self._is_directory_prepared:
                self._prepare_directory()
            for wall_time, row in self._pending_rows:
                scalars = {name: value for name, value in row.items() if name != "step"}
                self._file.append(_encode_event(wall_time, int(row["step"]), scalars))
            self._pending_rows.clear()
            self._file.flush()
        except OSError as error:
            if not self._has_warned:
                log_message(f"Cannot write to {self._directory} ({error}); training continues")
            self._has_warned = True

    def _prepare_directory(self) -> None:
        self._directory.mkdir(exist_ok=True)
        for path in paths.list_directory(self._directory):
            if path.name.startswith(_EVENT_FILE_PREFIX):
                path.unlink()
        self._file.append(_encode_event(time.time(), 0, {}, file_version="brain.Event:2"))
        self._is_directory_prepared = True


def _encode_event(wall_time: float, step: int, scalars: Metrics, **fields: str) -> bytes:
    """Returns one TFRecord. tensorboardX's writers would upload to a bucket on every flush."""
    # This import is slow, and the first step does not need it.
    from tensorboardX.proto.event_pb2 import Event
    from tensorboardX.record_writer import masked_crc32c

    event = Event(wall_time=wall_time, step=step, **fields)
    for name, value in scalars.items():
        if isinstance(value, int | float):
            event.summary.value.add(tag=name, simple_value=value)
    data = event.SerializeToString()
    header = struct.pack("<Q", len(data))
    return b"".join(field + struct.pack("<I", masked_crc32c(field)) for field in (header, data))


class WandbLogger(Callback):
    """Logs to `config.wandb_project`. The run directory keeps the W&B run's id for a resume."""

    def __init__(self) -> None:
        if importlib.util.find_spec("wandb") is None:
            raise UserError("--wandb_project requires the wandb package; run: pip install wandb")

    def on_start(self, config: Config, step: int) -> None:
        import wandb

        workdir = paths.parse_path(config.workdir)
        id_path = workdir / schema.WANDB_ID_FILE
        if not (run_id := paths.read_optional_bytes(id_path).decode().strip()):
            run_id = uuid.uuid4().hex
            paths.write_text_atomic(id_path, f"{run_id}\n")
        try:
            self._run = wandb.init(
                project=config.wandb_project,
                id=run_id,
                name=workdir.name,
                dir=tempfile.gettempdir() if is_bucket_path(workdir) else workdir,
                config=config.to_portable_settings(),
                resume="allow",
                allow_val_change=True,
                reinit="create_new",  # Other runs in this process stay open.
                settings=wandb.Settings(console="off"),
            )
        except wandb.Error as error:
            raise UserError(f"--wandb_project={config.wandb_project}: {error}") from error
        # W&B drops rows whose own step decreases, as it would after a resume from an older step.
        self._run.define_metric("*", step_metric="step")

    def on_metrics(self, metrics: Metrics) -> None:
        self._run.log(metrics)

    def on_end(self, step: int) -> None:
        self._run.finish()
