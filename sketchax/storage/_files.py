"""Input files. A `File` has `name` and `open("rb")`; the functions here give its other properties."""

import base64
import contextlib
import dataclasses
import io
import os
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Literal, NamedTuple

from etils import epath

from sketchax.errors import UserError
from sketchax.storage._directories import resolve_run_directory
from sketchax.storage._errors import wrap_storage_errors
from sketchax.storage._gcs import get_gcs_client
from sketchax.storage._paths import is_remote

_BLOCK_BYTES = 2**22


@dataclasses.dataclass(frozen=True)
class RemoteFile:
    """An object in a bucket, with the size and the base64 CRC-32C that it had when it was listed."""

    url: str
    size: int
    checksum: str

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]

    def open(self, mode: Literal["rb"]) -> IO[bytes]:
        """Returns a seekable stream of the object's bytes."""
        stream = get_gcs_client().open(self.url, mode, block_size=_BLOCK_BYTES, cache_type="readahead")
        return io.BufferedReader(stream)

    def __str__(self) -> str:
        return self.url


File = Path | RemoteFile


class FileStatus(NamedTuple):
    """What a write to a file changes. Unlike the modification time, the change time cannot be set back.

    A remote file has only a size, and zeros in the other fields. Use `get_stored_checksum` for it.
    """

    size: int
    change_time_ns: int = 0
    modification_time_ns: int = 0
    inode: int = 0


@contextlib.contextmanager
def wrap_read_errors(file: File) -> Iterator[None]:
    """Converts a failure to read `file` to a `UserError` if it is local, and to a `RunError` if it is remote."""
    if isinstance(file, RemoteFile):
        with wrap_storage_errors(f"Cannot read {file}"):
            yield
        return
    try:
        yield
    except OSError as error:
        raise UserError(f"Cannot read {file}: {error.strerror or error}.") from None


def get_file_status(file: File) -> FileStatus:
    """Returns the current status of a local `file`, or the listed size of a remote one."""
    if isinstance(file, RemoteFile):
        return FileStatus(file.size)
    with wrap_read_errors(file):
        status = file.stat()
    return FileStatus(status.st_size, status.st_ctime_ns, status.st_mtime_ns, status.st_ino)


def get_file_size(file: File) -> int:
    """Returns the size of `file` in bytes, before any decompression."""
    return get_file_status(file).size


def is_cheap_to_read(file: File) -> bool:
    """Returns False if each read of `file` is a network request."""
    return not isinstance(file, RemoteFile)


def get_stored_checksum(file: File) -> str | None:
    """Returns the base64 CRC-32C that the file system stores for `file`, or None if it stores none."""
    if isinstance(file, RemoteFile):
        return file.checksum
    return None


def compute_checksum(content: bytes | File) -> str:
    """Computes a CRC-32C.

    Args:
        content: Bytes or a file. A local file is read whole, and a remote one is not read.

    Returns:
        The checksum in base64, as in a bucket's listing.
    """
    import google_crc32c

    if isinstance(content, RemoteFile):
        return content.checksum
    checksum = google_crc32c.Checksum()
    if isinstance(content, bytes):
        checksum.update(content)
    else:
        with wrap_read_errors(content), content.open("rb") as stream:
            while block := stream.read(_BLOCK_BYTES):
                checksum.update(block)
    return base64.b64encode(checksum.digest()).decode()


def resolve_links(path: File | os.PathLike[str]) -> str:
    """Returns a string that is equal for all the paths to one file or directory."""
    if is_remote(str(path)):
        return str(path)
    return os.path.realpath(str(path))


def get_absolute_path(file: File) -> str:
    """Returns the URL or the absolute path of `file`, without resolving links."""
    if isinstance(file, RemoteFile):
        return file.url
    return str(file.absolute())


def get_parent_directory(file: File) -> epath.Path:
    """Returns the absolute path of the directory that contains `file`."""
    if isinstance(file, RemoteFile):
        return resolve_run_directory(file.url.rpartition("/")[0])
    return resolve_run_directory(file.parent)
