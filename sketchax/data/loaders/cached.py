"""The loader of text that is small enough to read whole: it is split, tokenized and packed once, into the cache."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator

import numpy as np

from sketchax.data.batching.packing import PackedRows, pack_tokens
from sketchax.data.batching.tokenization import tokenize_examples, tokenize_plain_text
from sketchax.data.batching.windows import RowLayout
from sketchax.data.loaders.base import LoadedDataset, TextLoader, describe_held_out_counts, load_windows
from sketchax.data.sources.parts import DOCUMENTS, ResolvedSource, SourceRequest
from sketchax.data.splitting import overlap, plain_text
from sketchax.data.splitting.corpus import Corpus, load_examples, measure_example_overlap, read_text_blocks
from sketchax.data.splitting.large_corpus import LargeCorpus
from sketchax.data.splitting.units import exceeds_decompressed_size
from sketchax.data.token_store.arrays import concatenate_ranges
from sketchax.data.token_store.cache import load_or_build
from sketchax.data.tokenizers.vocabularies import TrainingSample, sample_corpus
from sketchax.errors import UserError

_MAX_OPENING_BYTES = 2**20
_MIN_PASSAGE_BYTES = 2**8
_MAX_PASSAGE_BYTES = 2**12


class CachedLoader(TextLoader):
    """Plain text or documents, from the cache.

    Args:
        source: The source's files.
        request: How to split them.
        max_exact_size: The size of text above which it is split as `StreamingLoader` splits it. None is no limit.
    """

    def __init__(self, source: ResolvedSource, request: SourceRequest, max_exact_size: int | None = None) -> None:
        super().__init__(source, request)
        self._max_exact_size = max_exact_size

    @functools.cached_property
    def corpus(self) -> Corpus:
        """The text, split."""
        source = self.source
        max_exact_size = self._max_exact_size
        if self.has_documents:
            return load_examples(source.name, source.parts, self.request.held_out, max_exact_size=max_exact_size)
        files = source.get_files("train")
        eval_files = source.get_files("eval")
        if not eval_files and max_exact_size is not None and exceeds_decompressed_size(files, max_exact_size):
            return plain_text.load_hash_split_corpus(LargeCorpus(source, self.request, max_exact_size))
        return plain_text.load_corpus(source.name, files, eval_files, self.request.held_out)

    def sample_training_text(self) -> TrainingSample:
        return sample_corpus(self.corpus.entry)

    def read_split_text(self, split: str) -> Iterator[bytes]:
        """Yields the text of "train" or "eval" in blocks, with each document on its own lines."""
        entry = self.corpus.entry
        partition = "train" if split == "train" else "held"
        if not self.has_documents:
            return plain_text.read_blocks(entry[partition])
        blocks = read_text_blocks(entry[partition], entry[f"{partition}_edges"], entry.info[split])
        return (b"\n".join([*texts, b""]) for texts in blocks)

    def sample_held_out_passages(self) -> dict[str, list[bytes]]:
        return {split: self._sample_passages(split) for split in self._held_out_splits}

    def read_training_text(self) -> Iterable[bytes]:
        return self.read_split_text("train")

    def check_splits(self) -> list[str]:
        """Checks the overlap of the held-out text with the training text. Returns the lines that describe them."""
        source = self.source
        lines = source.describe_splits(self.request.held_out)
        if self.request.scoring:
            return lines
        fractions = load_or_build("overlap", self._overlap_key, lambda _: self.measure_overlap(self)).info
        fractions["eval"] = max(fractions["eval"], self.corpus.entry.info.get("overlap", 0))
        return lines + overlap.check_overlap(source.name, fractions, source.listing.options, self.request.on_error)

    def measure_overlap(self, training: TextLoader) -> dict[str, float]:
        fractions = super().measure_overlap(training)
        if not isinstance(training, CachedLoader) or not self.source.kind == training.source.kind == DOCUMENTS:
            return fractions
        has_held_out_files = self.source.get_files("eval") or self.source.get_files("test")
        if training is self and not has_held_out_files:
            return fractions  # The hash keeps equal documents in one split.
        repeated = measure_example_overlap(self.corpus, training.corpus)
        return {split: max(fraction, repeated.get(split, 0)) for split, fraction in fractions.items()}

    def load(self, layout: RowLayout) -> LoadedDataset:
        lines = self.check_splits()
        if not self.has_documents:
            return self._load_plain_text(layout).add_description_lines(lines)
        if layout.eval_tokens:
            raise UserError("eval_tokens is for plain text and token shards. For documents, set eval_examples.")
        return self._load_documents(layout).add_description_lines(lines)

    @property
    def _overlap_key(self) -> list[object]:
        """All that `measure_overlap(self)` depends on."""
        entry = self.corpus.entry
        test_digest = self._test_corpus.entry.digest if self._test_corpus else None
        return [overlap.VERSION, entry.digest, entry.info, test_digest]

    @property
    def _held_out_splits(self) -> list[str]:
        if self.corpus.entry.info.get("test") or self._test_corpus:
            return ["eval", "test"]
        return ["eval"]

    @functools.cached_property
    def _test_corpus(self) -> Corpus | None:
        """The test split of plain text. It is a separate corpus, which the fingerprint does not cover."""
        files = self.source.get_files("test")
        if self.has_documents or not files:
            return None
        return plain_text.load_corpus(self.source.name, [], files, self.request.held_out)

    def _sample_passages(self, split: str) -> list[bytes]:
        entry = self.corpus.entry
        if split == "test" and self._test_corpus:
            entry = self._test_corpus.entry
        if not self.has_documents:
            return plain_text.sample_passages(entry["held"])

        first_document = entry.info["eval"] if split == "test" else 0
        edges = entry["held_edges"].read(first_document, first_document + entry.info[split] + 1)
        positions = edges[0] + np.array(overlap.compute_probe_positions(edges[-1] - edges[0]))
        edge_indices = np.searchsorted(edges, positions, "right")
        document_starts = edges[edge_indices - 1]
        document_stops = edges[edge_indices]
        starts = np.maximum(document_starts, np.minimum(positions, document_stops - _MIN_PASSAGE_BYTES))
        stops = np.minimum(document_stops, starts + _MAX_PASSAGE_BYTES)
        return list(map(entry["held"].read_bytes, starts.tolist(), stops.tolist()))

    def _load_plain_text(self, layout: RowLayout) -> LoadedDataset:
        tokens = tokenize_plain_text(self.corpus, layout.tokenizer)
        training_tokens = None if self.request.scoring else tokens["train"]
        held_out_tokens = [tokens["held"]]
        if self._test_corpus:
            held_out_tokens.append(tokenize_plain_text(self._test_corpus, layout.tokenizer)["held"])
        loaded = load_windows(self.corpus.name, tokens.digest, training_tokens, held_out_tokens, layout)
        return dataclasses.replace(loaded, opening=self.corpus.entry["held"].read_bytes(0, _MAX_OPENING_BYTES))

    def _load_documents(self, layout: RowLayout) -> LoadedDataset:
        entry = self.corpus.entry
        counts = entry.info
        tokens = tokenize_examples(self.corpus, layout.tokenizer)
        cut = functools.partial(_cut_documents, layout)
        packed = pack_tokens(tokens, counts, layout.length, cut, f"documents {layout.shift}")
        sizes = (packed.info["train"]["rows"], packed.info["eval"]["rows"], packed.info["test"]["rows"])

        if self.request.scoring:
            summary = f"{counts['eval']:,} documents"
        else:
            token_count = packed.info["train"]["tokens"]
            summary = (
                f"{counts['train']:,} documents ({token_count:,} {layout.tokenizer.unit}) for training and "
                f"{describe_held_out_counts(counts)}; rows {token_count / (sizes[0] * layout.length):.0%} full"
            )
        first_document_bytes = int(entry["held_edges"].read(1, 2)[0])
        return LoadedDataset(
            description=f"{self.corpus.name}: {summary}",
            digest=tokens.digest + packed.digest,
            sizes=sizes,
            train=PackedRows(tokens, packed, "train", 1, layout.length, layout.shift),
            held=PackedRows(tokens, packed, "held", 1, layout.length, layout.shift),
            opening=entry["held"].read_bytes(0, min(first_document_bytes, _MAX_OPENING_BYTES)),
        )


def _cut_documents(
    layout: RowLayout, starts: np.ndarray, lengths: np.ndarray, is_training: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The `CutFunction` that cuts each document into pieces of one row, and a remainder."""
    target_counts = lengths - layout.shift
    piece_counts = -(-target_counts[:, 0] // layout.length)
    documents = np.repeat(np.arange(len(piece_counts)), piece_counts)
    offsets = concatenate_ranges(piece_counts)[:, None] * layout.length
    return documents, starts[documents] + offsets, np.minimum(target_counts[documents] - offsets, layout.length)
