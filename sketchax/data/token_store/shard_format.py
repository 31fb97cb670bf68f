"""The file formats of token shards (llm.c's, NumPy's, and nanoGPT's with no header), and of their manifest."""

import contextlib
import io
import json
from typing import Any, NamedTuple

import numpy as np

from sketchax.data.sources.files import get_compression, get_suffix, read_chunks
from sketchax.data.token_store.arrays import Shard
from sketchax.errors import UserError, check_choice
from sketchax.storage import File, get_file_size

MANIFEST_FORMAT = 1
HEADER_BYTES = 1024  # llm.c's header is 256 int32 values: a magic number, a version, the token count, and zeros.

_HEADERLESS_DTYPES = ("uint8", "uint16", "uint32", "uint64", "int16", "int32", "int64")
_MIN_INSPECTED_BYTES = 64


class _LlmcFormat(NamedTuple):
    magic: int
    version: int
    dtype: np.dtype
    vocab_size: int


_GPT2_FORMAT = _LlmcFormat(20240520, 1, np.dtype("<u2"), 50257)
_LLAMA3_FORMAT = _LlmcFormat(20240801, 7, np.dtype("<u4"), 128256)
_FORMATS_BY_MAGIC = {_GPT2_FORMAT.magic: _GPT2_FORMAT, _LLAMA3_FORMAT.magic: _LLAMA3_FORMAT}


def get_shard_dtype(vocab_size: int) -> np.dtype:
    """Returns the type in which `serialize_shard` writes the ids of a vocabulary."""
    return _select_format(vocab_size).dtype


def get_default_vocab_size(dtype: np.dtype) -> int:
    """Returns the size of the vocabulary that llm.c stores in ids of this width."""
    if dtype.itemsize > 2:
        return _LLAMA3_FORMAT.vocab_size
    return _GPT2_FORMAT.vocab_size


def serialize_shard(ids: np.ndarray, vocab_size: int) -> bytes:
    """Returns the content of a shard of `ids`, in llm.c's format."""
    shard_format = _select_format(vocab_size)
    header = np.array([shard_format.magic, shard_format.version, len(ids)], "<i4")
    return header.tobytes().ljust(HEADER_BYTES, b"\0") + ids.astype(shard_format.dtype, copy=False).tobytes()


def parse_shard(file: File, head: bytes, dtype_name: str | None) -> Shard:
    """Reads the layout of a shard file.

    Args:
        file: The file.
        head: Its first bytes.
        dtype_name: The source's `dtype` option, if it has one.

    Returns:
        The shard of all its ids.

    Raises:
        UserError: The file does not hold token ids of that type, or is truncated.
    """
    if get_compression(file):
        raise UserError(f"{file} is compressed, and token shards are read in place. Decompress it.")
    magic = int.from_bytes(head[:4], "little")
    if get_suffix(file) == ".npy":
        shard = _parse_numpy_header(file, head, dtype_name)
    elif magic in _FORMATS_BY_MAGIC and len(head) >= HEADER_BYTES:
        token_count = int.from_bytes(head[8:12], "little")
        shard = Shard(file, HEADER_BYTES, token_count, _FORMATS_BY_MAGIC[magic].dtype)
    else:
        shard = _parse_headerless_shard(file, head, dtype_name)

    size = get_file_size(file)
    expected_size = shard.offset + shard.count * shard.dtype.itemsize
    if size != expected_size:
        raise UserError(
            f"{file} has {size:,} bytes, but its {shard.count:,} tokens take {expected_size:,}. Copy it again."
        )
    return shard


def read_manifest(file: File) -> dict[str, Any]:
    """Returns the manifest of a directory that `sketchax prepare` wrote or is writing."""
    with contextlib.suppress(json.JSONDecodeError, KeyError, TypeError):
        manifest = json.loads("".join(read_chunks(file)))
        if manifest["format"] == MANIFEST_FORMAT:
            return manifest
    raise UserError(f"{file} is damaged, or from a newer Sketchax.")


def _select_format(vocab_size: int) -> _LlmcFormat:
    if vocab_size <= 2**16:
        return _GPT2_FORMAT
    return _LLAMA3_FORMAT


def _parse_numpy_header(file: File, head: bytes, dtype_name: str | None) -> Shard:
    stream = io.BytesIO(head)
    try:
        if np.lib.format.read_magic(stream) == (1, 0):
            shape, is_fortran_order, dtype = np.lib.format.read_array_header_1_0(stream)
        else:
            shape, is_fortran_order, dtype = np.lib.format.read_array_header_2_0(stream)
    except ValueError as error:
        raise UserError(f"{file} is not a NumPy array: {error}.") from None
    if dtype.kind not in "iu" or is_fortran_order:
        raise UserError(f"{file} must hold integer token ids in C order, not {dtype}.")
    unsigned_dtype = np.dtype(dtype.str.replace("i", "u"))
    is_signed = dtype.kind == "i" and dtype_name != unsigned_dtype.name
    return Shard(file, stream.tell(), int(np.prod(shape)), unsigned_dtype, is_signed)


def _parse_headerless_shard(file: File, head: bytes, dtype_name: str | None) -> Shard:
    check_choice("dtype", dtype_name or "uint16", _HEADERLESS_DTYPES)
    dtype = np.dtype(dtype_name or "uint16")
    mismatch = _find_wider_dtype(head, dtype)
    if not mismatch and not dtype_name:
        mismatch = _find_uint16_mismatch(head)
    if mismatch:
        raise UserError(f"{file} has no header, and is not {dtype} token ids: {mismatch}.")
    token_count = get_file_size(file) // dtype.itemsize
    return Shard(file, 0, token_count, np.dtype(f"<u{dtype.itemsize}"), is_signed=dtype.kind == "i")


def _find_wider_dtype(head: bytes, dtype: np.dtype) -> str | None:
    """Describes a type wider than `dtype` in which the upper half of every value only extends its sign."""
    content = np.frombuffer(head[: len(head) // 8 * 8], np.uint8)
    is_sign_extension = (content == 0) | (content == 255)
    if len(head) < _MIN_INSPECTED_BYTES or is_sign_extension.all():
        return None
    for name in ("int64", "int32", "uint16"):
        width = np.dtype(name).itemsize
        upper_halves = is_sign_extension.reshape(-1, width)[:, width // 2 :]
        if width > dtype.itemsize and upper_halves.all():
            return f"its zero bytes are those of {name} ids. End the source in ?dtype={name}"
    return None


def _find_uint16_mismatch(head: bytes) -> str | None:
    """Describes why a file with no `dtype` option is not uint16, which nanoGPT writes."""
    advice = "If it holds ids, give their type, as in ?dtype=uint32"
    if head.startswith((b"PK\3\4", b"\x80\2", b"\x80\4\x95")):
        return f"it is a zip archive or a pickle. {advice}"
    if len(head) < _MIN_INSPECTED_BYTES:
        return None
    pairs = np.frombuffer(head[: len(head) // 4 * 4], "<u2").reshape(-1, 2)
    max_even_value, max_odd_value = pairs.max(axis=0)
    if max_odd_value < 4 <= max_even_value:
        return f"every second value is nearly 0, as with wider ids. {advice}"
    if all(byte >= 32 or byte in b"\t\n\r" for byte in head):
        return f"it looks like text. {advice}"
    return None
