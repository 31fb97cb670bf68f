"""Finds run directories, and reads each into a `Run`. A corrupt file is recorded on the run, and never raises."""

import contextlib
import functools
import json
import math
import os
import re
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from etils import epath

from sketchax.errors import UserError
from sketchax.migrations.sweeps import merge_upgraded_bindings, read_checkpoint_changes
from sketchax.report._changes import parse_changes
from sketchax.report._runs import EVAL_LOSS, FAILED_STATUSES, STATUSES, TRAIN_LOSS, Run
from sketchax.storage import resolve_links, resolve_run_directory, wrap_storage_errors
from sketchax.utils.source_digests import SOURCE_CHANGE, compute_source_version

_RUN_MARKERS = {"run.json", "trial.json", "summary.json", "metrics.jsonl"}
_NON_METRIC_KEYS = {"format_version", "seed"}
_SIZE_KEYS = ("parameters", "state_bytes", "peak_bytes")
_MAX_TRAIN_POINTS = 200
_THREAD_COUNT = 8  # A bucket has high latency, but serves many requests at once.
_MACRO_BINDING = re.compile(r"^(\S+) =[\s\\]+%(\S+)\s*$", re.MULTILINE)
_SEED_BINDING = re.compile(r"^(?:SEED|Experiment\.seed) = (\d+)\s*$", re.MULTILINE)
_USER_IMPORT = re.compile(r"^import (?!sketchax\b)", re.MULTILINE)
_OPTIONAL_NUMBER = int | float | None


class _Listing(NamedTuple):
    """The `names` in a `directory`, or the `error` that listing it raised."""

    directory: epath.Path
    names: set[str]
    error: OSError | None = None


def read_runs(directories: Sequence[epath.PathLike], metric: str) -> list[Run]:
    """Reads every run in or below `directories`, each once.

    Args:
        directories: Run directories, or directories above them.
        metric: The metric whose curve to read in addition to the losses.

    Returns:
        The runs, sorted by name. A name is the path from the common parent of all runs.
    """
    listings: dict[str, _Listing] = {}
    with wrap_storage_errors("Cannot read the runs"), ThreadPoolExecutor(_THREAD_COUNT) as pool:
        for directory in directories:
            root = resolve_run_directory(directory)
            if not root.is_dir():
                raise UserError(f"{directory} is not a directory. Give a run directory, or one above run directories.")
            found = _find_run_directories(root, pool)
            if not found:
                raise UserError(f"There are no runs in {directory}: no directory there has a run.json or a trial.json.")
            listings = found | listings
        parents = [listing.directory.parent.parts for listing in listings.values()]
        prefix_length = len(os.path.commonprefix(parents))  # noqa: RUF071
        runs = pool.map(lambda listing: _read_run(listing, prefix_length, metric), listings.values())
        return sorted(runs, key=lambda run: run.name)


def _find_run_directories(root: epath.Path, pool: ThreadPoolExecutor) -> dict[str, _Listing]:
    """Searches breadth-first, and follows each link once. Returns the listings by real path."""
    listings = {}
    visited = set()
    level = [root]
    while level:
        next_level = []
        for listing in pool.map(_list_directory, level):
            real_path = resolve_links(listing.directory)
            if real_path in visited:
                continue
            visited.add(real_path)
            if listing.error or listing.names & _RUN_MARKERS:
                listings[real_path] = listing
                continue
            for name in sorted(listing.names):
                if name != "checkpoints" and not name.startswith("."):
                    next_level.append(listing.directory / name)
        level = next_level
    return listings


def _list_directory(directory: epath.Path) -> _Listing:
    try:
        if not directory.is_dir():
            return _Listing(directory, set())
        return _Listing(directory, {path.name for path in directory.iterdir()})
    except OSError as error:
        return _Listing(directory, set(), error)


