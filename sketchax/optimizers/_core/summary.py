"""The table that `Optimizer.describe` returns."""

import math
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp

from sketchax.optimizers._core.initialization import describe_model_slots
from sketchax.optimizers._core.storage import Shape
from sketchax.optimizers._core.update import Assignment
from sketchax.optimizers._core.views import View


def format_assignments(weights: Mapping[str, Any], assignments: Mapping[str, Assignment]) -> str:
    """Returns a row for each weight: its shape, its rule, the shape that the rule sees, and its slots' bytes."""
    rows = [("weight", "shape", "rule", "as", "slot bytes")]
    for name, arrays in describe_model_slots(weights, assignments).items():
        shape = getattr(weights[name], "shape", ())
        rule_name = "frozen"
        view_text = ""
        if name in assignments:
            rule_name = type(assignments[name].rule).__name__
            view_text = _format_view(assignments[name].view, shape)
        byte_count = sum(math.prod(array.shape) * jnp.dtype(array.dtype).itemsize for array in arrays.values())
        rows.append((name, str(shape), rule_name, view_text, f"{byte_count:,}"))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    return "\n".join(lines)


def _format_view(view: View, weight_shape: Shape) -> str:
    text = " × ".join(map(str, view.get_rule_shape(weight_shape))) or "1"
    if view.batch_axes:
        return f"{view.count_layers(weight_shape)} of {text}"
    return text
