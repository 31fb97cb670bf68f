"""Row-sparse gradients: a rule is applied to only the rows that a batch looked up."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from sketchax.errors import UserError
from sketchax.optimizers._core.operands import Operands, UpdateResult
from sketchax.optimizers._core.rule import Rule, describe_slot_arrays
from sketchax.optimizers._core.slots import compute_layout
from sketchax.optimizers._core.storage import Shape, get_compute_dtype
from sketchax.optimizers._core.views import View


class Rows(NamedTuple):
    """The gradient of some rows of a table.

    Attributes:
        indices: Row indices, of any shape. Duplicates are summed. An index outside the table, such as −1, is padding.
        values: The rows' gradients, of shape `indices.shape + table.shape[1:]`.
    """

    indices: Array
    values: Array


def look_up(table: Array, indices: Array) -> Array:
    """Gathers rows of a table, with the padding convention of `Rows`.

    Args:
        table: An array whose first axis indexes the rows.
        indices: Row indices, of any shape.

    Returns:
        An array of shape `indices.shape + table.shape[1:]`, with zeros for each index outside the table.
    """
    return table.at[indices].get(mode="fill", fill_value=0, wrap_negative_indices=False)


def supports_rows(rule: Rule, view: View, table_shape: Shape) -> bool:
    """Returns whether `rule` can update a table from `Rows`."""
    if rule.joint or view != View.create_identity(len(table_shape)):
        return False
    for slot in rule.slots(table_shape).values():
        if slot.shape is not None:
            return False
        if compute_layout(slot, table_shape, jnp.float32, rule.momentum_dtype).format.is_coarse:
            return False
    return True


def _flatten_rows(rows: Rows, table_shape: Shape) -> Rows:
    """Returns `rows` along one axis, with every padding index equal to the table's row count."""
    indices = jnp.asarray(rows.indices)
    values = jnp.asarray(rows.values)
    if not table_shape or values.shape != indices.shape + table_shape[1:]:
        raise UserError(
            f"Rows with indices of shape {indices.shape} and values of shape {values.shape} "
            f"do not fit a table of shape {table_shape}."
        )
    row_count = table_shape[0]
    indices = indices.ravel().astype(jnp.int32)
    values = values.reshape(indices.size, *table_shape[1:]).astype(get_compute_dtype(values.dtype))
    is_padding = (indices < 0) | (indices >= row_count)
    return Rows(jnp.where(is_padding, row_count, indices), values)


def sum_duplicate_rows(rows: Rows, table_shape: Shape, search_method: str) -> Rows:
    """Returns `rows` with unique indices. The entries that this frees become padding, with zero values."""
    indices, values = _flatten_rows(rows, table_shape)
    row_count = table_shape[0]
    sorted_indices = jnp.sort(indices)
    first_positions = jnp.searchsorted(sorted_indices, indices, method=search_method)
    sums = jnp.zeros_like(values)
    targets = jnp.where(indices < row_count, first_positions, indices.size)
    sums = sums.at[targets].add(values, mode="drop")
    previous_indices = jnp.concatenate([sorted_indices[:1] - 1, sorted_indices[:-1]])
    return Rows(jnp.where(sorted_indices == previous_indices, row_count, sorted_indices), sums)


def update_rows(
    update: Callable[[Operands], UpdateResult], table: Operands, rule: Rule, returns_delta: bool
) -> UpdateResult:
    """Gathers the rows at the unique `table.row_indices`, applies `update` to them, and scatters them back."""
    slots = rule.slots(table.w.shape)
    arrays = describe_slot_arrays(rule, table.w.shape, table.w.dtype)
    row_slot_names = {name for name, array in arrays.items() if 0 in array.axes}

    def gather_rows(array: Array) -> Array:
        return array.at[table.row_indices].get(mode="clip")

    def scatter_rows(array: Array, rows: Array) -> Array:
        return array.at[table.row_indices].set(rows, mode="drop")

    gathered = table._replace(
        w=gather_rows(table.w),
        slots={name: gather_rows(old) if name in row_slot_names else old for name, old in table.slots.items()},
        h=None if table.h is None else gather_rows(table.h),
    )
    result = update(gathered)
    for name, old in table.slots.items():
        if name in row_slot_names:
            result.slots[name] = scatter_rows(old, result.slots[name])
        elif name in slots and slots[name].merge_by_maximum:
            result.slots[name] = jnp.maximum(old, result.slots[name])
    base = jnp.zeros(table.w.shape, result.w.dtype) if returns_delta else table.w
    return result._replace(w=scatter_rows(base, result.w))
