"""Digests of values, arrays and files. Stored fingerprints and shard manifests depend on every one of them."""

import concurrent.futures
import contextlib
import hashlib
import json
import time
from collections.abc import Sequence

import numpy as np

from sketchax import storage
from sketchax.errors import UserError
from sketchax.storage import File

MAX_FULL_READ_BYTES = 2**27  # Files up to this total size are read whole at every start.

_SAMPLE_BYTES = 2**14
_MAX_SAMPLED_FILES = 2**11
_MIN_MEMOIZED_BYTES = 2**22
_CLOCK_RESOLUTION_NS = 3 * 10**9  # No file system keeps coarser times.


def compute_digest(*values: object) -> str:
    """Returns a digest of JSON-serializable `values`."""
    serialized = json.dumps(values, sort_keys=True)
    return hashlib.sha256(serialized.encode()).hexdigest()[:32]


def compute_array_digest(options: str, *arrays: np.ndarray) -> str:
    """Returns a short digest of `options`, and of the shapes and the bytes of `arrays`."""
    shapes = [array.shape for array in arrays]
    digest = hashlib.sha256(f"{options} {shapes}".encode())
    for array in arrays:
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()[:16]


def compute_file_digests(files: Sequence[File]) -> list[str]:
    """Hashes every byte of each file. The digests of large files are memoized until one of them is written to.

    Args:
        files: The files.

    Returns:
        For each file, its size and checksum if the file system stores one, and otherwise its SHA-256.
    """
    start_time_ns = time.time_ns()
    statuses = [storage.get_file_status(file) for file in files]
    paths = [storage.get_absolute_path(file) for file in files]
    checksums = [storage.get_stored_checksum(file) for file in files]
    memo_path = storage.get_cache_directory("tokens") / "digests" / compute_digest(paths, statuses, checksums)
    with contextlib.suppress(OSError, ValueError):
        digests, memo_digest = json.loads(memo_path.read_bytes())
        if memo_digest == compute_digest(digests):
            return digests

    digests = []
    hashed_bytes = 0
    for file, status, checksum in zip(files, statuses, checksums, strict=True):
        if checksum is not None:
            digests.append(f"{status.size} {checksum}")
            continue
        with storage.wrap_read_errors(file), file.open("rb") as stream:
            digests.append(hashlib.file_digest(stream, "sha256").hexdigest())  # type: ignore[call-overload]
        hashed_bytes += status.size

    # A file that was written within this tick of the clock could be written again with no change of status.
    is_stable = all(status.change_time_ns < start_time_ns - _CLOCK_RESOLUTION_NS for status in statuses)
    if is_stable and hashed_bytes > _MIN_MEMOIZED_BYTES:
        with contextlib.suppress(OSError):
            memo_path.parent.mkdir(parents=True, exist_ok=True)
            memo_path.write_text(json.dumps([digests, compute_digest(digests)]))
    return digests


def compute_sampled_digests(files: Sequence[File]) -> list[str]:
    """Identifies files by reading a bounded number of bytes.

    Args:
        files: The files.

    Returns:
        A digest of each file: of all its bytes if the total size is at most `MAX_FULL_READ_BYTES`, and otherwise of
        its size and of samples from its start, middle and end.
    """
    sizes = [storage.get_file_size(file) for file in files]
    if sum(sizes) <= MAX_FULL_READ_BYTES:
        return [f"{size} {storage.compute_checksum(file)}" for size, file in zip(sizes, files, strict=True)]

    digests = [hashlib.sha256(str(size).encode()) for size in sizes]
    stride = -(-len(files) // _MAX_SAMPLED_FILES)
    sampled_sizes = sizes[::stride]
    for half_count in range(3):
        starts = [max(0, size - _SAMPLE_BYTES) * half_count // 2 for size in sampled_sizes]
        stops = [min(start + _SAMPLE_BYTES, size) for start, size in zip(starts, sampled_sizes, strict=True)]
        samples = storage.read_ranges(files[::stride], starts, stops)
        for digest, sample in zip(digests[::stride], samples, strict=True):
            digest.update(sample)
    return [digest.hexdigest() for digest in digests]


def compute_source_digest(files: Sequence[File]) -> str:
    """Returns one digest of every byte of `files`, which is the same on a disk and in a bucket."""
    with concurrent.futures.ThreadPoolExecutor(16) as pool:
        checksums = list(pool.map(storage.compute_checksum, files))
    return compute_digest(checksums)


def compute_write_stamp(files: Sequence[File]) -> list[str] | None:
    """Records the last write to files that `compute_sampled_digests` does not read whole.

    Args:
        files: The files of a source.

    Returns:
        A digest of the files' identities and a digest of their versions, or None for small files.
    """
    statuses = [storage.get_file_status(file) for file in files]
    if sum(status.size for status in statuses) <= MAX_FULL_READ_BYTES:
        return None
    identities = []
    versions: list[str | int] = []
    for file, status in zip(files, statuses, strict=True):
        identities.append([str(file), status.inode])
        checksum = storage.get_stored_checksum(file)
        if checksum is None:
            versions.append(status.modification_time_ns)
        else:
            versions.append(checksum)
    return [compute_digest(identities), compute_digest(versions)]


def check_write_stamp(
    source_name: str, files: Sequence[File], stamp: list[str] | None, stored_stamp: list[str] | None
) -> None:
    """Checks that no file was written to in place since a checkpoint, which sampled digests could miss.

    Args:
        source_name: The name of the source, for the error message.
        files: The files of the source.
        stamp: The result of `compute_write_stamp(files)`.
        stored_stamp: The stamp in the checkpoint, if it has one.

    Raises:
        UserError: The same files have other versions.
    """
    if not stamp or not stored_stamp:
        return
    identities, versions = stamp
    stored_identities, stored_versions = stored_stamp
    # Older checkpoints have an empty checksum for each object with a customer-managed encryption key.
    unknown_versions = compute_digest([""] * len(files))
    if identities == stored_identities and stored_versions not in (versions, unknown_versions):
        raise UserError(
            f"Files of {source_name} have been written to since the run's checkpoint, so the content of the data may "
            "differ. If only their times changed, give them by another path, such as a link to their directory."
        )
