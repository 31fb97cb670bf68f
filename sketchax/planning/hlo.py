"""Reads a compiled program's HLO text: the FLOPs and memory traffic of its kernels, and its collectives."""

import collections
import dataclasses
import math
import re
from collections.abc import Iterator
from typing import NamedTuple

from sketchax.planning.hlo_text import Instruction, Shape, parse_computations

_COLLECTIVE_OPS = ("all-gather", "reduce-scatter", "all-reduce", "all-to-all", "collective-permute")
_CONTROL_FLOW_OPS = ("while", "call", "conditional")
_OPS_WITHOUT_KERNEL = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "after-all", "opt-barrier"}
_SLICE_OPS = {"slice", "dynamic-slice", "gather"}
_UPDATE_OPERANDS = {"dynamic-update-slice": 1, "scatter": 2}  # The index of the operand with the new values.
_LIBRARY_CALL = re.compile(r'custom_call_target="__cu(blas|dnn)')


@dataclasses.dataclass(frozen=True)
class Kernel:
    """One kernel.

    Attributes:
        name: The name of its instruction.
        kind: "matmul", "attention" or "other". Only the first two have `flops`.
        operand_dtype: What a matmul multiplies, such as "bf16", or "tf32" for float32 at the default precision.
        flops: The FLOPs of one run.
        bytes: The bytes that one run reads and writes.
        runs: How often it runs in one call of the program.
        result: Its first result.
        source: The JAX operation that it came from, with its scopes.
    """

    name: str
    kind: str
    operand_dtype: str
    flops: float
    bytes: float
    runs: int
    result: Shape
    source: str


@dataclasses.dataclass(frozen=True)
class Collective:
    """One collective instruction, as one device sees it.

    Attributes:
        kind: "all-gather", "reduce-scatter", "all-reduce", "all-to-all" or "collective-permute".
        operands: XLA combines several arrays into one instruction.
        devices: The size of the group that takes part.
        runs: How often it runs in one call of the program.
        computation: The name of the loop body or other computation that holds it.
        overlapped_matmuls: The matmul and attention kernels scheduled between its start and its end.
    """

    kind: str
    operands: tuple[Shape, ...]
    devices: int
    runs: int
    computation: str
    overlapped_matmuls: int

    @property
    def bytes_sent(self) -> float:
        """What one device sends over all runs, by the ring algorithm."""
        remote_fraction = (self.devices - 1) / self.devices
        factors = {"all-gather": self.devices - 1, "all-reduce": 2 * remote_fraction, "collective-permute": 1}
        operand_bytes = sum(shape.bytes for shape in self.operands)
        return self.runs * factors.get(self.kind, remote_fraction) * operand_bytes


class _FlopCount(NamedTuple):
    """The `Kernel` fields of the same names."""

    kind: str = "other"
    operand_dtype: str = ""
    flops: float = 0


