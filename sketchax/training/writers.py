"""The metrics and the summary of a run directory. docs/runs.md describes them."""

import functools
import importlib.metadata
import json
import math
import os
import platform
from collections.abc import Mapping
from typing import Any, Self

import jax
from etils import epath

from sketchax.checkpoint import FORMAT_VERSION
from sketchax.errors import RunError
from sketchax.storage import create_log_writer, resolve_run_directory, wrap_storage_errors, write_atomically
from sketchax.training.tensorboard_writer import TensorBoardWriter
from sketchax.training.wandb_writer import WandbWriter

_RECORDED_LIBRARIES = ("flax", "jax", "jaxlib", "numpy", "optax", "orbax-checkpoint", "sketchax", "tokenizers")
_FLUSH_TIMEOUT_SECONDS = 10.0  # How long a checkpoint waits for the uploads of logs.


class RunLog:
    """Writes metrics.jsonl, TensorBoard events and summary.json, and logs to Weights & Biases if given a project.

    Entering the context removes summary.json, which marks a finished run. In a bucket, a failed upload raises only at
    the end.

    Args:
        directory: The run directory.
        resumed_step: Entering the context discards what was logged after it, as those steps will run again.
        wandb_project: PROJECT or ENTITY/PROJECT.
        config: The settings that Weights & Biases shows.

    Attributes:
        last: The last value of each metric, also from before the resume. A stored null is NaN here.
    """

    def __init__(
        self,
        directory: str | os.PathLike[str],
        resumed_step: int,
        wandb_project: str | None = None,
        config: Mapping[str, Any] | None = None,
    ) -> None:
        self.last: dict[str, float] = {}
        self._directory = resolve_run_directory(directory)
        self._step = resumed_step
        self._wandb_project = wandb_project
        self._config = config or {}
        self._wandb: WandbWriter | None = None

    def __enter__(self) -> Self:
        metrics_path = self._directory / "metrics.jsonl"
        with wrap_storage_errors(f"Cannot write to {self._directory}"):
            kept_lines = self._read_kept_lines(metrics_path)
            (self._directory / "summary.json").unlink(missing_ok=True)
        self._log_writer = create_log_writer(self._directory)
        self._metrics_file = self._log_writer.create_file(metrics_path, "".join(kept_lines).encode())
        self._tensorboard = TensorBoardWriter(self._directory / "tensorboard", self._step, self._log_writer)
        if self._wandb_project:
            self._wandb = WandbWriter(self._directory, self._wandb_project, self._config, map(json.loads, kept_lines))
        return self

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        try:
            self.flush(strictly=error is None)
        except RunError:
            if error is None:  # Otherwise the first failure is the one to report.
                raise
        finally:
            self._log_writer.close()
            if self._wandb:
                self._wandb.close(error)

    def write(self, step: int, metrics: dict[str, float]) -> None:
        """Records the `metrics` of one `step`. Call it at most once for each step."""
        self._step = int(step)
        values = {name: float(value) for name, value in metrics.items()}
        self.last.update(values)
        line = json.dumps(_replace_non_finite({"step": self._step} | values))
        self._metrics_file.append(f"{line}\n".encode())
        self._tensorboard.write(self._step, values)
        if self._wandb:
            self._wandb.write(self._step, values)

    def replace(self, name: str, text: str) -> None:
        """Replaces another of the run's logs, such as timing.jsonl, with `text`."""
        self._log_writer.replace_file(self._directory / name, text.encode())

    def flush(self, strictly: bool = False) -> None:
        """Makes everything that was written durable. Call it before each checkpoint.

        Args:
            strictly: Whether to wait for every upload, and raise if one fails. The checkpoint matters more than the
                logs, so by default a slow or failed upload is retried later.
        """
        self._metrics_file.flush()
        self._tensorboard.flush()
        if strictly:
            self._log_writer.finish_writes()
        else:
            self._log_writer.wait_for_writes(_FLUSH_TIMEOUT_SECONDS)

    def summarize(self, totals: dict[str, Any]) -> dict[str, Any]:
        """Writes summary.json.

        Args:
            totals: What to store beside the last metrics and the environment.

        Returns:
            The file's content.
        """
        self.flush(strictly=True)
        devices = jax.devices()
        environment = {
            "format_version": FORMAT_VERSION,
            "versions": _get_versions(),
            "devices": {"platform": devices[0].platform, "kind": devices[0].device_kind, "count": len(devices)},
        }
        summary = _replace_non_finite({"step": self._step, **self.last, **totals, **environment})
        write_atomically(self._directory / "summary.json", json.dumps(summary, indent=2) + "\n")
        if self._wandb:
            self._wandb.write_summary(summary)
        return summary

    def _read_kept_lines(self, path: epath.Path) -> list[str]:
        """Returns the lines of metrics.jsonl up to the resumed step, and loads `last` from them."""
        try:
            content = path.read_bytes()
        except FileNotFoundError:
            return []
        kept_lines = []
        # What follows the last newline is empty, or is a line that a kill truncated.
        for line_number, line in enumerate(content.split(b"\n")[:-1], start=1):
            if not line.strip():
                continue
            try:
                record = dict(json.loads(line))
                if record.pop("step") > self._step:
                    break
            except (ValueError, KeyError, TypeError):
                raise RunError(f"{path}:{line_number} is corrupt. Repair or delete the line.") from None
            kept_lines.append(line.decode("utf-8-sig").rstrip() + "\n")
            for name, value in record.items():
                self.last[name] = math.nan if value is None else value
        return kept_lines


@functools.cache
def _get_versions() -> dict[str, str]:
    """Returns the versions of Python and of the recorded libraries that are installed."""
    versions = {"python": platform.python_version()}
    for name in _RECORDED_LIBRARIES:
        distribution = next(iter(importlib.metadata.distributions(name=name)), None)
        if distribution:
            versions[name] = distribution.version
    return versions


def _replace_non_finite(value: Any) -> Any:
    """Replaces NaN and the infinities, which JSON lacks, with None at any depth."""
    return json.loads(json.dumps(value), parse_constant=lambda _: None)
