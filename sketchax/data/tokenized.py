"""The base of the datasets whose examples are rows of tokens."""

import abc
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from sketchax.data.batching.rows import Batch
from sketchax.data.dataset import Dataset, halve_held_out
from sketchax.data.loaders.base import LoadedDataset
from sketchax.data.record import RECORD_FILE, DataRecord, ReadingRules
from sketchax.data.sources.parts import SourceRequest
from sketchax.data.splitting.corpus import check_held_out
from sketchax.data.token_store.digests import compute_digest
from sketchax.data.tokenizers.tokenizer import Tokenizer, load_tokenizer
from sketchax.data.tokenizers.vocabularies import Vocabulary
from sketchax.errors import UserError, check_integer

MAX_SEQUENCE_LENGTH = 2**21
MAX_BATCH_TOKENS = 2**26  # On one host.


class LoadPolicy:
    """How a run that trains loads its own data. `sketchax.migrations` replaces it to score or sample a stored run."""

    def adapt_request(self, request: SourceRequest) -> SourceRequest:
        """Returns the request with which the dataset's sources are resolved."""
        return request

    def load(self, load_sources: Callable[[], LoadedDataset]) -> LoadedDataset:
        """Returns the dataset's rows, given its own way to load them."""
        return load_sources()


class TokenizedDataset(Dataset, abc.ABC):
    """Text under a tokenizer. It reads no data until something needs it.

    Attributes:
        sequence_length: The tokens in a row.
        vocabulary: The user's choice of tokenizer.
        stored_record: The record among the artifacts that `use_artifacts` was given.
        load_policy: How its own sources are loaded. It does not apply after `score_only`.
    """

    def __init__(self, sequence_length: int, held_out: float, tokenizer: Vocabulary | None) -> None:
        check_integer("sequence_length", sequence_length, minimum=1, maximum=MAX_SEQUENCE_LENGTH)
        check_held_out(held_out)
        if not isinstance(tokenizer, Vocabulary | None):
            raise UserError(
                f"tokenizer must be Bytes(), Subwords() or Published(), such as @Subwords() in gin, not {tokenizer!r}."
            )
        self.sequence_length = int(sequence_length)
        self.vocabulary = tokenizer
        self.stored_record: DataRecord | None = None
        self.load_policy = LoadPolicy()
        self._held_out = held_out
        self._scored_source: str | None = None
        self._scored_split: str | None = None
        self._iterator_state: Any = None

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        """The stored run's tokenizer, or else a new one."""
        return self._create_tokenizer()

    @property
    def vocab_size(self) -> int:
        """The number of token ids."""
        return self.tokenizer.vocab_size

    @functools.cached_property
    def has_documents(self) -> bool:
        """Whether examples are separate texts between `bos` and `eos`, and not windows on a stream."""
        return True

    # The base's attributes, made lazy. mypy takes a cached property to be read-only, which it is not.
    @functools.cached_property
    def description(self) -> str:
        return self._loaded.description

    @functools.cached_property
    def fingerprint(self) -> str:
        return self.compute_fingerprint(self._loaded)

    @functools.cached_property
    def train_size(self) -> int:  # type: ignore[override]
        return self._loaded.sizes[0]

    @functools.cached_property
    def eval_size(self) -> int:  # type: ignore[override]
        return self._get_held_out_sizes(self._loaded)[0]

    @functools.cached_property
    def test_size(self) -> int:  # type: ignore[override]
        return self._get_held_out_sizes(self._loaded)[1]

    def train_batches(
        self, batch_size: int, seed: int, position: int = 0, rows: np.ndarray | None = None
    ) -> Iterator[Batch]:
        self._check_batch_tokens(batch_size, rows)
        return super().train_batches(batch_size, seed, position, rows)

    def eval_batches(
        self, batch_size: int, limit: int | None = None, split: str = "eval", rows: np.ndarray | None = None
    ) -> Iterator[Batch]:
        max_example_count = batch_size
        if isinstance(limit, int) and limit > 0:
            max_example_count = min(batch_size, limit)
        self._check_batch_tokens(max_example_count, rows)
        return super().eval_batches(batch_size, limit, split, rows)

    def get_source_fractions(self, split: str) -> dict[str, float]:
        components = self._loaded.components.get(split, {})
        return {name: component.fraction for name, component in components.items()}

    def get_iterator_state(self, position: int) -> Any:
        return self._loaded.stream.get_iterator_state(position)

    def set_iterator_state(self, state: Any) -> None:
        self._iterator_state = state
        if state and self._is_loaded:
            self._loaded.stream.set_iterator_state(state)

    def reserve_test(self) -> None:
        if not self._is_test_reserved and self._is_loaded and self._loaded.components:
            del self._loaded  # A mixture is loaded again, since it halves each source.
        self._is_test_reserved = True
        for name in ("eval_size", "test_size"):
            vars(self).pop(name, None)

    def score_only(self, source: str, split: str | None = None) -> None:
        self._scored_source = source
        self._scored_split = split

    def artifacts(self) -> dict[str, str]:
        return self.tokenizer.files | {RECORD_FILE: self._create_record().to_json()}

    def use_artifacts(self, files: Mapping[str, str]) -> None:
        self.tokenizer = load_tokenizer(files, "the run's artifacts directory")
        if RECORD_FILE in files:
            self.stored_record = DataRecord.from_json(files[RECORD_FILE])

    def compute_fingerprint(self, loaded: LoadedDataset) -> str:
        """Returns the fingerprint that this dataset has with the rows `loaded`."""
        return compute_digest(self._get_fingerprint_options(), self.tokenizer.digest, loaded.digest)[:16]

    @property
    def _is_loaded(self) -> bool:
        return "_loaded" in vars(self)

    @property
    def _is_scoring(self) -> bool:
        return self._scored_source is not None

    @property
    def _rules(self) -> ReadingRules:
        return (self.stored_record or DataRecord()).rules

    @functools.cached_property
    def _loaded(self) -> LoadedDataset:
        policy = LoadPolicy() if self._is_scoring else self.load_policy
        loaded = policy.load(self._load)
        if self._iterator_state:
            loaded.stream.set_iterator_state(self._iterator_state)
        return loaded

    def _create_request(self, **options: Any) -> SourceRequest:
        """Returns the request for the source of `score_only`, or else for the dataset's own."""
        if self._is_scoring:
            return SourceRequest(self._held_out, scoring=True, split=self._scored_split, **options)
        request = SourceRequest(self._held_out, on_error=self._report_split_error, **options)
        return self.load_policy.adapt_request(request)

    def _report_split_error(self, message: str) -> None:
        self.on_split_error(message)  # Looked up on each call, since it may be replaced after a request is made.

    def _create_record(self) -> DataRecord:
        record_format = (self.stored_record or DataRecord()).format
        return DataRecord(record_format, self.has_documents)

    def _check_batch_tokens(self, batch_size: int, rows: np.ndarray | None) -> None:
        check_integer("batch_size", batch_size, minimum=1)
        row_count = batch_size
        if rows is not None:
            row_count = min(batch_size, np.size(rows))
        check_integer("The number of tokens in a host's batch", row_count * self.sequence_length, 0, MAX_BATCH_TOKENS)

    def _get_held_out_sizes(self, loaded: LoadedDataset) -> tuple[int, int]:
        _, eval_size, test_size = loaded.sizes
        if self._is_test_reserved and not test_size and not self._is_scoring:
            return halve_held_out(eval_size, loaded.description)
        return eval_size, test_size

    def _get_split_indices(self, split: str) -> range:
        base_split, _, source_name = split.partition("/")
        components = self._loaded.components.get(base_split, {})
        if source_name in components:
            return components[source_name].indices
        return super()._get_split_indices(split)

    def _get_fingerprint_options(self) -> list[object]:
        """Returns the options that change the examples but not the stored rows."""
        return [type(self).__name__, self.sequence_length]

    def _create_training_reader(self, seed: int) -> Callable[[np.ndarray, np.ndarray], Batch]:
        gather_rows = self._loaded.stream.create_reader(seed)
        return lambda positions, seeds: self._create_batch(gather_rows(positions), seeds)

    def _gather_eval_batch(self, indices: np.ndarray) -> Batch:
        return self._create_batch(self._loaded.held.gather_rows(indices), indices.astype(np.uint64))

    @abc.abstractmethod
    def _create_tokenizer(self) -> Tokenizer:
        """Returns the tokenizer of a new run."""

    @abc.abstractmethod
    def _load(self) -> LoadedDataset:
        """Reads the data."""

    @abc.abstractmethod
    def _create_batch(self, rows: list[Batch], seeds: np.ndarray) -> Batch:
        """Makes a batch of the rows of each of an example's texts."""
