"""The size and CRC-32C of each file of a checkpoint."""

import json
from concurrent.futures import ThreadPoolExecutor

import google_crc32c
from etils import epath

from sketchax.errors import RunError
from sketchax.hosts import HostGroup
from sketchax.storage import has_stored_checksums, list_stored_checksums, wrap_storage_errors

CHECKSUMS_FILE = "checksums.json"
SHARED_STORAGE_ADVICE = "All hosts need the same run directory: on a shared file system, or on gs://."

Checksums = dict[str, list[int]]
"""`[size in bytes, CRC-32C]` by the file's relative path."""

_THREAD_COUNT = 8
_BLOCK_BYTES = 2**18


def encode_checksums(checksums: Checksums) -> bytes:
    """Returns the content of `CHECKSUMS_FILE`, which includes a checksum of `checksums`."""
    files_json = json.dumps(checksums, sort_keys=True)
    return f'{{"crc32c": {google_crc32c.value(files_json.encode())}, "files": {files_json}}}\n'.encode()


def decode_checksums(content: bytes) -> Checksums | None:
    """Returns the checksums in `content`, or None unless every byte is as `encode_checksums` wrote it."""
    try:
        checksums = json.loads(content)["files"]
    except (ValueError, KeyError, TypeError):
        return None
    if encode_checksums(checksums) != content:
        return None
    return checksums


def compute_checksums(directory: epath.Path, sizes: dict[str, int], hosts: HostGroup) -> Checksums:
    """Reads each file on one of the hosts, unless the file system stores its checksum. All hosts must call this.

    Args:
        directory: The checkpoint.
        sizes: The expected size of each file, by which the work is divided.
        hosts: The run's hosts.

    Returns:
        The checksums of the files in `sizes` that exist. They are the same on every host.
    """
    if has_stored_checksums(directory):
        return hosts.run_on_primary_host(lambda: list_stored_checksums(directory, sizes))
    names_by_size = sorted(sizes, key=lambda name: (-sizes[name], name))
    own_names = names_by_size[hosts.index :: hosts.count]

    def compute_own_checksums() -> Checksums:
        with ThreadPoolExecutor(_THREAD_COUNT) as pool:
            results = pool.map(_compute_file_checksum, [directory / name for name in own_names])
            return {name: result for name, result in zip(own_names, results, strict=True) if result}

    checksums: Checksums = {}
    for host_checksums in hosts.run_on_all_hosts(compute_own_checksums):
        checksums.update(host_checksums)
    missing_name = min(sizes.keys() - checksums.keys(), default=None)
    if missing_name and hosts.run_on_primary_host(lambda: _compute_file_checksum(directory / missing_name)):
        raise RunError(f"Only some processes can see {directory / missing_name}. {SHARED_STORAGE_ADVICE}")
    return checksums


def find_mismatch(expected: Checksums, actual: Checksums) -> str | None:
    """Returns a description of the first file of `expected` that differs in `actual`, or None if none does."""
    for name, (expected_size, expected_crc) in expected.items():
        if name not in actual:
            return f"{name} is missing"
        actual_size, actual_crc = actual[name]
        if actual_size != expected_size:
            return f"{name} has {actual_size:,} bytes instead of {expected_size:,}"
        if actual_crc != expected_crc:
            return f"{name} does not match its checksum"
    return None


def _compute_file_checksum(path: epath.Path) -> list[int] | None:
    """Returns the size and the CRC-32C, or None if `path` is not a file."""
    size = 0
    crc = 0
    with wrap_storage_errors(f"Cannot read {path}"):
        try:
            with path.open("rb") as stream:
                while block := stream.read(_BLOCK_BYTES):
                    size += len(block)
                    crc = google_crc32c.extend(crc, block)
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            return None
    return [size, crc]
