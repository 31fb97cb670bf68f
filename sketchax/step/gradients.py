"""The whole gradient of a batch: dense or by rows, at once or in microbatches."""

from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from sketchax.optimizers import Rows, look_up
from sketchax.tasks import Batch, Task, Totals, Weights

ForwardResult = tuple[Totals, Weights]
"""The result of `Task.forward`: the batch's totals, and the new values of the task's statistics."""


def look_up_tables(task: Task, weights: Weights, batch: Batch, names: Collection[str] | None = None) -> Weights:
    """Replaces embedding tables by the rows that a batch reads.

    Args:
        task: Its `lookups` gives the ids for each table.
        weights: The task's weights.
        batch: The batch.
        names: The tables to replace, or None for all.

    Returns:
        The weights as the task's methods expect them.
    """
    weights = dict(weights)
    for name, ids in task.lookups(batch).items():
        if names is None or name in names:
            weights[name] = look_up(weights[name], ids)
    return weights


def compute_objective(
    task: Task, sparse_tables: Collection[str], scale: Array, weights: Weights, batch: Batch, key: Array
) -> tuple[Array, ForwardResult]:
    """Computes the value that training minimizes.

    Args:
        task: The task.
        sparse_tables: The tables that `weights` has already replaced by their rows.
        scale: Multiplies the summed loss.
        weights: The task's weights.
        batch: The batch.
        key: The key of the forward pass.

    Returns:
        The scaled sum of the loss and the auxiliary losses, and the result of `task.forward`.
    """
    weights = dict(weights)
    for name, ids in task.lookups(batch).items():
        if name not in sparse_tables:
            weights[name] = _look_up_dense(weights[name], ids)
    totals, statistics = task.forward(weights, batch, key)
    return scale * (totals.loss + totals.auxiliary), (totals, statistics)


def compute_gradient(
    task: Task, sparse_tables: Collection[str], scale: Array, weights: Weights, batch: Batch, key: Array
) -> tuple[Weights, ForwardResult]:
    """Differentiates `compute_objective`.

    Args:
        task: The task.
        sparse_tables: The tables whose gradients are `Rows`.
        scale: Multiplies the summed loss.
        weights: The task's weights, with whole tables.
        batch: The batch.
        key: The key of the forward pass.

    Returns:
        The gradient, and the result of `task.forward`.
    """
    weights = look_up_tables(task, weights, batch, sparse_tables)
    differentiate = jax.grad(compute_objective, argnums=3, has_aux=True)
    grads, forward_result = differentiate(task, sparse_tables, scale, weights, batch, key)
    for name in sparse_tables:
        grads[name] = Rows(task.lookups(batch)[name], grads[name])
    return grads, forward_result


def compute_loss_scale(batch: Batch) -> Array:
    """Returns the factor that converts the summed loss of `batch` to its mean per target."""
    count = batch["weights"].sum()
    return 1 / (count + (count == 0))


def sum_over_microbatches(function: Callable[[Batch, Array], Any], batch: Batch, key: Array, count: int) -> Any:
    """Applies a function to one microbatch at a time.

    Args:
        function: Maps a microbatch and a key to a tree.
        batch: The whole batch.
        key: Is split among the microbatches.
        count: The number of microbatches.

    Returns:
        The float32 sum of the results. `Rows` are stacked instead.
    """
    if count == 1:
        return function(batch, key)
    # Microbatch i takes examples i, i + count, ..., so that no example moves to another device.
    microbatches = jax.tree.map(lambda leaf: leaf.reshape(-1, count, *leaf.shape[1:]).swapaxes(0, 1), batch)
    function = jax.jit(function)  # It is then traced once, for both the shapes and the loop.
    first_microbatch = jax.tree.map(lambda leaf: leaf[0], microbatches)
    result_shapes = jax.eval_shape(function, first_microbatch, key)
    structure: Any
    shapes, structure = jax.tree.flatten(result_shapes, is_leaf=lambda node: isinstance(node, Rows))

    # Each leaf of the result is in either the carry or the stacked output, and is None in the other.
    def add_microbatch(sums: list, inputs: tuple[Batch, Array]) -> tuple[list, list]:
        leaves = structure.flatten_up_to(function(*inputs))
        new_sums: list[Any] = [None] * len(leaves)
        rows: list[Any] = [None] * len(leaves)
        for index, leaf in enumerate(leaves):
            if isinstance(leaf, Rows):
                rows[index] = leaf
            else:
                new_sums[index] = sums[index] + leaf.astype(jnp.float32)
        return new_sums, rows

    zeros = [None if isinstance(shape, Rows) else jnp.zeros(shape.shape, jnp.float32) for shape in shapes]
    sums, stacked_rows = lax.scan(add_microbatch, zeros, (microbatches, jax.random.split(key, count)))
    leaves = [rows if total is None else total for total, rows in zip(sums, stacked_rows, strict=True)]
    return jax.tree.unflatten(structure, leaves)


@jax.custom_vjp
def _look_up_dense(table: Array, ids: Array) -> Array:
    """`look_up`, with the table's gradient allocated last. XLA would keep its zeros through the backward pass."""
    return look_up(table, ids)


def _compute_table_gradient(residuals: tuple[Array, Array], d_rows: Array) -> tuple[Array, None]:
    table, ids = residuals
    zero, d_rows = lax.optimization_barrier((jnp.zeros((), d_rows.dtype), d_rows))
    d_table = jnp.full_like(table, zero).at[ids].add(d_rows, mode="drop", wrap_negative_indices=False)
    return d_table, None


_look_up_dense.defvjp(lambda table, ids: (look_up(table, ids), (table, ids)), _compute_table_gradient)
