"""The training loop. It resumes, logs, evaluates, saves and stops, for any algorithm."""

import collections
import contextlib
import functools
import itertools
import math
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from statistics import fmean
from typing import Any, Protocol

import jax
import numpy as np

from jaxdqn.config.config import Config
from jaxdqn.envs.atari import Episode
from jaxdqn.errors import Interrupted
from jaxdqn.inference.evaluation import summarize_episodes
from jaxdqn.runtime import distributed
from jaxdqn.runtime.console import log_message
from jaxdqn.runtime.schedules import has_crossed_multiple
from jaxdqn.runtime.timers import PhaseTimer
from jaxdqn.storage import paths
from jaxdqn.storage.array_schema import TrainerState
from jaxdqn.storage.checkpoints import make_divergence_error
from jaxdqn.storage.metrics import Metrics, load_metrics
from jaxdqn.storage.schema import BEST, FULL, SNAPSHOT, Notes
from jaxdqn.storage.serialization import Checkpoint
from jaxdqn.training.callbacks import Callback
from jaxdqn.training.evaluators import BackgroundEvaluator, Evaluator, ForegroundEvaluator
from jaxdqn.training.profiling import summarize_phases
from jaxdqn.training.resume import initialize_or_resume
from jaxdqn.training.run_writer import RunWriter
from jaxdqn.training.signals import StopRequest, StopRequestedError, get_poll_interval

_RETURN_WINDOW = 100  # The number of episodes in train/return_100.


class Trainer(Protocol):
    """An algorithm. The loop calls `init`, then trains inside the trainer's `with` block."""

    def init(self, checkpoint: Checkpoint | None) -> None:
        """Restores the state in `checkpoint`, or creates the initial state."""

    def advance(self, step: int) -> tuple[int, list[Episode]]:
        """Does a short unit of work, after which the state is consistent and can be saved.

        Returns:
            The new step, which may equal `step`, and the episodes that ended on this host.
        """

    def evaluate(self, step: int, agent: Any, on_step: Callable[[], None]) -> tuple[float, Metrics]:
        """Returns the score that selects the best checkpoint, and metrics.

        `agent` is a host copy of `get_state().agent`. The call runs only single-device programs
        and reads no training state, so it may run on another thread while training continues.
        It calls `on_step` frequently, which raises to cancel it.
        """

    def get_metrics(self, step: int) -> Metrics:
        """Returns the metrics of the work since the last call."""

    def get_state(self) -> TrainerState:
        """Returns the current arrays, which the next `advance` may donate."""

    def __enter__(self) -> Any: ...

    def __exit__(self, *error: Any) -> None: ...


def run_training_loop(
    config: Config,
    trainer: Trainer,
    banner: str,
    hardware: dict[str, Any],
    callbacks: Sequence[Callback] = (),
    *,
    evaluate_in_background: bool = False,
) -> None:
    """Starts or resumes the run in `config.workdir`, and trains until `config.total_steps`.

    Args:
        config: The resolved settings.
        trainer: The algorithm, before `init`.
        banner: A message to print before training.
        hardware: The JSON description of the machine, for run.json.
        callbacks: Called on the first host, after the built-in loggers.
        evaluate_in_background: Whether training continues during evaluation. It needs one host.

    Raises:
        Interrupted: A signal stopped the run, which saved a checkpoint first.
    """
    start_time = time.monotonic()
    workdir = paths.parse_path(config.workdir)
    stop_request = StopRequest()
    evaluator_type = BackgroundEvaluator if evaluate_in_background else ForegroundEvaluator
    evaluator: Evaluator = evaluator_type(stop_request)
    with contextlib.ExitStack() as stack:
        writer = RunWriter(config, stack)
        checkpoint = initialize_or_resume(config, trainer.init, writer.extension_sha256)
        loop = _Loop(config, trainer, writer, evaluator, stop_request, checkpoint, start_time)
        if not (loop.is_complete() and writer.has_valid_record):
            writer.record_launch(loop.step, hardware, trainer.get_state().origin)
        if loop.is_complete():
            log_message(
                f"{workdir} has finished at step {loop.step:,}; raise --total_steps to continue"
            )
            return
        log_message(banner)
        log_message(
            f"Resuming {workdir} from step {loop.step:,}" if checkpoint else f"Starting {workdir}"
        )
        writer.start_callbacks(callbacks, lambda: loop.step)
        # Creating and closing many environments is slow, and nothing is unsaved at those times,
        # so signals keep their default action outside the inner block.
        with trainer, contextlib.closing(evaluator), stop_request:
            loop.run(is_new=checkpoint is None)
        distributed.run_on_all_hosts(writer.callbacks.raise_deferred_error)
    if loop.is_complete():
        log_message(f"Finished {workdir} at step {loop.step:,} in {loop.get_wall_seconds():,.0f} s")
        log_message(summarize_phases(load_metrics(workdir), loop.get_wall_seconds()))
    elif stop_request.signal_number:
        message = f"stopped and saved at step {loop.step:,}; the same command resumes"
        raise Interrupted(stop_request.signal_number, message)
    else:
        log_message(f"A callback stopped {workdir}, which is saved at step {loop.step:,}")


