"""The back end for XLA on GPUs and TPUs.

By default, XLA writes a float32 value that several kernels need (SM3's `a`) to memory, which costs more than the 16-bit
and 8-bit operands that it came from. Here each group of reductions that one kernel can compute gets its own trace of
the rule, behind an optimization barrier, and so recomputes its inputs. A sweep is one such kernel's pass over memory.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from sketchax.optimizers._core.backend import Backend, WeightUpdate
from sketchax.optimizers._core.executor import MAXIMUM, SUM, Reduction, StagedExecutor
from sketchax.optimizers._core.jaxprs import find_dependencies
from sketchax.optimizers._core.operands import Operands, UpdateResult
from sketchax.optimizers._core.sharding import count_devices
from sketchax.optimizers._core.storage import BLOCK_SIZE, get_compute_dtype, split_into_blocks

MIN_KERNEL_SIZE = 2**18
"""Below this many elements, a temporary costs less than launching a kernel."""

_STRIP_LENGTH = 128
_MIN_FOLDED_SIZE = 2**23  # With fewer elements on a device, XLA writes the folded array out instead of fusing it.

# The labels of stages. Any other reduction is labelled by its axes.
_MATERIALIZED = "materialized"
_BLOCK_REDUCTION = "block reduction"
_PACKED_CODES = "packed codes"
_FOLDED_MAXIMA = "folded maxima"


@dataclasses.dataclass(frozen=True)
class AcceleratorBackend(Backend):
    """Updates each large weight in as few sweeps as its reductions allow.

    Attributes:
        platform: "gpu" or "tpu".
    """

    platform: str

    matmul_dtype = jnp.bfloat16
    search_method = "scan_unrolled"
    is_accelerator = True

    def run_update(self, update: WeightUpdate, operands: Operands, token: Array) -> tuple[UpdateResult, Array]:
        if operands.g.size < MIN_KERNEL_SIZE:
            return update.run_unstaged(operands), token
        supports_complex = self.platform == "gpu"  # A TPU's support for complex numbers is partial.
        return _run_in_sweeps(update, operands, supports_complex), token

    def sum_squares(self, g: Array) -> Array:
        # On a mesh, the devices would exchange the rows' sums.
        if g.ndim < 2 or g.size < MIN_KERNEL_SIZE or count_devices(g) > 1:
            return jnp.square(g).sum()
        # Summed by rows first, it shares a kernel with a rule's first sweep over rows.
        return lax.optimization_barrier(jnp.square(g).sum(-1)).sum()

    def schedule_after(self, tree: Any, earlier: Any) -> Any:
        return lax.optimization_barrier((tree, earlier))[0]


class _SweepExecutor(StagedExecutor):
    """Makes a stage of each large reduction. Those with equal labels have the same shape, so XLA can fuse them."""

    def __init__(self, known: Sequence[Array], layer: Operands, layer_count: int, supports_complex: bool) -> None:
        super().__init__(known)
        self._layer_count = layer_count
        self._supports_complex = supports_complex
        self._has_int8_slot = any(slot.dtype == jnp.int8 for slot in layer.slots.values())
        self._rows_per_byte = _count_rows_per_byte(layer)

    def reduce_axes(self, reduction: Reduction, value: Array, axes: tuple[int, ...]) -> Array:
        if not self._is_large(value):
            return reduction.reduce(value, axes)
        reduces_last_axis = value.ndim - 1 in axes
        if self._has_int8_slot and reduces_last_axis and value.shape[-1] >= BLOCK_SIZE:
            blocks = split_into_blocks(value, reduction.identity)
            per_block = lax.optimization_barrier(reduction.reduce(blocks, (value.ndim,))[..., 0])
            return reduction.reduce(self.record_stage(per_block, _BLOCK_REDUCTION), axes)
        if reduction is MAXIMUM and 0 in axes and not reduces_last_axis and self._can_fold(value):
            maxima = _compute_folded_maxima(value, self._rows_per_byte)
            return self.record_stage(reduction.reduce(maxima, axes), _FOLDED_MAXIMA)
        if not reduces_last_axis:
            longest_axis = max(axes, key=value.shape.__getitem__)
            value = _reduce_strips(reduction, value, longest_axis)
        return self.record_stage(reduction.reduce(value, axes), axes)

    def sum_pair(self, first: Array, second: Array, axes: tuple[int, ...]) -> tuple[Array, Array]:
        if not self._supports_complex:
            return super().sum_pair(first, second, axes)
        # For two separate reductions, XLA writes out what they share.
        sums = self.reduce_axes(SUM, lax.complex(first, second), axes)
        return sums.real, sums.imag

    def pack_fields(self, union: Reduction, fields: Array, axis: int) -> Array:
        packed = union.reduce(fields, (axis,))
        if not self._is_large(fields):
            return packed
        return self.record_stage(packed, _PACKED_CODES)

    def compute_block_scales(self, blocks: Array, round_up: Callable[[Array], Array]) -> Array:
        # Rounding is monotonic, and before the maximum it needs no kernel of its own.
        return self.record_stage(round_up(blocks).max(-1), _BLOCK_REDUCTION)

    def compute_once(self, value: Array) -> Array:
        if not self._is_large(value):
            return value
        return self.record_stage(value, _MATERIALIZED)

    def _is_large(self, value: Array) -> bool:
        return value.size * self._layer_count >= MIN_KERNEL_SIZE

    def _can_fold(self, value: Array) -> bool:
        device_count = count_devices(value)
        is_large = value.size * self._layer_count >= _MIN_FOLDED_SIZE * device_count
        return self._rows_per_byte > 1 and is_large and len(value) % (_STRIP_LENGTH * device_count) == 0


def _count_rows_per_byte(operands: Operands) -> int:
    """Returns how many of the weight's rows share a row of bytes of a packed slot, or 1 if none is packed by rows."""
    for slot in operands.slots.values():
        for count in (2, 4):
            if slot.dtype == jnp.uint8 and (count * len(slot), *slot.shape[1:]) == operands.g.shape:
                return count
    return 1


