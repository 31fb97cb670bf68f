"""Sentences and their translations, packed."""

import functools
from typing import final

import numpy as np

from sketchax.data.batching.packing import PackedRows, pack_tokens
from sketchax.data.batching.rows import Batch, add_default_weights
from sketchax.data.batching.tokenization import tokenize_examples
from sketchax.data.loaders.base import LoadedDataset, describe_held_out_counts
from sketchax.data.sources.files import Source
from sketchax.data.sources.listing import Listing
from sketchax.data.sources.parallel import resolve_pair_source
from sketchax.data.sources.parts import PAIRS, ResolvedSource, SourcePart, SourceRequest
from sketchax.data.splitting.corpus import Corpus, load_examples, measure_example_overlap
from sketchax.data.splitting.overlap import check_overlap
from sketchax.data.synthetic_pairs import generate_pairs
from sketchax.data.token_store.cache import CacheEntry
from sketchax.data.token_store.digests import compute_digest
from sketchax.data.tokenized import TokenizedDataset
from sketchax.data.tokenizers.tokenizer import Tokenizer
from sketchax.data.tokenizers.vocabularies import Bytes, Vocabulary, sample_corpus
from sketchax.errors import UserError, check_choice


@final
class Pairs(TokenizedDataset):
    """Packed pairs. Segment k of a row's sources belongs to segment k of its targets; 0 is padding.

    A batch has int32 `sources` (text, eos), `source_segments` and `source_positions`; `inputs` (bos, text),
    `targets` (text, eos), `segments` and `positions`; and `weights`. All are (B, T).

    Args:
        source: A file, directory or glob of parallel files or of records, or a TFDS data set. None is a generated
            English-to-German corpus.
        source_language: The suffix of the source sentences' files, or their field or feature.
        target_language: The same, for the target sentences.
        sequence_length: T, the tokens on each side of a row. Longer pairs are left out of training, and truncated
            for the held-out loss.
        held_out: The fraction kept for evaluation, if the source has no eval split.
        tokenizer: `Bytes()` (for None), `Subwords()` or `Published()`, for both languages.
    """

    def __init__(
        self,
        source: Source | None = None,
        source_language: str = "en",
        target_language: str = "de",
        sequence_length: int = 64,
        held_out: float = 0.02,
        tokenizer: Vocabulary | None = None,
    ) -> None:
        super().__init__(sequence_length, held_out, tokenizer)
        languages = (source_language, target_language)
        are_names = all(isinstance(language, str) and language for language in languages)
        if not are_names or source_language.lower() == target_language.lower():
            raise UserError(f"source_language and target_language must be two different names, not {languages}.")
        if source is None and set(languages) != {"en", "de"}:
            raise UserError(f"The generated corpus has 'en' and 'de' only, not {languages}. Give a source.")
        self.source_language = source_language
        self.target_language = target_language
        self._source = source

    def sentences(self, split: str = "eval") -> list[tuple[str, str]]:
        """Reads the untruncated texts of a held-out split.

        Args:
            split: "eval" or "test".

        Returns:
            Each (source, reference), in the data's order.
        """
        check_choice("split", split, ("eval", "test"))
        eval_size, test_size = self._get_held_out_sizes(self._packed)
        rows = np.arange(eval_size)
        if split == "test":
            if not test_size:
                raise UserError(f"The data has no test split. {self.description}")
            rows = np.arange(eval_size, eval_size + test_size)
        assert isinstance(self._packed.held, PackedRows)
        pieces, _ = self._packed.held.read_pieces(rows)
        texts = list(self._corpus.read_texts("held"))
        return [(texts[2 * index].decode(), texts[2 * index + 1].decode()) for index in np.sort(pieces[:, 0])]

    @functools.cached_property
    def _request(self) -> SourceRequest:
        return self._create_request()

    @functools.cached_property
    def _resolved_source(self) -> ResolvedSource:
        location = self._scored_source if self._is_scoring else self._source
        if location is not None:
            return resolve_pair_source(location, (self.source_language, self.target_language), self._request)
        pairs = generate_pairs()
        if self.source_language == "de":
            pairs = [(german, english) for english, german in pairs]
        name = "Generated sentences"
        part = SourcePart("train", [], compute_digest(pairs), lambda: pairs)
        return ResolvedSource(name, PAIRS, [part], {}, Listing(name, {}, {}))

    @functools.cached_property
    def _corpus(self) -> Corpus:
        return load_examples(self._resolved_source.name, self._resolved_source.parts, self._held_out)

    @functools.cached_property
    def _packed(self) -> LoadedDataset:
        length = self.sequence_length
        tokens = tokenize_examples(self._corpus, self.tokenizer)
        packed = pack_tokens(tokens, self._corpus.entry.info, length, self._cut_pairs, "pairs")
        name = f"{self._corpus.name}, {self.source_language} to {self.target_language}"
        if not packed.info["train"]["rows"] and not self._is_scoring:
            raise UserError(
                f"{name}: every training pair has an empty side, or one over {length - 1:,} {self.tokenizer.unit}. "
                "Raise sequence_length, or use Subwords."
            )
        return LoadedDataset(
            description=f"{name}: {self._describe_sizes(tokens, packed)}",
            digest=tokens.digest + packed.digest,
            sizes=(packed.info["train"]["rows"], packed.info["eval"]["rows"], packed.info["test"]["rows"]),
            train=PackedRows(tokens, packed, "train", text_count=2, length=length, shift=1),
            held=PackedRows(tokens, packed, "held", text_count=2, length=length, shift=1),
        )

    def _cut_pairs(
        self, starts: np.ndarray, lengths: np.ndarray, is_training: bool
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The `CutFunction` that drops empty and long training pairs, and truncates long held-out pairs."""
        lengths = lengths - 1  # A side has bos or eos, never both.
        kept = np.arange(len(lengths))
        if is_training:
            fits = (lengths > 1) & (lengths <= self.sequence_length)
            kept = np.flatnonzero(fits.all(axis=1))
        return kept, starts[kept], np.minimum(lengths[kept], self.sequence_length)

    def _describe_sizes(self, tokens: CacheEntry, packed: CacheEntry) -> str:
        length = self.sequence_length
        counts = self._corpus.entry.info
        training = packed.info["train"]
        dropped_count = counts["train"] - training["pieces"]
        if self._is_scoring:
            summary = f"{counts['eval']:,} pairs"
        else:
            summary = f"{training['pieces']:,} pairs for training"
            if dropped_count:
                summary += f" ({dropped_count:,} more left out as empty or over {length - 1:,} {self.tokenizer.unit})"
            summary += f" and {describe_held_out_counts(counts)}"

        edges = tokens["held_edges"].read(0, len(tokens["held_edges"]))
        held_out_lengths = np.diff(edges).reshape(-1, 2) - 1
        truncated_count = int((held_out_lengths > length).any(axis=1).sum())
        if truncated_count:
            summary += f" ({truncated_count:,} of them cut to fit, for the loss)"
        if training["rows"]:
            summary += f"; rows {training['tokens'] / (2 * training['rows'] * length):.0%} full"
        if dropped_count > counts["train"] / 10:
            summary += ". Raise Pairs.sequence_length to train on the longer pairs too"
        return summary

    def _create_tokenizer(self) -> Tokenizer:
        return (self.vocabulary or Bytes()).build(lambda: sample_corpus(self._corpus.entry))

    def _load(self) -> LoadedDataset:
        source = self._resolved_source
        lines = source.describe_splits(self._held_out)
        # Without held-out files, the hash keeps repeated sentences in one split.
        if not self._is_scoring and (source.get_files("eval") or source.get_files("test")):
            fractions = measure_example_overlap(self._corpus, self._corpus, texts_per_example=2)
            lines += check_overlap(source.name, fractions, source.listing.options, self._request.on_error)
        return self._packed.add_description_lines(lines)

    def _create_batch(self, rows: list[Batch], seeds: np.ndarray) -> Batch:
        source_rows, target_rows = rows
        return {
            "sources": source_rows["targets"],
            "source_segments": source_rows["segments"],
            "source_positions": source_rows["positions"],
            **add_default_weights(target_rows),
        }
