"""Executes a study's runs on a pool of workers, and continues past those that fail."""

import contextlib
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from statistics import fmean
from typing import Any

from tqdm import tqdm

from jaxdqn.errors import Interrupted
from jaxdqn.runtime.console import log_message
from jaxdqn.storage.study_schema import RunId
from jaxdqn.studies import results
from jaxdqn.studies.collection import FINISHED
from jaxdqn.studies.cost import format_duration
from jaxdqn.studies.plan import Run
from jaxdqn.studies.pool import WorkerPool
from jaxdqn.studies.worker import INTERRUPTED
from jaxdqn.training.signals import StopRequest

_POLL_SECONDS = 0.2
_PROGRESS_SECONDS = 5
_LOG_SECONDS = 300  # Between lines of progress, where there is no terminal for a bar.


def execute_runs(
    pool: WorkerPool[Any], root: Path, runs: list[Run], seconds_per_step: Mapping[Run, float]
) -> list[RunId]:
    """Executes `runs`, each once its dependencies have finished, and returns those that failed.

    Args:
        pool: Workers whose directory is `root`.
        root: The study directory.
        runs: The runs in order of priority. Dependencies that are not among them have finished.
        seconds_per_step: The measured speeds, which weight the estimate of the time left.

    Raises:
        Interrupted: A signal stopped the study. Every active run has saved a checkpoint.
    """
    pending, statuses = list(runs), dict[Run, str]()
    unfinished = set(runs)

    def set_status(run: Run, status: str) -> None:
        if status == FINISHED:
            results.save_curve(root, run.id)
            unfinished.remove(run)
        statuses[run] = status
        (root / run.id.get_log_path("status")).write_text(status, encoding="utf-8")
        log_message(f"{run.id}: {status} ({progress.end_run(run, status == FINISHED)})")

    with StopRequest() as stop, _Progress(root, runs, seconds_per_step) as progress:
        while pool.active_keys or (pending and not stop.signal_number):
            for run in list(pending) if pool.has_idle_worker and not stop.signal_number else []:
                pending_dependencies = [stage for stage in run.dependencies if stage in unfinished]
                if failed_stages := [
                    stage.id for stage in pending_dependencies if stage in statuses
                ]:
                    pending.remove(run)
                    set_status(run, f"failed: it needs {failed_stages[0]}")
                elif not pending_dependencies and pool.has_idle_worker:
                    pending.remove(run)
                    _start_run(pool, root, run)
            if stop.signal_number:
                pool.request_stop()
            for run, reply in pool.collect_replies(_POLL_SECONDS).items():
                status = " ".join(reply.get("error", FINISHED).splitlines())
                set_status(
                    run, INTERRUPTED if stop.signal_number and status != FINISHED else status
                )
            progress.poll_runs(pool.active_keys)
    if stop.signal_number:
        raise Interrupted(stop.signal_number, "the study is stopped; the same command resumes")
    return [run.id for run in runs if run in unfinished]


def _start_run(pool: WorkerPool[Any], root: Path, run: Run) -> None:
    (root / run.id.get_log_path("status")).unlink(missing_ok=True)
    log_message(f"{run.id}: started")
    paths = {f"{suffix}_path": str(run.id.get_log_path(suffix)) for suffix in ("log", "lock")}
    if run.original:
        paths["original_path"] = str(run.original.id.workdir)
    pool.submit_job(run, {"kind": "train", "settings": run.config.to_settings()} | paths)


class _Progress(contextlib.AbstractContextManager["_Progress"]):
    """Shows the steps taken and the time left: as a bar on a terminal, and otherwise as lines."""

    def __init__(self, root: Path, runs: list[Run], seconds_per_step: Mapping[Run, float]) -> None:
        default_weight = fmean(seconds_per_step.values()) if seconds_per_step else 1.0
        self._root, self._ended_count = root, 0
        self._weights = {run: seconds_per_step.get(run, default_weight) for run in runs}
        self._planned_steps = {run: run.remaining_steps for run in runs}
        self._taken_steps = dict.fromkeys(runs, 0)
        self._start_time = self._poll_time = self._log_time = time.monotonic()
        self._bar = tqdm(
            total=sum(self._planned_steps.values()),
            bar_format="{percentage:3.0f}%|{bar}| {desc}",
            dynamic_ncols=True,
            disable=not sys.stderr.isatty(),
        )

    def poll_runs(self, active_runs: list[Run]) -> None:
        now = time.monotonic()
        if now - self._poll_time < _PROGRESS_SECONDS:
            return
        self._poll_time = now
        for run in active_runs:
            step = results.read_last_step(self._root / run.id.workdir) - run.completed_steps
            self._taken_steps[run] = min(max(0, step), run.remaining_steps)
        self._bar.n = sum(self._taken_steps.values())
        self._bar.set_description_str(self._format_progress())
        if self._bar.disable and now - self._log_time >= _LOG_SECONDS:
            self._log_time = now
            log_message(self._format_progress())

    def end_run(self, run: Run, is_finished: bool) -> str:
        """Records the end of a run, and returns a description of the study's progress."""
        self._ended_count += 1
        if is_finished:
            self._taken_steps[run] = run.remaining_steps
        self._planned_steps[run] = self._taken_steps[run]
        return self._format_progress()

    def _format_progress(self) -> str:
        taken_work, planned_work = (
            sum(count * self._weights[run] for run, count in steps.items())
            for steps in (self._taken_steps, self._planned_steps)
        )
        text = f"{self._ended_count} of {len(self._weights)} runs"
        if not 0 < taken_work < planned_work:
            return text
        seconds = (time.monotonic() - self._start_time) * (planned_work / taken_work - 1)
        return f"{text}, about {format_duration(seconds)} left"

    def __exit__(self, *_: object) -> None:
        self._bar.close()
