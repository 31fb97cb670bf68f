"""Writing a dataset as directories of token shards, each with its tokenizer and a manifest."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from etils import epath

from sketchax import storage
from sketchax.data import shard_writer
from sketchax.data.loaders.streaming import StreamingLoader
from sketchax.data.mixture import check_disjoint_sources
from sketchax.data.sources.listing import SHARD_MANIFEST
from sketchax.data.sources.parts import DOCUMENTS, PLAIN_TEXT
from sketchax.data.splitting.large_corpus import LargeCorpus
from sketchax.data.text import TextDataset
from sketchax.data.token_store.digests import compute_digest, compute_source_digest, compute_write_stamp
from sketchax.data.token_store.shard_format import MANIFEST_FORMAT, get_shard_dtype
from sketchax.data.tokenizers.vocabularies import Bytes
from sketchax.errors import UserError
from sketchax.jobs import PoolOptions
from sketchax.storage import File, write_atomically


def prepare_shards(
    dataset: TextDataset, directory: epath.Path, pool_options: PoolOptions
) -> tuple[str | dict[str, float], list[str]]:
    """Writes a dataset as token shards, or resumes doing so.

    Each source of a mixture gets its own subdirectory. Those that are shards or conversations stay as they are.

    Args:
        dataset: The text and its tokenizer.
        directory: The output directory.
        pool_options: Where the work is done.

    Returns:
        The source that reads the result, and the directories of shards.

    Raises:
        UserError: The dataset needs no shards, or `directory` holds other files.
    """
    corpora = {}
    for index, loader in enumerate(dataset.loaders):
        if loader.source.kind in (PLAIN_TEXT, DOCUMENTS):
            corpora[index] = LargeCorpus(loader.source, loader.request, max_exact_size=None, max_searched_samples=1)
    if not dataset.source_fractions:
        if not corpora:
            source = dataset.loaders[0].source
            raise UserError(f"{source.name} holds {source.kind}, which need no shards. Drop --output_dir.")
        _prepare_corpus(corpora[0], dataset, directory, pool_options)
        return str(directory), [str(directory)]

    loaders = [StreamingLoader(corpus) for corpus in corpora.values()]
    check_disjoint_sources(loaders, [corpus.digest for corpus in corpora.values()])
    locations = list(dataset.source_fractions)
    for index, corpus in corpora.items():
        label = re.sub(r"[^A-Za-z0-9]+", "_", Path(corpus.source.name).name)
        subdirectory = directory / f"{index}-{label}"
        _prepare_corpus(corpus, dataset, subdirectory, pool_options)
        locations[index] = str(subdirectory)
    mixture = dict(zip(locations, dataset.source_fractions.values(), strict=True))
    return mixture, [locations[index] for index in corpora]


def _prepare_corpus(
    corpus: LargeCorpus, dataset: TextDataset, directory: epath.Path, pool_options: PoolOptions
) -> None:
    settings = compute_digest(corpus.digest, dataset.tokenizer.digest, shard_writer.SHARD_CHARACTERS)
    if not _read_stored_manifest(directory, settings).get("complete"):
        corpus.check_splits()  # An overlap that a sample can show is reported before hours of work.
    source_digest = compute_source_digest(corpus.files)  # `settings` covers only samples of a large source.

    def is_complete() -> bool:
        stored_manifest = _read_stored_manifest(directory, settings)
        if stored_manifest and not _is_source_unchanged(stored_manifest, source_digest, corpus.files, directory):
            raise UserError(
                f"{corpus.source.name} has changed since the shards in {directory} were prepared from it. "
                "Delete them, or use another --output_dir."
            )
        return bool(stored_manifest.get("complete"))

    progress_directory = directory / shard_writer.PROGRESS_DIRECTORY
    if is_complete() and not progress_directory.exists():
        return  # With no write, so that the directory may be read-only.
    with storage.lock_directory(directory):
        if not is_complete():  # Another command may have held the lock until now.
            manifest = {"format": MANIFEST_FORMAT, "settings": settings, "source_digest": source_digest}
            _write_directory(corpus, dataset, directory, pool_options, manifest)
        if progress_directory.exists():
            with storage.wrap_storage_errors(f"Cannot write to {directory}"):
                progress_directory.rmtree()


def _write_directory(
    corpus: LargeCorpus,
    dataset: TextDataset,
    directory: epath.Path,
    pool_options: PoolOptions,
    manifest: dict[str, Any],
) -> None:
    """Writes `manifest` as incomplete, the tokenizer, the missing shards, and then the complete manifest."""
    tokenizer = dataset.tokenizer
    write_atomically(directory / SHARD_MANIFEST, json.dumps(manifest | {"complete": False}))
    for name, text in tokenizer.files.items():
        write_atomically(directory / name, text)
    written = shard_writer.write_shards(corpus, tokenizer, directory, pool_options)
    for split in ("train", "eval"):
        if not any(name.startswith(shard_writer.SHARD_PREFIXES[split]) for name in written.shards):
            raise UserError(f"{corpus.source.name} gives no text for the {split} split. Give more, or change held_out.")
    results = {
        "complete": True,
        "has_documents": corpus.has_documents,
        "vocabulary": repr(dataset.vocabulary or Bytes()),
        "dtype": get_shard_dtype(tokenizer.vocab_size).str,
        "origins": corpus.check_splits(written.matched_keys),
        "shards": written.shards,
    }
    write_atomically(directory / SHARD_MANIFEST, json.dumps(manifest | results, indent=1))


def _is_source_unchanged(
    stored_manifest: dict[str, Any], source_digest: str, files: Sequence[File], directory: epath.Path
) -> bool:
    if "source_digest" in stored_manifest:
        return stored_manifest["source_digest"] == source_digest
    # Older manifests have no digest of the whole source. Only an incomplete one has a stamp.
    if compute_write_stamp(files) in (None, stored_manifest.get("stamp")):
        return True
    with storage.wrap_storage_errors(f"Cannot read {directory / SHARD_MANIFEST}"):
        manifest_time = (directory / SHARD_MANIFEST).stat().mtime
    change_times = [storage.get_file_status(file).change_time_ns / 1e9 for file in files]
    return all(0 < change_time < manifest_time for change_time in change_times)  # 0 is unknown, as in a bucket.


def _read_stored_manifest(directory: epath.Path, settings: str) -> dict[str, Any]:
    """Returns the manifest that a command with the same `settings` wrote. It is empty if `directory` is."""
    if directory.exists() and not directory.is_dir():
        raise UserError(f"{directory} is not a directory.")
    names = [name for name in storage.list_directory(directory) if not name.startswith(".")]
    if not names:
        return {}
    if SHARD_MANIFEST not in names:
        raise UserError(f"{directory} is not empty: it has {names[0]}. Use another --output_dir.")
    with storage.wrap_storage_errors(f"Cannot read {directory / SHARD_MANIFEST}"):
        manifest = json.loads((directory / SHARD_MANIFEST).read_bytes())
    if manifest.get("settings") != settings:
        raise UserError(f"{directory} holds shards of other data, splits or tokenizer. Use another --output_dir.")
    return manifest
