"""Documents and plain text that are read whole."""

import gzip
import tracemalloc

import numpy as np
import pytest

from sketchax.data import Text
from sketchax.data.sources import files
from sketchax.data.token_store import cache
from sketchax.errors import UserError
from tests.support.corpora import NUMBERED_TEXT, SHORT_DOCUMENTS, read_epoch, read_scored_targets, split_plain_text
from tests.support.segments import extract_segments
from tests.support.text_files import write_lines, write_texts


def write_bytes(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return path


def test_epoch_tiles_the_training_text(numbered_file):
    dataset = Text(numbered_file, 32)
    batch = next(dataset.train_batches(dataset.train_size, seed=1))
    assert [array.dtype for array in batch.values()] == [np.int32, np.int32, np.float32]
    np.testing.assert_array_equal(batch["inputs"][:, 1:], batch["targets"][:, :-1])
    training_text, _ = split_plain_text(numbered_file)
    windows = np.concatenate([batch["inputs"], batch["targets"][:, -1:]], axis=1).astype(np.uint8)
    starts = sorted(training_text.index(window.tobytes()) for window in windows)
    assert set(np.diff(starts)) == {32}
    assert len(starts) * 32 > len(training_text) - 64


@pytest.mark.parametrize("length", [1, 32, 5000])
def test_evaluation_scores_each_held_out_byte_once(numbered_file, length):
    _, held_out_text = split_plain_text(numbered_file)
    targets = read_scored_targets(Text(numbered_file, length))
    assert bytes(targets.tolist()) == held_out_text[1:]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        pytest.param("bom.txt", b"\xef\xbb\xbf" + NUMBERED_TEXT, id="bom"),
        pytest.param("crlf.txt", NUMBERED_TEXT.replace(b"\n", b"\r\n"), id="crlf"),
        pytest.param("a.txt.gz", gzip.compress(NUMBERED_TEXT), id="gzip"),
        pytest.param("[odd] name.txt", NUMBERED_TEXT, id="brackets"),
    ],
)
def test_other_encodings_of_plain_text_give_the_same_tokens(numbered_file, tmp_path, name, content):
    assert Text(write_bytes(tmp_path / name, content)).fingerprint == Text(numbered_file).fingerprint


@pytest.mark.parametrize("pattern", ["", "*", "**/*.txt", "**"])
def test_directories_and_globs_skip_hidden_and_duplicate_files(numbered_file, tmp_path, pattern):
    directory = tmp_path / "directory"
    middle = len(NUMBERED_TEXT) // 2
    write_bytes(directory / "a.txt", NUMBERED_TEXT[: middle - 1])
    write_bytes(directory / "b" / "b.txt", NUMBERED_TEXT[middle:])
    write_bytes(directory / "copy.txt", NUMBERED_TEXT[:middle].replace(b"\n", b"\r\n"))
    write_bytes(directory / "empty.txt", b"")
    write_bytes(directory / ".hidden.txt", b"\0")
    write_bytes(directory / ".git" / "a.txt", b"\0")
    dataset = Text(directory / pattern)
    assert dataset.fingerprint == Text(numbered_file).fingerprint
    assert "4 files, 1 skipped" in dataset.description


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        pytest.param("a.txt", NUMBERED_TEXT * 5 + b"caf\xe9", "a.txt, line 25001: not UTF-8", id="latin-1"),
        pytest.param("a.txt", "text".encode("utf-16"), "line 1: not UTF-8", id="utf-16"),
        pytest.param("a.txt", b"a\nb\0", "line 2: a NUL byte", id="nul"),
        pytest.param("a.txt", b"", "empty", id="empty"),
        pytest.param("a.txt", b"A short line.\n", "too small", id="short"),
        pytest.param("a.gz", gzip.compress(NUMBERED_TEXT)[:-20], "not a valid gzip", id="truncated"),
        pytest.param("a.gz", NUMBERED_TEXT, "not a valid gzip", id="uncompressed"),
    ],
)
def test_invalid_plain_text_raises(tmp_path, name, content, message):
    with pytest.raises(UserError, match=message):
        Text(write_bytes(tmp_path / name, content)).train_batches(1, 0)


@pytest.mark.slow
def test_peak_memory_is_far_below_the_size_of_a_text_with_no_line_breaks(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "_MAX_MAPPED_BYTES", 2**20)
    content = b"".join(NUMBERED_TEXT.replace(b"\n", b" %d " % index) for index in range(450))
    path = write_bytes(tmp_path / "a.txt", content)
    tracemalloc.start()
    try:
        next(Text(path).train_batches(8, 0))
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < len(content) / 3


