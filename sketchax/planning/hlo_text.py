"""Parses HLO text into computations, instructions and shapes."""

import dataclasses
import math
import re
from typing import NamedTuple

_INSTRUCTION = re.compile(r"\s+(ROOT )?%([\w.\-]+) = (.*?) ([a-z][a-z\-]*)\((.*?)\)(,.*)?$")
_COMPUTATION_HEADER = re.compile(r"(ENTRY )?%([\w.\-]+) .*\{$")
_ARRAY_TYPE = re.compile(r"\b(pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")
_NAME = re.compile(r"%([\w.\-]+)")
_CALLEE_ATTRIBUTES = "calls|to_apply|body|(?:true|false)_computation|branch_computations"


class Shape(NamedTuple):
    """An array's dtype as HLO names it, such as "bf16", its dimensions and its bytes."""

    dtype: str
    dims: tuple[int, ...]
    bytes: float


@dataclasses.dataclass(frozen=True)
class Instruction:
    """One line of a computation: `%name = shapes op(arguments), attributes`."""

    name: str
    op: str
    shapes: tuple[Shape, ...]
    arguments: str
    attributes: str

    @property
    def operands(self) -> list[str]:
        """The names of the instructions whose results it reads."""
        return _NAME.findall(self.arguments)

    @property
    def bytes(self) -> float:
        """The bytes of its results."""
        return sum(shape.bytes for shape in self.shapes)

    @property
    def size(self) -> int:
        """The number of elements in its results."""
        return sum(math.prod(shape.dims) for shape in self.shapes)

    def list_callees(self, attribute_pattern: str = _CALLEE_ATTRIBUTES) -> list[str]:
        """Returns the names of the computations in the attributes that match `attribute_pattern`."""
        values = re.findall(rf"\b(?:{attribute_pattern})=(\{{.*?\}}|%[\w.\-]+)", self.attributes)
        return _NAME.findall(" ".join(values))


def parse_computations(text: str) -> tuple[dict[str, dict[str, Instruction]], dict[str, Instruction], str]:
    """Parses an HLO module.

    Args:
        text: The result of `compiled.as_text()`.

    Returns:
        Each computation's instructions by name, each computation's root instruction, and the name of the entry.
    """
    computations: dict[str, dict[str, Instruction]] = {}
    roots = {}
    entry = ""
    computation = ""
    for line in text.splitlines():
        if header := _COMPUTATION_HEADER.match(line):
            is_entry, computation = header.groups()
            computations[computation] = {}
            if is_entry:
                entry = computation
        elif match := _INSTRUCTION.match(line):
            is_root, name, shapes, op, arguments, attributes = match.groups("")
            instruction = Instruction(name, op, _parse_shapes(shapes), arguments, attributes)
            computations[computation][name] = instruction
            if is_root:
                roots[computation] = instruction
    return computations, roots, entry


def _parse_shapes(text: str) -> tuple[Shape, ...]:
    shapes = []
    for dtype, bits, dims_text in _ARRAY_TYPE.findall(text):
        dims = tuple(int(size) for size in dims_text.split(",") if size)
        item_bytes = int(bits or 8) / 8
        shapes.append(Shape(dtype, dims, item_bytes * math.prod(dims)))
    return tuple(shapes)
