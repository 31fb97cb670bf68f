"""Shows a run's progress: a bar on a terminal, and plain lines anywhere else."""

import sys
from time import monotonic
from typing import Self

from tqdm import tqdm

_SECONDS_BETWEEN_LINES = 5.0


class Progress:
    """Reports the step, the loss, the rate and the remaining time on stdout.

    Args:
        start_step: The steps that were done before this launch.
        total_steps: The run's last step.
        unit: What the rate counts.
    """

    def __init__(self, start_step: int, total_steps: int, unit: str = "tokens") -> None:
        self._start_step = start_step
        self._total_steps = total_steps
        self._unit = unit
        self._bar: tqdm | None = None
        self._first_update: tuple[int, float] | None = None
        self._last_print_time: float | None = None
        self._pending_line: str | None = None

    def __enter__(self) -> Self:
        if sys.stdout.isatty() and self._start_step < self._total_steps:
            self._bar = tqdm(
                initial=self._start_step,
                total=self._total_steps,
                file=sys.stdout,
                dynamic_ncols=True,
                miniters=1,
                bar_format="step {n}/{total} |{bar}| {desc}",
            )
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()
        self._print_pending_line()

    def update(self, step: int, loss: float, rate: float) -> None:
        """Reports progress.

        Args:
            step: The number of completed steps.
            loss: That step's training loss.
            rate: The units per second.
        """
        now = monotonic()
        status = f"loss {loss:.4f}  {rate:,.0f} {self._unit}/s  {self._format_remaining_time(step, now)} left"
        if self._bar is not None:
            self._bar.set_description_str(status, refresh=False)
            self._bar.update(step - self._bar.n)
            return
        self._pending_line = f"step {step}/{self._total_steps}  {status}"
        is_due = self._last_print_time is None or now - self._last_print_time >= _SECONDS_BETWEEN_LINES
        if is_due or step == self._total_steps:
            self._last_print_time = now
            self._print_pending_line()

    def print_line(self, line: str) -> None:
        """Prints `line` without breaking the bar."""
        if self._bar is not None:
            self._bar.write(line, file=sys.stdout)
        else:
            print(line, flush=True)

    def _print_pending_line(self) -> None:
        if self._pending_line is not None:
            self.print_line(self._pending_line)
            self._pending_line = None

    def _format_remaining_time(self, step: int, now: float) -> str:
        """Extrapolates the rate since the first update, because the time before it includes compilation."""
        if self._first_update is None:
            self._first_update = (step, now)
        if step >= self._total_steps:
            return tqdm.format_interval(0)
        first_step, first_time = self._first_update
        if step == first_step:
            return "?"
        remaining_steps = self._total_steps - step
        return tqdm.format_interval(remaining_steps * (now - first_time) / (step - first_step))
