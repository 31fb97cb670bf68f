"""The mesh, the sharding of each weight on it, and the XLA options for programs over it."""

import collections
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import mesh_utils, multihost_utils
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from sketchax.cpu import compiler as cpu_compiler
from sketchax.errors import UserError, check_choice, check_integer
from sketchax.planning.memory import count_bytes, get_allocator_limit
from sketchax.planning.targets import is_compile_only
from sketchax.utils.mesh import MESH_AXES, SHARDING_RULES, create_partition_spec
from sketchax.utils.platform import get_target_platform
from sketchax.utils.trees import named_leaves

BATCH_SPEC = PartitionSpec(SHARDING_RULES["batch"])
_AXIS_TYPES = (AxisType.Auto,) * len(MESH_AXES)
# One all-gather fetches a whole layer, and each matrix's reduce-scatter starts as soon as its gradient exists.
_OVERLAP_COLLECTIVES = {
    "xla_gpu_enable_latency_hiding_scheduler": True,
    "xla_gpu_enable_all_gather_combine_by_dim": False,
    "xla_gpu_all_gather_combine_threshold_bytes": 2**30,
    "xla_gpu_reduce_scatter_combine_threshold_bytes": 2**18,
}
# Near the device's limit, XLA's rematerialization repeats matmuls, which costs more than `remat="full"` does.
_DISABLE_REMATERIALIZATION = {"xla_disable_hlo_passes": "rematerialization"}
# XLA merges matmuls that share an operand, and then copies the parts of the result. That helps only small ones.
_LIMIT_DOT_MERGING = {"xla_gpu_dot_merger_threshold_mb": 8}
# cuDNN's calls stay in the program, but their plans, which need a card, are not built.
_COMPILE_WITHOUT_DEVICE = {"xla_gpu_experimental_disable_binary_libraries": True}


def count_mesh_devices(sizes: Mapping[str, int]) -> int:
    """Validates the axis `sizes` of a mesh, and returns the number of devices that it needs."""
    if not isinstance(sizes, Mapping):
        raise UserError(f"MESH must be a dict such as {{'data': 2, 'fsdp': 4}}, not {sizes!r}.")
    for axis, size in sizes.items():
        check_choice("An axis of MESH", axis, MESH_AXES)
        check_integer(f"MESH[{axis!r}]", size, minimum=1)
    return math.prod(sizes.values())


