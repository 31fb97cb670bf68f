"""How a rule's results are computed. An executor chooses the order and the operations, and never changes a value."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.extend.core import get_opaque_trace_state


class Reduction(NamedTuple):
    """An associative reduction.

    Attributes:
        identity: Its result for no elements.
        reduce: Reduces an array over some axes, which are kept at size 1.
        merge: Combines two partial results.
    """

    identity: float
    reduce: Callable[[Array, tuple[int, ...]], Array]
    merge: Callable[[Array, Array], Array]


SUM = Reduction(0.0, lambda x, axes: x.sum(axes, keepdims=True), jnp.add)
MAXIMUM = Reduction(-jnp.inf, lambda x, axes: x.max(axes, keepdims=True, initial=-jnp.inf), jnp.maximum)


class Executor:
    """Computes every value in line, and leaves fusion to the compiler. Back ends override these hooks."""

    is_joint = False

    def reduce_axes(self, reduction: Reduction, value: Array, axes: tuple[int, ...]) -> Array:
        """Reduces `value` over some axes of the weight."""
        return reduction.reduce(value, axes)

    def sum_pair(self, first: Array, second: Array, axes: tuple[int, ...]) -> tuple[Array, Array]:
        """Sums two functions of one value, for the scales of a packed slot."""
        return self.reduce_axes(SUM, first, axes), self.reduce_axes(SUM, second, axes)

    def pack_fields(self, union: Reduction, fields: Array, axis: int) -> Array:
        """Returns the bytes of a packed slot: the `union` of their bit fields, which lie along `axis`."""
        return self.reduce_axes(union, fields, (axis,))

    def compute_block_scales(self, blocks: Array, round_up: Callable[[Array], Array]) -> Array:
        """Returns `round_up` of the maximum along the last axis, for the scales of an int8 slot."""
        return round_up(blocks.max(-1))

    def compute_once(self, value: Array) -> Array:
        """Returns a value that is small, or too costly to recompute."""
        return value

    def store_result(self, value: Array, slot_name: str | None) -> Array:
        """Returns the new value of a slot, or of the weight if `slot_name` is None."""
        return value

    def compute_decay(self, compute_term: Callable[[], Array]) -> Array | float:
        """Returns the weight decay term, for a rule that applies its own."""
        return compute_term()


class StagedExecutor(Executor):
    """Traces a rule once for each of its stages. The compiler removes what a trace computes beyond its own stage.

    Args:
        known: The results of the earlier stages, which replace their computations.
    """

    def __init__(self, known: Sequence[Array]) -> None:
        self.results: list[Array] = []
        self.labels: list[Any] = []
        self._known = iter(known)
        self._trace_state = get_opaque_trace_state()

    def record_stage(self, result: Array, label: Any) -> Array:
        """Records a stage, and returns its known result if there is one, or else `result`."""
        if get_opaque_trace_state() != self._trace_state:  # Inside the rule's own `lax.cond` or loop.
            return result
        self.results.append(result)
        self.labels.append(label)
        return next(self._known, result)


class _JointExecutor(StagedExecutor):
    """Makes a stage of each reduction, so that it can span several weights."""

    is_joint = True

    def reduce_axes(self, reduction: Reduction, value: Array, axes: tuple[int, ...]) -> Array:
        return self.record_stage(reduction.reduce(value, axes).reshape(()), reduction)


def run_jointly(runs: Sequence[Callable[[Executor], Any]]) -> list[Any]:
    """Returns the result of each weight's run of a rule, with every reduction taken over all the weights."""
    known: list[Array] = []
    while True:
        executors = [_JointExecutor(known) for _ in runs]
        results = [run(executor) for run, executor in zip(runs, executors, strict=True)]
        stage = len(known)
        if stage == len(executors[0].results):
            return results
        reduction = executors[0].labels[stage]
        partial_results = jnp.stack([executor.results[stage] for executor in executors])
        known.append(reduction.reduce(partial_results, (0,))[0])
