"""Rows that are windows on a flat array of tokens."""

import dataclasses

import numpy as np

from sketchax.data.batching.rows import Batch, ShuffledStream
from sketchax.data.token_store.arrays import TokenArray
from sketchax.data.tokenizers.tokenizer import Tokenizer


@dataclasses.dataclass(frozen=True)
class RowLayout:
    """How tokens are laid out in rows.

    Attributes:
        tokenizer: The tokenizer.
        length: The tokens in a row.
        shift: How far the targets are ahead of the inputs.
        bos_first: Whether a window on plain text starts with `bos`, as every text does for some published models.
        eval_tokens: The maximum number of targets of a held-out split, counted from its start.
    """

    tokenizer: Tokenizer
    length: int
    shift: int
    bos_first: bool = False
    eval_tokens: int | None = None


class Windows:
    """`TokenRows` that are consecutive windows, and cover the tokens once.

    Args:
        tokens: The tokens.
        layout: The layout of a row.
        has_documents: Whether the tokens are documents, each of which becomes a segment of its row.
        max_targets: If given, only this many targets are covered.
    """

    def __init__(
        self, tokens: TokenArray, layout: RowLayout, has_documents: bool, max_targets: int | None = None
    ) -> None:
        self._tokens = tokens
        self._layout = layout
        self._has_documents = has_documents
        self._bos_first = layout.bos_first and not has_documents
        self._target_offset = 0 if self._bos_first else layout.shift
        self._stop = len(tokens)
        if max_targets:
            self._stop = min(self._stop, max_targets + self._target_offset)
        target_count = self._stop - self._target_offset
        self.row_count = max(0, -(-target_count // layout.length))

    def gather_rows(self, keys: np.ndarray) -> list[Batch]:
        return self._gather_windows(keys * self._layout.length)

    def create_stream(self) -> ShuffledStream:
        """Returns epochs of whole windows. One window is left over, within which each epoch draws its offset."""
        length = self._layout.length
        row_count = max(1, self._stop // length - 1)
        offset_count = self._stop - self._target_offset - row_count * length + 1

        def compute_starts(indices: np.ndarray, rng: np.random.Generator) -> np.ndarray:
            return indices * length + rng.integers(offset_count)

        return ShuffledStream(self._gather_windows, row_count, compute_starts)

    def _gather_windows(self, starts: np.ndarray) -> list[Batch]:
        length = self._layout.length
        window_length = length + self._target_offset
        columns = np.arange(length, dtype=np.int32)
        windows: np.ndarray
        if starts.max() + window_length <= self._stop:
            windows = self._tokens.read_spans(starts, window_length).reshape(len(starts), -1)
            segments = np.ones((len(starts), length), np.int32)
            positions = np.tile(columns, (len(starts), 1))
        else:
            is_token = np.arange(window_length) < (self._stop - starts)[:, None]
            windows = np.zeros(is_token.shape, np.int32)
            windows[is_token] = self._tokens.read_spans(starts, is_token.sum(axis=1))
            segments = is_token[:, self._target_offset :].astype(np.int32)
            positions = segments * columns

        inputs = windows[:, :length].astype(np.int32)
        targets = windows[:, self._target_offset :].astype(np.int32)
        if self._bos_first:
            inputs[:, 0] = self._layout.tokenizer.bos
            inputs[:, 1:] = targets[:, :-1]
        rows: Batch = {"inputs": inputs, "targets": targets, "segments": segments, "positions": positions}
        if self._has_documents:
            self._separate_documents(rows, windows)
        return [rows]

    def _separate_documents(self, rows: Batch, windows: np.ndarray) -> None:
        """Gives each document in `rows` its own segment and positions, and adds `weights`."""
        tokenizer = self._layout.tokenizer
        length = self._layout.length
        segments = rows["segments"]
        is_last = (windows[:, :-1] == tokenizer.eos) & (windows[:, 1:] == tokenizer.bos)
        is_first = np.zeros(segments.shape, bool)
        is_first[:, 1:] = is_last[:, : length - 1]

        # The last token of a document predicts nothing: its target would be the next document's `bos`.
        weights = segments.astype(np.float32)
        weights[:, : is_last.shape[1]][is_last] = 0
        rows["weights"] = weights
        document_starts = np.maximum.accumulate(is_first * np.arange(length, dtype=np.int32), axis=1)
        rows["positions"] -= document_starts * segments
        rows["segments"] *= 1 + np.cumsum(is_first, axis=1, dtype=np.int32)
