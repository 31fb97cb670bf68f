"""Reads the trials and runs of sweeps that an earlier version stored. It imports neither JAX nor gin."""

import contextlib
import json
from collections.abc import Iterable, Mapping
from typing import Any

from etils import epath

from sketchax.migrations.runs_defaults import is_former_default


def find_upgraded_parameters(stored_bindings: Mapping[str, str], default_names: Iterable[str]) -> set[str]:
    """Finds the parameters that were added, or whose default changed, after a trial was stored.

    Args:
        stored_bindings: The bindings in the trial's trial.json.
        default_names: The bindings that have their default value when the same config is built now.

    Returns:
        The names whose differences do not make it another trial.
    """
    return {
        name for name in default_names if name not in stored_bindings or is_former_default(name, stored_bindings[name])
    }


def merge_upgraded_bindings(run_bindings: Mapping[str, str], trial_bindings: Mapping[str, Any]) -> dict[str, str]:
    """Gives an older run the bindings that a new run of its config has, so that a report groups the two.

    Args:
        run_bindings: The bindings in run.json, as of the run.
        trial_bindings: The bindings in trial.json, which a later sweep may have upgraded.

    Returns:
        `run_bindings` with the added parameters and the changed defaults of `trial_bindings`.
    """
    merged = {name: str(value) for name, value in trial_bindings.items()}
    for name, value in run_bindings.items():
        if name not in trial_bindings or not is_former_default(name, value):
            merged[name] = value
    return merged


def read_checkpoint_changes(directory: epath.Path) -> list[Any]:
    """Returns the `changes` in the newest readable checkpoint of a run in `directory` whose run.json lacks them."""
    steps = []
    with contextlib.suppress(OSError):
        steps = [path.name for path in (directory / "checkpoints").iterdir() if path.name.isdecimal()]
    for step in sorted(steps, key=int, reverse=True):
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            manifest = json.loads((directory / "checkpoints" / step / "manifest" / "metadata").read_bytes())
            return list(manifest["info"]["changes"])
    return []