def _read_run(listing: _Listing, prefix_length: int, metric: str) -> Run:
    directory = listing.directory
    run = Run(name="/".join(directory.parts[prefix_length:]), sweep=str(directory.parent))
    if listing.error:
        run.status = "damaged"
        run.add_error(f"The directory cannot be read: {listing.error.strerror}.")
        return run

    def parse_file(name: str, parse_text: Callable[[Run, str], None]) -> bool:
        """Returns False if the file exists and is corrupt."""
        try:
            if name in listing.names:
                parse_text(run, (directory / name).read_bytes().decode("utf-8-sig"))
        except (OSError, ValueError, OverflowError, RecursionError) as error:
            run.add_error(f"{name} is damaged: {error}")
            return False
        return True

    are_records_valid = [
        parse_file("run.json", functools.partial(_parse_run_record, directory=directory)),
        parse_file("summary.json", _parse_summary),
        parse_file("trial.json", _parse_trial_record),
    ]
    # A summary of fewer steps than the run now has is left from before the run was extended.
    is_summary_stale = run.get_value("step") < (run.steps or 0)
    is_finished = "summary.json" in listing.names and not is_summary_stale
    if not all(are_records_valid):
        run.status = "damaged"
    elif "trial.json" not in listing.names and is_finished:
        run.status = "done"
    elif run.status == "done" and not is_finished:
        run.status = "damaged"
        run.add_error("The trial is marked done, but has no summary.json of its last step.")
    parse_file("config.gin", _parse_config)
    parse_file("metrics.jsonl", functools.partial(_parse_metrics, metric=metric))
    parse_file("timing.jsonl", _parse_timing)
    if run.status in FAILED_STATUSES:  # Its scores from before the failure are not a result.
        run.values = {key: value for key, value in run.values.items() if key in ("step", *_SIZE_KEYS)}
    return run


def _parse_run_record(run: Run, text: str, directory: epath.Path) -> None:
    record = _parse_record(
        text,
        bindings=dict,
        optimizer=str | None,
        seed=int | None,
        steps=int | None,
        sources=dict | None,
        task_files=list | None,
    )
    if "changes" not in record:
        record["changes"] = read_checkpoint_changes(directory)
    run.changes = parse_changes(record["changes"])
    run.sources = _stringify_values(record.get("sources") or {})
    run.task_files = list(map(str, record.get("task_files") or ()))
    run.data = str(record.get("data") or "")
    run.test_data = str(record.get("test_data") or "")
    run.initial_weights = str(record.get("initial_weights") or "")
    run.bindings = _stringify_values(record["bindings"])
    run.optimizer = record.get("optimizer") or ""
    run.seed = record.get("seed")
    run.steps = record.get("steps")
    numbers = _extract_numbers(record)
    if math.isfinite(numbers.get("learning_rate", math.nan)):
        run.rate = numbers["learning_rate"]
    run.values |= {key: numbers[key] for key in _SIZE_KEYS if key in numbers}


def _parse_summary(run: Run, text: str) -> None:
    run.values |= _extract_numbers(_parse_record(text, step=int))


def _parse_trial_record(run: Run, text: str) -> None:
    record = _parse_record(
        text,
        status=str,
        settings=dict,
        error=str | None,
        variant=str | None,
        equivalent_sources=dict | None,
        equivalent_versions=list | None,
    )
    if record["status"] not in STATUSES:
        raise ValueError(f"the status {record['status']!r} is unknown.")
    run.status = record["status"]
    run.swept = record["settings"]
    run.label = record.get("variant")
    run.entry = str(record.get("entry") or "")
    run.program = str(record.get("program") or "")
    run.crowded = bool(record.get("crowded"))
    if record.get("equivalent_sources"):
        _apply_source_equivalence(run, record["equivalent_sources"], record.get("equivalent_versions") or [])
    if run.bindings and isinstance(record.get("bindings"), dict):
        run.bindings = merge_upgraded_bindings(run.bindings, record["bindings"])
    run.add_error(record.get("error") or "")


