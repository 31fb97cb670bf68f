"""Plain text files as one corpus in the cache.

A short text has too few passages for their hashes to meet `held_out`, so `load_corpus` cuts evenly spaced spans of
the exact size out of it. A long one is split by `LargeCorpus`, whose result `load_hash_split_corpus` stores.
"""

import hashlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np

from sketchax.data.sources.files import read_chunks
from sketchax.data.sources.plain_text import find_text_boundary
from sketchax.data.splitting import overlap
from sketchax.data.splitting.corpus import Corpus
from sketchax.data.splitting.hashing import normalize_text
from sketchax.data.splitting.large_corpus import LargeCorpus
from sketchax.data.token_store.cache import CachedArray, create_array_file, load_or_build
from sketchax.errors import UserError
from sketchax.storage import File

_BLOCK_BYTES = 2**20
_PASSAGE_BYTES = 2**11
_PROBE_PASSAGE_BYTES = 2**9
_MAX_LINE_BYTES = 2**15  # Longer lines are not checked for repeats.
_SPANS_PER_WRITE = 2**10


def load_corpus(name: str, files: Sequence[File], eval_files: Sequence[File], held_out: float) -> Corpus:
    """Concatenates the distinct files of each split into the cache.

    Args:
        name: The name of the source.
        files: The training files.
        eval_files: The held-out files. If there are none, spans of the training text are held out.
        held_out: The fraction of the text that those spans cover.

    Returns:
        The corpus. Its `entry.info` has the number of "duplicates" among `files`, and the "overlap" of the spans.
    """

    def build_entry(directory: Path) -> dict[str, Any]:
        with (
            create_array_file(directory, "train", np.uint8) as train_file,
            create_array_file(directory, "held", np.uint8) as held_file,
        ):
            if eval_files:
                _concatenate_files(eval_files, held_file, str(eval_files[0]))
                duplicate_count = _concatenate_files(files, train_file, name) if files else 0
                return {"duplicates": duplicate_count, "overlap": 0}
            with create_array_file(directory, "whole", np.uint8) as whole_file:
                duplicate_count = _concatenate_files(files, whole_file, name)
            text = CachedArray(Path(whole_file.name))
            Path(whole_file.name).unlink()
            passages = _split_text(text, held_out, train_file, held_file)

        # Where dropped lines leave gaps, only the original text shows whether the rest is repeated too.
        normalized_passages = [normalize_text(passage) for passage in passages]
        training_blocks = map(normalize_text, read_blocks(CachedArray(Path(train_file.name))))
        fraction = overlap.measure_substring_overlap(normalized_passages, training_blocks)
        return {"duplicates": duplicate_count, "overlap": fraction}

    key = [len(files), None if eval_files else float(held_out)]
    entry = load_or_build("text", key, build_entry, [*files, *eval_files])
    if len(files) > 1:
        summary = f"{len(files):,} files"
        if entry.info["duplicates"]:
            summary += f", {entry.info['duplicates']:,} skipped as duplicates"
        name += f" ({summary})"
    return Corpus(name, entry)


def load_hash_split_corpus(corpus: LargeCorpus) -> Corpus:
    """Stores in the cache the training text and the scored eval text that streaming the plain text `corpus` gives."""

    def build_entry(directory: Path) -> dict[str, Any]:
        with create_array_file(directory, "held", np.uint8) as held_file:
            held_file.writelines(passage.encode() for passage in corpus.held_out_texts["eval"])
        with create_array_file(directory, "train", np.uint8) as train_file:
            for unit in corpus.get_units("train"):
                passages = corpus.split_filter.select_training_texts(unit.read_texts())
                train_file.writelines(passage.encode() for passage in passages)
        return {}

    entry = load_or_build("hash_split_text", corpus.digest, build_entry, corpus.files)
    return Corpus(corpus.source.name, entry)


def sample_passages(text: CachedArray) -> list[bytes]:
    """Returns passages from all over `text`, to look for in another text."""
    starts = overlap.compute_probe_positions(len(text))
    return [text.read_bytes(start, start + _PASSAGE_BYTES) for start in starts]


def read_blocks(text: CachedArray) -> Iterator[bytes]:
    """Yields all of `text` in blocks of about 1 MiB, each cut at the end of a line, word or character."""
    start = 0
    while start < len(text):
        stop = _find_boundary(text, start + _BLOCK_BYTES, _MAX_LINE_BYTES)
        yield text.read_bytes(start, stop)
        start = stop


def _find_boundary(text: CachedArray, position: int, max_distance: int) -> int:
    following = text.read_bytes(position, position + max_distance + 4)
    return min(position + find_text_boundary(following, 0, max_distance), len(text))


