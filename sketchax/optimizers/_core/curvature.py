"""Estimates of the Hessian's diagonal, and limits on the steps that are computed from one."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from sketchax.errors import UserError
from sketchax.optimizers._core.storage import get_compute_dtype

_MAX_EXACT_PARAMETERS = 20_000  # The exact diagonal costs a Hessian-vector product per parameter in every step.
_DAMPING = 0.3
_MAX_LOSS_FRACTION = 0.5


def hessian_diagonal(loss_fn: Callable[[Any], Array], weights: Any, key: Array, exact: bool = False) -> Any:
    """Computes the diagonal of the Hessian H, by default as Hutchinson's estimate z ⊙ H z for random signs z.

    Args:
        loss_fn: Maps the weights to a scalar.
        weights: A tree of arrays.
        key: The random key for z.
        exact: Takes one Hessian-vector product per parameter instead, for up to 20,000 parameters.

    Returns:
        A tree like `weights`, in float32 or wider.
    """
    dtypes = jax.tree.map(jnp.result_type, weights)
    weights = jax.tree.map(lambda w, dtype: jnp.asarray(w, get_compute_dtype(dtype)), weights, dtypes)

    def compute_loss(weights: Any) -> Array:
        return loss_fn(jax.tree.map(jnp.astype, weights, dtypes))

    # The Hessian is symmetric, so the gradient's VJP multiplies by it.
    _, gradient_vjp = jax.vjp(jax.grad(compute_loss), weights)

    def multiply_by_hessian(vector: Any) -> Any:
        return gradient_vjp(vector)[0]

    if exact:
        return _compute_exact_diagonal(multiply_by_hessian, weights)
    leaves, structure = jax.tree.flatten(weights)
    sign_leaves = []
    for leaf_key, w in zip(jax.random.split(key, len(leaves)), leaves, strict=True):
        sign_leaves.append(jnp.zeros_like(w) + jax.random.rademacher(leaf_key, w.shape, w.dtype))
    signs = jax.tree.unflatten(structure, sign_leaves)
    return jax.tree.map(jnp.multiply, signs, multiply_by_hessian(signs))


def _compute_exact_diagonal(multiply_by_hessian: Callable[[Any], Any], weights: Any) -> Any:
    flat, unflatten = ravel_pytree(weights)
    if flat.size > _MAX_EXACT_PARAMETERS:
        raise UserError(
            f"The exact curvature takes a pass for each parameter, so it is limited to {_MAX_EXACT_PARAMETERS:,}, and "
            f"this model has {flat.size:,}. Use 'gauss_newton' or 'hutchinson'."
        )

    def compute_entry(index: Array) -> Array:
        unit_vector = unflatten(jax.nn.one_hot(index, flat.size, dtype=flat.dtype))
        column, _ = ravel_pytree(multiply_by_hessian(unit_vector))
        return column[index]

    return unflatten(lax.map(compute_entry, jnp.arange(flat.size), batch_size=32))


def damp_curvature(h: Array, is_stacked: bool) -> Array:
    """Adds a fraction of each layer's mean to |h|. An inactive unit has no curvature, and so an unbounded rate."""
    magnitude = jnp.abs(h).astype(get_compute_dtype(h.dtype))
    layer_axes = tuple(range(int(is_stacked), h.ndim))
    return magnitude + _DAMPING * magnitude.mean(layer_axes, keepdims=True)


def compute_step_fraction(predicted_decrease: Array, loss: Array) -> Array:
    """Returns the fraction to take of a step that would, to first order, lower `loss` by `predicted_decrease`.

    A diagonal ignores the interactions between weights, so its step is far too long when their gradients correlate.
    """
    max_decrease = _MAX_LOSS_FRACTION * jnp.abs(loss).astype(jnp.float32)
    fraction = max_decrease / jnp.maximum(predicted_decrease, max_decrease + 1e-30)
    return jnp.nan_to_num(fraction)  # It is NaN in a skipped step.