def test_repeated_document_is_in_one_split_only(tmp_path):
    copies = [f" {text.upper()}" for text in SHORT_DOCUMENTS]
    dataset = Text(write_texts(tmp_path / "a.jsonl", SHORT_DOCUMENTS + copies), 64)

    def decode_normalized(batch):
        return {dataset.tokenizer.decode(ids).lower().strip() for ids in extract_segments(batch, "targets")}

    training_texts = decode_normalized(read_epoch(dataset))
    (eval_batch,) = dataset.eval_batches(99)
    held_out_texts = decode_normalized(eval_batch)
    assert len(training_texts) == 380
    assert len(held_out_texts) == 20
    assert training_texts | held_out_texts == set(SHORT_DOCUMENTS)
    assert any(text.startswith(dataset.prompt.lower()) for text in held_out_texts)
    assert dataset.has_documents


def test_other_encodings_of_json_lines_give_the_same_tokens(tmp_path):
    with_ids = [{"id": 1, "text": text} for text in SHORT_DOCUMENTS]
    with_body = [{"body": text} for text in SHORT_DOCUMENTS]
    with_both = [{"body": text, "text": "no"} for text in SHORT_DOCUMENTS]
    datasets = [
        Text(write_lines(tmp_path / "a.jsonl", with_ids)),
        Text(write_lines(tmp_path / "b.JSONL", with_ids, line_end="\r\n\r\n", prefix="\ufeff")),
        Text(write_texts(tmp_path / "c.json.gz", ["", *SHORT_DOCUMENTS])),
        Text(write_lines(tmp_path / "d.ndjson", with_body)),
        Text(write_lines(tmp_path / "e.txt", with_both), field="body"),
    ]
    assert len({dataset.fingerprint for dataset in datasets}) == 1


def test_file_names_and_eval_source_choose_the_split(tmp_path):
    for name, count in {"train-0": 100, "more": 50, "validation": 20, "test/part": 7}.items():
        write_texts(tmp_path / f"{name}.jsonl", [f"{name} {index}" for index in range(count)])
    by_name = Text(tmp_path)
    assert "150 documents" in by_name.description
    assert "20 held out, 7 more for a test" in by_name.description
    assert len(extract_segments(next(by_name.eval_batches(9, split="test")), "inputs")) == 7

    by_eval_source = Text(tmp_path, eval_source=tmp_path / "more.jsonl")
    assert "100 documents" in by_eval_source.description
    assert "50 held out" in by_eval_source.description

    plain_text_file = write_texts(tmp_path / "a.txt", SHORT_DOCUMENTS)
    with pytest.raises(UserError, match="must hold documents"):
        read_epoch(Text(tmp_path / "more.jsonl", eval_source=plain_text_file))
    assert "not read: a.txt" in Text(tmp_path).description


@pytest.mark.parametrize(
    ("line", "message"),
    [
        pytest.param('{"text": "a', "not JSON", id="truncated"),
        pytest.param('["a"]', "not a JSON object", id="array"),
        pytest.param('{"Text": "a"}', "no field 'text'. Did you mean 'Text'", id="missing field"),
        pytest.param('{"text": 7}', "'text' is not text", id="number"),
        pytest.param('{"text": "\\ud800"}', "'text' is not text", id="surrogate"),
        pytest.param("x" * 2**19, "over the limit", id="long"),
    ],
)
def test_error_names_the_invalid_line(tmp_path, monkeypatch, line, message):
    monkeypatch.setattr(files, "MAX_EXAMPLE_CHARACTERS", 2**18)
    path = write_lines(tmp_path / "a.jsonl", [{"text": "a"}, "", line])
    with pytest.raises(UserError, match=f"a.jsonl, line 3: {message}"):
        read_epoch(Text(path))


def test_ambiguous_field_raises(tmp_path):
    with pytest.raises(UserError, match=r"Set `field`.*title, body"):
        read_epoch(Text(write_lines(tmp_path / "a.jsonl", [{"title": "a", "body": "b"}])))


def test_one_distinct_document_is_too_few(tmp_path):
    with pytest.raises(UserError, match="too small"):
        read_epoch(Text(write_texts(tmp_path / "a.jsonl", ["same"] * 9)))
