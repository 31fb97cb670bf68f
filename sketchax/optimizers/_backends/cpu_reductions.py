"""Reductions that XLA on the CPU vectorizes, and fuses with the arithmetic that computes their operand.

XLA writes the operand of an ordinary reduction to memory first. It does not for a reduction of integers over
a short axis, nor for one with two results. So floats are reduced here as their bits.
"""

from collections.abc import Iterator

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from sketchax.optimizers._core.executor import Reduction

_FOLD_LENGTH = 16
_INT32_MIN = -(2**31)


def _bitcast_to_int(x: Array) -> Array:
    return lax.bitcast_convert_type(x, jnp.int32)


def _bitcast_to_float(bits: Array) -> Array:
    return lax.bitcast_convert_type(bits, jnp.float32)


def _flip_negative_bits(bits: Array) -> Array:
    """Maps the bits of floats to integers that sort in the same order. It is its own inverse."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


def compute_row_maxima(x: Array, is_signed: bool = True) -> Array:
    """Returns the maximum of float32 values along the last axis, which is kept at size 1."""

    def merge_extremes(first: tuple[Array, Array], second: tuple[Array, Array]) -> tuple[Array, Array]:
        return lax.max(first[0], second[0]), lax.min(first[1], second[1])

    keys = _bitcast_to_int(x)
    if is_signed:  # Non-negative floats already sort as their bits do.
        keys = _flip_negative_bits(keys)
    initial = jnp.int32(_INT32_MIN)
    # The second result changes no value. It is there so that XLA fuses the reduction.
    maxima, minima = lax.reduce((keys, keys), (initial, initial), merge_extremes, (x.ndim - 1,))
    maxima = jnp.maximum(maxima, minima)
    if is_signed:
        maxima = _flip_negative_bits(maxima)
    return _bitcast_to_float(maxima)[..., None]


def _fold_axis(reduction: Reduction, x: Array, axis: int) -> Array:
    def merge_bits(first: Array, second: Array) -> Array:
        return _bitcast_to_int(reduction.merge(_bitcast_to_float(first), _bitcast_to_float(second)))

    identity = np.float32(reduction.identity).view(np.int32)
    return _bitcast_to_float(lax.reduce(_bitcast_to_int(x), identity, merge_bits, (axis,)))


def reduce_in_chunks(reduction: Reduction, x: Array, axes: tuple[int, ...], chunk_count: int) -> Iterator[Array]:
    """Yields partial results for float32 `x`, to be merged. Each needs a temporary of a sixteenth of its chunk.

    `x` must not be sharded, because slicing would move it between devices.
    """

    def rank_axis(axis: int) -> tuple[bool, int]:
        is_long_leading_axis = x.shape[axis] >= _FOLD_LENGTH * chunk_count and axis < x.ndim - 1
        return is_long_leading_axis, x.shape[axis]

    axis = max(axes, key=rank_axis)
    length = x.shape[axis]
    max_fold_count = -(-length // (chunk_count * _FOLD_LENGTH))
    start = 0
    while start < length:
        fold_length = min(_FOLD_LENGTH, length - start)
        fold_count = min(max_fold_count, (length - start) // fold_length)
        end = start + fold_length * fold_count
        chunk = lax.slice_in_dim(x, start, end, axis=axis)
        chunk = chunk.reshape(*x.shape[:axis], fold_length, fold_count, *x.shape[axis + 1 :])
        yield reduction.reduce(_fold_axis(reduction, chunk, axis), axes)
        start = end
