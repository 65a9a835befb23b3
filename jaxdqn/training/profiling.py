"""The time spent in each phase of a run: a summary at its end, and a trace on request."""

import time
from pathlib import Path

import jax

from jaxdqn.runtime.console import log_message
from jaxdqn.storage.metrics import Metrics
from jaxdqn.training.callbacks import Callback

_WARM_UP_ITERATIONS = 20  # After which every program has been compiled.
_TRACE_SECONDS = 2
_PHASES = ("emulator", "actors", "learner", "evaluation", "saving")


class Profiler(Callback):
    """Writes a JAX trace of steady-state training.

    Args:
        directory: The output directory.
        first_update_step: The step after which the trainer updates its parameters.
    """

    def __init__(self, directory: Path, first_update_step: int) -> None:
        self._directory, self._first_update_step = directory, first_update_step
        self._iteration_count = 0
        self._deadline: float | None = None

    def on_step(self, step: int) -> None:
        self._iteration_count += step > self._first_update_step
        if self._iteration_count == _WARM_UP_ITERATIONS:
            jax.profiler.start_trace(str(self._directory))
            self._deadline = time.monotonic() + _TRACE_SECONDS
        elif self._deadline is not None and time.monotonic() > self._deadline:
            self._stop_trace()

    def on_end(self, step: int) -> None:
        if self._deadline is not None:
            self._stop_trace()

    def _stop_trace(self) -> None:
        self._deadline = None
        jax.profiler.stop_trace()
        log_message(f"Wrote a trace to {self._directory}")


def summarize_phases(rows: list[Metrics], wall_seconds: float) -> str:
    """Formats each phase's fraction of `wall_seconds` and names the bottleneck."""
    seconds = {phase: sum(row.get(f"seconds/{phase}", 0) for row in rows) for phase in _PHASES}
    fractions = [f"{phase} {total / wall_seconds:.0%}" for phase, total in seconds.items() if total]
    acting_phase = "actors" if seconds["actors"] else "emulator"
    bottleneck = acting_phase if seconds[acting_phase] > seconds["learner"] else "learner"
    return f"The {bottleneck} limited this run. Time spent waiting: {', '.join(fractions)}"
