"""A traced function as a flat list of operations, and its evaluator. No other module parses a jaxpr."""

import dataclasses
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import partial_eval

_CALL_PRIMITIVES = ("jit", "remat2")
_ELEMENTWISE_PRIMITIVES = {
    *("add", "sub", "mul", "div", "neg", "abs", "sign", "max", "min", "clamp", "sqrt", "rsqrt", "square"),
    *("integer_pow", "pow", "exp", "log", "select_n", "convert_element_type", "copy"),
    *("eq", "ne", "lt", "le", "gt", "ge", "and", "or"),
}


@dataclasses.dataclass(eq=False, frozen=True)
class Value:
    """An array of the traced function. A jaxpr's variables are not unique, since one jaxpr may be inlined twice."""

    aval: Any

    @property
    def is_float(self) -> bool:
        """Whether it can have a gradient."""
        return hasattr(self.aval, "dtype") and jnp.issubdtype(self.aval.dtype, jnp.inexact)


@dataclasses.dataclass(eq=False, frozen=True)
class Checkpoint:
    """The arguments of one `jax.checkpoint`."""

    policy: Callable[..., bool] | None
    prevent_cse: bool


class Operation(NamedTuple):
    """One equation. `checkpoint` is the inlined `jax.checkpoint` that contained it, if any."""

    equation: Any
    inputs: list[Value]
    outputs: list[Value]
    checkpoint: Checkpoint | None = None

    @property
    def primitive_name(self) -> str:
        """The name of the equation's primitive."""
        return str(self.equation.primitive.name)

    def contains_primitive(self, name: str) -> bool:
        """Returns whether this is the primitive `name`, or calls a function that contains it."""
        return _contains_primitive(self.equation, name)

    def bind_inputs(self, *arrays: Any) -> Sequence[Any]:
        """Applies the primitive to `arrays`, and returns its outputs."""
        primitive = self.equation.primitive
        with self.equation.ctx.manager:
            result = primitive.bind(*arrays, **primitive.get_bind_params(self.equation.params))
        return result if primitive.multiple_results else [result]


class Program(NamedTuple):
    """The operations in order, with every `jit` that contains a scan or a checkpoint inlined."""

    inputs: list[Value]
    constants: dict[Value, Any]
    operations: list[Operation]
    outputs: list[Value]

    def create_environment(self, arrays: Iterable[Any]) -> dict[Value, Any]:
        """Returns the arrays of the constants and the inputs."""
        return self.constants | dict(zip(self.inputs, arrays, strict=True))


class Scan(NamedTuple):
    """A `lax.scan`. `body` maps the constants, the carry and a slice of each scanned input to a flat list."""

    body: Callable[..., list[Any]]
    length: int
    reverse: bool
    unroll: int
    constants: list[Value]
    carry: list[Value]
    scanned: list[Value]
    carry_out: list[Value]
    stacked_out: list[Value]


def _bind_operation(operation: Operation, environment: Mapping[Value, Any]) -> Sequence[Any]:
    return operation.bind_inputs(*(environment[value] for value in operation.inputs))


def evaluate_operations(
    operations: Iterable[Operation],
    environment: Mapping[Value, Any],
    interpret: Callable[[Operation, Mapping[Value, Any]], Sequence[Any]] = _bind_operation,
) -> dict[Value, Any]:
    """Evaluates operations in order.

    Args:
        operations: The operations.
        environment: The arrays of the values that they read and do not compute.
        interpret: Computes one operation's outputs from the arrays so far. The default binds its primitive.

    Returns:
        A copy of `environment` that also has every operation's outputs.
    """
    arrays = dict(environment)
    for operation in operations:
        arrays.update(zip(operation.outputs, interpret(operation, arrays), strict=True))
    return arrays


def trace_program(
    function: Callable[..., Any], arrays: Sequence[Any], inline_checkpoints: bool = False
) -> tuple[Program, Any]:
    """Traces `function(*arrays)`, and returns the program and the tree structure of its result.

    With `inline_checkpoints`, the outermost `jax.checkpoint`s are inlined too.
    """
    closed_jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)(*arrays)
    inputs = [Value(var.aval) for var in closed_jaxpr.jaxpr.invars]
    program = Program(inputs, constants={}, operations=[], outputs=[])
    program.outputs.extend(_inline_jaxpr(closed_jaxpr, inputs, program, inline_checkpoints))
    return program, jax.tree.structure(shapes)


