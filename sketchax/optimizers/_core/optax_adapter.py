"""A Sketchax optimizer as an Optax transformation."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from sketchax.errors import UserError
from sketchax.optimizers._core.rows import Rows
from sketchax.optimizers._core.rule import Hyperparameter
from sketchax.optimizers._core.tensor import MISSING_WEIGHTS_MESSAGE
from sketchax.optimizers._core.trees import WeightTree
from sketchax.optimizers._core.update import TreeOptimizer


class SketchaxState(NamedTuple):
    """The Optax state of a Sketchax optimizer."""

    step: Array
    slots: Any


def create_transformation(
    optimizer: TreeOptimizer, overrides: Mapping[str, Hyperparameter]
) -> optax.GradientTransformationExtraArgs:
    """Wraps `optimizer`. Each update has its weight's dtype.

    A 16-bit update leads to the stochastically rounded new weight, so any library's addition keeps small steps.
    """

    def init_state(params: Any) -> SketchaxState:
        step = jnp.zeros((), jnp.int32)
        slots, _ = optimizer.tree_init(params)
        return SketchaxState(step, slots)

    def compute_updates(
        updates: Any,
        state: Any,
        params: Any = None,
        *,
        curvature: Any = None,
        value: Array | None = None,
        value_fn: Callable[[Any], Array] | None = None,
        **_: Any,
    ) -> tuple[Any, SketchaxState]:
        has_weight = params is not None
        if not has_weight and _needs_weights(updates):
            raise UserError(MISSING_WEIGHTS_MESSAGE)
        if optimizer.curvature_source and curvature is None and (value_fn is None or not has_weight):
            raise UserError("vSGD needs `curvature`, or the loss function: update(..., params, value_fn=loss_fn).")
        curvature, value = optimizer._resolve_curvature(state.step, params, value_fn, curvature, value)

        tree = WeightTree(params if has_weight else jax.tree.map(jnp.zeros_like, updates))
        updater = optimizer._create_updater(tree, state.step, overrides, returns_delta=True, has_weight=has_weight)
        old_slots = tree.flatten_slots(state.slots)
        if curvature is not None:
            curvature = tree.flatten_tree(curvature)
        deltas, new_slots, _sums = updater.update_weights(
            tree.flatten_tree(updates), tree.arrays, old_slots, curvature=curvature, loss=value
        )
        for name, leaf in tree.arrays.items():
            if name not in deltas:
                deltas[name] = _create_zero_delta(leaf)
        next_step = jnp.asarray(optax.safe_increment(state.step))
        slots = tree.unflatten_slots(old_slots | new_slots, state.slots)
        return tree.unflatten_weights(deltas), SketchaxState(next_step, slots)

    return optax.GradientTransformationExtraArgs(init_state, compute_updates)


def _needs_weights(grads: Any) -> bool:
    """Returns whether a gradient is `Rows`, which lacks the table's shape, or has 16 bits, and so must be rounded."""
    leaves = jax.tree.leaves(grads, is_leaf=lambda g: isinstance(g, Rows))
    return any(isinstance(g, Rows) or jnp.result_type(g).itemsize == 2 for g in leaves)


def _create_zero_delta(leaf: Any) -> Any:
    return jnp.zeros_like(leaf) if hasattr(leaf, "dtype") else None
