"""The contract of every dataset on the order of its examples."""

import functools
import itertools

import numpy as np
import pytest

from sketchax.data import Dataset, Images, MaskedText, Pairs, Text, WordPairs
from sketchax.data.batching import shuffle
from sketchax.data.token_store import cache
from sketchax.errors import UserError
from tests.support.corpora import concatenate_batches, read_training_rows, slice_batch
from tests.support.text_files import write_lines


class Squares(Dataset):
    """A user's own dataset."""

    train_size = 300
    eval_size = 40
    first_number = 0

    def examples(self, split, indices, seeds):
        split_offset = {"train": 0, "eval": 1000, "test": 2000}[split]
        numbers = self.first_number + split_offset + indices
        return {"inputs": numbers[:, None] + seeds[:, None] % 2 / 10, "targets": numbers**2}


@pytest.fixture(scope="module")
def source_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("sources")
    rng = np.random.default_rng(0)
    words = [f"w{number}" for number in rng.integers(300, size=4000)]
    (directory / "words.txt").write_text(" ".join(words))
    records = [{"en": " ".join(words[index : index + 1 + index % 5]), "de": words[index]} for index in range(1000)]
    write_lines(directory / "records.jsonl", records)

    (directory / "images").mkdir()
    images_header = np.array([0x803, 400, 4, 4], ">i4").tobytes()
    labels_header = np.array([0x801, 400], ">i4").tobytes()
    (directory / "images/train-images-idx3-ubyte").write_bytes(images_header + rng.bytes(400 * 16))
    (directory / "images/train-labels-idx1-ubyte").write_bytes(labels_header + bytes(range(10)) * 40)
    return directory


@pytest.fixture(scope="module", params=["text", "documents", "masked", "pairs", "images", "word_pairs", "subclass"])
def create_dataset(request, source_directory):
    words = source_directory / "words.txt"
    records = source_directory / "records.jsonl"
    factories = {
        "text": lambda: Text(words, 16),
        "documents": lambda: Text(records, 16, field="en"),
        "masked": lambda: MaskedText(words, 16),
        "pairs": lambda: Pairs(records, sequence_length=32, held_out=0.1),
        "images": lambda: Images(source_directory / "images"),
        "subclass": Squares,
        "word_pairs": lambda: WordPairs(words),
    }
    return factories[request.param]


@pytest.fixture(scope="module")
def dataset(create_dataset):
    return create_dataset()


def test_order_is_independent_of_batch_size_across_epochs(dataset):
    count = 2 * dataset.train_size + 5
    np.testing.assert_equal(read_training_rows(dataset, count, 37), read_training_rows(dataset, count))


def test_resumes_at_any_position(dataset):
    position = dataset.train_size - 3
    expected = slice_batch(read_training_rows(dataset, position + 50, 64), slice(position, None))
    np.testing.assert_equal(read_training_rows(dataset, 50, 7, position), expected)


def test_resumes_without_replay(dataset):
    expected = slice_batch(read_training_rows(dataset, 8, position=10**15), slice(4, None))
    np.testing.assert_equal(read_training_rows(dataset, 4, position=10**15 + 4), expected)


def test_each_seed_and_epoch_has_a_distinct_order(dataset):
    orders = set()
    for seed, epoch in itertools.product(range(3), range(3)):
        batch = read_training_rows(dataset, 32, position=epoch * dataset.train_size, seed=seed)
        first_array = next(iter(batch.values()))
        orders.add(first_array.tobytes())
    assert len(orders) == 9


def test_evaluation_pads_with_weight_zero(dataset):
    size = dataset.eval_size
    (expected,) = dataset.eval_batches(size)
    padded = concatenate_batches(dataset.eval_batches(size - 1, limit=10**6))
    assert padded["weights"].dtype == np.float32
    assert len(padded["weights"]) == 2 * (size - 1)
    assert not padded["weights"][size:].any()
    np.testing.assert_equal(slice_batch(padded, slice(size)), expected)


