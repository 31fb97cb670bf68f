"""An Optax transformation as a run's optimizer."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import PartitionSpec

from sketchax.errors import UserError
from sketchax.optimizers import OptParams, apply_updates, is_elementwise, matches, named_leaves
from sketchax.step.state import cast_to_float32

# What a transformation raises if it needs more arguments than it is given.
_ARGUMENT_ERRORS = (TypeError, ValueError, AttributeError)


@dataclasses.dataclass(frozen=True)
class OptaxAdapter:
    """Implements `StepOptimizer` with an Optax transformation.

    The transformation gets float32 weights, and each layer of a stack as a separate leaf. Its state is stored stacked.
    The only `opt_params` key, "learning_rate", starts at 1 and scales the updates. So a run's schedule acts as it
    would on the transformation's own rate.

    Attributes:
        transformation: The Optax transformation.
        stacked: Name patterns of the weights whose first axis stacks layers.
        frozen: The top-level keys of the weights that the transformation does not get.
    """

    transformation: Any
    stacked: tuple[str, ...] = ()
    frozen: tuple[str, ...] = ()

    curvature_source = None
    whole_gradient_reason = "an Optax optimizer"

    @property
    def opt_params(self) -> OptParams:
        return {"learning_rate": jnp.ones(())}

    @property
    def structure(self) -> Any:
        return self

    def tree_init(self, weights: Any) -> tuple[Any, OptParams]:
        optax_state = self.transformation.init(self._to_optax_tree(weights))
        return _stack_layers(optax_state), self.opt_params

    def tree_update(
        self,
        step: Array,
        grads: Any,
        weights: Any,
        slots: Any,
        opt_params: OptParams,
        curvature: Any = None,
        *,
        loss: Array | None = None,
        loss_fn: Callable[[Any], Array] | None = None,
        only_if: Array | bool = True,
    ) -> tuple[Any, Any, dict[str, Array]]:
        """Takes one step, which changes nothing unless `only_if` is true and the gradient's norm is finite."""
        import optax  # Importing Optax is slow, and most runs do not need it.

        def compute_loss(params: Any, **_: Any) -> Array:
            assert loss_fn is not None
            candidate = weights | _stack_layers(params)
            return loss_fn(jax.tree.map(lambda new, old: new.astype(old.dtype), candidate, weights))

        params = self._to_optax_tree(weights)
        optax_grads = self._to_optax_tree(grads)
        optax_state = _unstack_layers(slots, jax.eval_shape(self.transformation.init, params))
        try:
            transformation = optax.with_extra_args_support(self.transformation)
            updates, optax_state = transformation.update(
                optax_grads, optax_state, params, value=loss, grad=optax_grads, value_fn=compute_loss
            )
        except _ARGUMENT_ERRORS as error:
            raise UserError(
                f"The Optax optimizer cannot take a step from the weights, the gradient and the loss: {error}"
            ) from error
        updates = jax.tree.map(lambda update: opt_params["learning_rate"] * update, _stack_layers(updates))
        trained = {name: weights[name] for name in updates}
        gradient_norm = optax.tree.norm(self._select_trained(grads))
        updated = (apply_updates(step, trained, updates), _stack_layers(optax_state))
        trained, slots = optax.tree.where(only_if & jnp.isfinite(gradient_norm), updated, (trained, slots))
        return weights | trained, slots, {"gradient_norm": gradient_norm}

    def has_evaluation_weights(self, weights: Any) -> bool:
        return self.is_schedule_free(weights)

    def evaluation_weights(self, step: Array, weights: Any, slots: Any, opt_params: OptParams) -> Any:
        """Returns `weights`, with a schedule-free optimizer's average in place of those that it trains."""
        by_name = named_leaves(weights)
        for state in self.find_schedule_free_states(slots):
            for name, z in named_leaves(state.z).items():
                by_name[name] = (by_name[name] - (1 - state.b1) * z) / state.b1
        return jax.tree.unflatten(jax.tree.structure(weights), by_name.values())

    def is_schedule_free(self, weights: Any) -> bool:
        """Returns whether the state has a second sequence of weights, which scaled updates would not match."""
        slots, _ = jax.eval_shape(self.tree_init, weights)
        return bool(self.find_schedule_free_states(slots))

    def find_schedule_free_states(self, slots: Any) -> list[Any]:
        """Returns each `ScheduleFreeState` in `slots`."""
        from optax.contrib import ScheduleFreeState

        nodes = jax.tree.leaves(slots, is_leaf=lambda node: isinstance(node, ScheduleFreeState))
        return [node for node in nodes if isinstance(node, ScheduleFreeState)]

    def slot_shardings(self, weights: Any) -> Any:
        """Optax declares no axes. An array with a weight's path and shape is sharded like it, and others replicated."""
        weights_by_path = dict(jax.tree.leaves_with_path(weights))
        replicated = jax.tree.leaves(weights)[0].sharding.update(spec=PartitionSpec())

        def get_sharding(path: tuple, slot: Any) -> Any:
            for start in range(len(path)):
                if path[start:] in weights_by_path:
                    weight = weights_by_path[path[start:]]
                    return weight.sharding if weight.shape == slot.shape else replicated
            return replicated

        slots, _ = jax.eval_shape(self.tree_init, weights)
        return jax.tree.map_with_path(get_sharding, slots)

    def diagnostics(self, weights: Any, slots: Any) -> dict[str, Array]:
        return {}

    def row_updates(self, name: str, weights: Any) -> str | None:
        return None

    def _select_trained(self, tree: Any) -> Any:
        return cast_to_float32({key: subtree for key, subtree in tree.items() if key not in self.frozen})

    def _to_optax_tree(self, tree: Any) -> Any:
        """Splits each stack into its layers, unless that provably changes nothing, as for Adam."""
        trained = self._select_trained(tree)
        structure = jax.tree.structure(trained)
        leaves = tuple((leaf.shape, matches(name, self.stacked)) for name, leaf in named_leaves(trained).items())
        if _ignores_stacking(self.transformation, structure, leaves):
            return trained

        def split_stack(path: tuple, leaf: Array, is_stacked: bool) -> Any:
            return _Layers(path[-1], jnp.unstack(leaf)) if is_stacked else leaf

        stacked_mask = jax.tree.unflatten(structure, [is_stacked for _, is_stacked in leaves])
        return jax.tree.map_with_path(split_stack, trained, stacked_mask)


