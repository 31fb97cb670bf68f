"""The cache never gives stale or corrupt tokens, and survives concurrent and killed builders."""

import concurrent.futures
import hashlib
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

import sketchax
from sketchax.data import Text
from sketchax.data.token_store import cache, digests
from sketchax.errors import UserError
from tests.support.corpora import read_training_rows
from tests.support.text_files import write_lines

KILL_DURING_BUILD = """
import os, signal
from sketchax.data.token_store import cache

cache.load_or_build("test", 0, lambda directory: os.kill(os.getpid(), signal.SIGKILL))
"""


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("SKETCHAX_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "tokens"


@pytest.fixture
def path(tmp_path):
    return write_lines(tmp_path / "a.txt", [f"line {index}" for index in range(1000)])


def build_numbers(directory):
    with cache.create_array_file(directory, "numbers", np.int64) as file:
        file.write(np.arange(3).data)
    return {}


def test_warm_start_hashes_no_file_and_an_edit_is_detected(path, monkeypatch):
    monkeypatch.setattr(digests, "_MIN_MEMOIZED_BYTES", 0)
    monkeypatch.setattr(digests, "_CLOCK_RESOLUTION_NS", -(10**9))
    fingerprint = Text(path).fingerprint
    status = path.stat()
    with monkeypatch.context() as patch:
        patch.setattr(hashlib, "file_digest", None)
        assert Text(path).fingerprint == fingerprint

    while path.stat().st_ctime_ns == status.st_ctime_ns:
        path.write_bytes(b"L" + path.read_bytes()[1:])
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert Text(path).fingerprint != fingerprint


def test_digest_of_a_file_that_was_just_written_is_not_memoized(path, cache_directory, monkeypatch):
    monkeypatch.setattr(digests, "_MIN_MEMOIZED_BYTES", 0)
    monkeypatch.setattr(digests, "_CLOCK_RESOLUTION_NS", 10**15)
    assert Text(path).train_size
    assert not (cache_directory / "digests").exists()


@pytest.mark.parametrize("name", ["train.uint8", "info.json", "manifest.json"])
@pytest.mark.parametrize("corruption", ["truncate", "flip", "delete"])
def test_corrupt_entry_is_rebuilt(path, cache_directory, name, corruption):
    expected = read_training_rows(Text(path), 100)
    (file,) = cache_directory.glob(f"text-*/{name}")
    content = file.read_bytes()
    file.unlink()
    if corruption == "truncate":
        file.write_bytes(content[:-9])
    elif corruption == "flip":
        file.write_bytes(content[:-9] + bytes([content[-9] ^ 1]) + content[-8:])
    np.testing.assert_equal(read_training_rows(Text(path), 100), expected)
    assert file.read_bytes() == content


def test_unmapped_array_outlives_its_deleted_file(cache_directory, monkeypatch):
    monkeypatch.setattr(cache, "_MAX_MAPPED_BYTES", 0)
    array = cache.load_or_build("test", 0, build_numbers)["numbers"]
    next(cache_directory.glob("test-*/numbers.int64")).unlink()
    assert array.read_spans(np.array([1, 0]), 2).tolist() == [1, 2, 0, 1]


def test_concurrent_builders_build_once():
    built_directories = []
    barrier = threading.Barrier(4)

    def record_and_build(directory):
        built_directories.append(directory)
        return build_numbers(directory)

    def load_numbers(_):
        barrier.wait()
        return cache.load_or_build("test", 0, record_and_build)["numbers"].read(0, 9).tolist()

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert list(pool.map(load_numbers, range(4))) == [[0, 1, 2]] * 4
    assert len(built_directories) == 1


def test_build_succeeds_after_a_killed_builder(cache_directory):
    process = subprocess.run([sys.executable, "-c", KILL_DURING_BUILD], cwd=Path(sketchax.__file__).parents[1])
    assert process.returncode == -signal.SIGKILL
    assert list(cache_directory.glob("*.partial"))
    assert cache.load_or_build("test", 0, build_numbers)["numbers"].read(0, 3).tolist() == [0, 1, 2]
    assert not list(cache_directory.glob("*.partial"))


def test_file_that_changes_during_the_build_is_not_cached(path, cache_directory):
    with pytest.raises(UserError, match="changed while"):
        cache.load_or_build("test", 0, lambda directory: {"size": path.write_text("new")}, [path])
    assert not [child for child in cache_directory.iterdir() if child.is_dir()]


def test_unwritable_cache_raises(path, monkeypatch):
    monkeypatch.setenv("SKETCHAX_CACHE", str(path))
    with pytest.raises(UserError, match="SKETCHAX_CACHE"):
        Text(path).train_batches(1, 0)


def test_least_recently_used_entries_are_evicted_unless_open_or_recent(cache_directory, monkeypatch):
    directories = {}
    open_entries = []
    for age, name in enumerate(["today", "newer", "older", "reused", "open"]):
        open_entries = [cache.load_or_build(name, 0, build_numbers)]
        (directory,) = (path for path in cache_directory.glob(f"{name}-*") if path.is_dir())
        os.utime(directory, (0, directory.stat().st_mtime - age * 2 * cache._MIN_RETENTION_SECONDS))
        directories[name] = directory
    cache.load_or_build("reused", 0, None)
    entry_bytes = sum(path.stat().st_size for path in directories["open"].iterdir())

    for max_entry_count, expected in [(4, {"today", "newer", "reused", "open"}), (0, {"today", "reused", "open"})]:
        monkeypatch.setattr(cache, "_MAX_CACHE_BYTES", max_entry_count * entry_bytes)
        cache.load_or_build("next", max_entry_count, build_numbers)
        assert {name for name, directory in directories.items() if directory.exists()} == expected
    assert len(open_entries[0]["numbers"]) == 3
