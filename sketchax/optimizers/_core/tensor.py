"""What a rule sees: one weight, its gradient and its slots, in float32 or wider whatever the storage."""

import math
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from sketchax.errors import UserError, check_choice
from sketchax.optimizers._core.executor import MAXIMUM, SUM, Executor, Reduction
from sketchax.optimizers._core.operands import Operands, UpdateOptions, UpdateResult
from sketchax.optimizers._core.sharding import apply_to_unsharded_matrices
from sketchax.optimizers._core.slots import QUANTIZED_FORMATS, Slot, SlotLayout, compute_layout
from sketchax.optimizers._core.storage import Int8Format, Shape, apply_delta, get_compute_dtype
from sketchax.utils.hashing import hash_integers

MISSING_WEIGHTS_MESSAGE = "This update needs the weights: call update(grads, state, params)."


class UpdateContext(NamedTuple):
    """What every layer of a weight shares in a step.

    Attributes:
        only_if: If false, neither the weight nor its slots change.
        matmul_dtype: The dtype that `Tensor.cast_for_matmul` casts to, or None for no cast.
    """

    shape: Shape
    slots: Mapping[str, Slot]
    momentum_dtype: str
    step: Array
    params: Mapping[str, Array]
    options: UpdateOptions
    only_if: Array | None = None
    matmul_dtype: DTypeLike | None = None


@jax.custom_batching.custom_vmap
def _is_true_in_any_layer(condition: Array) -> Array:
    """Reduces `condition` over every enclosing `vmap`. On a batched predicate, `lax.cond` would run both branches."""
    return condition


_is_true_in_any_layer.def_vmap(lambda _size, _batched, conditions: (_is_true_in_any_layer(conditions.any()), False))


