"""CSV and TSV files, as records under a header or as raw rows of cells."""

import collections
import contextlib
import csv
import io
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from sketchax.data.sources import files
from sketchax.data.sources.files import MARK_INVALID, ErrorHandler, get_suffix, raise_error, read_chunks
from sketchax.data.sources.formats.records import ReadOptions, Record
from sketchax.errors import UserError
from sketchax.storage import File

_DELIMITERS = ",;\t|"
_MAX_TITLE_ROWS = 8
_SAMPLE_ROWS = 32
_SAMPLE_LINES = 2**10
_SAMPLE_CHARACTERS = 2**22
_TABLE_SAMPLE_LINES = 500
_COLUMN_NAME = re.compile(r"[\w ./:#%()\[\]-]{0,64}")
_LINE = re.compile(r"[^\n]*\n")
_QUOTED_TSV_CELL = re.compile(r'(?<![^\t\n])"(?:[^"]++|"")*+(?:"(?![^\t\n])|\Z)')  # The sample's end may cut one.


class CsvTable(NamedTuple):
    """Every row of a file, including any titles, comments and headers.

    Attributes:
        delimiter: A comma, a semicolon, a tab or a vertical bar.
        rows: The stripped cells of each row. Rows may differ in length, and an empty line has no cells.
    """

    delimiter: str
    rows: list[list[str]]


def read_csv(file: File, options: ReadOptions) -> Iterator[Record]:
    """Streams the rows below a file's header.

    Args:
        file: A table delimited by commas, semicolons, tabs or vertical bars. Title rows may precede the header.
        options: Its `on_error` receives the message for a row with the wrong number of cells.

    Yields:
        Each row's cells by column name. Rows are numbered from the start of the file.
    """
    lines = _read_lines_with_ends(file, options.on_error)
    sample = _read_sample(lines)
    default_delimiter = "\t" if get_suffix(file) == ".tsv" else ","
    delimiter, header_number = _find_layout(sample, default_delimiter)
    lines = itertools.chain(sample, lines)
    raw_header: list[str] = []
    row_number = 0
    try:
        for row in _parse_rows(lines, delimiter):
            row_number += 1
            if row_number >= header_number and any(map(str.strip, row)):
                raw_header = row
                break
        header = _parse_header(file, raw_header)
        for row in _parse_data_rows(lines, delimiter, raw_header):
            row_number += 1
            if not any(map(str.strip, row)):
                continue
            if any(row[len(header) :]) or any(header[len(row) :]):
                options.on_error(
                    f"{file}, row {row_number}: {len(row)} cells under a header of {len(header)}. "
                    f"Put a cell that contains {delimiter!r} or a line break in double quotes."
                )
                continue
            cells = {name: cell for name, cell in zip(header, row, strict=False) if name}
            yield Record(cells, file, row_number)
    except csv.Error as error:
        raise _create_syntax_error(file, row_number + 1, str(error)) from None


def read_csv_table(file: File, errors: str = MARK_INVALID) -> CsvTable:
    """Reads a whole file of numbers and dates, which may have any number of header rows.

    Args:
        file: A table delimited by commas, semicolons, tabs or vertical bars.
        errors: The codec's handler for bytes that are not UTF-8. By default they raise a `UserError`.

    Returns:
        The table. `rows[i]` is row `i + 1` of the file.
    """
    lines = list(_read_lines_with_ends(file, raise_error, errors))
    delimiter = _find_majority_delimiter(lines[:_TABLE_SAMPLE_LINES])
    # Strict parsing would refuse a space after a closing quote. An extra empty line still reveals an unclosed one.
    lines.append("\n")
    rows: list[list[str]] = []
    try:
        for row in _parse_rows(lines, delimiter, strict=False, skipinitialspace=True):
            rows.append([cell.strip() for cell in row])
    except csv.Error as error:
        raise _create_syntax_error(file, len(rows) + 1, str(error)) from None
    if rows[-1]:
        raise _create_syntax_error(file, len(rows), "unexpected end of data")
    while rows and not rows[-1]:
        rows.pop()
    return CsvTable(delimiter, rows)


def _create_syntax_error(file: File, row_number: int, reason: str) -> UserError:
    return UserError(f"{file}, row {row_number}: not valid CSV ({reason}). Check its double quotes.")


def _read_lines_with_ends(file: File, on_error: ErrorHandler, errors: str = MARK_INVALID) -> Iterator[str]:
    """Yields each line with its LF, and then the text after the last LF, which may be empty."""
    partial_line = io.StringIO()
    for chunk in read_chunks(file, on_error=on_error, errors=errors):
        last_line_end = chunk.rfind("\n") + 1
        if lines := _LINE.findall(chunk, 0, last_line_end):
            lines[0] = partial_line.getvalue() + lines[0]
            partial_line = io.StringIO()
            yield from lines
        partial_line.write(chunk[last_line_end:])
        if partial_line.tell() > files.MAX_EXAMPLE_CHARACTERS:
            raise UserError(f"{file}: a row is over the limit of {files.MAX_EXAMPLE_CHARACTERS:,} characters.")
    yield partial_line.getvalue()


def _read_sample(lines: Iterator[str]) -> list[str]:
    sample = []
    character_count = 0
    for line in itertools.islice(lines, _SAMPLE_LINES):
        sample.append(line)
        character_count += len(line)
        if character_count > _SAMPLE_CHARACTERS:
            break
    return sample


