"""The formats of files of records.

To add a format, write a function `(file, options) -> Iterator[Record]`, and list it with its suffixes in `FORMATS`.
Documents, conversations and pairs can then be read from it, compressed or not, locally or from `gs://`.
"""

import dataclasses
from collections.abc import Callable, Iterator, Sequence

from sketchax.data.sources.files import WHOLE_FILE, ErrorHandler, Portion, get_compression, get_suffix, raise_error
from sketchax.data.sources.formats import csv_rows, json_rows
from sketchax.data.sources.formats.records import ReadOptions, Record
from sketchax.storage import File

__all__ = [
    "AMBIGUOUS_SUFFIXES",
    "FORMATS",
    "ReadOptions",
    "Record",
    "RecordFormat",
    "has_record_suffix",
    "is_divisible",
    "read_records",
]


@dataclasses.dataclass(frozen=True)
class RecordFormat:
    """A file format.

    Attributes:
        suffixes: The lowercase suffixes of its files, before that of any compression.
        read: Streams a file's records.
        is_divisible: Returns whether `read` supports `options.portion` for an uncompressed file, so that several
            workers can read it. By default, one worker reads a whole file.
    """

    suffixes: tuple[str, ...]
    read: Callable[[File, ReadOptions], Iterator[Record]]
    is_divisible: Callable[[File], bool] = lambda file: False


def _read_parquet(file: File, options: ReadOptions) -> Iterator[Record]:
    from sketchax.data.sources.formats import arrow_rows  # pyarrow is slow to import.

    return arrow_rows.read_parquet(file, options)


def _read_arrow(file: File, options: ReadOptions) -> Iterator[Record]:
    from sketchax.data.sources.formats import arrow_rows

    return arrow_rows.read_arrow(file, options)


JSON = RecordFormat((*json_rows.JSON_LINES_SUFFIXES, ".json"), json_rows.read_json, json_rows.is_json_lines)
CSV = RecordFormat((".csv", ".tsv"), csv_rows.read_csv)
PARQUET = RecordFormat((".parquet", ".pq"), _read_parquet, is_divisible=lambda file: True)
ARROW = RecordFormat((".arrow", ".feather"), _read_arrow)

FORMATS = [JSON, CSV, PARQUET, ARROW]

AMBIGUOUS_SUFFIXES = {".json", *CSV.suffixes}
"""Suffixes of records that are also common for configuration or metadata beside other data."""


def read_records(
    file: File,
    columns: Sequence[str] | None = None,
    portion: Portion = WHOLE_FILE,
    on_error: ErrorHandler = raise_error,
) -> Iterator[Record]:
    """Streams a file's records.

    Args:
        file: Its name gives the format and any compression. An unknown suffix is read as JSON.
        columns: The fields that the caller needs. A columnar format then reads no others.
        portion: A part of a file for which `is_divisible` is true.
        on_error: Receives the message for an invalid row, which is skipped if it returns.

    Returns:
        The records. Nested values are lists and dicts, and CSV cells are strings.
    """
    record_format = _find_format(file) or JSON
    return record_format.read(file, ReadOptions(columns, portion, on_error))


def has_record_suffix(file: File) -> bool:
    """Returns whether the suffix of `file` is that of one of `FORMATS`."""
    return _find_format(file) is not None


def is_divisible(file: File) -> bool:
    """Returns whether a portion of `file`, which has records or plain text, can be read without the preceding ones."""
    if get_compression(file):
        return False
    record_format = _find_format(file)
    return record_format is None or record_format.is_divisible(file)


def _find_format(file: File) -> RecordFormat | None:
    suffix = get_suffix(file)
    return next((record_format for record_format in FORMATS if suffix in record_format.suffixes), None)
