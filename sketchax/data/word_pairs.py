"""Skip-gram pairs with negative samples (Mikolov et al., 2013) from any text."""

import collections
import itertools
import re
import unicodedata
from collections.abc import Callable, Iterable
from typing import NamedTuple, final

import numpy as np

from sketchax.data.batching.rows import Batch
from sketchax.data.batching.shuffle import draw_random_bits, scale_random_bits
from sketchax.data.dataset import LazyDataset
from sketchax.data.loaders.cached import CachedLoader
from sketchax.data.resolve import resolve_text_source
from sketchax.data.sources.files import Source
from sketchax.data.sources.parts import DOCUMENTS, PLAIN_TEXT, ResolvedSource, SourceRequest
from sketchax.data.splitting.corpus import check_held_out
from sketchax.data.token_store.digests import compute_array_digest
from sketchax.errors import UserError, check_integer
from sketchax.storage import get_file_size

MAX_TEXT_BYTES = 2**30

_SUBSAMPLING_THRESHOLD = 1e-3
_SUBSAMPLING_SEED = 0x5B5A  # Not a common seed, which a generated text might also use.
_NOISE_EXPONENT = 0.75
# Sequences too long to be a word: of Chinese and Japanese, or of Thai, Lao, Burmese and Khmer.
_UNSEGMENTED_TEXT = re.compile("[\u3040-\u30ff\u3400-\u9fff]{7}|[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff]{20}")


class WordIndex(NamedTuple):
    """A text as word ids.

    Attributes:
        words: The vocabulary, from the most frequent word of the training text down.
        counts: How often the training text has each.
        training_ids: The training text, subsampled.
        held_out_ids: The held-out text, subsampled.
        description: The dataset's description.
        fingerprint: The dataset's fingerprint.
    """

    words: list[str]
    counts: np.ndarray
    training_ids: np.ndarray
    held_out_ids: np.ndarray
    description: str
    fingerprint: str


@final
class WordPairs(LazyDataset):
    """A word, a word near it, and words drawn from the unigram distribution to the power 0.75.

    A batch has int32 `centers` (B,) and `contexts` (B, 1 + negatives), whose column 0 is the true context, and
    `weights` (B,). Padding rows hold the id -1.

    Args:
        source: Plain text or documents, as for `Text`. None is the running Python's standard library.
        vocab_size: The maximum number of words. The attribute of this name is the actual number.
        window: The maximum distance to a context. Distance d has weight `window + 1 - d`.
        negatives: The number of noise words for each pair.
        min_count: Words that occur fewer times in the training text are dropped.
        held_out: The fraction of the text kept for evaluation.
    """

    _PADDING = -1

    def __init__(
        self,
        source: Source | None = None,
        vocab_size: int = 30000,
        window: int = 5,
        negatives: int = 5,
        min_count: int = 5,
        held_out: float = 0.05,
    ) -> None:
        check_integer("vocab_size", vocab_size, minimum=2, maximum=2**24)
        check_integer("window", window, minimum=1, maximum=2**10)
        check_integer("negatives", negatives, minimum=1, maximum=2**10)
        check_integer("min_count", min_count, minimum=1)
        check_held_out(held_out)
        self._source = source
        self._max_vocab_size = vocab_size
        self._window = window
        self._negatives = negatives
        self._min_count = min_count
        self._held_out = held_out
        # `sketchax.migrations` wraps it to find the words of a stored run.
        self.load_index: Callable[[Source | None, SourceRequest], WordIndex] = self._load_index

    def build_index(self, source: ResolvedSource, request: SourceRequest) -> WordIndex:
        """Splits `source` as `request` asks, and returns its words under this dataset's options."""
        if source.kind not in (PLAIN_TEXT, DOCUMENTS):
            raise UserError(f"{source.name} holds {source.kind}, and WordPairs reads plain text or documents.")
        _check_size(source.name, sum(get_file_size(file) for part in source.parts for file in part.files))
        loader = CachedLoader(source, request)
        corpus = loader.corpus
        _check_size(source.name, len(corpus.entry["train"]) + len(corpus.entry["held"]))
        lines = loader.check_splits()

        words, counts, training_ids, held_out_ids = _index_words(loader, self._max_vocab_size, self._min_count)
        sizes = f"{len(training_ids):,} words for training and {len(held_out_ids):,} held out, after subsampling"
        if min(len(training_ids), len(held_out_ids)) < 2:
            raise UserError(f"{corpus.name} is too small: it gives {sizes}. Give more text, or raise held_out.")
        description = "\n  ".join([f"{corpus.name}: a vocabulary of {len(words):,}; {sizes}", *lines])
        options = f"word pairs {self._window} {self._negatives} {' '.join(words)}"
        fingerprint = compute_array_digest(options, counts, training_ids, held_out_ids)
        return WordIndex(words, counts, training_ids, held_out_ids, description, fingerprint)

    def _load_index(self, location: Source | None, request: SourceRequest) -> WordIndex:
        return self.build_index(resolve_text_source(location, request), request)

    def _load(self) -> None:
        self._index = self.load_index(self._source, SourceRequest(self._held_out))
        self.words = self._index.words
        self.vocab_size = len(self.words)
        self.train_size = len(self._index.training_ids)
        self.eval_size = len(self._index.held_out_ids)
        self.description = self._index.description
        self.fingerprint = self._index.fingerprint

        # Each table repeats an entry in proportion to its probability, so that a draw is one lookup.
        distances = np.repeat(np.arange(1, self._window + 1), np.arange(self._window, 0, -1))
        self._offset_table = np.concatenate([-distances, distances])
        noise_weights = self._index.counts**_NOISE_EXPONENT
        probabilities = noise_weights / np.sum(noise_weights)
        table_size = max(2**18, 8 / probabilities.min())
        ids = np.arange(self.vocab_size, dtype=np.min_scalar_type(self.vocab_size))
        self._noise_table = np.repeat(ids, np.rint(probabilities * table_size).astype(np.int64))

    def _gather_train_batch(self, keys: np.ndarray, seeds: np.ndarray) -> Batch:
        return self._draw_pairs(self._index.training_ids, keys, seeds)

    def _gather_eval_batch(self, indices: np.ndarray) -> Batch:
        return self._draw_pairs(self._index.held_out_ids, indices, indices.astype(np.uint64))

    def _draw_pairs(self, ids: np.ndarray, positions: np.ndarray, seeds: np.ndarray) -> Batch:
        bits = draw_random_bits(seeds, 1 + self._negatives)
        offsets = _draw_entries(self._offset_table, bits[0])
        context_positions = positions + offsets
        # At either end of the text, the offset changes sign.
        is_outside = (context_positions < 0) | (context_positions >= len(ids))
        context_positions = np.where(is_outside, positions - offsets, context_positions)
        contexts = np.empty((len(positions), 1 + self._negatives), np.int32)
        contexts[:, 0] = ids.take(context_positions, mode="clip")
        contexts[:, 1:] = _draw_entries(self._noise_table, bits[1:]).T
        weights = np.ones(len(positions), np.float32)
        return {"centers": ids.take(positions), "contexts": contexts, "weights": weights}


