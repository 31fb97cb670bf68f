"""Attention for the CPU, with explicit backward passes so that every matmul reaches the fast kernel.

Long rows are processed a tile of scores at a time, so that memory is linear in the length: the softmax is online, and
the backward pass recomputes each tile, as in FlashAttention (Dao et al., 2022). Tiles that a causal mask hides are
skipped.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from sketchax.cpu.matmul import matmul

TILE_SIZE = 256
_MASKED_SCORE = -1e30


def compute_attention(
    q: Array, k: Array, v: Array, dtype: DTypeLike, causal: bool, segments: tuple[Array, Array] | None
) -> Array:
    """Implements `models.attention.compute_attention`, which describes the arguments."""
    group_size = q.shape[2] // k.shape[2]
    k = jnp.repeat(k, group_size, axis=2)
    v = jnp.repeat(v, group_size, axis=2)
    q = q * q.shape[-1] ** -0.5
    q, k, v = (x.swapaxes(1, 2) for x in (q, k, v))
    if k.shape[2] >= 2 * TILE_SIZE:
        return _attend_long_rows(q, k, v, segments, dtype, causal).swapaxes(1, 2)
    mask = None
    if segments is not None:
        q_ids, k_ids = segments
        mask = q_ids[:, None, :, None] == k_ids[:, None, None]
    return _attend_short_rows(q, k, v, mask, dtype, causal).swapaxes(1, 2)


@functools.partial(jax.custom_vjp, nondiff_argnums=(4, 5))
def _attend_short_rows(q: Array, k: Array, v: Array, mask: Array | None, dtype: DTypeLike, causal: bool) -> Array:
    """Attention on (batch, heads, time, size) that stores all the scores. `q` is already scaled."""
    return _short_rows_forward(q, k, v, mask, dtype, causal)[0]


def _short_rows_forward(
    q: Array, k: Array, v: Array, mask: Array | None, dtype: DTypeLike, causal: bool
) -> tuple[Array, tuple]:
    q, k, v = (x.astype(dtype) for x in (q, k, v))
    scores = matmul(q, k, -1, -1)
    if causal:
        length = q.shape[2]
        scores += jnp.triu(jnp.full((length, length), _MASKED_SCORE, jnp.float32), 1)
    if mask is not None:
        scores = jnp.where(mask, scores, _MASKED_SCORE)
    exp_scores = jnp.exp(scores - scores.max(-1, keepdims=True))
    row_sum = exp_scores.sum(-1, keepdims=True)
    exp_scores = exp_scores.astype(dtype)
    output = matmul(exp_scores, v, -1, -2) / row_sum
    return output, (q, k, v, exp_scores, row_sum, output)


def _short_rows_backward(dtype: DTypeLike, _causal: bool, residuals: tuple, d_output: Array) -> tuple:
    q, k, v, exp_scores, row_sum, output = residuals
    d_output, shift = _normalize_cotangent(d_output, output, row_sum, dtype)
    d_scores = exp_scores.astype(jnp.float32) * (matmul(d_output, v, -1, -1) - shift)
    d_scores = d_scores.astype(dtype)
    dk = matmul(q, d_scores, -2, -2).swapaxes(-1, -2)
    dv = matmul(d_output, exp_scores, -2, -2).swapaxes(-1, -2)
    dq = matmul(d_scores, k, -1, -2)
    return dq, dk, dv, None


_attend_short_rows.defvjp(_short_rows_forward, _short_rows_backward)


def _normalize_cotangent(d_output: Array, output: Array, row_sum: Array, dtype: DTypeLike) -> tuple[Array, Array]:
    """Returns the cotangent over the softmax's normalizer, and the term that the softmax subtracts from each row."""
    d_output = d_output / row_sum
    shift = (d_output * output).sum(-1, keepdims=True)
    return d_output.astype(dtype), shift


def _attend_long_rows(
    q: Array, k: Array, v: Array, segments: tuple[Array, Array] | None, dtype: DTypeLike, causal: bool
) -> Array:
    """Attention on (batch, heads, time, size) in tiles. `q` is already scaled."""
    if segments is None:
        segments = (jnp.zeros((1, q.shape[2])), jnp.zeros((1, k.shape[2])))
    q_ids, k_ids = (_split_tiles(ids.astype(jnp.int32)[:, None, :, None], padding=-1) for ids in segments)
    q_tiles, k_tiles, v_tiles = (_split_tiles(x) for x in (q, k, v))
    output_tiles = _attend_tiles(q_tiles, k_tiles, v_tiles, q_ids, k_ids.swapaxes(-1, -2), dtype, causal)
    batch_size, head_count, length, head_size = q.shape
    padded_output = jnp.moveaxis(output_tiles, 0, 2).reshape(batch_size, head_count, -1, head_size)
    return padded_output[:, :, :length]


