"""Traversing nested spaces, and replacing infinite bounds."""

from collections.abc import Callable
from typing import Any

import numpy as np

from sketchax.errors import UserError

Space = Any  # A gymnasium.Space. Gymnasium is optional, so each function imports it when called.

# Environments write infinity as the largest float32, or as a limit of an integer dtype.
_MIN_INFINITE_FLOAT = 1e38
_INTEGER_LIMITS = [limit for bits in (31, 32, 63, 64) for limit in (2.0**bits - 1, -(2.0**bits), 1 - 2.0**bits)]


def map_spaces(function: Callable[..., Any], space: Space, *values: Any, path: str = "") -> Any:
    """Maps a function over the leaves of a space, in order, as `jax.tree.map` does for a pytree.

    Args:
        function: Called as `function(path, leaf_space, *leaf_values)`. A path looks like "/goal/0", and is empty
            for a space that is not nested.
        space: The space.
        *values: Values with the structure of `space`.
        path: The prefix of every path.

    Returns:
        The results, in dicts and tuples with the structure of `space`.
    """
    from gymnasium import spaces

    def map_child(key: Any) -> Any:
        try:
            child_values = [value[key] for value in values]
        except (LookupError, TypeError):
            raise UserError(f"The value has no entry at {path}/{key}, which its space requires.") from None
        return map_spaces(function, space[key], *child_values, path=f"{path}/{key}")

    if isinstance(space, spaces.Dict):
        return {key: map_child(key) for key in space.spaces}
    if isinstance(space, spaces.Tuple):
        return tuple(map_child(index) for index in range(len(space)))
    if not isinstance(space, spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
        raise UserError(f"Cannot serialize {space!r}. Use Box, Discrete, MultiDiscrete, MultiBinary, Dict or Tuple.")
    return function(path, space, *values)


def space_leaves(space: Space, *values: Any) -> list[tuple[Any, ...]]:
    """Lists the leaves of a space, in order, as `jax.tree.leaves` does for a pytree.

    Args:
        space: The space.
        *values: Values with the structure of `space`.

    Returns:
        `(path, leaf_space, *leaf_values)` for each leaf.
    """
    leaves: list[tuple[Any, ...]] = []
    map_spaces(lambda *leaf: leaves.append(leaf), space, *values)
    return leaves


def replace_leaves(function: Callable[..., Space], space: Space, *values: Any) -> Space:
    """Builds a space with the structure of `space` and new leaves.

    Args:
        function: Called as in `map_spaces`. It returns the new leaf space.
        space: The space.
        *values: Values with the structure of `space`.

    Returns:
        The new space.
    """
    from gymnasium import spaces

    def build_space(node: Any) -> Space:
        if isinstance(node, dict):
            # Gymnasium sorts the keys of a dict, and keeps the order of a list.
            return spaces.Dict([(key, build_space(child)) for key, child in node.items()])
        if isinstance(node, tuple):
            return spaces.Tuple([build_space(child) for child in node])
        return node

    return build_space(map_spaces(function, space, *values))


def find_infinite_bounds(box: Space) -> tuple[np.ndarray, np.ndarray]:
    """Returns masks of the lower and the upper bounds of a Box that are infinite, or that represent infinity."""

    def represents_infinity(bound: np.ndarray) -> np.ndarray:
        bound = bound.astype(np.float64)
        if box.dtype.kind != "f":
            return np.isin(bound, _INTEGER_LIMITS)
        return np.abs(bound) >= min(_MIN_INFINITE_FLOAT, float(np.finfo(box.dtype).max))

    is_low_infinite = ~box.bounded_below | represents_infinity(box.low)
    is_high_infinite = ~box.bounded_above | represents_infinity(box.high)
    return is_low_infinite, is_high_infinite


def fit_bounds(space: Space, data: Any) -> Space:
    """Replaces each infinite bound of a space with the minimum or maximum of the data.

    Args:
        space: The space.
        data: A batch of its elements.

    Returns:
        A space with finite bounds.
    """
    from gymnasium import spaces

    def fit_leaf(path: str, leaf: Space, values: Any) -> Space:
        if not isinstance(leaf, spaces.Box):
            return leaf
        is_low_infinite, is_high_infinite = find_infinite_bounds(leaf)
        if not np.any(is_low_infinite | is_high_infinite):
            return leaf
        values = np.asarray(values, leaf.dtype).reshape(-1, *leaf.shape)
        if not len(values) or not np.isfinite(values).all():
            raise UserError(f"Cannot fit the bounds of {leaf}{path}: data is empty, or contains NaN or infinity.")
        low = np.where(is_low_infinite, np.minimum(values.min(0), leaf.high), leaf.low)
        high = np.where(is_high_infinite, np.maximum(values.max(0), low), leaf.high)
        return spaces.Box(low, high, leaf.shape, leaf.dtype.type)

    return replace_leaves(fit_leaf, space, data)
