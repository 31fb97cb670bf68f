"""Estimates of the diagonal of the curvature of a batch's summed loss."""

import jax
import jax.numpy as jnp
from jax import Array

from sketchax.models.attention import disable_fused_attention
from sketchax.optimizers import hessian_diagonal
from sketchax.step.gradients import look_up_tables
from sketchax.step.state import cast_to_float32
from sketchax.tasks import Batch, Task, Weights

_NOISE_STREAM = 0xC0FFEE  # Makes the probe independent of the dropout masks.


def estimate_diagonal(source: str, task: Task, weights: Weights, batch: Batch, key: Array) -> Weights:
    """Estimates the diagonal of the Hessian of a batch's summed loss.

    Args:
        source: "gauss_newton", "hutchinson" or "exact".
        task: The task.
        weights: The point at which to evaluate it.
        batch: The batch.
        key: The key of the forward pass.

    Returns:
        A float32 tree in the shapes of `weights`.
    """
    weights = cast_to_float32(weights)
    noise_key = jax.random.fold_in(key, _NOISE_STREAM)

    def compute_outputs(weights: Weights) -> Array:
        return task.outputs(look_up_tables(task, weights, batch), batch, key)

    def compute_loss(weights: Weights) -> Array:
        return task.score(compute_outputs(weights), batch).loss

    if source == "gauss_newton":
        outputs, pull_back = jax.vjp(compute_outputs, weights)
        signs = jax.random.rademacher(noise_key, outputs.shape, outputs.dtype)
        (probe_gradient,) = pull_back(task.compute_hessian_probe(outputs, batch, signs))
        return jax.tree.map(jnp.square, probe_gradient)
    with disable_fused_attention():
        return hessian_diagonal(compute_loss, weights, noise_key, exact=source == "exact")
