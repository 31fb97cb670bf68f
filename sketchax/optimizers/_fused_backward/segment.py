"""A stage of the backward pass that is not a loop over layers."""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
from jax import Array

from sketchax.optimizers._core.backend import Backend
from sketchax.optimizers._core.jaxprs import Operation, Value, evaluate_operations
from sketchax.optimizers._fused_backward.state import Arrays, pop_cotangent

MIN_STAGE_SIZE = 2**16
"""A smaller gradient is not worth a stage of its own."""

DeferredCotangent = Callable[[Any], Array]
"""Computes a cotangent, once the arrays that it is given exist."""


class Segment:
    """Consecutive operations that `jax.vjp` differentiates together.

    Args:
        active: The values that depend on a trained weight and receive a cotangent from the loss.
        backend: Orders the work.

    Attributes:
        inputs: The values that it reads and does not compute, as an ordered set.
        updated_weights: The weights that it updates itself, which are none.
    """

    def __init__(self, active: Collection[Value], backend: Backend) -> None:
        self._active = active
        self._backend = backend
        self._operations: list[Operation] = []
        self._computed: dict[Value, None] = {}
        self.inputs: dict[Value, None] = {}
        self.updated_weights: set[Value] = set()

    def add_operations(self, operations: Sequence[Operation]) -> None:
        """Appends `operations` to the segment."""
        for op in operations:
            self.inputs |= {value: None for value in op.inputs if value not in self._computed}
            self._computed |= dict.fromkeys(op.outputs)
            self._operations.append(op)

    def run_forward(self, arrays: Arrays, needed: Collection[Value]) -> Arrays:
        """Returns the arrays of the `needed` values that it computes, and saves its VJP function."""
        outputs = [value for value in self._computed if value in needed]
        passive_outputs = [value for value in outputs if value not in self._active]
        self._active_outputs = [value for value in outputs if value in self._active]
        self._active_inputs = [value for value in self.inputs if value in self._active]
        inputs = {value: arrays[value] for value in self.inputs}

        def evaluate_segment(*primals: Array) -> tuple[list, list]:
            environment = inputs | dict(zip(self._active_inputs, primals, strict=True))
            results = evaluate_operations(self._operations, environment)
            return [results[value] for value in self._active_outputs], [results[value] for value in passive_outputs]

        primals = [arrays[value] for value in self._active_inputs]
        self._active_results, self._vjp, passive_results = jax.vjp(evaluate_segment, *primals, has_aux=True)
        input_ids = {id(array) for array in inputs.values()}
        residuals = [leaf for leaf in jax.tree.leaves(self._vjp) if id(leaf) not in input_ids]
        self._residual_bytes = sum(map(_count_bytes, residuals))

        results = dict(zip(self._active_outputs, self._active_results, strict=True))
        return results | dict(zip(passive_outputs, passive_results, strict=True))

    def run_backward(
        self, cotangents: Arrays, tied_weights: Sequence[Value]
    ) -> tuple[Arrays, dict[Value, DeferredCotangent]]:
        """Consumes the outputs' `cotangents`, and returns the inputs'.

        The second result holds each of the `tied_weights` whose cotangent is larger than the residuals. Computing that
        cotangent later saves memory.
        """
        pairs = zip(self._active_outputs, self._active_results, strict=True)
        output_cotangents = [pop_cotangent(cotangents, value, primal) for value, primal in pairs]
        input_cotangents = dict(zip(self._active_inputs, self._vjp(output_cotangents), strict=True))

        def compute_cotangent(value: Value, earlier: Any) -> Array:
            delayed = self._backend.schedule_after(output_cotangents, earlier)
            return self._vjp(delayed)[self._active_inputs.index(value)]

        deferred: dict[Value, DeferredCotangent] = {}
        for value in tied_weights:
            if value in input_cotangents and _count_bytes(value.aval) > max(self._residual_bytes, MIN_STAGE_SIZE):
                del input_cotangents[value]
                deferred[value] = functools.partial(compute_cotangent, value)
        return input_cotangents, deferred


def _count_bytes(x: Any) -> int:
    return int(x.size * x.dtype.itemsize) if hasattr(x, "dtype") else 0
