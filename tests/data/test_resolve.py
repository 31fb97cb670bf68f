"""How the data sets resolve a source: its splits and fields, and held-out data that is also training data."""

import json
import re

import pytest

from sketchax.data import Pairs, Text, WordPairs
from sketchax.errors import UserError
from tests.support.source_directories import write_files
from tests.support.text_files import generate_sentences, write_texts

PLAIN_NAMES = "part-0.txt valid.txt test.txt"
DOCUMENT_NAMES = "part-0.jsonl valid.jsonl test.jsonl"
PARALLEL_NAMES = "part-0.en part-0.de valid.en valid.de devtest.en devtest.de"


def get_scored_fingerprint(source, split=None):
    data = Text()
    data.score_only(str(source), split)
    return data.fingerprint


def rewrap_lines(lines):
    return re.findall(".{1,25} ", " ".join(lines).upper() + " ")


@pytest.mark.parametrize(
    ("dataset_class", "names"),
    [
        (Text, PLAIN_NAMES),
        (Text, DOCUMENT_NAMES),
        (WordPairs, PLAIN_NAMES),
        (WordPairs, DOCUMENT_NAMES),
        (Pairs, PARALLEL_NAMES),
    ],
)
def test_every_dataset_assigns_the_same_splits(tmp_path, dataset_class, names):
    data = dataset_class(write_files(tmp_path, f"{names} README.md"))
    expected = r"train: part-0\S+( part-0\S+)?\n  eval: valid.*\n  test: \w*test.*\n  not read: README.md"
    assert re.search(expected, data.description)
    if dataset_class is WordPairs:
        assert "text" not in data.words  # The name of a record's field.


@pytest.mark.parametrize("suffix", ["txt", "jsonl"])
def test_scoring_reads_the_files_of_one_split(tmp_path, suffix):
    write_files(tmp_path, f"train.{suffix} valid.{suffix} test.{suffix} README.md")
    eval_fingerprint = get_scored_fingerprint(tmp_path / f"valid.{suffix}")
    test_fingerprint = get_scored_fingerprint(tmp_path / f"test.{suffix}")
    assert eval_fingerprint != test_fingerprint
    assert get_scored_fingerprint(tmp_path) == eval_fingerprint
    assert get_scored_fingerprint(tmp_path, "test") == test_fingerprint
    (tmp_path / f"test.{suffix}").unlink()
    with pytest.raises(UserError, match="has no test split"):
        get_scored_fingerprint(tmp_path, "test")


def test_plain_text_has_a_test_split(tmp_path):
    text = Text(write_files(tmp_path, "train.txt valid.txt test.txt"))
    (batch,) = text.eval_batches(text.test_size, split="test")
    targets = batch["targets"][batch["weights"] > 0]
    assert text.tokenizer.decode(targets) == (tmp_path / "test.txt").read_text()[1:]


def test_only_string_field_is_not_chosen_if_its_name_is_uncommon(tmp_path):
    records = [
        {"id": f"id-{index}", "words": text.split(), "n": index} for index, text in enumerate(generate_sentences(0))
    ]
    path = tmp_path / "a.jsonl"
    path.write_text("\n".join(map(json.dumps, records)))
    with pytest.raises(UserError, match=r"field=NAME. Text fields: id. Other fields: words, n"):
        Text(path).train_batches(1, 0)
    assert Text(f"{path}?field=ID").description.endswith("field: id")


def test_json_lines_with_another_suffix_are_not_read_as_plain_text(tmp_path):
    path = write_texts(tmp_path / "a.jsonl", generate_sentences(0))
    documents_fingerprint = Text(path).fingerprint
    plain_fingerprint = Text(f"{path}?field=").fingerprint
    assert documents_fingerprint != plain_fingerprint

    path = path.rename(tmp_path / "part-00000")
    with pytest.raises(UserError, match="looks like JSON Lines"):
        Text(path).train_batches(1, 0)
    assert Text(f"{path}?field=text").fingerprint == documents_fingerprint
    assert Text(f"{path}?field=").fingerprint == plain_fingerprint


@pytest.mark.parametrize("held_out_name", ["valid", "test"])
@pytest.mark.parametrize(
    ("suffix", "copy_lines", "min_percent", "max_percent"),
    [
        ("txt", lambda lines: lines[100:], 100, 100),
        ("txt", lambda lines: lines[:120] + generate_sentences(9, 80), 50, 65),
        ("txt", lambda lines: lines[::-2], 75, 100),
        ("txt", rewrap_lines, 100, 100),
        ("jsonl", lambda lines: lines[:120:2] + generate_sentences(9, 40), 55, 65),
        ("jsonl", lambda lines: [" ".join(lines[start : start + 20]) for start in range(0, 200, 20)], 100, 100),
    ],
    ids=["slice", "part", "lines", "rewrapped", "documents", "joined"],
)
def test_held_out_copy_of_training_text_raises_with_its_percentage(
    tmp_path, held_out_name, suffix, copy_lines, min_percent, max_percent
):
    write_files(tmp_path, f"train.{suffix} valid.{suffix}")
    write_texts(tmp_path / f"{held_out_name}.{suffix}", copy_lines(generate_sentences(0)))
    with pytest.raises(UserError, match="in the training data") as error:
        Text(tmp_path).train_batches(1, 0)
    percent = int(re.search(r"(\d+)% of", str(error.value))[1])
    assert min_percent <= percent <= max_percent
    assert "overlap: " in Text(f"{tmp_path}?max_overlap=1").description


@pytest.mark.parametrize(
    ("name", "create_lines"),
    [
        ("a.txt", lambda: generate_sentences(0, 2000) + generate_sentences(0, 2000)[170:]),
        ("a.txt", lambda: ["ab"] * 9000),
        ("a.jsonl", lambda: [f"{index} {' '.join(generate_sentences(index % 40, 9))}" for index in range(400)]),
    ],
    ids=["twice", "short lines", "near copies"],
)
def test_automatic_split_of_repeated_text_raises(tmp_path, name, create_lines):
    path = write_texts(tmp_path / name, create_lines())
    for dataset_class in (Text, WordPairs):
        with pytest.raises(UserError, match="% of the eval split is in the training data"):
            dataset_class(path).train_batches(1, 0)


def test_small_overlap_of_pairs_is_reported_and_a_full_copy_raises(tmp_path):
    write_files(tmp_path, "train.en train.de valid.en valid.de")
    write_texts(tmp_path / "valid.en", generate_sentences(0)[:20] + generate_sentences(9, 180))
    assert "overlap: 10% of eval" in Pairs(tmp_path).description
    write_texts(tmp_path / "valid.en", generate_sentences(0))
    with pytest.raises(UserError, match="100% of the eval split"):
        Pairs(tmp_path).train_batches(1, 0)