def test_limited_evaluation_uses_a_fixed_subset(dataset):
    subset = concatenate_batches(dataset.eval_batches(4, limit=12))
    assert len(subset["weights"]) == 12
    np.testing.assert_equal(concatenate_batches(dataset.eval_batches(6, limit=12)), subset)


@pytest.mark.parametrize(("arguments", "name"), [((0, 0), "batch_size"), ((2.5, 0), "batch_size"), ((1, -1), "seed")])
def test_invalid_arguments_raise(dataset, arguments, name):
    with pytest.raises(UserError, match=name):
        dataset.train_batches(*arguments)


@pytest.mark.parametrize("rows", [[0], [6], [5, 1, 2]])
def test_selected_rows_equal_those_of_the_whole_batch(dataset, rows):
    def read_training_batches(rows=None):
        return itertools.islice(dataset.train_batches(7, 3, dataset.train_size - 9, rows), 3)

    read_eval_batches = functools.partial(dataset.eval_batches, 7)
    read_limited_batches = functools.partial(dataset.eval_batches, 7, limit=13)
    for read_batches in (read_training_batches, read_eval_batches, read_limited_batches):
        for selected, whole in zip(read_batches(rows=np.array(rows)), read_batches(), strict=True):
            np.testing.assert_equal(selected, slice_batch(whole, rows))


def test_reserved_test_split_is_the_second_half(create_dataset, dataset):
    with pytest.raises(UserError, match="no test split"):
        dataset.eval_batches(1, split="test")
    reserved = create_dataset()
    reserved.reserve_test()
    assert reserved.test_size == dataset.eval_size // 2
    reserved.reserve_test()
    assert reserved.fingerprint == dataset.fingerprint
    halves = [*reserved.eval_batches(reserved.eval_size), *reserved.eval_batches(reserved.test_size, split="test")]
    (expected,) = dataset.eval_batches(dataset.eval_size)
    np.testing.assert_equal(concatenate_batches(halves), expected)


def test_unmapped_arrays_and_small_shuffle_blocks_give_the_same_batches(create_dataset, dataset, monkeypatch):
    def read_all_rows(dataset):
        return read_training_rows(dataset, dataset.train_size + 9, 50), concatenate_batches(dataset.eval_batches(5))

    expected = read_all_rows(dataset)
    monkeypatch.setattr(cache, "_MAX_MAPPED_BYTES", 0)
    monkeypatch.setattr(shuffle, "_BLOCK_SIZE", 37)
    np.testing.assert_equal(read_all_rows(create_dataset()), expected)


def test_subclass_needs_only_sizes_and_examples():
    dataset = Squares()
    dataset.test_size = 3
    (batch,) = dataset.eval_batches(4, split="test")
    dtypes = {name: str(array.dtype) for name, array in batch.items()}
    assert dtypes == {"inputs": "float32", "targets": "int32", "weights": "float32"}
    assert batch["targets"].tolist() == [2000**2, 2001**2, 2002**2, 0]
    assert batch["weights"].tolist() == [1, 1, 1, 0]
    assert "300 examples" in dataset.description


def test_default_fingerprint_depends_on_the_examples():
    shifted = Squares()
    shifted.first_number = 1
    assert Squares().fingerprint == Squares().fingerprint != shifted.fingerprint


def test_examples_with_the_wrong_row_count_raise():
    dataset = Squares()
    dataset.examples = lambda split, indices, seeds: {"inputs": np.zeros(3)}
    with pytest.raises(UserError, match="a row for each of 2 indices"):
        next(dataset.train_batches(2, 0))


def test_oversized_batch_raises_before_allocating(dataset):
    with pytest.raises(UserError, match="over the limit"):
        dataset.train_batches(10**9, 0)


def test_oversized_rows_raise_before_allocating():
    with pytest.raises(UserError, match="over the limit"):
        Text(sequence_length=10**8)
    with pytest.raises(UserError, match="over the limit"):
        Text(sequence_length=10**6).train_batches(10**3, 0)
