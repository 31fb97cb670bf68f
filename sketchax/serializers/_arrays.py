"""Helpers for code that runs on both NumPy and JAX arrays. `xp` is the array namespace: `numpy` or `jax.numpy`."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def get_namespace(*values: Any) -> Any:
    """Returns `jax.numpy` if any leaf of `values` is a JAX array, and `numpy` otherwise."""
    if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(values)):
        return jnp
    return np


def canonicalize_dtype(xp: Any, dtype: Any) -> np.dtype:
    """Returns the dtype that `xp` uses for `dtype`. JAX narrows 64 bits to 32 unless `jax_enable_x64` is set."""
    if xp is np:
        return np.dtype(dtype)
    return np.dtype(jax.dtypes.canonicalize_dtype(dtype))


def match_rank(xp: Any, constant: np.ndarray, reference: Any) -> Any:
    """Returns `constant` in `xp`, with leading axes up to the rank of `reference`, for strict rank promotion."""
    array = xp.asarray(constant.astype(canonicalize_dtype(xp, constant.dtype)))
    new_axes = (None,) * (reference.ndim - constant.ndim)
    return array[new_axes]
