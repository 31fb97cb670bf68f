"""The memory that arrays and compiled programs take, and the memory that a device has for them."""

import math
from typing import Any

import jax
import numpy as np
import psutil
from jax.experimental import multihost_utils
from jax.extend import core
from jax.sharding import Mesh

from sketchax.planning.targets import is_compile_only
from sketchax.utils.accelerators import Accelerator, find_accelerator

DEFAULT_MEMORY_FRACTION = 0.75
"""The fraction of a GPU's memory that JAX takes by default."""
USABLE_MEMORY_FRACTION = 0.95
"""The fraction of a GPU's memory that JAX can take beside CUDA's own context."""

_UNFRAGMENTED_FRACTION = 0.97  # The fraction of an allocator's pool that one program can rely on.


def count_elements(tree: Any) -> int:
    """Returns the number of elements in a `tree` of real or abstract arrays."""
    return sum(leaf.size for leaf in jax.tree.leaves(tree))


def count_bytes(tree: Any, per_device: bool = False) -> int:
    """Counts the bytes of arrays.

    Args:
        tree: Real or abstract arrays.
        per_device: Whether to count only one device's shards.

    Returns:
        The total.
    """
    total = 0
    for leaf in jax.tree.leaves(tree):
        shape = leaf.sharding.shard_shape(leaf.shape) if per_device else leaf.shape
        total += math.prod(shape) * leaf.dtype.itemsize
    return total


def get_peak_bytes(compiled: jax.stages.Compiled) -> int:
    """Returns the compiler's count of the arguments, results and scratch of `compiled`, on one device."""
    analysis: Any = compiled.memory_analysis()
    io_bytes = analysis.argument_size_in_bytes + analysis.output_size_in_bytes - analysis.alias_size_in_bytes
    return int(io_bytes + analysis.temp_size_in_bytes)


def count_stacked_bytes(jaxpr: core.Jaxpr) -> int:
    """Bounds a program's scratch memory from below without compiling it.

    Args:
        jaxpr: The traced program.

    Returns:
        The maximum, over its scans, of the bytes of the outputs that a scan stacks.
    """
    sizes = [count_stacked_bytes(inner) for inner in core.subjaxprs(jaxpr)]
    for equation in jaxpr.eqns:
        if equation.primitive.name != "scan":
            continue
        outputs: list[Any] = [variable.aval for variable in equation.outvars]
        body_outputs = equation.params["jaxpr"].out_avals
        stacked = [output for output, inner in zip(outputs, body_outputs, strict=True) if output.ndim > inner.ndim]
        sizes.append(count_bytes(stacked))
    return max(sizes, default=0)


def get_max_program_bytes(card: Accelerator) -> float:
    """Returns the bytes that one program may take on `card` if JAX is given `USABLE_MEMORY_FRACTION` of it."""
    return _UNFRAGMENTED_FRACTION * USABLE_MEMORY_FRACTION * card.memory


def get_memory_limit(mesh: Mesh) -> float:
    """Returns the bytes that a step may take on each device of `mesh`. Every host gets the same number."""
    device = mesh.devices.flat[0]
    if is_compile_only(device):
        card = find_accelerator(device.device_kind)
        return get_max_program_bytes(card) if card else math.inf
    if device.platform == "cpu":
        limit = DEFAULT_MEMORY_FRACTION * psutil.virtual_memory().total / len(mesh.local_devices)
    else:
        limit = _UNFRAGMENTED_FRACTION * get_allocator_limit(mesh.local_devices[0])
    if mesh.is_multi_process:
        return float(multihost_utils.process_allgather(np.float32(limit)).min())
    return limit


def get_allocator_limit(device: Any) -> float:
    """Returns the size in bytes of the memory pool of a local `device`, or infinity if it reports none."""
    stats = device.memory_stats() or {}
    return stats.get("bytes_limit", math.inf)
