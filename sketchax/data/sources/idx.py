"""Images and labels in IDX files, which are named as MNIST's are."""

import math
import re

import numpy as np

from sketchax.data.sources.files import ErrorHandler, Source, open_file
from sketchax.data.sources.labelled_images import MAX_IMAGE_BYTES, ImageSource, LabelledImages
from sketchax.data.sources.listing import Listing, format_name_list, list_source
from sketchax.data.sources.splits import assign_splits
from sketchax.errors import UserError
from sketchax.storage import File

_IDX_NAME = re.compile(r".*(images|labels)[-.]idx\d-ubyte(\.(gz|bz2|xz|zstd?))?", re.IGNORECASE)
_UNSIGNED_BYTE_TYPE = 8


def read_idx_images(source: Source, on_error: ErrorHandler) -> ImageSource:
    """Reads a source of IDX files.

    Args:
        source: A directory or a glob, with one file of images and one of labels for each split.
        on_error: Receives the message for an ambiguous split.

    Returns:
        The images of each split.
    """
    listing = list_source(source)
    names = _find_idx_names(listing)
    if listing.is_file or not names:
        raise UserError(f"{listing.path} is not a directory of IDX files, such as train-images-idx3-ubyte.")
    split_files = assign_splits(listing, names, on_error).use_test_as_eval()
    splits = {split: _read_split(listing.path, split, files) for split, files in split_files.files.items() if files}
    return ImageSource(listing.path, splits, split_files.describe_origins(), listing.options)


def _find_idx_names(listing: Listing) -> list[str]:
    """Returns one name for each IDX file. A download often has a second copy, compressed or in a directory."""
    names_by_stem: dict[str, str] = {}
    for name in sorted(listing.files, key=lambda name: name.count("/")):
        if not _IDX_NAME.fullmatch(name):
            continue
        *directories, file_name = name.split("/")
        directories = [directory for directory in directories if not _IDX_NAME.fullmatch(directory)]
        stem = re.split(r"[-.]idx", file_name)[0]
        names_by_stem.setdefault("/".join([*directories, stem]), name)
    return [name for name in listing.files if name in names_by_stem.values()]


def _read_split(source_name: str, split: str, files: list[File]) -> LabelledImages:
    normalized_names = {file: file.name.lower().replace(".", "-") for file in files}
    image_files = [file for file in files if "images-idx" in normalized_names[file]]
    label_files = [file for file in files if "labels-idx" in normalized_names[file]]
    if len(image_files) != 1 or len(label_files) != 1 or len(files) != 2:
        file_names = format_name_list([file.name for file in files])
        raise UserError(
            f"{source_name}: the {split} split needs one file of images and one of labels, such as "
            f"train-images-idx3-ubyte and train-labels-idx1-ubyte, and has {file_names}. "
            f"Select them with '{source_name}?train=FILES&eval=FILES'."
        )
    images = _read_array(image_files[0], allowed_ranks=(3, 4))
    labels = _read_array(label_files[0], allowed_ranks=(1,))
    if len(images) != len(labels):
        raise UserError(
            f"{image_files[0]} has {len(images):,} images, but {label_files[0]} has {len(labels):,} labels."
        )
    return LabelledImages(images.reshape(*images.shape[:3], -1), labels)


def _read_array(file: File, allowed_ranks: tuple[int, ...]) -> np.ndarray:
    with open_file(file) as stream:
        magic = stream.read(4)
        if magic not in [bytes([0, 0, _UNSIGNED_BYTE_TYPE, rank]) for rank in allowed_ranks]:
            raise UserError(
                f"{file} is not an IDX file of unsigned bytes with rank {' or '.join(map(str, allowed_ranks))}: "
                f"it starts with {magic!r}."
            )
        rank = magic[3]
        shape = tuple(int.from_bytes(stream.read(4), "big") for _ in range(rank))
        size = math.prod(shape)
        if not 0 < size <= MAX_IMAGE_BYTES:
            raise UserError(f"{file} declares shape {shape}, which is empty or over {MAX_IMAGE_BYTES / 2**30:g} GiB.")
        content = stream.read(size + 1)
    if len(content) < size:
        raise UserError(f"{file} is too short for its declared shape {shape}.")
    if len(content) > size:
        raise UserError(f"{file} is too long for its declared shape {shape}.")
    return np.frombuffer(content, np.uint8).reshape(shape)
