"""The protocol behind `sketchax export`."""

from pathlib import Path
from typing import Protocol, runtime_checkable

from sketchax.errors import UserError
from sketchax.pretrained import ExportOptions, export_plain
from sketchax.tasks._types import Weights
from sketchax.tasks.base import Task


@runtime_checkable
class SupportsExport(Protocol):
    """A task that writes its model in another library's format. Other tasks are exported by `export_weights`."""

    def export(self, weights: Weights, directory: Path, options: ExportOptions | None = None) -> str:
        """Writes the model.

        Args:
            weights: The whole weights.
            directory: A new or empty directory.
            options: The format and the dtype. `sketchax export` passes it only to a `LanguageModel`.

        Returns:
            A description of what was written.
        """
        ...


def export_task(task: Task, weights: Weights, directory: Path, options: ExportOptions | None = None) -> str:
    """Exports any task's model.

    Args:
        task: The task.
        weights: Its weights.
        directory: A new or empty directory.
        options: The format and the dtype, or None for the defaults.

    Returns:
        A description of what was written.
    """
    if not isinstance(task, SupportsExport):
        return export_weights(task, weights, directory, options)
    if options is None:
        return task.export(weights, directory)
    return task.export(weights, directory, options)


def export_weights(task: Task, weights: Weights, directory: Path, options: ExportOptions | None = None) -> str:
    """Writes the weights as safetensors under their own names, with the task's artifacts.

    Args:
        task: The task.
        weights: Its weights.
        directory: A new or empty directory.
        options: It must be None, since this format has no options.

    Returns:
        A description of what was written.
    """
    if options is not None:
        raise UserError("--format=gguf and --dtype apply only to a LanguageModel whose data is Text.")
    export_plain(weights, directory, task.artifacts())
    return "the weights under their own names"
