"""Defers the signals that stop a sweep, so that its running trials can save."""

import signal
import time
from typing import Self

from sketchax.errors import RunInterrupted

# A wrapper process may forward a signal that also arrived directly. Within this time, the two count as one.
_DUPLICATE_SECONDS = 1


class DeferredSignals:
    """A context that records the first of `signal_numbers` for `raise_if_received`. A later one raises at once."""

    def __init__(self, *signal_numbers: int) -> None:
        self._signal_numbers = signal_numbers
        self._received_number = 0
        self._received_time = 0.0

    def __enter__(self) -> Self:
        self._previous_handlers = {
            number: signal.signal(number, self._record_signal) for number in self._signal_numbers
        }
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous_handlers.items():
            signal.signal(number, handler)

    def raise_if_received(self) -> None:
        """Raises `RunInterrupted` if a signal has arrived."""
        if self._received_number:
            raise RunInterrupted(
                "Stopped. The same command on this directory resumes the sweep.", self._received_number
            )

    def _record_signal(self, signal_number: int, _: object) -> None:
        if not self._received_number:
            self._received_number = signal_number
            self._received_time = time.monotonic()
        elif time.monotonic() - self._received_time > _DUPLICATE_SECONDS:
            self.raise_if_received()
