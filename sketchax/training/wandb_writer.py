"""Logs a run's metrics to Weights & Biases. docs/reports.md describes it."""

import os
import uuid
from collections.abc import Iterable, Mapping
from typing import Any

from etils import epath

from sketchax.errors import UserError
from sketchax.storage import get_local_directory, wrap_storage_errors, write_atomically
from sketchax.utils import extras


class WandbWriter:
    """One W&B run for each run directory, however often that resumes. Its id is stored in the directory.

    Args:
        directory: The run directory.
        project: PROJECT or ENTITY/PROJECT.
        config: The settings that W&B shows.
        history: The records of metrics.jsonl so far, with which a new W&B run begins.
    """

    def __init__(
        self, directory: epath.Path, project: str, config: Mapping[str, Any], history: Iterable[dict[str, Any]]
    ) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")  # The user asked to send only the metrics.
        wandb = extras.import_optional("wandb")
        id_file = directory / "wandb" / "run_id"
        with wrap_storage_errors(f"Cannot read {id_file}"):
            is_new = not id_file.exists()
            run_id = uuid.uuid4().hex[:16] if is_new else id_file.read_text().strip()
        entity, _, project_name = project.rpartition("/")
        try:
            self._run = wandb.init(
                entity=entity or None,
                project=project_name,
                id=run_id,
                resume="allow",
                name=directory.name,
                config=dict(config),
                allow_val_change=True,
                dir=str(get_local_directory(directory, "wandb")),
                # The terminal's output may quote the data, and the metadata holds the command line and git's remote.
                settings=wandb.Settings(console="off", save_code=False, x_disable_meta=True, disable_git=True),
            )
        except wandb.Error as error:
            raise UserError(
                f"Cannot log to Weights & Biases: {error} Run `wandb login`, or set WANDB_MODE=offline."
            ) from None
        # W&B keeps the steps that it has, and would warn about each one that a resume repeats.
        self._first_step = self._run.step
        if is_new:
            write_atomically(id_file, f"{run_id}\n")
            for record in history:
                self.write(record["step"], {name: value for name, value in record.items() if name != "step"})

    def write(self, step: int, values: Mapping[str, float]) -> None:
        """Logs the `values` of `step`, unless W&B already has that step."""
        if step >= self._first_step:
            self._run.log(dict(values), step=step, commit=True)

    def write_summary(self, summary: Mapping[str, Any]) -> None:
        """Adds the content of summary.json to the W&B run's summary."""
        self._run.summary.update(dict(summary))

    def close(self, error: BaseException | None) -> None:
        """Sends the remaining data. A run that ended with an `error`, including a stop, is not shown as finished."""
        exit_code = getattr(error, "exit_status", 1) if error else 0
        self._run.finish(exit_code=exit_code)
