"""Checks that a user's model cannot see what it is asked to predict."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sketchax.errors import UserError
from sketchax.models import linen
from sketchax.tasks._types import Weights

_MAX_RELATIVE_CHANGE = 1e-3


def check_no_leaks(
    model: nn.Module, weights: Weights, length: int, vocab_size: int, *, is_causal: bool, is_packed: bool
) -> None:
    """Changes half of a row's tokens, and raises a `UserError` if logits that must not depend on them change.

    Args:
        model: A module from tokens to logits.
        weights: Its weights.
        length: The number of tokens in a row.
        vocab_size: The number of token ids.
        is_causal: Whether a logit must be independent of later tokens.
        is_packed: Whether a logit must be independent of other segments.
    """
    model_name = type(model).__name__
    half_length = length // 2
    indices = np.arange(length, dtype=np.int32)[None]
    is_second_half = indices >= half_length
    tokens = np.random.default_rng(0).integers(0, vocab_size, (1, length), np.int32)

    @jax.jit
    def measure_change(weights: Weights, is_changed: Array, segments: Array, positions: Array) -> Array:
        """Returns the largest change of a logit at the unchanged tokens, relative to the largest logit."""

        def compute_logits(row: Array) -> Array:
            return linen.apply(model, weights, None, row, segments=segments, positions=positions).output

        changed_tokens = (tokens + is_changed) % vocab_size
        before, after = jax.lax.map(compute_logits, jnp.stack([tokens, changed_tokens]))
        return abs((after - before) * ~is_changed[..., None]).max() / abs(before).max()

    if is_causal and measure_change(weights, is_second_half, np.ones_like(indices), indices) > _MAX_RELATIVE_CHANGE:
        raise UserError(
            f"{model_name} is not causal: its logits depend on later tokens, which are its targets. Mask them."
        )
    segments = 1 + is_second_half.astype(np.int32)
    positions = indices - half_length * is_second_half
    if is_packed and measure_change(weights, ~is_second_half, segments, positions) > _MAX_RELATIVE_CHANGE:
        raise UserError(
            f"{model_name} lets a packed document attend to the previous one. Restrict attention to equal `segments`."
        )
