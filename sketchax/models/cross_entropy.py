"""The output layer fused with its loss, a chunk of the vocabulary at a time, so that the logits are never stored."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from sketchax.models.matmul import get_activation_dtype, matmul, use_full_precision

_MASKED_LOGIT = -1e30


class TokenLosses(NamedTuple):
    """The float32 results for each target.

    Attributes:
        loss: The cross-entropy.
        correct: 1.0 if the target's logit is strictly the largest, and otherwise 0.0.
        log_z: The logsumexp of the logits.
    """

    loss: Array
    correct: Array
    log_z: Array


def compute_token_losses(logits: Array, targets: Array, smoothing: float = 0.0) -> TokenLosses:
    """Computes the cross-entropy of logits that are already stored.

    Args:
        logits: (..., vocabulary).
        targets: (...) token ids.
        smoothing: The label smoothing.

    Returns:
        The results, in the shape of `targets`.
    """
    target_logit = jnp.take_along_axis(logits, targets[..., None], -1)[..., 0].astype(jnp.float32)
    logits = logits.astype(jnp.float32)
    log_z = jax.nn.logsumexp(logits, -1)
    is_target = jnp.arange(logits.shape[-1]) == targets[..., None]
    max_other_logit = jnp.where(is_target, -jnp.inf, logits).max(-1)
    loss = log_z - target_logit
    loss += smoothing * (target_logit - logits.mean(-1)) if smoothing else 0
    correct = (target_logit > max_other_logit).astype(jnp.float32)
    return TokenLosses(loss, correct, log_z)


@functools.partial(jax.custom_vjp, nondiff_argnums=(3, 4, 5))
def cross_entropy(
    x: Array, table: Array, targets: Array, smoothing: float, chunk_size: int, dtype: DTypeLike
) -> TokenLosses:
    """Computes the cross-entropy of the logits `x @ table.T`, which the backward pass recomputes.

    Args:
        x: (tokens, width).
        table: (vocabulary, width).
        targets: (tokens,) ids.
        smoothing: The label smoothing.
        chunk_size: The maximum number of logits per token that exist at once.
        dtype: The dtype of the matmuls' operands.

    Returns:
        The results for each token.
    """
    return _cross_entropy_forward(x, table, targets, smoothing, chunk_size, dtype)[0]


def count_chunks(size: int, max_chunk_size: int) -> int:
    """Chooses the number of equal chunks into which to split an axis.

    Args:
        size: The length of the axis.
        max_chunk_size: The maximum length of a chunk.

    Returns:
        The smallest divisor of `size` that is large enough, or a power of two if no divisor is close.
    """
    min_count = -(-size // max_chunk_size)
    for count in range(min_count, 4 * min_count):
        if size % count == 0:
            return count
    return 1 << (min_count - 1).bit_length()


def compute_logit_gradient(
    logits: Array, is_target: Array, log_z: Array, d_loss: Array, d_log_z: Array, smoothing: float, vocab_size: int
) -> Array:
    """Computes the gradient of the logits of some token ids.

    Args:
        logits: (tokens, ids).
        is_target: (tokens, ids) booleans.
        log_z: Each token's logsumexp over the whole vocabulary.
        d_loss: The cotangent of each token's loss.
        d_log_z: The cotangent of `log_z`.
        smoothing: The label smoothing.
        vocab_size: The size of the whole vocabulary.

    Returns:
        The float32 gradient, in the shape of `logits`.
    """
    probabilities = jnp.exp(logits.astype(jnp.float32) - log_z[:, None])
    labels = smoothing / vocab_size + (1 - smoothing) * is_target.astype(jnp.float32)
    return probabilities * (d_loss + d_log_z)[:, None] - labels * d_loss[:, None]


def _interleave_table(table: Array, chunk_count: int) -> Array:
    """Returns (rows, chunks, width). Chunk i has tokens i, i + chunk_count, ..., so it is sharded as the table is."""
    padded = jnp.pad(table, [(0, -len(table) % chunk_count), (0, 0)])
    return padded.reshape(-1, chunk_count, table.shape[1])


def _compute_chunk_logits(x: Array, interleaved: Array, index: Array, vocab_size: int) -> tuple[Array, Array, Array]:
    """Returns one chunk's logits, its rows of the table, and their token ids."""
    chunk_count = interleaved.shape[1]
    rows = lax.dynamic_index_in_dim(interleaved, index, 1, keepdims=False).astype(x.dtype)
    ids = jnp.arange(len(rows)) * chunk_count + index
    logits = matmul(x, rows, -1, -1)
    if vocab_size % chunk_count:
        logits = jnp.where(ids < vocab_size, logits, _MASKED_LOGIT)
    return logits, rows, ids


