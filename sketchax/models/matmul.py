"""Mixed-precision matmuls: operands in the compute dtype, accumulation in float32."""

import contextlib
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from sketchax.cpu import matmul as cpu_matmul
from sketchax.utils.mesh import create_partition_spec, is_training_mesh
from sketchax.utils.platform import get_compute_capability, get_target_platform


def get_operand_dtype(compute_dtype: str) -> DTypeLike:
    """Resolves `Config.compute_dtype`. "auto" is bfloat16 where the hardware multiplies it, and otherwise float32."""
    if compute_dtype != "auto":
        return jnp.dtype(compute_dtype)
    if get_target_platform() == "cpu":
        has_bfloat16 = cpu_matmul.has_bfloat16()
    else:
        capability = get_compute_capability()
        has_bfloat16 = capability is None or capability >= (8, 0)
    return jnp.dtype("bfloat16" if has_bfloat16 else "float32")


def get_activation_dtype(operand_dtype: DTypeLike) -> DTypeLike:
    """Returns the dtype between matmuls. A CPU has no other bfloat16 arithmetic, so there it is float32."""
    if get_target_platform() == "cpu":
        return jnp.float32
    return operand_dtype


def use_full_precision(dtype: DTypeLike) -> contextlib.AbstractContextManager:
    """Returns a context in which matmuls of `dtype` do not round. GPUs round float32 to TF32, and TPUs to bfloat16."""
    if dtype == jnp.float32:
        return jax.default_matmul_precision("highest")
    return contextlib.nullcontext()


def matmul(a: Array, b: Array, a_axis: int, b_axis: int, result_dtype: DTypeLike = jnp.float32) -> Array:
    """Multiplies two matrices, or two batches of them.

    Args:
        a: The left operand. The axes before its last two are a batch.
        b: The right operand.
        a_axis: The contracted axis of `a`: -1 or -2.
        b_axis: The contracted axis of `b`: -1 or -2.
        result_dtype: If the contracted axis is sharded, the partial sums are also exchanged in this dtype.

    Returns:
        The product.
    """
    if get_target_platform(a, b) == "cpu":
        return cpu_matmul.matmul(a, b, a_axis, b_axis).astype(result_dtype)
    a_subscripts = "ik" if a_axis == -1 else "ki"
    b_subscripts = "jk" if b_axis == -1 else "kj"
    with use_full_precision(a.dtype):
        return jnp.einsum(f"...{a_subscripts},...{b_subscripts}->...ij", a, b, preferred_element_type=result_dtype)


def apply_projections(x: Array, weights: tuple[Array, ...], dtype: DTypeLike, axis: int) -> tuple[Array, ...]:
    """Multiplies one input by several matrices.

    Args:
        x: (rows, features).
        weights: The matrices.
        dtype: The dtype of the matmuls' operands.
        axis: The contracted axis of each matrix: -2 for `x @ weight`, or -1 for `x @ weight.T`.

    Returns:
        The products, in the dtype of `x`.
    """
    if get_target_platform(x) == "cpu":
        return cpu_matmul.apply_projections(x, weights, dtype, axis)
    return tuple(matmul(x.astype(dtype), weight.astype(dtype), -1, axis, x.dtype) for weight in weights)


def apply_sharded_projections(
    x: Array, weights: Sequence[Array], logical_axes: Sequence[str | None], dtype: DTypeLike, in_remat: bool
) -> tuple[Array, ...]:
    """Computes `x @ weight` for several sharded matrices. The backward pass saves the shards, and gathers them again.

    Args:
        x: (rows, features).
        weights: The matrices.
        logical_axes: The logical axes of each matrix.
        dtype: The dtype of the matmuls' operands.
        in_remat: Whether an enclosing `jax.checkpoint` already discards the gathered matrices.

    Returns:
        The products, in the dtype of `x`.
    """

    def gather_and_project(x: Array, weights: Sequence[Array]) -> tuple[Array, ...]:
        gathered = tuple(gather_weight(weight, logical_axes, dtype) for weight in weights)
        return apply_projections(x, gathered, dtype, -2)

    if in_remat or not gathers_weights():
        return gather_and_project(x, weights)
    return jax.checkpoint(gather_and_project)(x, weights)


def add_bias(y: Array, bias: Array) -> Array:
    """Returns the matrix `y` with `bias` added to each row, in the dtype of `y`."""
    if get_target_platform(y) == "cpu":
        return y + bias.astype(y.dtype)
    return _add_bias(y, bias.astype(jnp.float32))


@jax.custom_vjp
def _add_bias(y: Array, bias: Array) -> Array:
    return y + bias.astype(y.dtype)


def _compute_bias_gradients(_: None, dy: Array) -> tuple[Array, Array]:
    # Fused with the producer of `dy`, the sum makes XLA write all of `dy` in float32.
    dy = lax.optimization_barrier(dy)
    return dy, dy.sum(0, dtype=jnp.float32)


_add_bias.defvjp(lambda y, bias: (_add_bias(y, bias), None), _compute_bias_gradients)


def gather_weight(weight: Array, logical_axes: Sequence[str | None], dtype: DTypeLike) -> Array:
    """All-gathers a weight over "fsdp" once for all its uses. Otherwise XLA gathers it again for each matmul.

    Args:
        weight: The sharded weight.
        logical_axes: Its logical axes.
        dtype: The dtype in which it is gathered, and in which its gradient is reduce-scattered.

    Returns:
        The gathered weight, or `weight` itself unless `gathers_weights()`.
    """
    if not gathers_weights():
        return weight
    mesh = jax.sharding.get_abstract_mesh()
    gathered_axes = [None if axis == "width" else axis for axis in logical_axes]
    sharded_spec = create_partition_spec(mesh, weight.shape, logical_axes)
    gathered_spec = create_partition_spec(mesh, weight.shape, gathered_axes)

    def all_gather(weight: Array) -> Array:
        sharded = lax.with_sharding_constraint(weight, sharded_spec)
        return lax.with_sharding_constraint(sharded, gathered_spec)

    def reduce_scatter(_: None, gradient: Array) -> tuple[Array]:
        return (lax.with_sharding_constraint(gradient, sharded_spec),)

    gather = jax.custom_vjp(all_gather)
    gather.defvjp(lambda weight: (all_gather(weight), None), reduce_scatter)
    return gather(weight.astype(dtype))


def gathers_weights() -> bool:
    """Returns whether traced code all-gathers each weight explicitly, as on accelerators with an "fsdp" axis."""
    mesh = jax.sharding.get_abstract_mesh()
    return is_training_mesh(mesh) and mesh.shape.get("fsdp", 1) > 1 and get_target_platform() != "cpu"
