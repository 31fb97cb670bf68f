"""One step over flat dicts of weights: the global norm and the step limit, and each weight's rule."""

import dataclasses
import functools
import zlib
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from sketchax.errors import UserError
from sketchax.optimizers._core.apply import (
    StepInputs,
    apply_joint_rule,
    apply_rule,
    compute_clipping_factor,
    saturate_gradient,
)
from sketchax.optimizers._core.backend import Backend
from sketchax.optimizers._core.curvature import compute_step_fraction, damp_curvature
from sketchax.optimizers._core.operands import Operands, StatSums, UpdateOptions, UpdateResult
from sketchax.optimizers._core.rows import Rows, look_up, sum_duplicate_rows, supports_rows
from sketchax.optimizers._core.rule import Rule, StaticRule
from sketchax.optimizers._core.sharding import call_with_auto_axes
from sketchax.optimizers._core.storage import apply_delta, get_compute_dtype
from sketchax.optimizers._core.trees import WeightTree
from sketchax.optimizers._core.views import View
from sketchax.utils.hashing import hash_integers
from sketchax.utils.trees import named_leaves

_SQUARE_NORM = "gradient_square_norm"
_TRACED_FIELDS = ("step", "params", "clip_grad_norm", "clip_tensor_norms")


class Assignment(NamedTuple):
    """The rule of one weight, and its view of that weight. `group` is the prefix of its keys in `opt_params`."""

    rule: Rule
    view: View
    group: str
    is_stacked: bool


