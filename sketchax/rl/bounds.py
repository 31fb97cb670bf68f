"""The leaf spaces, with finite bounds, that a run serializes its steps with: fitting, storing and checking them."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from sketchax.errors import UserError
from sketchax.rl.trajectories import Trajectories, describe_row, get_spaces, get_top_level_key
from sketchax.serializers import fit_bounds, make_serializer, replace_leaves, space_leaves

LeafSpaces = dict[str, Any]  # In token order, by key in the .npz format, such as "observations/goal".

_FILE_NAME = "bounds.json"
_FORMAT_VERSION = 1


def get_leaf_spaces(env: Any) -> LeafSpaces:
    """Returns the leaves of the environment's observation space and action space."""
    leaves = {}
    for name, space in get_spaces(env).items():
        for path, leaf in space_leaves(space):
            leaves[name + path] = leaf
    return leaves


def is_box(leaf: Any) -> bool:
    """Returns whether a leaf space is a Box. Every other leaf space is discrete."""
    return hasattr(leaf, "low")


def fit_leaf_spaces(arrays: Mapping[str, np.ndarray], declared: LeafSpaces | None) -> LeafSpaces:
    """Fits infinite bounds to the training data.

    Args:
        arrays: The training rows of `Trajectories.arrays`.
        declared: The environment's leaf spaces. If None, they are inferred from `arrays`.

    Returns:
        Leaf spaces with finite bounds.
    """
    leaves = declared or {key: _infer_leaf_space(array) for key, array in arrays.items()}
    return {key: fit_bounds(leaf, arrays[key]) for key, leaf in leaves.items()}


def build_spaces(leaves: LeafSpaces, env: Any | None) -> tuple[Any, Any]:
    """Assembles leaf spaces into whole spaces.

    Args:
        leaves: The run's leaf spaces.
        env: The environment whose nesting to follow. If None, several leaves become a flat Dict.

    Returns:
        `(observation_space, action_space)`.
    """
    if env is None:
        return _build_flat_space(leaves, "observations"), _build_flat_space(leaves, "actions")
    run_shapes = _list_shapes(leaves)
    env_shapes = _list_shapes(get_leaf_spaces(env))
    if run_shapes != env_shapes:
        raise UserError(
            f"The run's spaces have the keys and shapes {run_shapes}, but the environment's have {env_shapes}."
        )
    observation_space = replace_leaves(lambda path, _: leaves["observations" + path], env.observation_space)
    action_space = replace_leaves(lambda path, _: leaves["actions" + path], env.action_space)
    return observation_space, action_space


def check_trajectories(
    trajectories: Trajectories, leaves: LeafSpaces, source_name: str, *, check_discrete_values: bool
) -> None:
    """Raises `UserError` unless the trajectories have an array of the right shape for each leaf space.

    Args:
        trajectories: The episodes to check.
        leaves: The expected leaf spaces.
        source_name: The name of the episodes' source, for error messages.
        check_discrete_values: Whether each value of a discrete space must also be an element of that space.
    """
    for key, leaf in leaves.items():
        array = trajectories.arrays.get(key)
        if array is None:
            raise UserError(f"{source_name}: {key} is missing, expected elements of {leaf}.")
        if array.shape[1:] != leaf.shape:
            raise UserError(f"{source_name}: {key} has rows of shape {array.shape[1:]}, expected elements of {leaf}.")
        if not check_discrete_values or is_box(leaf):
            continue
        is_fractional = (array % 1 != 0).reshape(len(array), -1)
        is_invalid = make_serializer(leaf).is_out_of_bounds(array) | is_fractional
        invalid_rows = np.flatnonzero(is_invalid.any(1))
        if len(invalid_rows):
            row = int(invalid_rows[0])
            location = describe_row(row, trajectories.row_counts)
            raise UserError(f"{source_name}: {key} contains {array[row]} in {location}, which is not in {leaf}.")


def save_leaf_spaces(leaves: LeafSpaces) -> dict[str, str]:
    """Returns the leaf spaces as a run's artifacts: the text of each file, by name."""
    records = {key: _encode_leaf_space(leaf) for key, leaf in leaves.items()}
    return {_FILE_NAME: json.dumps({"version": _FORMAT_VERSION, "parts": records}) + "\n"}


def load_leaf_spaces(files: Mapping[str, str]) -> LeafSpaces:
    """Inverts `save_leaf_spaces`."""
    if _FILE_NAME not in files:
        raise UserError(f"The run has no {_FILE_NAME}, so it was not trained on episodes.")
    stored = json.loads(files[_FILE_NAME])
    if stored["version"] != _FORMAT_VERSION:
        raise UserError(f"The run's {_FILE_NAME} has format version {stored['version']}, expected {_FORMAT_VERSION}.")
    return {key: _decode_leaf_space(record) for key, record in stored["parts"].items()}


def _encode_leaf_space(leaf: Any) -> dict[str, Any]:
    if is_box(leaf):
        return {"box": str(leaf.dtype), "low": leaf.low.tolist(), "high": leaf.high.tolist()}
    serializer = make_serializer(leaf)
    low = serializer.deserialize(np.zeros_like(serializer.token_counts))
    high = serializer.deserialize(serializer.token_counts - 1)
    return {"box": None, "low": low.tolist(), "high": high.tolist()}


def _decode_leaf_space(record: Mapping[str, Any]) -> Any:
    from gymnasium.spaces import Box

    dtype = record["box"] or np.int64
    low = np.array(record["low"], dtype)
    high = np.array(record["high"], dtype)
    if record["box"]:
        return Box(low, high, low.shape, low.dtype.type)
    return _create_discrete_space(low, high)


def _infer_leaf_space(array: np.ndarray) -> Any:
    """Returns an unbounded Box for floats, and for integers a discrete space from their minimum to their maximum."""
    from gymnasium.spaces import Box

    if array.dtype.kind == "f":
        dtype = np.promote_types(array.dtype, np.float32)
        return Box(-np.inf, np.inf, array.shape[1:], dtype.type)
    return _create_discrete_space(array.min(0).astype(np.int64), array.max(0).astype(np.int64))


def _create_discrete_space(low: np.ndarray, high: np.ndarray) -> Any:
    from gymnasium.spaces import Discrete, MultiDiscrete

    sizes = high - low + 1
    if low.ndim:
        return MultiDiscrete(sizes, start=low)
    return Discrete(int(sizes), start=int(low))


def _build_flat_space(leaves: LeafSpaces, name: str) -> Any:
    from gymnasium.spaces import Dict

    if name in leaves:
        return leaves[name]
    children = [(key.partition("/")[2], leaf) for key, leaf in leaves.items() if get_top_level_key(key) == name]
    return Dict(children)


def _list_shapes(leaves: LeafSpaces) -> list[tuple[str, tuple[int, ...]]]:
    return [(key, leaf.shape) for key, leaf in leaves.items()]
