"""Mixtures of sources."""

import numpy as np
import pytest

from sketchax.data import MaskedText, Subwords, Text
from sketchax.errors import UserError
from tests.support.corpora import DOCUMENTS, prepare_in_process, read_scored_targets, read_training_rows
from tests.support.text_files import generate_sentences, write_texts


@pytest.fixture
def weights(tmp_path, web_directory):
    """Lower-case documents and upper-case plain text."""
    book = write_texts(tmp_path / "book.txt", [line.upper() for line in generate_sentences(1, 900)])
    return {str(web_directory): 3, str(book): 1}


def test_mixture_keeps_its_fractions_and_each_source_its_epochs_and_held_out_rows(weights):
    web, book = weights
    dataset = Text(weights, 32)
    separate = {name: Text(name, 32) for name in weights}
    batch = read_training_rows(dataset, 400)
    is_book = (batch["inputs"] == ord("W")).any(axis=1)
    assert np.abs(np.cumsum(is_book) - np.arange(1, 401) / 4).max() <= 2
    for name, is_selected in {web: ~is_book, book: is_book}.items():
        expected = read_training_rows(separate[name], is_selected.sum())
        np.testing.assert_array_equal(batch["targets"][is_selected], expected["targets"])
    assert dataset.get_source_fractions("eval") == {web: 0.75, book: 0.25}
    assert not dataset.get_source_fractions("test")

    dataset.reserve_test()
    assert list(dataset.get_source_fractions("test")) == [web, book]
    for name in weights:
        halves = [read_scored_targets(dataset, f"{split}/{name}") for split in ("eval", "test")]
        np.testing.assert_array_equal(np.concatenate(halves), read_scored_targets(separate[name]))
    assert dataset.fingerprint != Text({web: 1, book: 1}, 32).fingerprint


def test_subwords_are_fitted_to_every_source(weights):
    dataset = MaskedText(weights, tokenizer=Subwords(400))
    assert len(dataset.tokenizer.encode(" w W")) == 2
    assert read_training_rows(dataset, 8)["weights"].any()


def test_invalid_mixtures_raise(tmp_path, web_directory, shard_directory):
    copy = write_texts(tmp_path / "copy.txt", DOCUMENTS)
    cases = [
        ({web_directory: 0}, "a weight above 0"),
        ({}, "needs a source"),
        ({web_directory: 1, copy: 1e-9}, "below the limit"),
        ({web_directory: 1, web_directory / "a.jsonl": 1}, "which the second trains on"),
        ({web_directory: 1, copy: 1}, "in the training data too"),
        ({web_directory: 1, shard_directory: 1}, "To mix token shards with text"),
    ]
    for source, message in cases:
        with pytest.raises(UserError, match=message):
            read_training_rows(Text(source), 1)


def test_overlap_is_detected_in_prepared_sources(web_directory, tmp_path):
    with pytest.raises(UserError, match="which the second trains on"):
        prepare_in_process(Text({web_directory: 1, web_directory / "a.jsonl": 1}), tmp_path / "nested")

    prepared = prepare_in_process(Text(web_directory), tmp_path / "first")
    copy = write_texts(tmp_path / "copy.txt", DOCUMENTS)
    for second in (copy, prepare_in_process(Text(copy), tmp_path / "second")):
        with pytest.raises(UserError, match="in the training data too"):
            read_training_rows(Text({prepared: 1, second: 1}), 1)

    other = write_texts(tmp_path / "other.jsonl", generate_sentences(1, 900))
    disjoint = prepare_in_process(Text({web_directory: 1, other: 1}), tmp_path / "disjoint")
    assert read_training_rows(Text(disjoint), 8)["weights"].any()


def test_overlap_of_a_test_split_with_another_source_is_detected(tmp_path):
    for seed, name in enumerate(["train.txt", "valid.txt", "test.txt"]):
        write_texts(tmp_path / "named" / name, generate_sentences(seed))
    test_sentences = generate_sentences(2)
    unrelated_sentences = generate_sentences(5, 900)
    other = write_texts(tmp_path / "other.txt", unrelated_sentences + test_sentences)
    source = {tmp_path / "named": 1, other: 1}
    with pytest.raises(UserError, match="of the test split is in the training data"):
        read_training_rows(Text(source), 1)
    write_texts(other, unrelated_sentences + test_sentences[:40])
    assert "% of test is training data too" in Text(source).description
