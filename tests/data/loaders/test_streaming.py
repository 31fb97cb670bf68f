"""Corpora that are tokenized during training."""

import collections
import json
import lzma

import numpy as np
import pytest

from sketchax.data import Text
from sketchax.data.batching import rounds
from sketchax.data.loaders import streaming
from sketchax.data.sources import files
from sketchax.data.splitting import hashing, large_corpus, units
from sketchax.errors import UserError
from tests.support.corpora import (
    DOCUMENTS,
    EOS,
    decode_documents,
    read_scored_targets,
    read_training_rows,
    slice_batch,
)
from tests.support.segments import extract_segments
from tests.support.text_files import generate_sentences, write_texts


def test_epoch_has_each_training_document_once(web_directory, small_units):
    dataset = Text(web_directory, 4000)  # Each round is one row.
    held_out_documents = decode_documents(read_scored_targets(dataset))
    assert len(held_out_documents) == 45
    assert "streamed" in dataset.description
    expected = collections.Counter(DOCUMENTS) - collections.Counter(held_out_documents)
    epoch_size = len(DOCUMENTS) - len(held_out_documents)

    batches = dataset.train_batches(1, 0)
    documents = []
    while len(documents) < 2 * epoch_size:
        batch = next(batches)
        documents += [dataset.tokenizer.decode(ids) for ids in extract_segments(batch, "inputs")]
        assert not batch["weights"][batch["inputs"] == EOS].any()
    first_epoch = documents[:epoch_size]
    second_epoch = documents[epoch_size:]
    assert collections.Counter(first_epoch) == collections.Counter(second_epoch) == expected
    assert first_epoch != second_epoch


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl"])
def test_copies_of_held_out_text_are_skipped(tmp_path, small_units, name):
    source = write_texts(tmp_path / name, DOCUMENTS[:600])
    copies = [text for text in DOCUMENTS[100:300] if len(text) > 32]
    eval_source = write_texts(tmp_path / "other" / name, generate_sentences(5, 400) + copies)
    dataset = Text(source, 64, eval_source=eval_source)
    trained_text = dataset.tokenizer.decode(read_training_rows(dataset, 2000)["inputs"].ravel())
    assert not any(text[:20] in trained_text for text in copies[30:-30])
    assert any(text[:20] in trained_text for text in DOCUMENTS[500:600])

    write_texts(eval_source, DOCUMENTS[:300])
    with pytest.raises(UserError, match="in the training data too"):
        read_training_rows(Text(source, eval_source=eval_source), 1)


def test_start_and_resume_tokenize_only_nearby_texts(web_directory, small_units, monkeypatch):
    original = Text(web_directory, 16)
    read_training_rows(original, 1500, 100)
    encoded_texts = []
    encode_texts = rounds.encode_texts

    def record_and_encode(tokenizer, texts, has_documents):
        texts = list(texts)
        encoded_texts.extend(texts)
        return encode_texts(tokenizer, texts, has_documents)

    for module in (rounds, streaming):
        monkeypatch.setattr(module, "encode_texts", record_and_encode)
    for position in (0, 1500):
        encoded_texts.clear()
        resumed = Text(web_directory, 16)
        resumed.set_iterator_state(original.get_iterator_state(position))
        read_training_rows(resumed, 4, position=position)
        assert 0 < len(encoded_texts) < len(DOCUMENTS) / 2


@pytest.fixture
def write_corpus_with_row(tmp_path, small_units, monkeypatch):
    """Writes `DOCUMENTS` with one more row, which lies past the samples that are read at the start."""
    monkeypatch.setattr(large_corpus, "SAMPLE_CHARACTERS", 500)
    monkeypatch.setattr(hashing, "MAX_EXACT_SPLIT_SIZE", 2000)
    monkeypatch.setattr(units, "UNIT_BYTES", 2**25)

    def write_corpus(name, row):
        lines = [json.dumps({"text": text}).encode() for text in DOCUMENTS]
        lines.insert(800, row)
        (tmp_path / name).write_bytes(b"\n".join(lines))
        return tmp_path / name

    return write_corpus


@pytest.mark.parametrize("row", [b'{"text": null}', b'{"text": NaN}'])
def test_null_text_is_an_empty_document(write_corpus_with_row, row):
    expected = read_training_rows(Text(write_corpus_with_row("clean.jsonl", b'{"text": ""}'), 64), 800)
    actual = read_training_rows(Text(write_corpus_with_row("a.jsonl", row), 64), 800)
    np.testing.assert_equal(actual, expected)


@pytest.mark.parametrize("row", [b'{"text": "cut', b'{"id": 1}', b'{"text": "\\ud83d"}', b"\xff\0"])
def test_run_stopped_by_an_invalid_row_resumes_with_on_error_skip(write_corpus_with_row, monkeypatch, capsys, row):
    monkeypatch.setattr(files, "_CHUNK_SIZE", 256)
    expected = read_training_rows(Text(write_corpus_with_row("clean.jsonl", b""), 64), 800)
    path = write_corpus_with_row("a.jsonl", row)
    stopped = Text(path, 64)
    read_training_rows(stopped, 10)
    with pytest.raises(UserError, match=r"a.jsonl, line 801: .*\?on_error=skip"):
        read_training_rows(stopped, 800, 10)

    resumed = Text(f"{path}?on_error=skip", 64)
    resumed.set_iterator_state(stopped.get_iterator_state(200))
    assert resumed.fingerprint == stopped.fingerprint
    np.testing.assert_equal(read_training_rows(resumed, 600, position=200), slice_batch(expected, slice(200, None)))
    assert f"Skipped: {path}, line 801" in capsys.readouterr().err


def test_highly_compressed_file_is_streamed_unless_the_stored_run_cached_it(tmp_path, monkeypatch):
    content = "".join(json.dumps({"text": text, "padding": " " * 1000}) + "\n" for text in DOCUMENTS).encode()
    path = tmp_path / "a.jsonl.xz"
    path.write_bytes(lzma.compress(content, preset=0))
    cached = Text(path)
    assert "streamed" not in cached.description
    monkeypatch.setattr(streaming, "MAX_CACHED_BYTES", len(content) - 1)
    streamed = Text(path)
    assert "streamed" in streamed.description

    for original in (cached, streamed):
        resumed = Text(path)
        resumed.use_artifacts(original.artifacts())
        assert resumed.fingerprint == original.fingerprint
        assert resumed.artifacts() == original.artifacts()
