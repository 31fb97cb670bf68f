"""The training rows of a large corpus as it is read, with nothing built ahead and nothing stored.

Text comes in rounds. A round takes the next texts from a few units, which are drawn in a shuffled order, tokenizes
them, and shuffles the windows on them. An epoch reads each text once. The start of a round is a few numbers, which a
checkpoint keeps as the iterator state.
"""

import collections
import concurrent.futures
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from sketchax.data.batching.rows import Batch, GatherFunction, RowStream, add_default_weights, gather_by_label
from sketchax.data.batching.tokenization import encode_texts
from sketchax.data.batching.windows import RowLayout, Windows
from sketchax.data.iteration import take_texts
from sketchax.data.splitting.large_corpus import LargeCorpus
from sketchax.data.splitting.units import Unit
from sketchax.data.token_store.arrays import MemoryArray
from sketchax.data.token_store.digests import check_write_stamp, compute_digest, compute_write_stamp
from sketchax.errors import UserError

_ROUND_CHARACTERS = 2**23
_MAX_OPEN_UNITS = 8
_MAX_REMEMBERED_STARTS = 2**10


class _RoundStart(NamedTuple):
    """Where a round starts. Checkpoints store these fields in this order.

    Attributes:
        position: The number of rows in all earlier rounds.
        epoch: The epoch.
        opened_count: How many of the epoch's units have been opened.
        read_counts: For each open unit, its index in the epoch and how many of its texts have been read.
    """

    position: int = 0
    epoch: int = 0
    opened_count: int = 0
    read_counts: tuple[tuple[int, int], ...] = ()


class _Round(NamedTuple):
    start: _RoundStart
    windows: Windows
    order: np.ndarray

    @property
    def stop_position(self) -> int:
        return self.start.position + len(self.order)

    def gather_rows(self, positions: np.ndarray) -> Batch:
        (rows,) = self.windows.gather_rows(self.order[positions - self.start.position])
        return add_default_weights(rows)


