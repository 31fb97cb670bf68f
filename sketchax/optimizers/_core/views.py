"""How a weight is presented to its rule: a layer at a time, and for some rules as a matrix."""

import math
from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sketchax.optimizers._core.operands import Operands
from sketchax.optimizers._core.storage import Shape, SlotArray
from sketchax.utils.hashing import hash_integers


class View(NamedTuple):
    """A partition of a weight's axes.

    Attributes:
        batch_axes: Each index of these axes, such as a layer or an expert, is updated alone.
        axis_groups: Each group of axes is merged into one axis of what the rule sees.
    """

    batch_axes: tuple[int, ...]
    axis_groups: tuple[tuple[int, ...], ...]

    @classmethod
    def create_identity(cls, rank: int) -> Self:
        """Returns the view that leaves a weight as it is."""
        return cls((), tuple((axis,) for axis in range(rank)))

    def add_layer_axis(self) -> "View":
        """Returns the view of a stack of layers that each have this view."""
        batch_axes = (0, *(axis + 1 for axis in self.batch_axes))
        return View(batch_axes, self._shift_groups(1))

    def remove_layer_axis(self) -> "View":
        """Returns the view of one layer of a stack that has this view."""
        batch_axes = tuple(axis - 1 for axis in self.batch_axes[1:])
        return View(batch_axes, self._shift_groups(-1))

    def get_rule_shape(self, weight_shape: Shape) -> Shape:
        """Returns the shape that the rule sees."""
        return tuple(math.prod(weight_shape[axis] for axis in group) for group in self.axis_groups)

    def get_batch_shape(self, weight_shape: Shape) -> Shape:
        """Returns the sizes of the batch axes."""
        return tuple(weight_shape[axis] for axis in self.batch_axes)

    def count_layers(self, weight_shape: Shape) -> int:
        """Returns how many times the rule is applied to the weight."""
        return math.prod(self.get_batch_shape(weight_shape))

    def map_layers(self, function: Callable) -> Callable:
        """Vectorizes a function of one layer or matrix over the batch axes, which must come first."""
        for _ in self.batch_axes:
            function = jax.vmap(function)
        return function

    def arrange_array(self, x: Array) -> Array:
        """Moves the batch axes first, and merges each group of axes."""
        transposed = x.transpose(self._get_axis_order())
        return transposed.reshape(*self.get_batch_shape(x.shape), *self.get_rule_shape(x.shape))

    def restore_array(self, x: Array, weight_shape: Shape) -> Array:
        """Inverts `arrange_array`."""
        order = self._get_axis_order()
        transposed = x.reshape([weight_shape[axis] for axis in order])
        return transposed.transpose(np.argsort(order).astype(int).tolist())

    def arrange_operands(self, operands: Operands) -> Operands:
        """Arranges the gradient, the weight and the curvature, and derives a seed for each layer."""
        g = self.arrange_array(operands.g)
        w = self.arrange_array(operands.w)
        h = None if operands.h is None else self.arrange_array(operands.h)
        seed = operands.seed
        for size in self.get_batch_shape(operands.w.shape):
            seed = hash_integers(seed[..., None], jnp.arange(size))
        return Operands(g, w, operands.slots, h, seed)

    def stack_slot_array(self, array: SlotArray, weight_shape: Shape) -> SlotArray:
        """Extends one layer's slot array to the whole weight. A merged axis is sharded like the first in its group."""
        axes = [None if axis is None else self.axis_groups[axis][0] for axis in array.axes]
        shape = (*self.get_batch_shape(weight_shape), *array.shape)
        return SlotArray(shape, array.dtype, (*self.batch_axes, *axes))

    def _get_axis_order(self) -> tuple[int, ...]:
        return sum(self.axis_groups, self.batch_axes)

    def _shift_groups(self, offset: int) -> tuple[tuple[int, ...], ...]:
        return tuple(tuple(axis + offset for axis in group) for group in self.axis_groups)
