"""A stored run keeps the reading rules of its format."""

from pathlib import Path

import pytest

from sketchax.data import Text
from sketchax.data.splitting import hashing
from sketchax.errors import UserError
from tests.support.corpora import DOCUMENTS, force_streaming
from tests.support.text_files import write_texts

HELD_OUT = 0.3


def open_with_record(source, record):
    dataset = Text(source, held_out=HELD_OUT)
    dataset.use_artifacts(Text().tokenizer.files | {"sketchax_data.json": record})
    return dataset


def test_run_of_format_1_is_not_streamed(web_directory, monkeypatch):
    expected = Text(web_directory, held_out=HELD_OUT).fingerprint
    force_streaming(monkeypatch)
    assert open_with_record(web_directory, '{"format": 1, "has_documents": true}').fingerprint == expected
    assert Text(web_directory, held_out=HELD_OUT).fingerprint != expected


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl"])
def test_run_of_format_2_keeps_its_exact_split_of_a_large_corpus(tmp_path, monkeypatch, name):
    path = write_texts(tmp_path / name, DOCUMENTS)
    exact = Text(path, held_out=HELD_OUT)
    expected = exact.fingerprint
    record = exact.artifacts()["sketchax_data.json"].replace('"format": 3', '"format": 2')
    monkeypatch.setattr(hashing, "MAX_EXACT_SPLIT_SIZE", 20_000)

    resumed = open_with_record(path, record)
    assert resumed.fingerprint == expected
    assert resumed.artifacts()["sketchax_data.json"] == record
    assert Text(path, held_out=HELD_OUT).fingerprint != expected


def test_stored_record_of_format_3_opens_without_its_data():
    record = (Path(__file__).parents[1] / "stored/data_3/sketchax_data.json").read_text()
    dataset = open_with_record("missing.txt.xz", record)
    assert not dataset.has_documents
    assert dataset.artifacts()["sketchax_data.json"] == record


@pytest.mark.parametrize("record", ["{", "[]", '{"format": 3}', '{"format": 99, "has_documents": true}'])
def test_invalid_or_newer_record_raises(record):
    with pytest.raises(UserError, match="damaged, or from a newer Sketchax"):
        open_with_record("missing.txt", record)
