"""Flat arrays of token ids, in memory or in files. Batching reads all of them through `TokenArray`."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Protocol

import numpy as np

from sketchax import storage
from sketchax.errors import UserError
from sketchax.storage import File

_BLOCK_TOKENS = 2**20


class TokenArray(Protocol):
    """A flat array of ids, wherever it is stored."""

    def __len__(self) -> int: ...

    def read_spans(self, starts: np.ndarray, lengths: np.ndarray | int) -> np.ndarray:
        """Returns the concatenation of the spans with these `starts` and `lengths`."""


def concatenate_ranges(lengths: np.ndarray) -> np.ndarray:
    """Returns the concatenation of `range(length)` for each of the `lengths`."""
    starts = np.cumsum(lengths) - lengths
    return np.arange(lengths.sum()) - np.repeat(starts, lengths)


@dataclasses.dataclass(frozen=True)
class MemoryArray:
    """A `TokenArray` that is a NumPy array, which may be memory-mapped."""

    values: np.ndarray

    def __len__(self) -> int:
        return len(self.values)

    def read_spans(self, starts: np.ndarray, lengths: np.ndarray | int) -> np.ndarray:
        if isinstance(lengths, int):
            windows = np.lib.stride_tricks.sliding_window_view(self.values, lengths)
            return windows[starts].ravel()
        return self.values.take(np.repeat(starts, lengths) + concatenate_ranges(lengths))


@dataclasses.dataclass(frozen=True)
class Shard:
    """Consecutive ids in one file.

    Attributes:
        file: The file.
        offset: The byte offset of the first id.
        count: The number of ids.
        dtype: Their type. It is unsigned for token shards, so that shards of one width can be read together.
        is_signed: Whether the file's own type is signed although `dtype` is not.
    """

    file: File
    offset: int
    count: int
    dtype: np.dtype
    is_signed: bool = False

    def decode_ids(self, content: bytes) -> np.ndarray:
        """Returns the ids in some of the file's bytes. Raises a `UserError` if one is negative."""
        ids = np.frombuffer(content, self.dtype)
        if not self.is_signed:
            return ids
        minimum = ids.view(self.dtype.str.replace("u", "i")).min(initial=0)
        if minimum < 0:
            raise UserError(
                f"{self.file} has the negative value {minimum}, which is not a token id. Remove any padding. "
                f"If ids overflowed the file's type, end the source in ?dtype={self.dtype.name}."
            )
        return ids

    def slice_ids(self, start: int, stop: int) -> "Shard":
        """Returns the shard of the ids from `start` to `stop`, which are clipped to this shard."""
        start = min(max(0, start), self.count)
        stop = min(max(0, stop), self.count)
        return dataclasses.replace(self, offset=self.offset + start * self.dtype.itemsize, count=stop - start)

    def read_ids(self) -> np.ndarray:
        """Returns all ids."""
        stop = self.offset + self.count * self.dtype.itemsize
        (content,) = storage.read_ranges([self.file], [self.offset], [stop])
        return self.decode_ids(content)

    def read_blocks(self) -> Iterator[np.ndarray]:
        """Yields all ids in blocks of bounded size."""
        for start in range(0, self.count, _BLOCK_TOKENS):
            yield self.slice_ids(start, start + _BLOCK_TOKENS).read_ids()


class FileArray:
    """A `TokenArray` in one or more files. Only the requested spans enter memory.

    Args:
        shards: The parts of the array, in order and of one dtype.
        vocab_size: If given, every id that is read must be below it.
    """

    def __init__(self, shards: Sequence[Shard], vocab_size: int | None = None) -> None:
        self._shards = [shard for shard in shards if shard.count]
        self._vocab_size = vocab_size
        self._edges = np.cumsum([0, *(shard.count for shard in self._shards)])
        self._offsets = np.array([shard.offset for shard in self._shards], np.int64)
        self._has_signed_ids = any(shard.is_signed for shard in shards)
        self._reader = storage.RangeReader([shard.file for shard in self._shards])

    def __len__(self) -> int:
        return int(self._edges[-1])

    def read_spans(self, starts: np.ndarray, lengths: np.ndarray | int) -> np.ndarray:
        shard_indices, starts, stops = self._split_at_edges(starts, starts + lengths)
        dtype = self._shards[0].dtype
        offsets = self._offsets[shard_indices] + (starts - self._edges[shard_indices]) * dtype.itemsize
        sizes = (stops - starts) * dtype.itemsize
        contents = self._reader.read(shard_indices.tolist(), offsets.tolist(), sizes.tolist())

        joined = b"".join(contents)
        if len(joined) != sizes.sum():
            is_truncated = np.array([len(content) for content in contents]) != sizes
            shard = self._shards[shard_indices[is_truncated.argmax()]]
            raise UserError(f"{shard.file} has been truncated since the run began.")
        ids = np.frombuffer(joined, dtype)
        if self._vocab_size is None:
            return ids

        max_id = ids.max()
        if self._has_signed_ids and max_id > np.iinfo(dtype).max // 2:
            for shard_index, content in zip(shard_indices, contents, strict=True):
                self._shards[shard_index].decode_ids(content)
        if max_id >= self._vocab_size:
            span_index = np.searchsorted(np.cumsum(stops - starts), ids.argmax(), "right")
            shard = self._shards[shard_indices[span_index]]
            raise UserError(
                f"{shard.file} has the id {max_id:,}, but the tokenizer has {self._vocab_size:,} ids. "
                "Set Text.tokenizer = @Published() to the one that made the shards."
            )
        return ids

    def _split_at_edges(self, starts: np.ndarray, stops: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Splits each span that crosses into the next shard. Returns the shard indices, the starts and the stops."""
        shard_indices = np.searchsorted(self._edges, starts, "right") - 1
        while True:
            crossing = np.flatnonzero(stops > self._edges[shard_indices + 1])
            if not len(crossing):
                return shard_indices, starts, stops
            next_indices = shard_indices[crossing] + 1
            edges = self._edges[next_indices]
            starts = np.insert(starts, crossing + 1, edges)
            stops = np.insert(stops, crossing, edges)
            shard_indices = np.insert(shard_indices, crossing + 1, next_indices)
