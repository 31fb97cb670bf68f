"""The memory traffic of an optimizer's update, which bounds its speed on an accelerator."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from sketchax.planning import hlo, targets
from sketchax.planning.memory import count_bytes


class Traffic(NamedTuple):
    """An update's traffic on one device.

    Attributes:
        moved_bytes: What its kernels read and write.
        min_bytes: One read of the gradient, and one read and one write of the weights and slots.
        compiled: The update.
    """

    moved_bytes: int
    min_bytes: int
    compiled: jax.stages.Compiled


def measure_update(optimizer: Any, weights: Any, slots: Any, opt_params: Any) -> Traffic:
    """Compiles an update alone, in place and from a dense gradient.

    Args:
        optimizer: An object with `tree_update` and `curvature_source`.
        weights: Abstract arrays with shardings.
        slots: The optimizer's abstract slots, with shardings.
        opt_params: The abstract `opt_params` that the update traces.

    Returns:
        The update's traffic.
    """
    mesh = jax.tree.leaves(weights)[0].sharding.mesh
    step = jax.ShapeDtypeStruct((), jnp.int32, sharding=NamedSharding(mesh, PartitionSpec()))

    def update(grads: Any, weights: Any, slots: Any, step: Any, opt_params: Any, curvature: Any) -> Any:
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            return optimizer.tree_update(step, grads, weights, slots, opt_params, curvature, loss=jnp.float32(1))[:2]

    curvature = weights if optimizer.curvature_source else None
    shardings = jax.tree.map(lambda leaf: leaf.sharding, (weights, slots))
    program = jax.jit(update, out_shardings=shardings, donate_argnums=(1, 2))
    compiled = program.lower(weights, weights, slots, step, opt_params, curvature).compile()
    moved_bytes = hlo.Program(compiled.as_text() or "").bytes_moved()

    # A frozen weight's gradient is pruned from the arguments, and has no sharding.
    gradient_shardings = jax.tree.leaves(compiled.input_shardings[0][0], is_leaf=lambda sharding: sharding is None)
    pairs = zip(jax.tree.leaves(weights), gradient_shardings, strict=True)
    trained_weights = [weight for weight, sharding in pairs if sharding is not None]
    weight_pass_count = 4 if curvature else 3
    min_bytes = weight_pass_count * count_bytes(trained_weights, per_device=True)
    min_bytes += 2 * count_bytes(slots, per_device=True)
    return Traffic(moved_bytes, min_bytes, compiled)


def measure_on_one_device(optimizer: Any, weights: Any, target: str = "h100") -> Traffic:
    """Calls `measure_update` for one device of a target.

    Args:
        optimizer: A Sketchax optimizer.
        weights: A tree of arrays or of `jax.ShapeDtypeStruct`.
        target: As for `targets.get_accelerator`.

    Returns:
        The update's traffic.
    """
    mesh = Mesh(targets.get_devices(target)[:1], ("device",))
    sharding = NamedSharding(mesh, PartitionSpec())
    slots, _ = jax.eval_shape(optimizer.tree_init, weights)
    # As in a run, a weight decay of zero is a compile-time constant.
    opt_params = {
        key: value for key, value in optimizer.opt_params.items() if not key.endswith("weight_decay") or value
    }
    arguments = jax.tree.map(
        lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding), (weights, slots, opt_params)
    )
    return measure_update(optimizer, *arguments)
