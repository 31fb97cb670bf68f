"""Token shards: their rows, and the errors that are detected in them."""

import json
import os
from pathlib import Path

import numpy as np
import pytest

from sketchax.data import Published, Subwords, Text
from sketchax.data.token_store import digests
from sketchax.errors import UserError
from sketchax.storage import _ranges
from tests.support.corpora import decode_documents, read_scored_targets, read_training_rows, write_llmc_shard
from tests.support.text_files import write_texts

STORED_SHARDS = Path(__file__).parents[2] / "stored/shards_1"


def test_epoch_has_each_window_once_and_nothing_is_cached(shard_directory, tmp_path, monkeypatch):
    monkeypatch.setenv("SKETCHAX_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(_ranges, "_MAX_OPEN_FILES", 2)
    dataset = Text(shard_directory, 16)
    assert dataset.train_size == 124
    batch = read_training_rows(dataset, dataset.train_size)
    np.testing.assert_array_equal(batch["targets"], batch["inputs"][:, :1] + np.arange(1, 17))
    assert set(np.diff(np.sort(batch["inputs"][:, 0]))) == {16}
    assert read_scored_targets(dataset).tolist() == list(range(2399, 2000, -1))
    assert read_scored_targets(Text(shard_directory, 16, eval_tokens=64)).tolist() == list(range(2399, 2335, -1))
    assert dataset.prompt == "2400"
    assert dataset.token_bytes is None
    assert not (tmp_path / "cache").exists()


@pytest.mark.parametrize("file_format", ["nanogpt", "llama", "npy", "uint32"])
def test_other_formats_give_the_same_batches(shard_directory, tmp_path, file_format):
    directory = tmp_path / file_format
    for name in ("input.txt", "prepare.py", "meta.pkl", "readme.md"):
        write_texts(directory / name, ["beside the shards"])
    for name, ids in {"train": np.arange(2000), "val": np.arange(2400, 2000, -1)}.items():
        if file_format == "llama":
            write_llmc_shard(directory / f"{name}.bin", ids, 20240801, 7, "<u4")
        elif file_format == "npy":
            np.save(directory / f"{name}.npy", ids)
        else:
            dtype = {"nanogpt": "<u2", "uint32": "<u4"}[file_format]
            ids.astype(dtype).tofile(directory / f"{name}.bin")

    source = directory
    if file_format == "uint32":
        with pytest.raises(UserError, match="dtype="):
            read_training_rows(Text(directory), 1)
        source = f"{directory}?dtype=uint32"
    expected = read_training_rows(Text(shard_directory, 16), 200)
    np.testing.assert_equal(read_training_rows(Text(source, 16), 200), expected)


def test_end_is_held_out_if_there_is_no_eval_shard(shard_directory):
    dataset = Text(shard_directory / "*train*", 16, held_out=0.1)
    assert read_scored_targets(dataset).tolist() == list(range(1801, 2000))
    assert read_training_rows(dataset, 999)["targets"].max() < 1800


@pytest.mark.parametrize("max_full_read_bytes", [0, 2**27])
def test_invalid_shards_raise(shard_directory, monkeypatch, max_full_read_bytes):
    monkeypatch.setattr(digests, "MAX_FULL_READ_BYTES", max_full_read_bytes)
    with pytest.raises(UserError, match=r"has the id .* but the tokenizer has 256"):
        read_training_rows(Text(shard_directory, 16, tokenizer=Published(STORED_SHARDS)), 99)
    with pytest.raises(UserError, match="holds token ids"):
        read_training_rows(Text(shard_directory, tokenizer=Subwords()), 1)

    write_llmc_shard(shard_directory / "fineweb_val_000000.bin", range(705, 1200))
    with pytest.raises(UserError, match="100% of the eval split"):
        read_training_rows(Text(shard_directory), 1)

    os.truncate(shard_directory / "fineweb_train_000001.bin", 2000)
    with pytest.raises(UserError, match="has 2,000 bytes, but its 700 tokens take 2,424"):
        read_training_rows(Text(shard_directory), 1)


def test_shard_truncated_during_a_run_raises(shard_directory):
    batches = Text(shard_directory, 16).train_batches(124, 0)
    os.truncate(shard_directory / "fineweb_train_000003.bin", 2000)
    with pytest.raises(UserError, match=r"train_000003\.bin has been truncated"):
        next(batches)


def overwrite_one_token(shard_directory):
    path = shard_directory / "fineweb_train_000003.bin"
    with path.open("r+b") as file:
        file.seek(1200)
        file.write(b"\1\0")
    os.utime(path, (0, 0))


def test_one_changed_token_changes_the_fingerprint_of_small_shards(shard_directory):
    fingerprint = Text(shard_directory).fingerprint
    overwrite_one_token(shard_directory)
    assert Text(shard_directory).fingerprint != fingerprint


def test_one_changed_token_stops_a_resume_on_large_shards(shard_directory, monkeypatch):
    monkeypatch.setattr(digests, "MAX_FULL_READ_BYTES", 0)
    monkeypatch.setattr(digests, "_SAMPLE_BYTES", 16)
    state = json.loads(json.dumps(Text(shard_directory).get_iterator_state(0)))
    overwrite_one_token(shard_directory)
    resumed = Text(shard_directory)
    resumed.set_iterator_state(state)
    with pytest.raises(UserError, match="have been written to"):
        read_training_rows(resumed, 1)


def test_shards_of_format_1_open():
    dataset = Text(STORED_SHARDS, 8)
    assert decode_documents(read_scored_targets(dataset)) == ["A held-out document."]
    assert dataset.fingerprint == "6a6eb018cd705aec"


@pytest.mark.parametrize(
    ("dtype", "max_id", "narrow_dtypes"),
    [("uint16", 200, ["uint8"]), ("int32", 50_000, ["uint8", "uint16"]), ("int64", 50_000, ["uint16", "uint32"])],
)
def test_error_for_a_narrow_dtype_names_the_actual_one(tmp_path, dtype, max_id, narrow_dtypes):
    ids = np.random.default_rng(0).integers(1, max_id, 4000)
    np.save(tmp_path / "ids.npy", ids)
    path = tmp_path / "ids.bin"
    ids.astype(dtype).tofile(path)
    for narrow_dtype in narrow_dtypes:
        with pytest.raises(UserError, match=rf"is not {narrow_dtype} token ids.*\?dtype={dtype}"):
            read_training_rows(Text(f"{path}?dtype={narrow_dtype}"), 1)
    expected = read_training_rows(Text(tmp_path / "ids.npy", 16), 99)
    np.testing.assert_equal(read_training_rows(Text(f"{path}?dtype={dtype}", 16), 99), expected)


@pytest.mark.parametrize("dtype", ["int8", "int16", ">i4", "int64"])
@pytest.mark.parametrize("max_full_read_bytes", [0, 2**27])
def test_negative_id_raises(tmp_path, monkeypatch, dtype, max_full_read_bytes):
    monkeypatch.setattr(digests, "MAX_FULL_READ_BYTES", max_full_read_bytes)
    ids = np.random.default_rng(0).integers(1, 100, 20_000)
    ids[18_000] = -100
    np.save(tmp_path / "ids.npy", ids.astype(dtype))
    with pytest.raises(UserError, match="has the negative value -100"):
        read_training_rows(Text(tmp_path / "ids.npy", 16), 1200)


def test_ids_that_overflowed_int16_are_read_with_an_unsigned_dtype(tmp_path):
    ids = np.random.default_rng(0).integers(1, 50_000, 4000)
    np.save(tmp_path / "a.npy", ids.astype("int16"))
    np.save(tmp_path / "b.npy", ids.astype("uint16"))
    expected = read_training_rows(Text(tmp_path / "b.npy"), 9)
    np.testing.assert_equal(read_training_rows(Text(f"{tmp_path}/a.npy?dtype=uint16"), 9), expected)
