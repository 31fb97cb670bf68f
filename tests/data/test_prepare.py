"""Writing a source as token shards."""

import collections
import json
import os
from pathlib import Path

import numpy as np
import pytest
import submitit  # noqa: F401 - its import closes the streams of log handlers, so it must come before capsys

from sketchax import cli, storage
from sketchax.data import Subwords, Text, prepare, shard_writer
from sketchax.data.splitting import large_corpus
from sketchax.data.token_store import digests
from sketchax.errors import UserError
from tests.support.corpora import (
    DOCUMENTS,
    prepare_in_process,
    read_directory,
    read_scored_targets,
    read_training_rows,
)
from tests.support.mock_slurm import MockSlurm
from tests.support.text_files import write_texts


def test_shards_hold_the_tokenizer_librarys_ids_in_llmc_format(web_directory, tmp_path, small_units):
    import tokenizers

    dataset = Text(web_directory, tokenizer=Subwords(300))
    directory = Path(prepare_in_process(dataset, tmp_path / "out"))
    library_tokenizer = tokenizers.Tokenizer.from_file(str(directory / "tokenizer.json"))
    expected = collections.Counter((0, *library_tokenizer.encode(text).ids, 1) for text in DOCUMENTS)
    actual = collections.Counter()
    for path in directory.glob("*.bin"):
        ids = np.fromfile(path, "<u2", offset=1024)
        assert np.fromfile(path, "<i4", 3).tolist() == [20240520, 1, len(ids)]
        documents = np.split(ids, np.flatnonzero(ids == dataset.tokenizer.bos))[1:]
        actual.update(tuple(document.tolist()) for document in documents)
    assert actual == expected

    prepared = Text(directory, 64, tokenizer=Subwords(300))
    assert prepared.has_documents
    assert prepared.description.endswith("field: text")
    targets = read_scored_targets(prepared)
    np.testing.assert_array_equal(np.sort(targets), np.sort(read_scored_targets(dataset)))
    assert prepared.token_bytes[targets].sum() == len(prepared.tokenizer.decode(targets))
    with pytest.raises(UserError, match="prepared with Subwords"):
        read_training_rows(Text(directory, tokenizer=Subwords(301)), 1)


@pytest.mark.slow
def test_interrupting_every_write_gives_the_same_shards(web_directory, tmp_path, small_units, monkeypatch):
    prepare_in_process(Text(web_directory), tmp_path / "expected")
    write_counts = collections.Counter()

    def write_and_interrupt_once(path, content):
        storage.write_atomically(path, content)
        write_counts[path.name] += 1
        if write_counts[path.name] == 1:
            raise KeyboardInterrupt

    for module in (prepare, shard_writer):
        monkeypatch.setattr(module, "write_atomically", write_and_interrupt_once)
    directory = web_directory / "out"
    interrupt_count = 0
    while True:
        try:
            prepare_in_process(Text(web_directory), directory)
            break
        except KeyboardInterrupt:
            interrupt_count += 1
        if interrupt_count == 9:
            with pytest.raises(UserError, match="not complete"):
                read_training_rows(Text(directory), 1)

    assert interrupt_count > 20
    assert read_directory(directory) == read_directory(tmp_path / "expected")
    assert max(count for name, count in write_counts.items() if name.endswith(".bin")) <= 3


def test_other_data_and_changed_shards_raise(web_directory, tmp_path, small_units):
    directory = Path(prepare_in_process(Text(web_directory), tmp_path / "out"))
    with pytest.raises(UserError, match="other data"):
        prepare_in_process(Text(web_directory, held_out=0.2), directory)
    with pytest.raises(UserError, match="not empty"):
        prepare_in_process(Text(web_directory), web_directory)

    shard = next(directory.glob("train*"))
    shard.write_bytes(shard.read_bytes()[:-2] + b"\1\0")
    with pytest.raises(UserError, match="is missing or has changed"):
        read_training_rows(Text(directory), 1)


def test_glob_in_a_prepared_directory_gets_its_tokenizer_and_documents(web_directory, tmp_path):
    directory = Path(prepare_in_process(Text(web_directory), tmp_path / "out"))
    np.testing.assert_equal(read_training_rows(Text(directory / "*.bin"), 8), read_training_rows(Text(directory), 8))
    with pytest.raises(UserError, match="prepared with Bytes"):
        read_training_rows(Text(next(directory.glob("train*")), tokenizer=Subwords(300)), 1)


