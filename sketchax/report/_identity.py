"""Decides which runs are the same experiment, and which have comparable scores.

Runs are averaged if their learning rate and their *config key* are equal. They are ranked against each other if their
*data key* and their budget are equal.
"""

import ast
import json
import math
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from sketchax.report._runs import Run
from sketchax.report._sources import assign_source_keys

RATE_NAME = "LEARNING_RATE"
SEED_NAME = "SEED"

type Key = frozenset[tuple[str, str]]

# These two are not bindings. A note shows them as the names of what differs.
_DATA_CONTENT = "the data's content"
_TASK_SOURCE = "the task's source"
_EVALUATION_SET_BINDINGS = ("Experiment.eval_examples", "Experiment.reserve_test")
_REFERENCE = re.compile(r"@([\w./]+)")


def parse_value(text: str) -> Any:
    """Returns the number or the string whose `repr` is `text`. A reference gives its name, and the rest `text`."""
    try:
        value = ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return text.removeprefix("@").removesuffix("()")
    return value if isinstance(value, int | float | str) else text


def is_seed(run: Run, name: str) -> bool:
    """Returns whether the macro or parameter `name` holds the seed of `run`."""
    return name in (SEED_NAME, "Experiment.seed") or run.macro_names.get(name) == SEED_NAME


def is_rate(run: Run, name: str) -> bool:
    """Returns whether the macro or parameter `name` holds `run.rate`, and not the rate of a group or a schedule."""
    if name != RATE_NAME and run.macro_names.get(name) != RATE_NAME:
        scope, _, unscoped_name = name.rpartition("/")
        if not unscoped_name.endswith(f"{run.optimizer}.learning_rate"):
            return False
        optimizer_scope = run.bindings.get("Experiment.optimizer", "").removeprefix("@").rpartition("/")[0]
        # In another scope, it can only be inherited from the main rate if that is a literal, and if it is not swept.
        if scope != optimizer_scope and (name in run.swept or RATE_NAME in run.macro_names.values()):
            return False
    text = run.bindings.get(name)
    return text is None or text == repr(run.rate) or parse_value(text) == run.rate


def drop_seed_and_rate[T](run: Run, values: Mapping[str, T]) -> dict[str, T]:
    """Returns the `values` whose names are neither the seed nor the rate of `run`."""
    return {name: value for name, value in values.items() if not is_seed(run, name) and not is_rate(run, name)}


def compute_history_key(run: Run) -> Key:
    """Returns what a result depends on besides the final bindings and the data. No sweep tunes any of it."""
    history = {"source_version": run.source_key, "changes": repr(run.changes), "initial_weights": run.initial_weights}
    return frozenset(history.items())


def compute_config_key(run: Run) -> Key:
    """Returns the bindings, the data and the history of `run`, without the seed and the rate."""
    if run.bindings:
        config = drop_seed_and_rate(run, run.bindings) | {_DATA_CONTENT: run.data}
        return frozenset(config.items()) | compute_history_key(run)
    if run.swept:
        return frozenset({("", _compute_swept_key(run))})
    return frozenset({("", run.name)})


def compute_data_key(run: Run) -> Key:
    """Returns what the scores of `run` measure. It has the data's content and not its path, so a copy compares."""
    values = drop_seed_and_rate(run, _find_data_bindings(run))
    if run.data:
        values = {name: value for name, value in values.items() if not name.endswith("source")}
        values[_DATA_CONTENT] = run.data
    values |= {name: run.bindings[name] for name in _EVALUATION_SET_BINDINGS if name in run.bindings}
    if run.task_files:
        values[_TASK_SOURCE] = " ".join(run.sources.get(path, "") for path in run.task_files)
    return frozenset(values.items())


def _compute_swept_key(run: Run) -> str:
    """Returns a key that is equal for the trials of one sweep that differ only in seed and rate."""
    return json.dumps([run.sweep, run.label, drop_seed_and_rate(run, run.swept)], sort_keys=True)


