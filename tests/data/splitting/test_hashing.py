"""A corpus over the limit of an exact split has one held-out split, whether it is cached, streamed or prepared."""

import numpy as np
import pytest

from sketchax.data import Text
from sketchax.data.loaders import streaming
from sketchax.data.splitting import hashing, large_corpus
from tests.support.corpora import (
    DOCUMENTS,
    force_streaming,
    prepare_in_process,
    read_scored_targets,
    read_training_rows,
    shrink_units,
)
from tests.support.text_files import write_texts


def find_document_indices(dataset, ids):
    """Returns the numbers with which the `DOCUMENTS` among `ids` start."""
    text = dataset.tokenizer.decode(ids.ravel())
    return {index for index, document in enumerate(DOCUMENTS) if len(document) > 20 and document in text}


def test_streaming_starts_above_the_limit_of_an_exact_split():
    assert hashing.MAX_EXACT_SPLIT_SIZE < streaming.MAX_CACHED_BYTES


@pytest.mark.parametrize("name", ["a.txt", "a.txt.gz", "a.jsonl"])
def test_split_is_independent_of_the_loader(tmp_path, monkeypatch, name):
    shrink_units(monkeypatch)
    monkeypatch.setattr(hashing, "MAX_EXACT_SPLIT_SIZE", 20_000)
    monkeypatch.setattr(large_corpus, "SAMPLE_CHARACTERS", 20_000)
    path = write_texts(tmp_path / name, DOCUMENTS)
    cached = Text(path, 256, held_out=0.2)
    assert "streamed" not in cached.description
    force_streaming(monkeypatch)
    streamed = Text(path, 256, held_out=0.2)
    assert "streamed" in streamed.description
    prepared = Text(prepare_in_process(streamed, tmp_path / "prepared"), 256)

    held_out_indices = find_document_indices(cached, read_scored_targets(cached))
    assert len(held_out_indices) > 50
    for dataset in (cached, streamed, prepared):
        assert find_document_indices(dataset, read_scored_targets(dataset)) == held_out_indices
        trained_indices = find_document_indices(dataset, read_training_rows(dataset, 400)["targets"])
        assert len(trained_indices) > 300
        assert not trained_indices & held_out_indices


def test_corpus_of_a_few_long_texts_holds_one_out():
    examples = [(f"Book {index}",) for index in range(20)]
    hashes = np.array([hashing.hash_text(text) for (text,) in examples], np.uint64)
    threshold = hashing.compute_hash_threshold(examples, 1e-9, max_characters=125)
    assert (hashes < threshold).sum() == 1
