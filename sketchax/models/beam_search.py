"""Beam search for an encoder-decoder.

A sentence's beams share one row of the cache, in which each attends only to its ancestors. So the cache is never
reordered, and the encoder's output is not repeated.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from sketchax.models.decoders import make_decoder
from sketchax.models.linen import Weights
from sketchax.models.transformer import Transformer


def beam_search(
    model: Transformer,
    weights: Weights,
    sources: np.ndarray,
    length_limits: np.ndarray,
    max_length: int,
    length_penalty: float,
    *,
    bos: int,
    eos: int,
    beams: int,
    vocab_size: int,
) -> list[np.ndarray]:
    """Searches for the most likely output of each source. A row ends once `beams` outputs have ended.

    Args:
        model: An encoder-decoder.
        weights: Its weights.
        sources: (batch, time) tokens, which are negative for padding.
        length_limits: The maximum number of output tokens of each row.
        max_length: An upper bound on `length_limits`, which sizes the cache.
        length_penalty: An output's log-probability is divided by its length to this power.
        bos: The token that starts an output.
        eos: The token that ends an output.
        beams: The width of the search. One beam is greedy decoding.
        vocab_size: Larger token ids are never chosen.

    Returns:
        The best output of each row, without `bos` and `eos`.
    """
    batch_size = len(sources)
    step_count = max_length + 1
    cache_length = step_count * beams
    decoder = make_decoder(model, weights, batch_size, cache_length, sources)
    rows = np.arange(batch_size)[:, None]
    paths = np.full((batch_size, beams, 1), bos, np.int32)
    scores = np.full((batch_size, beams), -np.inf, np.float32)
    scores[:, 0] = 0  # The beams start out equal, so only one is expanded.
    visible = np.zeros((batch_size, beams, cache_length), bool)
    best_outputs = [np.zeros(0, np.int32)] * batch_size
    best_scores = np.full(batch_size, -np.inf)
    ended_counts = np.zeros(batch_size, int)
    for step in range(step_count):
        cache_index = step * beams
        visible[:, :, cache_index : cache_index + beams] = np.eye(beams, dtype=bool)
        positions = np.full((1, beams), step, np.int32)
        logits = decoder.write(paths[..., -1], cache_index, positions, visible)
        must_end = step >= length_limits
        candidates = _select_candidates(logits, scores, must_end, eos, vocab_size)
        candidate_scores, parents, tokens = jax.device_get(candidates)

        is_end = (tokens == eos) & (candidate_scores > -np.inf)
        is_searching = ended_counts < beams
        for row, rank in np.argwhere(is_end[:, :beams] & is_searching[:, None]):
            ended_counts[row] += 1
            score = candidate_scores[row, rank] / (step + 1) ** length_penalty
            if score > best_scores[row]:
                best_outputs[row] = paths[row, parents[row, rank], 1:]
                best_scores[row] = score
        if ((ended_counts >= beams) | must_end).all():
            break

        survivors = np.argsort(is_end, axis=1, kind="stable")[:, :beams]
        parents = parents[rows, survivors]
        scores = candidate_scores[rows, survivors]
        paths = np.concatenate([paths[rows, parents], tokens[rows, survivors, None]], -1)
        visible = visible[rows, parents]
    return best_outputs


@functools.partial(jax.jit, static_argnums=(3, 4))
def _select_candidates(logits: Array, scores: Array, must_end: Array, eos: int, vocab_size: int) -> tuple[Array, ...]:
    """Returns the scores, parent beams and tokens of the best continuations.

    There are twice as many as beams, since at most one continuation of each beam can end.
    """
    batch_size, beam_count = scores.shape
    totals = jax.nn.log_softmax(logits[..., :vocab_size]) + scores[..., None]
    is_forbidden = must_end[:, None, None] & (jnp.arange(vocab_size) != eos)
    totals = jnp.where(is_forbidden, -jnp.inf, totals)
    top_scores, indices = lax.top_k(totals.reshape(batch_size, -1), 2 * beam_count)
    return top_scores, indices // vocab_size, indices % vocab_size
