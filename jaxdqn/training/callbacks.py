"""The interface through which loggers and users observe a run, and stop it early."""

from collections.abc import Callable, Iterable
from pathlib import Path

from jaxdqn.config.config import Config
from jaxdqn.storage.metrics import Metrics


class Callback:
    """Observes a run. Subclass it, override any method, and pass it to `train(callbacks=...)`.

    The methods are called on the thread that called `train`, on the first host only. If one raises
    an exception during training, the run saves a checkpoint and `train` then raises the exception.
    """

    def on_start(self, config: Config, step: int) -> None:
        """Called before training, with the resolved settings and 0 or the step of the resume."""

    def on_step(self, step: int) -> None:
        """Called after each iteration of the loop, so it must be fast. `step` can repeat."""

    def on_metrics(self, metrics: Metrics) -> bool | None:
        """Called with each row of metrics.jsonl, in step order.

        Returns:
            True to stop early. The run then saves a checkpoint, and `train` returns.
        """
        return None

    def on_checkpoint(self, step: int, path: Path) -> None:
        """Called after a full, best or snapshot checkpoint has been committed to `path`."""

    def on_end(self, step: int) -> None:
        """Called last if `on_start` returned, also after a signal or an error."""


class CallbackDispatcher:
    """Calls each callback during training, and defers their exceptions until the run has saved."""

    def __init__(self, callbacks: Iterable[Callback]) -> None:
        self._callbacks = list(callbacks)
        self._error: Exception | None = None
        self.stop_requested = False

    def report_step(self, step: int) -> None:
        for callback in self._callbacks:
            self._call(callback.on_step, step)

    def report_metrics(self, metrics: Metrics) -> None:
        for callback in self._callbacks:
            if self._call(callback.on_metrics, dict(metrics)):
                self.stop_requested = True

    def report_checkpoint(self, step: int, path: Path) -> None:
        for callback in self._callbacks:
            self._call(callback.on_checkpoint, step, path)

    def raise_deferred_error(self) -> None:
        if self._error:
            raise self._error

    def _call(self, method: Callable[..., object], *arguments: object) -> object:
        try:
            return method(*arguments)
        except Exception as error:
            self._error = self._error or error
            self.stop_requested = True
            return None
