"""The base class of all optimizers: a rule applied over a tree of weights."""

import copy
import functools
import inspect
import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from sketchax.errors import UserError, check_choice
from sketchax.optimizers._backends import KERNELS, select_backend
from sketchax.optimizers._core.curvature import hessian_diagonal
from sketchax.optimizers._core.initialization import (
    compute_evaluation_weight,
    create_initial_slots,
    describe_model_slots,
)
from sketchax.optimizers._core.matrix_detection import Model, WeightInfo
from sketchax.optimizers._core.operands import UpdateOptions
from sketchax.optimizers._core.rows import supports_rows
from sketchax.optimizers._core.rule import Hyperparameter, Rule, get_structure, has_evaluation_weight, is_constant
from sketchax.optimizers._core.sharding import call_with_auto_axes, derive_slot_sharding, init_sharded_slots
from sketchax.optimizers._core.slots import COARSE_DTYPES, MOMENTUM_DTYPES
from sketchax.optimizers._core.summary import format_assignments
from sketchax.optimizers._core.trees import WeightTree, check_keys, check_patterns, find_first_pattern, matches
from sketchax.optimizers._core.update import Assignment, Updater, compute_stats
from sketchax.optimizers._core.views import View
from sketchax.optimizers._fused_backward.minimize import run_train_step

if TYPE_CHECKING:
    import optax

OptParams = dict[str, Array]
"""The traced hyperparameters, by name."""

_OPTION_NAMES = ("momentum_dtype", "clip_grad_norm", "clip_tensor_norm", "stacked", "groups", "kernel")
_WEIGHT_DTYPES = ("float32", "bfloat16", "float16", "float64")


