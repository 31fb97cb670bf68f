"""Packing examples into rows."""

import collections

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sketchax.data import Text
from sketchax.data.batching import packing
from sketchax.data.splitting import corpus
from tests.support.corpora import BOS, EOS, SHORT_DOCUMENTS, concatenate_batches, read_epoch
from tests.support.segments import extract_segments
from tests.support.text_files import write_texts

EXPECTED_DTYPES = {
    "inputs": np.int32,
    "targets": np.int32,
    "segments": np.int32,
    "positions": np.int32,
    "weights": np.float32,
}


@settings(derandomize=True, deadline=None, max_examples=30, database=None)
@given(st.integers(1, 300), st.integers(1, 2), st.integers(1, 40))
def test_no_row_overflows_or_is_empty(item_count, text_count, capacity):
    rng = np.random.default_rng(item_count)
    sizes = rng.integers(1, capacity + 1, (item_count, text_count))
    rows = packing.assign_rows(sizes, capacity, rng)
    for text_sizes in sizes.T:
        row_sizes = np.bincount(rows, text_sizes)
        assert row_sizes.min() >= 1
        assert row_sizes.max() <= capacity


@pytest.mark.parametrize(("text_count", "mean_size", "min_fill"), [(1, 15, 0.98), (1, 35, 0.95), (2, 15, 0.96)])
def test_rows_are_nearly_full(text_count, mean_size, min_fill):
    rng = np.random.default_rng(0)
    sizes = rng.gamma(9, mean_size / 9, (9000, 1)) + rng.normal(0, 2, (9000, text_count))
    sizes = np.clip(sizes, 2, 64).astype(int)
    row_count = packing.assign_rows(sizes, 64, rng).max() + 1
    assert sizes.sum() / (text_count * 64 * row_count) > min_fill


@pytest.mark.parametrize("length", [1, 20, 64])
def test_each_document_is_in_the_rows_once(tmp_path, monkeypatch, length):
    monkeypatch.setattr(packing, "_BLOCK_EXAMPLES", 150)
    monkeypatch.setattr(corpus, "_BLOCK_BYTES", 500)
    texts = SHORT_DOCUMENTS[: 60 * length]
    expected = collections.Counter()
    for text in texts:
        inputs = (BOS, *text.encode())
        targets = (*text.encode(), EOS)
        for start in range(0, len(inputs), length):
            expected[inputs[start : start + length], targets[start : start + length]] += 1

    dataset = Text(write_texts(tmp_path / "a.jsonl", texts), length)
    actual = collections.Counter()
    for batch in (read_epoch(dataset), concatenate_batches(dataset.eval_batches(7))):
        assert {name: array.dtype for name, array in batch.items()} == EXPECTED_DTYPES
        np.testing.assert_array_equal(batch["weights"], batch["segments"] > 0)
        actual.update(zip(extract_segments(batch, "inputs"), extract_segments(batch, "targets"), strict=True))
    assert actual == expected
