"""Small stand-ins for large corpora."""

import gzip
import json

import numpy as np
import pyarrow.parquet
import pytest

from sketchax.data import shard_writer
from tests.support.corpora import DOCUMENTS, NUMBERED_TEXT, force_streaming, shrink_units, write_llmc_shard
from tests.support.text_files import write_texts


@pytest.fixture
def small_units(monkeypatch):
    """Makes a few kilobytes behave as a large corpus does."""
    force_streaming(monkeypatch)
    shrink_units(monkeypatch)
    monkeypatch.setattr(shard_writer, "SHARD_CHARACTERS", 3000)


@pytest.fixture
def web_directory(tmp_path):
    """`DOCUMENTS` in three formats."""
    directory = tmp_path / "web"
    write_texts(directory / "a.jsonl", DOCUMENTS[:300])
    json_array = json.dumps([{"text": text} for text in DOCUMENTS[300:600]])
    (directory / "b.json.gz").write_bytes(gzip.compress(json_array.encode()))
    table = pyarrow.table({"text": DOCUMENTS[600:]})
    pyarrow.parquet.write_table(table, directory / "c.parquet", row_group_size=50)
    return directory


@pytest.fixture
def shard_directory(tmp_path):
    """Shards in which each training id is its own position."""
    directory = tmp_path / "shards"
    directory.mkdir()
    write_llmc_shard(directory / "fineweb_train_000001.bin", range(700))
    write_llmc_shard(directory / "fineweb_train_000002.bin", range(700, 705))
    write_llmc_shard(directory / "fineweb_train_000003.bin", range(705, 2000))
    write_llmc_shard(directory / "fineweb_val_000000.bin", np.arange(2400, 2000, -1))
    return directory


@pytest.fixture
def numbered_file(tmp_path):
    """`NUMBERED_TEXT`."""
    path = tmp_path / "clean.txt"
    path.write_bytes(NUMBERED_TEXT)
    return path
