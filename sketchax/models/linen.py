"""Any Linen module as pure functions of one tree of weights, and what its metadata says about them."""

import collections
import dataclasses
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import flax.errors
import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jax.extend import core

from sketchax.cpu.compiler import get_compiler_options
from sketchax.errors import UserError
from sketchax.utils.trees import named_leaves

Weights = dict[str, Any]
Axes = tuple[str | None, ...]
"""A weight's logical axes. The mesh's "fsdp" shards "width", and its "tensor" shards "heads", "hidden" or "vocab"."""

SOWN_COLLECTIONS = ("losses", "metrics", "intermediates")
STATISTICS = "statistics"
"""The top-level key of the weights that holds the collections other than "params", such as "batch_stats"."""

_TRAINING_FLAGS = {"train": True, "training": True, "is_training": True, "deterministic": False}
_INPUT_ALIASES = {"segments": ("segments", "segment_ids"), "positions": ("positions", "position_ids")}
# The common names of logical and mesh axes, by the logical axis that they map to. No other axis is sharded.
_AXIS_ALIASES = {
    "width": {"width", "embed", "fsdp", "data"},
    "hidden": {"heads", "hidden", "vocab", "mlp", "joined_kv", "experts", "expert", "tensor", "model"},
}


class ApplyResult(NamedTuple):
    """The result of `apply`.

    Attributes:
        output: What the module returned.
        losses: What it sowed into "losses", summed by name.
        metrics: What it sowed into "metrics", averaged by name.
        statistics: In training, `STATISTICS` with its new value, if the weights have that key.
    """

    output: Any
    losses: dict[str, Array]
    metrics: dict[str, Array]
    statistics: Weights


def init(module: nn.Module, key: Array, *args: Any, **inputs: Any) -> Weights:
    """Initializes a module.

    Args:
        module: Any Linen module.
        key: The random key.
        *args: The module's positional arguments.
        **inputs: Keyword arguments, as for `apply`.

    Returns:
        The weights, still boxed with their partitioning metadata.
    """
    module, keywords = _configure_call(module, True, inputs)
    initialize = nn.init(lambda bound: bound(*args, **keywords), module, mutable=nn.DenyList(SOWN_COLLECTIONS))
    statistics = dict(initialize({"params": key, "dropout": key}))
    weights = dict(statistics.pop("params", {}))
    module_name = type(module).__name__
    if not weights or STATISTICS in weights:
        raise UserError(f"{module_name} must have params, and no top-level param named {STATISTICS!r}.")
    for collection, tree in statistics.items():
        nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, tuple))
        if any(isinstance(node, tuple) for node in nodes):  # `sow` collects its values in tuples.
            raise UserError(
                f"{module_name} sows into {collection!r}, which training ignores. Use 'losses' or 'metrics'."
            )
    if statistics:
        weights[STATISTICS] = statistics
    return weights


def apply(
    module: nn.Module, weights: Weights, key: Array | None, *args: Any, method: Callable | None = None, **inputs: Any
) -> ApplyResult:
    """Calls a module for training or for evaluation.

    A `train`, `training`, `is_training` or `deterministic` argument or field is set to match.

    Args:
        module: Any Linen module.
        weights: The unboxed result of `init`.
        key: The "dropout" stream in training, or None for evaluation.
        *args: The module's positional arguments.
        method: Replaces `__call__`. It gets only the bound module and `args`.
        **inputs: Keyword arguments, of which the module gets those that its signature accepts.

    Returns:
        The output, with the sown values and the updated statistics.
    """
    module, keywords = _configure_call(module, key is not None, inputs)
    statistics = weights.get(STATISTICS, {})
    params = {name: weight for name, weight in weights.items() if name != STATISTICS}
    updated_collections = []
    rngs = {}
    if key is not None:
        updated_collections = list(statistics)
        rngs = {"dropout": key}
    try:
        output, variables = module.apply(
            {"params": params, **statistics},
            *args,
            method=method,
            rngs=rngs,
            mutable=["losses", "metrics", *updated_collections],
            **({} if method else keywords),
        )
    except (flax.errors.ModifyScopeVariableError, flax.errors.InvalidRngError) as error:
        raise UserError(
            f"{type(module).__name__} may use the 'dropout' stream and update statistics only in training. Give its "
            f"__call__ a `train` argument. Flax reports: {str(error).partition(' (http')[0]}"
        ) from None
    sown_losses = _group_by_name(variables.get("losses", {}))
    sown_metrics = _group_by_name(variables.get("metrics", {}))
    losses = {}
    for name, values in sown_losses.items():
        if any(value.ndim > 1 for value in values):
            raise UserError(f"The sown loss {name!r} must be one scalar for each layer. Take its mean.")
        losses[name] = jnp.stack([value.sum() for value in values]).sum()
    metrics = {}
    for name, values in sown_metrics.items():
        metrics[name] = jnp.concatenate([value.ravel() for value in values]).mean()
    new_statistics = {}
    if updated_collections:
        new_statistics[STATISTICS] = {name: variables[name] for name in updated_collections}
    return ApplyResult(output, losses, metrics, new_statistics)


def jit_with_weights(function: Callable, module: nn.Module, weights: Weights, **options: Any) -> Callable:
    """Compiles a function of a module, once for all equal modules.

    Args:
        function: Takes the module, the weights and any other arguments.
        module: Its first argument.
        weights: Its second argument.
        **options: Passed to `jax.jit`.

    Returns:
        A function of the other arguments.
    """
    compiler_options = tuple(get_compiler_options(weights).items())
    compiled = _jit_cached(function, _ModuleKey(module), compiler_options, **options)
    return functools.partial(compiled, weights)