@dataclasses.dataclass(frozen=True)
class _Layers:
    """A stacked weight as one leaf for each layer. Each has the weight's own key, so a mask by name still works."""

    key: Any
    layers: tuple[Any, ...]


def _flatten_layers(node: _Layers) -> tuple[list[tuple[Any, Any]], Any]:
    return [(node.key, layer) for layer in node.layers], node.key


jax.tree_util.register_pytree_with_keys(_Layers, _flatten_layers, lambda key, layers: _Layers(key, tuple(layers)))


def _is_layers(node: Any) -> bool:
    return isinstance(node, _Layers)


def _stack_layers(tree: Any) -> Any:
    def stack_node(node: Any) -> Any:
        if not _is_layers(node):
            return node
        return jax.tree.map(lambda *layers: jnp.stack(layers), *node.layers)

    return jax.tree.map(stack_node, tree, is_leaf=_is_layers)


def _unstack_layers(tree: Any, template: Any) -> Any:
    """Inverts `_stack_layers`. `template` has the structure of the result."""

    def unstack_node(template_node: Any, node: Any) -> Any:
        if not _is_layers(template_node):
            return node
        layers = []
        for index in range(len(template_node.layers)):
            layers.append(jax.tree.map(lambda leaf, index=index: leaf[index], node))
        return _Layers(template_node.key, tuple(layers))

    return jax.tree.map(unstack_node, template, tree, is_leaf=_is_layers)


@functools.lru_cache(16)
def _ignores_stacking(transformation: Any, structure: Any, leaves: tuple[tuple[tuple[int, ...], bool], ...]) -> bool:
    """Whether the update is element-wise, and the same program for whole stacks as for one layer of each.

    `leaves` has the shape of each weight, and whether it is stacked.
    """

    def update(tree: Any) -> Any:
        return transformation.update(tree, transformation.init(tree), tree)

    stack_shapes = [shape for shape, _ in leaves]
    layer_shapes = [shape[1:] if is_stacked else shape for shape, is_stacked in leaves]
    trees = []
    for shapes in (stack_shapes, layer_shapes):
        trees.append(jax.tree.unflatten(structure, [jax.ShapeDtypeStruct(shape, "float32") for shape in shapes]))
    try:
        return is_elementwise(update, trees)
    except _ARGUMENT_ERRORS:
        return False
