"""Decompressing gzip, bzip2, xz and zstd files, each of which may be several concatenated streams.

fsspec's `compression="infer"` is not enough: it uses `bz2.open` and `lzma.open`, which silently drop a corrupt later
stream and all that follows it, and it refuses zstd's long windows.
"""

import bz2
import gzip
import io
import lzma
from collections.abc import Callable
from typing import IO, Any

CODECS_BY_SUFFIX = {".gz": "gzip", ".bz2": "bzip2", ".xz": "xz", ".zst": "zstd", ".zstd": "zstd"}

_INPUT_BYTES = 2**16


def open_decompressed(stream: IO[bytes], codec: str) -> Any:
    """Wraps a binary stream in one that decompresses it.

    Args:
        stream: The compressed bytes. The caller closes it.
        codec: A value of `CODECS_BY_SUFFIX`.

    Returns:
        A buffered binary stream. Reading it raises `EOFError` on truncated input, and `OSError` or `zlib.error` on
        corrupt input.
    """
    if codec == "gzip":
        return gzip.open(stream)
    if codec == "bzip2":
        return io.BufferedReader(_ConcatenatedStreams(stream, bz2.BZ2Decompressor, OSError))
    if codec == "xz":
        return io.BufferedReader(_ConcatenatedStreams(stream, lzma.LZMADecompressor, lzma.LZMAError))
    from compression import zstd  # New in Python 3.14, and the package must import under 3.12.

    window_log_max = zstd.DecompressionParameter.window_log_max
    options: dict[int, int] = {window_log_max: window_log_max.bounds()[1]}  # The default refuses `zstd --long=31`.
    return io.BufferedReader(_ConcatenatedStreams(stream, lambda: zstd.ZstdDecompressor(None, options), zstd.ZstdError))


class _ConcatenatedStreams(io.RawIOBase):
    """Decompresses every stream of a file, and raises for a corrupt one."""

    def __init__(self, source: IO[bytes], create_decompressor: Callable[[], Any], error_type: type[Exception]) -> None:
        self._source = source
        self._create_decompressor = create_decompressor
        self._error_type = error_type
        self._decompressor: Any = None

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        output = b""
        while not output:
            compressed = b""
            if self._decompressor is None or self._decompressor.eof:
                compressed = self._read_next_stream_start()
                if not compressed:
                    return 0
                self._decompressor = self._create_decompressor()
            elif self._decompressor.needs_input:
                compressed = self._source.read(_INPUT_BYTES)
                if not compressed:
                    raise EOFError("it ends before its end-of-stream marker")
            try:
                output = self._decompressor.decompress(compressed, len(buffer))
            except self._error_type as error:
                raise OSError(str(error)) from None
        buffer[: len(output)] = output
        return len(output)

    def _read_next_stream_start(self) -> bytes:
        """Returns the first bytes of the next stream, or none at the end. Null bytes after a stream are padding."""
        if self._decompressor is None:
            return self._source.read(_INPUT_BYTES)
        start = self._decompressor.unused_data.lstrip(b"\0")
        self._decompressor = None
        while not start and (content := self._source.read(_INPUT_BYTES)):
            start = content.lstrip(b"\0")
        return start
