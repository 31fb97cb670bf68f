"""The back end for `kernel="mosaic"`: a weight's update in one sweep over memory, in place, on an H100 or later."""

import math

import jax
import jax.numpy as jnp
from jax import Array

from sketchax.errors import UserError
from sketchax.optimizers._backends.accelerator import MIN_KERNEL_SIZE, AcceleratorBackend
from sketchax.optimizers._backends.mosaic_split import SplitProgram, UnsupportedRuleError
from sketchax.optimizers._core.backend import WeightUpdate
from sketchax.optimizers._core.executor import Executor
from sketchax.optimizers._core.operands import Operands, UpdateResult
from sketchax.optimizers._core.rule import Rule
from sketchax.optimizers._core.sharding import count_devices
from sketchax.optimizers._core.storage import Shape
from sketchax.utils.platform import get_compute_capability

_ALIGNMENT = 64  # The rows of a strip, and the columns of the narrowest tile.


class MosaicBackend(AcceleratorBackend):
    """Updates each large, aligned, dense weight with one Mosaic GPU kernel, and the other weights with XLA."""

    def check_weight(self, rule: Rule, name: str, w: Array) -> None:
        if self.platform != "gpu" or (get_compute_capability(w) or (0, 0)) < (9, 0):
            raise _create_error("needs an NVIDIA GPU of compute capability 9.0 (the H100) or later")
        device_count = count_devices(w)
        if device_count > 1:
            raise _create_error(f"runs on one device, and {name!r} is on a mesh of {device_count}")
        if w.dtype not in (jnp.float32, jnp.bfloat16):
            raise _create_error(f"takes float32 and bfloat16 weights, and {name!r} is {w.dtype}")
        if rule.joint:
            raise _create_error(f"cannot apply {type(rule).__name__}: its step needs sums over all weights first")

    def run_update(self, update: WeightUpdate, operands: Operands, token: Array) -> tuple[UpdateResult, Array]:
        layer_shape = operands.w.shape[len(update.view.batch_axes) :]
        is_dense = operands.row_indices is None
        if is_dense and _is_aligned(layer_shape) and operands.w.size >= MIN_KERNEL_SIZE:
            return _run_in_one_sweep(update, operands), token
        return super().run_update(update, operands, token)


def _create_error(reason: str) -> UserError:
    return UserError(f"kernel='mosaic' {reason}. Use kernel='xla'.")


def _is_aligned(layer_shape: Shape) -> bool:
    """Returns whether the kernel's tiles cover a layer exactly."""
    if len(layer_shape) < 2:
        return False
    return math.prod(layer_shape[:-1]) % _ALIGNMENT == 0 and layer_shape[-1] % _ALIGNMENT == 0


def _run_in_one_sweep(update: WeightUpdate, operands: Operands) -> UpdateResult:
    batch_rank = len(update.view.batch_axes)
    batch_shape = operands.w.shape[:batch_rank]
    layer_shape = operands.w.shape[batch_rank:]
    layers = jax.tree.map(lambda x: x.reshape(-1, *x.shape[batch_rank:]), operands)
    arrays, structure = jax.tree.flatten(layers)

    def run_layer(*layer_arrays: Array) -> UpdateResult:
        return update.run_layer(jax.tree.unflatten(structure, layer_arrays), Executor())

    try:
        split = SplitProgram(run_layer, [x[0] for x in arrays], layer_shape)
    except UnsupportedRuleError as reason:
        raise _create_error(f"cannot apply {type(update.rule).__name__} with these options: {reason}") from None
    from sketchax.optimizers._backends.mosaic_kernel import KernelLaunch  # Importing Pallas is slow.

    old = jax.tree.unflatten(structure, split.program.inputs)
    new = jax.tree.unflatten(split.result_structure, split.program.outputs)
    pairs = [(new.slots[name], value) for name, value in old.slots.items()]
    if not update.returns_delta:
        pairs.append((new.w, old.w))
    # A slot may be set to another's old value, which must then not be overwritten.
    aliases = {output: value for output, value in pairs if value not in split.program.outputs}

    kernel_inputs = jax.vmap(split.compute_kernel_inputs)(arrays)
    written, partial_results = KernelLaunch(split, kernel_inputs, update.layer_count).run_kernel(aliases)
    result = jax.vmap(split.compute_result)(arrays, written, partial_results)
    return jax.tree.map(lambda x: x.reshape((*batch_shape, *x.shape[1:])), result)
