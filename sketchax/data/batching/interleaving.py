"""Interleaving the rows of several streams by weight."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from sketchax.data.batching.rows import Batch, GatherFunction, RowStream, add_default_weights, gather_by_label

PERIOD = 2**16  # The order of streams repeats after about this many rows, so fractions are met to 1 in this.


class InterleavedStream(RowStream):
    """Takes the rows of `streams` in a fixed, evenly spread order. Each stream goes through its own epochs.

    Attributes:
        row_counts: The rows of each stream in one period, in proportion to `fractions`.
    """

    def __init__(self, streams: Sequence[RowStream], fractions: Sequence[float]) -> None:
        self._streams = streams
        self.row_counts = np.rint(np.array(fractions) * PERIOD).astype(np.int64)
        ranks = np.concatenate([np.arange(count) for count in self.row_counts])
        stream_indices = np.repeat(np.arange(len(streams)), self.row_counts)
        # Jitter keeps a stream from always landing on the same hosts and microbatches.
        jitter = np.random.default_rng(0).random(len(ranks))
        order = np.argsort((ranks + jitter) / self.row_counts[stream_indices], kind="stable")
        self._stream_indices = stream_indices[order]
        self._ranks = ranks[order]

    def create_reader(self, seed: int) -> GatherFunction:
        readers = [stream.create_reader(seed) for stream in self._streams]

        def gather_stream(stream_index: int, positions: np.ndarray) -> Batch:
            (rows,) = readers[stream_index](positions)
            return add_default_weights(rows)

        def gather_rows(positions: np.ndarray) -> list[Batch]:
            periods, offsets = np.divmod(positions, len(self._stream_indices))
            stream_indices = self._stream_indices[offsets]
            stream_positions = periods * self.row_counts[stream_indices] + self._ranks[offsets]
            return [gather_by_label(stream_indices, stream_positions, gather_stream)]

        return gather_rows

    def get_iterator_state(self, position: int) -> Any:
        period_count, offset = divmod(position, len(self._stream_indices))
        counts_in_period = np.bincount(self._stream_indices[:offset], minlength=len(self._streams))
        positions = (period_count * self.row_counts + counts_in_period).tolist()
        return [stream.get_iterator_state(own) for stream, own in zip(self._streams, positions, strict=True)]

    def set_iterator_state(self, state: Any) -> None:
        if isinstance(state, list):
            for stream, stream_state in zip(self._streams, state, strict=False):
                stream.set_iterator_state(stream_state)
