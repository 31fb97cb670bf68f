"""A corpus in the cache, and how separate examples (documents, conversations, pairs) are split into one."""

import contextlib
import dataclasses
import itertools
import numbers
import struct
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from sketchax.data.sources.parts import Example, SourcePart
from sketchax.data.splitting.hashing import compute_hash_threshold, hash_text
from sketchax.data.token_store.cache import CachedArray, CacheEntry, create_array_file, load_or_build
from sketchax.errors import UserError

PARTITIONS = ("train", "held")  # The arrays of a corpus. "held" has the eval split and then the test split.

_BLOCK_BYTES = 2**20
_BLOCK_TEXTS = 2**14
_HASH_BLOCK_SIZE = 2**18


@dataclasses.dataclass(frozen=True)
class Corpus:
    """Text that has been split.

    Attributes:
        name: The name of its source.
        entry: The arrays "train" and "held", each valid UTF-8. A corpus of examples also has the offsets of its texts
            in "train_edges" and "held_edges", and the number of examples of each split in `entry.info`.
    """

    name: str
    entry: CacheEntry

    def read_texts(self, partition: str) -> Iterator[bytes]:
        """Yields each text of the examples in "train" or "held"."""
        blocks = read_text_blocks(self.entry[partition], self.entry[f"{partition}_edges"])
        return itertools.chain.from_iterable(blocks)


def check_held_out(held_out: float) -> None:
    """Raises a `UserError` unless `held_out` is a fraction strictly between 0 and 1."""
    if not isinstance(held_out, numbers.Real) or not 0 < held_out < 1:
        raise UserError(f"held_out must be a fraction above 0 and below 1, not {held_out!r}.")


def read_examples(parts: Sequence[SourcePart], split: str) -> Iterator[Example]:
    """Yields the examples of those `parts` that belong to `split`, except the blank ones."""
    examples = itertools.chain.from_iterable(part.read() for part in parts if part.split == split)
    return (example for example in examples if any(map(str.strip, example)))


def load_examples(
    name: str,
    parts: list[SourcePart],
    held_out: float,
    select_held_out: Callable[[Iterator[Example], float], np.ndarray] | None = None,
    max_exact_size: int | None = None,
) -> Corpus:
    """Splits the examples of a source, and stores their texts in the cache.

    Args:
        name: The name of the source.
        parts: Its parts.
        held_out: The fraction of the training examples to hold out, if there is no "eval" part.
        select_held_out: Takes the training examples and `held_out`, and returns whether each is held out. The
            parts' keys must determine it. By default, the hash of an example's first text decides.
        max_exact_size: The `max_characters` of `compute_hash_threshold`.

    Returns:
        The corpus.

    Raises:
        UserError: The training split or the eval split is empty.
    """
    part_splits = {part.split for part in parts}

    def assign_splits() -> Iterator[tuple[str, Example]]:
        training_examples = read_examples(parts, "train")
        if "eval" in part_splits:
            yield from zip(itertools.repeat("train"), training_examples)
        elif select_held_out:
            is_held_out = select_held_out(read_examples(parts, "train"), held_out)
            yield from zip(("eval" if flag else "train" for flag in is_held_out), training_examples, strict=False)
        else:
            threshold = compute_hash_threshold(read_examples(parts, "train"), held_out, max_exact_size)
            for example in training_examples:
                if all(example) and hash_text(example[0]) < threshold:
                    yield "eval", example
                else:
                    yield "train", example
        for split in ("eval", "test"):
            yield from zip(itertools.repeat(split), read_examples(parts, split))

    def build_entry(directory: Path) -> dict[str, Any]:
        counts = _write_examples(directory, assign_splits())
        if not counts["eval"] or (not counts["train"] and "train" in part_splits):
            raise UserError(
                f"{name} is too small: it gives {counts['train']:,} examples for training and {counts['eval']:,} "
                "for evaluation. Give more distinct examples, or change held_out."
            )
        return counts

    split_options = None
    if "eval" not in part_splits:
        split_options = [float(held_out), max_exact_size]
    part_keys = [[part.split, len(part.files), part.key] for part in parts]
    files = [file for part in parts for file in part.files]
    return Corpus(name, load_or_build("examples", [split_options, part_keys], build_entry, files))


def read_text_blocks(text: CachedArray, edges: CachedArray, count: int | None = None) -> Iterator[list[bytes]]:
    """Reads the texts of a corpus of examples.

    Args:
        text: The concatenated texts.
        edges: Their offsets.
        count: How many texts to read from the start. None reads all.

    Yields:
        Lists of texts, of about 1 MiB each.
    """
    if count is None:
        count = len(edges) - 1
    first = 0
    while first < count:
        offsets = edges.read(first, min(first + _BLOCK_TEXTS, count) + 1)
        offsets = offsets[: np.searchsorted(offsets, offsets[0] + _BLOCK_BYTES) + 1]
        content = text.read_bytes(int(offsets[0]), int(offsets[-1]))
        spans = itertools.pairwise((offsets - offsets[0]).tolist())
        yield [content[start:stop] for start, stop in spans]
        first += len(offsets) - 1


def measure_example_overlap(
    held_out_corpus: Corpus, training_corpus: Corpus, texts_per_example: int = 1
) -> dict[str, float]:
    """Measures how many held-out examples have the same first text as a training example.

    Args:
        held_out_corpus: The corpus with the held-out examples.
        training_corpus: The corpus with the training examples, which may be the same.
        texts_per_example: 1 for documents, and 2 for pairs.

    Returns:
        The fraction of such examples in each held-out split.
    """
    counts = held_out_corpus.entry.info

    def hash_examples(corpus: Corpus, partition: str) -> Iterator[np.ndarray]:
        first_texts = itertools.islice(corpus.read_texts(partition), 0, None, texts_per_example)
        hashes = (hash_text(text.decode()) for text in first_texts)
        while len(block := np.fromiter(itertools.islice(hashes, _HASH_BLOCK_SIZE), np.uint64)):
            yield block

    def build_entry(_: Path) -> dict[str, Any]:
        held_out_hashes = np.concatenate(list(hash_examples(held_out_corpus, "held")))
        is_repeated = np.zeros(len(held_out_hashes), bool)
        for training_hashes in hash_examples(training_corpus, "train"):
            is_repeated |= np.isin(held_out_hashes, training_hashes)
        flags_by_split = {"eval": is_repeated[: counts["eval"]], "test": is_repeated[counts["eval"] :]}
        return {split: float(flags.mean()) for split, flags in flags_by_split.items() if len(flags)}

    digests = [held_out_corpus.entry.digest, training_corpus.entry.digest]
    return load_or_build("repeats", [digests, counts, texts_per_example], build_entry).info


def _write_examples(directory: Path, examples: Iterator[tuple[str, Example]]) -> dict[str, int]:
    """Writes the arrays of (split, example) pairs, and returns the number of examples of each split."""
    counts = {"train": 0, "eval": 0, "test": 0}
    offsets = dict.fromkeys(PARTITIONS, 0)
    text_files = {}
    edge_files = {}
    with contextlib.ExitStack() as stack:
        for partition in PARTITIONS:
            text_files[partition] = stack.enter_context(create_array_file(directory, partition, np.uint8))
            edge_files[partition] = stack.enter_context(create_array_file(directory, f"{partition}_edges", np.int64))
            edge_files[partition].write(struct.pack("q", 0))
        for split, example in examples:
            counts[split] += 1
            partition = "train" if split == "train" else "held"
            for text in example:
                offsets[partition] += text_files[partition].write(text.encode())
                edge_files[partition].write(struct.pack("q", offsets[partition]))
    return counts
