"""Attention over cached keys and values, for decoding."""

import flax.linen as nn
import jax.numpy as jnp
from jax import Array, lax

from sketchax.models.attention import compute_cached_attention
from sketchax.models.layers import Context


def attend_with_cache(module: nn.Module, q: Array, k: Array, v: Array, context: Context, cross: bool) -> Array:
    """Adds `k` and `v` to the module's "cache" collection, and attends over it.

    A layer creates its own part of the cache, (batch, heads, length, size). Later calls get the stack of every
    layer's part, and update it in place.

    Args:
        module: The bound attention layer.
        q: The new queries, (batch, time, heads, size).
        k: The new keys.
        v: The new values.
        context: Its `cache_index` says where to store them. None creates the cache.
        cross: Whether `k` and `v` are the encoder's, which are cached only once.

    Returns:
        An array in the shape of `q`. The call that creates the cache returns `q` itself.
    """
    assert context.visible is not None
    new_entries = {"keys": k.swapaxes(1, 2), "values": v.swapaxes(1, 2)}
    if context.cache_index is None:
        cache_length = context.visible.shape[-1]
        for name, entries in new_entries.items():
            empty = jnp.zeros((*entries.shape[:2], cache_length, entries.shape[-1]), entries.dtype)
            module.put_variable("cache", name, entries if cross else empty)
        return q
    cache: dict[str, Array] = {name: module.get_variable("cache", name) for name in new_entries}
    if cross:
        assert context.memory_segments is not None
        visible = context.memory_segments[:, None] > 0
    else:
        visible = context.visible
        start = (context.layer, 0, 0, context.cache_index, 0)
        for name, entries in new_entries.items():
            cache[name] = lax.dynamic_update_slice(cache[name], entries[None], start)
            module.put_variable("cache", name, cache[name])
    return compute_cached_attention(q, cache["keys"][context.layer], cache["values"][context.layer], visible)