def _inline_jaxpr(
    closed_jaxpr: Any, inputs: Sequence[Value], program: Program, inline_checkpoints: bool
) -> list[Value]:
    """Appends the jaxpr's constants and operations to `program`, and returns its outputs."""
    jaxpr = closed_jaxpr.jaxpr
    values = dict(zip(jaxpr.invars, inputs, strict=True))

    def add_constant(aval: Any, array: Any) -> Value:
        value = Value(aval)
        program.constants[value] = array
        return value

    def read_atom(atom: Any) -> Value:
        if isinstance(atom, core.Literal):
            return add_constant(atom.aval, atom.val)
        return values[atom]

    for var, array in zip(jaxpr.constvars, closed_jaxpr.consts, strict=True):
        values[var] = add_constant(var.aval, array)
    for equation in jaxpr.eqns:
        operands = [read_atom(atom) for atom in equation.invars]
        if equation.primitive.name == "jit" and _contains_scan_or_checkpoint(equation):
            results = _inline_jaxpr(equation.params["jaxpr"], operands, program, inline_checkpoints)
        elif equation.primitive.name == "remat2" and inline_checkpoints:
            results = _inline_checkpoint(equation, operands, program)
        else:
            results = [Value(var.aval) for var in equation.outvars]
            program.operations.append(Operation(equation, operands, results))
        values.update(zip(equation.outvars, results, strict=True))
    return [read_atom(atom) for atom in jaxpr.outvars]


def _inline_checkpoint(equation: Any, inputs: Sequence[Value], program: Program) -> list[Value]:
    start = len(program.operations)
    body = core.ClosedJaxpr(_get_inner_jaxpr(equation), ())
    outputs = _inline_jaxpr(body, inputs, program, inline_checkpoints=False)
    prevent_cse = any(jax.tree.leaves(equation.params["prevent_cse"]))
    checkpoint = Checkpoint(equation.params["policy"], prevent_cse)
    program.operations[start:] = [op._replace(checkpoint=checkpoint) for op in program.operations[start:]]
    return outputs


def _contains_primitive(equation: Any, name: str) -> bool:
    if equation.primitive.name == name:
        return True
    inner_equations = (inner for jaxpr in core.jaxprs_in_params(equation.params) for inner in jaxpr.eqns)
    return any(_contains_primitive(inner, name) for inner in inner_equations)


def _contains_scan_or_checkpoint(equation: Any) -> bool:
    if equation.primitive.name == "jit":
        return any(map(_contains_scan_or_checkpoint, _get_inner_jaxpr(equation).eqns))
    return equation.primitive.name in ("scan", "remat2")


def _get_inner_jaxpr(equation: Any) -> Any:
    inner = equation.params["jaxpr"]
    return getattr(inner, "jaxpr", inner)


def parse_scan(operation: Operation) -> Scan | None:
    """Returns the parts of a scan that has no side effects, or None for any other operation.

    JAX's versions name a scan's parameters differently, so the parts are identified by their ranks.
    """
    if operation.primitive_name != "scan" or operation.equation.effects:
        return None
    body = _get_inner_jaxpr(operation.equation)
    params = operation.equation.params

    def count_unsliced(values: list[Value], body_atoms: list[Any]) -> int:
        return sum(value.aval.ndim == atom.aval.ndim for value, atom in zip(values, body_atoms, strict=True))

    carry_count = count_unsliced(operation.outputs, body.outvars)
    carry_end = count_unsliced(operation.inputs, body.invars)
    carry_start = carry_end - carry_count
    return Scan(
        body=core.jaxpr_as_fun(params["jaxpr"]),
        length=params["length"],
        reverse=params["reverse"],
        unroll=params["unroll"],
        constants=operation.inputs[:carry_start],
        carry=operation.inputs[carry_start:carry_end],
        scanned=operation.inputs[carry_end:],
        carry_out=operation.outputs[:carry_count],
        stacked_out=operation.outputs[carry_count:],
    )


def list_live_operations(program: Program) -> list[Operation]:
    """Returns the operations that the program's outputs depend on, in order."""
    needed = set(program.outputs)
    live = []
    for operation in reversed(program.operations):
        if not needed.isdisjoint(operation.outputs):
            needed.update(operation.inputs)
            live.append(operation)
    return live[::-1]


def find_differentiated_values(operations: Sequence[Operation], results: Collection[Value]) -> set[Value]:
    """Returns the values that receive a cotangent from `results`."""
    found = set(results)
    for operation in reversed(operations):
        output_flags = [value in found for value in operation.outputs]
        input_flags, output_flags = _propagate_cotangent_flags(operation.equation, output_flags)
        pairs = zip([*operation.inputs, *operation.outputs], [*input_flags, *output_flags], strict=True)
        found.update(value for value, has_cotangent in pairs if has_cotangent and value.is_float)
    return found


