"""Slot declarations, and the stored arrays that follow from them."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from sketchax.errors import UserError
from sketchax.optimizers._core.packed import PackedFormat
from sketchax.optimizers._core.storage import (
    Axes,
    FloatFormat,
    Int8Format,
    Shape,
    SlotArray,
    StorageFormat,
    get_compute_dtype,
)

QUANTIZED_FORMATS: dict[str, StorageFormat] = {
    "int8": Int8Format(),
    "int4": PackedFormat(bits=4, clip_factor=1.7, dither_power=1),
    "int2": PackedFormat(bits=2, clip_factor=1.0, dither_power=3),
}
MOMENTUM_DTYPES = ("float32", "bfloat16", *QUANTIZED_FORMATS)
COARSE_DTYPES = tuple(name for name, storage in QUANTIZED_FORMATS.items() if storage.is_coarse)


class SlotLayout(NamedTuple):
    """A slot of one weight. It is stored in `shape`, and a rule sees it in `broadcast_shape`."""

    shape: Shape
    broadcast_shape: Shape
    axes: Axes
    format: StorageFormat

    def describe_arrays(self) -> dict[str, SlotArray]:
        """Returns the stored arrays, by the suffix of their names."""
        return self.format.describe_arrays(self.shape, self.axes)


@dataclasses.dataclass(frozen=True)
class Slot:
    """Declares one array of a rule's state for one weight. By default it has the weight's shape, and starts at zero.

    Attributes:
        axes: The axes of the weight that the slot keeps, in order. With `shape`: for each axis of the slot, the
            weight's axis that it is sharded like, or None.
        first: The initial value: a number, an array, or a function of the weight.
        merge_by_maximum: When only some rows are updated and the slot has no row axis, keeps the larger of the old
            value and the new one, instead of the new one.
        is_momentum: Stores the slot in the optimizer's `momentum_dtype`.
        shape: Any shape, for a slot that does not broadcast against the weight.
    """

    axes: Axes | None = None
    first: ArrayLike | Callable[[Array], ArrayLike] = 0.0
    merge_by_maximum: bool = False
    is_momentum: bool = False
    shape: Shape | None = None


def compute_layout(slot: Slot, weight_shape: Shape, weight_dtype: DTypeLike, momentum_dtype: str) -> SlotLayout:
    """Returns how `slot` is stored for a weight of `weight_shape` and `weight_dtype`."""
    weight_axes = range(len(weight_shape))
    if slot.shape is None:
        axes = tuple(weight_axes if slot.axes is None else slot.axes)
        if axes != tuple(axis for axis in weight_axes if axis in axes):
            raise UserError(f"Slot.axes must be ascending axes of the weight, unless Slot.shape is set: {slot}.")
        shape = tuple(size for axis, size in enumerate(weight_shape) if axis in axes)
        broadcast_shape = tuple(size if axis in axes else 1 for axis, size in enumerate(weight_shape))
    else:
        shape = broadcast_shape = tuple(slot.shape)
        axes = (None,) * len(shape) if slot.axes is None else tuple(slot.axes)
        if len(axes) != len(shape) or not set(axes) <= {None, *weight_axes}:
            raise UserError(f"Slot.axes needs an axis of the weight, or None, for each axis of Slot.shape: {slot}.")
    return SlotLayout(shape, broadcast_shape, axes, _select_format(slot, shape, weight_dtype, momentum_dtype))


def _select_format(slot: Slot, shape: Shape, weight_dtype: DTypeLike, momentum_dtype: str) -> StorageFormat:
    if slot.is_momentum:
        if momentum_dtype == "bfloat16":
            return FloatFormat(jnp.bfloat16)
        quantized = QUANTIZED_FORMATS.get(momentum_dtype)
        if quantized and quantized.supports_shape(shape):
            return quantized
    return FloatFormat(get_compute_dtype(weight_dtype))
