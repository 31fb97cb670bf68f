"""Next-token logits, a few tokens at a time: over a KV cache where that is exact, and otherwise by full passes."""

import abc
import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sketchax.models import linen
from sketchax.models.layers import Context
from sketchax.models.linen import Weights
from sketchax.models.transformer import Transformer, create_probe_weights, has_default_call, is_default_transformer

_MAX_COMPARED_LENGTH = 1024
_MIN_PADDED_LENGTH = 16
_PROBE_OPTIONS: dict[str, Any] = {
    "vocab_size": 16,
    "width": 16,
    "layers": 1,
    "heads": 2,
    "kv_heads": None,
    "head_size": None,
    "mlp_width": 16,
    "weight_dtype": "float32",
    "compute_dtype": "float32",
    "remat": "none",
    "dropout": 0.0,
    "tied": False,
}


class Decoder(abc.ABC):
    """A model with a buffer of tokens for each row of a batch. `make_decoder` creates one.

    Attributes:
        length: The capacity of a row, in tokens.
    """

    length: int

    @abc.abstractmethod
    def write(
        self, tokens: np.ndarray, index: int, positions: np.ndarray, visible: np.ndarray, *, predict: bool = True
    ) -> Array | None:
        """Stores tokens in the buffer.

        Args:
            tokens: (batch, n).
            index: The buffer index of the first token.
            positions: (batch or 1, n): each token's position in its sequence.
            visible: (batch or 1, n, length): the stored tokens that each token attends to, including itself.
            predict: Whether to compute logits.

        Returns:
            The (batch, n, vocabulary) logits, or None unless `predict`.
        """

    def extend(self, tokens: np.ndarray, index: int, *, predict: bool = True) -> Array | None:
        """Calls `write` for tokens that continue the sequence stored before `index`."""
        positions = np.arange(index, index + tokens.shape[1], dtype=np.int32)[None]
        visible = np.arange(self.length) <= positions[..., None]
        return self.write(tokens, index, positions, visible, predict=predict)


class CachedDecoder(Decoder):
    """Runs a Transformer over its KV cache."""

    def __init__(
        self, model: Transformer, weights: Weights, batch_size: int, length: int, sources: np.ndarray | None = None
    ) -> None:
        self.length = length
        self._write_cache = linen.jit_with_weights(
            _write_cache, model, weights, static_argnames="predict", donate_argnames="cache"
        )
        init_cache = linen.jit_with_weights(_init_cache, model, weights, static_argnames=("batch_size", "length"))
        cache, self._context = init_cache(batch_size, length, sources)
        embedding = weights["embedding"]
        sharding = embedding.sharding if isinstance(embedding, Array) else None
        if isinstance(sharding, jax.sharding.NamedSharding):
            sharding = sharding.update(spec=jax.sharding.PartitionSpec())
        self._cache = jax.device_put(cache, sharding)

    def write(
        self, tokens: np.ndarray, index: int, positions: np.ndarray, visible: np.ndarray, *, predict: bool = True
    ) -> Array | None:
        context = self._context._replace(positions=positions, visible=visible, cache_index=index)
        logits, self._cache = self._write_cache(tokens, context, predict, self._cache)
        return logits


class UncachedDecoder(Decoder):
    """Runs any causal Linen module on all the tokens so far, padded on the right."""

    def __init__(
        self, model: nn.Module, weights: Weights, batch_size: int, length: int, sources: np.ndarray | None = None
    ) -> None:
        self.length = length
        self._sources = sources
        self._tokens = np.zeros((batch_size, length), np.int32)
        self._compute_logits = linen.jit_with_weights(_compute_logits_at, model, weights)

    def write(
        self, tokens: np.ndarray, index: int, positions: np.ndarray, visible: np.ndarray, *, predict: bool = True
    ) -> Array | None:
        token_count = tokens.shape[1]
        self._tokens[:, index : index + token_count] = tokens
        if not predict:
            return None
        # Each new token gets a row of its own, which starts with the tokens that it attends to.
        next_power_of_two = 1 << int(positions.max()).bit_length()
        padded_length = min(self.length, max(_MIN_PADDED_LENGTH, next_power_of_two))
        visible_first = np.argsort(~visible, axis=-1, kind="stable")[..., :padded_length]
        rows = np.take_along_axis(self._tokens[:, None], visible_first, -1).reshape(-1, padded_length)
        indices = np.broadcast_to(positions, tokens.shape).reshape(-1, 1)
        sources = None if self._sources is None else self._sources.repeat(token_count, 0)
        return self._compute_logits(rows, indices, sources).reshape(*tokens.shape, -1)

    def extend(self, tokens: np.ndarray, index: int, *, predict: bool = True) -> Array | None:
        indices = np.arange(index, index + tokens.shape[1])
        self._tokens[:, indices] = tokens
        if not predict:
            return None
        return self._compute_logits(self._tokens.copy(), indices[None], self._sources)


