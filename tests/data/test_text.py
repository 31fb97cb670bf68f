"""The options of `Text` and `MaskedText`."""

import sys
import sysconfig
from pathlib import Path

import numpy as np
import pytest

from sketchax.data import MaskedText, Text
from sketchax.data.sources.standard_library import list_standard_library_files
from sketchax.errors import UserError
from tests.support.corpora import (
    BOS,
    EOS,
    MASK,
    NUMBERED_TEXT,
    SHORT_DOCUMENTS,
    concatenate_batches,
    read_epoch,
    read_scored_targets,
    split_plain_text,
)
from tests.support.segments import extract_segments
from tests.support.text_files import write_texts


def test_fingerprint_depends_on_content_and_options(numbered_file, tmp_path):
    edited_file = tmp_path / "edited.txt"
    edited_file.write_bytes(b"1" + NUMBERED_TEXT[1:])
    datasets = [Text(numbered_file), Text(edited_file), Text(numbered_file, 64), Text(numbered_file, held_out=0.1)]
    assert len({dataset.fingerprint for dataset in datasets}) == 4


def test_invalid_sources_raise(tmp_path):
    messages = {tmp_path: "holds no files", tmp_path / "x": "No file", "": "empty"}
    for source, message in messages.items():
        with pytest.raises(UserError, match=message):
            Text(source).train_batches(1, 0)
    with pytest.raises(UserError, match="held_out"):
        Text(held_out=5)


def test_prompt_is_held_out(numbered_file):
    _, held_out_text = split_plain_text(numbered_file)
    assert Text(numbered_file).prompt in held_out_text.decode().splitlines()


def test_eval_source_is_held_out_whole_and_never_trained_on(numbered_file, tmp_path):
    eval_file = write_texts(tmp_path / "held.txt", ["Only for evaluation."])
    dataset = Text(tmp_path, 8, eval_source=eval_file)
    (batch,) = dataset.eval_batches(4)
    assert dataset.tokenizer.decode(batch["targets"][batch["weights"] > 0]) == "nly for evaluation.\n"
    assert f"{len(NUMBERED_TEXT):,} bytes for training" in dataset.description
    with pytest.raises(UserError, match="no file for training"):
        Text(eval_file, eval_source=eval_file).train_batches(1, 0)


def test_default_source_is_the_standard_library():
    dataset = Text()
    assert "standard-library" in dataset.description
    assert dataset.train_size * dataset.sequence_length > 3e6
    paths = list_standard_library_files()
    names = {f"{path.parent.name}/{path.name}" for path in paths}
    assert "json/decoder.py" in names
    assert not {"encodings/cp1252.py", "pydoc_data/topics.py", "test/test_os.py", "pip/__init__.py"} & names
    root = Path(sysconfig.get_path("stdlib"))
    module_names = {Path(path.relative_to(root).parts[0]).stem for path in paths}
    assert module_names <= sys.stdlib_module_names


def test_stdlib_variable_must_name_a_standard_library(tmp_path, monkeypatch):
    monkeypatch.setenv("SKETCHAX_STDLIB", str(tmp_path))
    with pytest.raises(UserError, match=r"has no os\.py"):
        Text().train_batches(1, 0)


@pytest.mark.parametrize("name", ["other.txt", "other.jsonl"])
def test_score_only_scores_the_whole_source_of_either_kind(tmp_path, name):
    dataset = Text(tmp_path / "missing.jsonl", 64, field="text")
    dataset.score_only(str(write_texts(tmp_path / name, SHORT_DOCUMENTS)))
    dataset.reserve_test()
    text = "".join(f"{line}\n" for line in SHORT_DOCUMENTS).encode()
    expected = {"other.txt": text[1:], "other.jsonl": text.replace(b"\n", bytes([EOS]))}[name]
    assert sorted(read_scored_targets(dataset)) == sorted(expected)
    assert not dataset.test_size


@pytest.mark.parametrize("name", ["a.jsonl", "a.txt"])
def test_masking_follows_bert(tmp_path, name):
    dataset = MaskedText(write_texts(tmp_path / name, SHORT_DOCUMENTS), 100)
    batch = next(dataset.train_batches(2000, 0))
    inputs = batch["inputs"]
    targets = batch["targets"]
    is_chosen = batch["weights"] > 0
    is_eligible = (batch["segments"] > 0) & (targets < BOS)

    assert not (is_chosen & ~is_eligible).any()
    assert (inputs == targets)[~is_chosen].all()
    expected_counts = np.maximum(1, np.rint(0.15 * is_eligible.sum(axis=1)))
    np.testing.assert_array_equal(is_chosen.sum(axis=1), expected_counts)
    assert np.mean(inputs[is_chosen] == MASK) == pytest.approx(0.8, abs=0.01)
    assert np.mean(inputs[is_chosen] == targets[is_chosen]) == pytest.approx(0.1, abs=0.01)
    assert set(inputs[is_chosen].tolist()) == {*range(BOS), MASK}
    fraction_by_column = is_chosen.sum(axis=0) / is_eligible.sum(axis=0).clip(1)
    assert np.abs(fraction_by_column - 0.15)[1:80].max() < 0.04


def test_masked_targets_are_the_whole_documents(tmp_path):
    dataset = MaskedText(write_texts(tmp_path / "a.jsonl", SHORT_DOCUMENTS), 100)
    batch = concatenate_batches([read_epoch(dataset), *dataset.eval_batches(3)])
    expected = [(BOS, *text.encode(), EOS) for text in SHORT_DOCUMENTS]
    assert sorted(extract_segments(batch, "targets")) == sorted(expected)
