"""A loop over a model's layers, which `minimize` can update one layer at a time."""

import operator
from collections.abc import Callable
from typing import Any

import jax
from jax import lax

from sketchax.utils.remat import checkpoint_block


def scan_blocks(
    block: Callable[..., Any], x: Any, weights: Any, *per_layer: Any, remat: str = "full", unroll: bool = False
) -> Any:
    """Applies `x = block(one layer's weights, x, *that layer's slices of per_layer)` for each layer in turn.

    Args:
        block: One layer.
        x: Any pytree.
        weights: A pytree whose arrays stack the layers along their first axis, or a list with a pytree for each layer.
        *per_layer: Pytrees of arrays with a first axis of layers.
        remat: What the backward pass recomputes: the "full" block from its input, all but the "products" of matmuls
            and fused attention, or "none".
        unroll: Compiles each layer separately. On a GPU, the saved values are then not copied into a stack.

    Returns:
        The last layer's `x`.
    """
    if isinstance(weights, list):
        for layer, layer_weights in enumerate(weights):
            apply_block, arrays = _bind_static_leaves(block, layer_weights)
            apply_block = checkpoint_block(apply_block, remat, prevent_cse=True)
            x = apply_block(arrays, x, *jax.tree.map(operator.itemgetter(layer), per_layer))
        return x

    apply_block, arrays = _bind_static_leaves(block, weights)
    apply_block = checkpoint_block(apply_block, remat, prevent_cse=unroll)

    def run_layer(x: Any, slices: tuple[list, tuple]) -> tuple[Any, None]:
        layer_arrays, layer_arguments = slices
        return apply_block(layer_arrays, x, *layer_arguments), None

    x, _ = lax.scan(run_layer, x, (arrays, per_layer), unroll=unroll)
    return x


def _bind_static_leaves(block: Callable[..., Any], weights: Any) -> tuple[Callable[..., Any], list]:
    """Returns `block` as a function of only the arrays of `weights`, and those. Equinox has functions as leaves too."""
    leaves, structure = jax.tree.flatten(weights)

    def apply_block(arrays: list, *arguments: Any) -> Any:
        merged = [leaf if array is None else array for leaf, array in zip(leaves, arrays, strict=True)]
        return block(jax.tree.unflatten(structure, merged), *arguments)

    return apply_block, [leaf if hasattr(leaf, "dtype") else None for leaf in leaves]
