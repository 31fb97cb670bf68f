"""Image classification on IDX files, a TFDS data set, or synthetic digits."""

import math
from collections.abc import Mapping
from typing import final

import numpy as np

from sketchax.data.batching.rows import Batch
from sketchax.data.dataset import LazyDataset
from sketchax.data.sources import tfds
from sketchax.data.sources.files import Source
from sketchax.data.sources.idx import read_idx_images
from sketchax.data.sources.labelled_images import ImageSource, LabelledImages
from sketchax.data.sources.listing import HELD_OUT_SPLITS
from sketchax.data.sources.splits import describe_held_out_fraction, format_origins
from sketchax.data.sources.synthetic_digits import draw_digits
from sketchax.data.splitting.overlap import check_overlap
from sketchax.data.token_store.digests import compute_array_digest
from sketchax.errors import UserError, check_integer

_HELD_OUT_FRACTION = 0.1
_MAX_SIZE = 2**12


@final
class Images(LazyDataset):
    """Labelled images, scaled to [0, 1] and then centered on the training split's mean image.

    A batch has float32 `inputs` (B, H, W, C), int32 `targets` (B,) and `weights` (B,).

    Args:
        source: A directory of IDX files named as MNIST's are, or a TFDS source. None is a small set of synthetic
            digits.
        size: Scales and crops each TFDS image to a square with this side.
        label: The TFDS feature to predict, instead of the data set's own.

    Attributes:
        image_shape: (H, W, C).
        num_classes: One more than the largest label.
    """

    def __init__(self, source: Source | None = None, size: int | None = None, label: str | None = None) -> None:
        if size is not None:
            check_integer("Images.size", size, minimum=1, maximum=_MAX_SIZE)
        self._source = source
        self._size = size
        self._label = label

    def _load(self) -> None:
        source = self._read_source()
        _check_equal_shapes(source)
        splits = dict(source.splits)
        origins = dict(source.origins)
        if "eval" not in splits:
            splits["train"], splits["eval"] = _hold_out_images(source.name, splits["train"])
            origins["eval"] = describe_held_out_fraction(_HELD_OUT_FRACTION)
        overlap_lines = check_overlap(source.name, _measure_overlap(splits), source.options, self.on_split_error)

        held_out_splits = [splits[split] for split in HELD_OUT_SPLITS if split in splits]
        self._train = splits["train"]
        self._held_out = LabelledImages(
            np.concatenate([split.images for split in held_out_splits]),
            np.concatenate([split.labels for split in held_out_splits]),
        )
        self._mean_image = (self._train.images.mean(axis=0) / 255).astype(np.float32)
        self.image_shape: tuple[int, ...] = self._train.images.shape[1:]
        self.num_classes = int(max(self._train.labels.max(), self._held_out.labels.max())) + 1
        self.train_size = len(self._train.labels)
        self.eval_size = len(splits["eval"].labels)
        self.test_size = len(self._held_out.labels) - self.eval_size

        test_note = f" ({self.test_size:,} more for the test)" if self.test_size else ""  # Stored fingerprints hash it.
        summary = (
            f"{source.name}: {self.train_size:,} images for training and {self.eval_size:,} held out{test_note}, "
            f"{'x'.join(map(str, self.image_shape))}, {self.num_classes} classes"
        )
        self.description = "\n  ".join([summary, *format_origins(origins), *overlap_lines])
        self.fingerprint = compute_array_digest(f"images{test_note}", *self._train, *self._held_out)

    def _read_source(self) -> ImageSource:
        if self._source is not None and tfds.is_tfds(self._source):
            return tfds.read_image_features(self._source, self._size, self._label, self.on_split_error)
        if self._size is not None or self._label is not None:
            raise UserError("Images.size and Images.label apply to TFDS sources only.")
        if self._source is not None:
            return read_idx_images(self._source, self.on_split_error)
        splits = {
            "train": LabelledImages(*draw_digits(6000, seed=0)),
            "eval": LabelledImages(*draw_digits(1000, seed=1)),
        }
        return ImageSource("Synthetic seven-segment digits", splits, {"eval": "generated separately"}, options={})

    def _gather_train_batch(self, keys: np.ndarray, seeds: np.ndarray) -> Batch:
        return self._gather_images(self._train, keys)

    def _gather_eval_batch(self, indices: np.ndarray) -> Batch:
        return self._gather_images(self._held_out, indices)

    def _gather_images(self, split: LabelledImages, indices: np.ndarray) -> Batch:
        inputs = split.images[indices].astype(np.float32)
        inputs *= 1 / 255
        inputs -= self._mean_image
        targets = split.labels[indices].astype(np.int32)
        return {"inputs": inputs, "targets": targets, "weights": np.ones(len(indices), np.float32)}


def _check_equal_shapes(source: ImageSource) -> None:
    shapes = {name: split.images.shape[1:] for name, split in source.splits.items()}
    if len(set(shapes.values())) > 1:
        mismatch = ", but ".join(f"{name} images are {shape}" for name, shape in shapes.items())
        raise UserError(f"{source.name}: {mismatch}.")


def _hold_out_images(source_name: str, data: LabelledImages) -> tuple[LabelledImages, LabelledImages]:
    """Returns a training and an eval split. The latter is a random sample, since the data may be sorted by class."""
    count = len(data.labels)
    if count < 2:
        raise UserError(f"{source_name} has {count} labelled training examples, which is too few to hold any out.")
    eval_size = math.ceil(count * _HELD_OUT_FRACTION)
    train_size = count - eval_size
    eval_indices = np.sort(np.random.default_rng(0).choice(count, eval_size, replace=False))

    # Swap the eval examples to the end in place, which avoids a second copy of the images.
    misplaced_eval = eval_indices[eval_indices < train_size]
    misplaced_train = np.setdiff1d(np.arange(train_size, count), eval_indices)
    images = np.require(data.images, requirements="W")
    labels = np.require(data.labels, requirements="W")
    for array in (images, labels):
        eval_values = array[misplaced_eval]
        array[misplaced_eval] = array[misplaced_train]
        array[misplaced_train] = eval_values
    train_split = LabelledImages(images[:train_size], labels[:train_size])
    eval_split = LabelledImages(images[train_size:], labels[train_size:])
    return train_split, eval_split


def _measure_overlap(splits: Mapping[str, LabelledImages]) -> dict[str, float]:
    """Returns the fraction of each held-out split's images that are also training images."""
    hashes = {name: [hash(image.tobytes()) for image in split.images] for name, split in splits.items()}
    return {name: float(np.isin(hashes[name], hashes["train"]).mean()) for name in splits if name != "train"}
