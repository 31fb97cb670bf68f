"""The objects of a JSON Lines file or of a JSON array. Both are parsed by `json`, under the same limits."""

import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

from sketchax.data.sources import files
from sketchax.data.sources.files import (
    ErrorHandler,
    format_line_location,
    get_suffix,
    open_text,
    read_chunks,
    read_lines,
)
from sketchax.data.sources.formats.records import ReadOptions, Record
from sketchax.errors import UserError
from sketchax.storage import File, is_cheap_to_read

JSON_LINES_SUFFIXES = (".jsonl", ".ndjson")
MAX_DEPTH = 256

_PREFIX_CHARACTERS = 2**12
_DECODER = json.JSONDecoder()
_NON_WHITESPACE = re.compile(r"[^ \t\r\n]")
_MAX_READ_AHEAD = 2**23  # Characters. They are parsed before `_check_size` sees them.
_MAX_TOKEN_LENGTH = 16  # A syntax error this near the end of the buffer may be an incomplete literal or escape.


def parse_json(text: str) -> Any:
    """Parses a JSON value.

    Args:
        text: The value's JSON.

    Returns:
        The value.

    Raises:
        UserError: `text` is invalid or over a limit. The message is a phrase for the caller to put a location before.
    """
    _check_size(text)
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise _convert_error(error) from None
    _check_depth(value, text)
    return value


def read_json(file: File, options: ReadOptions) -> Iterator[Record]:
    """Streams the objects of a file.

    Args:
        file: An object on each line, or one array of objects.
        options: Its `portion` applies only to lines. Its `on_error` receives the message for an invalid line, or for
            an item that is not an object.

    Returns:
        A record for each object.
    """
    if is_json_lines(file):
        return _read_json_lines(file, options)
    return _read_json_array(file, options.on_error)


def is_json_lines(file: File) -> bool:
    """Returns False if the JSON in `file` is one array of objects."""
    if get_suffix(file) in JSON_LINES_SUFFIXES and not is_cheap_to_read(file):
        return True  # Saves a request for each of thousands of files.
    with open_text(file) as stream:
        prefix = "".join(stream.read(_PREFIX_CHARACTERS).split())
    return not prefix.startswith(("[{", "[]"))


def starts_like_json_lines(file: File) -> bool:
    """Returns whether the first line of `file` is a non-empty JSON object, and any next line also starts like one."""
    with open_text(file) as stream:
        prefix = stream.read(_PREFIX_CHARACTERS).lstrip()
        if not prefix.startswith("{"):
            return False
        text = prefix + stream.readline(files.MAX_EXAMPLE_CHARACTERS) + stream.read(_PREFIX_CHARACTERS)
    first_line, _, remainder = text.partition("\n")
    try:
        return bool(parse_json(first_line)) and remainder.lstrip()[:1] in ("", "{")
    except UserError:
        return False


def _read_json_lines(file: File, options: ReadOptions) -> Iterator[Record]:
    portion = options.portion
    for line_number, line in enumerate(read_lines(file, portion, options.on_error), 1):
        if not line or line.isspace():
            continue
        try:
            value = parse_json(line)
            if not isinstance(value, dict):
                raise UserError("not a JSON object")
        except UserError as error:
            options.on_error(
                f"{format_line_location(file, line_number, portion)}: {error}. "
                "The file must have one object on each line, or be one JSON array of objects."
            )
        else:
            yield Record(value, file, line_number, "line", portion)


def _read_json_array(file: File, on_error: ErrorHandler) -> Iterator[Record]:
    scanner = _Scanner(file, on_error)
    scanner.read_delimiter("[")
    delimiter = ","
    if scanner.peek_character() == "]":
        delimiter = scanner.read_delimiter("]")
    while delimiter == ",":
        value = scanner.read_item()
        if isinstance(value, dict):
            yield Record(value, file, scanner.item_count, "item")
        else:
            on_error(f"{file}, item {scanner.item_count}: not a JSON object, but {value!r:.40}.")
        delimiter = scanner.read_delimiter(",]")
    if scanner.peek_character():
        raise scanner.create_error("more text follows the array")


