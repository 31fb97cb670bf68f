"""A scan over layers whose backward pass updates each layer's slice of the weights and slots in place.

The forward pass saves what `jax.grad` would save, so the scan body's own `jax.checkpoint` decides what is recomputed.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from sketchax.optimizers._core.backend import Backend
from sketchax.optimizers._core.jaxprs import Scan, Value, find_used_inputs
from sketchax.optimizers._core.operands import StatSums
from sketchax.optimizers._core.storage import AVOID_BITCASTS
from sketchax.optimizers._fused_backward.prefetch import PrefetchedLayer
from sketchax.optimizers._fused_backward.state import (
    Arrays,
    BackwardState,
    UpdateFunction,
    add_cotangents,
    pop_cotangent,
)
from sketchax.utils.platform import get_target_mesh


class StackedWeight(NamedTuple):
    """The weight behind a scanned input, which is either `value` itself or a cast of it."""

    value: Value
    name: str


class _LayerInputs(NamedTuple):
    """The inputs of one layer that the backward pass reads again, and that are therefore never saved.

    Attributes:
        weights: The layer's slice of each updated weight, by name, in the dtype that the scan reads.
        constants: The scan's constants.
        scanned: The layer's slice of each other scanned input, with None for an updated weight.
        gathered: The all-gathered `weights` on a mesh of accelerators, and else empty.
        prefetched: The same for the next layer, still in transfer.
    """

    weights: dict[str, Array]
    constants: list
    scanned: list
    gathered: list
    prefetched: list


class _Residuals:
    """Splits a layer's VJP function into the arrays to save, and references to the layer's `inputs`."""

    def __init__(self, vjp: Any, inputs: _LayerInputs) -> None:
        leaves, self._structure = jax.tree.flatten(vjp)
        input_leaves = jax.tree.leaves(inputs)
        input_ids = {id(array) for array in input_leaves}
        unique_leaves = {id(leaf): leaf for leaf in leaves}
        self.saved = [leaf for leaf_id, leaf in unique_leaves.items() if leaf_id not in input_ids]
        indices = {id(array): index for index, array in enumerate([*input_leaves, *self.saved])}
        self._indices = [indices[id(leaf)] for leaf in leaves]

    def restore_vjp(self, inputs: _LayerInputs, saved: Sequence[Array]) -> Any:
        """Returns the VJP function of the layer that has these `inputs` and `saved` arrays."""
        arrays = [*jax.tree.leaves(inputs), *saved]
        return jax.tree.unflatten(self._structure, [arrays[index] for index in self._indices])


class LayerLoop:
    """The stage of the backward pass for a scan over stacked weights.

    Args:
        scan: The traced scan.
        stacks: For each scanned input that the loop updates, the weight behind it.
        active: The values that depend on a trained weight and receive a cotangent from the loss.
        backend: Orders the work.

    Attributes:
        inputs: The values that it reads, as an ordered set.
        updated_weights: The weights that it updates itself.
    """

    def __init__(
        self, scan: Scan, stacks: Mapping[Value, StackedWeight], active: Collection[Value], backend: Backend
    ) -> None:
        self._scan = scan
        self._stacks = stacks
        self._active = active
        self._backend = backend
        # XLA passes a slice to cuBLAS without copying it only if the index is a counter that the loop carries.
        self._direction = -1 if scan.reverse else 1
        self._first_layer = scan.length - 1 if scan.reverse else 0
        self.updated_weights = {stack.value for stack in stacks.values()}
        scanned = [stacks[value].value if value in stacks else value for value in scan.scanned]
        self.inputs = dict.fromkeys([*scan.constants, *scan.carry, *scanned])

    def run_forward(self, arrays: Arrays, needed: Collection[Value]) -> Arrays:
        """Runs the scan on `arrays`, and returns all its outputs."""
        scan = self._scan
        self._constants = [arrays[value] for value in scan.constants]
        self._scanned = [None if value in self._stacks else arrays[value] for value in scan.scanned]
        stacks = {stack.name: arrays[stack.value] for stack in self._stacks.values()}
        carry = [arrays[value] for value in scan.carry]
        self._reads_in_place = self._backend.is_accelerator and get_target_mesh(*stacks.values()).size <= 1
        example_weights, example_scanned = _copy_layer((stacks, self._scanned), jnp.int32(0))
        examples = self._cast_weights(example_weights), self._constants, carry, example_scanned
        self._layer = PrefetchedLayer(self._apply_scan_body, self._backend, *examples)

        def run_layer(loop_state: tuple[Array, list, list], scanned: list) -> tuple[tuple, tuple]:
            layer, carry, gathered = loop_state
            prefetched = self._gather_layer(stacks, layer + self._direction)
            weights = self._cast_weights(self._read_weights(stacks, layer))
            inputs = _LayerInputs(weights, self._constants, scanned, gathered, prefetched)
            vjp, (new_carry, outputs), arrived = self._linearize_layer(inputs, carry)
            self._residuals = _Residuals(vjp, inputs)
            saved = self._residuals.saved
            self._recomputes_all = {id(x) for x in saved} <= {id(x) for x in carry}
            if arrived and not self._recomputes_all:  # XLA cannot overlap the gather with the copies into the stacks.
                saved = self._backend.schedule_after(saved, arrived)
            return (layer + self._direction, new_carry, arrived), (saved, outputs)

        initial = jnp.int32(self._first_layer), carry, self._gather_layer(stacks, self._first_layer)
        final, (self._saved, outputs) = lax.scan(
            run_layer, initial, self._scanned, length=scan.length, reverse=scan.reverse, unroll=scan.unroll
        )
        _, carry, self._last_gathered = final
        self._outputs = dict(zip([*scan.carry_out, *scan.stacked_out], [*carry, *outputs], strict=True))
        return self._outputs

    def run_backward(
        self, cotangents: Arrays, state: BackwardState, update: UpdateFunction
    ) -> tuple[Arrays, BackwardState, StatSums]:
        """Updates every layer, and returns the cotangents of the other inputs, the new state and the diagnostics."""
        scan = self._scan

        def run_layer(loop_state: tuple, per_layer: tuple) -> tuple[tuple, tuple]:
            layer, d_constants, d_carry, state, gathered = loop_state
            saved, scanned, d_outputs = per_layer
            prefetched = self._gather_layer(state.weights, layer - self._direction)
            weights = self._read_weights(state.weights, layer)
            inputs = _LayerInputs(self._cast_weights(weights), self._constants, scanned, gathered, prefetched)
            if prefetched and self._recomputes_all:  # The gather overlaps the recomputation, and the gradients wait.
                prefetched, d_carry = lax.optimization_barrier((prefetched, d_carry))
            vjp = self._residuals.restore_vjp(inputs, saved)
            (d_layer_constants, d_carry, d_scanned), grads = vjp((d_carry, d_outputs))
            grads = {name: g.astype(weights[name].dtype) for name, g in grads.items()}
            other_readers = d_layer_constants, d_carry, d_scanned, prefetched
            state, stat_sums = self._update_layer(update, state, layer, weights, grads, other_readers)
            d_constants = jax.tree.map(jnp.add, d_constants, d_layer_constants)
            return (layer - self._direction, d_constants, d_carry, state, prefetched), (d_scanned, stat_sums)

        d_carry = self._pop_output_cotangents(cotangents, scan.carry_out)
        d_outputs = self._pop_output_cotangents(cotangents, scan.stacked_out)
        d_constants = jax.tree.map(jnp.zeros_like, self._select_active(scan.constants, self._constants))
        names = [stack.name for stack in self._stacks.values()]
        stack_state = BackwardState(
            weights={name: state.weights[name] for name in names},
            slots={name: state.slots[name] for name in names},
            is_finite=state.is_finite,
        )
        last_layer = jnp.int32(scan.length - 1 - self._first_layer)
        initial = last_layer, d_constants, d_carry, stack_state, self._last_gathered
        per_layer = self._saved, self._scanned, d_outputs
        final, (d_scanned, layer_sums) = lax.scan(
            run_layer, initial, per_layer, length=scan.length, reverse=not scan.reverse, unroll=scan.unroll
        )
        _, d_constants, d_carry, stack_state, _ = final

        input_cotangents: Arrays = {}
        values = [*scan.constants, *scan.carry, *scan.scanned]
        for value, cotangent in zip(values, d_constants + d_carry + d_scanned, strict=True):
            if cotangent is not None and value in self._active:
                add_cotangents(input_cotangents, {value: cotangent})
        state = stack_state._replace(weights=state.weights | stack_state.weights, slots=state.slots | stack_state.slots)
        return input_cotangents, state, {name: sums.sum(0) for name, sums in layer_sums.items()}

    def _update_layer(
        self,
        update: UpdateFunction,
        state: BackwardState,
        layer: Array,
        weights: dict[str, Array],
        grads: dict[str, Array],
        other_readers: tuple,
    ) -> tuple[BackwardState, StatSums]:
        """Updates one layer of the stacks in `state`. Like `grads`, `other_readers` are computed from the stacks."""
        # Each slot is copied out only when its gradient exists, so it is never live beside the activations.
        slots = {}
        for name, g in grads.items():
            slots[name] = _copy_layer(state.slots[name], self._backend.schedule_after(layer, g))
        stacks = state.weights
        if self._reads_in_place:
            # The stacks may change only after the last matmul has read them. The index passes the barrier too:
            # in an unrolled loop it would be a constant, and XLA would then copy each stack for every layer.
            stacks, layer = self._backend.schedule_after((stacks, layer), (grads, *other_readers))
            new, stat_sums = _update_in_place(update, grads, BackwardState(stacks, slots, state.is_finite), layer)
        else:
            new, stat_sums = update(grads, BackwardState(weights, slots, state.is_finite), layer)

        # An in-place write must take the same index as its read. Elsewhere that form raises the CPU's peak memory.
        wraps_index = not self._reads_in_place

        def write_layer(stack: Array, new_slice: Array) -> Array:
            return lax.dynamic_update_index_in_dim(stack, new_slice, layer, 0, allow_negative_indices=wraps_index)

        new_weights = jax.tree.map(write_layer, stacks, new.weights)
        new_slots = jax.tree.map(write_layer, state.slots, new.slots)
        return BackwardState(new_weights, new_slots, new.is_finite), stat_sums

    def _linearize_layer(self, inputs: _LayerInputs, carry: list) -> tuple[Any, tuple[list, list], list]:
        """Returns the layer's VJP function, its carry and outputs, and `inputs.prefetched` once that has arrived."""
        scan = self._scan
        operands = inputs.constants, carry, inputs.scanned

        def select_primal(active: Any, operand: Any) -> Any:
            return operand if active is None else active

        def run_layer(active_operands: tuple, weights: dict[str, Array]) -> tuple[tuple, tuple]:
            merged = jax.tree.map(select_primal, active_operands, operands, is_leaf=lambda x: x is None)
            results, arrived = self._layer.apply_layer(inputs.gathered, inputs.prefetched, weights, *merged)
            new_carry, outputs = results
            active_carry = self._select_active(scan.carry_out, new_carry)
            active_outputs = self._select_active(scan.stacked_out, outputs)
            return (active_carry, active_outputs), (results, arrived)

        active_operands = (
            self._select_active(scan.constants, inputs.constants),
            self._select_active(scan.carry_out, carry),  # A constant initial carry is active in the later layers.
            self._select_active(scan.scanned, inputs.scanned),
        )
        _, vjp, (results, arrived) = jax.vjp(run_layer, active_operands, inputs.weights, has_aux=True)
        return vjp, results, arrived

    def _apply_scan_body(self, weights: Mapping[str, Array], constants: list, carry: list, scanned: list) -> tuple:
        slices = [
            weights[self._stacks[value].name] if value in self._stacks else array
            for value, array in zip(self._scan.scanned, scanned, strict=True)
        ]
        results = self._scan.body(*constants, *carry, *slices)
        return results[: len(carry)], results[len(carry) :]

    def _read_weights(self, stacks: Mapping[str, Array], layer: Array) -> dict[str, Array]:
        if self._reads_in_place:
            return _slice_layer(stacks, layer)
        return _copy_layer(stacks, layer)

    def _cast_weights(self, weights: Mapping[str, Array]) -> dict[str, Array]:
        """Casts one layer's weights as the loss function cast their stacks before the scan."""
        return {stack.name: weights[stack.name].astype(value.aval.dtype) for value, stack in self._stacks.items()}

    def _gather_layer(self, stacks: Mapping[str, Array], layer: Array | int) -> list:
        """Starts gathering a layer's weights. Past either end of the stack, it repeats the layer at that end."""
        weights = _copy_layer(stacks, jnp.clip(layer, 0, self._scan.length - 1))
        return self._layer.gather_weights(self._cast_weights(weights))

    def _pop_output_cotangents(self, cotangents: Arrays, outputs: Sequence[Value]) -> list:
        return [
            pop_cotangent(cotangents, value, self._outputs[value]) if value in self._active else None
            for value in outputs
        ]

    def _select_active(self, values: Sequence[Value], arrays: Sequence[Any]) -> list:
        return [array if value in self._active else None for value, array in zip(values, arrays, strict=True)]


