"""Separates the all-gather of a layer's weights from its arithmetic, so that a scan can gather one layer ahead."""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from jax import Array, lax

from sketchax.optimizers._core.backend import Backend
from sketchax.optimizers._core.jaxprs import Operation, Value, evaluate_operations, trace_program
from sketchax.utils.platform import get_target_mesh


class PrefetchedLayer:
    """`layer(weights, *others)`, split into a gather and the remaining arithmetic.

    The gather is what `layer` computes from its weights alone, up to a sharding constraint. It is empty unless there is
    such a constraint, on a mesh of accelerators.

    Args:
        layer: The function.
        backend: The platform's back end.
        weights: An example, of which only the types matter.
        *others: Examples too.
    """

    def __init__(self, layer: Callable[..., Any], backend: Backend, weights: Any, *others: Any) -> None:
        self._layer = layer
        self._gathered_values: list[Value] = []
        arrays, structure = jax.tree.flatten((weights, *others))
        if not backend.is_accelerator or get_target_mesh(*arrays).size <= 1:
            return

        def apply_to_leaves(*leaves: Array) -> Any:
            return layer(*jax.tree.unflatten(structure, leaves))

        self._program, self._result_structure = trace_program(apply_to_leaves, arrays, inline_checkpoints=True)
        self._weight_inputs = self._program.inputs[: len(jax.tree.leaves(weights))]
        self._weight_values = set(self._weight_inputs)  # These depend on nothing but the weights.
        self._weight_operations: list[Operation] = []
        for op in self._program.operations:
            if op.inputs and self._weight_values.issuperset(op.inputs):
                self._weight_values.update(op.outputs)
                self._weight_operations.append(op)
                if op.contains_primitive("sharding_constraint"):
                    self._gathered_values += op.outputs

    def gather_weights(self, weights: Any) -> list[Array]:
        """Starts the gather of one layer's `weights`."""
        if not self._gathered_values:
            return []
        inputs = dict(zip(self._weight_inputs, jax.tree.leaves(weights), strict=True))
        arrays = evaluate_operations(self._weight_operations, inputs)
        return [arrays[value] for value in self._gathered_values]

    def apply_layer(
        self, gathered: list[Array], prefetched: list[Array], weights: Any, *others: Any
    ) -> tuple[Any, list[Array]]:
        """Runs the layer on weights that are already gathered.

        Args:
            gathered: An earlier `gather_weights(weights)`.
            prefetched: The next layer's `gather_weights`. This layer's last use of a weight waits for it, so that XLA
                overlaps it with the forward computation, and the network is then free for the gradients.
            weights: The layer's weights, which receive the gradient.
            *others: The layer's other arguments.

        Returns:
            The layer's result, and `prefetched` once its transfer is complete.
        """
        if not self._gathered_values:
            return self._layer(weights, *others), []
        arrays = self._program.create_environment(jax.tree.leaves((weights, *others)))
        for value, array, source in zip(self._gathered_values, gathered, self.gather_weights(weights), strict=True):
            arrays[value] = _redirect_gradient(array, source)
        operations = [op for op in self._program.operations if set(self._gathered_values).isdisjoint(op.outputs)]
        last_use = self._find_last_weight_use(operations)
        activations = [value for value in last_use.inputs if value not in self._weight_values]
        arrived_values = [Value(value.aval) for value in self._gathered_values]

        def wait_for_prefetch(known: Mapping[Value, Array]) -> dict[Value, Array]:
            detached = [lax.stop_gradient(known[value]) for value in activations]
            arrived, delayed = lax.optimization_barrier((prefetched, detached))
            results = dict(zip(arrived_values, arrived, strict=True))
            for value, array in zip(activations, delayed, strict=True):
                results[value] = _redirect_gradient(array, known[value])
            return results

        def evaluate_group(group: Sequence[Operation], outputs: Sequence[Value]) -> list[Array]:
            boundary = next((index for index, op in enumerate(group) if op is last_use), len(group))
            known = evaluate_operations(group[:boundary], arrays)
            if boundary < len(group):
                known = evaluate_operations(group[boundary:], known | wait_for_prefetch(known))
            return [known[value] for value in outputs]

        # Each inlined checkpoint is applied again, now around arithmetic that takes the gathered weights as inputs.
        for checkpoint, members in itertools.groupby(operations, lambda op: op.checkpoint):
            group = list(members)
            outputs = []
            for op in group:
                outputs += op.outputs
                if op is last_use:
                    outputs += arrived_values
            evaluate: Callable[[], list[Array]] = functools.partial(evaluate_group, group, outputs)
            if checkpoint:
                evaluate = jax.checkpoint(evaluate, policy=checkpoint.policy, prevent_cse=checkpoint.prevent_cse)
            arrays.update(zip(outputs, evaluate(), strict=True))
        result = jax.tree.unflatten(self._result_structure, [arrays[value] for value in self._program.outputs])
        return result, [arrays[value] for value in arrived_values]

    def _find_last_weight_use(self, operations: Sequence[Operation]) -> Operation:
        """Returns the last matmul that reads a weight, or else the last operation that does."""
        uses = [op for op in operations if not self._weight_values.isdisjoint(op.inputs)]
        matmuls = [op for op in uses if op.contains_primitive("dot_general")]
        return (matmuls or uses or operations[:1])[-1]


@jax.custom_jvp
def _redirect_gradient(value: Array, _source: Array) -> Array:
    """Returns `value`, whose gradient goes to the equal array `_source`. The computation of that is then dead code."""
    return value


_redirect_gradient.defjvp(lambda primals, tangents: (primals[0], tangents[1]))
