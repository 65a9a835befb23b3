"""Timing helpers for the benchmarks."""

import contextlib
import dataclasses
import json
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable
from pathlib import Path

import jaxdqn
from jaxdqn.training.callbacks import Callback

BENCHMARK_DIRECTORY = Path(__file__).parent
JAXDQN = (sys.executable, "-m", "jaxdqn.main")


def run_command(*command: object) -> str:
    """Returns the command's stdout, or exits with its stderr."""
    result = subprocess.run([str(word) for word in command], capture_output=True, text=True)
    if result.returncode:
        sys.exit(result.stderr)
    return result.stdout


def time_command(*command: object) -> float:
    start = time.perf_counter()
    run_command(*command)
    return time.perf_counter() - start


def time_function(function: Callable[[], object], number: int = 1) -> float:
    """Returns the seconds of one call, as the best of five repeats."""
    return min(timeit.repeat(function, number=number, repeat=5)) / number


def measure_command_rate(*flags: str, workdir: Path | None = None) -> float:
    """Returns a run's steady steps/s. Its first row of metrics must follow its first update."""
    with tempfile.TemporaryDirectory() as scratch_directory:
        workdir = workdir or Path(scratch_directory)
        run_command(*JAXDQN, *flags, f"--workdir={workdir}", "--eval_every=0")
        first, *_, last = map(json.loads, (workdir / "metrics.jsonl").read_text().splitlines())
    return (last["step"] - first["step"]) / (last["wall_s"] - first["wall_s"])


class _MeasurementCompleteError(Exception):
    pass


class _RateMeter(Callback):
    def __init__(self, warmup_steps: int, seconds: float) -> None:
        self._warmup_steps, self._seconds = warmup_steps, seconds
        self._start: tuple[int, float] | None = None
        self._previous_step = self._period = 0

    def on_start(self, config: jaxdqn.Config, step: int) -> None:
        self.num_envs = config.num_envs
        # PQN learns once a rollout, so the measurement spans whole rollouts.
        self._period = config.num_envs * config.unroll_length if config.trainer == "pqn" else 1

    def on_step(self, step: int) -> None:
        is_boundary = step // self._period > self._previous_step // self._period
        self._previous_step, now = step, time.perf_counter()
        if step < self._warmup_steps or not is_boundary:
            return
        self._start = self._start or (step, now)
        if now - self._start[1] >= self._seconds:
            self.rate = (step - self._start[0]) / (now - self._start[1])
            raise _MeasurementCompleteError


def measure_training_rate(
    config: jaxdqn.Config, warmup_steps: int, seconds: float
) -> tuple[float, int]:
    """Trains for `seconds` after `warmup_steps`. Returns the steps/s and the number of envs."""
    meter = _RateMeter(warmup_steps, seconds)
    with tempfile.TemporaryDirectory() as workdir, contextlib.suppress(_MeasurementCompleteError):
        config = dataclasses.replace(config, workdir=workdir, eval_every=0, total_steps=10**8)
        jaxdqn.train(config, [meter])
    return meter.rate, meter.num_envs
