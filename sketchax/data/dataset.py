"""The base of all datasets, and the order of examples: shuffled epochs for training, and one pass for evaluation."""

import abc
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar

import numpy as np

from sketchax.data.batching.rows import Batch, gather_by_label
from sketchax.data.batching.shuffle import create_shuffle
from sketchax.data.sources.files import ErrorHandler, raise_error
from sketchax.data.token_store.digests import compute_array_digest
from sketchax.errors import UserError, check_choice, check_integer

MAX_BATCH_SIZE = 2**24

_MAX_HASHED_BYTES = 2**26
_MAX_HASHED_EXAMPLES = 2**16
_NARROWED_DTYPES = {np.dtype(np.int64): np.int32, np.dtype(np.float64): np.float32}


class Dataset:
    """Training and held-out examples.

    A subclass sets the sizes and defines `examples`. This class shuffles, resumes, splits among hosts and pads.

    Attributes:
        train_size: The number of examples in an epoch.
        eval_size: The number of examples in the "eval" split.
        test_size: The number of examples in the "test" split.
        on_split_error: Called with the message about an ambiguous or overlapping split. It raises a `UserError`.
    """

    train_size: int
    eval_size: int
    test_size: int = 0
    on_split_error: ErrorHandler = staticmethod(raise_error)

    may_change: ClassVar[dict[str, str]] = {
        "source": "path",
        "eval_source": "path",
        "held_out": "reading",
        "sequence_length": "reading",
        "field": "reading",
        "eval_tokens": "always",
    }

    _PADDING: ClassVar[int] = 0  # Fills the padding rows of every array except `weights`.
    _is_test_reserved = False  # Whether `reserve_test` took the test split from the eval split.

    def examples(self, split: str, indices: np.ndarray, seeds: np.ndarray) -> Batch:
        """Gathers examples. The result must depend on the arguments alone.

        Args:
            split: "train", "eval" or "test".
            indices: The examples' indices in that split.
            seeds: A uint64 for each example's random choices.

        Returns:
            Arrays with a row for each index. Without `weights`, every target has weight 1.
        """
        raise UserError(f"{type(self).__name__} must define examples(self, split, indices, seeds).")

    @functools.cached_property
    def description(self) -> str:
        """What the data is, and its size. Further lines say which files and fields were read."""
        held_out_count = self.eval_size + self.test_size
        return f"{type(self).__name__}: {self.train_size:,} examples for training and {held_out_count:,} held out"

    @functools.cached_property
    def fingerprint(self) -> str:
        """A hash by which a resume detects other data. By default, of up to 64 MiB of examples on each side."""
        for name in ("train_size", "eval_size"):
            check_integer(f"{type(self).__name__}.{name}", getattr(self, name), minimum=1)

        def gather_training_examples(indices: np.ndarray) -> Batch:
            return self._gather_train_batch(indices, indices.astype(np.uint64))

        digests = [
            _hash_examples(self.train_size, gather_training_examples),
            _hash_examples(self.eval_size + self.test_size, self._gather_eval_batch),
        ]
        return compute_array_digest(f"{digests}")

    @functools.cached_property
    def token_bytes(self) -> np.ndarray | None:
        """The number of UTF-8 bytes of each token id, if the targets are text. It gives bits per byte."""
        return None

    def train_batches(
        self, batch_size: int, seed: int, position: int = 0, rows: np.ndarray | None = None
    ) -> Iterator[Batch]:
        """Iterates over the training examples. An example depends on `seed` and its position, never on `batch_size`.

        Args:
            batch_size: The number of examples in a batch.
            seed: The seed of the order and of the examples' random choices.
            position: The number of examples to skip.
            rows: If given, only these rows of each batch are gathered.

        Returns:
            Endless batches, reshuffled each epoch.
        """
        rows = _resolve_rows(batch_size, rows)
        check_integer("seed", seed, minimum=0)
        check_integer("position", position, minimum=0)
        gather_examples = self._create_training_reader(seed)
        seed_offset = np.random.SeedSequence(seed).generate_state(1, np.uint64)

        def gather_batch(start: int) -> Batch:
            positions = start + rows
            return gather_examples(positions, seed_offset + positions.astype(np.uint64))

        return map(gather_batch, itertools.count(position, batch_size))

    def eval_batches(
        self, batch_size: int, limit: int | None = None, split: str = "eval", rows: np.ndarray | None = None
    ) -> Iterator[Batch]:
        """Iterates once over a held-out split.

        Args:
            batch_size: The number of examples in a batch.
            limit: If given, a fixed subset of this many examples is used, spread over the whole split.
            split: "eval" or "test". For one source of a mixture, "SPLIT/SOURCE".
            rows: If given, only these rows of each batch are gathered.

        Returns:
            The batches. The last is padded with rows of weight 0.
        """
        rows = _resolve_rows(batch_size, rows)
        split_indices = self._get_split_indices(split)
        count = len(split_indices)
        if limit is not None:
            check_integer("limit", limit, minimum=1)
            count = min(count, limit)
        # One random example from each equal interval: a fixed stride could alias with cyclic labels.
        edges = np.arange(count + 1) * len(split_indices) // count
        indices = split_indices.start + np.random.default_rng(0).integers(edges[:-1], edges[1:])

        def gather_batch(start: int) -> Batch:
            positions = start + rows
            filled_rows = np.flatnonzero(positions < count)
            if len(filled_rows) == len(rows):
                return self._gather_eval_batch(indices[positions])
            # A batch that is all padding gathers one example for its shapes.
            gathered_indices = indices[positions[filled_rows]] if len(filled_rows) else indices[:1]
            return self._pad_batch(self._gather_eval_batch(gathered_indices), filled_rows, len(rows))

        return map(gather_batch, range(0, count, batch_size))

    def get_source_fractions(self, split: str) -> dict[str, float]:
        """Returns the weight of each source of a mixture in a held-out `split`. It is empty for other data."""
        return {}

    def get_iterator_state(self, position: int) -> Any:
        """Returns the JSON values that a checkpoint should keep, so that a resume at `position` replays nothing."""
        return None

    def set_iterator_state(self, state: Any) -> None:
        """Takes a checkpoint's result of `get_iterator_state`. The batches are the same without it."""

    def reserve_test(self) -> None:
        """Makes the second half of the held-out examples the "test" split, unless there is one already."""
        if not self.test_size:
            self.eval_size, self.test_size = halve_held_out(self.eval_size, self.description)
            self._is_test_reserved = True

    def score_only(self, source: str, split: str | None = None) -> None:
        """Makes another source the whole "eval" split, with nothing to train on. Call it after `use_artifacts`.

        Args:
            source: The source to score.
            split: Which of its splits to take, if it has any. By default "eval", or else "test".
        """
        raise UserError(f"--data is for text and translation, not {type(self).__name__}. Try --gin.DATA.")

    def artifacts(self) -> dict[str, str]:
        """Returns, by file name, the text of whatever was fitted to the data. A run stores these."""
        return {}

    def use_artifacts(self, files: Mapping[str, str]) -> None:
        """Uses a run's stored `artifacts` in place of fitting or downloading. Call it before anything else."""

    def _get_split_indices(self, split: str) -> range:
        """Returns the indices that `_gather_eval_batch` takes for a held-out split."""
        check_choice("split", split, ["eval", "test"])
        if split == "eval":
            return range(self.eval_size)
        if not self.test_size:
            raise UserError(f"The data has no test split. {self.description}")
        return range(self.eval_size, self.eval_size + self.test_size)

    def _create_training_reader(self, seed: int) -> Callable[[np.ndarray, np.ndarray], Batch]:
        """Returns the function that gathers the training examples at some positions, given their seeds."""
        get_indices = create_shuffle(self.train_size, seed)
        return lambda positions, seeds: self._gather_train_batch(get_indices(positions), seeds)

    def _gather_train_batch(self, keys: np.ndarray, seeds: np.ndarray) -> Batch:
        """Gathers training examples. `seeds` holds a uint64 for each one's random choices."""
        return self._gather_examples("train", keys, seeds)

    def _gather_eval_batch(self, indices: np.ndarray) -> Batch:
        """Gathers held-out examples. The test split's indices follow the eval split's."""
        test_start = self.eval_size
        if self._is_test_reserved:
            test_start += self.test_size  # To `examples`, a reserved test split is still a part of "eval".

        def gather_split(is_test: int, split_indices: np.ndarray) -> Batch:
            split = "eval"
            if is_test:
                split = "test"
                split_indices = split_indices - test_start
            return self._gather_examples(split, split_indices, split_indices.astype(np.uint64))

        return gather_by_label(indices >= test_start, indices, gather_split)

    def _gather_examples(self, split: str, indices: np.ndarray, seeds: np.ndarray) -> Batch:
        """Calls `examples`, validates its arrays, narrows them to 32 bits and adds `weights`."""
        batch = {}
        for name, values in self.examples(split, indices, seeds).items():
            array = np.asarray(values)
            if array.shape[:1] != indices.shape or array.dtype.kind in "OSU":
                raise UserError(
                    f"{type(self).__name__}.examples must give numbers with a row for each of {len(indices)} indices, "
                    f"but {name!r} is {array.dtype} of shape {array.shape}."
                )
            batch[name] = array.astype(_NARROWED_DTYPES.get(array.dtype, array.dtype), copy=False)
        if "weights" in batch:
            weights = batch["weights"]
        elif "targets" in batch and batch["targets"].dtype.kind in "iu":
            weights = np.ones(batch["targets"].shape)
        else:
            weights = np.ones(len(indices))
        return batch | {"weights": weights.astype(np.float32)}

    def _pad_batch(self, batch: Batch, filled_rows: np.ndarray, row_count: int) -> Batch:
        """Returns a batch of `row_count` rows that has the first rows of `batch` at the indices `filled_rows`."""
        padded_batch = {}
        for name, array in batch.items():
            padded = np.zeros((row_count, *array.shape[1:]), array.dtype)  # Zeros take no memory until they are read.
            if self._PADDING and name != "weights":
                padded.fill(self._PADDING)
            padded[filled_rows] = array[: len(filled_rows)]
            padded_batch[name] = padded
        return padded_batch