def _propagate_cotangent_flags(equation: Any, output_flags: list[bool]) -> tuple[list[bool], list[bool]]:
    """Returns which inputs receive a cotangent, and `output_flags` extended by each scan carry that receives one."""
    name = equation.primitive.name
    input_count = len(equation.invars)
    if not any(output_flags) or name == "stop_gradient":
        return [False] * input_count, output_flags
    if name not in (*_CALL_PRIMITIVES, "scan"):
        return [True] * input_count, output_flags

    body = _get_inner_jaxpr(equation)
    flagged_ids = {id(atom) for atom, flag in zip(body.outvars, output_flags, strict=True) if flag}
    for inner in reversed(body.eqns):
        flags, _ = _propagate_cotangent_flags(inner, [id(var) in flagged_ids for var in inner.outvars])
        flagged_ids.update(id(atom) for atom, flag in zip(inner.invars, flags, strict=True) if flag)
    input_flags = [id(var) in flagged_ids for var in body.invars]
    if name != "scan":
        return input_flags, output_flags

    inputs = [Value(atom.aval) for atom in equation.invars]
    outputs = [Value(var.aval) for var in equation.outvars]
    scan = parse_scan(Operation(equation, inputs, outputs))
    if scan is None:
        return [True] * input_count, output_flags
    # A carry that the body differentiates gets a cotangent in the previous iteration. Iterate to a fixed point.
    carry = slice(len(scan.constants), len(scan.constants) + len(scan.carry))
    extended_flags = list(output_flags)
    for index, flag in enumerate(input_flags[carry]):
        extended_flags[index] |= flag
    if extended_flags != output_flags:
        return _propagate_cotangent_flags(equation, extended_flags)
    input_flags[carry] = output_flags[: len(scan.carry)]
    return input_flags, output_flags


def is_elementwise(function: Callable[[Any], Any], trees: Sequence[Any]) -> bool:
    """Tests, by tracing, whether a function treats every element of its arrays independently.

    Args:
        function: A function of one tree of arrays.
        trees: Example arguments, which may differ in their shapes.

    Returns:
        Whether `function` has only element-wise operations, and the same ones for each of `trees`.
    """
    first, *others = (_describe_dataflow(jax.make_jaxpr(function)(tree).jaxpr) for tree in trees)
    return all(name for name, _ in first) and all(other == first for other in others)


def _describe_dataflow(jaxpr: Any) -> list[tuple[str | None, list]]:
    """Returns each equation's primitive, or None if it is not element-wise, with its numbered variables."""
    numbers = {id(var): number for number, var in enumerate(jaxpr.invars)}

    def describe_atom(atom: Any) -> str | int:
        if isinstance(atom, core.Literal):
            return repr(atom.val)
        return numbers.setdefault(id(atom), len(numbers))

    description: list[tuple[str | None, list]] = []
    for equation in jaxpr.eqns:
        name = equation.primitive.name
        is_scalar = not any(atom.aval.shape for atom in equation.invars) and name != "iota"
        is_allowed = name in (*_ELEMENTWISE_PRIMITIVES, "jit") or (is_scalar and not name.startswith("random"))
        atoms = [describe_atom(atom) for atom in (*equation.invars, *equation.outvars)]
        description.append((name if is_allowed else None, atoms))
        if name == "jit":
            description += _describe_dataflow(_get_inner_jaxpr(equation))
    description.append(("results", [describe_atom(atom) for atom in jaxpr.outvars]))
    return description


def find_dependencies(function: Callable[..., Sequence[Any]], arrays: Sequence[Any]) -> list[set[int]]:
    """Returns, for each result of `function(*arrays)`, the indices of the arrays that it depends on."""
    program, _ = trace_program(function, arrays)

    def merge_dependencies(operation: Operation, known: Mapping[Value, set[int]]) -> list[set[int]]:
        indices = set[int]().union(*(known.get(value, ()) for value in operation.inputs))
        return [indices] * len(operation.outputs)

    inputs = {value: {index} for index, value in enumerate(program.inputs)}
    dependencies = evaluate_operations(program.operations, inputs, merge_dependencies)
    return [dependencies.get(value, set()) for value in program.outputs]


def find_used_inputs(function: Callable[[Any], Any], tree: Any) -> Any:
    """Returns a tree like `tree`, which says whether any result of `function(tree)` depends on each array."""
    jaxpr = jax.make_jaxpr(function)(tree).jaxpr
    _, is_used = partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))
    structure: Any = jax.tree.structure(tree)
    return jax.tree.unflatten(structure, is_used[len(is_used) - structure.num_leaves :])