def make_decoder(
    model: nn.Module, weights: Weights, batch_size: int, length: int, sources: np.ndarray | None = None
) -> Decoder:
    """Creates the fastest decoder that gives the same logits as the model's forward pass.

    Args:
        model: A Transformer, or any causal Linen module from tokens to logits.
        weights: Its weights.
        batch_size: The number of rows.
        length: The capacity of a row, in tokens.
        sources: For an encoder-decoder, (batch, time) tokens, which are negative for padding.

    Returns:
        A `CachedDecoder` if its logits are exact, and otherwise an `UncachedDecoder`.
    """
    if is_default_transformer(model):  # Its source may have been edited, which a small copy reveals too.
        probe = model.clone(**_PROBE_OPTIONS, encoder_layers=min(model.encoder_layers, 1))
        if _is_probe_cache_exact(probe):
            return CachedDecoder(model, weights, batch_size, length, sources)
    elif has_default_call(model) and _is_cache_exact(model, weights, length, sources):
        return CachedDecoder(model, weights, batch_size, length, sources)
    return UncachedDecoder(model, weights, batch_size, length, sources)


@functools.cache
def _is_probe_cache_exact(model: Transformer) -> bool:
    weights = create_probe_weights(model, np.random.default_rng(0))
    sources = np.ones((1, 2), np.int32) if model.encoder_layers else None
    return _is_cache_exact(model, weights, 16, sources)


def _is_cache_exact(model: Transformer, weights: Weights, length: int, sources: np.ndarray | None) -> bool:
    """Compares cached and uncached logits. They differ if anything but `Attention` mixes or counts tokens."""
    model = model.clone(compute_dtype="float32")
    if sources is not None:
        sources = sources[:1]
    length = min(length, _MAX_COMPARED_LENGTH)
    stride = 1 if length <= 64 else 8
    token_count = length - length % stride
    tokens = np.random.default_rng(0).integers(0, model.vocab_size, (1, token_count), np.int32)
    starts = np.arange(0, token_count, stride)
    with jax.default_matmul_precision("highest"):
        try:
            decoder = CachedDecoder(model, weights, 1, length, sources)
        except (AttributeError, TypeError, ValueError):  # The block needs whole rows, or their segments.
            return False
        cached_logits = []
        for start in starts.tolist():
            logits = decoder.extend(tokens[:, start : start + stride], start)
            cached_logits.append(np.asarray(logits)[:, 0])
        expected = linen.jit_with_weights(_compute_logits_at, model, weights)(tokens, starts[None], sources)
    max_error = np.abs(np.stack(cached_logits, 1) - expected).max()
    return bool(max_error <= 1e-4 * np.abs(expected).max())


def _init_cache(
    model: Transformer, weights: Weights, batch_size: int, length: int, sources: Array | None
) -> tuple[Any, Context]:
    """Returns an empty cache, and the context that holds the encoder's output."""
    context = Context()
    if sources is not None:
        rows = weights["embedding"][sources]
        is_token = sources >= 0
        memory: Any = model.apply({"params": weights}, rows, Context(segments=is_token), method="encode")
        context = Context(memory=memory, memory_segments=is_token)
    tokens = jnp.zeros((batch_size, 1), jnp.int32)
    initial_context = context._replace(positions=tokens, visible=jnp.ones((1, 1, length), bool))
    _, cache = _write_cache(model, weights, tokens, initial_context, predict=False, cache={})
    return cache, context


def _write_cache(
    model: Transformer, weights: Weights, tokens: Array, context: Context, predict: bool, cache: Any
) -> tuple[Array | None, Any]:
    def run_model(bound: Transformer) -> Array | None:
        features = bound.features(weights["embedding"][tokens], context)
        return bound.logits(features) if predict else None

    logits, variables = model.apply({"params": weights, "cache": cache}, method=run_model, mutable="cache")
    return logits, variables["cache"]


def _compute_logits_at(
    model: nn.Module, weights: Weights, tokens: Array, indices: Array, sources: Array | None
) -> Array:
    """Returns the float32 logits of whole rows of `tokens`, at (rows or 1, n) `indices`."""
    inputs: dict[str, Any] = {"segments": jnp.ones_like(tokens), "positions": jnp.indices(tokens.shape)[1]}
    if sources is not None:
        inputs["sources"] = sources
        inputs["source_segments"] = (sources >= 0).astype(jnp.int32)
    logits = linen.apply(model, weights, None, tokens, **inputs).output
    return jnp.take_along_axis(logits, indices[..., None], 1).astype(jnp.float32)