@pytest.fixture
def large_source(tmp_path, small_units, monkeypatch):
    """A file of which only a few bytes are sampled."""
    monkeypatch.setattr(digests, "MAX_FULL_READ_BYTES", 0)
    monkeypatch.setattr(digests, "_SAMPLE_BYTES", 8)
    return write_texts(tmp_path / "a.txt", DOCUMENTS)


def prepare_beside_source(source):
    return prepare_in_process(Text(source), source.parent / "out")


@pytest.mark.parametrize("is_complete", [False, True])
def test_copy_of_the_source_is_accepted_and_an_edit_raises(large_source, monkeypatch, is_complete):
    def replace_source(text):
        replacement = large_source.with_name("replacement")
        replacement.write_text(text)
        replacement.replace(large_source)

    def raise_interrupt(ids, vocab_size):
        raise KeyboardInterrupt

    if is_complete:
        prepare_beside_source(large_source)
    else:
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(shard_writer, "serialize_shard", raise_interrupt)
            prepare_beside_source(large_source)

    original_text = large_source.read_text()
    replace_source(original_text.replace("\n100 w", "\n100 x"))
    with pytest.raises(UserError, match=r"a.txt has changed since the shards in .*out were prepared"):
        prepare_beside_source(large_source)
    replace_source(original_text)
    prepare_beside_source(large_source)


def test_manifest_with_no_source_digest_is_compared_by_time(large_source):
    manifest_path = Path(prepare_beside_source(large_source), "sketchax_shards.json")
    manifest = json.loads(manifest_path.read_text())
    del manifest["source_digest"]
    manifest_path.write_text(json.dumps(manifest))
    change_time = large_source.stat().st_ctime

    os.utime(manifest_path, (change_time + 5, change_time + 5))
    prepare_beside_source(large_source)
    os.utime(manifest_path, (change_time - 5, change_time - 5))
    with pytest.raises(UserError, match="has changed since"):
        prepare_beside_source(large_source)


def test_second_prepare_raises_while_the_first_writes(large_source, monkeypatch):
    serialize_shard = shard_writer.serialize_shard

    def prepare_again_and_serialize(ids, vocab_size):
        monkeypatch.setattr(shard_writer, "serialize_shard", serialize_shard)
        with pytest.raises(UserError, match="Another run is writing"):
            prepare_beside_source(large_source)
        return serialize_shard(ids, vocab_size)

    monkeypatch.setattr(shard_writer, "serialize_shard", prepare_again_and_serialize)
    directory = prepare_beside_source(large_source)
    assert shard_writer.serialize_shard is serialize_shard
    assert Text(directory).train_size


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "job_count"),
    [
        pytest.param([], 0, id="processes"),
        pytest.param(["--cluster=slurm", "--submitit=cpus_per_task=1"], 2, id="jobs"),
    ],
)
def test_several_workers_write_the_same_shards(web_directory, tmp_path, monkeypatch, capsys, flags, job_count):
    slurm = MockSlurm(tmp_path / "slurm", monkeypatch)
    config_flags = ["--gin_file=configs/sm3_transformer.gin", f"--gin.DATA={web_directory}"]
    command = ["prepare", *config_flags, "--workers=2", *flags]
    prepare_in_process(Text(web_directory), tmp_path / "expected")
    assert cli.main([*command, f"--output_dir={tmp_path / 'actual'}"]) == 0
    assert read_directory(tmp_path / "actual") == read_directory(tmp_path / "expected")
    assert len(slurm.list_job_ids()) == job_count
    assert f"--gin.DATA={tmp_path / 'actual'}" in capsys.readouterr().out

    monkeypatch.setattr(large_corpus, "SAMPLE_CHARACTERS", 2**14)  # So that only a worker reads the invalid line.
    path = web_directory / "a.jsonl"
    path.write_text(path.read_text() + "{")
    assert cli.main([*command, f"--output_dir={tmp_path / 'invalid'}"]) == 2
    assert "a.jsonl, line 301: not JSON" in capsys.readouterr().err
    assert (tmp_path / "invalid" / "tokenizer.json").exists()