class LazyDataset(Dataset, abc.ABC):
    """A dataset whose `_load` sets its attributes when the first is needed, so that checking a config reads nothing."""

    _is_loading = False

    @abc.abstractmethod
    def _load(self) -> None:
        """Reads the data, and sets the sizes, `description` and `fingerprint`."""

    @functools.cached_property
    def test_size(self) -> int:  # type: ignore[override]
        return self._get_loaded_attribute("test_size") or 0

    @functools.cached_property
    def description(self) -> str:
        return self._get_loaded_attribute("description")

    @functools.cached_property
    def fingerprint(self) -> str:
        return self._get_loaded_attribute("fingerprint")

    def _get_loaded_attribute(self, name: str) -> Any:
        _ = self.train_size  # The first read loads the data.
        return vars(self).get(name)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or self._is_loading or "fingerprint" in vars(self):
            raise AttributeError(name)
        self._is_loading = True
        try:
            self._load()
        finally:
            self._is_loading = False
        return getattr(self, name)


def halve_held_out(held_out_count: int, description: str) -> tuple[int, int]:
    """Returns the sizes of an eval and a test split of `held_out_count` examples. `description` is for the error."""
    if held_out_count < 2:
        raise UserError(f"Too few held-out examples to keep half of them for a test. {description}")
    test_size = held_out_count // 2
    return held_out_count - test_size, test_size


def _hash_examples(size: int, gather: Callable[[np.ndarray], Batch]) -> str:
    """Returns a digest of evenly spaced examples among `size`."""
    first_example = gather(np.zeros(1, np.int64))
    example_bytes = sum(array.nbytes for array in first_example.values())
    count = min(size, _MAX_HASHED_EXAMPLES, _MAX_HASHED_BYTES // example_bytes + 1)
    batch = gather(np.linspace(0, size - 1, count).astype(np.int64))
    return compute_array_digest(f"{size}", *batch.values())


def _resolve_rows(batch_size: int, rows: np.ndarray | None) -> np.ndarray:
    """Validates both arguments, and returns the indices of the rows to gather."""
    check_integer("batch_size", batch_size, minimum=1, maximum=MAX_BATCH_SIZE)
    if rows is None:
        return np.arange(batch_size)
    rows = np.asarray(rows, np.int64)
    if rows.ndim != 1 or not len(rows) or rows.min() < 0 or rows.max() >= batch_size:
        raise UserError(f"rows must list one or more indices into a batch of {batch_size}, not {rows}.")
    return rows