class Program:
    """A compiled program. All figures are for one device and one call.

    A loop counts as often as it runs, or once if its trip count is not static. A conditional counts as its costliest
    branch.

    Args:
        text: The result of `compiled.as_text()`.
    """

    def __init__(self, text: str) -> None:
        self._computations, self._roots, self._entry = parse_computations(text)
        partitions = re.search(r"num_partitions=(\d+)", text)
        self._device_count = int(partitions[1]) if partitions else 1

    def list_kernels(self) -> list[Kernel]:
        """Returns every kernel except the collectives, in the order of the schedule.

        The bytes ignore caches. A slice reads only its part, and an update in place writes only its part.
        """
        kernels = []
        for computation, instruction, runs in self._executed(self._entry):
            byte_count = self._traffic(computation, instruction)
            if not byte_count:
                continue
            kind, dtype, flops = self._count_flops(computation, instruction)
            op_name = re.search(r'op_name="(.*?)"', instruction.attributes)
            source = op_name[1] if op_name else ""
            result = instruction.shapes[0]
            kernels.append(Kernel(instruction.name, kind, dtype, flops, byte_count, runs, result, source))
        return kernels

    def bytes_moved(self) -> int:
        """Returns the bytes that all kernels read and write."""
        return round(sum(kernel.runs * kernel.bytes for kernel in self.list_kernels()))

    def collectives(self) -> list[Collective]:
        """Returns every collective instruction, in the order of the schedule."""
        collectives = []
        for computation, instruction, runs in self._executed(self._entry):
            operation = instruction
            if instruction.op.endswith("-start") and instruction.list_callees("calls"):  # An asynchronous wrapper.
                operation = self._roots[instruction.list_callees()[0]]
            kind = operation.op.removesuffix("-start")
            if kind not in _COLLECTIVE_OPS:
                continue
            scope = self._computations[computation]
            operands = tuple(shape for name in instruction.operands for shape in scope[name].shapes)
            group_size = self._get_group_size(operation.attributes)
            overlapped_count = self._count_overlapped_matmuls(computation, instruction)
            collectives.append(Collective(kind, operands, group_size, runs, computation, overlapped_count))
        return collectives

    def bytes_exchanged(self) -> int:
        """Returns the bytes that a device sends to others."""
        return round(sum(collective.bytes_sent for collective in self.collectives()))

    def _executed(self, computation: str, runs: int = 1) -> Iterator[tuple[str, Instruction, int]]:
        """Yields each instruction that runs, with its computation and its run count. Control flow is expanded."""
        for instruction in self._computations[computation].values():
            if instruction.op not in _CONTROL_FLOW_OPS:
                yield computation, instruction, runs
                continue
            trip_count = re.search(r'"known_trip_count":\{"n":"(\d+)"', instruction.attributes)
            inner_runs = runs * int(trip_count[1]) if trip_count else runs
            branches = [list(self._executed(name, inner_runs)) for name in instruction.list_callees()]
            yield from max(branches, key=self._sum_traffic)

    def _sum_traffic(self, executed: list[tuple[str, Instruction, int]]) -> float:
        return sum(runs * self._traffic(computation, instruction) for computation, instruction, runs in executed)

    def _count_flops(self, computation: str, instruction: Instruction) -> _FlopCount:
        scope = self._computations[computation]
        operands = [shape for name in instruction.operands[:2] for shape in scope[name].shapes[:1]]
        attention_target = re.search(r'custom_call_target="__cudnn\$fmha(\w+)', instruction.attributes)
        if attention_target:
            return _count_attention_flops(instruction, operands, is_backward="Backward" in attention_target[1])
        if instruction.op == "dot" or 'custom_call_target="__cublas' in instruction.attributes:
            return _count_dot_flops(instruction, operands[0])
        if instruction.op == "convolution" or 'custom_call_target="__cudnn$conv' in instruction.attributes:
            return _count_convolution_flops(instruction, operands)
        fused_counts = []
        for callee in instruction.list_callees("calls"):
            fused_counts += [self._count_flops(callee, inner) for inner in self._computations[callee].values()]
        largest = max(fused_counts, key=lambda count: count.flops, default=_FlopCount())
        return largest._replace(flops=sum(count.flops for count in fused_counts))

    def _traffic(self, computation: str, instruction: Instruction) -> float:
        """Returns the bytes that one run of `instruction` reads and writes."""
        op = instruction.op.removesuffix("-start")
        scope = self._computations[computation]
        if op in _OPS_WITHOUT_KERNEL or op in _COLLECTIVE_OPS or op.endswith("-done"):
            return 0
        if "AllocateBuffer" in instruction.attributes:
            return 0
        if op in ("fusion", "async"):
            return self._count_fusion_traffic(instruction.list_callees()[0])
        if op in _SLICE_OPS:
            return 2 * instruction.bytes
        if op in _UPDATE_OPERANDS:
            new_values = scope[instruction.operands[_UPDATE_OPERANDS[op]]]
            pass_count = 3 if op == "scatter" else 2  # A scatter also reads the values that it replaces.
            return pass_count * new_values.bytes
        results = instruction.shapes
        if op == "copy":
            results = results[:1]  # An asynchronous copy lists its operand too.
        elif _LIBRARY_CALL.search(instruction.attributes) and len(results) > 1:
            results = results[:-1]  # The last result is the workspace.
        written_bytes = sum(shape.bytes for shape in results)
        read_bytes = sum(scope[name].bytes for name in set(instruction.operands))
        return written_bytes + read_bytes

    def _count_fusion_traffic(self, computation: str) -> float:
        """Walks from the results to the parameters, tracking the fraction of each value's elements that is read."""
        scope = self._computations[computation]
        root = self._roots[computation]
        if root.op in _COLLECTIVE_OPS:
            return 0
        # Direct uses of a value share their reads. Its slices are assumed to be disjoint.
        direct_fractions: dict[str, float] = collections.defaultdict(float)
        sliced_fractions: dict[str, float] = collections.defaultdict(float)
        total = 0.0
        results = [scope[name] for name in root.operands] if root.op == "tuple" else [root]
        for result in results:
            while result.op == "bitcast":
                result = scope[result.operands[0]]
            if result.op in _UPDATE_OPERANDS:
                direct_fractions.update(dict.fromkeys(result.operands[1:], 1.0))
                new_values = scope[result.operands[_UPDATE_OPERANDS[result.op]]]
                pass_count = 2 if result.op == "scatter" else 1
                total += pass_count * new_values.bytes
            else:
                direct_fractions[result.name] = 1.0
                total += result.bytes
        for instruction in reversed(scope.values()):
            fraction = min(1.0, direct_fractions[instruction.name] + sliced_fractions[instruction.name])
            if instruction.op == "parameter":
                total += fraction * instruction.bytes
            for index, name in enumerate(instruction.operands):
                if index == 0 and instruction.op in _SLICE_OPS:
                    sliced_fractions[name] += fraction * instruction.size / max(scope[name].size, 1)
                else:
                    direct_fractions[name] = max(direct_fractions[name], fraction)
        return total

    def _count_overlapped_matmuls(self, computation: str, start: Instruction) -> int:
        if not start.op.endswith("-start"):
            return 0
        schedule = list(self._computations[computation].values())
        count = 0
        for instruction in schedule[schedule.index(start) + 1 :]:
            if start.name in instruction.operands:
                break
            count += self._contains_matmul(instruction)
        return count

    def _contains_matmul(self, instruction: Instruction) -> bool:
        if instruction.op in ("dot", "convolution") or _LIBRARY_CALL.search(instruction.attributes):
            return True
        for callee in instruction.list_callees():
            if any(self._contains_matmul(inner) for inner in self._computations[callee].values()):
                return True
        return False

    def _get_group_size(self, attributes: str) -> int:
        if explicit_groups := re.search(r"replica_groups=\{\{([\d,]+)\}", attributes):
            return explicit_groups[1].count(",") + 1
        if iota_groups := re.search(r"replica_groups=\[\d+,(\d+)\]", attributes):
            return int(iota_groups[1])
        if mesh_groups := re.search(r"replica_groups=mesh\[(.*?)\].*?\{(.*?)\}", attributes):
            axis_sizes = dict(re.findall(r"'(\w+)'=(\d+)", mesh_groups[1]))
            axes = re.findall(r"'(\w+)'(?::\(\d+\)(\d+))?", mesh_groups[2])
            return math.prod(int(sub_axis_size or axis_sizes[axis]) for axis, sub_axis_size in axes)
        return self._device_count