def _concatenate_files(files: Sequence[File], output: IO[bytes], name: str) -> int:
    """Writes the distinct files, each starting on a new line. Returns the number of duplicates that were skipped."""
    digests = set()
    duplicate_count = 0
    separator = b""
    is_blank = True
    for file in files:
        start = output.tell()
        output.write(separator)
        digest = hashlib.sha256()
        content = b""
        for chunk in read_chunks(file):
            content = chunk.encode()
            output.write(content)
            digest.update(content)
            is_blank = is_blank and content.isspace()
        missing_newline = b"" if content.endswith(b"\n") else b"\n"
        digest.update(missing_newline)
        if content and digest.digest() not in digests:
            digests.add(digest.digest())
            separator = missing_newline
        else:
            output.seek(start)
            output.truncate()
            duplicate_count += bool(content)
    if is_blank:
        raise UserError(f"{name} is empty: it holds no text.")
    return duplicate_count


def _split_text(text: CachedArray, fraction: float, train_file: IO[bytes], held_file: IO[bytes]) -> list[bytes]:
    """Writes both partitions. Returns passages of the original text that start all over the held-out one."""
    spans = _choose_held_out_spans(text, fraction)
    edges = [0, *itertools.chain.from_iterable(spans), len(text)]
    for start, stop in itertools.batched(edges, 2):
        for position in range(start, stop, _BLOCK_BYTES):
            train_file.write(text.read_bytes(position, min(position + _BLOCK_BYTES, stop)))

    starts, lengths = _drop_repeated_lines(text, spans)
    for first in range(0, len(starts), _SPANS_PER_WRITE):
        block = slice(first, first + _SPANS_PER_WRITE)
        held_file.write(text.read_spans(starts[block], lengths[block]).data)
    if not held_file.tell():
        return []

    held_positions = np.array(overlap.compute_probe_positions(held_file.tell()), np.int64)
    held_stops = np.cumsum(lengths)
    span_indices = np.searchsorted(held_stops, held_positions, "right")
    positions = held_positions + (starts + lengths - held_stops)[span_indices]
    return [text.read_bytes(position, position + _PROBE_PASSAGE_BYTES) for position in positions.tolist()]


def _choose_held_out_spans(text: CachedArray, fraction: float) -> list[tuple[int, int]]:
    """Returns one (start, stop), of about 2 kB where the size allows, from each equal interval of the text."""
    held_out_bytes = int(len(text) * fraction)
    span_count = max(1, min(held_out_bytes // 256, 16), min(held_out_bytes // 2048, 4096))
    span_bytes = held_out_bytes // span_count
    gap_bytes = len(text) // span_count - span_bytes
    max_distance = min(span_bytes, gap_bytes) // 4
    spans = []
    stop = 0
    for index in range(span_count):
        offset = index * len(text) // span_count + gap_bytes // 2
        start = _find_boundary(text, max(offset, stop), max_distance)
        stop = _find_boundary(text, max(offset + span_bytes, start), max_distance)
        spans.append((start, stop))
    return spans


def _drop_repeated_lines(text: CachedArray, spans: Sequence[tuple[int, int]]) -> tuple[np.ndarray, np.ndarray]:
    """Returns the starts and lengths of `spans` without long lines that occur twice, such as those of a licence."""
    line_hashes = [_hash_long_lines(_read_lines(text, start, stop)[0]) for start, stop in spans]
    repeated_hashes = _find_repeated_hashes(text, np.concatenate(line_hashes))
    kept = []
    for start, stop in spans:
        position = start
        for line, length in zip(*_read_lines(text, start, stop), strict=True):
            if hash(line) not in repeated_hashes:
                kept.append((position, length))
            position += length

    kept_bytes = sum(length for _, length in kept)
    span_bytes = sum(stop - start for start, stop in spans)
    if kept_bytes < span_bytes // 10:
        kept = [(start, stop - start) for start, stop in spans]  # The overlap check reports how much is repeated.
    starts, lengths = np.array(kept, np.int64).reshape(-1, 2).T
    return starts, lengths


def _read_lines(text: CachedArray, start: int, stop: int) -> tuple[list[bytes], list[int]]:
    """Returns the whole lines that a span touches, without line ends, and the bytes of the span on each."""
    lines = text.read_bytes(start, stop).split(b"\n")
    lengths = [len(line) + 1 for line in lines]
    lengths[-1] -= 1
    before = text.read_bytes(max(0, start - _MAX_LINE_BYTES), start)
    after = text.read_bytes(stop, stop + _MAX_LINE_BYTES)
    lines[0] = before.rpartition(b"\n")[2] + lines[0]
    lines[-1] += after.partition(b"\n")[0]
    return lines, lengths


def _hash_long_lines(lines: Iterable[bytes]) -> np.ndarray:
    return np.array([hash(line) for line in lines if len(line.strip()) >= overlap.MIN_LINE_BYTES], np.int64)


def _find_repeated_hashes(text: CachedArray, hashes: np.ndarray) -> set[int]:
    """Returns those of the `hashes` whose lines occur more than once in `text`."""
    if not len(hashes):
        return set()
    hashes = np.unique(hashes)
    counts = np.zeros(len(hashes), np.int64)
    for block in read_blocks(text):
        block_hashes = np.sort(_hash_long_lines(block.split(b"\n")))
        indices = np.searchsorted(hashes, block_hashes)
        is_match = hashes.take(indices, mode="clip") == block_hashes
        np.add.at(counts, indices[is_match], 1)
    return set(hashes[counts > 1].tolist())