def _cross_entropy_forward(
    x: Array, table: Array, targets: Array, smoothing: float, chunk_size: int, dtype: DTypeLike
) -> tuple[TokenLosses, tuple]:
    vocab_size = len(table)
    chunk_count = count_chunks(vocab_size, chunk_size)
    operand = x.astype(dtype)
    interleaved = _interleave_table(table, chunk_count)

    def add_chunk(index: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        target_logit, max_other_logit, exp_sum = carry  # `exp_sum` is relative to the larger of the two logits.
        logits, _, ids = _compute_chunk_logits(operand, interleaved, index, vocab_size)
        target_columns = targets[:, None] // chunk_count
        candidate = jnp.take_along_axis(logits, target_columns, axis=1, mode="clip")[:, 0]
        new_target_logit = jnp.where(targets % chunk_count == index, candidate, target_logit)
        other_logits = jnp.where(ids == targets[:, None], _MASKED_LOGIT, logits)
        new_max_other_logit = jnp.maximum(max_other_logit, other_logits.max(-1))
        old_max = jnp.maximum(target_logit, max_other_logit)
        new_max = jnp.maximum(new_target_logit, new_max_other_logit)
        old_max, new_max = lax.stop_gradient((old_max, new_max))
        exp_sum = exp_sum * jnp.exp(old_max - new_max) + jnp.exp(logits - new_max[:, None]).sum(-1)
        return new_target_logit, new_max_other_logit, exp_sum

    zeros = jnp.zeros(len(x), jnp.float32)
    initial = (zeros + _MASKED_LOGIT, zeros + _MASKED_LOGIT, zeros)
    target_logit, max_other_logit, exp_sum = lax.fori_loop(0, chunk_count, add_chunk, initial, unroll=chunk_count == 1)
    log_z = lax.stop_gradient(jnp.maximum(target_logit, max_other_logit)) + jnp.log(exp_sum)
    loss = log_z - target_logit
    if smoothing:
        with use_full_precision(dtype):
            mean_logit = x @ table.mean(0, dtype=jnp.float32)
        loss += smoothing * (target_logit - mean_logit)
    correct = (target_logit > max_other_logit).astype(jnp.float32)
    return TokenLosses(loss, correct, log_z), (x, table, targets, log_z)


def _cross_entropy_backward(
    smoothing: float, chunk_size: int, dtype: DTypeLike, residuals: tuple, cotangents: TokenLosses
) -> tuple:
    x, table, targets, log_z = residuals
    vocab_size, width = table.shape
    chunk_count = count_chunks(vocab_size, chunk_size)
    operand = x.astype(dtype)
    interleaved = _interleave_table(table, chunk_count)

    def add_chunk(index: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        dx, d_table = carry
        logits, rows, ids = _compute_chunk_logits(operand, interleaved, index, vocab_size)
        is_target = ids == targets[:, None]
        d_logits = compute_logit_gradient(
            logits, is_target, log_z, cotangents.loss, cotangents.log_z, smoothing, vocab_size
        ).astype(dtype)
        d_rows = matmul(operand, d_logits, -2, -2, get_activation_dtype(dtype)).T.astype(table.dtype)
        dx += matmul(d_logits, rows, -1, -2)
        return dx, lax.dynamic_update_index_in_dim(d_table, d_rows, index, 1)

    # Tie the zeros to the cotangent, or XLA allocates a whole table's gradient before the forward pass.
    zero, _ = lax.optimization_barrier((jnp.zeros((), jnp.float32), cotangents.loss))
    initial = (jnp.full(x.shape, zero), jnp.full_like(interleaved, zero))
    dx, d_table = lax.fori_loop(0, chunk_count, add_chunk, initial, unroll=chunk_count == 1)
    return dx.astype(x.dtype), d_table.reshape(-1, width)[:vocab_size], None


cross_entropy.defvjp(_cross_entropy_forward, _cross_entropy_backward)