def _check_size(source_name: str, byte_count: int) -> None:
    if byte_count > MAX_TEXT_BYTES:
        raise UserError(
            f"{source_name} is over the limit of {MAX_TEXT_BYTES / 2**30:g} GiB of text. Give a part of it."
        )


def _draw_entries(table: np.ndarray, bits: np.ndarray) -> np.ndarray:
    """Returns a uniformly chosen entry of `table` for each 32 random `bits`."""
    return table.take(scale_random_bits(bits, len(table)))


def _index_words(
    loader: CachedLoader, max_vocab_size: int, min_count: int
) -> tuple[list[str], np.ndarray, np.ndarray, np.ndarray]:
    """Returns the training text's vocabulary, its counts, and the subsampled ids of the training and held-out text."""
    name = loader.corpus.name
    codes: dict[str, int] = collections.defaultdict(itertools.count().__next__)
    training_chunks = _encode_words(loader.read_split_text("train"), codes)
    held_out_chunks = _encode_words(loader.read_split_text("eval"), codes)
    all_words = list(codes)
    counts = np.zeros(len(all_words), np.int64)
    for chunk in training_chunks:
        np.add.at(counts, chunk, 1)

    character_counts = counts * np.fromiter(map(len, all_words), np.int64)
    is_unsegmented = [bool(_UNSEGMENTED_TEXT.search(word)) for word in all_words]
    if character_counts[is_unsegmented].sum() > character_counts.sum() / 3:
        raise UserError(f"{name} is written without spaces between words. Segment it into words first.")
    kept_codes = np.argsort(-counts, kind="stable")[:max_vocab_size]
    kept_codes = kept_codes[counts[kept_codes] >= min_count]
    if len(kept_codes) < 2:
        raise UserError(
            f"{name} is too small: fewer than 2 words occur {min_count} times or more. "
            "Give more text, or lower min_count."
        )

    kept_counts = counts[kept_codes]
    ids_by_code = np.zeros(len(all_words), np.int32)
    ids_by_code[kept_codes] = np.arange(len(kept_codes))
    ratios = _SUBSAMPLING_THRESHOLD * kept_counts.sum() / kept_counts
    keep_probabilities = np.zeros(len(all_words))
    keep_probabilities[kept_codes] = np.sqrt(ratios) + ratios
    rng = np.random.default_rng(_SUBSAMPLING_SEED)

    def subsample_chunks(chunks: list[np.ndarray]) -> np.ndarray:
        for index, chunk in enumerate(chunks):  # In place, which bounds the memory.
            is_kept = rng.random(len(chunk)) < keep_probabilities[chunk]
            chunks[index] = ids_by_code.take(chunk[is_kept])
        return np.concatenate([np.zeros(0, np.int32), *chunks])

    words = [all_words[code] for code in kept_codes]
    return words, kept_counts, subsample_chunks(training_chunks), subsample_chunks(held_out_chunks)


def _encode_words(blocks: Iterable[bytes], codes: dict[str, int]) -> list[np.ndarray]:
    """Returns the `codes` of the text's lower-cased words, in chunks that bound the memory for strings."""
    # `\w` excludes combining marks, which would split words in scripts such as Devanagari.
    characters = map(chr, range(0x10000))
    marks = "".join(character for character in characters if unicodedata.category(character).startswith("M"))
    word_pattern = re.compile(rf"\w[\w{marks}]*(?:'\w[\w{marks}]*)*")
    chunks = []
    for block in blocks:
        text = unicodedata.normalize("NFC", block.decode().lower())
        words = word_pattern.findall(text.replace("_", " ").replace("’", "'"))
        chunks.append(np.fromiter(map(codes.__getitem__, words), np.int32, len(words)))
    return chunks
