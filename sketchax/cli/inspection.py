"""Describes a run from its checkpoints alone. It writes nothing, and uses no device."""

import collections
import hashlib
import math
from collections.abc import Container, Sequence
from typing import Any

import numpy as np
from etils import epath

from sketchax.checkpoint import Checkpoint, CheckpointRemovedError, Checkpoints, CorruptCheckpointError
from sketchax.errors import UserError
from sketchax.storage import list_file_sizes, wrap_storage_errors

_CELL_FORMATS = {int: ",", float: ".3g"}


def inspect_run(directory: epath.Path, step: int | None = None) -> dict[str, Any]:
    """Verifies every checkpoint of a run, and describes one of them.

    Args:
        directory: The run directory.
        step: The checkpoint to describe. The default is the newest valid one.

    Returns:
        What `sketchax inspect --json` prints. Its "step" is None if there is no valid checkpoint to describe.
    """
    checkpoints = Checkpoints(directory, step=step)
    steps = checkpoints.steps
    if not steps or (step is not None and step not in steps):
        checkpoints.info()  # Raises the error that lists the available steps.
    description: dict[str, Any] = {"step": None}
    rows: list[dict[str, Any]] = []
    with wrap_storage_errors(f"Cannot read {directory}"):
        for candidate in reversed(steps):  # A live run removes its newest checkpoint last.
            is_requested = description["step"] is None and step in (None, candidate)
            row = _verify_checkpoint(checkpoints, candidate)
            if row is None:
                if is_requested:
                    raise CheckpointRemovedError(checkpoints.get_path(candidate))
                continue
            rows.insert(0, row)
            if is_requested and row["good"]:
                description = {"step": candidate} | _describe_checkpoint(directory, checkpoints.verify(candidate))
        quarantined = [{"name": path.name, "bytes": _count_bytes(path)} for path in checkpoints.quarantined_paths]
    return {"format_version": 1, "folder": str(directory), "checkpoints": rows, "set_aside": quarantined} | description


def _count_bytes(directory: epath.Path) -> int:
    return sum(list_file_sizes(directory).values())


def _verify_checkpoint(checkpoints: Checkpoints, step: int) -> dict[str, Any] | None:
    """Returns the size and the validity of a checkpoint, or None if a live run has just removed it."""
    fault = None
    try:
        byte_count = _count_bytes(checkpoints.get_path(step))
        checkpoints.verify(step)
    except CorruptCheckpointError as error:
        fault = error.fault
    except (UserError, CheckpointRemovedError, FileNotFoundError):
        if step in checkpoints.steps:
            raise
        return None
    return {"step": step, "bytes": byte_count, "good": fault is None, "fault": fault}


def _describe_checkpoint(directory: epath.Path, checkpoint: Checkpoint) -> dict[str, Any]:
    weights: dict[str, dict[str, Any]] = {}
    for name, leaf in checkpoint.get_field_leaves("weights").items():
        weights[name.partition(".")[2] or name] = {
            "dtype": leaf.dtype,
            "shape": list(leaf.shape),
            "bytes": leaf.nbytes,
            "slot_bytes": {},
            "sketches": {},
        }
    slot_bytes: collections.Counter[str] = collections.Counter()
    for name, leaf in checkpoint.get_field_leaves("slots").items():
        weight_name, slot_name = _split_slot_path(name.split(".")[1:], weights)
        slot_bytes[slot_name] += leaf.nbytes
        if weight_name is not None:
            weight = weights[weight_name]
            weight["slot_bytes"][slot_name] = leaf.nbytes
            if leaf.nbytes and len(leaf.shape) < len(weight["shape"]):
                weight["sketches"][slot_name] = _summarize_sketch(checkpoint.read(name))
    artifact_digests = checkpoint.info.get("artifacts", {})
    return {
        "skipped": int(checkpoint.read("skipped")) if "skipped" in checkpoint.leaves else 0,
        "changes": checkpoint.info.get("changes", []),
        "artifacts": {
            name: _get_artifact_status(directory / "artifacts" / name, digest)
            for name, digest in artifact_digests.items()
        },
        "parameters": sum(math.prod(weight["shape"]) for weight in weights.values()),
        "weight_bytes": sum(weight["bytes"] for weight in weights.values()),
        "average_bytes": sum(leaf.nbytes for leaf in checkpoint.get_field_leaves("average").values()),
        "state_bytes": slot_bytes.total(),
        "slot_bytes": dict(slot_bytes),
        "weights": weights,
    }


