"""Packing several examples into each row."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from sketchax.data.batching.rows import Batch
from sketchax.data.token_store.arrays import concatenate_ranges
from sketchax.data.token_store.cache import CachedArray, CacheEntry, create_array_file, load_or_build

_BLOCK_EXAMPLES = 2**19  # Examples that are packed together.
_CANDIDATE_COUNT = 128
_SPLITS_BY_PARTITION = {"train": ["train"], "held": ["eval", "test"]}

# Takes the starts and the lengths of examples' texts, both of shape (examples, texts), and whether they are for
# training. Returns the example index of each piece, and the pieces' starts and lengths.
type CutFunction = Callable[[np.ndarray, np.ndarray, bool], tuple[np.ndarray, np.ndarray, np.ndarray]]


def assign_rows(sizes: np.ndarray, capacity: int, rng: np.random.Generator) -> np.ndarray:
    """Packs items into rows with a vectorized greedy heuristic.

    Lanes fill rows in lockstep from one shuffled queue. A lane starts a row with the largest of its candidates, and
    adds those that leave the least space that is likely to stay empty.

    Args:
        sizes: The size of each text of each item, of shape (items, texts).
        capacity: The maximum total size of each text of a row.
        rng: The source of the queue's order and of the rows' order.

    Returns:
        The row of each item. Rows are numbered from 0, in random order.
    """
    item_count, text_count = sizes.shape
    # Each lane ends on a few partly filled rows, so it needs many rows and items of its own.
    max_lane_count = min(item_count // (16 * _CANDIDATE_COUNT), int(sizes.sum()) // (text_count * capacity * 256), 512)
    lane_count = max(1, item_count // 2**14, max_lane_count)
    lanes = np.arange(lane_count)

    # The queue ends in a sentinel item that never fits.
    queue = np.append(rng.permutation(item_count), item_count)
    sentinel_size = np.full((1, text_count), 2 * capacity)
    size_table = np.concatenate([sizes, sentinel_size]).T.astype(np.float32)
    small_size = np.quantile(sizes.min(axis=1), 0.3)
    queue_position = lane_count * _CANDIDATE_COUNT
    candidates = queue.take(np.arange(queue_position), mode="clip").reshape(lane_count, _CANDIDATE_COUNT)
    candidate_sizes = size_table[:, candidates]

    free_space = np.full((text_count, lane_count, 1), capacity, np.float32)
    item_rows = np.empty(item_count, np.int64)
    lane_rows = lanes.copy()
    row_count = lane_count
    remaining_count = item_count
    while remaining_count:
        space_after = free_space - candidate_sizes
        min_space = space_after.min(axis=0)
        total_space = space_after.sum(axis=0)
        imbalance_cost = text_count + 0.5 * (total_space - text_count * min_space) + total_space / capacity
        cost = np.where(min_space < small_size, total_space, imbalance_cost)
        cost = np.where(free_space[0] == capacity, total_space, cost)
        cost[min_space < 0] = np.inf
        best_slots = cost.argmin(axis=1)
        has_fit = cost[lanes, best_slots] < np.inf

        active_lanes = lanes[has_fit]
        slots = best_slots[has_fit]
        item_rows[candidates[active_lanes, slots]] = lane_rows[active_lanes]
        free_space[:, active_lanes, 0] = space_after[:, active_lanes, slots]
        next_items = queue.take(np.arange(queue_position, queue_position + len(active_lanes)), mode="clip")
        candidates[active_lanes, slots] = next_items
        candidate_sizes[:, active_lanes, slots] = size_table[:, next_items]
        queue_position += len(active_lanes)
        remaining_count -= len(active_lanes)

        full_lanes = lanes[~has_fit]
        free_space[:, full_lanes] = capacity
        lane_rows[full_lanes] = np.arange(row_count, row_count + len(full_lanes))
        row_count += len(full_lanes)
    used_rows, item_rows = np.unique(item_rows, return_inverse=True)
    return rng.permutation(len(used_rows))[item_rows]


def pack_tokens(tokens: CacheEntry, counts: dict[str, int], length: int, cut: CutFunction, kind: str) -> CacheEntry:
    """Cuts the examples of each split into pieces, and packs those into rows.

    Args:
        tokens: The tokens of a corpus of examples, with their edges.
        counts: The number of examples of each split.
        length: The tokens in a row.
        cut: Cuts examples into pieces that fit a row.
        kind: Identifies `cut` in the cache's key.

    Returns:
        An entry for `PackedRows`. For each partition, "_pieces" lists (example, starts, lengths) in order of row,
        and "_rows" the edges between rows. For each split, `info` counts "rows", "pieces" and "tokens".
    """
    text_count = (len(tokens["held_edges"]) - 1) // (counts["eval"] + counts["test"])

    def pack_partition(directory: Path, partition: str, info: dict[str, Any], rng: np.random.Generator) -> None:
        with (
            create_array_file(directory, f"{partition}_pieces", np.int64) as piece_file,
            create_array_file(directory, f"{partition}_rows", np.int64) as edge_file,
        ):
            edge_file.write(np.zeros(1, np.int64).data)
            split_start = 0
            piece_count = 0
            for split in _SPLITS_BY_PARTITION[partition]:
                examples = range(split_start, split_start + counts[split])
                split_start = examples.stop
                blocks = _read_extents(tokens[f"{partition}_edges"], examples, text_count, length)
                for first_example, starts, lengths in blocks:
                    example_indices, starts, lengths = cut(starts, lengths, split == "train")
                    if not len(example_indices):
                        continue
                    rows = assign_rows(lengths, length, rng)
                    pieces = np.column_stack([first_example + example_indices, starts, lengths])
                    piece_file.write(pieces[np.argsort(rows, kind="stable")].ravel().data)
                    edge_file.write((piece_count + np.cumsum(np.bincount(rows))).data)
                    piece_count += len(pieces)
                    info[split]["rows"] += int(rows.max()) + 1
                    info[split]["pieces"] += len(pieces)
                    info[split]["tokens"] += int(lengths.sum())

    def build_entry(directory: Path) -> dict[str, Any]:
        info = {split: {"rows": 0, "pieces": 0, "tokens": 0} for split in counts}
        rng = np.random.default_rng(0)
        for partition in _SPLITS_BY_PARTITION:
            pack_partition(directory, partition, info, rng)
        return info

    return load_or_build("rows", [tokens.digest, counts, length, kind], build_entry)


class PackedRows:
    """The packed `TokenRows` of one partition.

    Args:
        tokens: The entry that was given to `pack_tokens`.
        packed: The entry that it returned.
        partition: "train" or "held".
        text_count: The texts in an example.
        length: The tokens in a row.
        shift: How far a piece's targets are ahead of its inputs.
    """

    def __init__(
        self, tokens: CacheEntry, packed: CacheEntry, partition: str, text_count: int, length: int, shift: int
    ) -> None:
        self._tokens = tokens[partition]
        self._pieces = packed[f"{partition}_pieces"]
        self._row_edges = packed[f"{partition}_rows"]
        self._text_count = text_count
        self._length = length
        self._shift = shift

    def read_pieces(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the (example, starts, lengths) of each piece of these `rows`, and each row's number of pieces."""
        width = 1 + 2 * self._text_count
        starts, stops = self._row_edges.read_spans(rows, 2).reshape(-1, 2).T
        piece_counts = stops - starts
        pieces = self._pieces.read_spans(starts * width, piece_counts * width)
        return pieces.reshape(-1, width), piece_counts

    def gather_rows(self, keys: np.ndarray) -> list[Batch]:
        pieces, piece_counts = self.read_pieces(keys)
        starts_by_text, lengths_by_text = pieces.T[1:].reshape(2, self._text_count, -1)
        return [
            self._gather_text(starts, lengths, piece_counts)
            for starts, lengths in zip(starts_by_text, lengths_by_text, strict=True)
        ]

    def _gather_text(self, starts: np.ndarray, lengths: np.ndarray, piece_counts: np.ndarray) -> Batch:
        span_lengths = lengths + self._shift
        ids = self._tokens.read_spans(starts, span_lengths)
        positions = concatenate_ranges(lengths)
        input_indices = np.repeat(np.cumsum(span_lengths) - span_lengths, lengths) + positions
        flat_values = {
            "inputs": ids.take(input_indices),
            "targets": ids.take(input_indices + self._shift),
            "segments": np.repeat(concatenate_ranges(piece_counts) + 1, lengths),
            "positions": positions,
        }

        row_lengths = np.add.reduceat(lengths, np.cumsum(piece_counts) - piece_counts)
        is_token = np.arange(self._length) < row_lengths[:, None]
        rows: Batch = {}
        for name, values in flat_values.items():
            rows[name] = np.zeros(is_token.shape, np.int32)
            rows[name][is_token] = values
        return rows


def _read_extents(
    edges: CachedArray, examples: range, text_count: int, row_length: int
) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """Yields blocks of `examples`: the index of the first, and the starts and the lengths of their texts."""
    first = examples.start
    while first < examples.stop:
        stop = min(first + _BLOCK_EXAMPLES, examples.stop)
        offsets = edges.read(first * text_count, stop * text_count + 1)
        # Long documents make many pieces, so fewer of them go in a block.
        max_count = np.searchsorted(offsets[::text_count], offsets[0] + _BLOCK_EXAMPLES * row_length)
        offsets = offsets[: max_count * text_count + 1]
        starts = offsets[:-1].reshape(-1, text_count)
        yield first, starts, np.diff(offsets).reshape(-1, text_count)
        first += len(starts)