@dataclasses.dataclass(frozen=True)
class Updater:
    """An optimizer in one step, for one model.

    Attributes:
        assignments: By weight. A frozen weight has none.
        step: The step, counted from 0.
        clip_grad_norm: The largest global norm, or None.
        params: By group, the hyperparameters' values in this step.
        options: By group.
        clip_tensor_norms: By group, the largest norm of one layer's gradient, or None.
        backends: By group. They differ only in their kernel.
    """

    assignments: Mapping[str, Assignment]
    step: Array
    clip_grad_norm: Any
    params: Mapping[str, Mapping[str, Array]]
    options: Mapping[str, UpdateOptions]
    clip_tensor_norms: Mapping[str, Any]
    backends: Mapping[str, Backend]

    @property
    def backend(self) -> Backend:
        """The main group's back end, which does the work that spans the groups."""
        return self.backends[""]

    def update_weights(
        self,
        grads: Mapping[str, Any],
        weights: Mapping[str, Array],
        slots: Mapping[str, dict[str, Array]],
        *,
        curvature: Mapping[str, Array] | None = None,
        loss: Array | None = None,
        layer: Array | None = None,
        only_if: Array | None = None,
    ) -> tuple[dict[str, Array], dict[str, Any], StatSums]:
        """Updates the weights that have a gradient.

        Args:
            grads: An array, `Rows` or None, by weight.
            weights: The weights, by name.
            slots: The slots, by weight.
            curvature: The Hessian's diagonal, by weight.
            loss: The batch's loss, which limits the step of a guarded rule.
            layer: If set, the arrays are the layer with this index of stacked weights.
            only_if: If set, nothing changes unless it is true and the gradient is finite.

        Returns:
            The new values of only the updated weights, their new slots, and the diagnostics.
        """
        grads = {name: g for name, g in grads.items() if name in self.assignments and _has_elements(g)}
        curvature = curvature or {}
        for name, g in grads.items():
            self._check_inputs(name, g, weights[name], curvature.get(name))
        curvature = {name: curvature[name] for name in grads if self.assignments[name].rule.curvature}
        weights = {name: jnp.asarray(weights[name]) for name in grads}
        slots = {name: slots[name] for name in grads}

        def run_step(traced_fields: dict[str, Any], *arrays: Any) -> tuple:
            return dataclasses.replace(self, **traced_fields)._run_step(*arrays)

        traced_fields = {field: getattr(self, field) for field in _TRACED_FIELDS}
        arguments = traced_fields, grads, weights, slots, curvature, loss, layer, only_if
        return call_with_auto_axes(run_step, arguments, output_like=(weights, slots, None))

    def _check_inputs(self, name: str, g: Any, w: Array, h: Array | None) -> None:
        rule, view, _, _ = self.assignments[name]
        if isinstance(g, Rows):
            if not supports_rows(rule, view, w.shape):
                raise UserError(
                    f"{name!r} cannot take Rows: it is stacked, has int4 or int2 momentum, "
                    "or its rule needs the whole matrix."
                )
        elif jnp.shape(g) != jnp.shape(w):
            raise UserError(f"The gradient of {name!r} has shape {jnp.shape(g)}, not {jnp.shape(w)}.")
        if rule.curvature and h is None:
            raise UserError(f"{type(rule).__name__} needs `curvature`, a tree like the weights.")

    def _run_step(
        self, grads: dict, weights: dict, slots: dict, curvature: dict, loss: Any, layer: Any, only_if: Any
    ) -> tuple:
        operands = {
            name: self._create_operands(name, grads[name], weights[name], slots[name], curvature.get(name), layer)
            for name in self.assignments
            if name in weights
        }
        square_norm, gradient_scale = self._measure_gradient(operands.values(), curvature.values())
        if only_if is not None:
            only_if = only_if & jnp.isfinite(square_norm)

        guarded_names = [name for name in operands if loss is not None and self.assignments[name].rule.guarded]
        results = self._apply_rules(operands, gradient_scale, only_if, guarded_names, is_layer=layer is not None)
        weight_sums = [result.stat_sums for result in results.values()]
        stat_sums = functools.reduce(add_stat_sums, weight_sums, {_SQUARE_NORM: square_norm})
        new_weights = {name: result.w for name, result in results.items()}
        new_slots = {name: result.slots for name, result in results.items()}

        if guarded_names:  # Their results are deltas, of which only a fraction is applied.
            loss_changes = (_predict_loss_change(new_weights[name], operands[name]) for name in guarded_names)
            fraction = compute_step_fraction(-sum(loss_changes, jnp.float32(0)), loss)
            stat_sums["step_share"] = jnp.stack([fraction, 1.0])
            for name in guarded_names:
                returns_delta = self.options[self.assignments[name].group].returns_delta
                delta = fraction * new_weights[name]
                new_weights[name] = apply_delta(weights[name], delta, derive_seed(name, self.step), returns_delta)
        return new_weights, new_slots, stat_sums

    def _create_operands(self, name: str, g: Any, w: Array, slots: dict, h: Any, layer: Array | None) -> Operands:
        assignment = self.assignments[name]
        row_indices = None
        if isinstance(g, Rows):
            row_indices, g = sum_duplicate_rows(g, w.shape, self.backend.search_method)
        if assignment.rule.guarded:
            h = damp_curvature(h, assignment.is_stacked)
        seed = derive_seed(name, self.step)
        if layer is not None:
            seed = hash_integers(seed, layer)
        return Operands(jnp.asarray(g), w, slots, h, seed, row_indices)

    def _measure_gradient(
        self, operands: Collection[Operands], curvature: Collection[Array]
    ) -> tuple[Array, Array | None]:
        """Returns the squared global norm, which is NaN if the curvature is not finite, and the clipping factor."""
        grads = [x.g.astype(get_compute_dtype(x.g.dtype)) for x in operands]
        square_norm = sum(map(self.backend.sum_squares, grads), jnp.float32(0))
        square_norm += sum(0 * h.sum(dtype=jnp.float32) for h in curvature)
        if self.clip_grad_norm is None:
            return square_norm, None
        finite_square_norm = sum((jnp.square(saturate_gradient(g)).sum() for g in grads), jnp.float32(0))
        return square_norm, compute_clipping_factor(finite_square_norm, self.clip_grad_norm)

    def _apply_rules(
        self,
        operands: dict[str, Operands],
        gradient_scale: Array | None,
        only_if: Array | None,
        guarded_names: Collection[str],
        is_layer: bool,
    ) -> dict[str, UpdateResult]:
        batches: dict[Any, list[str]] = {}  # Each holds one weight, or all the weights of a joint rule.
        for name in operands:
            rule = self.assignments[name].rule
            batches.setdefault(id(rule) if rule.joint else name, []).append(name)

        results: dict[str, UpdateResult] = {}
        token = lax.optimization_barrier(jnp.bool_(True))
        for names in batches.values():
            name = names[0]
            rule, view, group, _ = self.assignments[name]
            backend = self.backends[group]
            backend.check_weight(rule, name, operands[name].w)
            inputs = StepInputs(self.step, self.params[group], gradient_scale, only_if, self.clip_tensor_norms[group])
            options = self.options[group]
            if name in guarded_names:
                options = options._replace(returns_delta=True)
            static_rule = StaticRule(rule)
            if rule.joint:
                batch = [operands[name] for name in names]
                joint_results = apply_joint_rule(static_rule, batch, inputs, options=options, backend=backend)
                results.update(zip(names, joint_results, strict=True))
                continue
            if is_layer:
                view = view.remove_layer_axis()
            results[name], token = apply_rule(
                static_rule,
                operands[name],
                inputs,
                token,
                options=options,
                backend=backend,
                view=view,
                is_layer=is_layer,
            )
        return results


