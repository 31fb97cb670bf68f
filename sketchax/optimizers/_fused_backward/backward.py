"""Backpropagation that updates each weight as soon as its gradient is complete.

The loss is traced and cut into stages: a scan over stacked weights, or the operations between one large weight's first
use and the next one's. Each stage is differentiated alone, in reverse order. Every stage saves the residuals that
`jax.grad` would save.
"""

import collections
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from sketchax.optimizers._core.backend import Backend
from sketchax.optimizers._core.jaxprs import (
    Operation,
    Scan,
    Value,
    find_differentiated_values,
    parse_scan,
    trace_program,
)
from sketchax.optimizers._core.operands import StatSums
from sketchax.optimizers._core.update import add_stat_sums
from sketchax.optimizers._fused_backward.layer_loop import LayerLoop, StackedWeight
from sketchax.optimizers._fused_backward.segment import MIN_STAGE_SIZE, DeferredCotangent, Segment
from sketchax.optimizers._fused_backward.state import (
    Arrays,
    BackwardState,
    UpdateFunction,
    add_cotangents,
    pop_cotangent,
)


class StagedLoss:
    """A traced loss, cut into stages.

    Args:
        loss_fn: Maps a dict like `weights` to the loss and a pytree of other results.
        weights: The weights to update, by name.
        stacked_names: The names of those that may be updated a layer at a time.
        backend: Orders the work.

    Attributes:
        whole_gradient_reasons: For each scanned or stacked weight whose whole gradient will exist, the reason.
    """

    def __init__(
        self,
        loss_fn: Callable[[dict[str, Array]], tuple[Array, Any]],
        weights: Mapping[str, Array],
        stacked_names: Collection[str],
        backend: Backend,
    ) -> None:
        def compute_loss(*arrays: Array) -> tuple[Array, Any]:
            return loss_fn(dict(zip(weights, arrays, strict=True)))

        self._program, self._result_structure = trace_program(compute_loss, list(weights.values()))
        self._environment = self._program.create_environment(weights.values())
        self._weight_names = dict(zip(self._program.inputs, weights, strict=True))
        self._stacked_names = stacked_names
        self._backend = backend
        self._read_counts = collections.Counter(self._program.outputs)
        for op in self._program.operations:
            self._read_counts.update(op.inputs)
        self._active = self._find_active_values()
        self.whole_gradient_reasons = dict.fromkeys(stacked_names, "no scan goes over it")
        self._stages = self._split_into_stages()

    def run_step(self, state: BackwardState, update: UpdateFunction) -> tuple[Any, BackwardState, StatSums]:
        """Returns the result of `loss_fn`, the state after all updates, and their diagnostics."""
        arrays = self._run_forward()
        loss = jnp.asarray(arrays[self._program.outputs[0]])
        state, stat_sums = self._run_backward(loss, state.check_loss(loss), update)
        results = [arrays[value] for value in self._program.outputs]
        return jax.tree.unflatten(self._result_structure, results), state, stat_sums

    def _run_forward(self) -> Arrays:
        arrays = dict(self._environment)
        for index, stage in enumerate(self._stages):
            later_inputs = (later.inputs for later in self._stages[index + 1 :])
            arrays |= stage.run_forward(arrays, needed=set(self._program.outputs).union(*later_inputs))
        return arrays

    def _run_backward(
        self, loss: Array, state: BackwardState, update: UpdateFunction
    ) -> tuple[BackwardState, StatSums]:
        first_stage = self._stages[0]
        last_stage = self._stages[-1]
        first_readers = {value: stage for stage in reversed(self._stages) for value in stage.inputs}
        cotangents = {self._program.outputs[0]: jnp.ones_like(loss)}
        deferred: dict[Value, DeferredCotangent] = {}
        stat_sums = StatSums()

        for stage in reversed(self._stages):
            incoming = list(self._select_activations(cotangents).values())
            if isinstance(stage, LayerLoop):
                new_cotangents, state, stage_sums = stage.run_backward(cotangents, state, update)
                stat_sums = add_stat_sums(stat_sums, stage_sums)
            else:
                tied_weights = []
                if stage is last_stage:
                    tied_weights = [w for w in self._weight_names if first_readers.get(w, stage) is not stage]
                new_cotangents, new_deferred = stage.run_backward(cotangents, tied_weights)
                deferred |= new_deferred
            add_cotangents(cotangents, new_cotangents)

            # As in the ordinary step, a weight that the loss ignores gets a gradient of zero.
            complete = [
                w
                for w in self._weight_names
                if first_readers.get(w, first_stage) is stage and w not in stage.updated_weights
            ]
            if not complete:
                continue
            for w in complete:
                if w in deferred:
                    add_cotangents(cotangents, {w: deferred[w](incoming or list(new_cotangents.values()))})
            grads = {self._weight_names[w]: pop_cotangent(cotangents, w, self._environment[w]) for w in complete}
            activations = self._select_activations(cotangents)
            if stage is not first_stage:  # A weight is overwritten only after its last read, or XLA would copy it.
                grads = self._backend.schedule_after(grads, list(activations.values()))
            state, stage_sums = update(grads, state, None)
            stat_sums = add_stat_sums(stat_sums, stage_sums)
            if stage is not first_stage:  # The next stage waits for this update, or XLA would put every update last.
                names = [self._weight_names[w] for w in complete]
                updated = [tree[name] for tree in (state.weights, state.slots) for name in names]
                delayed = self._backend.schedule_after(list(activations.values()), updated)
                cotangents.update(zip(activations, delayed, strict=True))
        return state, stat_sums

    def _select_activations(self, cotangents: Arrays) -> Arrays:
        return {value: cotangent for value, cotangent in cotangents.items() if value not in self._weight_names}

    def _find_active_values(self) -> set[Value]:
        """Returns the values that depend on a trained weight and receive a cotangent from the loss."""
        active = set(self._weight_names)
        differentiated = find_differentiated_values(self._program.operations, self._program.outputs[:1])
        for op in self._program.operations:
            if op.primitive_name != "stop_gradient" and not active.isdisjoint(op.inputs):
                active.update(differentiated.intersection(op.outputs))
        return active

    def _split_into_stages(self) -> list[Segment | LayerLoop]:
        segment = Segment(self._active, self._backend)
        stages: list[Segment | LayerLoop] = [segment]
        pending_casts: dict[Value, Operation] = {}  # A cast of a weight is moved down to its first reader.
        seen_weights: set[Value] = set()
        for op in self._program.operations:
            if self._is_weight_cast(op):
                pending_casts[op.outputs[0]] = op
                continue
            sources = {x: pending_casts[x].inputs[0] if x in pending_casts else x for x in op.inputs}
            scan = parse_scan(op)
            stacks = self._find_updatable_stacks(scan, sources) if scan else {}
            new_weights = {source for source in sources.values() if source in self._weight_names} - seen_weights
            seen_weights |= new_weights

            if not stacks and sum(w.aval.size for w in new_weights) >= MIN_STAGE_SIZE:
                segment = Segment(self._active, self._backend)
                stages.append(segment)
            segment.add_operations([pending_casts.pop(x) for x in sources if x in pending_casts and x not in stacks])
            if scan and stacks:
                segment = Segment(self._active, self._backend)
                stages += [LayerLoop(scan, stacks, self._active, self._backend), segment]
            else:
                segment.add_operations([op])
        segment.add_operations([pending_casts[x] for x in dict.fromkeys(self._program.outputs) if x in pending_casts])
        return stages

    def _is_weight_cast(self, op: Operation) -> bool:
        is_cast = op.primitive_name == "convert_element_type"
        return is_cast and op.inputs[0] in self._weight_names and self._read_counts[op.outputs[0]] > 0

    def _find_updatable_stacks(self, scan: Scan, sources: Mapping[Value, Value]) -> dict[Value, StackedWeight]:
        """Returns the scanned inputs that can be updated a layer at a time, and records why the others cannot."""
        stacks = {}
        for value in scan.scanned:
            source = sources[value]
            name = self._weight_names.get(source)
            if name is None:
                continue
            if name not in self._stacked_names:
                self.whole_gradient_reasons[name] = "the optimizer's `stacked` does not name it"
            elif self._read_counts[value] > 1 or self._read_counts[source] > 1:
                self.whole_gradient_reasons[name] = "it is also read outside its scan"
            else:
                stacks[value] = StackedWeight(source, name)
                del self.whole_gradient_reasons[name]
        return stacks
