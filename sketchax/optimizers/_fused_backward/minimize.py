"""A whole training step from a loss function."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from sketchax.errors import UserError
from sketchax.optimizers._core.operands import StatSums
from sketchax.optimizers._core.rows import Rows, look_up
from sketchax.optimizers._core.sharding import count_devices
from sketchax.optimizers._core.trees import WeightTree, check_keys
from sketchax.optimizers._core.update import TreeOptimizer, Updater, compute_stats
from sketchax.optimizers._fused_backward.backward import StagedLoss
from sketchax.optimizers._fused_backward.state import BackwardState

LossFunction = Callable[[dict[str, Array]], tuple[Array, Any]]


class WholeGradientWarning(UserWarning):
    """`minimize` cannot update some weights inside the backward pass. The result is correct, but takes more memory."""


def run_train_step(
    optimizer: TreeOptimizer,
    loss_fn: Callable[..., Any],
    has_aux: bool,
    lookups: Callable[..., Mapping[str, Array]] | None,
    skip_nonfinite: bool,
    /,
    step: ArrayLike,
    weights: Any,
    slots: Any,
    opt_params: Any,
    *args: Any,
    **kwargs: Any,
) -> tuple[Any, Any, Any, dict[str, Array]]:
    """Takes one step. `Optimizer.minimize` binds the positional-only arguments, and documents all of them."""
    tree = WeightTree(weights)
    row_indices = dict(lookups(*args, **kwargs)) if lookups else {}
    updater = optimizer._create_updater(tree, step, opt_params)
    check_keys("The tree of weights", row_indices, tree.arrays)
    loss_inputs = {name: look_up(w, row_indices[name]) if name in row_indices else w for name, w in tree.arrays.items()}
    trained = {name: loss_inputs[name] for name in updater.assignments if hasattr(loss_inputs[name], "dtype")}

    def compute_loss(trained: dict[str, Array]) -> tuple[Array, Any]:
        result = loss_fn(tree.unflatten_weights(loss_inputs | trained), *args, **kwargs)
        loss, aux = result if has_aux else (result, None)
        if getattr(loss, "shape", None) != ():
            raise UserError("The loss must be a scalar. To return more, return (loss, aux) and set has_aux=True.")
        return loss, aux

    def apply_gradients(
        grads: dict[str, Array], state: BackwardState, layer: Array | None, **options: Any
    ) -> tuple[BackwardState, StatSums]:
        sparse_grads = {name: Rows(indices, grads[name]) for name, indices in row_indices.items() if name in grads}
        is_finite = state.is_finite
        new_weights, new_slots, stat_sums = updater.update_weights(
            grads | sparse_grads, state.weights, state.slots, layer=layer, only_if=is_finite, **options
        )
        if is_finite is not None:
            is_finite = is_finite & jnp.isfinite(compute_stats(stat_sums)["gradient_norm"])
        return BackwardState(state.weights | new_weights, state.slots | new_slots, is_finite), stat_sums

    state = BackwardState(tree.arrays, tree.flatten_slots(slots), jnp.bool_(True) if skip_nonfinite else None)
    if reason := optimizer.whole_gradient_reason:
        message = f"Taking the ordinary step, which holds the whole gradient, because of {reason}."
        warnings.warn(message, WholeGradientWarning, stacklevel=2)
        (loss, aux), grads = jax.value_and_grad(compute_loss, has_aux=True)(trained)
        if optimizer.curvature_source and row_indices:
            raise UserError("An optimizer that uses curvature takes no `lookups`.")
        curvature, _ = optimizer._resolve_curvature(updater.step, trained, lambda w: compute_loss(w)[0], None, loss)
        state, stat_sums = apply_gradients(grads, state.check_loss(loss), None, curvature=curvature, loss=loss)
    else:
        staged_loss = _stage_loss(compute_loss, trained, updater)
        (loss, aux), state, stat_sums = staged_loss.run_step(state, apply_gradients)

    new_weights = tree.unflatten_weights(state.weights)
    new_slots = tree.unflatten_slots(state.slots, slots)
    return new_weights, new_slots, (loss, aux) if has_aux else loss, compute_stats(stat_sums)


def _stage_loss(compute_loss: LossFunction, trained: dict[str, Array], updater: Updater) -> StagedLoss:
    """Cuts the loss into stages, and warns of each stack that cannot be updated a layer at a time."""
    stacked_names = set()
    distributed_names = set()
    for name, w in trained.items():
        assignment = updater.assignments[name]
        if not assignment.is_stacked:
            continue
        if assignment.rule.distributes_layers and count_devices(w) > 1:
            # The devices update different layers in parallel, and each holds only its shard of the gradient.
            distributed_names.add(name)
        else:
            stacked_names.add(name)
    staged_loss = StagedLoss(compute_loss, trained, stacked_names, updater.backend)

    names_by_reason: dict[str, list[str]] = {}
    for name, reason in sorted(staged_loss.whole_gradient_reasons.items()):
        if name not in distributed_names:
            names_by_reason.setdefault(reason, []).append(name)
    for reason, names in names_by_reason.items():
        subject = repr(names[0])
        if len(names) > 1:
            subject += f" and {len(names) - 1} more"
        warnings.warn(f"Holding the whole gradient of {subject}: {reason}.", WholeGradientWarning, stacklevel=3)
    return staged_loss
