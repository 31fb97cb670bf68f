"""The names of a pytree's leaves."""

from typing import Any

import jax

from sketchax.errors import UserError


def named_leaves(tree: Any, separator: str = "/") -> dict[str, Any]:
    """Flattens a pytree to a dict.

    Args:
        tree: Any pytree.
        separator: Joins the keys of a leaf's path.

    Returns:
        The leaves in order, under names such as "blocks/mlp/up".
    """
    paths_and_leaves = jax.tree.leaves_with_path(tree)
    leaves = {jax.tree_util.keystr(path, simple=True, separator=separator): leaf for path, leaf in paths_and_leaves}
    if len(leaves) < len(paths_and_leaves):
        raise UserError(f"Two leaves of the tree have the same name. Rename a key that contains {separator!r}.")
    return leaves
