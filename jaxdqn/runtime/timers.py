"""Wall-clock accounting."""

import collections
import contextlib
import time
from collections.abc import Iterator


class PhaseTimer:
    """Accumulates the seconds spent in each named phase."""

    def __init__(self) -> None:
        self._seconds: dict[str, float] = collections.defaultdict(float)

    @contextlib.contextmanager
    def measure(self, phase: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._seconds[phase] += time.perf_counter() - start

    def merge(self, other: "PhaseTimer") -> None:
        for phase, seconds in other._seconds.items():
            self._seconds[phase] += seconds

    def pop_metrics(self) -> dict[str, float]:
        """Returns `seconds/PHASE` since the last call."""
        totals, self._seconds = self._seconds, collections.defaultdict(float)
        return {f"seconds/{phase}": round(seconds, 3) for phase, seconds in totals.items()}