def _compute_folded_maxima(x: Array, rows_per_byte: int) -> Array:
    """Returns the maximum of each strip of rows, as a reduction over an array of the packed codes' shape.

    XLA can then fuse it with the packing. It cannot share a kernel with the two sums for the column scales: three
    column reductions exceed XLA's budget of 48 KiB of shared memory.
    """
    strips = x.reshape(-1, _STRIP_LENGTH // rows_per_byte, rows_per_byte, *x.shape[1:])
    folded = functools.reduce(jnp.maximum, [strips[:, :, index] for index in range(rows_per_byte)])
    return lax.optimization_barrier(MAXIMUM.reduce(folded, (1,)).squeeze(1))


def _reduce_strips(reduction: Reduction, x: Array, axis: int) -> Array:
    """Reduces each strip of `axis`. XLA fuses arithmetic into that, and not into a reduction of whole columns."""
    device_count = count_devices(x)
    if device_count == 1:
        length = min(_STRIP_LENGTH, x.shape[axis])
    else:  # A strip must lie within a shard.
        length = math.gcd(x.shape[axis], _STRIP_LENGTH * device_count) // device_count
    if length < 16:
        return x
    widths = [(0, 0)] * x.ndim
    widths[axis] = (0, -x.shape[axis] % length)
    padded = jnp.pad(x, widths, constant_values=reduction.identity)
    strips = padded.reshape(*x.shape[:axis], -1, length, *x.shape[axis + 1 :])
    return lax.optimization_barrier(reduction.reduce(strips, (axis + 1,)).squeeze(axis + 1))


def _run_in_sweeps(update: WeightUpdate, operands: Operands, supports_complex: bool) -> UpdateResult:
    labels: list[Any] = []

    def trace_layer(layer: Operands, known: Sequence[Array]) -> tuple[list[Array], UpdateResult]:
        executor = _SweepExecutor(known, layer, update.layer_count, supports_complex)
        result = update.run_layer(layer, executor)
        labels[:] = executor.labels
        return executor.results, result

    trace_rule = update.view.map_layers(trace_layer)
    known, result = trace_rule(operands, [])
    if not known:
        return result

    # These slots are overwritten in the same sweep as the weight. Packed codes have a sweep of their own.
    overwritten_names = [
        name for name, slot in operands.slots.items() if slot.size >= MIN_KERNEL_SIZE and slot.dtype != jnp.uint8
    ]

    def list_overwritten(state: Operands | UpdateResult) -> list[Array]:
        return [state.w, *(state.slots[name] for name in overwritten_names)]

    def replace_overwritten(inputs: Operands, arrays: Sequence[Any]) -> Operands:
        slots = dict(zip(overwritten_names, arrays[1:], strict=True))
        return inputs._replace(w=arrays[0], slots=inputs.slots | slots)

    def compute_stages_and_writes(*arrays: Array) -> list[Array]:
        inputs = replace_overwritten(operands, arrays[len(known) :])
        stage_results, result = trace_rule(inputs, arrays[: len(known)])
        return [*stage_results, *list_overwritten(result)]

    dependencies = find_dependencies(compute_stages_and_writes, [*known, *list_overwritten(operands)])
    schedule = _schedule_stages(labels, dependencies)
    finished: list[int] = []

    def order_after_finished(inputs: Any) -> Operands:
        # A sweep that writes the weight early would make XLA copy it for the others.
        # The weight stays outside the barrier, which would make a copy of it if it is a slice of a stack.
        stage_results = [known[index] for index in finished if labels[index] != _MATERIALIZED]
        ordered, _ = lax.optimization_barrier((inputs._replace(w=None), stage_results))
        return ordered._replace(w=inputs.w)

    def run_stages(inputs: Operands, indices: Sequence[int]) -> None:
        if not indices:
            return
        stage_results, _ = trace_rule(inputs, known)
        for index in indices:
            known[index] = stage_results[index]
        finished.extend(indices)

    for sweep in schedule.before_write:
        if labels[sweep[0]] != _MATERIALIZED and finished:
            operands = order_after_finished(operands)
        run_stages(operands, sweep)
    if any(labels[index] != _MATERIALIZED for index in finished):
        operands = order_after_finished(operands)
    run_stages(_scale_by_opaque_one(operands), schedule.with_write)
    if schedule.after_write:
        # In the barrier, an overwritten array would stay live, and XLA would copy it.
        overwritten = list_overwritten(operands)
        inputs = order_after_finished(replace_overwritten(operands, [None] * len(overwritten)))
        inputs = replace_overwritten(inputs, overwritten)
        for index in schedule.after_write:
            run_stages(inputs, [index])
        run_stages(_scale_by_opaque_one(inputs), schedule.with_codes)
    _, result = trace_rule(operands, known)
    return result


def _scale_by_opaque_one(operands: Operands) -> Operands:
    """Multiplies the gradient by a 1 that XLA cannot fold. Two traces then share only their reads, in one kernel."""
    one = lax.optimization_barrier(jnp.ones((), get_compute_dtype(operands.w.dtype)))
    return operands._replace(g=operands.g * one)


class _StageSchedule(NamedTuple):
    """The indices of the stages, by when they run relative to the sweep that writes the weight."""

    before_write: list[list[int]]  # One list for each sweep.
    with_write: list[int]
    after_write: list[int]  # The packed codes, and the `once` values that only they read.
    with_codes: list[int]


def _schedule_stages(labels: Sequence[Any], dependencies: Sequence[set[int]]) -> _StageSchedule:
    """Groups the stages into sweeps.

    Args:
        labels: Each stage's label. Stages with equal labels can share a kernel.
        dependencies: For each stage, and then for each overwritten array's new value, the indices that it reads. An
            index past the stages is an overwritten array's old value.

    Returns:
        The schedule, with each stage in it once.
    """
    stages = range(len(labels))
    readers = [{reader for reader, inputs in enumerate(dependencies) if index in inputs} for index in stages]
    reads_overwritten = [not dependencies[index] <= set(stages) for index in stages]

    # Packing follows the write where it can, so that the sums for its column scales can share that sweep.
    after_write: list[int] = []
    for index in reversed(stages):
        is_for_codes = labels[index] == _PACKED_CODES or (labels[index] == _MATERIALIZED and bool(readers[index]))
        if is_for_codes and readers[index] <= set(after_write) and not reads_overwritten[index]:
            after_write.insert(0, index)

    with_codes: list[int] = []
    if after_write:
        folded = [index for index in stages if labels[index] == _FOLDED_MAXIMA]
        with_codes = [index for index in folded if not readers[index] and not reads_overwritten[index]]

    # Reductions of one shape that no earlier sweep waits for go with the write.
    reductions = [index for index in stages if labels[index] not in (_MATERIALIZED, _BLOCK_REDUCTION, _PACKED_CODES)]
    deferrable = [index for index in reductions if index not in with_codes and readers[index] <= set(after_write)]
    with_write = [index for index in deferrable if labels[index] == labels[deferrable[-1]]]

    before_write: list[list[int]] = []
    pending = [index for index in stages if index not in with_write + after_write + with_codes]
    while pending:
        ready = [index for index in pending if dependencies[index].isdisjoint(pending)]
        sweep = [index for index in ready if labels[index] == labels[ready[0]]]
        before_write.append(sweep)
        pending = [index for index in pending if index not in sweep]
    return _StageSchedule(before_write, with_write, after_write, with_codes)
