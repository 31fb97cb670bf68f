"""The axes of a training mesh, and the logical axes of arrays that each one shards."""

import math
from collections.abc import Sequence

import jax
from jax.sharding import AbstractMesh, Mesh, PartitionSpec

MESH_AXES = ("data", "fsdp", "tensor")
SHARDING_RULES: dict[str | None, tuple[str, ...]] = {
    "batch": ("data", "fsdp"),
    "width": ("fsdp",),
    "heads": ("tensor",),
    "hidden": ("tensor",),
    "vocab": ("tensor",),
    "rows": ("fsdp", "tensor"),
    None: (),
}


def is_training_mesh(mesh: AbstractMesh) -> bool:
    """Returns whether `mesh` has several devices, and only axes from `MESH_AXES` that the compiler partitions."""
    axis_names = set(mesh.axis_names)
    return mesh.size > 1 and axis_names == set(mesh.auto_axes) and axis_names <= set(MESH_AXES)


def create_partition_spec(
    mesh: Mesh | AbstractMesh, shape: Sequence[int], logical_axes: Sequence[str | None]
) -> PartitionSpec:
    """Applies `SHARDING_RULES` to an array.

    Args:
        mesh: A mesh with some of `MESH_AXES`.
        shape: The array's shape.
        logical_axes: A key of `SHARDING_RULES` for each dimension.

    Returns:
        The array's partition spec. A dimension that its shard count does not divide is replicated.
    """
    partitions: list[tuple[str, ...] | None] = []
    for size, logical_axis in zip(shape, logical_axes, strict=True):
        mesh_axes = tuple(name for name in SHARDING_RULES[logical_axis] if name in mesh.shape)
        shard_count = math.prod(mesh.shape[name] for name in mesh_axes)
        if shard_count > 1 and size % shard_count == 0:
            partitions.append(mesh_axes)
        else:
            partitions.append(None)
    return PartitionSpec(*partitions)


def count_batch_shards(size: int) -> int:
    """Returns the number of shards of a batch axis of `size` on the current mesh, or 1 without a training mesh."""
    mesh = jax.sharding.get_abstract_mesh()
    if not is_training_mesh(mesh):
        return 1
    (mesh_axes,) = create_partition_spec(mesh, (size,), ("batch",))
    return math.prod(mesh.shape[name] for name in jax.tree.leaves(mesh_axes))
