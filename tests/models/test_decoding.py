"""Cached decoding against whole forward passes, and beam search against enumeration."""

import dataclasses
import functools
import itertools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from sketchax.errors import UserError
from sketchax.models import Attention, Block, Transformer
from sketchax.models.beam_search import beam_search
from sketchax.models.decoders import CachedDecoder, UncachedDecoder, make_decoder
from sketchax.models.decoding import Sampler, generate
from tests.support.weights import create_random_weights

SIZES = {"width": 16, "layers": 2, "heads": 4, "kv_heads": 2, "mlp_width": 24, "compute_dtype": "float32"}
SOURCES = np.array([[1, 2, 3, 2, 1], [3, 3, 0, -1, -1], [2, 0, -1, -1, -1]])
SEARCH_OPTIONS = {"bos": 3, "eos": 0, "vocab_size": 4}


@functools.cache
def create_model(**options):
    """Returns a model, its weights, and its compiled forward pass with NumPy results."""
    model = Transformer(**SIZES | options)
    weights = create_random_weights(model, 0.6)
    apply_model = jax.jit(model.apply)
    return model, weights, lambda *inputs: np.asarray(apply_model({"params": weights}, *inputs))


def choose_greedily(logits, _):
    return logits.argmax(-1)


class TwoAttentions(Block):
    unhashable: list = dataclasses.field(default_factory=list)

    @nn.compact
    def __call__(self, x, context):
        x += Attention(self.config)(x, context) * context.layer
        return x + nn.Dense(x.shape[-1])(Attention(self.config)(x, context))


class TokenShift(Block):
    """Mixes tokens outside `Attention`."""

    def __call__(self, x, context):
        previous = jnp.pad(x, [(0, 0), (1, 0), (0, 0)])[:, :-1]
        return super().__call__(x + previous, context)


class Pairwise(Block):
    """Cannot run on one token."""

    def __call__(self, x, context):
        pairs = x.reshape(len(x), -1, 2, x.shape[-1])
        return super().__call__(pairs.cumsum(2).reshape(x.shape), context)


@pytest.mark.parametrize(
    ("options", "decoder_class"),
    [
        ({}, CachedDecoder),
        pytest.param({"qk_norm": True, "biases": True}, CachedDecoder, marks=pytest.mark.slow),
        pytest.param({"block": TwoAttentions}, CachedDecoder, marks=pytest.mark.slow),
        pytest.param({"block": TokenShift}, UncachedDecoder, marks=pytest.mark.slow),
        ({"block": Pairwise}, UncachedDecoder),
    ],
)
def test_decoder_logits_match_the_forward_pass(options, decoder_class):
    model, weights, compute_logits = create_model(vocab_size=37, **options)
    tokens = np.random.default_rng(0).integers(0, 37, (2, 20))
    decoder = make_decoder(model, weights, 2, 24)
    assert type(decoder) is decoder_class
    logits = [decoder.extend(tokens[:, :6], 0)]
    for index in range(6, 20):
        logits.append(decoder.extend(tokens[:, index : index + 1], index))
    np.testing.assert_allclose(np.concatenate(logits, 1), compute_logits(tokens), atol=1e-4)


def test_block_edited_in_place_to_mix_tokens_decodes_without_the_cache(monkeypatch):
    original_call = Block.__call__

    @nn.compact
    def edited_call(self, x, context):
        return original_call(self, x + 0.5 * x.cumsum(1), context)

    monkeypatch.setattr(Block, "__call__", edited_call)
    model = Transformer(vocab_size=7, width=8, layers=1, heads=2, norm_eps=3e-6)
    assert isinstance(make_decoder(model, create_random_weights(model), 1, 4), UncachedDecoder)


@pytest.mark.parametrize("prompt_length", [1, 50, 70])
def test_generate_keeps_given_tokens_and_fills_the_others_like_the_forward_pass(prompt_length):
    model, weights, compute_logits = create_model(vocab_size=37)
    rng = np.random.default_rng(prompt_length)
    tokens = rng.integers(0, 37, (2, 80))
    free = (rng.random((2, 80)) < 0.7) & (np.arange(80) >= prompt_length)
    filled = generate(model, weights, tokens, free, choose_greedily)
    predicted = compute_logits(filled).argmax(-1)[:, :-1]
    np.testing.assert_array_equal(filled[:, 1:], np.where(free[:, 1:], predicted, tokens[:, 1:]))


