"""Slots and rules on a mesh of devices."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import NamedSharding, PartitionSpec

from sketchax.optimizers._core.storage import SlotArray

SlotInitializer = Callable[[Any], dict[str, Array]]


def _get_mesh_and_axes(x: Array) -> tuple[Any, tuple[str, ...]]:
    """Returns the mesh of `x`, or else the one in use, and its axes that have several devices and are not manual."""
    mesh = jax.typeof(x).sharding.mesh
    if mesh.empty:
        mesh = jax.sharding.get_abstract_mesh()
    axes = tuple(axis for axis, size in mesh.shape.items() if size > 1 and axis not in mesh.manual_axes)
    return mesh, axes


def count_devices(x: Array) -> int:
    """Returns how many devices share the work on `x`."""
    mesh, axes = _get_mesh_and_axes(x)
    return math.prod(mesh.shape[axis] for axis in axes)


def apply_to_unsharded_matrices(function: Callable[[Array], Array], matrix: Array, weight: Array) -> Array:
    """Returns `function(matrix)`, for a matrix that is sharded like `weight` and that `function` needs whole.

    Under `vmap` the matrices are distributed over the devices, so each is exchanged twice and processed once.
    """
    mesh, axes = _get_mesh_and_axes(weight)
    if not axes:
        return function(matrix)

    def constrain_sharding(x: Array, *spec: Any) -> Array:
        return lax.with_sharding_constraint(x, NamedSharding(mesh, PartitionSpec(*spec)))

    @jax.custom_batching.custom_vmap
    def apply_function(x: Array) -> Array:
        if x.ndim == 2:
            return constrain_sharding(function(constrain_sharding(x)))
        matrix_count = math.prod(x.shape[:-2])
        padding = -matrix_count % count_devices(weight)
        matrices = x.reshape(matrix_count, *x.shape[-2:])
        matrices = constrain_sharding(jnp.pad(matrices, [(0, padding), (0, 0), (0, 0)]), axes)
        results = constrain_sharding(jax.vmap(function)(matrices), axes)
        return results[:matrix_count].reshape(x.shape)

    apply_function.def_vmap(lambda _size, _batched, x: (apply_function(x), True))
    return apply_function(matrix)


def derive_slot_sharding(weight_sharding: NamedSharding, array: SlotArray) -> NamedSharding:
    """Shards each axis of a slot like the weight's axis that it follows, unless the devices do not divide it."""
    spec: list[Any] = []
    for size, axis in zip(array.shape, array.axes, strict=True):
        entry = None
        if axis is not None and axis < len(weight_sharding.spec):
            entry = weight_sharding.spec[axis]
        mesh_axes = (entry,) if isinstance(entry, str) else entry or ()
        shard_count = math.prod(weight_sharding.mesh.shape[name] for name in mesh_axes)
        if size % shard_count != 0 or entry in spec:
            entry = None
        spec.append(entry)
    return weight_sharding.update(spec=PartitionSpec(*spec))


def _get_partition_spec(x: Any) -> PartitionSpec:
    if x is None:
        return PartitionSpec()
    abstract: Any = x if isinstance(x, jax.ShapeDtypeStruct) else jax.typeof(x)
    return abstract.sharding.spec


def call_with_auto_axes(function: Callable[..., Any], arguments: tuple, output_like: Any) -> Any:
    """Calls a function that is written for Auto mesh axes, even on a mesh with Explicit ones.

    Args:
        function: The function.
        arguments: Its positional arguments.
        output_like: A tree prefix of the result. On an Explicit mesh, each output is sharded like its array here, or
            replicated for None.

    Returns:
        `function(*arguments)`.
    """
    meshes = (jax.typeof(x).sharding.mesh for x in jax.tree.leaves((output_like, arguments)))
    mesh = next((mesh for mesh in meshes if mesh.explicit_axes), None)
    if mesh is None:
        return function(*arguments)
    specs = jax.tree.map(_get_partition_spec, output_like, is_leaf=lambda x: x is None)

    @jax.jit
    def call_on_mesh(*arguments: Any) -> Any:
        with jax.sharding.use_abstract_mesh(mesh):
            return jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=specs)(*arguments)

    return call_on_mesh(*arguments)


def init_sharded_slots(initialize: SlotInitializer, w: Any, arrays: Mapping[str, SlotArray]) -> dict[str, Array]:
    """Returns `initialize(w)`, with each of the `arrays` created already sharded like the weight."""
    is_traced = isinstance(w, jax.core.Tracer)
    sharding: Any = jax.typeof(w).sharding if is_traced else getattr(w, "sharding", None)
    if is_traced and sharding.mesh.manual_axes:  # In `shard_map`, slots must vary over the same axes as the weight.
        return {name: jnp.where(jnp.isnan(w).any() & False, 0, x) for name, x in initialize(w).items()}
    if not arrays or not isinstance(sharding, NamedSharding) or sharding.mesh.empty:
        if not is_traced and getattr(w, "committed", False):
            return jax.device_put(initialize(w), sharding)
        return initialize(w)

    shardings = {name: derive_slot_sharding(sharding, array) for name, array in arrays.items()}
    if sharding.mesh.explicit_axes:
        initialize = _wrap_for_explicit_mesh(initialize, arrays, shardings)
    if not is_traced:
        return jax.jit(initialize, out_shardings=shardings, keep_unused=True)(w)
    slots = initialize(w)
    if sharding.mesh.explicit_axes or sharding.mesh.size == 1:
        return slots
    # Under `jit`, only the compiler knows how Auto axes shard the weight. It propagates that to what depends on it.
    for name, slot in slots.items():
        if arrays[name].shape == w.shape and arrays[name].axes == tuple(range(w.ndim)):
            slots[name] = jnp.where(jnp.isnan(w), 0, slot)
    return slots


def _wrap_for_explicit_mesh(
    initialize: SlotInitializer, arrays: Mapping[str, SlotArray], shardings: Mapping[str, NamedSharding]
) -> SlotInitializer:
    abstract_slots = {
        name: jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=shardings[name]) for name, array in arrays.items()
    }
    return lambda w: call_with_auto_axes(initialize, (w,), abstract_slots)
