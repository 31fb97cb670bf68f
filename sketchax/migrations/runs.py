"""Opening and resuming runs that older versions stored."""

import dataclasses
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from etils import epath

from sketchax.checkpoint import Checkpoints
from sketchax.errors import UserError
from sketchax.step import OptaxAdapter, State, Trainer

_WHOLE_STACKS_NOTE = (
    "Resuming with this run's original Optax layout: Optax gets whole stacks of layers, and its updates are scaled."
)


def upgrade_loop_state(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Upgrades the JSON object that a checkpoint stores beside its arrays.

    Args:
        stored: The result of `Checkpoints.info`.

    Returns:
        The object with every key that this version writes.
    """
    added_keys: dict[str, Any] = {"bookmark": None, "initial_weights": "", "sources": {}, "throughput": {}}
    upgraded = added_keys | dict(stored)
    # An older entry has a step and its seconds, but no rates.
    upgraded["timing"] = [entry if len(entry) == 3 else [*entry, {}] for entry in stored["timing"]]
    return upgraded


def restore_state(checkpoints: Checkpoints, trainer: Trainer) -> tuple[Trainer, State]:
    """Restores a run's state, including an Optax state in the layout of release 0.1.0.

    Args:
        checkpoints: The run's checkpoints.
        trainer: The trainer of its config.

    Returns:
        The trainer that matches the stored layout, which is usually `trainer`, and the state.

    Raises:
        UserError: The stored arrays match neither layout.
    """
    try:
        return trainer, checkpoints.restore(trainer.abstract_state)
    except UserError as mismatch:
        optimizer = trainer.optimizer
        if not isinstance(optimizer, OptaxAdapter):
            raise
        legacy_optimizer = _WholeStackOptaxAdapter(optimizer.transformation, frozen=optimizer.frozen)
        legacy_trainer = trainer.replace_optimizer(legacy_optimizer)
        try:
            state = checkpoints.restore(legacy_trainer.abstract_state)
        except UserError:
            raise mismatch from None
    legacy_trainer.notes.append(_WHOLE_STACKS_NOTE)
    return legacy_trainer, state


def infer_launch_directory(
    run_directory: epath.Path, has_data: Callable[[Path], bool], has_original_data: Callable[[Path], bool]
) -> Path | None:
    """Finds the directory at which the relative data paths of a run start, if the run is too old to record it.

    The candidates are the current directory, and then the run's own directory and its parents.

    Args:
        run_directory: The run.
        has_data: Whether any of the run's relative data paths exists in a directory.
        has_original_data: Whether the data in a directory has the run's fingerprint, which is slower to check.

    Returns:
        The first candidate with the original data, or else the first with any data, or else None.
    """
    candidates = [Path.cwd()]
    local_directory = Path(run_directory).resolve()
    if local_directory.is_dir():  # It is not in a bucket.
        candidates += [local_directory, *local_directory.parents]
    matches = [directory for directory in dict.fromkeys(candidates) if has_data(directory)]
    if not matches:
        return None
    launch_directory = matches[0]
    if len(matches) > 1:
        launch_directory = next(filter(has_original_data, matches), launch_directory)
    if launch_directory != Path.cwd():
        print(f"Note: the run's relative data paths are taken from {launch_directory}.", file=sys.stderr)
    return launch_directory


@dataclasses.dataclass(frozen=True)
class _WholeStackOptaxAdapter(OptaxAdapter):
    """Optax as release 0.1.0 ran it: with no `stacked` weights, and with no handling of schedule-free optimizers."""

    def find_schedule_free_states(self, slots: Any) -> list[Any]:
        return []
