"""Runs `Trainer.evaluate` on the loop's thread or on a worker thread. A signal cancels it."""

import itertools
import threading
from collections.abc import Callable
from concurrent import futures
from typing import Any, Protocol

from jaxdqn.runtime import distributed
from jaxdqn.storage.metrics import Metrics
from jaxdqn.training.signals import StopRequest, StopRequestedError, get_poll_interval

_SIGNAL_POLL_SECONDS = 0.05

type Result = tuple[float, Metrics]
# Takes the function to call at each of its steps, which raises to cancel it.
type Evaluation = Callable[[Callable[[], None]], Result]


class Evaluator(Protocol):
    """Runs one evaluation at a time."""

    def submit(self, evaluation: Evaluation) -> None: ...

    def is_running(self) -> bool:
        """Returns whether the evaluation is in progress on another thread."""

    def get_result(self) -> Result:
        """Waits for the score and the metrics, or raises `StopRequestedError` after a signal."""

    def close(self) -> None:
        """Cancels any evaluation, and waits for it to end."""


class ForegroundEvaluator:
    """Evaluates on the first host while all hosts wait. A signal to any host cancels it."""

    def __init__(self, stop_request: StopRequest) -> None:
        self._stop_request = stop_request

    def submit(self, evaluation: Evaluation) -> None:
        self._evaluation = evaluation

    def is_running(self) -> bool:
        return False

    def get_result(self) -> Result:
        step_counter, poll_interval = itertools.count(), get_poll_interval()

        def poll_periodically() -> None:
            if next(step_counter) % poll_interval == 0:
                self._broadcast(None)

        self._broadcast(None)
        result = self._evaluation(poll_periodically) if distributed.is_primary() else None
        # The other hosts join each of the first host's polls, until one carries the result.
        while (shared_result := self._broadcast(result)) is None:
            pass
        return shared_result

    def close(self) -> None:
        pass

    def _broadcast(self, result: Result | None) -> Any:
        is_signalled, results = self._stop_request.poll(result)
        if is_signalled and results[0] is None:
            raise StopRequestedError
        return results[0]


class BackgroundEvaluator:
    """Evaluates on a worker thread while training continues. It supports one host."""

    def __init__(self, stop_request: StopRequest) -> None:
        self._stop_request = stop_request
        self._executor = futures.ThreadPoolExecutor(1, "evaluation")
        self._closed = threading.Event()

    def submit(self, evaluation: Evaluation) -> None:
        def run_evaluation() -> Result:
            self._check_cancelled()
            return evaluation(self._check_cancelled)

        self._future = self._executor.submit(run_evaluation)

    def is_running(self) -> bool:
        return not self._future.done()

    def get_result(self) -> Result:
        while not self._future.done():
            self._stop_request.check()  # The save need not wait for the worker to notice.
            futures.wait([self._future], _SIGNAL_POLL_SECONDS)
        return self._future.result()

    def close(self) -> None:
        self._closed.set()
        self._executor.shutdown()

    def _check_cancelled(self) -> None:
        self._stop_request.check()
        if self._closed.is_set():
            raise StopRequestedError