class Optimizer(Rule):
    """The base of all optimizers. It holds no state, and every method is pure.

    A subclass passes its hyperparameters to this constructor, and implements `slots` and `rule`.

    Args:
        opt_params: The rule's hyperparameters. `learning_rate` and `weight_decay` are required.
        momentum_dtype: "float32", "bfloat16", "int8", "int4" or "int2".
        clip_grad_norm: Scales all gradients down to this global norm.
        clip_tensor_norm: Scales each weight's gradient (each layer's, if stacked) down to this norm.
        stacked: Name patterns of the weights whose first axis only stacks layers.
        groups: Maps name patterns to the optimizer of those weights, or to None to freeze them. The first
            match wins. A group's `opt_params` keys are `<pattern>/<key>`.
        kernel: "xla", or "mosaic" for one Mosaic GPU kernel per large weight. Each group has its own.
    """

    def __init__(
        self,
        opt_params: Mapping[str, Hyperparameter],
        *,
        momentum_dtype: str = "float32",
        clip_grad_norm: float | None = None,
        clip_tensor_norm: float | None = None,
        stacked: str | Sequence[str] = (),
        groups: Mapping[str, "Optimizer | None"] | None = None,
        kernel: str = "xla",
        **unknown: Any,
    ) -> None:
        class_name = type(self).__name__
        parameter_names = [name for name in inspect.signature(type(self)).parameters if name != "options"]
        check_keys(class_name, unknown, [*parameter_names, *_OPTION_NAMES])
        check_choice("momentum_dtype", momentum_dtype, MOMENTUM_DTYPES)
        check_choice("kernel", kernel, KERNELS)
        if momentum_dtype in COARSE_DTYPES and not self.takes_coarse_momentum:
            raise UserError(f"{class_name} is unstable with {momentum_dtype} momentum. Use 'int8'.")
        for key, value in opt_params.items():
            _check_hyperparameter(class_name, key, value)
        _check_clipping_norm("clip_grad_norm", clip_grad_norm)
        _check_clipping_norm("clip_tensor_norm", clip_tensor_norm)
        _check_groups(groups or {})

        self.hyperparameters = dict(opt_params)
        self.momentum_dtype = momentum_dtype
        self.kernel = kernel
        self.clip_grad_norm = clip_grad_norm
        self.clip_tensor_norm = clip_tensor_norm
        self.stacked = (stacked,) if isinstance(stacked, str) else tuple(stacked)
        self.groups = dict(groups or {})

    @property
    def opt_params(self) -> OptParams:
        """The initial `opt_params`. A hyperparameter that is a function of the step is not among them."""
        return {
            group + key: jnp.asarray(value, jnp.result_type(float))
            for group, optimizer in self._get_group_optimizers().items()
            for key, value in optimizer.hyperparameters.items()
            if not callable(value)
        }

    def tree_init(self, weights: Any) -> tuple[Any, OptParams]:
        """Creates the state. Each slot is sharded like its weight, and keeps Linen's or NNX's partitioning metadata.

        Args:
            weights: Any pytree.

        Returns:
            `(slots, opt_params)`. `slots` is the tree of `weights`, with a dict of arrays for each leaf.
        """
        tree = WeightTree(weights)
        assignments = self._assign_rules(tree)
        slot_arrays = describe_model_slots(tree.arrays, assignments)
        slots: dict[str, dict[str, Array]] = {name: {} for name in tree.arrays}
        for name, assignment in assignments.items():
            initialize = functools.partial(create_initial_slots, assignment, name)
            slots[name] = init_sharded_slots(initialize, tree.arrays[name], slot_arrays[name])
        axes = {name: {key: array.axes for key, array in arrays.items()} for name, arrays in slot_arrays.items()}
        return tree.box_slots(slots, axes), self.opt_params

    def tree_update(
        self,
        step: ArrayLike,
        grads: Any,
        weights: Any,
        slots: Any,
        opt_params: OptParams,
        curvature: Any = None,
        *,
        loss: Array | None = None,
        loss_fn: Callable[[Any], Array] | None = None,
        only_if: Array | None = None,
    ) -> tuple[Any, Any, dict[str, Array]]:
        """Takes one step. Call it under `jax.jit`, and donate the weights and slots.

        Args:
            step: The step, counted from 0.
            grads: A tree like `weights`. A gradient is an array, `Rows`, or None to leave that weight unchanged.
            weights: The weights.
            slots: The state, from `tree_init` or the previous step.
            opt_params: The hyperparameters. A missing key keeps its initial value.
            curvature: The Hessian's diagonal, for vSGD.
            loss: The batch's loss, by which vSGD limits its step.
            loss_fn: The loss as a function of the weights, from which vSGD can compute both.
            only_if: If set, nothing changes unless it is true and the gradient is finite.

        Returns:
            `(weights, slots, stats)`. `stats` has "gradient_norm", before clipping, and what the rule reports.
        """
        curvature, loss = self._resolve_curvature(step, weights, loss_fn, curvature, loss)
        tree = WeightTree(weights)
        old_slots = tree.flatten_slots(slots)
        if curvature is not None:
            curvature = tree.flatten_tree(curvature)
        updater = self._create_updater(tree, step, opt_params)
        new_weights, new_slots, stat_sums = updater.update_weights(
            tree.flatten_tree(grads), tree.arrays, old_slots, curvature=curvature, loss=loss, only_if=only_if
        )
        weights = tree.unflatten_weights(tree.arrays | new_weights)
        slots = tree.unflatten_slots(old_slots | new_slots, slots)
        return weights, slots, compute_stats(stat_sums)

    def init(self, w: Array) -> dict[str, Array]:
        """Creates the state of one weight.

        Args:
            w: The weight.

        Returns:
            Its slots, by name.
        """
        slots, _ = self.tree_init(w)
        return slots

    def update(
        self, step: ArrayLike, g: Any, w: Array, slot: Any, opt_params: OptParams, curvature: Any = None
    ) -> tuple[Array, dict[str, Array]]:
        """Takes one step for one weight.

        Args:
            step: The step, counted from 0.
            g: The gradient: an array, `Rows` or None.
            w: The weight.
            slot: Its slots, from `init` or the previous step.
            opt_params: The hyperparameters. A missing key keeps its initial value.
            curvature: The Hessian's diagonal, for vSGD.

        Returns:
            The new weight and its new slots.
        """
        new_w, new_slots, _ = self.tree_update(step, g, w, slot, opt_params, curvature)
        return new_w, new_slots

    def minimize(
        self,
        loss_fn: Callable[..., Any],
        *,
        has_aux: bool = False,
        lookups: Callable[..., Mapping[str, Array]] | None = None,
        skip_nonfinite: bool = False,
    ) -> Callable[..., tuple[Any, Any, Any, dict[str, Array]]]:
        """Builds a training step that never holds the whole gradient.

        The step equals `jax.grad` of the loss followed by `tree_update`, but updates each weight, and each layer of a
        scanned stack, as soon as its gradient exists. Call it under `jax.jit`, and donate the weights and slots.

        Args:
            loss_fn: `loss_fn(weights, *args)` returns a scalar.
            has_aux: `loss_fn` returns `(loss, aux)`, and the step returns that pair instead of the loss.
            lookups: Maps `*args` to the row indices that are looked up in some tables, by name. `loss_fn` gets those
                rows instead of each table, and the table is updated by `Rows`.
            skip_nonfinite: Skips all remaining updates of a step once the loss or a gradient is not finite.

        Returns:
            `train_step(step, weights, slots, opt_params, *args)`, which returns `(weights, slots, loss, stats)`.
        """
        return functools.partial(run_train_step, self, loss_fn, has_aux, lookups, skip_nonfinite)

    def as_optax(self, **schedules: Hyperparameter) -> "optax.GradientTransformationExtraArgs":
        """Wraps this optimizer for Optax.

        Args:
            **schedules: Overrides of `opt_params`, each a value or a function of the step.

        Returns:
            A gradient transformation. Its `update` also takes `curvature`, `value` and `value_fn`, for vSGD.
        """
        from sketchax.optimizers._core.optax_adapter import create_transformation  # Importing Optax is slow.

        return create_transformation(self, schedules)

    def evaluation_weights(self, step: ArrayLike, weights: Any, slots: Any, opt_params: OptParams) -> Any:
        """Computes the weights to evaluate after a step.

        Args:
            step: The step, counted from 0.
            weights: The weights after that step.
            slots: The slots after that step.
            opt_params: The hyperparameters.

        Returns:
            A tree like `weights`. It equals them unless a rule overrides `evaluation_weight`.
        """
        tree = WeightTree(weights)
        updater = self._create_updater(tree, step, opt_params)
        flat_slots = tree.flatten_slots(slots)
        arrays = dict(tree.arrays)
        for name, assignment in updater.assignments.items():
            if has_evaluation_weight(assignment.rule):
                evaluate = functools.partial(compute_evaluation_weight, assignment)
                arguments = arrays[name], flat_slots[name], updater.step, updater.params[assignment.group]
                arrays[name] = call_with_auto_axes(evaluate, arguments, output_like=arrays[name])
        return tree.unflatten_weights(arrays)

    def describe(self, weights: Any) -> str:
        """Summarizes how a model will be updated.

        Args:
            weights: Real or abstract weights.

        Returns:
            A table of each weight's shape, its rule, the shape that the rule sees, and the bytes of its slots.
        """
        tree = WeightTree(weights)
        return format_assignments(tree.arrays, self._assign_rules(tree))

    # The interface to a training harness.

    def for_model(self, stacked: Sequence[str], groups: Mapping[str, "Optimizer | None"]) -> Self:
        """Adapts this optimizer to a model.

        Args:
            stacked: More `stacked` patterns.
            groups: More `groups`.

        Returns:
            A copy that has them too.
        """
        _check_groups(groups)
        optimizer = copy.copy(self)
        optimizer.stacked = (*self.stacked, *stacked)
        optimizer.groups = self.groups | dict(groups)
        return optimizer

    def slot_shardings(self, weights: Any) -> Any:
        """Derives the sharding of each slot from its weight's.

        Args:
            weights: Real or abstract weights that each have a `NamedSharding`.

        Returns:
            A tree like the slots, of shardings.
        """
        tree = WeightTree(weights)
        shardings = {}
        for name, arrays in describe_model_slots(tree.arrays, self._assign_rules(tree)).items():
            w = tree.arrays[name]
            shardings[name] = {key: derive_slot_sharding(w.sharding, array) for key, array in arrays.items()}
        return tree.box_slots(shardings, None)

    def diagnostics(self, weights: Any, slots: Any) -> dict[str, Array]:
        """Collects the results of each rule's `diagnose`.

        Args:
            weights: Real or abstract weights.
            slots: Their slots.

        Returns:
            Arrays under the keys `<kind>/<weight's name>`. A stacked weight has a value for each layer.
        """
        tree = WeightTree(weights)
        flat_slots = tree.flatten_slots(slots)
        diagnostics = {}
        for name, assignment in self._assign_rules(tree).items():
            if not flat_slots[name]:
                continue
            diagnose_layers = assignment.view.map_layers(assignment.rule.diagnose)
            for kind, value in diagnose_layers(flat_slots[name]).items():
                diagnostics[f"{kind}/{name}"] = value
        return diagnostics

    def row_updates(self, name: str, weights: Any) -> str | None:
        """Classifies the update that `Rows` gives a table, at the initial `opt_params`.

        Args:
            name: The table's name.
            weights: Real or abstract weights.

        Returns:
            "exact" if it equals the dense update, "lazy" if it differs, or None if the table cannot take `Rows`.
        """
        tree = WeightTree(weights)
        assignment = self._assign_rules(tree).get(name)
        if assignment is None:  # It is frozen.
            return "exact"
        if self.curvature_source or not supports_rows(assignment.rule, assignment.view, tree.arrays[name].shape):
            return None
        weight_decay = self._get_group_optimizers()[assignment.group].hyperparameters["weight_decay"]
        if assignment.rule.exact_on_rows and is_constant(weight_decay, 0):
            return "exact"
        return "lazy"

    def has_evaluation_weights(self, weights: Any) -> bool:
        """Tests whether evaluation needs weights of its own.

        Args:
            weights: Real or abstract weights.

        Returns:
            Whether `evaluation_weights` may differ from `weights`.
        """
        assignments = self._assign_rules(WeightTree(weights))
        return any(has_evaluation_weight(assignment.rule) for assignment in assignments.values())

    def is_schedule_free(self, weights: Any) -> bool:
        """Tests whether an external schedule would break the rule.

        Args:
            weights: Real or abstract weights.

        Returns:
            False, because a Sketchax rule reads the scheduled values. A wrapped Optax optimizer may return True.
        """
        return False

    @property
    def structure(self) -> Any:
        """All but the values of `opt_params`. Optimizers with equal structures compile to the same step."""
        schedules = [
            [callable(value) and value for value in optimizer.hyperparameters.values()]
            for optimizer in self._get_group_optimizers().values()
        ]
        return get_structure(self), schedules

    @property
    def curvature_source(self) -> str | None:
        """The estimate of the curvature that `tree_update` needs, or None."""
        sources = {optimizer.curvature for optimizer in self._get_group_optimizers().values()} - {None}
        if len(sources) > 1:
            raise UserError("All parameter groups must use the same source of curvature.")
        return next(iter(sources), None)

    @property
    def whole_gradient_reason(self) -> str | None:
        """Why the model cannot be updated inside the backward pass, or None if it can."""
        if self.clip_grad_norm is not None:
            return "global-norm clipping"
        if self.curvature_source or any(optimizer.joint for optimizer in self._get_group_optimizers().values()):
            return "an optimizer that uses curvature or the whole model"
        return None

    def _resolve_curvature(
        self, step: ArrayLike, weights: Any, loss_fn: Callable[[Any], Array] | None, curvature: Any, loss: Array | None
    ) -> tuple[Any, Array | None]:
        """Returns `(curvature, loss)`. Computes them from `loss_fn` if a rule needs `curvature` and it is None."""
        if loss_fn is None or curvature is not None or not self.curvature_source:
            return curvature, loss
        curvature = hessian_diagonal(loss_fn, weights, jax.random.key(step), exact=self.curvature_source == "exact")
        if loss is None:
            loss = loss_fn(weights)
        return curvature, loss

    def _create_updater(
        self, tree: WeightTree, step: ArrayLike, opt_params: Mapping[str, Any], **options: bool
    ) -> Updater:
        """Resolves one step's hyperparameters, rules and back ends. `options` are fields of `UpdateOptions`."""
        optimizers = self._get_group_optimizers()
        known_keys = [group + key for group, optimizer in optimizers.items() for key in optimizer.hyperparameters]
        check_keys("opt_params", opt_params, known_keys)
        exceeds_int32 = isinstance(step, int) and step >= 2**31
        step = jnp.asarray(step, jnp.uint32 if exceeds_int32 else None)
        assignments = self._assign_rules(tree)
        trained_weights = [tree.arrays[name] for name in assignments]
        kernels = {optimizer.kernel for optimizer in optimizers.values()}
        kernel_backends = {kernel: select_backend(trained_weights, kernel) for kernel in kernels}

        params = {}
        group_options = {}
        clip_tensor_norms = {}
        for group, optimizer in optimizers.items():
            values = {key: opt_params.get(group + key, initial) for key, initial in optimizer.hyperparameters.items()}
            params[group] = {key: _evaluate_hyperparameter(value, step) for key, value in values.items()}
            group_options[group] = UpdateOptions(has_decay=not is_constant(values["weight_decay"], 0), **options)
            own_norm = optimizer.clip_tensor_norm
            clip_tensor_norms[group] = self.clip_tensor_norm if own_norm is None else own_norm
        return Updater(
            assignments=assignments,
            step=step,
            clip_grad_norm=self.clip_grad_norm,
            params=params,
            options=group_options,
            clip_tensor_norms=clip_tensor_norms,
            backends={group: kernel_backends[optimizer.kernel] for group, optimizer in optimizers.items()},
        )

    def _get_group_optimizers(self) -> dict[str, "Optimizer"]:
        """Returns the optimizer of each group that is not frozen, by the prefix of its keys in `opt_params`."""
        return {"": self} | {f"{pattern}/": optimizer for pattern, optimizer in self.groups.items() if optimizer}

    def _select_rules(self, names: Sequence[str], model: Model) -> dict[str, tuple[Rule, View]]:
        """Returns the rule for each of `names`, which gets this optimizer's `opt_params`, and its view of one layer."""
        return {name: (self, View.create_identity(len(model[name].shape))) for name in names}

    def _assign_rules(self, tree: WeightTree) -> dict[str, Assignment]:
        """Returns the rule of each weight, in the tree's order. Frozen weights and non-float leaves have none."""
        check_patterns([*self.stacked, *self.groups], tree.arrays)
        optimizers = self._get_group_optimizers()
        model = {}
        group_members: dict[str, list[str]] = {}
        for name, w in tree.arrays.items():
            if not _is_inexact(w):
                continue
            pattern = find_first_pattern(name, self.groups)
            group = "" if pattern is None else f"{pattern}/"
            optimizer = optimizers.get(group)
            shape = getattr(w, "shape", ())
            is_joint = optimizer is not None and optimizer.joint
            is_stacked = bool(shape) and not is_joint and matches(name, self.stacked)
            model[name] = WeightInfo(shape[1:] if is_stacked else shape, is_stacked, tree.module_types[name])
            if optimizer is not None:
                _check_weight_dtype(name, w)
                group_members.setdefault(group, []).append(name)

        assignments = {}
        for group, names in group_members.items():
            for name, (rule, view) in optimizers[group]._select_rules(names, model).items():
                is_stacked = model[name].is_stacked
                if is_stacked:
                    view = view.add_layer_axis()
                assignments[name] = Assignment(rule, view, group, is_stacked)
        return {name: assignments[name] for name in model if name in assignments}


