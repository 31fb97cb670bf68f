"""Skip-gram pairs follow word2vec."""

import collections
import gzip

import numpy as np
import pytest

from sketchax.data import WordPairs, word_pairs
from sketchax.errors import UserError
from tests.support.corpora import NUMBERED_TEXT, read_epoch, split_plain_text


def write_words(directory, words):
    path = directory / "words.txt"
    path.write_text(" ".join(words), encoding="utf-8")
    return path


def write_repetitive_words(directory, words):
    return f"{write_words(directory, words)}?max_overlap=1"


@pytest.fixture(scope="module")
def zipf_file(tmp_path_factory):
    weights = 1 / np.arange(1, 51)
    ids = np.random.default_rng(0).choice(50, size=100_000, p=weights / weights.sum())
    return write_words(tmp_path_factory.mktemp("zipf"), (f"w{index}" for index in ids.tolist()))


@pytest.fixture(scope="module")
def zipf_counts(zipf_file):
    """How often the training text has each word."""
    training_text, _ = split_plain_text(zipf_file)
    return collections.Counter(training_text.decode().split())


@pytest.fixture(scope="module")
def zipf_dataset(zipf_file):
    return WordPairs(zipf_file)


def test_vocabulary_is_the_most_frequent_training_words(zipf_file, zipf_counts):
    assert WordPairs(zipf_file, vocab_size=10).words == [word for word, _ in zipf_counts.most_common(10)]
    dataset = WordPairs(zipf_file, min_count=1000)
    assert dataset.words == [word for word, count in zipf_counts.most_common() if count >= 1000]
    assert dataset.vocab_size == len(dataset.words)


def test_words_are_lower_cased_unicode(tmp_path):
    source = write_repetitive_words(tmp_path, ["Café, cafe\u0301; 'МИР' don’t don't snake_case हिन्दी"] * 2000)
    assert set(WordPairs(source).words) == {"café", "мир", "don't", "snake", "case", "हिन्दी"}


def test_negatives_follow_the_smoothed_unigram_distribution(zipf_dataset, zipf_counts):
    counts = np.array([zipf_counts[word] for word in zipf_dataset.words])
    expected = counts**0.75 / np.sum(counts**0.75)
    negatives = next(zipf_dataset.train_batches(100_000, seed=0))["contexts"][:, 1:]
    np.testing.assert_allclose(np.bincount(negatives.ravel()) / negatives.size, expected, rtol=0.06)
    assert np.mean(negatives[:, 0] == negatives[:, 1]) == pytest.approx(np.sum(expected**2), rel=0.06)


def test_frequent_words_are_subsampled(zipf_dataset, zipf_counts):
    counts = np.array([zipf_counts[word] for word in zipf_dataset.words])
    threshold = 1e-3 * counts.sum()
    expected = (np.sqrt(counts / threshold) + 1) * threshold
    actual = np.bincount(read_epoch(zipf_dataset)["centers"])
    assert np.all(np.abs(actual - expected) < 4 * np.sqrt(expected))


def test_contexts_are_neighbours_weighted_by_distance(tmp_path):
    source = write_repetitive_words(tmp_path, (str(index % 997) for index in range(40_000)))
    dataset = WordPairs(source, window=3, negatives=2)
    batch = read_epoch(dataset)
    assert batch["contexts"].shape == (dataset.train_size, 3)
    assert batch["contexts"].dtype == batch["centers"].dtype == np.int32
    numbers = np.array([int(word) for word in dataset.words])
    offsets = numbers[batch["contexts"][:, 0]] - numbers[batch["centers"]]
    frequencies = [np.mean(offsets == offset) for offset in range(-3, 4)]
    np.testing.assert_allclose(frequencies, np.array([1, 2, 3, 0, 3, 2, 1]) / 12, atol=0.01)


def test_padding_has_no_valid_id(zipf_dataset):
    (batch,) = zipf_dataset.eval_batches(zipf_dataset.eval_size + 2)
    assert batch["centers"][-2:].tolist() == [-1, -1]
    assert batch["contexts"][-2:].tolist() == [[-1] * 6] * 2
    assert batch["contexts"][:-2].min() >= 0


def test_fingerprint_depends_on_options(tmp_path):
    source = write_words(tmp_path, (f"w{index}" for index in np.random.default_rng(0).integers(50, size=3000)))
    variants = [{}, {"window": 2}, {"negatives": 2}, {"vocab_size": 9}, {"held_out": 0.2}]
    assert len({WordPairs(source, **options).fingerprint for options in variants}) == len(variants)


def test_too_few_words_raise(tmp_path):
    with pytest.raises(UserError, match="lower min_count"):
        WordPairs(write_words(tmp_path, ["each", "word", "occurs", "once"])).eval_batches(1)


def test_text_without_spaces_raises(tmp_path):
    code_points = np.random.default_rng(0).integers(0x4E00, 0x4E20, (900, 12))
    clauses = ["".join(map(chr, row)) + "。" for row in code_points]
    with pytest.raises(UserError, match="without spaces"):
        WordPairs(write_words(tmp_path, clauses)).eval_batches(1)


@pytest.mark.parametrize(("name", "compress"), [("a.txt", bytes), ("a.gz", gzip.compress)])
def test_text_over_the_size_limit_raises(tmp_path, monkeypatch, name, compress):
    monkeypatch.setattr(word_pairs, "MAX_TEXT_BYTES", len(NUMBERED_TEXT) - 1)
    (tmp_path / name).write_bytes(compress(NUMBERED_TEXT))
    with pytest.raises(UserError, match="over the limit"):
        WordPairs(tmp_path / name).eval_batches(1)
