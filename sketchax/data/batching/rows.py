"""Rows of tokens: tables with random access, and streams that give the order of training."""

import abc
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np

from sketchax.data.batching.shuffle import EpochTransform, create_shuffle, group_by_label

Batch = dict[str, np.ndarray]

type GatherFunction = Callable[[np.ndarray], list[Batch]]


class TokenRows(Protocol):
    """Rows that can be gathered in any order."""

    def gather_rows(self, keys: np.ndarray) -> list[Batch]:
        """Returns `inputs`, `targets`, `segments`, `positions` and maybe `weights`, for each text of an example."""


class RowStream(abc.ABC):
    """Endless training rows."""

    @abc.abstractmethod
    def create_reader(self, seed: int) -> GatherFunction:
        """Returns the function that gathers the rows at some positions of the stream with this `seed`."""

    def get_iterator_state(self, position: int) -> Any:
        """See `Dataset.get_iterator_state`."""
        return None

    def set_iterator_state(self, state: Any) -> None:  # noqa: B027 - most streams have no state
        """See `Dataset.set_iterator_state`."""


@dataclasses.dataclass(frozen=True)
class ShuffledStream(RowStream):
    """Shuffled epochs over `row_count` rows. `transform` is that of `create_shuffle`."""

    gather_rows: GatherFunction
    row_count: int
    transform: EpochTransform | None = None

    def create_reader(self, seed: int) -> GatherFunction:
        get_keys = create_shuffle(self.row_count, seed, self.transform)
        return lambda positions: self.gather_rows(get_keys(positions))


class ConcatenatedRows:
    """`TokenRows` that are a range of rows from each of several tables, numbered consecutively."""

    def __init__(self, pieces: Sequence[tuple[TokenRows, range]]) -> None:
        self._pieces = pieces
        self._edges = np.cumsum([0, *(len(indices) for _, indices in pieces)])

    def gather_rows(self, keys: np.ndarray) -> list[Batch]:
        def gather_piece(piece_index: int, piece_keys: np.ndarray) -> Batch:
            table, indices = self._pieces[piece_index]
            (rows,) = table.gather_rows(piece_keys - self._edges[piece_index] + indices.start)
            return add_default_weights(rows)

        piece_indices = np.searchsorted(self._edges, keys, "right") - 1
        return [gather_by_label(piece_indices, keys, gather_piece)]


def gather_by_label(labels: np.ndarray, keys: np.ndarray, gather: Callable[[int, np.ndarray], Batch]) -> Batch:
    """Assembles one batch whose rows come from several tables.

    Args:
        labels: The table of each row.
        keys: The key of each row.
        gather: Takes a label and the keys with that label, and returns their rows.

    Returns:
        The rows, in the order of `keys`.
    """
    parts = [(members, gather(label, keys[members])) for label, members in group_by_label(labels)]
    _, first_part = parts[0]
    if len(parts) == 1:
        return first_part
    batch = {name: np.empty((len(keys), *array.shape[1:]), array.dtype) for name, array in first_part.items()}
    for members, part in parts:
        for name, array in batch.items():
            array[members] = part[name]
    return batch


def add_default_weights(rows: Batch) -> Batch:
    """Returns `rows` with `weights`: their own, or else 1 wherever they are not padding."""
    if "weights" in rows:
        return rows
    return rows | {"weights": (rows["segments"] > 0).astype(np.float32)}
