"""Units: the files, or portions of files, in which a large corpus is read. Also estimates of a corpus's size."""

import dataclasses
import itertools
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from sketchax.data.sources import formats
from sketchax.data.sources.files import Portion, get_compression, get_suffix, open_file
from sketchax.data.sources.parts import ResolvedSource, SourcePart
from sketchax.data.token_store.cache import load_or_build
from sketchax.errors import UserError, check_choice
from sketchax.storage import File, get_file_size

UNIT_BYTES = 2**25  # Streamed runs and incomplete shard directories depend on it, so their digests cover it.

_ASSUMED_COMPRESSION_RATIO = 3
_MAX_TYPICAL_COMPRESSION_RATIO = 12


@dataclasses.dataclass(frozen=True)
class Unit:
    """A file, or a portion of a large file that can be read alone.

    Attributes:
        part: The source's part for the file.
        portion: Which portion of the file it is.
        file_size: The size of the whole file when the source was resolved.
        skips_errors: Whether invalid rows and bytes are skipped, and do not raise.
    """

    part: SourcePart
    portion: Portion
    file_size: int
    skips_errors: bool = False

    @property
    def size(self) -> int:
        """The approximate size in bytes, as stored."""
        return self.file_size // self.portion.count

    def read_texts(self) -> Iterator[str]:
        """Yields its documents, or its passages of plain text, except the blank ones."""
        file = self.part.files[0]
        if get_file_size(file) != self.file_size:
            raise UserError(f"{file} changed while it was being read. Run again once it is complete.")
        arguments = (self.portion, self._handle_error) if self.part.takes_portion else ()
        return (text for (text,) in self.part.read(*arguments) if text and not text.isspace())

    def _handle_error(self, message: str) -> None:
        if not self.skips_errors:
            raise UserError(
                f"{message} A run or a `prepare` that has begun cannot resume on edited files. "
                "To skip such input and resume, end the source in ?on_error=skip."
            ) from None
        print(f"Skipped: {message}", file=sys.stderr, flush=True)


def list_units(source: ResolvedSource) -> list[Unit]:
    """Returns the units of all parts of `source`, in order."""
    on_error = source.listing.options.get("on_error", "raise")
    check_choice(f"{source.name}: on_error", on_error, ("raise", "skip"))
    units = []
    for part in source.parts:
        file_size = get_file_size(part.files[0])
        count = 1
        if file_size > UNIT_BYTES and part.takes_portion and formats.is_divisible(part.files[0]):
            count = -(-file_size // UNIT_BYTES)
        for index in range(count):
            units.append(Unit(part, Portion(index, count), file_size, skips_errors=on_error == "skip"))
    return units


def read_units(units: Iterable[Unit]) -> Iterator[str]:
    """Yields the texts of all `units`, in order."""
    return itertools.chain.from_iterable(unit.read_texts() for unit in units)


def estimate_training_bytes(source: ResolvedSource) -> int:
    """Returns the approximate size of the training text of `source`, from the sizes of its files."""
    total_bytes = 0
    for file in source.get_files("train"):
        if get_compression(file) or get_suffix(file) in formats.PARQUET.suffixes:
            total_bytes += get_file_size(file) * _ASSUMED_COMPRESSION_RATIO
        else:
            total_bytes += get_file_size(file)
    return total_bytes


def exceeds_decompressed_size(files: Sequence[File], max_bytes: int) -> bool:
    """Returns whether `files` hold more than `max_bytes` once decompressed. It decompresses no more than that."""
    compressed_files = [file for file in files if get_compression(file)]
    remaining_bytes = max_bytes - sum(get_file_size(file) for file in files if not get_compression(file))
    if remaining_bytes < 0 or not compressed_files:
        return remaining_bytes < 0

    def build_entry(_: Path) -> dict[str, Any]:
        byte_count = 0
        for file in compressed_files:
            with open_file(file) as stream:
                while byte_count <= remaining_bytes and (content := stream.read(2**20)):
                    byte_count += len(content)
        return {"is_over_limit": byte_count > remaining_bytes}

    return load_or_build("decompressed", remaining_bytes, build_entry, compressed_files).info["is_over_limit"]


def is_highly_compressed(files: Sequence[File], min_bytes: int) -> bool:
    """Tells whether `estimate_training_bytes` greatly underestimates these files.

    Args:
        files: The training files of a source.
        min_bytes: The decompressed size up to which the result is False.

    Returns:
        Whether the compressed ones hold over `min_bytes`, and over 12 times their stored size.
    """
    compressed_files = [file for file in files if get_compression(file)]
    typical_bytes = _MAX_TYPICAL_COMPRESSION_RATIO * sum(map(get_file_size, compressed_files))
    return exceeds_decompressed_size(compressed_files, max(min_bytes, typical_bytes))