def _update_in_place(
    update: UpdateFunction, grads: dict[str, Array], state: BackwardState, layer: Array
) -> tuple[BackwardState, StatSums]:
    """Updates one layer of the stacks in `state.weights`, so that XLA can write it back without a copy."""

    def update_weights(weights: dict[str, Array]) -> tuple[dict[str, Array], tuple]:
        with AVOID_BITCASTS(True):
            new, stat_sums = update(grads, state._replace(weights=weights), layer)
        return new.weights, (new.slots, new.is_finite, stat_sums)

    # XLA would copy a whole stack to serve a read that does not precede its write, as a new slot's read may not.
    slices = _slice_layer(state.weights, layer)
    is_read_by_slots = find_used_inputs(lambda weights: update_weights(weights)[1], slices)
    copies = lax.optimization_barrier({name: w for name, w in slices.items() if is_read_by_slots[name]})

    # XLA fuses the read with the write only if no reshape lies between them, so these keep their layer axis.
    stacks = {name: stack for name, stack in state.weights.items() if not is_read_by_slots[name]}
    views = jax.tree.map(lambda x: lax.dynamic_index_in_dim(x, layer, allow_negative_indices=False), stacks)
    new_weights, other_results = jax.vmap(lambda views: update_weights(copies | views), axis_size=1)(views)
    new_slots, is_finite, stat_sums = jax.tree.map(lambda x: x[0], other_results)
    return BackwardState(new_weights, new_slots, is_finite), stat_sums


def _slice_layer(stacks: Any, layer: Array) -> Any:
    def slice_stack(stack: Array) -> Array:
        return lax.dynamic_index_in_dim(stack, layer, keepdims=False, allow_negative_indices=False)

    return jax.tree.map(slice_stack, stacks)


def _copy_layer(stacks: Any, layer: Array) -> Any:
    # The barrier makes real copies. Reads fused into later work would keep the stack from changing in place.
    slices = jax.tree.map(lambda stack: lax.dynamic_index_in_dim(stack, layer, keepdims=False), stacks)
    return lax.optimization_barrier(slices)
