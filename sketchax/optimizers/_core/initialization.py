"""What follows from a rule outside a step: the initial slots, and the weight to evaluate."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from sketchax.optimizers._core.executor import Executor
from sketchax.optimizers._core.operands import Operands, UpdateOptions
from sketchax.optimizers._core.rule import describe_slot_arrays, is_constant
from sketchax.optimizers._core.slots import Slot, SlotLayout, compute_layout
from sketchax.optimizers._core.storage import SlotArray, get_compute_dtype
from sketchax.optimizers._core.tensor import Tensor, UpdateContext
from sketchax.optimizers._core.update import Assignment, derive_seed


def describe_model_slots(
    weights: Mapping[str, Any], assignments: Mapping[str, Assignment]
) -> dict[str, dict[str, SlotArray]]:
    """Returns the shapes, dtypes and axes of each weight's stored slots. A frozen weight has none."""
    slots: dict[str, dict[str, SlotArray]] = {name: {} for name in weights}
    for name, (rule, view, _, _) in assignments.items():
        shape = getattr(weights[name], "shape", ())
        layer_arrays = describe_slot_arrays(rule, view.get_rule_shape(shape), jnp.result_type(weights[name]))
        slots[name] = {key: view.stack_slot_array(array, shape) for key, array in layer_arrays.items()}
    return slots


@jax.default_matmul_precision("highest")
def create_initial_slots(assignment: Assignment, weight_name: str, w: Any) -> dict[str, Array]:
    """Returns the stored arrays of one weight's slots before its first step."""
    rule, view, _, _ = assignment
    weight_shape = getattr(w, "shape", ())
    dtype = jnp.result_type(w)
    rule_shape = view.get_rule_shape(weight_shape)
    arrays = {}
    for name, slot in rule.slots(rule_shape).items():
        layout = compute_layout(slot, rule_shape, dtype, rule.momentum_dtype)
        if is_constant(slot.first, 0):
            for suffix, array in layout.describe_arrays().items():
                stacked = view.stack_slot_array(array, weight_shape)
                arrays[name + suffix] = jnp.zeros(stacked.shape, stacked.dtype)
            continue
        # Only a function reads the weight, which may otherwise be abstract.
        source = jnp.asarray(w) if callable(slot.first) else jnp.zeros(weight_shape)
        layers = view.arrange_array(source.astype(get_compute_dtype(dtype)))
        encode_layer = functools.partial(_encode_initial_value, slot, layout, weight_name)
        for suffix, encoded in view.map_layers(encode_layer)(layers).items():
            arrays[name + suffix] = encoded
    return arrays


def _encode_initial_value(slot: Slot, layout: SlotLayout, weight_name: str, w: Array) -> dict[str, Array]:
    value = jnp.array(slot.first(w) if callable(slot.first) else slot.first, w.dtype)
    shape = layout.broadcast_shape if value.ndim > len(layout.shape) else layout.shape
    value = jnp.broadcast_to(value, shape).reshape(layout.shape)
    return layout.format.encode(value, derive_seed(weight_name, 0), Executor())


@jax.default_matmul_precision("highest")
def compute_evaluation_weight(
    assignment: Assignment, w: Array, slots: dict[str, Array], step: Array, params: Mapping[str, Array]
) -> Array:
    """Returns the rule's `evaluation_weight` for every layer of `w`, in the compute dtype."""
    rule, view, _, _ = assignment
    shape = view.get_rule_shape(w.shape)
    context = UpdateContext(shape, rule.slots(shape), rule.momentum_dtype, step, params, UpdateOptions())

    def evaluate_layer(operands: Operands) -> Array:
        return rule.evaluation_weight(Tensor(operands, context, Executor()), params)

    operands = Operands(g=jnp.zeros_like(w), w=w, slots=slots, h=None, seed=jnp.uint32(0))
    layers = view.map_layers(evaluate_layer)(view.arrange_operands(operands))
    return view.restore_array(layers, w.shape)
