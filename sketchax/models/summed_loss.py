"""The output layer fused with its summed loss, in three matmuls.

The tokens are processed in chunks. The sum's cotangent is a scalar, so the forward pass can compute each chunk's
gradients while its logits exist, and the backward pass only scales them. `cross_entropy` needs a fourth matmul, but
less memory.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from sketchax.models.cross_entropy import TokenLosses, compute_logit_gradient, compute_token_losses, count_chunks
from sketchax.models.matmul import get_activation_dtype, matmul
from sketchax.utils.mesh import count_batch_shards
from sketchax.utils.platform import get_target_platform


class _ChunkLimits(NamedTuple):
    """The size of one device's chunk. Each chunk rewrites the table's gradient, which `min_tokens` amortizes."""

    max_logits: int
    min_tokens: int


_CPU_LIMITS = _ChunkLimits(max_logits=2**22, min_tokens=512)
_ACCELERATOR_LIMITS = _ChunkLimits(max_logits=2**28, min_tokens=2048)


@functools.partial(jax.custom_vjp, nondiff_argnums=(4, 5, 6))
def sum_cross_entropy(
    x: Array, table: Array, targets: Array, weights: Array, smoothing: float, z_loss: float, dtype: DTypeLike
) -> tuple[Array, TokenLosses]:
    """Computes the weighted sum of the losses of the logits `x @ table.T`.

    Args:
        x: (tokens, width).
        table: (vocabulary, width).
        targets: (tokens,) ids.
        weights: (tokens,). They get no gradient.
        smoothing: The label smoothing.
        z_loss: The multiple of the squared logsumexp to add to each token's loss.
        dtype: The dtype of the matmuls' operands.

    Returns:
        The sum, and the values for each token. Only the sum has a gradient.
    """
    return _compute_sum_and_gradients(x, table, targets, weights, smoothing, z_loss, dtype)[0]


def _compute_sum_and_gradients(
    x: Array, table: Array, targets: Array, weights: Array, smoothing: float, z_loss: float, dtype: DTypeLike
) -> tuple[tuple[Array, TokenLosses], tuple[Array, Array]]:
    vocab_size = len(table)
    operand = table.astype(dtype)
    result_dtype = get_activation_dtype(dtype)
    shard_count = count_batch_shards(len(x))
    shard_size = len(x) // shard_count
    limits = _CPU_LIMITS if get_target_platform(x) == "cpu" else _ACCELERATOR_LIMITS
    max_chunk_size = max(limits.min_tokens, limits.max_logits // vocab_size)
    chunk_count = count_chunks(shard_size, max_chunk_size)

    def split_chunks(array: Array) -> Array:
        """Converts (tokens, ...) to (chunks, tokens of a chunk, ...). Each chunk has tokens of every device's shard."""
        shards = array.reshape(shard_count, shard_size, -1)
        padded = jnp.pad(shards, [(0, 0), (0, -shard_size % chunk_count), (0, 0)])
        by_chunk = padded.reshape(shard_count, chunk_count, -1).swapaxes(0, 1)
        return by_chunk.reshape(chunk_count, -1, *array.shape[1:])

    def join_chunks(chunks: Array) -> Array:
        """Inverts `split_chunks`."""
        feature_shape = chunks.shape[2:]
        by_shard = chunks.reshape(chunk_count, shard_count, -1).swapaxes(0, 1)
        padded = by_shard.reshape(shard_count, -1, *feature_shape)
        return padded[:, :shard_size].reshape(-1, *feature_shape)

    def add_chunk(d_tables: Array, chunk: tuple[Array, Array, Array]) -> tuple[Array, tuple[TokenLosses, Array]]:
        rows, labels, row_weights = chunk
        logits = matmul(rows, operand, -1, -1, result_dtype)
        losses = compute_token_losses(logits, labels, smoothing)
        is_target = jnp.arange(vocab_size) == labels[:, None]
        d_log_z = 2 * z_loss * losses.log_z * row_weights
        d_logits = compute_logit_gradient(logits, is_target, losses.log_z, row_weights, d_log_z, smoothing, vocab_size)
        d_logits = d_logits.astype(dtype)
        d_logits_by_shard = d_logits.reshape(shard_count, -1, vocab_size)
        rows_by_shard = rows.reshape(shard_count, -1, rows.shape[-1])
        d_tables += matmul(d_logits_by_shard, rows_by_shard, -2, -2)
        d_rows = matmul(d_logits, operand, -1, -2, result_dtype)
        return d_tables, (losses, d_rows)

    # Each device sums its own tokens' gradient of the table, so that the devices exchange it only once.
    d_tables = jnp.zeros((shard_count, *table.shape), jnp.float32)
    chunks = jax.tree.map(split_chunks, (x.astype(dtype), targets, weights))
    d_tables, chunk_results = lax.scan(add_chunk, d_tables, chunks, unroll=chunk_count == 1)
    losses, dx = jax.tree.map(join_chunks, chunk_results)
    d_table = d_tables.astype(table.dtype).sum(0, dtype=table.dtype)
    total = ((losses.loss + z_loss * losses.log_z**2) * weights).sum()
    return (total, losses), (dx.astype(x.dtype), d_table)


def _scale_gradients(_smoothing: float, _z_loss: float, _dtype: DTypeLike, gradients: tuple, cotangents: Any) -> tuple:
    d_total, _ = cotangents
    dx, d_table = ((gradient * d_total).astype(gradient.dtype) for gradient in gradients)
    return dx, d_table, None, None


sum_cross_entropy.defvjp(_compute_sum_and_gradients, _scale_gradients)