def _apply_source_equivalence(run: Run, sources: dict[str, Any], versions: list[str]) -> None:
    """Applies `--ignore_source_changes`. It covers only the declared `versions`, and no later edit."""
    if compute_source_version(run.sources) in versions:
        run.sources = _stringify_values(sources)
    run.changes = tuple(change for change in run.changes if change.name != SOURCE_CHANGE or change.new not in versions)


def _parse_config(run: Run, text: str) -> None:
    run.macro_names = dict(_MACRO_BINDING.findall(text))
    run.config = _SEED_BINDING.sub("", text)
    run.has_imports = bool(_USER_IMPORT.search(text))
    if run.seed is None and (match := _SEED_BINDING.search(text)):
        run.seed = int(match[1])


def _parse_metrics(run: Run, text: str, metric: str) -> None:
    """Parses the evaluations, and a sample of the training lines, which are most of a long run's file."""
    lines = text.split("\n")
    stride = len(lines) // _MAX_TRAIN_POINTS + 1
    quoted_metric = json.dumps(metric)
    last_values: dict[str, Any] = {}
    run.curves = {metric: {}, EVAL_LOSS: {}, TRAIN_LOSS: {}}
    for line_number, line in enumerate(lines, start=1):
        is_sampled = line_number % stride == 0 or line_number >= len(lines) - 1
        is_well_formed = line.startswith("{") and line.endswith("}")
        if is_well_formed and not (is_sampled or '"eval/' in line or quoted_metric in line):
            continue
        record = _parse_line(run, "metrics.jsonl", lines, line_number)
        last_values |= record
        if isinstance(record.get("tokens"), int | float):
            run.tokens_by_step[record["step"]] = record["tokens"]
        for name, curve in run.curves.items():
            if name in record and isinstance(record[name], _OPTIONAL_NUMBER):
                curve[record["step"]] = _replace_nonfinite(record[name])
    if run.status != "done":
        sizes = {key: run.values[key] for key in _SIZE_KEYS if key in run.values}
        run.values = sizes | _extract_numbers(last_values)


def _parse_timing(run: Run, text: str) -> None:
    lines = text.split("\n")
    timings = run.seconds_by_step
    for line_number in range(1, len(lines) + 1):
        record = _extract_numbers(_parse_line(run, "timing.jsonl", lines, line_number))
        if math.isfinite(record.get("train_seconds", math.nan)):
            while timings and next(reversed(timings)) >= record["step"]:  # A resume runs those steps again.
                timings.popitem()
            timings[record["step"]] = record["train_seconds"]


def _parse_line(run: Run, file_name: str, lines: list[str], line_number: int) -> dict[str, Any]:
    """Returns the record on a line, or an empty one. A kill may truncate the last line, which is no error."""
    line = lines[line_number - 1].strip()
    if not line:
        return {}
    with contextlib.suppress(ValueError):
        record = json.loads(line)
        if isinstance(record, dict) and isinstance(record.get("step"), int):
            return record
    if line_number < len(lines) and f"{file_name}:" not in run.error:
        run.add_error(f"{file_name}:{line_number} is damaged. Such lines are left out of the curves.")
    return {}


def _parse_record(text: str, **expected_types: Any) -> dict[str, Any]:
    record = json.loads(text)
    if not isinstance(record, dict):
        raise ValueError("it is not a JSON object.")
    if record.get("format_version", 1) != 1:
        raise ValueError(f"it has format {record['format_version']!r}, and this Sketchax reads format 1.")
    for key, expected_type in expected_types.items():
        if not isinstance(record.get(key), expected_type):
            raise ValueError(f"{key!r} is missing or of the wrong type.")
    return record


def _stringify_values(mapping: dict[str, Any]) -> dict[str, str]:
    return {key: str(value) for key, value in mapping.items()}


def _extract_numbers(record: dict[str, Any]) -> dict[str, float]:
    return {
        key: _replace_nonfinite(value)
        for key, value in record.items()
        if isinstance(value, _OPTIONAL_NUMBER) and key not in _NON_METRIC_KEYS
    }


def _replace_nonfinite(value: float | None) -> float:
    if value is None or not math.isfinite(value):
        return math.nan
    return value