def _evaluate_hyperparameter(value: Hyperparameter, step: Array) -> Array:
    if callable(value):
        value = value(step)
    return jnp.asarray(value, jnp.result_type(float))


def _is_inexact(leaf: Any) -> bool:
    return isinstance(leaf, float) or (hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jnp.inexact))


def _check_weight_dtype(name: str, w: Any) -> None:
    dtype = jnp.result_type(w).name
    if dtype in _WEIGHT_DTYPES:
        return
    remedy = "Keep its real and imaginary parts as two weights" if "complex" in dtype else "Use bfloat16"
    raise UserError(f"The weight {name!r} is {dtype}, which cannot be trained. {remedy}, or freeze it.")


def _check_hyperparameter(class_name: str, key: str, value: Any) -> None:
    maximum = 1 if key in ("momentum", "second_moment_averaging") else math.inf
    is_out_of_range = isinstance(value, numbers.Real) and not 0 <= float(value) <= maximum
    if value is None or isinstance(value, str) or is_out_of_range:
        raise UserError(f"{class_name}'s {key} must be a number from 0 to {maximum}, not {value!r}.")


def _check_clipping_norm(name: str, norm: Any) -> None:
    if isinstance(norm, numbers.Real) and not float(norm) > 0:
        raise UserError(f"{name} must be above 0, not {norm!r}. Use None for no clipping.")


def _check_groups(groups: Mapping[str, Optimizer | None]) -> None:
    for pattern, optimizer in groups.items():
        if optimizer is None:
            continue
        if not isinstance(optimizer, Optimizer):
            raise UserError(f"The group {pattern!r} needs a Sketchax optimizer, or None to freeze it.")
        if optimizer.groups or optimizer.stacked or optimizer.clip_grad_norm is not None:
            raise UserError(f"Set groups, stacked and clip_grad_norm on the main optimizer, not on {pattern!r}.")
