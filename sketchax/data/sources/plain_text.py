"""Plain text, read as passages of about 2 kB."""

import re
from collections.abc import Iterator

from sketchax.data.sources.files import (
    WHOLE_FILE,
    ErrorHandler,
    Portion,
    is_continuation_byte,
    raise_error,
    read_chunks,
)
from sketchax.data.sources.parts import PLAIN_TEXT, Example, SourcePart, create_file_parts
from sketchax.data.sources.splits import SplitFiles
from sketchax.storage import File

_MIN_PASSAGE_BYTES = 2**11
_MAX_SEARCH_BYTES = 7 * _MIN_PASSAGE_BYTES
_MAX_PASSAGE_BYTES = _MIN_PASSAGE_BYTES + _MAX_SEARCH_BYTES + 4
_LINE_END = re.compile(rb"\n")
_WORD_END = re.compile(rb"\s")


def create_plain_text_parts(splits: SplitFiles) -> list[SourcePart]:
    """Returns a part for each file of `splits`, whose examples are passages of whole lines."""
    return create_file_parts(splits, PLAIN_TEXT, _read_passages)


def find_text_boundary(text: bytes, offset: int, max_distance: int) -> int:
    """Finds where to cut a text.

    Args:
        text: UTF-8.
        offset: The smallest result.
        max_distance: How many bytes to search for a line or a word.

    Returns:
        The offset of the next line within `max_distance`, or else of the next word, or else of the next character.
    """
    for pattern in (_LINE_END, _WORD_END):
        if match := pattern.search(text, offset, offset + max_distance):
            return match.end()
    while offset < len(text) and is_continuation_byte(text[offset]):
        offset += 1
    return min(offset, len(text))


def _read_passages(
    file: File, portion: Portion = WHOLE_FILE, on_error: ErrorHandler = raise_error
) -> Iterator[Example]:
    """Streams a file's passages. The last one ends in a line break, even if the file does not."""
    buffer = b""
    for chunk in read_chunks(file, portion, on_error):
        buffer += chunk.encode()
        start = 0
        while len(buffer) - start > _MAX_PASSAGE_BYTES:
            stop = find_text_boundary(buffer, start + _MIN_PASSAGE_BYTES, _MAX_SEARCH_BYTES)
            yield (buffer[start:stop].decode(),)
            start = stop
        buffer = buffer[start:]

    is_last_portion = portion.index == portion.count - 1
    if buffer and is_last_portion and not buffer.endswith(b"\n"):
        buffer += b"\n"
    while buffer:
        stop = find_text_boundary(buffer, _MIN_PASSAGE_BYTES, _MAX_SEARCH_BYTES)
        yield (buffer[:stop].decode(),)
        buffer = buffer[stop:]
