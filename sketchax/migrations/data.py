"""Opening the data of a stored run, even if a new run would read or split it in another way."""

import contextlib
import dataclasses
from collections.abc import Callable

from sketchax.data import Dataset, WordPairs
from sketchax.data.loaders.base import LoadedDataset
from sketchax.data.resolve import resolve_text_source
from sketchax.data.sources.files import Source, raise_error
from sketchax.data.sources.listing import Listing, list_local_files
from sketchax.data.sources.parts import PLAIN_TEXT, ResolvedSource, SourcePart, SourceRequest
from sketchax.data.text import TextDataset
from sketchax.data.tokenized import LoadPolicy, TokenizedDataset
from sketchax.data.word_pairs import WordIndex
from sketchax.errors import UserError
from sketchax.migrations.chat import migrate_chat, replay_loader


def migrate_dataset(dataset: Dataset) -> None:
    """Adapts `dataset` to the formats of a stored run, so that the run can resume. Call it after `use_artifacts`."""
    migrate_chat(dataset)


def open_for_reading(dataset: Dataset, fingerprint: str) -> None:
    """Lets a stored run be scored, sampled and exported, even if its split is an error for a run that trains.

    It reads no data. Call it after `use_artifacts`, in place of `migrate_dataset`.

    Args:
        dataset: The dataset that the run's config describes.
        fingerprint: The fingerprint of the data that the run was trained on.
    """
    migrate_dataset(dataset)
    if isinstance(dataset, TokenizedDataset):
        policy = _StoredRunPolicy(dataset, fingerprint)
        dataset.load_policy = policy
        dataset.on_split_error = policy.handle_error
    elif isinstance(dataset, WordPairs):
        _match_stored_words(dataset, fingerprint)
    else:
        dataset.on_split_error = _ignore_error  # The description still reports any overlap.


class _StoredRunPolicy(LoadPolicy):
    """Reports errors in the split in the description, if the run is of format 1 or the data is exactly its own."""

    def __init__(self, dataset: TokenizedDataset, fingerprint: str) -> None:
        self._dataset = dataset
        self._fingerprint = fingerprint
        self._record = dataset.stored_record
        self._is_format_1 = self._record is not None and self._record.format == 1  # It had no checks of the split.
        self._tolerates_errors = self._is_format_1
        self._errors: list[str] = []

    def adapt_request(self, request: SourceRequest) -> SourceRequest:
        if self._record and self._is_format_1 and not self._record.has_conversations:
            # The source is read as the kind of text that the run was trained on. An empty field means plain text.
            field = request.field if self._record.has_documents else ""
            request = dataclasses.replace(request, field=field, is_conversation=lambda fields: False)
        return request

    def load(self, load_sources: Callable[[], LoadedDataset]) -> LoadedDataset:
        loaded = self._load_as_trained() or load_sources()
        summaries = dict.fromkeys(message.partition(". By their names")[0] for message in self._errors)
        notes = [f"This run's split would be refused today. {summary}" for summary in summaries]
        return dataclasses.replace(loaded, description="\n".join([loaded.description, *notes]))

    def _load_as_trained(self) -> LoadedDataset | None:
        """Returns the rows of the loaders that the run used, if they have its fingerprint."""
        dataset = self._dataset
        if not isinstance(dataset, TextDataset):
            return None
        loaders = [replay_loader(loader) for loader in dataset.loaders]
        error_count = len(self._errors)
        self._tolerates_errors = True
        with contextlib.suppress(UserError):
            loaded = dataset.run_loaders(loaders)
            if dataset.compute_fingerprint(loaded) == self._fingerprint:
                return loaded
        self._tolerates_errors = self._is_format_1
        del self._errors[error_count:]
        return None

    def handle_error(self, message: str) -> None:
        if not self._tolerates_errors:
            raise_error(message)
        self._errors.append(message)


def _match_stored_words(dataset: WordPairs, fingerprint: str) -> None:
    """The rows of a run's tables are the words of its own split, even of one that ignored the files' names."""
    load_current_index = dataset.load_index

    def load_stored_index(location: Source | None, request: SourceRequest) -> WordIndex:
        tolerant_request = dataclasses.replace(request, on_error=_ignore_error)
        for resolve_source in (resolve_text_source, _resolve_every_file):
            with contextlib.suppress(UserError):
                index = dataset.build_index(resolve_source(location, tolerant_request), tolerant_request)
                if index.fingerprint == fingerprint:
                    return index
        return load_current_index(location, request)

    dataset.load_index = load_stored_index


def _resolve_every_file(location: Source | None, request: SourceRequest) -> ResolvedSource:
    """Resolves a source as release 0.1.0 did: every file is plain text for training."""
    name = str(location)
    parts = [SourcePart("train", [file], PLAIN_TEXT, list) for file in list_local_files(location or "")]
    origins = {"train": "every file, as when the run began"}
    return ResolvedSource(name, PLAIN_TEXT, parts, origins, Listing(name, {}, {}))


def _ignore_error(message: str) -> None:
    """The `ErrorHandler` that continues."""