def test_full_window_restarts_from_its_later_half():
    model, weights, compute_logits = create_model(vocab_size=37)
    tokens = np.random.default_rng(0).integers(0, 37, (2, 80))
    filled = generate(model, weights, tokens[:, :40], np.arange(40) >= 19, choose_greedily, window=12, align=3)
    start = 9
    for end in range(19, 40):
        if end - start > 12:
            start = -(-(end - 6) // 3) * 3
        window = np.pad(filled[:, start:end], [(0, 0), (0, 80 - end + start)])
        np.testing.assert_array_equal(filled[:, end], compute_logits(window)[:, end - start - 1].argmax(-1))


@pytest.mark.parametrize(
    ("stop", "expected"),
    [(9, [[0, 5, 9, 9, 9, 9], [0, 9, 1, 2, 9, 9]]), ({2, 6}, [[0, 5, 9, 6, 6, 6], [0, 9, 1, 2, 2, 2]])],
)
def test_stopped_row_repeats_its_stop_token(stop, expected):
    model, weights, _ = create_model(vocab_size=37)
    choices = np.array([[0, 5, 9, 6, 7, 8], [0, 9, 1, 2, 9, 3]])
    free = np.array([[0, 1, 1, 1, 1, 1], [0, 0, 1, 1, 1, 1]], bool)
    filled = generate(model, weights, choices * ~free, free, lambda _, index: choices[:, index], stop=stop)
    assert filled.tolist() == expected


@pytest.mark.parametrize(
    ("sampler", "expected_masses"),
    [
        (Sampler(), [0.1, 0.4, 0.2, 0.3]),
        (Sampler(0), [0, 1, 0, 0]),
        (Sampler(0.5), [1, 16, 4, 9]),
        (Sampler(top_k=3), [0, 4, 2, 3]),
        (Sampler(top_p=0.65), [0, 4, 0, 3]),
        (Sampler(top_p=0.75), [0, 4, 2, 3]),
        (Sampler(top_k=2, top_p=0.5), [0, 1, 0, 0]),
        (Sampler(top_k=99, top_p=1.0), [1, 4, 2, 3]),
    ],
)
def test_sampler_draws_from_the_expected_distribution(sampler, expected_masses):
    logits = np.tile(np.log([0.1, 0.4, 0.2, 0.3]), (40_000, 1))
    tokens = sampler(logits, np.random.default_rng(0))
    frequencies = np.bincount(tokens, minlength=4) / len(tokens)
    expected = np.divide(expected_masses, sum(expected_masses))
    np.testing.assert_allclose(frequencies, expected, atol=0.01)
    assert not frequencies[expected == 0].any()


@pytest.mark.parametrize(("name", "value"), [("temperature", -1), ("temperature", np.nan), ("top_k", 0), ("top_p", 0)])
def test_sampler_rejects_invalid_options(name, value):
    with pytest.raises(UserError, match=name):
        Sampler(**{name: value})


@pytest.mark.slow
@pytest.mark.parametrize(("penalty", "block"), [(0.0, Block), (1.0, Block), (2.0, Block), (2.0, TokenShift)])
def test_wide_beam_finds_the_best_of_all_outputs(penalty, block):
    model, weights, compute_logits = create_model(vocab_size=4, encoder_layers=1, block=block)
    results = beam_search(model, weights, SOURCES, np.full(3, 3), 3, penalty, beams=40, **SEARCH_OPTIONS)
    outputs = [output for length in range(4) for output in itertools.product((1, 2, 3), repeat=length)]
    rows = np.array([[3, *output, *[0] * (4 - len(output))] for output in outputs])
    for source, result in zip(SOURCES, results, strict=True):
        logits = compute_logits(rows[:, :-1], np.tile(source[source >= 0], (len(rows), 1)))
        log_probabilities = logits - np.logaddexp.reduce(logits, -1, keepdims=True)
        token_scores = np.take_along_axis(log_probabilities, rows[:, 1:, None], -1)[..., 0]
        scores = []
        for row_scores, output in zip(token_scores, outputs, strict=True):
            length = len(output) + 1
            scores.append(row_scores[:length].sum() / length**penalty)
        assert tuple(result) == outputs[np.argmax(scores)]


@pytest.mark.slow
def test_one_beam_equals_greedy_decoding():
    model, weights, _ = create_model(vocab_size=4, encoder_layers=1, block=Block)
    results = beam_search(model, weights, SOURCES, np.full(3, 6), 6, 1.0, beams=1, **SEARCH_OPTIONS)
    filled = generate(model, weights, np.full((3, 7), 3), np.arange(7) > 0, choose_greedily, stop=0, sources=SOURCES)
    expected = [[token for token in row[1:] if token] for row in filled.tolist()]
    assert [result.tolist() for result in results] == expected