def _split_tiles(x: Array, padding: int = 0) -> Array:
    """Converts (batch, heads, time, size) to (tiles, batch, heads, TILE_SIZE, size)."""
    batch_size, head_count, length, head_size = x.shape
    padded = jnp.pad(x, [(0, 0), (0, 0), (0, -length % TILE_SIZE), (0, 0)], constant_values=padding)
    return jnp.moveaxis(padded.reshape(batch_size, head_count, -1, TILE_SIZE, head_size), 2, 0)


def _list_tile_pairs(q: Array, k: Array, causal: bool) -> tuple[np.ndarray, ...]:
    """Returns the indices of the query tile and the key tile of each pair that is not entirely masked."""
    last_diagonal = 0 if causal else len(k)
    return np.nonzero(np.tri(len(q), len(k), last_diagonal))


def _compute_tile_scores(q: Array, k: Array, q_ids: Array, k_ids: Array, i: Array, j: Array, causal: bool) -> Array:
    """Returns the masked scores of query tile `i` and key tile `j`."""
    visible = q_ids[i] == k_ids[j]
    if causal:
        query_positions = jnp.arange(TILE_SIZE)[:, None] + (i - j) * TILE_SIZE
        visible &= query_positions >= jnp.arange(TILE_SIZE)
    scores = matmul(q[i], k[j], -1, -1)
    return scores + jnp.where(visible, 0, _MASKED_SCORE).astype(jnp.float32)


def _set_tile(tiles: Array, index: Array, tile: Array) -> Array:
    return lax.dynamic_update_index_in_dim(tiles, tile, index, 0)


@functools.partial(jax.custom_vjp, nondiff_argnums=(5, 6))
def _attend_tiles(q: Array, k: Array, v: Array, q_ids: Array, k_ids: Array, dtype: DTypeLike, causal: bool) -> Array:
    return _tiles_forward(q, k, v, q_ids, k_ids, dtype, causal)[0]


def _tiles_forward(
    q: Array, k: Array, v: Array, q_ids: Array, k_ids: Array, dtype: DTypeLike, causal: bool
) -> tuple[Array, tuple]:
    q, k, v = (x.astype(dtype) for x in (q, k, v))

    def add_tile(carry: tuple, tile_pair: tuple) -> tuple[tuple, None]:
        row_max, row_sum, output = carry
        i, j = tile_pair
        scores = _compute_tile_scores(q, k, q_ids, k_ids, i, j, causal)
        new_max = jnp.maximum(row_max[i], scores.max(-1, keepdims=True))
        exp_scores = jnp.exp(scores - new_max)
        rescale = jnp.exp(row_max[i] - new_max)
        new_sum = rescale * row_sum[i] + exp_scores.sum(-1, keepdims=True)
        new_output = rescale * output[i] + matmul(exp_scores.astype(dtype), v[j], -1, -2)
        row_max = _set_tile(row_max, i, new_max)
        row_sum = _set_tile(row_sum, i, new_sum)
        output = _set_tile(output, i, new_output)
        return (row_max, row_sum, output), None

    zeros = jnp.zeros((*q.shape[:-1], 1), jnp.float32)
    initial = (zeros - abs(_MASKED_SCORE), zeros, jnp.zeros(q.shape))
    (row_max, row_sum, output), _ = lax.scan(add_tile, initial, _list_tile_pairs(q, k, causal))
    output = output / row_sum
    return output, (q, k, v, q_ids, k_ids, row_max, row_sum, output)


def _tiles_backward(dtype: DTypeLike, causal: bool, residuals: tuple, d_output: Array) -> tuple:
    q, k, v, q_ids, k_ids, row_max, row_sum, output = residuals
    d_output, shift = _normalize_cotangent(d_output, output, row_sum, dtype)

    def add_tile(carry: tuple, tile_pair: tuple) -> tuple[tuple, None]:
        dq, dk, dv = carry
        i, j = tile_pair
        scores = _compute_tile_scores(q, k, q_ids, k_ids, i, j, causal)
        exp_scores = jnp.exp(scores - row_max[i])
        d_scores = exp_scores * (matmul(d_output[i], v[j], -1, -1) - shift[i])
        d_scores = d_scores.astype(dtype)
        dq = _set_tile(dq, i, dq[i] + matmul(d_scores, k[j], -1, -2))
        dk = _set_tile(dk, j, dk[j] + matmul(q[i], d_scores, -2, -2))
        dv = _set_tile(dv, j, dv[j] + matmul(d_output[i], exp_scores.astype(dtype), -2, -2))
        return (dq, dk, dv), None

    transposed_zeros = jnp.zeros(k.swapaxes(-1, -2).shape)
    initial = (jnp.zeros(q.shape), transposed_zeros, transposed_zeros)
    (dq, dk, dv), _ = lax.scan(add_tile, initial, _list_tile_pairs(q, k, causal))
    return dq, dk.swapaxes(-1, -2), dv.swapaxes(-1, -2), None, None


_attend_tiles.defvjp(_tiles_forward, _tiles_backward)
