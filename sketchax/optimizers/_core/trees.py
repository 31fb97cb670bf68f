"""Trees of weights from any library: their names, their metadata, and patterns over them."""

import fnmatch
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import jax

from sketchax.errors import UserError, format_suggestion
from sketchax.utils.trees import named_leaves

_MAX_LISTED_NAMES = 12
# What other libraries call each hyperparameter. These only improve the error message.
_SYNONYMS = {
    "learning_rate": ("lr", "eta", "alpha", "rate", "step_size"),
    "momentum": ("b1", "beta", "beta1", "beta_1", "betas"),
    "second_moment_averaging": ("b2", "beta2", "beta_2", "rho", "decay"),
    "weight_decay": ("wd", "weight_decay_rate", "l2"),
    "eps": ("epsilon",),
}


def _has_metadata(node: Any) -> bool:
    """Returns whether `node` is a Linen `Partitioned` or an NNX `Variable`."""
    return hasattr(type(node), "replace_boxed") or hasattr(type(node), "get_metadata")


def _is_box(node: Any) -> bool:
    """Returns whether `node` is one array with metadata."""
    return _has_metadata(node) and len(jax.tree.leaves(node)) == 1


class WeightTree:
    """Converts between a tree of weights and flat dicts by name. A metadata box adds nothing to its array's name.

    Attributes:
        arrays: The leaves.
        module_types: For each leaf, the name of the type of the node that holds it, such as "Linear" in Equinox.
    """

    def __init__(self, tree: Any) -> None:
        self._boxes = jax.tree.leaves(tree, _is_box)
        self._unboxed_structure: Any = jax.tree.structure(tree, _is_box)
        self._structure: Any = jax.tree.structure(tree)
        self.arrays = named_leaves(jax.tree.unflatten(self._unboxed_structure, jax.tree.leaves(tree)))
        parent_types = _list_parent_types(self._unboxed_structure, "")
        self.module_types = dict(zip(self.arrays, parent_types, strict=True))

    def flatten_tree(self, tree: Any) -> dict[str, Any]:
        """Returns the subtree of `tree` at each weight's path. `tree` may have the weights' boxes or not."""
        subtrees = self._unboxed_structure.flatten_up_to(tree)
        return {name: _remove_box(subtree) for name, subtree in zip(self.arrays, subtrees, strict=True)}

    def unflatten_weights(self, arrays: Mapping[str, Any]) -> Any:
        """Returns a tree like the weights, boxes included."""
        return jax.tree.unflatten(self._structure, [arrays[name] for name in self.arrays])

    def flatten_slots(self, slots: Any) -> dict[str, dict[str, Any]]:
        """Returns each weight's slots, without their boxes."""
        flat = {}
        for name, weight_slots in self.flatten_tree(slots).items():
            flat[name] = {key: _remove_box(slot) for key, slot in (weight_slots or {}).items()}
        return flat

    def unflatten_slots(self, slots: Mapping[str, Mapping[str, Any]], template: Any) -> Any:
        """Inverts `flatten_slots(template)`."""
        leaves = jax.tree.leaves([slots[name] for name in self.arrays])
        return jax.tree.unflatten(jax.tree.structure(template), leaves)

    def box_slots(self, slots: Mapping[str, Mapping[str, Any]], axes: Mapping[str, Mapping[str, Any]] | None) -> Any:
        """Returns the tree of slots. With `axes`, each has its weight's metadata for the axes that it follows."""
        subtrees = []
        for name, box in zip(self.arrays, self._boxes, strict=True):
            if axes and _is_box(box):
                subtrees.append({key: _copy_box(box, slot, axes[name][key]) for key, slot in slots[name].items()})
            else:
                subtrees.append(dict(slots[name]))
        return jax.tree.unflatten(self._unboxed_structure, subtrees)


def _list_parent_types(structure: Any, parent_type: str) -> list[str]:
    node_data = structure.node_data()
    if node_data is None:
        return [parent_type]
    node_type = node_data[0].__name__
    return [name for child in structure.children() for name in _list_parent_types(child, node_type)]


def _remove_box(node: Any) -> Any:
    if not _has_metadata(node):
        return node
    return jax.tree.leaves(node, is_leaf=lambda child: child is not node)[0]


def _copy_box(box: Any, array: Any, axes: tuple[int | None, ...]) -> Any:
    """Returns `array` in a box like `box`, with the partitioning metadata of the weight's `axes`."""

    def select_axis_names(names: Any) -> tuple:
        return tuple(names[axis] if axis is not None and axis < len(names) else None for axis in axes)

    new_box = jax.tree.unflatten(jax.tree.structure(box), [array])
    if hasattr(type(box), "replace_boxed"):  # Linen
        if not hasattr(box, "names"):
            return array
        return new_box.replace(names=select_axis_names(box.names))
    for key, names in box.get_metadata().items():
        if "sharding" not in key or key == "sharding_rules":
            continue
        if isinstance(names, jax.P):
            new_box.set_metadata(key, jax.P(*select_axis_names(names)))
        elif isinstance(names, tuple | list):
            new_box.set_metadata(key, select_axis_names(names))
    return new_box


def matches(name: str, patterns: Iterable[str]) -> bool:
    """Matches a weight's name against shell-style patterns.

    Args:
        name: The weight's path, such as "blocks/mlp/up".
        patterns: The patterns.

    Returns:
        Whether any pattern matches the name, or a subtree that holds the weight.
    """
    return any(fnmatch.fnmatchcase(name, pattern) or fnmatch.fnmatchcase(name, f"{pattern}/*") for pattern in patterns)


def find_first_pattern(name: str, patterns: Iterable[str]) -> str | None:
    """Returns the first of `patterns` that matches `name`, or None."""
    return next((pattern for pattern in patterns if matches(name, [pattern])), None)


def check_patterns(patterns: Iterable[str], names: Collection[str]) -> None:
    """Raises `UserError` for a pattern that matches none of `names`."""
    for pattern in patterns:
        if not names or any(matches(name, [pattern]) for name in names):
            continue
        listed = ", ".join(list(names)[:_MAX_LISTED_NAMES])
        if len(names) > _MAX_LISTED_NAMES:
            listed += ", ..."
        suggestion = format_suggestion(pattern, names)
        raise UserError(f"The pattern {pattern!r} matches no weight.{suggestion} The weights: {listed}.")


def check_keys(owner: str, keys: Iterable[str], known_keys: Collection[str]) -> None:
    """Raises `UserError`, with a suggestion, for a key that is not in `known_keys`."""
    for key in keys:
        if key not in known_keys:
            canonical_key = next((name for name, synonyms in _SYNONYMS.items() if key in synonyms), key)
            suggestion = format_suggestion(canonical_key, known_keys)
            raise UserError(f"{owner} has no {key!r}.{suggestion} It has: {', '.join(known_keys)}.")
