"""The split of a corpus that is read one unit at a time: by a streaming run, by `prepare`, or into the cache."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator, Sequence

from sketchax.data.iteration import take_texts
from sketchax.data.sources.parts import DOCUMENTS, ResolvedSource, SourceRequest
from sketchax.data.splitting import hashing, overlap, units
from sketchax.data.splitting.units import Unit
from sketchax.data.token_store.digests import compute_digest, compute_sampled_digests
from sketchax.errors import UserError

SAMPLE_CHARACTERS = 2**23  # Streamed runs and incomplete shard directories depend on it, so their digests cover it.

_MAX_SAMPLED_UNITS = 16
_PASSAGE_BYTES = 2**12


@dataclasses.dataclass(frozen=True)
class SplitFilter:
    """Assigns each text of the training files to a split, independently of all other texts.

    Attributes:
        has_documents: Whether the texts are documents, and not passages of plain text.
        threshold: A text whose hash is below it is held out.
        held_out_keys: The hashes of held-out documents. Their copies are not trained on.
        held_out_lines: The long lines of held-out plain text. Passages that mostly copy them are not trained on.
    """

    has_documents: bool
    threshold: int
    held_out_keys: frozenset[int] = frozenset()
    held_out_lines: frozenset[bytes] = frozenset()

    def assign_split(self, text: str, matched_keys: set[int] | None = None) -> str | None:
        """Assigns one text.

        Args:
            text: A text of the training files.
            matched_keys: If given, the `compute_keys` of the held-out text that it copies are added to it.

        Returns:
            "train", "eval", or None if over half of the text is a copy of held-out text.
        """
        text_hash = 0
        if self.threshold or self.held_out_keys:
            text_hash = hashing.hash_text(text)
        if text_hash < self.threshold:
            return "eval"

        copied_sizes = {}
        if text_hash in self.held_out_keys:
            copied_sizes[text_hash] = len(text)
        if self.held_out_lines:
            for line in self.held_out_lines.intersection(overlap.split_stripped_lines(text.encode())):
                copied_sizes[hashing.hash_bytes(line)] = len(line)
        if matched_keys is not None:
            matched_keys.update(copied_sizes)
        if 2 * sum(copied_sizes.values()) > len(text):
            return None
        return "train"

    def select_training_texts(self, texts: Iterable[str]) -> Iterator[str]:
        """Yields those of the `texts` that are trained on."""
        return (text for text in texts if self.assign_split(text) == "train")

    def compute_keys(self, text: str) -> dict[int, int]:
        """Returns the hash of a document, or of each long line of a passage, with the size of what it identifies."""
        if self.has_documents:
            return {hashing.hash_text(text): len(text)}
        return {hashing.hash_bytes(line): len(line) for line in overlap.list_long_lines(text.encode())}


class LargeCorpus:
    """The units of each split, and what a bounded sample of them shows.

    Args:
        source: Plain text or documents.
        request: How to split it.
        max_exact_size: The `max_characters` of `compute_hash_threshold`. With None, only a corpus of up to half a
            sample has an exact held-out fraction.
        max_searched_samples: How much training text to search for held-out texts, in multiples of a sample.
    """

    def __init__(
        self,
        source: ResolvedSource,
        request: SourceRequest,
        max_exact_size: int | None,
        max_searched_samples: int = 16,
    ) -> None:
        self.source = source
        self.request = request
        self.has_documents = source.kind == DOCUMENTS
        self.files = [part.files[0] for part in source.parts]
        self.units = units.list_units(source)
        self._max_exact_size = max_exact_size
        self._max_searched_samples = max_searched_samples

    @functools.cached_property
    def digest(self) -> str:
        """A digest of the files and of the split."""
        held_out = None if self.get_units("eval") else float(self.request.held_out)
        part_keys = [[part.split, part.key] for part in self.source.parts]
        values = [compute_sampled_digests(self.files), part_keys, held_out, units.UNIT_BYTES, SAMPLE_CHARACTERS]
        if self._threshold != self._sampled_threshold:  # Equal splits have equal digests, whichever rule gave them.
            values.append(self._threshold)
        return compute_digest(*values)

    @functools.cached_property
    def held_out_texts(self) -> dict[str, list[str]]:
        """Up to 8M characters of the texts of "eval", and of "test" if there is one. These are scored."""
        if self.get_units("eval"):
            texts = {"eval": _sample_texts(self.get_units("eval"))}
        else:
            sample_count = min(1 / self.request.held_out, self._max_searched_samples)
            candidates = _read_spread_texts(self.get_units("train"), int(SAMPLE_CHARACTERS * sample_count))
            texts = {"eval": [text for text in candidates if hashing.hash_text(text) < self._threshold]}
        if not texts["eval"]:
            raise UserError(f"{self.source.name} gives no held-out text. Give more text, or raise held_out.")
        if self.get_units("test"):
            texts["test"] = _sample_texts(self.get_units("test"))
        return texts

    @functools.cached_property
    def split_filter(self) -> SplitFilter:
        """The filter for the texts of the training files."""
        keys: set[int] = set()
        lines: set[bytes] = set()
        for split, texts in self.held_out_texts.items():
            if not self.has_documents:
                for text in texts:
                    lines.update(overlap.list_long_lines(text.encode()))
            elif self.get_units(split):  # Copies of a document that the threshold holds out are held out too.
                keys.update(map(hashing.hash_text, texts))
        return SplitFilter(self.has_documents, self._threshold, frozenset(keys), frozenset(lines))

    @functools.cached_property
    def training_file_sample(self) -> list[str]:
        """Up to 8M characters of the texts of the training files, before `split_filter`."""
        return _sample_texts(self.get_units("train"))

    def get_units(self, split: str) -> list[Unit]:
        """Returns the units of the files that belong to `split`."""
        return [unit for unit in self.units if unit.part.split == split]

    def read_training_text(self) -> list[bytes]:
        """Returns the sampled training text as one block. It includes any copies of held-out text."""
        return ["\n".join(self._select_above_threshold()).encode()]

    def sample_held_out_passages(self) -> dict[str, list[bytes]]:
        """Returns passages from all over each held-out split."""
        passages = {}
        for split, texts in self.held_out_texts.items():
            indices = overlap.compute_probe_positions(len(texts))
            passages[split] = [texts[index].encode()[:_PASSAGE_BYTES] for index in indices]
        return passages

    def check_splits(self, matched_keys: Iterable[int] = ()) -> list[str]:
        """Checks the overlap of the held-out text with the training sample.

        Args:
            matched_keys: The held-out keys that `split_filter` has matched in other training text.

        Returns:
            The lines that describe the splits.
        """
        sample_keys, sample_fractions = self._sampled_overlap
        copied_keys = sample_keys.union(matched_keys)
        fractions = dict(sample_fractions)
        if copied_keys:
            for split, texts in self.held_out_texts.items():
                fractions[split] = max(fractions[split], self._measure_copied_fraction(texts, copied_keys))
        source = self.source
        overlap_lines = overlap.check_overlap(source.name, fractions, source.listing.options, self.request.on_error)
        return source.describe_splits(self.request.held_out) + overlap_lines

    def _measure_copied_fraction(self, texts: Sequence[str], copied_keys: set[int]) -> float:
        copied_size = 0
        for text in texts:
            sizes = self.split_filter.compute_keys(text)
            copied_size += sum(size for key, size in sizes.items() if key in copied_keys)
        total_size = sum(map(len, texts))
        return min(1, copied_size / max(1, total_size))

    def _select_above_threshold(self) -> list[str]:
        if not self._threshold:
            return self.training_file_sample
        return [text for text in self.training_file_sample if hashing.hash_text(text) >= self._threshold]

    @functools.cached_property
    def _sampled_overlap(self) -> tuple[set[int], dict[str, float]]:
        """The held-out keys that the training sample has, and its overlap with each held-out split."""
        texts = self._select_above_threshold()
        matched_keys = set[int]()
        if self.split_filter.held_out_keys or self.split_filter.held_out_lines:
            for text in texts:
                self.split_filter.assign_split(text, matched_keys)
        block = "\n".join(texts).encode()
        return matched_keys, overlap.measure_text_overlap(self.sample_held_out_passages(), lambda: [block])

    @functools.cached_property
    def _threshold(self) -> int:
        if self._max_exact_size is None or self.get_units("eval"):
            return self._sampled_threshold
        if not self.has_documents and units.estimate_training_bytes(self.source) > self._max_exact_size:
            # The size of the files shows that there are many passages, so none need be read.
            return hashing.compute_expected_threshold(self.request.held_out)
        examples = ((text,) for text in units.read_units(self.get_units("train")))
        return hashing.compute_hash_threshold(examples, self.request.held_out, self._max_exact_size)

    @functools.cached_property
    def _sampled_threshold(self) -> int:
        """The threshold that follows from `training_file_sample` alone."""
        if self.get_units("eval"):
            return 0
        if units.estimate_training_bytes(self.source) > SAMPLE_CHARACTERS // 2:
            return hashing.compute_expected_threshold(self.request.held_out)
        return hashing.find_hash_threshold(map(hashing.hash_text, self.training_file_sample), self.request.held_out)


def _sample_texts(split_units: Sequence[Unit]) -> list[str]:
    """Returns all texts if they are few, and otherwise about `SAMPLE_CHARACTERS` from all over the units."""
    if sum(unit.size for unit in split_units) <= SAMPLE_CHARACTERS:
        texts = take_texts(units.read_units(split_units), SAMPLE_CHARACTERS)
        if sum(map(len, texts)) < SAMPLE_CHARACTERS:
            return texts
    return list(_read_spread_texts(split_units, SAMPLE_CHARACTERS))


def _read_spread_texts(split_units: Sequence[Unit], character_count: int) -> Iterator[str]:
    """Yields the first texts of evenly spaced groups of units, about `character_count` characters in all."""
    group_count = min(len(split_units), _MAX_SAMPLED_UNITS)
    for index in range(group_count):
        start = index * len(split_units) // group_count
        stop = (index + 1) * len(split_units) // group_count
        remaining_characters = character_count // group_count
        for text in units.read_units(split_units[start:stop]):
            yield text
            remaining_characters -= len(text)
            if remaining_characters <= 0:
                break