def _find_data_bindings(run: Run) -> dict[str, str]:
    """Returns the bindings of the task's class, of its data, and of all that the data references."""
    bindings_by_owner: dict[str, dict[str, str]] = defaultdict(dict)
    for name, value in run.bindings.items():
        bindings_by_owner[name.rpartition(".")[0]][name] = value
    task = run.bindings.get("Experiment.task")
    if not task:
        return {}
    bindings: dict[str, str] = {}
    for owner in _REFERENCE.findall(task):
        bindings |= {name: value for name, value in bindings_by_owner[owner].items() if name.endswith(".data")}
    pending_values = list(bindings.values())
    while pending_values:
        for owner in _REFERENCE.findall(pending_values.pop()):
            referenced = bindings_by_owner.pop(owner, {})
            bindings |= referenced
            pending_values += referenced.values()
    return bindings | {"Experiment.task": task}


def normalize_identities(runs: Sequence[Run]) -> None:
    """Adjusts the fields of `runs` that the keys are computed from. It must be called before computing any key."""
    for run in runs:
        if run.rate is None:
            run.rate = _find_rate_macro_value(run)
        if any(is_seed(run, name) for name in _find_data_bindings(run)):
            run.data = ""  # Data that is generated from the seed differs between seeds by design.
    _clear_if_unanimous(runs, "initial_weights", _get_weight_locations)
    _clear_if_unanimous(runs, "test_data", compute_data_key)
    for run in runs:
        if run.data and run.test_data:
            run.data += f" {run.test_data}"
    assign_source_keys(runs)
    _complete_from_siblings(runs)


def _find_rate_macro_value(run: Run) -> float | None:
    """Returns `LEARNING_RATE` for an optimizer that takes a schedule, and so recorded no rate of its own."""
    for name, macro in run.macro_names.items():
        if macro == RATE_NAME and isinstance(value := parse_value(run.bindings.get(name, "")), int | float):
            return value
    return None


def _get_weight_locations(run: Run) -> Hashable:
    return run.bindings.get("Experiment.init_from"), run.bindings.get("Pretrained.source")


def _clear_if_unanimous(runs: Sequence[Run], field: str, get_key: Callable[[Run], Hashable]) -> None:
    """Empties `field` where all runs of one key that recorded it agree, so that older runs without it join them."""
    recorded_values = defaultdict(set)
    for run in runs:
        if value := getattr(run, field):
            recorded_values[get_key(run)].add(value)
    for run in runs:
        if len(recorded_values[get_key(run)]) == 1:
            setattr(run, field, "")


def _complete_from_siblings(runs: Sequence[Run]) -> None:
    """Gives a run that never started, or is corrupt, the identity of a sibling, so that it counts against its group."""
    # The last run of a key is kept, and that should be one that no resume has changed.
    started_runs = sorted((run for run in runs if run.bindings), key=lambda run: not run.changes)
    by_swept_key = {_compute_swept_key(run): run for run in started_runs if run.swept}
    by_config = {run.config: run for run in started_runs if run.config}
    labels = {(run.sweep, compute_config_key(run)): run.label for run in by_swept_key.values()}
    for run in runs:
        if not run.bindings:
            if sibling := by_swept_key.get(_compute_swept_key(run)) or by_config.get(run.config):
                _copy_identity(sibling, run)
            _apply_swept_seed_and_rate(run)
        if run.status == "damaged" and not run.swept:
            run.label = labels.get((run.sweep, compute_config_key(run)))


def _copy_identity(source: Run, target: Run) -> None:
    target.bindings = drop_seed_and_rate(source, source.bindings)
    copied_fields = (
        *("macro_names", "data", "optimizer", "rate", "steps"),
        *("sources", "source_key", "task_files", "changes", "initial_weights"),
    )
    for field in copied_fields:
        setattr(target, field, getattr(source, field))
    if target.seed is None:
        target.seed = source.seed


def _apply_swept_seed_and_rate(run: Run) -> None:
    for name, value in run.swept.items():
        if is_rate(run, name) and isinstance(value, int | float) and math.isfinite(value):
            run.rate = value
        elif is_seed(run, name) and isinstance(value, int):
            run.seed = value
