"""Low-precision storage under float32 arithmetic: stochastic rounding, and the float and int8 formats of a slot.

Rounding is unbiased, so an update too small for the format still moves the value on average. The random bits are a hash
of the step, so they need no key and are the same after a resume.
"""

import abc
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from sketchax.optimizers._core.executor import Executor
from sketchax.utils.hashing import generate_random_bits

Shape = tuple[int, ...]
Axes = tuple[int | None, ...]

BLOCK_SIZE = 32
"""The number of adjacent elements along the last axis that share one int8 scale."""

AVOID_BITCASTS = jax.make_user_context(False)
"""Set while tracing the in-place update of a slice of a stack. It is part of the key of every jit cache."""

_FLOAT32_NAN_BITS = 0x7FC00000


def get_compute_dtype(dtype: DTypeLike) -> DTypeLike:
    """Returns the dtype of the arithmetic and the accumulators for weights of `dtype`."""
    return jnp.float64 if dtype == jnp.float64 else jnp.float32


def draw_uniform(seed: Array, shape: Shape) -> Array:
    """Returns random float32 values in [0, 1)."""
    return generate_random_bits(seed, shape).astype(jnp.int32).astype(jnp.float32) / 65536


def _truncate_to_bfloat16(x: Array, increment: ArrayLike) -> Array:
    """Adds `increment` to the 16 bits of a float32 that bfloat16 lacks, then drops them."""
    bits = lax.bitcast_convert_type(x.astype(jnp.float32), jnp.uint32)
    bits = jnp.where(jnp.isnan(x), jnp.uint32(_FLOAT32_NAN_BITS), bits + increment)
    return lax.bitcast_convert_type((bits >> 16).astype(jnp.uint16), jnp.bfloat16)


def _truncate_without_bitcasts(x: Array, increment: Array) -> Array:
    """Equals `_truncate_to_bfloat16` for magnitudes of at least 2⁻¹¹⁹.

    A bitcast keeps XLA from updating a slice of a stack in place.
    """
    magnitude = jnp.abs(x)
    power = jnp.minimum(lax.reduce_precision(magnitude, exponent_bits=8, mantissa_bits=0), 2.0**127)
    power = jnp.where(power > magnitude, power / 2, power)
    spacing = jnp.maximum(power * 2.0**-7, 2.0**-126)
    quotient = magnitude / spacing
    lower = jnp.floor(quotient)
    rounds_up = (quotient - lower) * 2**16 + increment >= 2**16
    rounded = (lower + rounds_up) * spacing
    return jnp.where(x < 0, -rounded, rounded).astype(jnp.bfloat16)


def round_to(x: Array, dtype: DTypeLike, seed: Array) -> Array:
    """Casts `x` for storage, stochastically if `dtype` has 16 bits."""
    if dtype == jnp.bfloat16:
        increment = generate_random_bits(seed, x.shape)
        if AVOID_BITCASTS.value:
            return _truncate_without_bitcasts(x, increment)
        return _truncate_to_bfloat16(x, increment)
    if dtype == jnp.float16:
        exponent = jnp.maximum(jnp.frexp(x)[1] - 11, -24)
        spacing = jnp.ldexp(1.0, exponent).astype(x.dtype)
        lower = jnp.floor(x / spacing)
        rounds_up = draw_uniform(seed, x.shape) < x / spacing - lower
        x = (lower + rounds_up) * spacing
    return x.astype(dtype)


def apply_delta(w: Array, delta: Array, seed: Array, returns_delta: bool = False) -> Array:
    """Returns `w + delta` rounded to the dtype of `w`, or with `returns_delta`, the rounded difference from `w`."""
    compute_dtype = get_compute_dtype(w.dtype)
    if returns_delta and w.dtype == compute_dtype:
        return jnp.broadcast_to(delta, w.shape).astype(w.dtype)
    new_w = round_to(w.astype(compute_dtype) + delta, w.dtype, seed)
    if returns_delta:
        return new_w - w
    return new_w


class SlotArray(NamedTuple):
    """One stored array of a slot. `axes` holds, for each of its axes, the weight's axis that it follows, or None."""

    shape: Shape
    dtype: DTypeLike
    axes: Axes