class TreeOptimizer(Protocol):
    """What `minimize` and the Optax adapter need of an `Optimizer`, which imports them."""

    @property
    def curvature_source(self) -> str | None: ...

    @property
    def whole_gradient_reason(self) -> str | None: ...

    def tree_init(self, weights: Any) -> tuple[Any, dict[str, Array]]: ...

    def _resolve_curvature(
        self, step: ArrayLike, weights: Any, loss_fn: Callable[[Any], Array] | None, curvature: Any, loss: Array | None
    ) -> tuple[Any, Array | None]: ...

    def _create_updater(
        self, tree: WeightTree, step: ArrayLike, opt_params: Mapping[str, Any], **options: bool
    ) -> Updater: ...


def _has_elements(g: Any) -> bool:
    if isinstance(g, Rows):
        return jnp.size(g.indices) > 0
    return g is not None and jnp.size(g) > 0


def _predict_loss_change(delta: Array, operands: Operands) -> Array:
    """Returns the first-order change of the loss if `delta` is added to the weight."""
    if operands.row_indices is not None:
        delta = look_up(delta, operands.row_indices)
    return jnp.sum(delta * operands.g, dtype=jnp.float32)


def add_stat_sums(first: StatSums, second: StatSums) -> StatSums:
    """Merges the diagnostics of two parts of a model."""
    merged = dict(first)
    for name, value in second.items():
        merged[name] = first[name] + value if name in first else value
    return merged


def compute_stats(stat_sums: StatSums) -> dict[str, Array]:
    """Returns the gradient's norm before clipping, and the mean of each diagnostic that a rule reported."""
    means = {name: value[0] / value[1] for name, value in stat_sums.items() if name != _SQUARE_NORM}
    return {"gradient_norm": jnp.sqrt(stat_sums.get(_SQUARE_NORM, 0.0)), **means}


def derive_seed(name: str, step: ArrayLike) -> Array:
    """Returns the seed of a weight's random bits in a step."""
    return hash_integers(jnp.uint32(zlib.crc32(name.encode())), step)


def apply_updates(step: ArrayLike, weights: Any, changes: Any) -> Any:
    """Adds updates to weights as `optax.apply_updates` does, but rounds 16-bit weights stochastically.

    Args:
        step: The step, which seeds the rounding.
        weights: A tree of arrays.
        changes: A tree like `weights`, of what to add.

    Returns:
        The new weights, in their own dtypes.
    """
    new_weights = []
    for (name, w), delta in zip(named_leaves(weights).items(), jax.tree.leaves(changes), strict=True):
        new_weights.append(apply_delta(w, delta, derive_seed(name, step)))
    return jax.tree.unflatten(jax.tree.structure(weights), new_weights)