def _find_majority_delimiter(sample: list[str]) -> str:
    """Returns the delimiter that most lines contain. A comma is only the default, since it may be a decimal mark."""
    lines = [line for line in sample if line.strip()]
    for delimiter in "\t;|":
        if 2 * sum(delimiter in line for line in lines) > len(lines):
            return delimiter
    return ","


def _find_layout(sample: list[str], default_delimiter: str) -> tuple[str, int]:
    """Returns the delimiter and the header's row number: the first row with as many columns as most that follow it."""
    if sample[0].strip().lower() == "text":  # A single column with no title, whatever its cells contain.
        return default_delimiter, 1
    rows_by_delimiter = {}
    for delimiter in dict.fromkeys(default_delimiter + _DELIMITERS):
        with contextlib.suppress(csv.Error):
            numbered_rows = enumerate(_parse_rows(sample, delimiter, strict=False), 1)
            non_empty_rows = ((number, row) for number, row in numbered_rows if any(row))
            rows_by_delimiter[delimiter] = list(itertools.islice(non_empty_rows, _SAMPLE_ROWS))

    for title_count in range(_MAX_TITLE_ROWS):
        for delimiter, rows in rows_by_delimiter.items():
            if len(rows) < title_count + 2:
                continue
            header_number, header = rows[title_count]
            data_rows = [row for _, row in rows[title_count + 1 :]]
            # A title has only its first cell. A header from pandas lacks only that one, which is the index.
            has_names = any(header[1:]) and (title_count == 0 or all(map(_COLUMN_NAME.fullmatch, header)))
            matching_row_count = sum(len(row) == len(header) for row in data_rows)
            if has_names and 2 * matching_row_count > len(data_rows):
                return delimiter, header_number
    return default_delimiter, 1


def _parse_header(file: File, row: list[str]) -> list[str]:
    header = [name.strip() for name in row]
    for name, count in collections.Counter(header).items():
        if name and count > 1:
            raise UserError(f"{file} has two columns called {name!r}.")
    return header


def _parse_rows(lines: Iterable[str], delimiter: str, strict: bool = True, **options: Any) -> Iterator[list[str]]:
    """`csv.reader`, with limits on a whole row. It consumes no line past the row that it last yielded."""
    max_characters = files.MAX_EXAMPLE_CHARACTERS
    max_delimiters = files.MAX_DELIMITERS
    character_count = 0
    delimiter_count = 0

    def check_lines() -> Iterator[str]:
        nonlocal character_count, delimiter_count
        for line in lines:
            character_count += len(line)
            delimiter_count += line.count(delimiter) + 1  # The line break counts too.
            if character_count > max_characters or delimiter_count > max_delimiters:
                raise csv.Error(
                    f"over the limit of {max_characters:,} characters or {max_delimiters:,} delimiters in a row"
                )
            yield line

    csv.field_size_limit(max_characters)
    for row in csv.reader(check_lines(), delimiter=delimiter, strict=strict, **options):
        yield row
        character_count = 0
        delimiter_count = 0


def _parse_data_rows(lines: Iterator[str], delimiter: str, raw_header: list[str]) -> Iterator[list[str]]:
    if delimiter == "\t":
        return _parse_tsv_rows(lines, len(raw_header))
    has_spaces = len(raw_header) > 1 and all(name.startswith(" ") for name in raw_header[1:])  # As in "id, text".
    return _parse_rows(lines, delimiter, skipinitialspace=has_spaces)


def _parse_tsv_rows(lines: Iterator[str], column_count: int) -> Iterator[list[str]]:
    """Parses either dialect of TSV: with CSV's quoting, as pandas and spreadsheets write it, or with none."""
    sample = []

    def read_lines_before_quote() -> Iterator[str]:
        for line in lines:
            if '"' in line:
                sample.extend([line, *_read_sample(lines)])
                return
            yield line

    yield from _parse_rows(read_lines_before_quote(), "\t")  # The dialects agree on these.
    sample_text = "".join(sample)
    lines = itertools.chain(sample, lines)
    is_rectangular = _has_one_row_per_line(sample_text, column_count)
    if is_rectangular and '"' in _QUOTED_TSV_CELL.sub("", sample_text):
        yield from _parse_rows(lines, "\t", quoting=csv.QUOTE_NONE)
        return

    # With one column, the lines of a quoted cell always look like rows.
    is_quoting_confirmed = column_count == 1 or not is_rectangular or '""' in sample_text
    for row in _parse_rows(lines, "\t"):
        if not is_quoting_confirmed and "\n" in (row_text := "\t".join(row)):
            is_quoting_confirmed = '"' in row_text or not _has_one_row_per_line(f'"{row_text}"', column_count)
            if not is_quoting_confirmed:
                raise csv.Error("ambiguous: either one row with a quoted line break, or several rows with no quoting")
        yield row


def _has_one_row_per_line(text: str, column_count: int) -> bool:
    """Returns whether each non-blank line has `column_count` cells, apart from extra empty ones at its end."""
    lines = (match[0] for match in re.finditer(r"[^\n]+", text) if not match[0].isspace())
    return all(line.rstrip("\t").count("\t") < column_count <= line.count("\t") + 1 for line in lines)
