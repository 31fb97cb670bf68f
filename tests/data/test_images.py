"""Images from IDX files and synthetic digits. sources/test_tfds.py covers TFDS."""

import gzip
import struct

import numpy as np
import pytest

from sketchax.data import Images
from sketchax.errors import UserError

IMAGES = np.random.default_rng(0).integers(256, size=(300, 3, 4), dtype=np.uint8)
LABELS = np.arange(100, dtype=np.uint8)


def encode_idx(array):
    return struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.tobytes()


def write_idx_split(directory, split, images, labels, separator="-", suffix=""):
    for kind, array in [("images", images), ("labels", labels)]:
        content = encode_idx(array)
        if suffix == ".gz":
            content = gzip.compress(content)
        (directory / f"{split}-{kind}{separator}idx{array.ndim}-ubyte{suffix}").write_bytes(content)


def write_idx_dataset(directory, **name_options):
    write_idx_split(directory, "train", IMAGES[:200], np.tile(LABELS, 2), **name_options)
    write_idx_split(directory, "t10k", IMAGES[200:], LABELS, **name_options)
    return directory


@pytest.mark.parametrize(("separator", "suffix"), [("-", ""), ("-", ".gz"), (".", "")])
def test_images_are_scaled_and_centered(tmp_path, separator, suffix):
    images = Images(write_idx_dataset(tmp_path, separator=separator, suffix=suffix))
    assert images.image_shape == (3, 4, 1)
    assert images.num_classes == 100
    expected = (IMAGES - IMAGES[:200].mean(axis=0)) / 255
    (eval_batch,) = images.eval_batches(100)
    assert [array.dtype for array in eval_batch.values()] == [np.float32, np.int32, np.float32]
    np.testing.assert_allclose(eval_batch["inputs"][..., 0], expected[200:], atol=1e-6)
    np.testing.assert_array_equal(eval_batch["targets"], LABELS)

    epoch = next(images.train_batches(200, seed=0))
    distances = np.abs(epoch["inputs"][:, None, ..., 0] - expected).sum(axis=(2, 3))
    indices = distances.argmin(axis=1)
    assert sorted(indices) == list(range(200))
    np.testing.assert_array_equal(epoch["targets"], indices % 100)


def test_limited_evaluation_is_spread_over_the_eval_split(tmp_path):
    batches = Images(write_idx_dataset(tmp_path)).eval_batches(5, 10)
    targets = np.concatenate([batch["targets"] for batch in batches])
    assert (targets // 10).tolist() == list(range(10))
    assert len(set(targets % 10)) > 3


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (encode_idx(IMAGES[:100])[:-1], "too short"),
        (encode_idx(IMAGES[:100]) + b"\0", "too long"),
        (encode_idx(IMAGES[:99]), "99 images, but"),
        (encode_idx(IMAGES[:100, :2]), r"eval images are \(2, 4, 1\)"),
        (encode_idx(LABELS), "not an IDX file"),
        (b"<html>", "not an IDX file"),
        (b"\0\0\x08\x03" + b"\xff" * 12, "over 2 GiB"),
    ],
    ids=range(7),
)
def test_invalid_idx_file_raises(tmp_path, content, message):
    (write_idx_dataset(tmp_path) / "t10k-images-idx3-ubyte").write_bytes(content)
    with pytest.raises(UserError, match=message):
        Images(tmp_path).eval_batches(1)


def test_missing_files_raise(tmp_path):
    with pytest.raises(UserError, match="holds no files"):
        Images(tmp_path).eval_batches(1)
    with pytest.raises(UserError, match="No file or directory"):
        Images(tmp_path / "x").eval_batches(1)


def test_options_select_idx_files_and_a_copied_split_raises(tmp_path):
    for split, start in {"a-train": 0, "a-test": 20, "b-train": 40, "b-test": 40}.items():
        write_idx_split(tmp_path, split, IMAGES[start : start + 20], LABELS[:20])
    with pytest.raises(UserError, match="one file of images and one of labels"):
        Images(tmp_path).eval_batches(1)
    assert "eval: a-test-images" in Images(f"{tmp_path}?train=a-train*&eval=a-test*&test=").description
    with pytest.raises(UserError, match="100% of the eval split"):
        Images(tmp_path / "b-*").eval_batches(1)


def test_default_digits_are_deterministic_and_partly_linearly_separable():
    images = Images()
    assert "synthetic" in images.description.lower()
    assert images.fingerprint == Images().fingerprint
    train_batch = next(images.train_batches(6000, 0))
    (eval_batch,) = images.eval_batches(1000)

    inputs = train_batch["inputs"].reshape(6000, -1).astype(np.float64)
    weights = np.linalg.solve(inputs.T @ inputs, inputs.T @ np.eye(10)[train_batch["targets"]])
    predictions = (eval_batch["inputs"].reshape(1000, -1) @ weights).argmax(axis=1)
    assert 0.4 < np.mean(predictions == eval_batch["targets"]) < 0.95
