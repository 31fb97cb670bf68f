"""Masks, loss weights and interleaving for sequences of serialized steps."""

from typing import Any

import numpy as np

from sketchax.errors import UserError
from sketchax.serializers._arrays import get_namespace, match_rank
from sketchax.serializers._serializer import Serializer


def representation_mask(mask: Any, serializer: Serializer) -> Any:
    """Expands a mask over steps to a mask over their tokens.

    Args:
        mask: An array of shape (batch, time, ...).
        serializer: The serializer of one step, which has R = `representation_length` tokens.

    Returns:
        An array of shape (batch, time, R), in which each token has the maximum of its step's mask.
    """
    xp = get_namespace(mask)
    mask = xp.asarray(mask)
    if mask.ndim < 2:
        raise UserError(f"mask has shape {mask.shape}, expected (batch, time, ...).")
    step_mask = mask.max(tuple(range(2, mask.ndim)))
    return xp.repeat(step_mask[..., None], serializer.representation_length, -1)


def significance_weights(mask: Any, serializer: Serializer, decay: float) -> Any:
    """Computes loss weights that decay from a number's most significant digit to its least.

    Args:
        mask: A mask over tokens, of shape (..., R), such as the result of `representation_mask`.
        serializer: The serializer that produced the tokens.
        decay: The weight of each digit relative to the previous digit.

    Returns:
        `mask * decay**serializer.significance_map`, in float32.
    """
    xp = get_namespace(mask, decay)
    mask = xp.asarray(mask).astype(np.float32)
    exponents = match_rank(xp, serializer.significance_map.astype(np.float32), mask)
    return (mask * decay**exponents).astype(np.float32)


def interleave(x: Any, y: Any) -> Any:
    """Merges two sequences of serialized steps into the one sequence x₀ y₀ x₁ y₁ ….

    Args:
        x: An array of shape (batch, T, Rx, ...), or (batch, T + 1, Rx, ...) to end with a step of `x`.
        y: An array of shape (batch, T, Ry, ...).

    Returns:
        An array of shape (batch, tokens, ...).
    """
    xp = get_namespace(x, y)
    x = xp.asarray(x)
    y = xp.asarray(y)
    if min(x.ndim, y.ndim) < 3 or len(x) != len(y) or x.shape[1] - y.shape[1] not in (0, 1):
        raise UserError(
            f"Cannot interleave shapes {x.shape} and {y.shape}: expected (batch, T or T + 1, Rx) and (batch, T, Ry)."
        )
    step_count = y.shape[1]
    pairs = xp.concatenate([x[:, :step_count], y], 2)
    final_step = x[:, step_count:]
    return xp.concatenate([_merge_step_axes(pairs), _merge_step_axes(final_step)], 1)


def deinterleave(z: Any, x_size: int, y_size: int) -> tuple[Any, Any]:
    """Inverts `interleave`.

    Args:
        z: An array of shape (batch, tokens, ...).
        x_size: Rx, the number of tokens in a step of `x`.
        y_size: Ry, the number of tokens in a step of `y`.

    Returns:
        `(x, y)`, of shapes (batch, T or T + 1, Rx, ...) and (batch, T, Ry, ...).
    """
    xp = get_namespace(z)
    z = xp.asarray(z)
    step_count, remainder = divmod(z.shape[1], x_size + y_size)
    if remainder not in (0, x_size):
        raise UserError(f"{z.shape[1]} tokens do not divide into steps of x_size={x_size} and y_size={y_size}.")
    pairs_end = z.shape[1] - remainder
    pairs = z[:, :pairs_end].reshape(len(z), step_count, x_size + y_size, *z.shape[2:])
    x = pairs[:, :, :x_size]
    y = pairs[:, :, x_size:]
    if remainder:
        x = xp.concatenate([x, z[:, None, pairs_end:]], 1)
    return x, y


def _merge_step_axes(steps: Any) -> Any:
    """Reshapes (batch, T, R, ...) to (batch, T * R, ...)."""
    batch_size, step_count, step_length, *trailing_shape = steps.shape
    return steps.reshape(batch_size, step_count * step_length, *trailing_shape)