class _Scanner:
    """Reads a JSON array from a buffer that holds little more than the current item."""

    def __init__(self, file: File, on_error: ErrorHandler) -> None:
        self.item_count = 0
        self._file = file
        self._chunks = read_chunks(file, on_error=on_error, newline="")
        self._buffer = ""
        self._offset = 0

    def peek_character(self) -> str:
        """Skips whitespace, and returns the next character, or "" at the end of the file."""
        while not (match := _NON_WHITESPACE.search(self._buffer, self._offset)):
            self._offset = len(self._buffer)
            if not self._extend_buffer():
                return ""
        self._offset = match.start()
        return match[0]

    def read_delimiter(self, expected: str) -> str:
        character = self.peek_character()
        if not character or character not in expected:
            actual = repr(character) if character else "the end of the file"
            raise self.create_error(f"expected {' or '.join(map(repr, expected))}, but found {actual}")
        self._offset += 1
        return character

    def read_item(self) -> Any:
        self.peek_character()
        while True:
            try:
                item = self._decode_buffered_item()
            except UserError as error:
                raise self.create_error(f"the next item is {error}") from None
            if item is not None:
                self.item_count += 1
                return item[0]
            if not self._extend_buffer():
                raise self.create_error("the next item is invalid or truncated")

    def create_error(self, reason: str) -> UserError:
        return UserError(f"{self._file} is not one JSON array of objects: after item {self.item_count}, {reason}.")

    def _decode_buffered_item(self) -> tuple[Any] | None:
        """Returns the next item in a tuple, or None if it continues past the buffer."""
        try:
            value, end = _DECODER.raw_decode(self._buffer, self._offset)
        except json.JSONDecodeError as error:
            if error.pos < len(self._buffer) - _MAX_TOKEN_LENGTH and not error.msg.startswith("Unterminated string"):
                raise UserError(f"not JSON ({error.msg} at its character {error.pos - self._offset + 1})") from None
            _check_size(self._buffer[self._offset :])
            return None
        except (ValueError, RecursionError) as error:
            raise _convert_error(error) from None
        text = self._buffer[self._offset : end]
        _check_size(text)
        _check_depth(value, text)
        self._offset = end
        return (value,)

    def _extend_buffer(self) -> bool:
        """Drops the parsed text and about doubles the rest. Returns False at the end of the file."""
        pieces = [self._buffer[self._offset :]]
        remaining = min(len(pieces[0]), _MAX_READ_AHEAD)
        for chunk in self._chunks:
            pieces.append(chunk)
            remaining -= len(chunk)
            if remaining <= 0:
                break
        self._buffer = "".join(pieces)
        self._offset = 0
        return len(pieces) > 1


def _convert_error(error: Exception) -> UserError:
    if isinstance(error, json.JSONDecodeError):
        return UserError(f"not JSON ({error.msg} at column {error.colno})")
    if isinstance(error, RecursionError):
        return UserError(f"over the limit of {MAX_DEPTH} levels of nesting")
    return UserError("not JSON (an integer is too large)")


def _check_size(text: str) -> None:
    if len(text) > files.MAX_EXAMPLE_CHARACTERS:
        raise UserError(f"over the limit of {files.MAX_EXAMPLE_CHARACTERS:,} characters in one example")
    if len(text) > files.MAX_DELIMITERS and sum(map(text.count, ",[{")) > files.MAX_DELIMITERS:
        raise UserError(f"over the limit of {files.MAX_DELIMITERS:,} commas and opening brackets in one example")


def _check_depth(value: Any, text: str) -> None:
    is_flat_object = isinstance(value, dict) and {list, dict}.isdisjoint(map(type, value.values()))
    if is_flat_object or text.count("[") + text.count("{") <= MAX_DEPTH:
        return
    values_at_depth = [value]
    for _ in range(MAX_DEPTH + 1):
        containers = [item for item in values_at_depth if type(item) in (list, dict)]
        if not containers:
            return
        children = (container.values() if type(container) is dict else container for container in containers)
        values_at_depth = list(itertools.chain.from_iterable(children))
    raise _convert_error(RecursionError())
