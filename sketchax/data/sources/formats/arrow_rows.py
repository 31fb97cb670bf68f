"""The rows of a Parquet or Arrow file, as the values that the same data has in JSON.

Values of type `arrow.json` are parsed. A struct omits its null fields: its type has the union of all rows' keys, and
null stands for a key that the row lacks.
"""

import contextlib
import dataclasses
import io
import itertools
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from typing import IO, Any

import pyarrow
import pyarrow.parquet
from pyarrow import types

from sketchax.data.sources import files
from sketchax.data.sources.files import get_compression, open_file
from sketchax.data.sources.formats.json_rows import parse_json
from sketchax.data.sources.formats.records import ReadOptions, Record
from sketchax.errors import UserError
from sketchax.storage import File

_BATCH_ROWS = 256
_BATCH_BYTES = 2**24
# A page is decompressed whole, so a column chunk that exceeds both limits is refused from its metadata alone.
_MAX_CHUNK_BYTES = 2**27
_MAX_COMPRESSION_RATIO = 1000
_FILE_MAGIC = b"ARROW1"
_CONTINUATION_MARKER = b"\xff\xff\xff\xff"
_END_OF_STREAM_MARKER = _CONTINUATION_MARKER + bytes(4)
_LIST_TYPES = (
    pyarrow.ListType,
    pyarrow.LargeListType,
    pyarrow.FixedSizeListType,
    pyarrow.ListViewType,
    pyarrow.LargeListViewType,
)
_STRING_TYPES = (pyarrow.string(), pyarrow.large_string(), pyarrow.string_view())

NumberedBatches = Iterator[tuple[int, pyarrow.RecordBatch]]  # Each with the count of the file's rows before it.


@dataclasses.dataclass(frozen=True)
class TemporalValue:
    """A date, time or duration. It is never text, and `datetime` cannot represent all that Arrow can."""

    arrow_type: str

    def __repr__(self) -> str:
        return f"a {self.arrow_type} value"


def read_parquet(file: File, options: ReadOptions) -> Iterator[Record]:
    """Streams the rows of a Parquet file.

    Args:
        file: The file.
        options: Its `portion` selects row groups. If one of its `columns` is missing, all are read, so that an error
            can list them.

    Yields:
        Each row, numbered from the start of the file.
    """
    with _open_seekable(file) as stream, _wrap_arrow_errors(file, "Parquet"):
        yield from _convert_batches(file, _read_parquet_batches(file, stream, options))


def read_arrow(file: File, options: ReadOptions) -> Iterator[Record]:
    """Streams the rows of an Arrow IPC file or stream.

    Args:
        file: The file.
        options: Its `columns` apply as in `read_parquet`.

    Yields:
        Each row.
    """
    with _open_seekable(file) as stream, _wrap_arrow_errors(file, "Arrow"):
        yield from _convert_batches(file, _slice_ipc_batches(stream, options.columns))


@contextlib.contextmanager
def _wrap_arrow_errors(file: File, format_name: str) -> Iterator[None]:
    try:
        yield
    except MemoryError as error:
        raise UserError(f"Not enough memory to decode {file}: {error}. Write it in smaller batches.") from None
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        if isinstance(error, OSError) and (type(error) is not OSError or error.errno):
            raise  # The storage failed. For corrupt content, pyarrow raises a plain OSError with no errno.
        reason = str(error).partition("\n")[0].rstrip(".")
        raise UserError(f"{file} is not a valid {format_name} file: {reason}.") from None


@contextlib.contextmanager
def _open_seekable(file: File) -> Iterator[IO[bytes]]:
    with open_file(file) as stream:
        if not get_compression(file):
            yield stream
            return
        with tempfile.TemporaryFile() as decompressed:
            shutil.copyfileobj(stream, decompressed)
            decompressed.seek(0)
            yield decompressed


def _select_columns(requested_columns: Sequence[str] | None, available_columns: list[str]) -> list[str]:
    if requested_columns and set(requested_columns) <= set(available_columns):
        return list(requested_columns)
    return available_columns


