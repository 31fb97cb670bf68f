"""What a source of images returns."""

import dataclasses
from typing import NamedTuple

import numpy as np

MAX_IMAGE_BYTES = 2**31
"""The limit on the decoded size of an IDX file or a TFDS data set, which is held in memory."""


class LabelledImages(NamedTuple):
    """uint8 `images` of shape (count, height, width, channels), and integer `labels` of shape (count,)."""

    images: np.ndarray
    labels: np.ndarray


@dataclasses.dataclass(frozen=True)
class ImageSource:
    """The decoded images of a source.

    Attributes:
        name: The source, for messages.
        splits: The images of "train", and of "eval" and "test" if the source has them.
        origins: The text that a description shows for each split, for "field" and for "not read".
        options: The values after the source's `?`.
    """

    name: str
    splits: dict[str, LabelledImages]
    origins: dict[str, str]
    options: dict[str, str]