def _split_slot_path(parts: list[str], weight_names: Container[str]) -> tuple[str | None, str]:
    """Returns the longest weight name in a slot's path, and the rest. Optax's paths look like "0.mu.head.kernel"."""
    for length in range(len(parts), 0, -1):
        for start in range(len(parts) - length + 1):
            weight_name = ".".join(parts[start : start + length])
            if weight_name in weight_names:
                return weight_name, ".".join(parts[:start] + parts[start + length :])
    return None, ".".join(parts)


def _summarize_sketch(sketch: np.ndarray) -> dict[str, Any]:
    values = sketch.astype(np.float64)
    summary: dict[str, Any] = {"shape": list(values.shape)}
    for name, value in {"minimum": values.min(), "median": np.median(values), "maximum": values.max()}.items():
        summary[name] = float(value) if np.isfinite(value) else None
    summary["zeros"] = float(np.mean(values == 0))
    return summary


def _get_artifact_status(path: epath.Path, expected_digest: str) -> str:
    try:
        content = path.read_bytes()
    except FileNotFoundError:
        return "missing"
    return "good" if hashlib.sha256(content).hexdigest() == expected_digest else "changed"


def format_inspection(result: dict[str, Any]) -> str:
    """Returns the `result` of `inspect_run` as text tables."""
    sections = [f"Run directory: {result['folder']}", _format_checkpoint_table(result)]
    if result["step"] is not None:
        weights = result["weights"]
        sections += [
            _format_overview(result),
            _format_size_table(result),
            _format_weight_table(weights),
            _format_sketch_table(weights),
        ]
    return "\n\n".join(sections)


def _format_checkpoint_table(result: dict[str, Any]) -> str:
    rows = []
    for checkpoint in result["checkpoints"]:
        state = "good" if checkpoint["good"] else f"damaged: {checkpoint['fault']}"
        rows.append((str(checkpoint["step"]), checkpoint["bytes"], state))
    rows += [(checkpoint["name"], checkpoint["bytes"], "set aside") for checkpoint in result["set_aside"]]
    return _format_table(("checkpoint", "bytes", "state"), rows, "<><")


def _format_overview(result: dict[str, Any]) -> str:
    lines = ["Step {step}: {parameters:,} parameters. Steps skipped as not finite: {skipped:,}".format_map(result)]
    lines += ["Changed at step {step}: {name}: {old} -> {new}".format_map(change) for change in result["changes"]]
    lines += [f"Artifact {name}: {status}" for name, status in result["artifacts"].items()]
    return "\n".join(lines)


def _format_size_table(result: dict[str, Any]) -> str:
    sizes = {"weights": result["weight_bytes"]}
    if result["average_bytes"]:
        sizes["average"] = result["average_bytes"]
    sizes |= {f"slot {name}": size for name, size in result["slot_bytes"].items()}
    sizes["all slots"] = result["state_bytes"]
    parameter_count = max(result["parameters"], 1)
    rows = [(name, size, f"{size / parameter_count:.3f}") for name, size in sizes.items()]
    return _format_table(("part", "bytes", "per parameter"), rows, "<>>")


def _format_weight_table(weights: dict[str, Any]) -> str:
    rows = []
    for name, weight in weights.items():
        slot_bytes = weight["slot_bytes"]
        array_type = f"{weight['dtype']}{weight['shape']}"
        rows.append((name, array_type, weight["bytes"], sum(slot_bytes.values()), " ".join(slot_bytes)))
    return _format_table(("weight", "type", "bytes", "slot bytes", "slots"), rows, "<<>><")


def _format_sketch_table(weights: dict[str, Any]) -> str:
    rows = []
    for weight_name, weight in weights.items():
        for slot_name, sketch in weight["sketches"].items():
            statistics = (sketch["minimum"], sketch["median"], sketch["maximum"])
            rows.append((weight_name, slot_name, str(sketch["shape"]), *statistics, f"{sketch['zeros']:.1%}"))
    if not rows:
        return "No sketches: no slot has fewer axes than its weight."
    return _format_table(("weight", "sketch", "shape", "minimum", "median", "maximum", "zeros"), rows, "<<<>>>>")


def _format_table(header: Sequence[str], rows: Sequence[Sequence[Any]], alignments: str) -> str:
    """Aligns columns. `alignments` has a "<" or a ">" for each."""
    text_rows = [[_format_cell(value) for value in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*text_rows, strict=True)]
    specs = [f"{alignment}{width}" for alignment, width in zip(alignments, widths, strict=True)]
    return "\n".join("  ".join(map(format, row, specs)).rstrip() for row in text_rows)


def _format_cell(value: Any) -> str:
    if value is None:
        return "not finite"
    return format(value, _CELL_FORMATS.get(type(value), ""))