def _read_parquet_batches(file: File, stream: IO[bytes], options: ReadOptions) -> NumberedBatches:
    reader = pyarrow.parquet.ParquetFile(stream, buffer_size=2**20, pre_buffer=False, page_checksum_verification=True)
    columns = _select_columns(options.columns, reader.schema_arrow.names)
    portion = options.portion
    start_group = reader.num_row_groups * portion.index // portion.count
    stop_group = reader.num_row_groups * (portion.index + 1) // portion.count
    row_offset = sum(reader.metadata.row_group(index).num_rows for index in range(start_group))
    for group_index in range(start_group, stop_group):
        batch_size = _choose_batch_size(file, reader.metadata.row_group(group_index), columns)
        for batch in reader.iter_batches(batch_size, [group_index], columns, use_threads=False):
            yield row_offset, batch.select(columns)
            row_offset += len(batch)


def _choose_batch_size(file: File, row_group: pyarrow.parquet.RowGroupMetaData, columns: list[str]) -> int:
    """Returns a row count that decodes to about `_BATCH_BYTES`, and refuses a row group that is over a limit."""
    prefixes = tuple(f"{name}." for name in columns)
    decoded_bytes = 0
    dictionary_bytes = 0
    for chunk in map(row_group.column, range(row_group.num_columns)):
        if not f"{chunk.path_in_schema}.".startswith(prefixes):
            continue
        size = chunk.total_uncompressed_size
        if size > max(_MAX_CHUNK_BYTES, _MAX_COMPRESSION_RATIO * chunk.total_compressed_size):
            raise UserError(
                f"{file}: column {chunk.path_in_schema!r} expands from {chunk.total_compressed_size:,} to {size:,} "
                f"bytes in one row group, over the limit of {_MAX_COMPRESSION_RATIO:,} to 1."
            )
        decoded_bytes += max(size, 8 * chunk.num_values)  # Run-length encoding stores many values in a few bytes.
        if chunk.has_dictionary_page:
            page_bytes = max(0, chunk.data_page_offset - chunk.dictionary_page_offset)
            dictionary_bytes += page_bytes * size // max(1, chunk.total_compressed_size)
    row_bytes = decoded_bytes // max(1, row_group.num_rows)
    max_row_bytes = 4 * files.MAX_EXAMPLE_CHARACTERS
    if row_bytes > max_row_bytes:
        raise UserError(f"{file}: a row decodes to {row_bytes:,} bytes, over the limit of {max_row_bytes:,}.")
    # At worst, a dictionary is one value that every row repeats.
    row_count = min(_BATCH_ROWS, _BATCH_BYTES // (row_bytes + 1), _MAX_CHUNK_BYTES // (dictionary_bytes + 1))
    return max(1, row_count)


def _slice_ipc_batches(stream: IO[bytes], columns: Sequence[str] | None) -> NumberedBatches:
    row_offset = 0
    for batch in _read_ipc_batches(stream):
        selected = batch.select(_select_columns(columns, batch.schema.names))
        for start in range(0, len(batch), _BATCH_ROWS):
            yield row_offset + start, selected.slice(start, _BATCH_ROWS)
        row_offset += len(batch)


def _read_ipc_batches(stream: IO[bytes]) -> Iterator[pyarrow.RecordBatch]:
    """Reads Arrow's file format, or its stream format, which Hugging Face's `datasets` writes."""
    magic = stream.read(len(_FILE_MAGIC))
    if magic == _FILE_MAGIC:
        reader = pyarrow.ipc.open_file(stream)
        yield from map(reader.get_batch, range(reader.num_record_batches))
        return
    size = stream.seek(0, io.SEEK_END)
    stream.seek(max(0, size - len(_END_OF_STREAM_MARKER)))
    if magic.startswith(_CONTINUATION_MARKER) and stream.read() != _END_OF_STREAM_MARKER:
        raise pyarrow.ArrowInvalid("it has no end-of-stream marker, so it is truncated or its writer was not closed")
    stream.seek(0)
    yield from pyarrow.ipc.open_stream(stream)
    if stream.tell() < size:
        raise pyarrow.ArrowInvalid(f"{size - stream.tell():,} bytes follow its end-of-stream marker")


def _convert_batches(file: File, batches: NumberedBatches) -> Iterator[Record]:
    for row_offset, batch in batches:
        for row_number, fields in enumerate(_convert_batch(file, row_offset, batch), row_offset + 1):
            yield Record(fields, file, row_number)


def _convert_batch(file: File, row_offset: int, batch: pyarrow.RecordBatch) -> list[dict[str, Any]]:
    rows: list[dict[str, Any]] = [{} for _ in range(len(batch))]
    for name, column in zip(batch.schema.names, batch.columns, strict=True):
        try:
            values = _convert_array(column)
        except UserError as error:
            location = f"{file}, rows {row_offset + 1} to {row_offset + len(batch)}"
            raise UserError(f"{location}: a value of column {name!r} is {error}.") from None
        for row, value in zip(rows, values, strict=True):
            row[name] = value
    return rows


def _convert_array(array: pyarrow.Array) -> list[Any]:
    """Returns the array's values as Python objects, with None for null."""
    arrow_type = array.type
    if arrow_type in _STRING_TYPES:
        return _convert_strings(array)
    if isinstance(arrow_type, pyarrow.JsonType):
        return [None if text is None else parse_json(text) for text in _convert_array(array.storage)]
    if isinstance(arrow_type, pyarrow.BaseExtensionType):
        return _convert_array(array.storage)
    if types.is_dictionary(arrow_type):
        return _convert_dictionary(array)
    if types.is_map(arrow_type):
        return _convert_maps(array)
    if isinstance(arrow_type, _LIST_TYPES):
        items = iter(_convert_array(array.flatten()))
        return [list(itertools.islice(items, len(scalar))) if scalar.is_valid else None for scalar in array]
    if types.is_struct(arrow_type):
        return _convert_structs(array)
    if types.is_temporal(arrow_type):
        return [TemporalValue(str(arrow_type)) if is_valid else None for is_valid in array.is_valid().to_pylist()]
    return array.to_pylist()


def _convert_strings(array: pyarrow.Array) -> list[str | None]:
    strings = array.to_pylist()
    max_length = max(map(len, filter(None, strings)), default=0)
    if max_length > files.MAX_EXAMPLE_CHARACTERS:
        raise UserError(f"over the limit of {files.MAX_EXAMPLE_CHARACTERS:,} characters in one example")
    return strings


def _convert_dictionary(array: pyarrow.DictionaryArray) -> list[Any]:
    """Converts only the dictionary's values that the array uses, and each of them once."""
    indices = array.indices.to_pylist()
    values = {index: _convert_array(array.dictionary.slice(index, 1))[0] for index in set(indices) - {None}}
    return list(map(values.get, indices))


def _convert_structs(array: pyarrow.StructArray) -> list[Any]:
    structs: list[Any] = [{} if is_valid else None for is_valid in array.is_valid().to_pylist()]
    for field, child in zip(array.type, array.flatten(), strict=True):
        name = field.name
        for struct, value in zip(structs, _convert_array(child), strict=True):
            if value is not None:
                struct[name] = value
    return structs


def _convert_maps(array: pyarrow.MapArray) -> list[Any]:
    key_field = array.type.key_field
    item_field = array.type.item_field
    entry_lists = _convert_array(array.view(pyarrow.list_(pyarrow.struct([key_field, item_field]))))
    return [None if entries is None else _convert_map_entries(entries) for entries in entry_lists]


def _convert_map_entries(entries: list[dict[str, Any]]) -> dict[Any, Any]:
    """Converts one map. Each entry has a key, and then a value unless that is null."""
    result = {}
    for entry in entries:
        key, value = [*entry.values(), None][:2]
        if not isinstance(key, str | int):
            key = str(key)
        result[key] = value
    return result
