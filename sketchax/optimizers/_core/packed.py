"""Momentum in 4 or 2 bits an element, scaled only by a row and column sketch."""

import math
from collections.abc import Mapping

import jax.numpy as jnp
from jax import Array, lax

from sketchax.optimizers._core.executor import SUM, Executor, Reduction
from sketchax.optimizers._core.storage import Axes, Shape, SlotArray, StorageFormat, draw_uniform

_MAX_MAGNITUDE = 2.0**50  # Sums of squares stay finite in float32.
# A byte's fields are disjoint, so their sum is their bitwise or. Not every platform can reduce by or across devices.
_UNION = Reduction(0, lambda x, axes: jnp.expand_dims(lax.reduce_sum(x, axes), axes), jnp.add)


def _count_row_axes(shape: Shape) -> int:
    """Returns how many leading axes index the rows, so that the sketch is smallest. The others index the columns."""
    return min(range(1, len(shape)), key=lambda count: math.prod(shape[:count]) + math.prod(shape[count:]))


def _select_packed_axis(shape: Shape) -> int:
    """Returns the axis whose adjacent codes share a byte: the first that divides most evenly into bytes and shards."""
    return max(range(len(shape)), key=lambda axis: (math.gcd(shape[axis], 128), min(shape[axis], 128)))


def _invert_positive(x: Array) -> Array:
    return jnp.where(x > 0, 1 / x, 0)


class PackedFormat(StorageFormat):
    """Signed codes, several to a byte. A code q represents q times its row's scale times its column's.

    A row's scale is its root mean square. With u the magnitudes divided by those, a column's largest code represents
    `clip_factor` · Σu² / Σu, which ignores zeros and follows a heavy tail. Larger values are clipped.

    The levels include zero, and a value rounds up from a random threshold between two of them, so a code can always
    change. The threshold is (1 + r^`dither_power`) / 2, for r uniform in ±1. A power of 1 is unbiased. Higher odd
    powers approach rounding to the nearest level, whose error is half as large, which with three levels matters more
    than its bias. The scales are never fitted to the codes, which would move one element's clipping error onto the
    others. A `clip_factor` much above those in use lets rounding noise inflate the scales and dominate the momentum.
    """

    is_coarse = True

    def __init__(self, bits: int, clip_factor: float, dither_power: int) -> None:
        self._bits = bits
        self._codes_per_byte = 8 // bits
        self._max_code = 2 ** (bits - 1) - 1
        self._clip_factor = clip_factor
        self._dither_power = dither_power

    def supports_shape(self, shape: Shape) -> bool:
        return sum(size > 1 for size in shape) >= 2  # The sketch of a single row is as large as the row.

    def describe_arrays(self, shape: Shape, axes: Axes) -> dict[str, SlotArray]:
        row_rank = _count_row_axes(shape)
        axis = _select_packed_axis(shape)
        byte_count = -(-shape[axis] // self._codes_per_byte)
        return {
            "": SlotArray((*shape[:axis], byte_count, *shape[axis + 1 :]), jnp.uint8, axes),
            "_rows": SlotArray(shape[:row_rank], jnp.float32, axes[:row_rank]),
            "_columns": SlotArray(shape[row_rank:], jnp.float32, axes[row_rank:]),
        }

    def encode(self, value: Array, seed: Array, executor: Executor) -> dict[str, Array]:
        if executor.is_joint:  # Each weight has a sketch of its own.
            executor = Executor()
        shape = value.shape
        row_rank = _count_row_axes(shape)
        axes = tuple(range(value.ndim))
        value = jnp.clip(value, -_MAX_MAGNITUDE, _MAX_MAGNITUDE).astype(jnp.float32)

        row_squares = executor.reduce_axes(SUM, value * value, axes[row_rank:])
        row_scales = executor.compute_once(jnp.sqrt(row_squares / math.prod(shape[row_rank:])))
        u = value * executor.compute_once(_invert_positive(row_scales))
        square_sums, magnitude_sums = executor.sum_pair(u * u, jnp.abs(u), axes[:row_rank])
        column_scales = self._clip_factor / self._max_code * square_sums * _invert_positive(magnitude_sums)
        column_scales = executor.compute_once(column_scales)
        level = u * executor.compute_once(_invert_positive(column_scales))

        # Rounding the magnitude down after adding less than 1 keeps a negligible value at zero for any random bits.
        dither = (1 + (2 * draw_uniform(seed, shape) - 1) ** self._dither_power) / 2
        magnitude = jnp.minimum(jnp.floor(jnp.abs(level) + dither), self._max_code)
        codes = jnp.where(level < 0, -magnitude, magnitude).astype(jnp.int32)
        return {
            "": self._pack_codes(codes, executor),
            "_rows": row_scales.reshape(shape[:row_rank]),
            "_columns": column_scales.reshape(shape[row_rank:]),
        }

    def decode(self, arrays: Mapping[str, Array], shape: Shape) -> Array:
        row_rank = _count_row_axes(shape)
        row_scales = jnp.expand_dims(arrays["_rows"], range(row_rank, len(shape)))
        column_scales = jnp.expand_dims(arrays["_columns"], range(row_rank))
        codes = self._unpack_codes(arrays[""], shape)
        return codes.astype(jnp.float32) * column_scales * row_scales

    def _compute_shifts(self, axis: int, rank: int) -> Array:
        """Returns the lowest bit of each code of a byte, along a new axis after `axis`."""
        shape = [1] * (rank + 1)
        shape[axis + 1] = -1
        shifts = self._bits * jnp.arange(self._codes_per_byte, dtype=jnp.int32)
        return shifts.reshape(shape)

    def _pack_codes(self, codes: Array, executor: Executor) -> Array:
        shape = codes.shape
        axis = _select_packed_axis(shape)
        widths = [(0, 0)] * len(shape)
        widths[axis] = (0, -shape[axis] % self._codes_per_byte)
        fields = jnp.pad(codes & (2**self._bits - 1), widths)
        fields = fields.reshape(*shape[:axis], -1, self._codes_per_byte, *shape[axis + 1 :])
        fields = (fields << self._compute_shifts(axis, len(shape))).astype(jnp.uint8)
        return executor.pack_fields(_UNION, fields, axis + 1).squeeze(axis + 1)

    def _unpack_codes(self, packed: Array, shape: Shape) -> Array:
        axis = _select_packed_axis(shape)
        unused_bits = 32 - self._bits
        words = jnp.expand_dims(packed.astype(jnp.int32), axis + 1)
        # The arithmetic shift back extends each code's sign.
        codes = words << (unused_bits - self._compute_shifts(axis, len(shape))) >> unused_bits
        codes = codes.reshape(*shape[:axis], -1, *shape[axis + 1 :])
        return codes[tuple(slice(size) for size in shape)]
