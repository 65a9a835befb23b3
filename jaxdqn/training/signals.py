"""Turns SIGTERM and SIGINT into a stop request that the loop polls between iterations."""

import signal
import threading
from typing import Any, Self

from jaxdqn.runtime import distributed

# A poll is a barrier, so several hosts poll once in this many iterations.
_MULTI_HOST_POLL_INTERVAL = 10


class StopRequestedError(Exception):
    """Cancels work that a checkpoint does not need."""


class StopRequest:
    """Records the signals that arrive in its `with` block. Only the main thread receives any."""

    def __init__(self) -> None:
        self.signal_number = 0
        self._previous_handlers: dict[signal.Signals, Any] = {}

    def check(self) -> None:
        """Raises `StopRequestedError` if this process has received a signal."""
        if self.signal_number:
            raise StopRequestedError

    def poll(self, value: Any) -> tuple[bool, list[Any]]:
        """Returns whether any host has received a signal, and each host's JSON `value`."""
        numbers, values = zip(*distributed.all_gather((self.signal_number, value)), strict=True)
        if number := max(numbers):
            self.signal_number = number
        return number != 0, list(values)

    def _handle_signal(self, signal_number: int, _: object) -> None:
        self.signal_number = signal_number

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                self._previous_handlers[number] = signal.signal(number, self._handle_signal)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous_handlers.items():
            signal.signal(number, handler)


def get_poll_interval() -> int:
    """Returns the number of iterations between calls of `StopRequest.poll`."""
    return 1 if distributed.get_host_count() == 1 else _MULTI_HOST_POLL_INTERVAL
