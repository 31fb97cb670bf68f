"""Reading one file as bytes, text or lines. Its name determines its compression."""

import codecs
import contextlib
import dataclasses
import gzip
import io
import os
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath
from typing import IO, Any, cast

from sketchax.data.sources.decompression import CODECS_BY_SUFFIX, open_decompressed
from sketchax.errors import UserError
from sketchax.storage import File, expand_home, get_file_size, wrap_read_errors

Source = str | os.PathLike[str]
"""A file, a directory, a glob or `tfds:NAME`, with optional `?name=value` options."""

ErrorHandler = Callable[[str], None]
"""Receives an error message. It raises, or returns so that the invalid input is skipped or tolerated."""

MAX_EXAMPLE_CHARACTERS = 2**26
MAX_DELIMITERS = 2**22  # In one record. Parsing creates an object of up to 200 bytes for each.

_CHUNK_SIZE = 2**18
_GIT_LFS_POINTER = "version https://git-lfs"
_INVALID_MARKER = "\udcff"  # A lone surrogate, which no valid UTF-8 decodes to.

MARK_INVALID = "sketchax.mark_invalid"
"""A codec error handler that marks invalid bytes in the text, so that `read_chunks` can report their line."""
codecs.register_error(MARK_INVALID, lambda error: (_INVALID_MARKER, cast(UnicodeDecodeError, error).end))


@dataclasses.dataclass(frozen=True)
class Portion:
    """Portion `index` of a file's `count` portions, which together contain each line or row once."""

    index: int = 0
    count: int = 1


WHOLE_FILE = Portion()


def raise_error(message: str) -> None:
    """The default `ErrorHandler`, which raises `message` as a `UserError`."""
    raise UserError(message) from None


def parse_local_source(source: Source) -> Path:
    """Validates a source that must be local files.

    Args:
        source: A path or a glob, without options.

    Returns:
        The path or glob with `~` expanded.
    """
    name = str(source)
    if not name:
        raise UserError("The data source is an empty string. Give a path, or None for the default data.")
    if name.startswith("tfds:"):
        raise UserError(f"{name}: a TFDS source is not supported here. Give the path of local files.")
    return expand_home(name)


def get_compression(file: File) -> str | None:
    """Returns the codec that the name of `file` indicates, such as "gzip", or None."""
    return CODECS_BY_SUFFIX.get(PurePosixPath(file.name).suffix.lower())


def get_suffix(file: File) -> str:
    """Returns the lowercase suffix of `file`, ignoring that of its compression: ".csv" for "a.CSV.gz"."""
    name = PurePosixPath(file.name.lower())
    if get_compression(file):
        name = name.with_suffix("")
    return name.suffix


def format_line_location(file: File, line_number: int, portion: Portion = WHOLE_FILE) -> str:
    """Returns a location for a message, such as "a.txt, line 7". `line_number` counts from the start of `portion`."""
    location = f"{file}, line {line_number}"
    if portion.index > 0:
        location += f" after byte {get_file_size(file) * portion.index // portion.count:,}"
    return location


@contextlib.contextmanager
def open_file(file: File) -> Iterator[IO[bytes]]:
    """Opens a file, and reports a failure to read or decompress it with the file's name.

    Args:
        file: The file.

    Yields:
        A stream of its decompressed bytes.
    """
    codec = get_compression(file)
    with wrap_read_errors(file), file.open("rb") as stream:
        if codec is None:
            yield stream
            return
        try:
            with open_decompressed(stream, codec) as decompressed_stream:
                yield decompressed_stream
        except (OSError, EOFError, zlib.error) as error:
            if isinstance(error, OSError) and (error.errno or type(error) not in (OSError, gzip.BadGzipFile)):
                raise  # The storage failed, not the decompressor.
            raise UserError(f"{file} is not a valid {codec} file: {error}.") from None


@contextlib.contextmanager
def open_text(
    file: File, portion: Portion = WHOLE_FILE, newline: str | None = None, errors: str = MARK_INVALID
) -> Iterator[IO[str]]:
    """Opens a UTF-8 file, without validating it as `read_chunks` does.

    Args:
        file: The file.
        portion: Which part of it to read. Only an uncompressed file can have several.
        newline: As for `open`.
        errors: As for `open`.

    Yields:
        A stream of its text, without a byte-order mark.
    """
    with open_file(file) as stream:
        if portion != WHOLE_FILE:
            stream = _open_portion(stream, get_file_size(file), portion)
        with io.TextIOWrapper(stream, encoding="utf-8-sig", errors=errors, newline=newline) as text_stream:
            yield text_stream


