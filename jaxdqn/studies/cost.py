"""Estimates a study's duration from a short measurement of each distinct workload."""

import dataclasses
import functools
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxdqn.config.config import AGENT_FLAGS, OPTIONS, Config
from jaxdqn.config.option_spec import get_options
from jaxdqn.config.options.game import GameOptions
from jaxdqn.config.options.learning import EvaluationOptions, TransferOptions
from jaxdqn.config.options.logging import LoggingOptions
from jaxdqn.studies.expansion import is_local_path
from jaxdqn.studies.plan import Run
from jaxdqn.studies.pool import WorkerPool

MIN_MEASURED_STEPS = 50_000  # A shorter study ends in about the time that measuring would take.

_IGNORED_OPTIONS = {"seed", "workdir", "total_steps", "checkpoint", *AGENT_FLAGS}.union(
    *map(get_options, (GameOptions, EvaluationOptions, TransferOptions, LoggingOptions))
)


def measure_runs(pool: WorkerPool[Any], runs: list[Run], root: Path) -> dict[Run, float]:
    """Returns the seconds per step of each run whose workload could be measured.

    A run that needs a teacher or a translator that is not yet trained cannot be.

    Args:
        pool: The idle workers, which measure concurrently, as they will train.
        runs: The runs to do.
        root: The directory that the runs' paths are relative to.
    """
    if sum(run.remaining_steps for run in runs) < MIN_MEASURED_STEPS:
        return {}
    workloads = {run: _get_workload(run.config) for run in runs}
    pending = list({workloads[run]: run for run in reversed(runs)}.items())
    seconds_per_step = {}
    while pending or pool.active_keys:
        while pending and pool.has_idle_worker:
            workload, run = pending.pop()
            settings = _get_measurement_settings(run, root)
            pool.submit_job(
                workload, {"kind": "measure", "settings": settings, "log_path": os.devnull}
            )
        for workload, reply in pool.collect_replies(timeout_seconds=1).items():
            seconds_per_step[workload] = reply.get("seconds_per_step")
    return {run: x for run, workload in workloads.items() if (x := seconds_per_step[workload])}


def _get_workload(config: Config) -> tuple[Any, ...]:
    """Returns the settings that affect speed. Rates, weights and schedules do not."""
    return tuple(
        value
        for name in OPTIONS
        if name not in _IGNORED_OPTIONS and config.trainer in OPTIONS[name].trainers
        if not isinstance(value := getattr(config, name), float | tuple) or name == "update_every"
    )


def _get_measurement_settings(run: Run, root: Path) -> dict[str, str]:
    """Returns the run's settings without its donor and its stages, and with absolute paths."""
    changes = {name: getattr(Config(), name) for name in get_options(TransferOptions)}
    stage_paths = {str(stage.id.workdir) for stage in run.dependencies if stage.remaining_steps}
    for flag in {*AGENT_FLAGS, "extension"} - changes.keys():
        path = getattr(run.config, flag)
        if path in stage_paths:
            changes[flag] = ""
        elif is_local_path(path):
            changes[flag] = os.path.normpath(root.resolve() / path)
    return dataclasses.replace(run.config, **changes).to_settings()


def estimate_seconds(seconds_per_step: Mapping[Run, float], worker_count: int) -> float:
    """Returns the time of the measured runs: their share of each worker, or the longest chain."""
    seconds = {run: run.remaining_steps * rate for run, rate in seconds_per_step.items()}

    @functools.cache
    def get_chain_seconds(run: Run) -> float:
        return seconds.get(run, 0) + max(map(get_chain_seconds, run.dependencies), default=0)

    rounds = -(-len(seconds) // worker_count)  # The last round can leave workers idle.
    return max(sum(seconds.values()) / len(seconds) * rounds, *map(get_chain_seconds, seconds))


def format_duration(seconds: float) -> str:
    """Formats a duration in the largest unit of which it has at least two."""
    for unit, unit_seconds in (("days", 86_400), ("hours", 3600), ("minutes", 60)):
        if (count := seconds / unit_seconds) >= 2:
            return f"{count:,.{int(count < 10)}f} {unit}"
    return f"{seconds:.0f} seconds"
