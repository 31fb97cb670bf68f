"""Applies a rule to one weight (dense, stacked or row-sparse), or to several weights jointly."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from sketchax.optimizers._core.backend import Backend, WeightUpdate
from sketchax.optimizers._core.executor import Executor, run_jointly
from sketchax.optimizers._core.operands import Operands, UpdateOptions, UpdateResult
from sketchax.optimizers._core.rows import update_rows
from sketchax.optimizers._core.rule import Rule, StaticRule
from sketchax.optimizers._core.storage import Shape
from sketchax.optimizers._core.tensor import Tensor, UpdateContext
from sketchax.optimizers._core.views import View


class StepInputs(NamedTuple):
    """The traced values that all weights of a group share in a step."""

    step: Array
    params: Mapping[str, Array]
    gradient_scale: Array | None
    only_if: Array | None
    clip_tensor_norm: Any


def saturate_gradient(g: Array) -> Array:
    """Clamps a finite gradient so that sums of its squares are finite too. Inf becomes NaN, so it stays detectable."""
    limit = g.dtype.type(2.0 ** (jnp.finfo(g.dtype).maxexp * 3 // 8))
    return lax.clamp(-limit, g, limit) + (g - g)


def compute_clipping_factor(square_norm: Array, max_norm: Any) -> Array:
    """Returns the factor that scales a gradient down to a norm of at most `max_norm`."""
    return max_norm / jnp.maximum(jnp.sqrt(square_norm), max_norm)


def _run_rule(
    rule: Rule,
    inputs: StepInputs,
    options: UpdateOptions,
    backend: Backend,
    shape: Shape,
    operands: Operands,
    executor: Executor,
) -> UpdateResult:
    context = UpdateContext(
        shape=shape,
        slots=rule.slots(shape),
        momentum_dtype=rule.momentum_dtype,
        step=inputs.step,
        params=inputs.params,
        options=options,
        only_if=inputs.only_if,
        matmul_dtype=backend.matmul_dtype,
    )
    x = Tensor(operands, context, executor)
    x.g = saturate_gradient(x.g)
    if inputs.gradient_scale is not None:
        x.g = x.g * inputs.gradient_scale
    if inputs.clip_tensor_norm is not None:
        x.g = x.g * compute_clipping_factor(x.sum(x.g * x.g), inputs.clip_tensor_norm)
    # By default, GPUs round float32 operands to TF32, and TPUs to bfloat16.
    with jax.default_matmul_precision("highest"):
        rule.rule(x, inputs.params)
    return x.result


@functools.partial(jax.jit, static_argnames=("static_rule", "options", "backend", "view", "is_layer"))
def apply_rule(
    static_rule: StaticRule,
    operands: Operands,
    inputs: StepInputs,
    token: Array,
    *,
    options: UpdateOptions,
    backend: Backend,
    view: View,
    is_layer: bool,
) -> tuple[UpdateResult, Array]:
    """Updates one weight, and returns the result and the back end's next token. Equal shapes share one trace."""
    rule = static_rule.rule
    weight_shape = operands.w.shape
    is_sparse = operands.row_indices is not None
    update = WeightUpdate(
        rule=rule,
        run_layer=functools.partial(_run_rule, rule, inputs, options, backend, view.get_rule_shape(weight_shape)),
        view=view,
        layer_count=view.count_layers(weight_shape),
        is_partial=is_layer or is_sparse,
        weight_decay=inputs.params["weight_decay"],
        returns_delta=options.returns_delta,
    )

    def run_update(operands: Operands) -> UpdateResult:
        nonlocal token
        result, token = backend.run_update(update, operands, token)
        return result

    if is_sparse:
        result = update_rows(run_update, operands, rule, options.returns_delta)
        return result, token
    result = run_update(view.arrange_operands(operands))
    stat_sums = {name: per_layer.reshape(-1, 2).sum(0) for name, per_layer in result.stat_sums.items()}
    return UpdateResult(view.restore_array(result.w, weight_shape), result.slots, stat_sums), token


@functools.partial(jax.jit, static_argnames=("static_rule", "options", "backend"))
def apply_joint_rule(
    static_rule: StaticRule,
    weights: Sequence[Operands],
    inputs: StepInputs,
    *,
    options: UpdateOptions,
    backend: Backend,
) -> list[UpdateResult]:
    """Updates all the weights of a rule whose reductions span them."""
    run_rule = functools.partial(_run_rule, static_rule.rule, inputs, options, backend)
    return run_jointly([functools.partial(run_rule, operands.w.shape, operands) for operands in weights])
