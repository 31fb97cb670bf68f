"""Defers SIGTERM and SIGINT during training, so that all processes save at the same step."""

import contextlib
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

from sketchax.hosts._agreement import get_process_count, reduce_max

POLL_SECONDS = 0.5

early_signals: list[int] = []
"""The signals that arrived outside `StopSignals`."""
signals_deferred = threading.Event()
"""Set while `StopSignals` is active."""


class StopSignals:
    """A context in which SIGTERM and SIGINT are recorded for the loop to poll. A second SIGINT raises at once."""

    def __enter__(self) -> Self:
        self._received: list[int] = []
        self._handlers = contextlib.ExitStack()
        self._handlers.enter_context(handle_signals((signal.SIGTERM, signal.SIGINT), self._record_signal))
        self._poll_interval = 1  # In steps.
        self._steps_until_poll = 1
        self._poll_time = time.monotonic()
        self._is_single_process = get_process_count() == 1
        signals_deferred.set()
        self._received += early_signals
        return self

    def __exit__(self, *_: object) -> None:
        signals_deferred.clear()
        self._handlers.close()

    def poll_after_step(self, result: Any) -> int:
        """Like `poll_signal`, but communicates only about twice a second, at a step that the last poll fixed.

        Args:
            result: An output array of the step. A poll waits for it, so that no long queue of dispatched steps lies
                between a signal and the save.

        Returns:
            The number of a signal that any process has received, or 0.
        """
        self._steps_until_poll -= 1
        if self._steps_until_poll > 0:
            return self.poll_signal() if self._is_single_process else 0
        result.block_until_ready()
        now = time.monotonic()
        elapsed_seconds = max(now - self._poll_time, POLL_SECONDS / 2)  # The interval at most doubles.
        self._poll_time = now
        proposed_interval = int(self._poll_interval * POLL_SECONDS / elapsed_seconds)
        # One collective finds both the signal and the minimum of the proposed intervals.
        signal_number, negated_interval = reduce_max([max(self._received, default=0), -proposed_interval])
        self._poll_interval = max(1, -negated_interval)
        self._steps_until_poll = self._poll_interval
        return signal_number

    def poll_signal(self) -> int:
        """Returns the number of a signal that any process has received, or 0. All processes get the same value."""
        signal_number = max(self._received, default=0)
        if self._is_single_process:
            return signal_number
        return reduce_max([signal_number])[0]

    def _record_signal(self, signal_number: int, _: object) -> None:
        if signal_number == signal.SIGINT and signal_number in self._received:
            raise KeyboardInterrupt
        self._received.append(signal_number)


@contextlib.contextmanager
def handle_signals(signal_numbers: Sequence[int], handler: Callable[[int, Any], None]) -> Iterator[None]:
    """Installs `handler` for the duration of the context. Outside the main thread, it does nothing."""
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for signal_number in signal_numbers:
                previous_handler = signal.signal(signal_number, handler)
                stack.callback(signal.signal, signal_number, previous_handler)
        yield
