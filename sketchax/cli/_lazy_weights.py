"""Weights that stay in their checkpoint until they are used, so that an export holds one array at a time."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from sketchax.errors import UserError
from sketchax.tasks import Task
from sketchax.training.stored import StoredRun


@dataclasses.dataclass(frozen=True)
class _LazyArray:
    """An array that is read each time NumPy converts it, and is never cached."""

    shape: tuple[int, ...]
    dtype: Any
    read_array: Callable[[], Any]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return self.read_array()


def open_lazy_weights(stored: StoredRun, task: Task) -> Any:
    """Returns the tree of `stored.restore_best_weights(task)`, with a lazy array at each leaf."""
    assert stored.step is not None
    checkpoint = stored.checkpoints.verify(stored.step)
    field = "average" if stored.checkpoints.has("average") else "weights"
    remaining_leaves = dict(checkpoint.get_field_leaves(field))

    def create_lazy_array(path: jax.tree_util.KeyPath, expected: jax.ShapeDtypeStruct) -> _LazyArray:
        name = f"{field}.{jax.tree_util.keystr(path, simple=True, separator='.')}"
        leaf = remaining_leaves.pop(name, None)
        if leaf is None or leaf.shape != expected.shape:
            raise UserError(f"The checkpoint does not fit the model: {name} is {leaf or 'absent'} there.")
        return _LazyArray(leaf.shape, np.dtype(leaf.dtype), functools.partial(checkpoint.read, name))

    weights = jax.tree.map_with_path(create_lazy_array, jax.eval_shape(task.init, jax.random.key(0)))
    if remaining_leaves:
        raise UserError(f"The checkpoint does not fit the model, which has no {min(remaining_leaves)}.")
    return weights