def find_input_keyword(module: nn.Module, name: str) -> str | None:
    """Returns the keyword under which the `__call__` of `module` accepts the input `name`, or None if it does not."""
    parameters = inspect.signature(type(module).__call__).parameters
    for keyword in _INPUT_ALIASES.get(name, (name,)):
        if keyword in parameters:
            return keyword
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return name
    return None


def normalize_axes(names: Sequence[Any]) -> Axes:
    """Translates the names of a weight's axes to the logical axes that the training mesh shards.

    Args:
        names: For each axis, a logical or mesh axis, a tuple of them, or None.

    Returns:
        The logical axes. Each mesh axis goes to the first name that maps to it.
    """
    axes: list[str | None] = [None] * len(names)
    for logical_axis, aliases in _AXIS_ALIASES.items():
        for index, name in enumerate(names):
            parts = name if isinstance(name, tuple) else (name,)
            if axes[index] is None and aliases.intersection(parts):
                axes[index] = name if name in ("heads", "vocab") else logical_axis
                break
    return tuple(axes)


def get_logical_axes(boxed: Weights) -> dict[str, Axes]:
    """Returns the normalized axes of each weight in `boxed`, the result of `init`, that has partitioning metadata."""
    axes = {}
    for name, box in _get_partitioned_boxes(boxed).items():
        unnamed_count = box.value.ndim - len(box.names)  # `nn.scan` need not have named its axis.
        axes[name] = normalize_axes([None] * unnamed_count + list(box.names))
    return axes


def find_stacked_weights(initialize: Callable[[], Weights]) -> tuple[str, ...]:
    """Finds the weights to which `nn.scan` or `nn.vmap` adds a leading axis that their own module does not see.

    Args:
        initialize: Returns the boxed weights. It is only traced.

    Returns:
        The sorted names.

    Raises:
        UserError: A weight is stacked along another axis.
    """
    inner_shapes: dict[str, tuple[int, ...]] = {}

    def record_shapes(method: Callable, args: Any, kwargs: Any, context: Any) -> Any:
        result = method(*args, **kwargs)
        module = context.module
        if module.scope is not None:
            params = nn.unbox(module.variables.get("params", {}))
            for name, weight in named_leaves(params).items():
                inner_shapes.setdefault("/".join([*module.path, name]), weight.shape)  # The innermost returns first.
        return result

    with nn.intercept_methods(record_shapes):
        boxed = jax.eval_shape(initialize)
    stacked = {name for name, box in _get_partitioned_boxes(boxed).items() if box.names[:1] == ("layers",)}
    for name, weight in named_leaves(nn.unbox(boxed)).items():
        inner_shape = inner_shapes.get(name, weight.shape)
        added_axis_count = weight.ndim - len(inner_shape)
        if added_axis_count <= 0:
            continue
        if weight.shape[added_axis_count:] != inner_shape:
            raise UserError(f"{name} must stack its layers along the first axis: variable_axes={{'params': 0}}.")
        stacked.add(name)
    return tuple(sorted(stacked))


def has_full_remat(jaxpr: core.Jaxpr) -> bool:
    """Returns whether `jaxpr` has a part that the backward pass recomputes entirely, as `nn.remat` does by default."""
    for equation in jaxpr.eqns:
        if equation.primitive is core.primitives.remat_p and equation.params["policy"] is None:
            return True
    return any(has_full_remat(inner) for inner in core.subjaxprs(jaxpr))


@dataclasses.dataclass(frozen=True)
class _ModuleKey:
    """A module as a cache key. Its fields may be unhashable, such as the lists that gin passes."""

    module: nn.Module

    def __hash__(self) -> int:
        return hash(type(self.module))


@functools.lru_cache(64)
def _jit_cached(function: Callable, key: _ModuleKey, compiler_options: tuple, **options: Any) -> Callable:
    return jax.jit(functools.partial(function, key.module), compiler_options=dict(compiler_options), **options)


def _get_partitioned_boxes(boxed: Weights) -> dict[str, nn.Partitioned]:
    names = named_leaves(nn.unbox(boxed))
    boxes = jax.tree.leaves(boxed, is_leaf=lambda node: isinstance(node, nn.meta.AxisMetadata))
    return {name: box for name, box in zip(names, boxes, strict=True) if isinstance(box, nn.Partitioned)}


def _configure_call(module: nn.Module, is_training: bool, inputs: dict[str, Any]) -> tuple[nn.Module, dict[str, Any]]:
    """Returns the module with its training flags set, and the keyword arguments for its `__call__`."""
    keywords = {}
    for name, value in inputs.items():
        keyword = find_input_keyword(module, name)
        if keyword and value is not None:
            keywords[keyword] = value
    field_names = {field.name for field in dataclasses.fields(module)}
    parameters = inspect.signature(type(module).__call__).parameters
    fields: dict[str, Any] = {}
    for name, value_in_training in _TRAINING_FLAGS.items():
        if name in field_names:
            fields[name] = value_in_training == is_training
        elif name in parameters:
            keywords[name] = value_in_training == is_training
    return module.clone(**fields), keywords


def _group_by_name(sown: Any) -> dict[str, list[Array]]:
    """Collects the values that any submodule sowed under each name, as float32."""
    groups = collections.defaultdict(list)
    for path, value in jax.tree.leaves_with_path(sown):
        name = next(part.key for part in reversed(path) if isinstance(part, jax.tree_util.DictKey))
        groups[str(name)].append(jnp.asarray(value, jnp.float32))
    return groups
