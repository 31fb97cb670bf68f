"""From split text to flat arrays of token ids, in memory or in the cache."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from sketchax.data.iteration import batch_by_size
from sketchax.data.splitting.corpus import PARTITIONS, Corpus, read_text_blocks
from sketchax.data.splitting.plain_text import read_blocks
from sketchax.data.token_store.cache import CacheEntry, create_array_file, load_or_build
from sketchax.data.tokenizers.tokenizer import ByteTokenizer, Tokenizer

_BLOCK_BYTES = 2**20


def encode_texts(tokenizer: Tokenizer, texts: Iterable[str], has_documents: bool) -> np.ndarray:
    """Tokenizes texts in memory.

    Args:
        tokenizer: The tokenizer.
        texts: Documents, or consecutive passages of plain text.
        has_documents: Whether each text goes between `bos` and `eos`.

    Returns:
        The concatenated ids.
    """
    blocks = batch_by_size(map(str.encode, texts), len, _BLOCK_BYTES)
    pieces: Iterable[np.ndarray]
    if has_documents:
        pieces = (_encode_documents(tokenizer, block)[0] for block in blocks)
    else:
        pieces = tokenizer.encode_stream(map(b"".join, blocks))
    dtype = _get_id_dtype(tokenizer)
    arrays = [ids.astype(dtype, copy=False) for ids in pieces]
    return np.concatenate([np.zeros(0, dtype), *arrays])


def tokenize_plain_text(corpus: Corpus, tokenizer: Tokenizer) -> CacheEntry:
    """Returns the cached token arrays "train" and "held" of a plain text `corpus`."""
    if isinstance(tokenizer, ByteTokenizer):
        return corpus.entry

    def read_with_progress(partition: str, update_progress: Callable[[int], object]) -> Iterator[bytes]:
        for block in read_blocks(corpus.entry[partition]):
            yield block
            update_progress(len(block))

    def build_entry(directory: Path) -> dict[str, Any]:
        dtype = _get_id_dtype(tokenizer)
        with _show_progress(corpus) as update_progress:
            for partition in PARTITIONS:
                with create_array_file(directory, partition, dtype) as token_file:
                    for ids in tokenizer.encode_stream(read_with_progress(partition, update_progress)):
                        token_file.write(ids.astype(dtype).data)
        return {}

    return load_or_build("stream", [corpus.entry.digest, tokenizer.digest], build_entry)


def tokenize_examples(corpus: Corpus, tokenizer: Tokenizer) -> CacheEntry:
    """Returns the cached token arrays and edges of a `corpus` of examples, each text between `bos` and `eos`."""

    def write_partition(directory: Path, partition: str, update_progress: Callable[[int], object]) -> None:
        with (
            create_array_file(directory, partition, _get_id_dtype(tokenizer)) as token_file,
            create_array_file(directory, f"{partition}_edges", np.int64) as edge_file,
        ):
            edge_file.write(np.zeros(1, np.int64).data)
            token_count = 0
            for texts in read_text_blocks(corpus.entry[partition], corpus.entry[f"{partition}_edges"]):
                ids, lengths = _encode_documents(tokenizer, texts)
                token_file.write(ids.data)
                edge_file.write((token_count + np.cumsum(lengths)).data)
                token_count += len(ids)
                update_progress(sum(map(len, texts)))

    def build_entry(directory: Path) -> dict[str, Any]:
        with _show_progress(corpus) as update_progress:
            for partition in PARTITIONS:
                write_partition(directory, partition, update_progress)
        return {}

    return load_or_build("documents", [corpus.entry.digest, tokenizer.digest], build_entry)


def _get_id_dtype(tokenizer: Tokenizer) -> np.dtype:
    return np.min_scalar_type(tokenizer.vocab_size - 1)


def _encode_documents(tokenizer: Tokenizer, texts: Sequence[bytes]) -> tuple[np.ndarray, np.ndarray]:
    """Returns the concatenated ids of documents, each between `bos` and `eos`, and the length of each."""
    ids, lengths = tokenizer.encode_batch(texts)
    stops = np.cumsum(lengths)
    boundaries = np.stack([stops - lengths, stops], axis=1)
    markers = np.broadcast_to([tokenizer.bos, tokenizer.eos], boundaries.shape)

    # A text that was rendered by a chat template has its own markers.
    padded_ids = np.concatenate([ids.astype(np.int32).ravel(), [-1]])
    first_and_last_ids = padded_ids[boundaries - [0, 1]]
    is_missing = (first_and_last_ids != markers) | (lengths < 2)[:, None]
    marked_ids = np.insert(ids.astype(_get_id_dtype(tokenizer)), boundaries[is_missing], markers[is_missing])
    return marked_ids, lengths + is_missing.sum(axis=1)


@contextlib.contextmanager
def _show_progress(corpus: Corpus) -> Iterator[Callable[[int], object]]:
    """Shows a bar on a terminal after two seconds. Yields the function that adds bytes to it."""
    import tqdm

    total_bytes = len(corpus.entry["train"]) + len(corpus.entry["held"])
    with tqdm.tqdm(
        desc="Tokenizing", total=total_bytes, unit="B", unit_scale=True, delay=2, leave=False, disable=None
    ) as progress_bar:
        yield progress_bar.update
