"""Grouped-query attention, and rotary position embeddings."""

import contextlib
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jax.typing import DTypeLike

from sketchax.cpu import attention as cpu_attention
from sketchax.models import flash_attention
from sketchax.models.matmul import use_full_precision
from sketchax.utils.platform import get_target_platform
from sketchax.utils.remat import ATTENTION_RESIDUALS

_MAY_FUSE = jax.make_user_context(True)  # Part of the key of every jit cache.
_MAX_SINGLE_TABLE_LENGTH = 2**14
_FINE_TABLE_LENGTH = 2**10
_MASKED_SCORE = -1e30


def compute_attention(
    q: Array, k: Array, v: Array, dtype: DTypeLike, causal: bool, segments: tuple[Array, Array] | None
) -> Array:
    """Computes attention in memory that is linear in the length.

    Args:
        q: The queries, (batch, time, heads, size).
        k: The keys, which may have fewer heads.
        v: The values, in the shape of `k`.
        dtype: The dtype of the matmuls' operands.
        causal: Whether a query attends to no later key.
        segments: The (batch, time) ids of the queries and of the keys. A query attends only to the keys with its id.

    Returns:
        An array like `q`. A query with no visible key, such as padding, gets an arbitrary finite value.
    """
    if get_target_platform(q) == "cpu":
        return cpu_attention.compute_attention(q, k, v, dtype, causal, segments)
    # Saved in place of their projections, so the backward pass does not repeat the biases and the rotation.
    output_dtype = q.dtype
    q, k, v = (checkpoint_name(x.astype(dtype), ATTENTION_RESIDUALS) for x in (q, k, v))
    output = flash_attention.compute_attention(q, k, v, causal, segments, may_fuse=_MAY_FUSE.value)
    return output.astype(output_dtype)


def compute_cached_attention(q: Array, k: Array, v: Array, visible: Array) -> Array:
    """Computes the attention of a few queries over a KV cache.

    Args:
        q: The queries, (batch, queries, heads, size).
        k: The cached keys, (batch, key heads, length, size).
        v: The cached values, in the shape of `k`.
        visible: (batch or 1, queries, length): the cache entries that each query attends to.

    Returns:
        An array in the shape of `q`.
    """
    batch_size, query_count, _, head_size = q.shape
    group_count = k.shape[1]
    scaled = q * head_size**-0.5
    grouped = scaled.reshape(batch_size, query_count, group_count, -1, head_size).astype(k.dtype)
    with use_full_precision(k.dtype):
        scores = jnp.einsum("bqghd,bgkd->bgqhk", grouped, k, preferred_element_type=jnp.float32)
        scores = jnp.where(visible[:, None, :, None], scores, _MASKED_SCORE)
        probabilities = jax.nn.softmax(scores).astype(v.dtype)
        return jnp.einsum("bgqhk,bgkd->bqghd", probabilities, v).reshape(q.shape)


def disable_fused_attention() -> contextlib.AbstractContextManager:
    """Returns a context in which traced attention avoids the fused kernels, which have no second derivative."""
    return _MAY_FUSE(False)


def compute_rotary_frequencies(head_size: int, base: float, scaling: Sequence[float] | None) -> np.ndarray:
    """Computes the rotation angle per position of each pair of features in a head.

    Args:
        head_size: The features in a head.
        base: `Config.rotary_base`.
        scaling: `Config.rotary_scaling`, which lowers the low frequencies as Llama 3 does.

    Returns:
        `head_size / 2` frequencies, in radians.
    """
    frequencies = base ** (-np.arange(0, head_size, 2) / head_size)
    if scaling is None:
        return frequencies
    factor, low, high, original_length = scaling
    rotation_counts = original_length * frequencies / (2 * np.pi)
    unscaled_fraction = np.clip((rotation_counts - low) / (high - low), 0, 1)
    return frequencies * (unscaled_fraction + (1 - unscaled_fraction) / factor)


def apply_rotary(x: Array, frequencies: np.ndarray, positions: Array | None, max_length: int) -> Array:
    """Applies rotary position embeddings, pairing each half of a head with the other.

    Args:
        x: (batch, time, heads, size).
        frequencies: The result of `compute_rotary_frequencies`.
        positions: (batch, time), or None for 0 to `max_length` - 1.
        max_length: An exclusive upper bound on the positions.

    Returns:
        An array like `x`.
    """
    if max_length <= _MAX_SINGLE_TABLE_LENGTH:
        cos, sin = _look_up_cos_sin(frequencies, max_length, positions)
    else:
        # Angle addition keeps the tables small, and is more precise than float32 angles would be.
        if positions is None:
            positions = jnp.arange(max_length)
        coarse, fine = jnp.divmod(positions, _FINE_TABLE_LENGTH)
        coarse_length = -(-max_length // _FINE_TABLE_LENGTH)
        cos_coarse, sin_coarse = _look_up_cos_sin(frequencies * _FINE_TABLE_LENGTH, coarse_length, coarse)
        cos_fine, sin_fine = _look_up_cos_sin(frequencies, _FINE_TABLE_LENGTH, fine)
        cos = cos_coarse * cos_fine - sin_coarse * sin_fine
        sin = sin_coarse * cos_fine + cos_coarse * sin_fine
    # Swapping the halves by a reversal fuses with the norm before it, which a concatenation does not.
    halves = x.astype(jnp.float32).reshape(*x.shape[:-1], 2, -1)
    rotated = halves * cos[..., None, :] + jnp.flip(halves, -2) * jnp.stack([-sin, sin], -2)
    return rotated.reshape(x.shape).astype(x.dtype)


def _look_up_cos_sin(frequencies: np.ndarray, table_length: int, positions: Array | None) -> list[Array]:
    angles = np.arange(table_length)[:, None, None] * frequencies
    tables = [jnp.asarray(np.cos(angles), jnp.float32), jnp.asarray(np.sin(angles), jnp.float32)]
    if positions is None:
        return tables
    return [table.at[positions].get(mode="clip") for table in tables]
