"""Matmuls with bfloat16 operands and float32 results, in the layouts that reach XLA's fast CPU kernel."""

import functools
from pathlib import Path

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.layout import Layout, with_layout_constraint
from jax.typing import DTypeLike


@functools.cache
def has_bfloat16() -> bool:
    """Returns whether this CPU has instructions for bfloat16 matmuls, which XLA uses only on x86."""
    cpu_info = Path("/proc/cpuinfo")
    return cpu_info.exists() and b"avx512_bf16" in cpu_info.read_bytes()


def matmul(a: Array, b: Array, a_axis: int, b_axis: int) -> Array:
    """Multiplies two matrices, or two batches of them.

    Args:
        a: The left operand. The axes before its last two are a batch.
        b: The right operand.
        a_axis: The contracted axis of `a`: -1 or -2.
        b_axis: The contracted axis of `b`: -1 or -2.

    Returns:
        The float32 product.
    """
    if a.dtype != jnp.bfloat16:
        return _contract_axes(a, b, a_axis, b_axis)
    is_sharded = any(jax.typeof(operand).sharding.mesh.size > 1 for operand in (a, b))
    if is_sharded or not has_bfloat16():
        # The cast is exact, so the result is the same.
        return _contract_axes(a.astype(jnp.float32), b.astype(jnp.float32), a_axis, b_axis)
    return _bfloat16_matmul(a, b, a_axis, b_axis)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def apply_projections(x: Array, weights: tuple[Array, ...], dtype: DTypeLike, axis: int) -> tuple[Array, ...]:
    """Implements `models.matmul.apply_projections`, with a backward pass that also uses `matmul`."""
    return _projections_forward(x, weights, dtype, axis)[0]


def _projections_forward(x: Array, weights: tuple[Array, ...], dtype: DTypeLike, axis: int) -> tuple[tuple, tuple]:
    operand = x.astype(dtype)
    outputs = tuple(matmul(operand, weight.astype(dtype), -1, axis).astype(x.dtype) for weight in weights)
    return outputs, (operand, weights)


def _projections_backward(dtype: DTypeLike, axis: int, residuals: tuple, cotangents: tuple[Array, ...]) -> tuple:
    x, weights = residuals
    pairs = [(dy.astype(dtype), weight) for dy, weight in zip(cotangents, weights, strict=True)]
    output_axis = -3 - axis
    dx_terms = [matmul(dy, weight.astype(dtype), -1, output_axis) for dy, weight in pairs]
    dx = functools.reduce(jnp.add, dx_terms)
    d_weights = []
    for dy, weight in pairs:
        d_weight = matmul(x, dy, -2, -2) if axis == -2 else matmul(dy, x, -2, -2)
        d_weights.append(d_weight.astype(weight.dtype))
    return dx.astype(cotangents[0].dtype), tuple(d_weights)


apply_projections.defvjp(_projections_forward, _projections_backward)


@functools.partial(jax.jit, static_argnums=(2, 3))
def _bfloat16_matmul(a: Array, b: Array, a_axis: int, b_axis: int) -> Array:
    # The kernel takes row-major arrays and contracts the left operand's last axis. Given anything else, XLA
    # multiplies in float32 or fails.
    if a_axis == b_axis == -2:
        contracted_size, row_count = a.shape[-2:]
        # The cost of transposing `b` and the float32 result, against that of transposing `a`.
        swapped_cost = b.shape[-1] * (contracted_size + 2 * row_count)
        if swapped_cost < contracted_size * row_count:
            return _bfloat16_matmul(b, a, -2, -2).swapaxes(-1, -2)
    if a_axis == -2:
        a = _transpose_bits(a)
    product = _contract_axes(_force_row_major(a), _force_row_major(b), -1, b_axis)
    return _force_row_major(product)


def _contract_axes(a: Array, b: Array, a_axis: int, b_axis: int) -> Array:
    batch_axes = tuple(range(a.ndim - 2))
    contracted_axes = ((a.ndim + a_axis,), (b.ndim + b_axis,))
    return lax.dot_general(a, b, (contracted_axes, (batch_axes, batch_axes)), preferred_element_type=jnp.float32)


def _force_row_major(x: Array) -> Array:
    return with_layout_constraint(x, Layout(tuple(range(x.ndim))))


@jax.custom_jvp
def _transpose_bits(x: Array) -> Array:
    """Transposes the bits as integers, which XLA neither folds into the matmul nor converts to float32."""
    bits = lax.bitcast_convert_type(x, jnp.uint16)
    return lax.bitcast_convert_type(bits.swapaxes(-1, -2), x.dtype)


_transpose_bits.defjvps(lambda tangent, *_: tangent.swapaxes(-1, -2))
