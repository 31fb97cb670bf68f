"""Captures JAX's profile of a few training steps."""

import tempfile
from pathlib import Path
from typing import Self

import jax
from etils import epath

from sketchax.storage import write_atomically

_WARMUP_STEPS = 3


class Profiler:
    """Writes a profile into a run's tensorboard/ directory. Leaving the context discards an unfinished one.

    Args:
        run_directory: The run.
        step_count: The number of steps to profile, which may be 0.
        launch_step: The steps that were done before this launch.
        last_step: The run's last step.
    """

    def __init__(self, run_directory: epath.Path, step_count: int, launch_step: int, last_step: int) -> None:
        self._output_directory = run_directory / "tensorboard"
        latest_start = last_step - step_count
        self._start_step = max(launch_step, min(launch_step + _WARMUP_STEPS, latest_start))
        self._end_step = min(self._start_step + step_count, last_step)
        self._trace_directory: tempfile.TemporaryDirectory[str] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._trace_directory:
            jax.profiler.stop_trace()
            self._trace_directory.cleanup()

    def is_due(self, step: int) -> bool:
        """Returns whether the profile starts or ends after `step`."""
        return self._start_step < self._end_step and step in (self._start_step, self._end_step)

    def toggle_trace(self) -> str | None:
        """Starts the profile and returns None, or ends it and returns a note on where it is."""
        if not self._trace_directory:
            self._trace_directory = tempfile.TemporaryDirectory()  # The run directory may be in a bucket.
            jax.profiler.start_trace(self._trace_directory.name)
            return None
        jax.profiler.stop_trace()
        trace_directory = self._trace_directory
        self._trace_directory = None
        with trace_directory:
            for path in Path(trace_directory.name).rglob("*"):
                if path.is_file():
                    relative_path = path.relative_to(trace_directory.name)
                    write_atomically(self._output_directory / str(relative_path), path.read_bytes())
        profile_directory = self._output_directory / "plugins/profile"
        return f"Wrote a profile of steps {self._start_step + 1} to {self._end_step} under {profile_directory}."
