"""A TFDS data set as a source of labelled images."""

import dataclasses
import io
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from sketchax.data.sources.files import ErrorHandler, Source
from sketchax.data.sources.labelled_images import MAX_IMAGE_BYTES, ImageSource, LabelledImages
from sketchax.data.sources.tfds._dataset import Features, PreparedDataset, load
from sketchax.errors import UserError, check_choice
from sketchax.utils import extras

MAX_CLASSES = 2**20

_COMMON_LABEL_NAMES = ("label", "labels", "class", "class_label", "category", "target", "digit")
_GRAYSCALE_MODES = ("1", "L", "LA")


def read_image_features(source: Source, size: int | None, label: str | None, on_error: ErrorHandler) -> ImageSource:
    """Decodes the labelled examples of a TFDS data set.

    Args:
        source: A source for which `is_tfds` is true.
        size: The side of the square that each image is scaled and cropped to. With None, all must have one size.
        label: The integer feature to predict, or None for the data set's own.
        on_error: Receives the message if the only candidate for a feature has an uncommon name.

    Returns:
        The images of each split that has labelled examples. They have one channel if all are grayscale, or else three.
    """
    dataset = load(source)
    extras.import_optional("PIL")
    image_feature = dataset.options.get("field") or _choose_image_feature(dataset, on_error)
    label_feature = label or _choose_label_feature(dataset, on_error)
    check_choice("field", image_feature, dataset.image_features)
    check_choice("Images.label", label_feature, dataset.integer_features)

    splits = _decode_splits(dataset, _create_decoder(dataset, image_feature, label_feature, size))
    if "train" not in splits:
        raise UserError(f"{dataset.name} has no labelled examples in {dataset.splits['train']}.")
    origins = {split: f"the TFDS split {dataset.splits[split]}" for split in splits}
    origins["field"] = f"{image_feature}, {label_feature}"
    return ImageSource(dataset.name, splits, origins, dataset.options)


@dataclasses.dataclass(frozen=True)
class _ExampleDecoder:
    """Converts an example to pixels of shape `image_shape` and a label. An invalid example raises `ValueError`."""

    image_feature: str
    label_feature: str
    image_shape: tuple[int, int, int]
    should_resize: bool

    def decode(self, features: Features) -> tuple[np.ndarray, int]:
        from PIL import ImageOps

        height, width, channel_count = self.image_shape
        image = _open_image(features, self.image_feature).convert("L" if channel_count == 1 else "RGB")
        if self.should_resize:
            image = ImageOps.fit(image, (width, height))
        if image.size != (width, height):
            raise ValueError(
                f"the image is {image.height}x{image.width}, but the first is {height}x{width}. Set Images.size"
            )
        labels = features[self.label_feature].int64_list.value
        if len(labels) != 1 or labels[0] >= MAX_CLASSES:
            raise ValueError(f"{self.label_feature!r} is not one class index below {MAX_CLASSES:,}")
        return np.asarray(image).reshape(self.image_shape), labels[0]


def _create_decoder(
    dataset: PreparedDataset, image_feature: str, label_feature: str, size: int | None
) -> _ExampleDecoder:
    def is_grayscale(features: Features) -> bool:
        return _open_image(features, image_feature, header_only=True).mode in _GRAYSCALE_MODES

    are_all_grayscale = all(all(dataset.read_examples(split, is_grayscale)) for split in dataset.splits)
    channel_count = 1 if are_all_grayscale else 3
    if size:
        image_shape = (size, size, channel_count)
    else:
        first_image = next(dataset.read_examples("train", lambda features: _open_image(features, image_feature)))
        image_shape = (first_image.height, first_image.width, channel_count)
    return _ExampleDecoder(image_feature, label_feature, image_shape, should_resize=bool(size))


def _decode_splits(dataset: PreparedDataset, decoder: _ExampleDecoder) -> dict[str, LabelledImages]:
    """Decodes all splits into one array, and returns views of it."""
    example_count = sum(dataset.sizes.values())
    shape = (example_count, *decoder.image_shape)
    if math.prod(shape) > MAX_IMAGE_BYTES:
        raise UserError(
            f"{dataset.name} decodes to {shape} bytes, over {MAX_IMAGE_BYTES / 2**30:g} GiB. "
            "Set a smaller Images.size, or select a slice such as ?train=train[:10%]."
        )
    images = np.empty(shape, np.uint8)
    labels = np.empty(example_count, np.int32)
    splits = {}
    stop = 0
    for split in dataset.splits:
        start = stop
        for pixels, label in dataset.read_examples(split, decoder.decode):
            if label >= 0:  # TFDS gives an unlabelled example the label -1.
                images[stop] = pixels
                labels[stop] = label
                stop += 1
        if stop > start:
            splits[split] = LabelledImages(images[start:stop], labels[start:stop])
    return splits


def _open_image(features: Features, name: str, header_only: bool = False) -> Any:
    """Returns the feature `name` as a PIL image, or raises `ValueError`."""
    from PIL import Image

    try:
        (content,) = features[name].bytes_list.value
        image = Image.open(io.BytesIO(content), formats=["PNG", "JPEG", "BMP"])
        if not header_only:
            image.load()
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError):
        raise ValueError(f"{name!r} is not an image that can be decoded") from None
    if image.mode.startswith(("I", "F")):
        raise ValueError(f"{name!r} has more than 8 bits per channel")
    return image


def _choose_image_feature(dataset: PreparedDataset, on_error: ErrorHandler) -> str:
    candidates = dataset.image_features
    if len(candidates) == 1:
        return candidates[0]
    return _choose_feature(dataset, candidates, ["image"], "image", "End the source in ?field=NAME.", on_error)


def _choose_label_feature(dataset: PreparedDataset, on_error: ErrorHandler) -> str:
    candidates = dataset.integer_features
    return _choose_feature(dataset, candidates, _COMMON_LABEL_NAMES, "label", "Set Images.label.", on_error)


def _choose_feature(
    dataset: PreparedDataset,
    candidates: list[str],
    common_names: Sequence[str],
    purpose: str,
    advice: str,
    on_error: ErrorHandler,
) -> str:
    """Returns the candidate that the data set declares as supervised, or else the first that has a common name."""
    for name in (*dataset.supervised, *common_names):
        if name in candidates:
            return name
    if not candidates:
        raise UserError(f"{dataset.name} has no {purpose} feature, only {', '.join(dataset.feature_names)}.")
    message = f"{dataset.name} does not declare which of {', '.join(candidates)} is the {purpose}. {advice}"
    if len(candidates) > 1:
        raise UserError(message)
    on_error(message)
    return candidates[0]
