"""Splits a traced rule into what a kernel computes on tiles, and what XLA computes on vectors before and after it.

A weight is viewed as (rows, blocks, lanes): all axes but the last are its rows, and the last is cut into int8's blocks.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from sketchax.optimizers._core.executor import MAXIMUM, SUM, Reduction
from sketchax.optimizers._core.jaxprs import Operation, Value, evaluate_operations, list_live_operations, trace_program
from sketchax.optimizers._core.storage import AVOID_BITCASTS, BLOCK_SIZE, Shape

ROWS, BLOCKS, LANES = range(3)

_REDUCTIONS = {"reduce_max": MAXIMUM, "reduce_sum": SUM}
_ELEMENTWISE_PRIMITIVES = {
    *("add", "sub", "mul", "div", "neg", "abs", "sign", "max", "min", "clamp", "floor", "round", "square"),
    *("integer_pow", "sqrt", "rsqrt", "exp", "log", "tanh", "logistic", "eq", "ne", "lt", "le", "gt", "ge"),
    *("and", "or", "xor", "not", "shift_left", "shift_right_logical", "shift_right_arithmetic", "select_n"),
    *("convert_element_type", "bitcast_convert_type"),
}


class UnsupportedRuleError(Exception):
    """The rule cannot run on a tile. The message gives the reason."""


class KernelInput(NamedTuple):
    """A value that the kernel reads, broadcast to `shape`. It varies only along these `axes` of a tile."""

    value: Value
    shape: Shape
    axes: tuple[int, ...]


class PartialReduction(NamedTuple):
    """A reduction that each tile starts and XLA finishes. It has a result for each row, or else for each column."""

    value: Value
    reduction: Reduction
    is_per_row: bool


class SplitProgram:
    """The trace of `function(*arrays)`, which updates one weight of `shape`, split between the kernel and XLA.

    Attributes:
        program: The whole trace.
        result_structure: The tree structure of the function's result.
        sizes: The weight's numbers of rows, blocks and lanes.
        tiled_values: The values that the kernel holds. Each has an element for each of the weight's, or for each block.
        kernel_operations: The kernel's operations, in order.
        kernel_inputs: What the kernel reads.
        literals: The scalars that are known while tracing.
    """

    def __init__(self, function: Callable[..., Any], arrays: Sequence[Any], shape: Shape) -> None:
        # `disable_jit` inlines functions such as `jnp.where`. Rounding without bitcasts needs an op that Mosaic lacks.
        with jax.disable_jit(), AVOID_BITCASTS(False):
            self.program, self.result_structure = trace_program(function, arrays)
        block_count = shape[-1] // BLOCK_SIZE
        self._weight_shape = shape
        self._scale_shape = (*shape[:-1], block_count)
        self._blocked_shape = (*self._scale_shape, BLOCK_SIZE)
        self.sizes = (math.prod(shape[:-1]), block_count, BLOCK_SIZE)

        self.tiled_values = {value for value in self.program.inputs if value.aval.shape in (shape, self._scale_shape)}
        self.kernel_operations: list[Operation] = []
        self.kernel_inputs: dict[tuple[Value, Shape], KernelInput] = {}
        self.literals = {
            value: np.asarray(constant, value.aval.dtype)
            for value, constant in self.program.constants.items()
            if not isinstance(constant, jax.Array) and not value.aval.shape
        }
        self._xla_operations: list[Operation] = []
        self._partial_reductions: dict[Value, PartialReduction] = {}
        self._varying_axes: dict[Value, set[int]] = {}
        self._values_after_kernel: set[Value] = set()
        for op in list_live_operations(self.program):
            self._assign_operation(op)

    def get_tile_axes(self, shape: Shape) -> tuple[int, ...]:
        """Returns the axes that a tile of a value of `shape` has."""
        if shape == self._scale_shape:
            return ROWS, BLOCKS
        return ROWS, BLOCKS, LANES

    def list_kernel_outputs(self) -> list[Value]:
        """Returns the results that the kernel writes."""
        outputs = dict.fromkeys(self.program.outputs)
        return [value for value in outputs if value in self.tiled_values and value not in self.program.inputs]

    def list_partial_reductions(self) -> list[PartialReduction]:
        """Returns the distinct reductions that the kernel starts. All that include a value's last axis share one."""
        return list(dict.fromkeys(self._partial_reductions.values()))

    def compute_kernel_inputs(self, arrays: Sequence[Array]) -> list[Array]:
        """Returns the arrays of `kernel_inputs`, each with only its own axes."""
        environment = self._evaluate_xla_operations(arrays, {})
        inputs = []
        for value, shape, axes in self.kernel_inputs.values():
            compact_shape = [size if self._get_tile_axis(axis) in axes else 1 for axis, size in enumerate(shape)]
            array = jnp.broadcast_to(environment[value], compact_shape)
            inputs.append(array.reshape([self.sizes[axis] for axis in axes]))
        return inputs

    def compute_result(
        self, arrays: Sequence[Array], kernel_outputs: Sequence[Array], partial_results: Sequence[Array]
    ) -> Any:
        """Returns the function's result, from the kernel's outputs and its partial results, which have tiles first."""
        known = {}
        for value, array in zip(self.list_kernel_outputs(), kernel_outputs, strict=True):
            known[value] = array.reshape(value.aval.shape)
        per_tile = dict(zip(self.list_partial_reductions(), partial_results, strict=True))
        for op in self._xla_operations:
            output = op.outputs[0]
            partial = self._partial_reductions.get(output)
            if partial is None:
                continue
            reduced = partial.reduction.reduce(per_tile[partial], (0,))
            if partial.is_per_row:
                per_row = reduced.reshape(*self._weight_shape[:-1], 1)
                reduced = partial.reduction.reduce(per_row, tuple(op.equation.params["axes"]))
            known[output] = reduced.reshape(output.aval.shape)

        environment = self._evaluate_xla_operations(arrays, known)
        leaves = [_broadcast_if_needed(environment[value], value.aval.shape) for value in self.program.outputs]
        return jax.tree.unflatten(self.result_structure, leaves)

    def _evaluate_xla_operations(self, arrays: Sequence[Array], known: dict[Value, Array]) -> dict[Value, Array]:
        """Evaluates those of XLA's operations whose inputs follow from `arrays` and `known`."""
        environment = self.program.create_environment(arrays) | known
        available = set(environment)
        operations = []
        for op in self._xla_operations:
            if op.outputs[0] not in self._partial_reductions and available.issuperset(op.inputs):
                operations.append(op)
                available.update(op.outputs)
        return evaluate_operations(operations, environment, self._interpret_compactly)

    def _interpret_compactly(self, op: Operation, environment: Mapping[Value, Array]) -> Sequence[Array]:
        """Computes the outputs with size 1 on the axes along which they do not vary. XLA would write them out whole."""
        output = op.outputs[0]
        params = op.equation.params
        varying_axes = self._get_varying_axes(output)
        shape = tuple(size if axis in varying_axes else 1 for axis, size in enumerate(output.aval.shape))
        if op.primitive_name == "iota":
            return [lax.broadcasted_iota(output.aval.dtype, shape, params["dimension"])]
        if op.primitive_name == "broadcast_in_dim":
            return [lax.broadcast_in_dim(environment[op.inputs[0]], shape, params["broadcast_dimensions"])]
        inputs = []
        for value in op.inputs:
            input_shape = shape if is_elementwise_operation(op) else value.aval.shape
            inputs.append(_broadcast_if_needed(environment[value], input_shape))
        return op.bind_inputs(*inputs)

    def _assign_operation(self, op: Operation) -> None:
        """Assigns `op` to XLA, to the kernel, or as a partial reduction to both."""
        output = op.outputs[0]
        varying_axes = self._infer_varying_axes(op)
        self._varying_axes[output] = varying_axes
        spans_rows_and_columns = len(self._weight_shape) - 1 in varying_axes and len(varying_axes) > 1
        is_full_size = (
            is_elementwise_operation(op) and output.aval.shape == self._weight_shape and spans_rows_and_columns
        )
        needs_reduction = not self._values_after_kernel.isdisjoint(op.inputs)

        if not is_full_size and self.tiled_values.isdisjoint(op.inputs):
            self._xla_operations.append(op)
            if needs_reduction:
                self._values_after_kernel.update(op.outputs)
            if op.primitive_name in ("convert_element_type", "broadcast_in_dim") and op.inputs[0] in self.literals:
                self.literals[output] = self.literals[op.inputs[0]].astype(output.aval.dtype)
        elif partial := self._parse_partial_reduction(op):
            self._partial_reductions[output] = partial
            self._xla_operations.append(op)
            self._values_after_kernel.add(output)
            self._add_kernel_input(op.inputs[0], self._weight_shape)
        elif needs_reduction:
            raise UnsupportedRuleError("its step needs a sum or maximum over the weight first")
        elif self._is_block_local(op):
            self.kernel_operations.append(op)
            self.tiled_values.add(output)
            for value, shape in list_tile_operands(op):
                self._add_kernel_input(value, shape)
        else:
            raise UnsupportedRuleError(f"it applies `{op.primitive_name}` to an array of the weight's size")

    def _add_kernel_input(self, value: Value, shape: Shape) -> None:
        is_computed_in_kernel = value in self.tiled_values and value not in self.program.inputs
        if value in self.literals or is_computed_in_kernel:
            return
        varying_axes = {self._get_tile_axis(axis) for axis in self._get_varying_axes(value)}
        axes = tuple(axis for axis in self.get_tile_axes(shape) if min(axis, BLOCKS) in varying_axes)
        self.kernel_inputs[value, shape] = KernelInput(value, shape, axes)

    def _get_tile_axis(self, weight_axis: int) -> int:
        return ROWS if weight_axis < len(self._weight_shape) - 1 else BLOCKS

    def _get_varying_axes(self, value: Value) -> set[int]:
        if value in self._varying_axes:
            return self._varying_axes[value]
        return {axis for axis, size in enumerate(value.aval.shape) if size > 1}

    def _infer_varying_axes(self, op: Operation) -> set[int]:
        """Returns the axes along which the output may vary. An index's row and column thus stay vectors."""
        params = op.equation.params
        if op.primitive_name == "iota":
            return {params["dimension"]}
        if op.primitive_name == "broadcast_in_dim":
            return {params["broadcast_dimensions"][axis] for axis in self._get_varying_axes(op.inputs[0])}
        if is_elementwise_operation(op):
            return set[int]().union(*map(self._get_varying_axes, op.inputs))
        return self._get_varying_axes(op.outputs[0])

    def _parse_partial_reduction(self, op: Operation) -> PartialReduction | None:
        if op.primitive_name not in _REDUCTIONS:
            return None
        operand = op.inputs[0]
        if operand.aval.shape != self._weight_shape or operand.aval.dtype != "float32":
            return None
        axes = op.equation.params["axes"]
        last_axis = len(self._weight_shape) - 1
        is_per_row = last_axis in axes
        if not is_per_row and len(axes) != last_axis:  # It reduces only some of the row axes.
            return None
        return PartialReduction(operand, _REDUCTIONS[op.primitive_name], is_per_row)

    def _is_block_local(self, op: Operation) -> bool:
        """Returns whether each block of the output depends only on the same block of the inputs."""
        output_shape = op.outputs[0].aval.shape
        shapes = op.inputs[0].aval.shape, output_shape
        params = op.equation.params
        rank = len(self._weight_shape)
        match op.primitive_name:
            case "reshape":
                return set(shapes) <= {self._weight_shape, self._blocked_shape} and params["dimensions"] is None
            case "pad":
                return not np.any(params["padding_config"])
            case "reduce_max":
                return shapes == (self._blocked_shape, self._scale_shape) and tuple(params["axes"]) == (rank,)
            case "broadcast_in_dim":
                adds_last_axis = tuple(params["broadcast_dimensions"]) == tuple(range(rank))
                return shapes == (self._scale_shape, self._blocked_shape) and adds_last_axis
            case "slice" | "copy" | "stop_gradient":
                return shapes[0] == output_shape
        keeps_shape = all(value.aval.shape == output_shape for value in op.inputs if value in self.tiled_values)
        is_tiled_shape = output_shape in (self._weight_shape, self._blocked_shape, self._scale_shape)
        return is_elementwise_operation(op) and keeps_shape and is_tiled_shape


def is_elementwise_operation(op: Operation) -> bool:
    """Returns whether `op` is element-wise, and Mosaic can compute it."""
    if op.primitive_name == "bitcast_convert_type":
        return op.inputs[0].aval.shape == op.outputs[0].aval.shape
    return op.primitive_name in _ELEMENTWISE_PRIMITIVES


def list_tile_operands(op: Operation) -> list[tuple[Value, Shape]]:
    """Returns each value that an operation of the kernel reads, with the shape that it is broadcast to."""
    if is_elementwise_operation(op):
        return [(value, op.outputs[0].aval.shape) for value in op.inputs]
    return [(op.inputs[0], op.inputs[0].aval.shape)]


def _broadcast_if_needed(x: Array, shape: Shape) -> Array:
    return x if np.shape(x) == shape else jnp.broadcast_to(x, shape)