def read_chunks(
    file: File,
    portion: Portion = WHOLE_FILE,
    on_error: ErrorHandler = raise_error,
    newline: str | None = None,
    errors: str = MARK_INVALID,
) -> Iterator[str]:
    """Streams the validated text of a UTF-8 file.

    Args:
        file: The file.
        portion: Which part of it to read.
        on_error: Receives the message for bytes that are NUL or not UTF-8, which are skipped if it returns.
        newline: None converts CRLF and CR to LF, and "" keeps them.
        errors: The codec's handler for bytes that are not UTF-8. The default leaves them to `on_error`.

    Yields:
        Non-empty chunks of text. None ends between the CR and the LF of a line break.
    """
    line_number = 1
    with open_text(file, portion, newline, errors) as stream:
        chunk = stream.read(_CHUNK_SIZE)
        # A pointer is valid text, so without this check it would be trained on.
        if portion.index == 0 and chunk.startswith(_GIT_LFS_POINTER):
            raise UserError(f"{file} is a Git LFS pointer, not the data. Run `git lfs pull`.")
        while chunk:
            if chunk.endswith("\r"):
                chunk += stream.readline(_CHUNK_SIZE)
            if invalid_character := _find_invalid_character(chunk):
                offset, reason = invalid_character
                location = format_line_location(file, line_number + chunk.count("\n", 0, offset), portion)
                on_error(f"{location}: {reason}. If the file is compressed, Parquet or Arrow, give it that suffix.")
                chunk = chunk.replace(_INVALID_MARKER, "").replace("\0", "")
            line_number += chunk.count("\n")
            if chunk:
                yield chunk
            chunk = stream.read(_CHUNK_SIZE)


def read_lines(file: File, portion: Portion = WHOLE_FILE, on_error: ErrorHandler = raise_error) -> Iterator[str]:
    """Streams the lines of a UTF-8 file.

    LF or CRLF ends a line, as for `wc -l`, and a CR within a line becomes a space. In a file with no LF, CR ends lines.

    Args:
        file: The file.
        portion: Which part of it to read.
        on_error: As for `read_chunks`.

    Yields:
        Each line, without its terminator.
    """
    terminator = None
    line_number = 1
    partial_line: list[str] = []
    partial_length = 0
    for chunk in read_chunks(file, portion, on_error, newline=""):
        terminator = terminator or _find_line_terminator(chunk)
        if terminator == "\r":
            if "\n" in chunk:
                raise UserError(f"{file} ends some lines with a carriage return and others with a line feed.")
        elif "\r" in chunk:
            chunk = chunk.replace("\r\n", "\n").replace("\r", " ")

        continuation, *lines = chunk.split(terminator or "\n")
        partial_line.append(continuation)
        partial_length += len(continuation)
        if partial_length > MAX_EXAMPLE_CHARACTERS:
            location = format_line_location(file, line_number, portion)
            raise UserError(f"{location}: over the limit of {MAX_EXAMPLE_CHARACTERS:,} characters in one example.")
        if lines:
            yield "".join(partial_line)
            yield from lines[:-1]
            line_number += len(lines)
            partial_line = [lines[-1]]
            partial_length = len(lines[-1])
    if partial_length:
        yield "".join(partial_line)


def _find_invalid_character(chunk: str) -> tuple[int, str] | None:
    """Returns the offset and a description of an invalid byte or a NUL, or None if `chunk` has neither."""
    if _INVALID_MARKER in chunk:
        return chunk.index(_INVALID_MARKER), "not UTF-8 text"
    if "\0" in chunk:
        return chunk.index("\0"), "a NUL byte, which indicates binary data and not UTF-8 text"
    return None


def _find_line_terminator(chunk: str) -> str | None:
    if "\n" in chunk:
        return "\n"
    if chunk.count("\r") > 1:
        return "\r"
    return None


def _open_portion(stream: IO[bytes], file_size: int, portion: Portion) -> IO[bytes]:
    start = _find_line_start(stream, file_size * portion.index // portion.count)
    stop = _find_line_start(stream, file_size * (portion.index + 1) // portion.count)
    stream.seek(start)
    return io.BufferedReader(_LimitedStream(stream, stop - start))


def _find_line_start(stream: IO[bytes], offset: int) -> int:
    """Returns the offset of the next line, or of the next character if the line is too long to be an example."""
    if offset == 0:
        return 0
    stream.seek(offset)
    for chunk_offset in range(offset, offset + MAX_EXAMPLE_CHARACTERS, _CHUNK_SIZE):
        content = stream.read(_CHUNK_SIZE)
        if b"\n" in content:
            return chunk_offset + content.index(b"\n") + 1
        if len(content) < _CHUNK_SIZE:
            return chunk_offset + len(content)
    stream.seek(offset)
    for index, byte in enumerate(stream.read(4)):
        if not is_continuation_byte(byte):
            return offset + index
    return offset


def is_continuation_byte(byte: int) -> bool:
    """Returns whether `byte` continues a multi-byte UTF-8 character."""
    return byte & 0xC0 == 0x80


class _LimitedStream(io.RawIOBase):
    """The next `size` bytes of another stream."""

    def __init__(self, stream: IO[bytes], size: int) -> None:
        self._stream = stream
        self._remaining_bytes = size

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        content = self._stream.read(min(len(buffer), self._remaining_bytes))
        buffer[: len(content)] = content
        self._remaining_bytes -= len(content)
        return len(content)
