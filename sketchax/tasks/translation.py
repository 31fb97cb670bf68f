"""Translation with an encoder-decoder."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
from jax import Array

from sketchax.data import Pairs
from sketchax.errors import UserError, check_integer
from sketchax.models import Transformer
from sketchax.models.beam_search import beam_search
from sketchax.models.decoding import Sampler, generate
from sketchax.tasks._types import Weights
from sketchax.tasks.bleu import create_bleu, select_bleu_tokenizer
from sketchax.tasks.sampling import (
    SampleRequest,
    create_requested_sampler,
    read_prompts,
    replace_control_characters,
    write_or_format,
)
from sketchax.tasks.token_task import TokenTask

_MAX_BATCH_TOKENS = 4096  # Of the sources that are translated at once, times their beams.
_MAX_SENTENCE_TOKENS = 2048
_MAX_BEAMS = 128
_MIN_PADDED_LENGTH = 16
_SCRIPT_SAMPLE_SIZE = 200  # The number of sentences from which the target language's script is identified.


class Translation(TokenTask):
    """Learns from sentence pairs, and is scored by sacreBLEU after a beam search.

    Args:
        model: A Transformer with an encoder.
        data: The sentence pairs.
        label_smoothing: The probability mass that is spread over all tokens, in training only.
        beams: The width of the beam search.
        length_penalty: The power of an output's length that divides its log-probability.
        bleu_sentences: The maximum number of evenly spaced sentences to translate for a score. None is all.
        bleu_tokenizer: One of sacreBLEU's, instead of the target language's. Its "spm" and "flores" ones download.
    """

    data: Pairs
    has_encoder = True
    may_change: ClassVar[dict[str, str]] = {
        "label_smoothing": "training",
        "beams": "always",
        "length_penalty": "always",
        "bleu_sentences": "always",
        "bleu_tokenizer": "always",
    }

    def __init__(
        self,
        model: Transformer,
        data: Pairs,
        label_smoothing: float = 0.1,
        beams: int = 4,
        length_penalty: float = 1.0,
        bleu_sentences: int | None = 5000,
        bleu_tokenizer: str | None = None,
    ) -> None:
        super().__init__(model, data, label_smoothing)
        check_integer("Translation.beams", beams, minimum=1, maximum=_MAX_BEAMS)
        if bleu_sentences is not None:
            check_integer("bleu_sentences", bleu_sentences, minimum=1)
        self.beams = beams
        self.length_penalty = length_penalty
        self.bleu_sentences = bleu_sentences
        self.bleu_tokenizer = bleu_tokenizer

    def measure(self, weights: Weights, split: str) -> dict[str, float]:
        sources, references = zip(*self._select_pairs(split, self.bleu_sentences), strict=True)
        bleu = self._create_bleu(references)
        translations = self.translate_texts(weights, sources)
        return {"bleu": bleu.corpus_score(translations, None).score}

    def get_metric_signatures(self) -> dict[str, str]:
        return {"bleu": str(self._create_bleu([""]).get_signature())}

    def disable_eval_limits(self) -> None:
        self.bleu_sentences = None

    def generate_preview(self, weights: Weights, key: Array) -> str:
        """Translates three held-out sentences."""
        sources = [source for source, _ in self._select_pairs("eval", 3)]
        lines = ["Translations:"]
        for source, translation in zip(sources, self.translate_texts(weights, sources), strict=True):
            lines += [f"  {source}", f"  → {translation}"]
        return replace_control_characters("\n".join(lines))

    def sample(self, weights: Weights, request: SampleRequest) -> str:
        """Translates each prompt into one line."""
        texts = read_prompts(request)
        if not texts:
            raise UserError("Give the text to translate with --prompt, or one sentence per line with --input.")
        sampler = create_requested_sampler(request)
        if sampler:
            request.reject_flags("sampling with a count, a temperature, top-k or top-p", "beams")
        check_integer("--beams", request.beams or 1, minimum=1, maximum=_MAX_BEAMS)
        if (request.length or 0) > _MAX_SENTENCE_TOKENS:
            raise UserError(f"--length is limited to {_MAX_SENTENCE_TOKENS:,} tokens for a translation.")
        for line_number, text in enumerate(texts, start=1 - len(request.prompts)):
            if len(self.data.tokenizer.encode(text.strip())) >= _MAX_SENTENCE_TOKENS:
                location = f"{request.input}, line {line_number}" if line_number > 0 else "--prompt"
                raise UserError(
                    f"{location}: a sentence is limited to {_MAX_SENTENCE_TOKENS:,} tokens. Give one per line."
                )
        repeated_texts = [text for text in texts for _ in range(request.count or 1)]
        outputs = self.translate_texts(weights, repeated_texts, request.beams, request.length, sampler, request.seed)
        return write_or_format("\n".join(outputs), request.output)

    def translate_texts(
        self,
        weights: Weights,
        texts: Sequence[str],
        beams: int | None = None,
        length: int | None = None,
        sampler: Sampler | None = None,
        seed: int = 0,
    ) -> list[str]:
        """Translates sentences.

        Args:
            weights: The whole weights.
            texts: The sentences. Each is truncated to 2,048 tokens, so that one outlier cannot fail a finished run.
            beams: The width of the beam search. None is the task's.
            length: The maximum number of tokens in an output. None is twice those of its source, plus 8.
            sampler: Draws the tokens instead of a beam search.
            seed: The seed of `sampler`.

        Returns:
            One line for each text. It is empty for a blank text.
        """
        tokenizer = self.data.tokenizer
        rng = np.random.default_rng(seed)
        beams = beams or self.beams
        ids_by_index = {}
        for index, text in enumerate(texts):
            if text.strip():
                ids = tokenizer.encode(text.strip())[: _MAX_SENTENCE_TOKENS - 1]
                ids_by_index[index] = [*ids, tokenizer.eos]

        outputs = [""] * len(texts)
        for indices, sources in _batch_sources(ids_by_index, beams, length):
            source_lengths = (sources >= 0).sum(1)
            length_limits = np.where(source_lengths > 0, length or 2 * source_lengths + 8, 0)
            max_length = length or 2 * sources.shape[1] + 8
            if sampler is None:
                decoded = self._search_beams(weights, sources, length_limits, max_length, beams)
            else:
                decoded = self._sample_tokens(weights, sources, length_limits, max_length, sampler, rng)
            for index, tokens in zip(indices, decoded, strict=False):
                outputs[index] = " ".join(tokenizer.decode(tokens).split())
        return outputs

    def _search_beams(
        self, weights: Weights, sources: np.ndarray, length_limits: np.ndarray, max_length: int, beams: int
    ) -> Sequence[np.ndarray]:
        return beam_search(
            self.model,
            weights,
            sources,
            length_limits,
            max_length,
            self.length_penalty,
            bos=self.data.tokenizer.bos,
            eos=self.data.tokenizer.eos,
            beams=beams,
            vocab_size=self.data.vocab_size,
        )

    def _sample_tokens(
        self,
        weights: Weights,
        sources: np.ndarray,
        length_limits: np.ndarray,
        max_length: int,
        sampler: Sampler,
        rng: np.random.Generator,
    ) -> Sequence[np.ndarray]:
        tokenizer = self.data.tokenizer
        vocab_size = self.data.vocab_size
        tokens = np.full((len(sources), max_length + 1), tokenizer.eos)
        tokens[:, 0] = tokenizer.bos
        positions = np.arange(max_length + 1)
        is_generated = (positions > 0) & (positions <= length_limits[:, None])

        def choose_tokens(logits: np.ndarray, _: int) -> np.ndarray:
            return sampler(logits[:, :vocab_size], rng)

        filled = generate(self.model, weights, tokens, is_generated, choose_tokens, stop=tokenizer.eos, sources=sources)
        return list(filled)

    def _select_pairs(self, split: str, max_count: int | None) -> list[tuple[str, str]]:
        """Returns evenly spaced sentence pairs of a split."""
        pairs = self.data.sentences(split)
        count = min(len(pairs), max_count or len(pairs))
        return [pairs[index * len(pairs) // count] for index in range(count)]

    def _create_bleu(self, references: Sequence[str]) -> Any:
        targets = [target for _, target in self._select_pairs("eval", _SCRIPT_SAMPLE_SIZE)]
        tokenizer = self.bleu_tokenizer or select_bleu_tokenizer(self.data.target_language, targets)
        return create_bleu(tokenizer, references)


def _batch_sources(
    ids_by_index: Mapping[int, list[int]], beams: int, output_length: int | None
) -> Iterator[tuple[list[int], np.ndarray]]:
    """Yields the indices of each batch, and its ids padded with -1. Lengths are powers of 2, to limit compilations."""
    buckets: dict[int, list[int]] = {}
    for index in sorted(ids_by_index, key=lambda index: len(ids_by_index[index])):
        padded_length = max(_MIN_PADDED_LENGTH, _round_up_to_power_of_2(len(ids_by_index[index])))
        buckets.setdefault(padded_length, []).append(index)
    for padded_length, bucket in buckets.items():
        tokens_per_source = max(padded_length, (output_length or 0) // 2) * max(4, beams)
        batch_size = max(1, _MAX_BATCH_TOKENS // tokens_per_source)
        batch_size = min(batch_size, _round_up_to_power_of_2(len(bucket)))
        for start in range(0, len(bucket), batch_size):
            indices = bucket[start : start + batch_size]
            sources = np.full((batch_size, padded_length), -1, np.int32)
            for row, index in enumerate(indices):
                sources[row, : len(ids_by_index[index])] = ids_by_index[index]
            yield indices, sources


def _round_up_to_power_of_2(value: int) -> int:
    return 1 << (value - 1).bit_length()
