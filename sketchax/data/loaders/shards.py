"""The loader of token shards, which reads them in place: those of `sketchax prepare`, llm.c and nanoGPT."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np

from sketchax import storage
from sketchax.data.batching.rows import GatherFunction, RowStream
from sketchax.data.batching.windows import RowLayout
from sketchax.data.loaders.base import LoadedDataset, TextLoader, load_windows
from sketchax.data.sources.files import read_chunks
from sketchax.data.sources.listing import SHARD_MANIFEST, SPLITS, list_source
from sketchax.data.sources.parts import ResolvedSource, SourceRequest
from sketchax.data.splitting import overlap
from sketchax.data.token_store import digests, shard_format
from sketchax.data.token_store.arrays import FileArray, Shard
from sketchax.data.tokenizers.tokenizer import TOKENIZER_FILES, IdTokenizer, Tokenizer, load_tokenizer
from sketchax.data.tokenizers.vocabularies import Published, Vocabulary
from sketchax.errors import UserError
from sketchax.storage import File

_HEAD_BYTES = 2**14
_MAX_VOCAB_SIZE = 2**21
_MAX_SAMPLED_SHARDS = 16
_PROBE_TOKENS = 2**7  # A much shorter sequence of a small vocabulary's ids recurs by chance.


class ShardLoader(TextLoader):
    """Files of token ids. A directory that `sketchax prepare` wrote also has their tokenizer and a manifest."""

    def __init__(self, source: ResolvedSource, request: SourceRequest) -> None:
        super().__init__(source, request)
        self._files = [part.files[0] for part in source.parts]
        self._prepared_files = source.listing.files
        if SHARD_MANIFEST not in self._prepared_files:
            self._prepared_files = _list_prepared_directory(self._files[0])
        self._manifest: dict[str, Any] = {}
        if self._prepared_files:
            self._manifest = shard_format.read_manifest(self._prepared_files[SHARD_MANIFEST])
            if not self._manifest["complete"]:
                raise UserError(f"{source.name} is not complete. Run the same `sketchax prepare` again to finish it.")
            self.has_documents = self._manifest["has_documents"]

    def sample_training_text(self) -> NoReturn:
        raise UserError(
            f"{self.source.name} holds token ids, so no tokenizer can be chosen for it. Set Text.tokenizer = "
            "@Published() to the one that made them, or leave it None to train on the ids alone."
        )

    def create_tokenizer(self, vocabulary: Vocabulary | None) -> Tokenizer:
        """Finds the tokenizer that made the shards.

        Args:
            vocabulary: The user's choice, if any.

        Returns:
            The published or the stored tokenizer, or an `IdTokenizer` if neither is known.

        Raises:
            UserError: `vocabulary` cannot have made the shards.
        """
        if isinstance(vocabulary, Published):
            return vocabulary.build(self.sample_training_text)
        if self._manifest:
            stored_vocabulary = self._manifest["vocabulary"]
            if vocabulary and repr(vocabulary) != stored_vocabulary:
                raise UserError(
                    f"{self.source.name} was prepared with {stored_vocabulary}, not {vocabulary}. "
                    "Set Text.tokenizer = None."
                )
            return self._stored_tokenizer
        if vocabulary:
            self.sample_training_text()
        vocab_size = self._infer_vocab_size()
        if vocab_size > _MAX_VOCAB_SIZE:
            raise UserError(f"{self.source.name} does not look like token ids: it has values over {_MAX_VOCAB_SIZE:,}.")
        return IdTokenizer(vocab_size)

    def load(self, layout: RowLayout) -> LoadedDataset:
        name = self.source.name
        self._tokenizer = layout.tokenizer
        if not self._manifest:
            layout = dataclasses.replace(layout, bos_first=False)
        elif self._tokenizer.digest != self._stored_tokenizer.digest:
            raise UserError(f"{name} was prepared with another tokenizer: {self._manifest['vocabulary']}.")
        if len({shard.dtype for shard in self._shards.values()}) > 1:
            raise UserError(f"{name} has shards with ids of different widths, so of different tokenizers.")

        shards_by_split = self._split_shards()
        lines = self._check_splits(shards_by_split)
        if isinstance(self._tokenizer, IdTokenizer):
            lines.append(f"tokenizer: none, so samples are ids (below {self._tokenizer.eos:,})")
        self._tokens_by_split = {}
        extents = []
        for split, shards in shards_by_split.items():
            extents.append([[shard.offset, shard.count] for shard in shards])
            if shards or split != "test":
                self._tokens_by_split[split] = FileArray(shards, self._tokenizer.vocab_size)

        digest = digests.compute_digest(self._compute_file_digests(), extents)
        training_tokens = None if self.request.scoring else self._tokens_by_split["train"]
        held_out_tokens = [tokens for split, tokens in self._tokens_by_split.items() if split != "train"]
        loaded = load_windows(name, digest, training_tokens, held_out_tokens, layout, self.has_documents)
        stream = _WriteStampedStream(loaded.stream, name, self._files, digests.compute_write_stamp(self._files))
        return dataclasses.replace(loaded, train=stream).add_description_lines(lines)

    def sample_held_out_passages(self) -> dict[str, list[bytes]]:
        splits = [split for split in self._tokens_by_split if split != "train"]
        return {split: self._decode_spans(split, max_span_count=2**10, span_length=2**8) for split in splits}

    def read_training_text(self) -> list[bytes]:
        return self._training_sample

    @functools.cached_property
    def _training_sample(self) -> list[bytes]:
        return self._decode_spans("train", max_span_count=2**5, span_length=2**16)

    @functools.cached_property
    def _can_read_whole(self) -> bool:
        if not all(map(storage.is_cheap_to_read, self._files)):
            return False
        return sum(map(storage.get_file_size, self._files)) <= digests.MAX_FULL_READ_BYTES

    @functools.cached_property
    def _stored_tokenizer(self) -> Tokenizer:
        names = [name for name in TOKENIZER_FILES if name in self._prepared_files]
        contents = {name: "".join(read_chunks(self._prepared_files[name])) for name in names}
        return load_tokenizer(contents, self.source.name)

    @functools.cached_property
    def _heads(self) -> dict[File, bytes]:
        """The first bytes of each file."""
        stops = [min(storage.get_file_size(file), _HEAD_BYTES) for file in self._files]
        heads = storage.read_ranges(self._files, [0] * len(stops), stops)
        return dict(zip(self._files, heads, strict=True))

    @functools.cached_property
    def _head_ids(self) -> dict[File, np.ndarray]:
        """The first ids of each file."""
        return {file: shard.decode_ids(self._heads[file][shard.offset :]) for file, shard in self._shards.items()}

    @functools.cached_property
    def _shards(self) -> dict[File, Shard]:
        if self._manifest:
            return self._verify_prepared_shards()
        dtype_name = self.source.listing.options.get("dtype")
        return {file: shard_format.parse_shard(file, self._heads[file], dtype_name) for file in self._files}

    def _verify_prepared_shards(self) -> dict[File, Shard]:
        """Returns the manifest's shards, after comparing their sizes and, where that is cheap, their checksums."""
        dtype = np.dtype(self._manifest["dtype"])
        used_files = set(self._files)

        def is_unchanged(file: File, token_count: int, checksum: str) -> bool:
            if storage.get_file_size(file) != shard_format.HEADER_BYTES + token_count * dtype.itemsize:
                return False
            if storage.get_stored_checksum(file) is not None or (self._can_read_whole and file in used_files):
                return storage.compute_checksum(file) == checksum
            return True

        shards = {}
        for name, (token_count, checksum) in self._manifest["shards"].items():
            file = self._prepared_files.get(name)
            if not file or not is_unchanged(file, token_count, checksum):
                raise UserError(f"{self.source.name}: {name} is missing or has changed. Prepare a new directory.")
            shards[file] = Shard(file, shard_format.HEADER_BYTES, token_count, dtype)
        for file in self._files:
            if file not in shards:
                raise UserError(f"{file} is not one of the shards that were prepared in its directory.")
        return shards

    def _infer_vocab_size(self) -> int:
        if self._can_read_whole:
            blocks = (ids for shard in self._shards.values() for ids in shard.read_blocks())
            return 1 + max((int(ids.max()) for ids in blocks), default=0)
        max_id = max(int(ids.max(initial=0)) for ids in self._head_ids.values())
        default_size = shard_format.get_default_vocab_size(self._shards[self._files[0]].dtype)
        if max_id < default_size:
            return default_size
        return 1 << max_id.bit_length()

    def _split_shards(self) -> dict[str, list[Shard]]:
        """Returns the shards of each split. Ids have no texts to hash, so with no eval file the end is held out."""
        shards_by_split = {split: [self._shards[file] for file in self.source.get_files(split)] for split in SPLITS}
        if shards_by_split["eval"]:
            return shards_by_split
        token_count = sum(shard.count for shard in shards_by_split["train"])
        remaining_training_count = token_count - int(token_count * self.request.held_out)
        training_shards = []
        for shard in shards_by_split["train"]:
            training_shards.append(shard.slice_ids(0, remaining_training_count))
            shards_by_split["eval"].append(shard.slice_ids(remaining_training_count, shard.count))
            remaining_training_count -= shard.count
        return shards_by_split | {"train": training_shards}

    def _check_splits(self, shards_by_split: dict[str, list[Shard]]) -> list[str]:
        """Checks the overlap, unless `prepare` has done so. Returns the lines that describe the splits."""
        source = self.source
        lines = source.describe_splits(self.request.held_out)
        if self._manifest:
            lines = [line for line in lines if not line.startswith("not read")]
            return [*lines, f"prepared from: {'; '.join(self._manifest['origins'])}"]
        if self.request.scoring:
            return lines
        fractions = {}
        for split in ("eval", "test"):
            if shards_by_split[split]:
                fractions[split] = self._measure_id_overlap(shards_by_split[split], shards_by_split["train"])
        return lines + overlap.check_overlap(source.name, fractions, source.listing.options, self.request.on_error)

    def _measure_id_overlap(self, held_out_shards: Sequence[Shard], training_shards: Sequence[Shard]) -> float:
        """Searches all training ids for held-out ones if they are few, and otherwise the start of each shard."""
        held_out_shards = [shard for shard in held_out_shards if shard.count]
        training_shards = [shard for shard in training_shards if shard.count]
        if not held_out_shards:
            return 0.0
        if self._can_read_whole:
            training_blocks = (ids for shard in training_shards for ids in shard.read_blocks())
        else:
            held_out_shards = [shard.slice_ids(0, _HEAD_BYTES // 8) for shard in held_out_shards[:_MAX_SAMPLED_SHARDS]]
            training_blocks = (self._head_ids[shard.file][: shard.count] for shard in training_shards)
        ids = np.concatenate([shard.read_ids() for shard in held_out_shards])
        starts = overlap.compute_probe_positions(len(ids))
        passages = [_hash_ids_to_bytes(ids[start : start + _PROBE_TOKENS]) for start in starts]
        return overlap.measure_substring_overlap(passages, map(_hash_ids_to_bytes, training_blocks))

    def _compute_file_digests(self) -> list[str]:
        if not self._manifest:
            return digests.compute_sampled_digests(self._files)
        checksums = [self._manifest["shards"][file.name][1] for file in self._files]
        return [*checksums, str(self.has_documents)]

    def _decode_spans(self, split: str, max_span_count: int, span_length: int) -> list[bytes]:
        """Returns the text of evenly spaced spans of a split's tokens, which cover them all if they are few."""
        tokens = self._tokens_by_split[split]
        if not len(tokens):
            return []
        stride = max(span_length, -(-len(tokens) // max_span_count))
        starts = np.arange(0, len(tokens), stride)
        lengths = np.minimum(span_length, len(tokens) - starts)
        spans = np.split(tokens.read_spans(starts, lengths), np.cumsum(lengths)[:-1])
        return [self._tokenizer.decode(ids).encode() for ids in spans]


@dataclasses.dataclass(frozen=True)
class _WriteStampedStream(RowStream):
    """A stream whose iterator state detects writes to its files."""

    stream: RowStream
    source_name: str
    files: Sequence[File]
    write_stamp: list[str] | None

    def create_reader(self, seed: int) -> GatherFunction:
        return self.stream.create_reader(seed)

    def get_iterator_state(self, position: int) -> Any:
        if self.write_stamp is None:
            return None
        return {"stamp": self.write_stamp}

    def set_iterator_state(self, state: Any) -> None:
        if isinstance(state, dict):
            digests.check_write_stamp(self.source_name, self.files, self.write_stamp, state.get("stamp"))


def _list_prepared_directory(shard_file: File) -> dict[str, File]:
    """Returns the files beside a shard that `sketchax prepare` wrote, so that a glob too gets its tokenizer."""
    directory = storage.get_parent_directory(shard_file)
    with storage.wrap_storage_errors(f"Cannot read {directory}"):
        is_prepared = (directory / SHARD_MANIFEST).exists()
    if not is_prepared:
        return {}
    return list_source(str(directory)).files


def _hash_ids_to_bytes(ids: np.ndarray) -> bytes:
    """Returns one byte of a hash for each id."""
    bits = ids.astype(np.uint32) * np.uint32(0x9E3779B1)
    bits ^= bits >> 15
    bits *= np.uint32(0x85EBCA6B)
    return (bits >> 24).astype(np.uint8).tobytes()