def _count_attention_flops(instruction: Instruction, operands: list[Shape], is_backward: bool) -> _FlopCount:
    query, key = operands
    flops = 4.0 * math.prod(query.dims) * key.dims[1]  # Two matmuls, on (batch, time, heads, size).
    if "CAUSAL" in instruction.attributes:
        flops /= 2
    if is_backward:
        flops *= 2.5  # It recomputes the scores, and has four gradients.
    return _FlopCount("attention", query.dtype, flops)


def _count_dot_flops(instruction: Instruction, left: Shape) -> _FlopCount:
    contracting = re.search(r'lhs_contracting_dim\w*"?[=:][\[{](.*?)[\]}]', instruction.attributes)
    axes = re.findall(r"\d+", contracting[1]) if contracting else []
    contracted_size = math.prod(left.dims[int(axis)] for axis in axes)
    flops = 2.0 * math.prod(instruction.shapes[0].dims) * contracted_size
    dtype = left.dtype
    if dtype == "f32" and not re.search(r"operand_precision\W+highest", instruction.attributes, re.IGNORECASE):
        dtype = "tf32"
    return _FlopCount("matmul", dtype, flops)


def _count_convolution_flops(instruction: Instruction, operands: list[Shape]) -> _FlopCount:
    """A convolution and its two gradients have the same FLOPs, and differ in which array is the result."""
    first, second = operands
    output = instruction.shapes[0]
    kernel = second
    if "BackwardInput" in instruction.attributes:
        output = first
    elif "BackwardFilter" in instruction.attributes:
        output = second
        kernel = instruction.shapes[0]
    labels = re.search(r"dim_labels=\w+_(\w+)->", instruction.attributes)
    output_channels = kernel.dims[labels[1].index("o")] if labels else 1
    flops = 2.0 * math.prod(output.dims) * math.prod(kernel.dims) / output_channels
    return _FlopCount("matmul", first.dtype.replace("f32", "tf32"), flops)
