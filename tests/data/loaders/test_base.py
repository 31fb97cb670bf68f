"""The contract of every loader of a large corpus."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import sketchax
from sketchax.data import Text
from tests.support.corpora import prepare_in_process, read_directory, read_training_rows, slice_batch
from tests.support.mock_gcs import MockGcs
from tests.support.text_files import generate_sentences, write_texts

# Describes the same sources below each root that it is given.
DESCRIBE_SOURCES = """
import json, sys
from sketchax.data import Text
from sketchax.data.loaders import streaming
from sketchax.data.prepare import prepare_shards
from sketchax.jobs import PoolOptions
from sketchax.storage import resolve_run_directory

for root in sys.argv[1:]:
    streaming.MAX_CACHED_BYTES = 2**28
    prepare_shards(Text(f"{root}/web"), resolve_run_directory(f"{root}/web/out"), PoolOptions(1))
    results = []
    for name in ("shards", "web", "web/*.jsonl", "web/c.parquet", "web/out", "web/"):
        if name == "web/":
            streaming.MAX_CACHED_BYTES = 0
        dataset = Text(f"{root}/{name}", 16)
        results.append(dataset.description.splitlines()[1:])
        results.append(next(dataset.train_batches(3, 0))["targets"].tolist())
        if name != "shards":
            results.append(dataset.fingerprint)
    print(json.dumps(results))
"""


@pytest.fixture(params=["shards", "streamed documents", "streamed plain text", "prepared", "mixture"])
def source(request, tmp_path, web_directory, shard_directory, small_units):
    if request.param == "shards":
        return shard_directory
    if request.param == "streamed documents":
        return web_directory
    if request.param == "prepared":
        return prepare_in_process(Text(web_directory), tmp_path / "out")
    book = write_texts(tmp_path / "book.txt", generate_sentences(1, 900))
    if request.param == "streamed plain text":
        return book
    return {web_directory: 3, prepare_in_process(Text(book), tmp_path / "out"): 1}


def test_rows_are_independent_of_hosts_batch_size_and_resumes(source):
    original = Text(source, 16)
    expected = read_training_rows(original, 6000, 120)
    states = [None, json.loads(json.dumps(original.get_iterator_state(5000)))]

    other = Text(source, 16)
    np.testing.assert_equal(read_training_rows(other, 6000, 1000), expected)
    host_indices = np.arange(600).reshape(100, 6)[:, [4, 1]].ravel()
    np.testing.assert_equal(read_training_rows(other, 600, 6, rows=[4, 1]), slice_batch(expected, host_indices))

    for state in states:
        resumed = Text(source, 16)
        resumed.set_iterator_state(state)
        resumed.use_artifacts(original.artifacts())
        np.testing.assert_equal(read_training_rows(resumed, 1000, 50, 5000), slice_batch(expected, slice(5000, None)))
        assert resumed.fingerprint == original.fingerprint


@pytest.mark.slow
def test_bucket_gives_the_same_batches_as_a_directory(web_directory, shard_directory, tmp_path):
    write_texts(web_directory / "README.md", ["About"])
    with MockGcs() as server:
        server.has_managed_key = True
        for name, content in read_directory(tmp_path).items():
            server.put(f"data/{name}", content)
        output = subprocess.check_output(
            [sys.executable, "-c", DESCRIBE_SOURCES, tmp_path, "gs://bucket/data"],
            env=server.environment(tmp_path / "home"),
            cwd=Path(sketchax.__file__).parents[1],
            text=True,
        )
    local_results, remote_results = output.splitlines()
    # Shards in a bucket are not read whole, so their vocabulary is llm.c's.
    assert local_results.replace("2,401", "50,257") == remote_results