class _Loop:
    """The state of one launch. Every host runs it and takes the same branches."""

    def __init__(
        self,
        config: Config,
        trainer: Trainer,
        writer: RunWriter,
        evaluator: Evaluator,
        stop_request: StopRequest,
        checkpoint: Checkpoint | None,
        start_time: float,
    ) -> None:
        self._config, self._trainer, self._writer = config, trainer, writer
        self._evaluator, self._stop_request = evaluator, stop_request
        notes = checkpoint.notes if checkpoint else {}
        self.step = checkpoint.step if checkpoint else 0
        self._start_time = start_time - notes.get("wall_s", 0)
        self._extension_sha256 = writer.extension_sha256 or notes.get("extension_sha256")
        self._is_stopping = False
        self._timer = PhaseTimer()
        self._initial_save: Future[Path] | None = None

        self._local_episodes: list[Episode] = []  # Not yet shared with the other hosts.
        self._row_episodes: list[Episode] = []  # Of all hosts, since the last row.
        self._recent_returns = collections.deque(notes.get("recent_scores", []), _RETURN_WINDOW)
        self._queued_rows: list[Metrics] = []  # A pending evaluation belongs to the first.
        self._logged_step: int = notes.get("logged_at", 0)
        self._measured_step = self._logged_step

        self._pending_state: TrainerState | None = None  # The agent under evaluation.
        self._evaluated_step: int = notes.get("evaluated_at", 0)
        self._submitted_step = self._evaluated_step
        best = writer.checkpoints.open_latest(BEST)
        self._best_score = best.notes.get("score", -math.inf) if best else -math.inf

    def get_wall_seconds(self) -> float:
        return time.monotonic() - self._start_time

    def is_complete(self) -> bool:
        return self._logged_step == self.step >= self._config.total_steps

    def run(self, is_new: bool) -> None:
        """Trains until the last step or a stop request, then writes a row and a full checkpoint."""
        self._rate_step = self.step
        self._rate_time = self._save_time = time.monotonic()
        with ThreadPoolExecutor(1, "initial_save") as executor:
            if is_new:
                self._start_initial_save(executor)
            if self.step < self._config.total_steps:
                self._train()
            self._queue_row()
            self._save_full()

    def _train(self) -> None:
        config, poll_interval = self._config, get_poll_interval()
        for iteration in itertools.count(1):
            previous_step = self.step
            self.step, episodes = self._trainer.advance(self.step)
            self._local_episodes += episodes
            self._writer.callbacks.report_step(self.step)
            is_overdue = iteration % poll_interval == 0 and self._poll()
            if self._initial_save and self._initial_save.done():
                self._finish_initial_save()
            if has_crossed_multiple(config.snapshot_every, previous_step, self.step):
                self._save(SNAPSHOT, self.step, self._trainer.get_state(), {})
            if self._is_stopping or self.step >= config.total_steps:
                return
            is_row_due = has_crossed_multiple(config.log_every, previous_step, self.step)
            if is_row_due or self._is_evaluation_due():
                self._queue_row()
            if not (self._pending_state and self._evaluator.is_running()):
                self._log_queued_rows()
            is_save_due = has_crossed_multiple(config.checkpoint_every, previous_step, self.step)
            if (is_save_due or is_overdue) and not self._is_stopping:
                self._save_full()
            if self._is_stopping:
                return

    def _poll(self) -> bool:
        """Shares stop requests among the hosts. Returns whether `checkpoint_minutes` elapsed."""
        is_overdue = 0 < self._config.checkpoint_minutes * 60 <= time.monotonic() - self._save_time
        status = (self._writer.callbacks.stop_requested, is_overdue)
        is_signalled, statuses = self._stop_request.poll(status)
        self._is_stopping |= is_signalled or any(requested for requested, _ in statuses)
        return bool(statuses[0][1])

    def _is_evaluation_due(self) -> bool:
        period = self._config.eval_every
        is_final = period > 0 and self.step >= self._config.total_steps
        return is_final or has_crossed_multiple(period, self._submitted_step, self.step)

    def _queue_row(self) -> None:
        """Measures the current step, unless it has a row, and submits an evaluation that is due."""
        if self.step <= self._measured_step:
            return
        if is_evaluation_due := self._is_evaluation_due():
            self._log_queued_rows()  # At most one evaluation is pending.
        self._queued_rows.append(self._collect_metrics())
        self._measured_step = self.step
        if is_evaluation_due:
            state = self._trainer.get_state()
            agent = _copy_to_host(state.agent)
            self._pending_state = TrainerState(agent, None, origin=state.origin)
            self._submitted_step = self.step
            self._evaluator.submit(functools.partial(self._trainer.evaluate, self.step, agent))

    def _collect_metrics(self) -> Metrics:
        trainer_metrics = self._trainer.get_metrics(self.step)
        if not all(map(math.isfinite, trainer_metrics.values())):
            raise make_divergence_error(self.step)
        now = time.monotonic()
        row: Metrics = {"step": self.step, "wall_s": round(self.get_wall_seconds(), 3)}
        if self.step > self._rate_step:
            row["steps_per_s"] = round((self.step - self._rate_step) / (now - self._rate_time), 2)
        self._rate_step, self._rate_time = self.step, now
        self._gather_episodes()
        row |= trainer_metrics | summarize_episodes("train", self._row_episodes)
        self._row_episodes = []
        if self._recent_returns:
            row["train/return_100"] = fmean(self._recent_returns)
        return row

    def _gather_episodes(self) -> None:
        by_host = distributed.all_gather(self._local_episodes)
        episodes = [Episode(*fields) for fields in itertools.chain.from_iterable(by_host)]
        self._local_episodes = []
        self._row_episodes += episodes
        self._recent_returns.extend(episode.score for episode in episodes)

    def _log_queued_rows(self) -> None:
        """Waits for any pending evaluation, then passes the queued rows to the callbacks."""
        if not self._queued_rows:
            return
        self._finish_initial_save()  # Rows without a checkpoint could not be resumed.
        start_time = time.monotonic()
        if self._pending_state:
            self._finish_evaluation(self._pending_state)
        rows, self._queued_rows = self._queued_rows, []
        for row in rows:
            self._writer.callbacks.report_metrics(row | self._timer.pop_metrics())
            self._logged_step = int(row["step"])
        self._rate_time += time.monotonic() - start_time  # steps_per_s excludes this wait.
        self._poll()

    def _finish_evaluation(self, state: TrainerState) -> None:
        self._pending_state, step = None, self._submitted_step
        try:
            with self._timer.measure("evaluation"):
                score, metrics = self._evaluator.get_result()
        except StopRequestedError:
            if step >= self._config.total_steps:
                self._queued_rows.clear()  # The resumed run evaluates, and writes the last row.
            return
        self._queued_rows[0] |= metrics
        self._evaluated_step = step
        if score >= self._best_score:
            self._best_score = score
            self._save(BEST, step, state, {"score": score})

    def _start_initial_save(self, executor: ThreadPoolExecutor) -> None:
        """Saves step 0, on one host in the background while the first programs compile."""
        if distributed.get_host_count() > 1:
            self._save_full()
            return
        state = self._trainer.get_state()  # Its replay is empty, and so is not stored.
        agent, learner = _copy_to_host((state.agent, state.learner))
        state = TrainerState(agent, learner, origin=state.origin)
        self._initial_save = executor.submit(self._writer.save, FULL, 0, state, self._make_notes())

    def _finish_initial_save(self) -> None:
        if future := self._initial_save:
            self._initial_save = None
            self._writer.callbacks.report_checkpoint(0, future.result())

    def _make_notes(self) -> Notes:
        notes: Notes = {
            "wall_s": self.get_wall_seconds(),
            "evaluated_at": self._evaluated_step,
            "logged_at": self._logged_step,
            "recent_scores": list(self._recent_returns),
        }
        if self._extension_sha256:
            notes["extension_sha256"] = self._extension_sha256
        return notes

    def _save_full(self) -> None:
        self._log_queued_rows()
        self._gather_episodes()
        self._save(FULL, self.step, self._trainer.get_state(), self._make_notes())
        self._save_time = time.monotonic()

    def _save(self, kind: str, step: int, state: TrainerState, notes: Notes) -> None:
        with self._timer.measure("saving"):
            self._finish_initial_save()
            path = self._writer.save(kind, step, state, notes)
        self._writer.callbacks.report_checkpoint(step, path)


def _copy_to_host(tree: Any) -> Any:
    """On a CPU, `jax.device_get` alone returns views of buffers that training donates."""
    return jax.tree.map(np.array, jax.device_get(tree))