class Tensor:
    """One weight during its update.

    A rule reads `g`, `w`, `t`, `h` and `x["slot"]`, and writes with `set` and `descend`. Reductions over the
    weight's axes go through `max`, `sum` and `mean`, so that one rule serves dense, row-sparse and joint updates.

    Attributes:
        g: The gradient.
        shape: The whole weight's shape, even if `g` and `w` hold only some of its rows.
        t: The step, counted from 1.
        h: The diagonal of the curvature, for a rule that sets `curvature`.
    """

    h: Array

    def __init__(self, operands: Operands, context: UpdateContext, executor: Executor) -> None:
        w = operands.w
        self._operands = operands
        self._context = context
        self._executor = executor
        self._dtype = get_compute_dtype(w.dtype)
        self._layouts = {
            name: compute_layout(slot, w.shape, w.dtype, context.momentum_dtype) for name, slot in context.slots.items()
        }
        self._total_amount: Any = None
        self._has_applied_decay = False

        self.g = operands.g.astype(self._dtype)
        self.shape = context.shape
        self.t = context.step.astype(jnp.result_type(float)) + 1
        if operands.h is not None:
            self.h = operands.h.astype(self._dtype)
        self._unchanged_w = jnp.zeros_like(w) if context.options.returns_delta else w
        self.result = UpdateResult(self._unchanged_w, dict(operands.slots), {})

    @property
    def w(self) -> Array:
        """The weight before this step."""
        if not self._context.options.has_weight:
            raise UserError(MISSING_WEIGHTS_MESSAGE)
        return self._operands.w.astype(self._dtype)

    @property
    def has_decay(self) -> bool:
        """False if `weight_decay` is the constant 0, and True if it is traced or any other number."""
        return self._context.options.has_decay

    @property
    def decay(self) -> Array | float:
        """λ w, for a rule that applies its own weight decay. It does not read the weight while λ is 0."""
        if not self.has_decay:
            return 0.0
        return self._executor.compute_decay(self._compute_decay_term)

    @property
    def key(self) -> Array:
        """A random key of this step, weight and layer. It is the same on any mesh, and after a resume."""
        return jax.random.key(self._derive_seed("random key"))

    def __getitem__(self, name: str) -> Array:
        """Reads a slot.

        Args:
            name: The slot's name.

        Returns:
            Its latest value, shaped to broadcast against the weight unless the slot declares its own `shape`.
        """
        layout = self._get_layout(name)
        value = layout.format.decode(self._get_arrays(name), layout.shape)
        return value.reshape(layout.broadcast_shape).astype(self._dtype)

    def set(self, name: str, value: ArrayLike, *, rms: Array | None = None) -> Array:
        """Stores a slot. To save a copy, make the last read of its old value first.

        Args:
            name: The slot's name.
            value: Its new value, which is broadcast to the slot's shape.
            rms: The root mean square that the rule divides this slot by. An element for which `is_resolved` is false
                is then stored as 0, since stochastic rounding would make it either 0 or far too large.

        Returns:
            The value as stored, or for int4 and int2, the value before rounding.
        """
        layout = self._get_layout(name)
        value = _broadcast_to_slot(value, layout).astype(self._dtype)
        arrays = layout.format.encode(value, self._derive_seed(name), self._executor)
        if rms is not None and isinstance(layout.format, Int8Format):
            rms = _broadcast_to_slot(rms, layout)
            codes = arrays[""].astype(jnp.int32)  # Mosaic GPU cannot select between 8-bit values.
            arrays[""] = jnp.where(layout.format.is_resolved(arrays, rms), codes, 0).astype(jnp.int8)

        stored = self.result.slots
        for suffix, array in arrays.items():
            stored[name + suffix] = self._select_unless_skipped(array, stored[name + suffix])
        stored[name] = self._executor.store_result(stored[name], name)
        if layout.format.is_coarse:
            return value.reshape(layout.broadcast_shape)
        return self[name]

    def descend(self, amount: Array, *, decay: bool = True) -> None:
        """Updates the weight: w ← w − amount − η λ w. The amounts of several calls add up.

        Args:
            amount: What to subtract, with the learning rate already applied.
            decay: Whether to apply the decoupled weight decay η λ w, which happens at most once in a step.
        """
        if decay and self.has_decay and not self._has_applied_decay:
            amount = amount + self._context.params["learning_rate"] * self._compute_decay_term()
            self._has_applied_decay = True
        if self._total_amount is not None:
            amount = self._total_amount + amount
        self._total_amount = amount

        returns_delta = self._context.options.returns_delta
        new_w = apply_delta(self._operands.w, -amount, self._derive_seed("weight"), returns_delta)
        new_w = self._select_unless_skipped(new_w, self._unchanged_w)
        self.result = self.result._replace(w=self._executor.store_result(new_w, None))

    def max(self, value: Array, keep: Sequence[int] = ()) -> Array:
        """Takes a maximum over the weight's axes.

        Args:
            value: An array of the weight's rank.
            keep: The axes that are not reduced.

        Returns:
            The maximum, with the reduced axes at size 1.
        """
        return self._reduce_axes(MAXIMUM, value, keep)

    def sum(self, value: Array, keep: Sequence[int] = ()) -> Array:
        """Takes a sum over the weight's axes.

        Args:
            value: An array of the weight's rank.
            keep: The axes that are not reduced.

        Returns:
            The sum, with the reduced axes at size 1.
        """
        return self._reduce_axes(SUM, value, keep)

    def mean(self, value: Array, keep: Sequence[int] = ()) -> Array:
        """Takes a mean over the weight's axes. Under `Rows`, padding does not count.

        Args:
            value: An array of the weight's rank.
            keep: The axes that are not reduced.

        Returns:
            The mean, with the reduced axes at size 1.
        """
        axes = self._list_other_axes(keep)
        count: Array | float = float(math.prod(value.shape[axis] for axis in axes))
        row_mask = self._compute_row_mask(value, axes)
        if row_mask is not None:
            count = count * jnp.maximum(row_mask.sum(dtype=self._dtype), 1) / row_mask.size
        if self._executor.is_joint:
            count = self._executor.reduce_axes(SUM, jnp.asarray(count, self._dtype), ())
        return self.sum(value, keep) / count

    def index(self, axis: int) -> Array:
        """Computes each element's index in the whole weight, even under `Rows`.

        Args:
            axis: An axis of the weight.

        Returns:
            The indices along `axis`, shaped to broadcast against `g`.
        """
        axis = range(self.g.ndim)[axis]
        indices = self._operands.row_indices
        if axis != 0 or indices is None:
            indices = jnp.arange(self.shape[axis])
        return jnp.expand_dims(indices, self._list_other_axes([axis]))

    def once(self, value: Array) -> Array:
        """Marks a value that must not be recomputed for each large result.

        Args:
            value: An array that is small, or costly to compute.

        Returns:
            `value`.
        """
        return self._executor.compute_once(value)

    def every(self, steps: ArrayLike, compute: Callable[[], Any], otherwise: Any) -> Any:
        """Runs costly work periodically, starting with the first step.

        Args:
            steps: The period.
            compute: Returns a tree of arrays.
            otherwise: A tree of the same shapes and dtypes.

        Returns:
            `compute()` if `is_due(steps)`, and else `otherwise`.
        """
        return self.compute_if(self.is_due(steps), compute, otherwise)

    def is_due(self, steps: ArrayLike) -> Array:
        """Tests for the start of a period.

        Args:
            steps: The period.

        Returns:
            Whether this step's number, counted from 0, is a multiple of `steps`.
        """
        step = self._context.step
        period = jnp.maximum(jnp.round(steps), 1).astype(step.dtype)
        return step % period == 0

    def compute_if(self, condition: Array, compute: Callable[[], Any], otherwise: Any) -> Any:
        """Runs costly work only in the steps in which some layer of the weight needs it.

        Args:
            condition: A boolean scalar. It may depend on this layer's gradient and slots.
            compute: Returns a tree of arrays.
            otherwise: A tree of the same shapes and dtypes.

        Returns:
            `compute()` if `condition` is true, and else `otherwise`.
        """

        def compute_and_select() -> Any:
            return jax.tree.map(lambda new, old: jnp.where(condition, new, old), compute(), otherwise)

        result = lax.cond(_is_true_in_any_layer(condition), compute_and_select, lambda: otherwise)
        return jax.tree.map(self.once, result)

    def apply_unsharded(self, function: Callable[[Array], Array], matrix: Array) -> Array:
        """Runs costly work that needs a whole matrix. On a mesh, one device does it for each layer.

        Args:
            function: Maps a matrix to one of the same shape.
            matrix: An array that is sharded like the weight.

        Returns:
            `function(matrix)`.
        """
        return self.once(apply_to_unsharded_matrices(function, matrix, self._operands.w))

    def cast_for_matmul(self, value: Array) -> Array:
        """Casts an operand of matmuls that tolerate low precision.

        Args:
            value: A floating-point array.

        Returns:
            `value` in the dtype that the device multiplies fastest: bfloat16 on accelerators, unchanged on a CPU.
        """
        if self._context.matmul_dtype is None:
            return value
        return value.astype(self._context.matmul_dtype)

    def is_quantized(self, name: str) -> bool:
        """Tests how a slot is stored.

        Args:
            name: The slot's name.

        Returns:
            Whether this weight stores it as int8, int4 or int2 codes.
        """
        return self._get_layout(name).format in QUANTIZED_FORMATS.values()

    def is_resolved(self, name: str, rms: Array) -> Array | bool:
        """Tests whether a slot is precise enough to be divided by a root mean square.

        Args:
            name: The slot's name.
            rms: The divisor.

        Returns:
            False for each element of an int8 slot whose block's precision is too coarse for `rms`. For any other
            format, the constant True.
        """
        layout = self._get_layout(name)
        if not isinstance(layout.format, Int8Format):
            return True
        rms = _broadcast_to_slot(rms, layout)
        return layout.format.is_resolved(self._get_arrays(name), rms).reshape(layout.broadcast_shape)

    def bounded(self, name: str, ratio: Array) -> Array:
        """Clips a ratio that quantization can make far larger than the true one.

        Args:
            name: The slot's name.
            ratio: The slot divided by a root mean square.

        Returns:
            `ratio`, clipped if the slot is stored as int8, int4 or int2.
        """
        layout = self._get_layout(name)
        if isinstance(layout.format, Int8Format):
            limit = layout.format.compute_ratio_limit(self._get_arrays(name)).reshape(layout.broadcast_shape)
            return jnp.clip(ratio, -limit, limit)
        if layout.format.is_coarse:
            return jnp.clip(ratio, -1, 1)
        return ratio

    def report(self, name: str, value: Array) -> None:
        """Adds a diagnostic to the step's `stats`.

        Args:
            name: Its key in `stats`.
            value: An array. `stats[name]` is its mean over all weights, weighted by their sizes.
        """
        mean_and_count = jnp.stack([jnp.mean(value), 1.0]).astype(jnp.float32)
        self.result.stat_sums[name] = mean_and_count * float(self.g.size)

    def _get_layout(self, name: str) -> SlotLayout:
        check_choice("A slot's name", name, self._layouts)
        return self._layouts[name]

    def _get_arrays(self, name: str) -> dict[str, Array]:
        return {suffix: self.result.slots[name + suffix] for suffix in self._layouts[name].describe_arrays()}

    def _compute_decay_term(self) -> Array:
        return self._context.params["weight_decay"] * self.w

    def _list_other_axes(self, keep: Sequence[int]) -> tuple[int, ...]:
        axes = range(self.g.ndim)
        kept_axes = [axes[axis] for axis in keep]
        return tuple(axis for axis in axes if axis not in kept_axes)

    def _derive_seed(self, purpose: str) -> Array:
        return hash_integers(self._operands.seed, jnp.uint32(zlib.crc32(purpose.encode())))

    def _compute_row_mask(self, value: Array, axes: tuple[int, ...]) -> Array | None:
        """Returns which gathered rows are not padding, or None if the reduction does not span gathered rows."""
        indices = self._operands.row_indices
        if indices is None or 0 not in axes or len(value) != len(indices):
            return None
        return jnp.expand_dims(indices < self.shape[0], range(1, value.ndim))

    def _select_unless_skipped(self, new: Array, old: Array) -> Array:
        if self._context.only_if is None:
            return new
        return jnp.where(self._context.only_if, new, old)

    def _reduce_axes(self, reduction: Reduction, value: Array, keep: Sequence[int]) -> Array:
        axes = self._list_other_axes(keep)
        row_mask = self._compute_row_mask(value, axes)
        if row_mask is not None:
            value = jnp.where(row_mask, value, reduction.identity)
        if not axes and not self._executor.is_joint:
            return value
        return self._executor.reduce_axes(reduction, value, axes)


def _broadcast_to_slot(value: ArrayLike, layout: SlotLayout) -> Array:
    return jnp.broadcast_to(value, layout.broadcast_shape).reshape(layout.shape)
