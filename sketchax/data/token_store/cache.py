"""The data cache: directories of flat arrays, keyed by content and verified when they are opened."""

import contextlib
import fcntl
import json
import mmap
import os
import shutil
import tempfile
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from sketchax import storage
from sketchax.data.sources.files import get_compression
from sketchax.data.token_store.arrays import FileArray, MemoryArray, Shard, TokenArray
from sketchax.data.token_store.digests import compute_digest, compute_file_digests
from sketchax.errors import UserError
from sketchax.storage import File

FORMAT = 3  # Part of every key. Increase it when the content of any entry would change.

_MAX_MAPPED_BYTES = 2**27
_MAX_CACHE_BYTES = 2**34
_MIN_RETENTION_SECONDS = 24 * 3600
_MANIFEST_FILE = "manifest.json"
_INFO_FILE = "info.json"

type BuildFunction = Callable[[Path], dict[str, Any]]


class CachedArray:
    """A flat array in a file whose suffix is its dtype. It is a `TokenArray`.

    It is memory-mapped up to 128 MiB. A larger one is read span by span, since the pages of a map would add up to
    the whole file in the process's memory.
    """

    def __init__(self, path: Path) -> None:
        self.dtype = np.dtype(path.suffix[1:])
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        with contextlib.suppress(OSError):
            fcntl.flock(self._descriptor, fcntl.LOCK_SH)  # Marks the entry as in use for `_evict_entries`.
        byte_count = os.fstat(self._descriptor).st_size
        self._length = byte_count // self.dtype.itemsize

        self._values: TokenArray
        if 0 < byte_count <= _MAX_MAPPED_BYTES:
            mapped = mmap.mmap(self._descriptor, 0, access=mmap.ACCESS_READ)
            self._values = MemoryArray(np.frombuffer(mapped, self.dtype))
        else:
            self._values = FileArray([Shard(path, 0, self._length, self.dtype)])
            if self._length:
                # Opens the file now, so that the cache may be deleted during a run.
                self._values.read_spans(np.zeros(1, np.int64), 1)

    def __len__(self) -> int:
        return self._length

    def read_bytes(self, start: int, stop: int) -> bytes:
        """Returns the bytes of the elements from `start` to `stop`, or to the end."""
        count = max(0, min(stop, self._length) - start)
        return os.pread(self._descriptor, count * self.dtype.itemsize, start * self.dtype.itemsize)

    def read(self, start: int, stop: int) -> np.ndarray:
        """Returns the elements from `start` to `stop`, or to the end."""
        return np.frombuffer(self.read_bytes(start, stop), self.dtype)

    def read_spans(self, starts: np.ndarray, lengths: np.ndarray | int) -> np.ndarray:
        """Returns the concatenation of the spans with these `starts` and `lengths`."""
        return self._values.read_spans(starts, lengths)


class CacheEntry:
    """A complete cache directory. `entry[name]` is one of its arrays.

    Attributes:
        info: What its build function returned.
        digest: A digest of its arrays.
    """

    def __init__(self, directory: Path) -> None:
        manifest = json.loads((directory / _MANIFEST_FILE).read_bytes())
        if manifest != _compute_manifest(directory):
            raise ValueError(f"{directory} does not match its manifest")
        self.info: dict[str, Any] = json.loads((directory / _INFO_FILE).read_bytes())
        array_digests = {name: digest for name, digest in manifest["files"].items() if name != _INFO_FILE}
        self.digest = compute_digest(array_digests)
        self._arrays = {Path(name).stem: CachedArray(directory / name) for name in array_digests}
        with contextlib.suppress(OSError):
            os.utime(directory)  # The time of its last use.

    def __getitem__(self, name: str) -> CachedArray:
        return self._arrays[name]


def create_array_file(directory: Path, name: str, dtype: DTypeLike) -> IO[bytes]:
    """Opens for writing the file that becomes `entry[name]`, in the `directory` of a build function."""
    return (directory / f"{name}.{np.dtype(dtype).name}").open("wb")