def make_mesh(sizes: Mapping[str, int] | None, devices: Sequence[Any] | None = None) -> Mesh:
    """Creates a training mesh.

    Args:
        sizes: The size of each axis, which is 1 if omitted. With None, "fsdp" spans the devices of a slice, and
            "data" spans the slices, which a slower network joins.
        devices: The mesh takes the first of these. The default is JAX's devices.

    Returns:
        The mesh.

    Raises:
        UserError: There are too few devices, or a run on several hosts would leave some unused.
    """
    devices = devices or jax.devices()
    if not sizes:
        slice_count = _count_slices(devices)
        sizes = {"data": slice_count, "fsdp": len(devices) // slice_count}
    device_count = count_mesh_devices(sizes)
    process_count = jax.process_count()
    if process_count > 1 and device_count != len(devices):
        raise UserError(
            f"MESH {sizes} has {device_count} devices. A run on several hosts must use all of them, "
            f"and its {process_count} processes have {len(devices)}."
        )
    if device_count > len(devices):
        raise UserError(
            f"MESH {sizes} needs {device_count} devices, and there are {len(devices)}. "
            f"To simulate them on the CPU, set JAX_NUM_CPU_DEVICES={device_count}."
        )
    shape = [sizes.get(axis, 1) for axis in MESH_AXES]
    return Mesh(arrange_devices(shape, devices[:device_count]), MESH_AXES, axis_types=_AXIS_TYPES)


def arrange_devices(shape: Sequence[int], devices: Sequence[Any]) -> np.ndarray:
    """Arranges devices by their network topology.

    Args:
        shape: The shape of the result.
        devices: The devices, which may span several slices.

    Returns:
        An array of the devices. Slices divide the first axes, which carry the least traffic.
    """
    slice_count = _count_slices(devices)
    if slice_count == 1:
        return mesh_utils.create_device_mesh(shape, devices, allow_split_physical_axes=True)
    slice_sizes = collections.Counter(device.slice_index for device in devices)
    if len(set(slice_sizes.values())) > 1:
        raise UserError("Every slice, or every node of GPUs, must have the same number of devices.")
    inner_shape = []
    outer_shape = []
    for size in shape:
        outer_size = math.gcd(size, slice_count)
        slice_count //= outer_size
        inner_shape.append(size // outer_size)
        outer_shape.append(outer_size)
    return mesh_utils.create_hybrid_device_mesh(inner_shape, outer_shape, devices, allow_split_physical_axes=True)


def get_weight_shardings(mesh: Mesh, weights: Any, axes: Mapping[str, tuple[str | None, ...]]) -> Any:
    """Chooses the sharding of each weight.

    Args:
        mesh: A training mesh.
        weights: Real or abstract arrays.
        axes: The logical axes of weights, by name. Any other weight is split along its last axis, over "fsdp".

    Returns:
        A tree of shardings in the structure of `weights`.
    """
    shardings = []
    for name, weight in named_leaves(weights).items():
        default_axes = (*[None] * (weight.ndim - 1), "width") if weight.ndim else ()
        spec = create_partition_spec(mesh, weight.shape, axes.get(name, default_axes))
        shardings.append(NamedSharding(mesh, spec))
    return jax.tree.unflatten(jax.tree.structure(weights), shardings)


def gather_to_host(weights: Any, axes: Mapping[str, tuple[str | None, ...]], is_destination: bool) -> Any:
    """Moves weights that span hosts to the devices of one host. Every host must call it.

    Args:
        weights: The weights, which are deleted as they move. A device holds one whole weight at a time.
        axes: Their logical axes, by name.
        is_destination: True on exactly one host.

    Returns:
        The weights on that host, and None on the others. All get None if the weights would fill over half of a host.
    """
    local_devices = jax.local_devices()
    capacity = sum(get_allocator_limit(device) for device in local_devices)
    fits = np.array(2 * count_bytes(weights) <= capacity)
    if not multihost_utils.process_allgather(fits).all():
        return None
    local_mesh = Mesh(np.reshape(local_devices, (1, -1, 1)), MESH_AXES, axis_types=_AXIS_TYPES)
    local_shardings = jax.tree.leaves(get_weight_shardings(local_mesh, weights, axes))
    leaves, structure = jax.tree.flatten(weights)
    local_leaves = []
    for weight, sharding in zip(leaves, local_shardings, strict=True):
        replicated = jax.device_put(weight, NamedSharding(weight.sharding.mesh, PartitionSpec())).block_until_ready()
        if is_destination:
            local_weight = jax.device_put(replicated.addressable_data(0), sharding, may_alias=False)
            local_leaves.append(local_weight.block_until_ready())
        weight.delete()
        del replicated
    if not is_destination:
        return None
    return jax.tree.unflatten(structure, local_leaves)


def get_compiler_options(weights: Any, may_rematerialize: bool = True) -> dict[str, Any]:
    """Selects XLA's options for a program.

    Args:
        weights: The program's weights, which determine its platform and mesh.
        may_rematerialize: Whether XLA may recompute values in order to fit a GPU's memory.

    Returns:
        The options for `Lowered.compile`.
    """
    leaves = jax.tree.leaves(weights)
    if get_target_platform(*leaves) != "gpu":
        return cpu_compiler.get_compiler_options(weights)
    mesh = leaves[0].sharding.mesh
    options: dict[str, Any] = dict(_LIMIT_DOT_MERGING)
    if mesh.size > 1:
        options |= _OVERLAP_COLLECTIVES
    if is_compile_only(mesh.devices.flat[0]):
        options |= _COMPILE_WITHOUT_DEVICE
    if not may_rematerialize:
        options |= _DISABLE_REMATERIALIZATION
    return options


def _count_slices(devices: Sequence[Any]) -> int:
    return len({getattr(device, "slice_index", 0) for device in devices})
