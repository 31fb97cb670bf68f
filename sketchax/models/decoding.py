"""Sampling from a language model."""

import dataclasses
from collections.abc import Callable, Collection

import flax.linen as nn
import numpy as np

from sketchax.errors import UserError, check_integer
from sketchax.models.decoders import Decoder, make_decoder
from sketchax.models.linen import Weights
from sketchax.models.transformer import Transformer

# A prompt is prefilled in chunks, unless it is so short that compiling for a chunk would take longer.
_MIN_PREFILL_CHUNK = 32
_MAX_PREFILL_CHUNK = 512


@dataclasses.dataclass(frozen=True)
class Sampler:
    """Applies `temperature`, then top-k, then top-p (nucleus) sampling.

    Attributes:
        temperature: Divides the logits. 0 decodes greedily.
        top_k: Keeps this many of the most likely tokens.
        top_p: Keeps the most likely tokens up to this total probability.
    """

    temperature: float = 1.0
    top_k: int | None = None
    top_p: float | None = None

    def __post_init__(self) -> None:
        if not 0 <= self.temperature < np.inf:
            raise UserError(f"temperature must be 0 or more, not {self.temperature}.")
        if self.top_k is not None:
            check_integer("top_k", self.top_k, minimum=1)
        if self.top_p is not None and not 0 < self.top_p <= 1:
            raise UserError(f"top_p must be above 0 and at most 1, not {self.top_p}.")

    def __call__(self, logits: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Draws tokens.

        Args:
            logits: (batch, vocabulary).
            rng: The source of randomness.

        Returns:
            A token for each row.
        """
        if not self.temperature:
            return logits.argmax(-1)
        shifted = (logits - logits.max(-1, keepdims=True)).astype(np.float64)
        with np.errstate(over="ignore"):
            masses = np.exp(shifted / self.temperature)
        if self.top_k or self.top_p:
            masses *= masses >= self._find_min_mass(masses)
        cumulative = masses.cumsum(-1)
        thresholds = rng.random((len(cumulative), 1)) * cumulative[:, -1:]
        return (cumulative > thresholds).argmax(-1)

    def _find_min_mass(self, masses: np.ndarray) -> np.ndarray:
        """Returns each row's smallest unnormalized probability that `top_k` and `top_p` keep."""
        descending = -np.sort(-masses)[:, : self.top_k]
        preceding_mass = descending.cumsum(-1) - descending
        is_kept = preceding_mass < (self.top_p or np.inf) * descending.sum(-1, keepdims=True)
        return np.where(is_kept, descending, np.inf).min(-1, keepdims=True)


def generate(
    model: nn.Module,
    weights: Weights,
    tokens: np.ndarray,
    free: np.ndarray,
    choose: Callable[[np.ndarray, int], np.ndarray],
    *,
    window: int | None = None,
    align: int = 1,
    stop: int | Collection[int] | None = None,
    sources: np.ndarray | None = None,
) -> np.ndarray:
    """Fills the `free` positions of `tokens` from left to right, and keeps the others.

    Args:
        model: A Transformer, or any causal Linen module from tokens to logits, which is given whole windows.
        weights: Its weights.
        tokens: (batch, time).
        free: Booleans that broadcast to `tokens`. The first position must not be free.
        choose: Maps the (batch, vocabulary) logits of a position, and its index, to a token for each row.
        window: The maximum context length. When it is full, the model restarts from the later half.
        align: A window starts at a multiple of this.
        stop: A row that has chosen one of these tokens repeats it in its remaining free positions.
        sources: For an encoder-decoder, (batch, time) tokens, which are negative for padding.

    Returns:
        A filled copy of `tokens`.
    """
    tokens = tokens.astype(np.int32)
    free = np.broadcast_to(free, tokens.shape)
    batch_size, length = tokens.shape
    window = window or length
    if isinstance(model, Transformer):
        window = min(window, length)
    stop_tokens = list(stop) if isinstance(stop, Collection) else stop
    decoder = make_decoder(model, weights, batch_size, window, sources)
    has_stopped = np.zeros(batch_size, bool)
    window_start = 0
    cached_count = 0
    for index in np.flatnonzero(free.any(0)).tolist():
        if index - window_start > window:
            kept_count = max(1, window // 2) if cached_count else window
            first_block = -(-(index - kept_count) // align)
            window_start = min(first_block, (index - 1) // align) * align
            cached_count = 0
        last_position = index - 1 - window_start
        _prefill_cache(decoder, tokens[:, window_start:], cached_count, last_position)
        logits = decoder.extend(tokens[:, index - 1 : index], last_position)
        cached_count = last_position + 1
        chosen = choose(np.asarray(logits)[:, 0], index)
        np.copyto(tokens[:, index], chosen, where=free[:, index] & ~has_stopped)
        if stop_tokens is None:
            continue
        is_stopping = free[:, index] & np.isin(tokens[:, index], stop_tokens)
        np.copyto(tokens[:, index:], tokens[:, index, None], where=is_stopping[:, None] & free[:, index:])
        has_stopped |= is_stopping
        is_complete = ~free[:, index + 1 :].any(1)
        if (has_stopped | is_complete).all():
            break
    return tokens


def _prefill_cache(decoder: Decoder, tokens: np.ndarray, start: int, end: int) -> None:
    """Stores `tokens[:, start:end]`. A chunk may extend past `end`, and those entries are overwritten later."""
    while start < end:
        remaining = end - start
        chunk_size = 1
        if remaining >= _MIN_PREFILL_CHUNK:
            chunk_size = min(1 << remaining.bit_length(), _MAX_PREFILL_CHUNK, decoder.length)
        index = min(start, decoder.length - chunk_size)
        chunk = tokens[:, index : index + chunk_size]
        padded = np.pad(chunk, [(0, 0), (0, chunk_size - chunk.shape[1])])
        decoder.extend(padded, index, predict=chunk_size == 1)  # Single tokens reuse the program that predicts.
        start = index + chunk_size