def load_or_build(kind: str, key: object, build: BuildFunction, files: Sequence[File] = ()) -> CacheEntry:
    """Opens a cache entry, and builds it first if it is missing or corrupt.

    Args:
        kind: The prefix of the entry's directory name.
        key: JSON-serializable values that determine the entry, together with the content of `files`.
        build: Writes arrays into the directory that it is given, and returns the entry's `info`.
        files: The input files that `build` reads.

    Returns:
        The entry.

    Raises:
        UserError: The cache cannot be written, or one of the `files` changed during the build.
    """
    statuses = [storage.get_file_status(file) for file in files]
    compressions = [get_compression(file) for file in files]
    digest = compute_digest(FORMAT, key, compute_file_digests(files), compressions)
    root = storage.get_cache_directory("tokens")
    directory = root / f"{kind}-{digest}"
    with contextlib.suppress(OSError, ValueError):
        return CacheEntry(directory)

    with _lock_entry(directory):
        with contextlib.suppress(OSError, ValueError):
            return CacheEntry(directory)  # Another process built it in the meantime.
        for stale_directory in root.glob(f"{directory.name}.*.partial"):
            shutil.rmtree(stale_directory, ignore_errors=True)
        _evict_entries(root)
        with tempfile.TemporaryDirectory(".partial", f"{directory.name}.", root) as temporary_directory:
            staged = Path(temporary_directory, "entry")
            staged.mkdir()
            info = build(staged)
            (staged / _INFO_FILE).write_text(json.dumps(info))
            (staged / _MANIFEST_FILE).write_text(json.dumps(_compute_manifest(staged)))
            for file, status in zip(files, statuses, strict=True):
                if storage.get_file_status(file) != status:
                    raise UserError(f"{file} changed while it was being read. Run again once it is complete.")
            shutil.rmtree(directory, ignore_errors=True)
            staged.rename(directory)
        return CacheEntry(directory)


class _EntryUsage(NamedTuple):
    last_use_time: float
    directory: Path
    byte_count: int
    files: list[Path]


def _evict_entries(root: Path) -> None:
    """Deletes the least recently used entries until the rest fit, but none that is open or was used within a day."""
    entries = []
    for directory in root.iterdir():
        with contextlib.suppress(OSError):  # Another process may be deleting it.
            files = [path for path in directory.rglob("*") if path.is_file()]
            if files:
                byte_count = sum(path.stat().st_size for path in files)
                entries.append(_EntryUsage(directory.stat().st_mtime, directory, byte_count, files))

    total_bytes = sum(entry.byte_count for entry in entries)
    for entry in sorted(entries):
        if total_bytes <= _MAX_CACHE_BYTES or entry.last_use_time > time.time() - _MIN_RETENTION_SECONDS:
            return
        entry_name = entry.directory.name.partition(".")[0]
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            for path in (root / f"{entry_name}.lock", *entry.files):
                fcntl.flock(stack.enter_context(path.open("a")), fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(entry.directory)
            total_bytes -= entry.byte_count


@contextlib.contextmanager
def _lock_entry(directory: Path) -> Iterator[None]:
    """Holds an entry's lock, which the system releases if the process is killed."""
    try:
        directory.parent.mkdir(parents=True, exist_ok=True)
        with directory.with_suffix(".lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield
    except OSError as error:
        raise UserError(
            f"Cannot write the data cache in {directory.parent}: {error.strerror}. "
            "Set SKETCHAX_CACHE to another directory."
        ) from None


def _compute_manifest(directory: Path) -> dict[str, Any]:
    names = sorted(path.name for path in directory.iterdir())
    names = [name for name in names if name != _MANIFEST_FILE and not name.startswith(".")]
    digests = compute_file_digests([directory / name for name in names])
    return {"format": FORMAT, "files": dict(zip(names, digests, strict=True))}
