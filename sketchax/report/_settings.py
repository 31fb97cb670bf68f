"""The settings in which runs differ, under the names that the user gave them."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from sketchax.report._changes import format_changes
from sketchax.report._identity import RATE_NAME, SEED_NAME, drop_seed_and_rate, is_rate, is_seed, parse_value
from sketchax.report._runs import Run
from sketchax.report._sources import find_edited_files
from sketchax.utils.source_digests import compute_source_version

_OPTIMIZER = "optimizer"
_SOURCE_VERSION = "source_version"
_CHANGES = "changes"
_INITIAL_WEIGHTS = "initial_weights"


def format_value(value: Any) -> str:
    """Returns the value of a setting as the tables show it."""
    return f"{value:.6g}" if isinstance(value, float) else str(value)


def assign_settings(runs: Sequence[Run]) -> list[str]:
    """Sets the `settings` of each of the `runs`.

    Args:
        runs: All runs of the report.

    Returns:
        The names of the settings: the swept ones, then the optimizer, the rate and the seed, then the rest.
    """
    swept_names = list(dict.fromkeys(name for run in runs for name in run.swept))
    bindings = {run: drop_seed_and_rate(run, run.bindings) for run in runs}
    columns = _select_columns(bindings, swept_names)
    for run in runs:
        rate_column = next((name for name in run.swept if is_rate(run, name)), RATE_NAME)
        seed_column = next((name for name in run.swept if is_seed(run, name)), SEED_NAME)
        run.settings = {_OPTIMIZER: run.optimizer or None, rate_column: run.rate, seed_column: run.seed}
        for name, column in columns.items():
            if name in bindings[run]:
                run.settings[column] = parse_value(bindings[run][name])
        run.settings |= run.swept
    _add_history_settings({run: bindings[run] for run in runs if run.bindings})

    used_names = {name for run in runs for name, value in run.settings.items() if value is not None}
    standard_names = [name for name in (_OPTIMIZER, RATE_NAME, SEED_NAME) if name in used_names]
    history_names = [name for name in (_SOURCE_VERSION, _CHANGES, _INITIAL_WEIGHTS) if name in used_names]
    return list(dict.fromkeys([*swept_names, *standard_names, *columns.values(), *history_names]))


def _select_columns(bindings: dict[Run, dict[str, str]], swept_names: Sequence[str]) -> dict[str, str]:
    """Maps each binding that differs or is swept to its column, which is its macro if all runs bind it to the same."""
    values = defaultdict(set)
    aliases = defaultdict(set)
    for run, run_bindings in bindings.items():
        for name, value in run_bindings.items():
            values[name].add(value)
            aliases[name].add(run.macro_names.get(name, name))
    columns = {}
    for name in sorted(values.keys() - {"Experiment.optimizer"}):
        if name in swept_names:
            columns[name] = name
        elif len(values[name]) > 1 or aliases[name].intersection(swept_names):
            has_one_alias = len(aliases[name]) == 1 and RATE_NAME not in aliases[name]
            columns[name] = aliases[name].pop() if has_one_alias else name
    return columns


def _add_history_settings(bindings: dict[Run, dict[str, str]]) -> None:
    """Adds the source version, the initial weights and the changes to the runs' `settings`, where they differ."""
    runs = list(bindings)
    source_keys = defaultdict(set)
    for run in runs:
        source_keys[frozenset(bindings[run].items())].add(run.source_key)
    has_different_sources = bool(find_edited_files(runs)) or any(len(keys) > 1 for keys in source_keys.values())
    has_changes = any(run.changes for run in runs)
    for run in runs:
        if has_different_sources:
            run.settings[_SOURCE_VERSION] = compute_source_version(run.sources)
        if run.initial_weights:
            run.settings[_INITIAL_WEIGHTS] = run.initial_weights
        if has_changes:
            run.settings[_CHANGES] = format_changes(run.changes, run.macro_names)


def _format_settings(run: Run) -> dict[str, str]:
    return {name: format_value(value) for name, value in drop_seed_and_rate(run, run.settings).items()}


def get_constant_settings(runs: Sequence[Run]) -> dict[str, str]:
    """Returns the settings that all of `runs` share, without the optimizer, the rate and the seed."""
    common_items = set.intersection(*(set(_format_settings(run).items()) for run in runs))
    return {name: value for name, value in common_items if name != _OPTIMIZER}


def describe_differences(runs: Sequence[Run]) -> list[str]:
    """Returns "name=value, ..." for each of the `runs`: the settings that differ, other than the rate and the seed."""
    settings_by_run = [_format_settings(run) for run in runs]
    values = defaultdict(set)
    for settings in settings_by_run:
        for name, value in settings.items():
            values[name].add(value)
    parameter_counts = Counter(name.rpartition(".")[2] for name in values)

    def shorten_name(name: str) -> str:
        parameter = name.rpartition(".")[2]
        return parameter if parameter_counts[parameter] == 1 else name

    descriptions = []
    for settings in settings_by_run:
        names = [name for name in sorted(settings) if settings[name] and len(values[name]) > 1]
        descriptions.append(", ".join(f"{shorten_name(name)}={settings[name]}" for name in names))
    return descriptions


def find_tuned_number(runs: Sequence[Run]) -> str | None:
    """Returns the only swept setting that `runs` differ in besides the rate and the seed, if it is a number in each."""
    swept_names = {name for run in runs for name in drop_seed_and_rate(run, run.swept)}
    differing_names = [name for name in swept_names if len({format_value(run.settings.get(name)) for run in runs}) > 1]
    if len(differing_names) != 1:
        return None
    [name] = differing_names
    is_numeric = all(type(run.settings.get(name)) in (int, float) for run in runs)
    return name if is_numeric else None