class StorageFormat(abc.ABC):
    """Stores a slot as one or more arrays, each under the slot's name plus a suffix. Arrays of zeros decode to zero.

    Attributes:
        is_coarse: The rounding error is as large as a typical value, and the rows share their column scales.
    """

    is_coarse = False

    def supports_shape(self, shape: Shape) -> bool:
        """Returns whether a slot of `shape` is worth quantizing. A vector is too small."""
        return len(shape) >= 2

    @abc.abstractmethod
    def describe_arrays(self, shape: Shape, axes: Axes) -> dict[str, SlotArray]:
        """Returns the arrays for a slot of `shape`, by suffix. The largest has the suffix ""."""

    @abc.abstractmethod
    def encode(self, value: Array, seed: Array, executor: Executor) -> dict[str, Array]:
        """Returns the arrays that represent `value`."""

    @abc.abstractmethod
    def decode(self, arrays: Mapping[str, Array], shape: Shape) -> Array:
        """Returns the value that `arrays` represent."""


class FloatFormat(StorageFormat):
    """One array of a floating-point dtype."""

    def __init__(self, dtype: DTypeLike) -> None:
        self._dtype = dtype

    def describe_arrays(self, shape: Shape, axes: Axes) -> dict[str, SlotArray]:
        return {"": SlotArray(shape, self._dtype, axes)}

    def encode(self, value: Array, seed: Array, executor: Executor) -> dict[str, Array]:
        return {"": round_to(value, self._dtype, seed)}

    def decode(self, arrays: Mapping[str, Array], shape: Shape) -> Array:
        return arrays[""]


def _get_scale_shape(shape: Shape) -> Shape:
    block_count = -(-shape[-1] // BLOCK_SIZE)
    return (*shape[:-1], block_count)


def split_into_blocks(x: Array, padding: float = 0.0) -> Array:
    """Splits the last axis into blocks, and fills the last block with `padding`."""
    widths = [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % BLOCK_SIZE)]
    padded = jnp.pad(x, widths, constant_values=padding)
    return padded.reshape(*_get_scale_shape(x.shape), BLOCK_SIZE)


def _expand_blocks(per_block: Array, shape: Shape) -> Array:
    """Repeats each block's value for its elements."""
    return jnp.repeat(per_block, BLOCK_SIZE, axis=-1)[..., : shape[-1]]


def _round_up_to_bfloat16(x: Array) -> Array:
    return _truncate_to_bfloat16(x, jnp.uint32(0xFFFF))


class Int8Format(StorageFormat):
    """Blocks of 32 along the last axis share a bfloat16 scale. A code q represents q·|q| / 127² times the scale."""

    _MAX_LEVEL = 127.0**2
    _MIN_RMS = 16  # In units of the value of code 1. At this limit, the rounding noise is about as large as the signal.

    def describe_arrays(self, shape: Shape, axes: Axes) -> dict[str, SlotArray]:
        return {
            "": SlotArray(shape, jnp.int8, axes),
            "_scale": SlotArray(_get_scale_shape(shape), jnp.bfloat16, axes),
        }

    def encode(self, value: Array, seed: Array, executor: Executor) -> dict[str, Array]:
        magnitude = jnp.abs(value).astype(jnp.float32)
        # The scale is rounded up, so that no element is clipped.
        scale = executor.compute_block_scales(split_into_blocks(magnitude), _round_up_to_bfloat16)
        divisor = jnp.maximum(scale.astype(jnp.float32), jnp.finfo(jnp.float32).tiny)
        level = magnitude / _expand_blocks(divisor, value.shape) * self._MAX_LEVEL
        lower = jnp.floor(jnp.sqrt(level))
        rounds_up = draw_uniform(seed, value.shape) * (2 * lower + 1) < level - lower * lower
        codes = jnp.where(rounds_up, lower + 1, lower)
        codes = jnp.where(value < 0, -codes, codes)
        return {"": jnp.clip(codes, -127, 127).astype(jnp.int8), "_scale": scale}

    def decode(self, arrays: Mapping[str, Array], shape: Shape) -> Array:
        codes = arrays[""].astype(jnp.float32)
        fraction = codes * jnp.abs(codes) / self._MAX_LEVEL
        return fraction * _expand_blocks(arrays["_scale"].astype(jnp.float32), shape)

    def is_resolved(self, arrays: Mapping[str, Array], rms: Array) -> Array:
        """Returns whether each element's block has codes fine enough for values with the root mean square `rms`."""
        scale = _expand_blocks(arrays["_scale"].astype(jnp.float32), rms.shape)
        return scale * (self._MIN_RMS / self._MAX_LEVEL) <= rms

    def compute_ratio_limit(self, arrays: Mapping[str, Array]) -> Array:
        """Returns the largest ratio to its root mean square that each resolved element's code allows; at least 1."""
        codes = arrays[""].astype(jnp.float32)
        return jnp.maximum(codes * codes / self._MIN_RMS, 1)
