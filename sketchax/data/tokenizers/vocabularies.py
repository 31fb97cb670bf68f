"""The ways to get a tokenizer: bytes, subwords trained on the data, or a published one."""

import abc
import dataclasses
import itertools
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, final

import numpy as np

from sketchax.data.sources.files import Source, parse_local_source, read_chunks
from sketchax.data.sources.hub import ModelRepository
from sketchax.data.token_store.cache import CachedArray, CacheEntry, load_or_build
from sketchax.data.tokenizers.auto_tokenizer import OPTIONAL_FILES, resolve_tokenizer_files
from sketchax.data.tokenizers.tokenizer import (
    SPECIAL_TOKENS,
    ByteTokenizer,
    Tokenizer,
    create_tokenizer_files,
    load_tokenizer,
)
from sketchax.errors import UserError, check_integer
from sketchax.utils import extras

_MAX_SAMPLE_BYTES = 2**23
_PASSAGE_BYTES = 2**10
_EDGE_BLOCK_SIZE = 2**20
_DEFINITION_FILE = "tokenizer.json"
_SKETCHAX_FILES = ("sketchax_data.json", "sketchax_shards.json")  # Beside the tokenizer of a run, or of token shards.


class TrainingSample(NamedTuple):
    """Training text to fit a tokenizer to.

    Attributes:
        digest: A hash that determines the text.
        passages: Reads the text.
    """

    digest: str
    passages: Callable[[], Iterable[str]]


class Vocabulary(abc.ABC):
    """The choice of a tokenizer. It reads nothing until `build` is called."""

    @abc.abstractmethod
    def build(self, sample: Callable[[], TrainingSample]) -> Tokenizer:
        """Creates the tokenizer.

        Args:
            sample: Returns training text. It is called only if the tokenizer is fitted to the data.

        Returns:
            The tokenizer.
        """


@final
@dataclasses.dataclass(frozen=True)
class Bytes(Vocabulary):
    """The 256 byte values."""

    def build(self, sample: Callable[[], TrainingSample]) -> Tokenizer:
        return ByteTokenizer()


@final
@dataclasses.dataclass(frozen=True)
class Subwords(Vocabulary):
    """Lossless byte-level BPE, trained on up to 8 MiB of evenly spaced passages of the training text.

    Args:
        vocab_size: The maximum number of ids, including the 256 bytes and 3 special ids. A small text may give fewer.
    """

    vocab_size: int = 8000

    def __post_init__(self) -> None:
        check_integer("vocab_size", self.vocab_size, minimum=256 + len(SPECIAL_TOKENS), maximum=2**20)

    def build(self, sample: Callable[[], TrainingSample]) -> Tokenizer:
        tokenizers = extras.import_optional("tokenizers")
        digest, read_passages = sample()

        def train_tokenizer(_: Path) -> dict[str, Any]:
            library = tokenizers.Tokenizer(tokenizers.models.BPE())
            library.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
            library.decoder = tokenizers.decoders.ByteLevel()
            trainer = tokenizers.trainers.BpeTrainer(
                vocab_size=self.vocab_size,
                special_tokens=list(SPECIAL_TOKENS.values()),
                initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
                show_progress=False,
            )
            library.train_from_iterator(read_passages(), trainer)
            return create_tokenizer_files(library.to_str())

        entry = load_or_build("subwords", [digest, int(self.vocab_size)], train_tokenizer)
        return load_tokenizer(entry.info, "Subwords")


@final
@dataclasses.dataclass(frozen=True)
class Published(Vocabulary):
    """An existing tokenizer, with the ids that `transformers` gives. That of a run or of token shards keeps its ids.

    Args:
        name_or_folder: A tokenizer.json, a directory that has one, a run's directory, or OWNER/MODEL on the
            Hugging Face hub.
    """

    name_or_folder: Source

    def __post_init__(self) -> None:
        if not isinstance(self.name_or_folder, str | os.PathLike) or not str(self.name_or_folder):
            raise UserError(f"name_or_folder must be a path or a hub name, not {self.name_or_folder!r}.")

    def build(self, sample: Callable[[], TrainingSample]) -> Tokenizer:
        name = str(self.name_or_folder)
        path = parse_local_source(self.name_or_folder)
        if not path.exists():
            return load_tokenizer(resolve_tokenizer_files(_fetch_hub_files(name), name), name)

        definition_path = _find_definition_file(path)
        directory = definition_path.parent
        paths = {file_name: directory / file_name for file_name in OPTIONAL_FILES}
        files = _read_existing_files(paths | {_DEFINITION_FILE: definition_path})
        is_from_sketchax = any((directory / file_name).exists() for file_name in _SKETCHAX_FILES)
        # `transformers` would not load a file with another name, so there are no ids of its own to match.
        if _DEFINITION_FILE in files and definition_path.name == _DEFINITION_FILE and not is_from_sketchax:
            files = resolve_tokenizer_files(files, name)
        return load_tokenizer(files, name)


def sample_corpus(entry: CacheEntry) -> TrainingSample:
    """Returns the sample of the training text of a corpus, whose cache entry is `entry`."""

    def read_passages() -> Iterator[str]:
        has_examples = "train" in entry.info
        return _read_spaced_passages(entry["train"], entry["train_edges"] if has_examples else None)

    return TrainingSample(entry.digest, read_passages)


def _read_spaced_passages(text: CachedArray, edges: CachedArray | None) -> Iterator[str]:
    """Yields evenly spaced passages of `text`, split at the `edges` between its documents or sentences."""
    passage_count = math.ceil(min(len(text), _MAX_SAMPLE_BYTES) / _PASSAGE_BYTES)
    stride = max(len(text) // max(passage_count, 1), _PASSAGE_BYTES)
    edge_blocks = [np.zeros(0, np.int64)]
    if edges is not None:
        for start in range(0, len(edges), _EDGE_BLOCK_SIZE):
            block = edges.read(start, start + _EDGE_BLOCK_SIZE)
            edge_blocks.append(block[block % stride < _PASSAGE_BYTES])
    sampled_edges = np.concatenate(edge_blocks)
    for start in range(0, passage_count * stride, stride):
        passage = text.read_bytes(start, start + _PASSAGE_BYTES)
        first_edge, end_edge = np.searchsorted(sampled_edges, [start, start + _PASSAGE_BYTES])
        offsets = (sampled_edges[first_edge:end_edge] - start).tolist()
        for piece_start, piece_end in itertools.pairwise([0, *offsets, len(passage)]):
            yield passage[piece_start:piece_end].decode(errors="ignore")


def _find_definition_file(path: Path) -> Path:
    if path.is_file():
        return path
    if (path / _DEFINITION_FILE).exists():
        return path / _DEFINITION_FILE
    return path / "artifacts" / _DEFINITION_FILE


def _fetch_hub_files(name: str) -> dict[str, str]:
    # `Pretrained` expects generation_config.json in a cache that has config.json.
    repository = ModelRepository(name, _DEFINITION_FILE, optional=("generation_config.json", *OPTIONAL_FILES))
    paths = {file_name: repository.find_optional_file(file_name) for file_name in OPTIONAL_FILES}
    return _read_existing_files(paths | {_DEFINITION_FILE: repository.main_path})


def _read_existing_files(paths: Mapping[str, Path | None]) -> dict[str, str]:
    return {name: "".join(read_chunks(path)) for name, path in paths.items() if path and path.is_file()}