class _EpochReader:
    """Reads the texts of one epoch's `units` from a few of them at a time, starting at `start`."""

    def __init__(self, units: Sequence[Unit], start: _RoundStart) -> None:
        self._units = units
        self.opened_count = start.opened_count
        self.read_counts = dict(start.read_counts)
        self._readers: dict[int, Iterator[str]] = {}
        for index, read_count in self.read_counts.items():
            self._readers[index] = itertools.islice(units[index].read_texts(), read_count, None)

    @property
    def has_texts(self) -> bool:
        return bool(self._readers) or self.opened_count < len(self._units)

    def read_round(self) -> list[str]:
        texts: list[str] = []
        remaining_characters = _ROUND_CHARACTERS
        while remaining_characters > 0 and self.has_texts:
            self._open_units()
            characters_per_unit = -(-remaining_characters // len(self._readers))
            for index in list(self._readers):
                unit_texts = take_texts(self._readers[index], characters_per_unit)
                character_count = sum(map(len, unit_texts))
                texts += unit_texts
                remaining_characters -= character_count
                self.read_counts[index] += len(unit_texts)
                if character_count < characters_per_unit:
                    del self._readers[index]
                    del self.read_counts[index]
        return texts

    def _open_units(self) -> None:
        while len(self._readers) < _MAX_OPEN_UNITS and self.opened_count < len(self._units):
            self._readers[self.opened_count] = self._units[self.opened_count].read_texts()
            self.read_counts[self.opened_count] = 0
            self.opened_count += 1


class RoundStream(RowStream):
    """The training rows of `corpus`, in rounds.

    Attributes:
        digest: A digest of the corpus and of how it is divided into rounds.
    """

    def __init__(self, corpus: LargeCorpus, layout: RowLayout) -> None:
        self._corpus = corpus
        self._layout = layout
        bos_first = layout.bos_first and not corpus.has_documents
        self.digest = compute_digest(corpus.digest, _ROUND_CHARACTERS, _MAX_OPEN_UNITS, bos_first)
        self._state_digest = compute_digest(self.digest, layout.tokenizer.digest, layout.length, layout.shift)
        self._write_stamp = compute_write_stamp(corpus.files)
        self._seed: int | None = None  # The seed of the newest reader, which `_starts` belong to.
        self._starts: collections.deque[_RoundStart] = collections.deque(maxlen=_MAX_REMEMBERED_STARTS)

    def get_iterator_state(self, position: int) -> Any:
        start = self._find_start(position)
        return {"digest": self._state_digest, "seed": self._seed, "start": start, "stamp": self._write_stamp}

    def set_iterator_state(self, state: Any) -> None:
        if not isinstance(state, dict) or state.get("digest") != self._state_digest:
            return
        check_write_stamp(self._corpus.source.name, self._corpus.files, self._write_stamp, state["stamp"])
        self._seed = state["seed"]
        self._starts = collections.deque([_RoundStart(*state["start"])], _MAX_REMEMBERED_STARTS)

    def create_reader(self, seed: int) -> GatherFunction:
        if seed != self._seed:
            self._seed = seed
            self._starts = collections.deque(maxlen=_MAX_REMEMBERED_STARTS)
        starts = self._starts
        upcoming_rounds: Iterator[_Round] = iter(())
        current_rounds: list[_Round] = []

        def append_round() -> None:
            current_rounds.append(next(upcoming_rounds))
            starts.append(current_rounds[-1].start)

        def gather_round(index: int, positions: np.ndarray) -> Batch:
            return current_rounds[index].gather_rows(positions)

        def gather_rows(positions: np.ndarray) -> list[Batch]:
            nonlocal upcoming_rounds
            first_position = int(positions.min())
            last_position = int(positions.max())
            if not current_rounds or first_position < current_rounds[0].start.position:
                start = self._find_start(first_position) if seed == self._seed else _RoundStart()
                upcoming_rounds = _prefetch_rounds(self._generate_rounds(seed, start))
                current_rounds.clear()
                append_round()
            while current_rounds[-1].stop_position <= last_position:
                current_rounds[:] = [round_ for round_ in current_rounds if round_.stop_position > first_position]
                append_round()

            stop_positions = [round_.stop_position for round_ in current_rounds]
            round_indices = np.searchsorted(stop_positions, positions, "right")
            return [gather_by_label(round_indices, positions, gather_round)]

        return gather_rows

    def _find_start(self, position: int) -> _RoundStart:
        """Returns the last known start of a round at or before `position`."""
        earlier_starts = (start for start in self._starts if start.position <= position)
        return max(earlier_starts, key=lambda start: start.position, default=_RoundStart())

    def _generate_rounds(self, seed: int, first_start: _RoundStart) -> Iterator[_Round]:
        corpus = self._corpus
        units = corpus.get_units("train")
        position = first_start.position
        for epoch in itertools.count(first_start.epoch):
            unit_order = np.random.default_rng([seed, epoch]).permutation(len(units))
            reader = _EpochReader([units[index] for index in unit_order], first_start)
            while reader.has_texts:
                start = _RoundStart(position, epoch, reader.opened_count, tuple(reader.read_counts.items()))
                texts = corpus.split_filter.select_training_texts(reader.read_round())
                ids = encode_texts(self._layout.tokenizer, texts, corpus.has_documents)
                windows = Windows(MemoryArray(ids), self._layout, corpus.has_documents)
                if windows.row_count:
                    order = np.random.default_rng([seed, 0, position]).permutation(windows.row_count)
                    yield _Round(start, windows, order)
                    position += windows.row_count
            if position == first_start.position and not first_start.opened_count:
                raise UserError(f"{corpus.source.name} has no training text that is not also held out.")
            first_start = _RoundStart(position, epoch + 1)


def _prefetch_rounds(rounds: Iterator[_Round]) -> Iterator[_Round]:
    """Computes each round in a thread while the one before it is in use."""
    with concurrent.futures.ThreadPoolExecutor(1, "tokenizing") as pool:
        future = pool.submit(next, rounds)
        while True:
            current_round = future.result()
            future = pool.submit(next, rounds)
            yield current_round
