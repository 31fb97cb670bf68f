"""Small corpora, ways to make them behave as large ones do, and ways to read their batches."""

import itertools

import numpy as np

from sketchax.data.batching import rounds
from sketchax.data.loaders import streaming
from sketchax.data.prepare import prepare_shards
from sketchax.data.splitting import plain_text, units
from sketchax.jobs import PoolOptions
from sketchax.storage import resolve_run_directory
from tests.support.text_files import generate_sentences

BOS = 253
EOS = 254
MASK = 255
DOCUMENTS = [f"{index} {text}" for index, text in enumerate(generate_sentences(0, 900))]
SHORT_DOCUMENTS = [f"{index}é" + "abc" * (index % 17) for index in range(400)]
NUMBERED_LINES = [f"{index:05} café" for index in range(5000)]
NUMBERED_TEXT = "".join(f"{line}\n" for line in NUMBERED_LINES).encode()


def force_streaming(monkeypatch):
    monkeypatch.setattr(streaming, "MAX_CACHED_BYTES", 0)


def shrink_units(monkeypatch):
    monkeypatch.setattr(rounds, "_ROUND_CHARACTERS", 3000)
    monkeypatch.setattr(rounds, "_MAX_OPEN_UNITS", 2)
    monkeypatch.setattr(units, "UNIT_BYTES", 5000)


def write_llmc_shard(path, ids, magic=20240520, version=1, dtype="<u2"):
    header = np.zeros(256, "<i4")
    header[:3] = [magic, version, len(ids)]
    path.write_bytes(header.tobytes() + np.asarray(ids).astype(dtype).tobytes())


def prepare_in_process(dataset, directory):
    """Writes token shards with one worker, and returns the source that reads them."""
    source, _ = prepare_shards(dataset, resolve_run_directory(directory), PoolOptions(1))
    return source


def split_plain_text(path, fraction=0.05):
    """Returns the training bytes and the held-out bytes of a file."""
    entry = plain_text.load_corpus("", [path], [], fraction).entry
    return [entry[name].read_bytes(0, len(entry[name])) for name in ("train", "held")]


def concatenate_batches(batches):
    batches = list(batches)
    return {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}


def slice_batch(batch, rows):
    return {name: array[rows] for name, array in batch.items()}


def read_training_rows(dataset, count, batch_size=None, position=0, seed=1, rows=None):
    """Returns the first `count` examples from `position` on as one batch, or with `rows` a part of them."""
    batch_size = batch_size or count
    batches = dataset.train_batches(batch_size, seed, position, rows)
    batch_count = -(-count // batch_size)
    return slice_batch(concatenate_batches(itertools.islice(batches, batch_count)), slice(count))


def read_epoch(dataset):
    return next(dataset.train_batches(dataset.train_size, seed=0))


def read_scored_targets(dataset, split="eval"):
    batch = concatenate_batches(dataset.eval_batches(9, split=split))
    return batch["targets"][batch["weights"] > 0]


def decode_documents(ids):
    """Returns the complete documents among byte ids."""
    content = bytes(ids.tolist()).replace(bytes([BOS]), b"")
    return [document.decode() for document in content.split(bytes([EOS]))[:-1]]


def read_directory(directory):
    """Returns the content of every file below `directory`, by relative path."""
    files = [path for path in directory.rglob("*") if path.is_file()]
    return {str(path.relative_to(directory)): path.read_bytes() for path in files}
