"""Initializing LoRA adapters beside a published model's weights, and merging them in."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from sketchax.models import Transformer

_FACTOR_SUFFIXES = ("_lora_a", "_lora_b")


def is_adapter(name: str) -> bool:
    """Returns whether the weight called `name` is a factor of a LoRA adapter."""
    return name.endswith(_FACTOR_SUFFIXES)


def get_adapter_factors(name: str, leaves: Mapping[str, Any]) -> list[Any]:
    """Returns the two factors of the adapter of the matrix `leaves[name]`, or [] if it has none."""
    return [leaves[name + suffix] for suffix in _FACTOR_SUFFIXES if name + suffix in leaves]


def merge_adapter(model: Transformer, matrix: np.ndarray, factor_a: np.ndarray, factor_b: np.ndarray) -> np.ndarray:
    """Returns one layer's `matrix` plus the scaled product of its adapter's factors, in float32.

    Most entries of a small update are below half the spacing of bfloat16 at `matrix`, so rounding would remove them.
    """
    product = factor_a.astype(np.float32) @ factor_b.astype(np.float32)
    return matrix.astype(np.float32) + model.lora_alpha / model.lora_rank * product


def load_with_new_adapters(
    abstract: Any, load: Callable[[Any], Any], init: Callable[[jax.Array], Any], seed: int
) -> Any:
    """Loads a model's weights, and initializes its adapters.

    Args:
        abstract: The shape, dtype and sharding of each weight, adapters included.
        load: Reads the weights of an abstract tree that has no adapters.
        init: Initializes all weights from a PRNG key.
        seed: The seed of that key.

    Returns:
        The weights.
    """
    leaves = flatten_dict(abstract)
    adapter_shardings = {path: leaf.sharding for path, leaf in leaves.items() if is_adapter(path[-1])}
    if not adapter_shardings:
        return load(abstract)
    base_leaves = {path: leaf for path, leaf in leaves.items() if path not in adapter_shardings}
    base_weights = load(unflatten_dict(base_leaves))

    def init_adapters() -> dict[tuple[str, ...], jax.Array]:
        # The compiler drops the weights that are not returned.
        weights = flatten_dict(init(jax.random.key(seed)))
        return {path: weights[path] for path in adapter_shardings}

    adapters = jax.jit(init_adapters, out_shardings=adapter_shardings)()
    return unflatten_dict(flatten_dict(base_weights) | adapters)
