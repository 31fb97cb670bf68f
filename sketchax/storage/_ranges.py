"""Random access to byte ranges of input files."""

import os
import weakref
from collections.abc import Sequence

from sketchax.storage._files import File, RemoteFile, wrap_read_errors
from sketchax.storage._gcs import get_gcs_client

_MAX_CONCURRENT_REQUESTS = 64
_MAX_OPEN_FILES = 128


def read_ranges(files: Sequence[File], starts: Sequence[int], stops: Sequence[int]) -> list[bytes]:
    """Reads one byte range of each file. The requests for remote files are concurrent.

    Args:
        files: The files, which may repeat.
        starts: The first offset of each range.
        stops: The offset after each range.

    Returns:
        The bytes of each range, which are fewer if the file ends first.
    """
    contents = [b""] * len(files)
    remote_indices = []
    for index, file in enumerate(files):
        size = stops[index] - starts[index]
        if not isinstance(file, RemoteFile):
            with wrap_read_errors(file), file.open("rb", buffering=0) as stream:
                contents[index] = os.pread(stream.fileno(), size, starts[index])
        elif size > 0:
            remote_indices.append(index)
    if not remote_indices:
        return contents

    with wrap_read_errors(files[remote_indices[0]]):
        responses = get_gcs_client().cat_ranges(
            [str(files[index]) for index in remote_indices],
            [starts[index] for index in remote_indices],
            [stops[index] for index in remote_indices],
            batch_size=_MAX_CONCURRENT_REQUESTS,
            on_error="raise",
        )
        for index, response in zip(remote_indices, responses, strict=True):
            if isinstance(response, Exception):
                raise response
            contents[index] = response
    return contents


class RangeReader:
    """Reads many small ranges of the same files. It keeps local files open, with read-ahead disabled.

    Args:
        files: The files that `read` refers to by index.
    """

    def __init__(self, files: Sequence[File]) -> None:
        self._files = list(files)
        self._has_remote_files = any(isinstance(file, RemoteFile) for file in files)
        self._descriptors: dict[int, int] = {}
        weakref.finalize(self, _close_descriptors, self._descriptors)

    def read(self, file_indices: Sequence[int], offsets: Sequence[int], sizes: Sequence[int]) -> list[bytes]:
        """Reads at least one range.

        Args:
            file_indices: The file of each range.
            offsets: The first offset of each range.
            sizes: The length of each range in bytes.

        Returns:
            The bytes of each range, which are fewer if the file ends first.
        """
        if self._has_remote_files:
            stops = [offset + size for offset, size in zip(offsets, sizes, strict=True)]
            return read_ranges([self._files[index] for index in file_indices], offsets, stops)
        descriptors = map(self._get_descriptor, file_indices)  # Lazy, since opening one file may close another.
        with wrap_read_errors(self._files[file_indices[0]]):
            return list(map(os.pread, descriptors, sizes, offsets))

    def _get_descriptor(self, file_index: int) -> int:
        descriptor = self._descriptors.get(file_index)
        if descriptor is not None:
            return descriptor
        if len(self._descriptors) >= _MAX_OPEN_FILES:
            _, evicted_descriptor = self._descriptors.popitem()
            os.close(evicted_descriptor)
        file = self._files[file_index]
        with wrap_read_errors(file):
            descriptor = os.open(str(file), os.O_RDONLY)
        self._descriptors[file_index] = descriptor
        if hasattr(os, "posix_fadvise"):
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_RANDOM)
        return descriptor


def _close_descriptors(descriptors: dict[int, int]) -> None:
    for descriptor in descriptors.values():
        os.close(descriptor)
