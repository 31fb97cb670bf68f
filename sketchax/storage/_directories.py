"""Output directories: resolving their paths, listing them, and writing whole files."""

import base64
import os
import re
from collections.abc import Container
from pathlib import Path
from typing import Any

from etils import epath

from sketchax.errors import UserError
from sketchax.storage import _gcs
from sketchax.storage._errors import wrap_storage_errors
from sketchax.storage._lease import check_lease
from sketchax.storage._paths import is_remote

_URL = re.compile(r"(?P<scheme>[a-z][a-z0-9+.-]*):/(?P<path>.*)", re.IGNORECASE)
_BUCKET_PATH = re.compile(r"/[a-z0-9][a-z0-9._-]+(/[^*?#\[\]]*)?")


def resolve_run_directory(name: str | os.PathLike[str]) -> epath.Path:
    """Validates and normalizes the path of an output directory, which need not exist.

    Args:
        name: A local path, or gs://BUCKET/DIRECTORY.

    Returns:
        The absolute path or the URL.
    """
    name = os.fspath(name)
    if not name.strip():
        raise UserError("The path of the run directory is empty.")
    message_prefix = f"Cannot use {name} as a run directory"

    url = _URL.match(name)
    if url is None:
        path = epath.Path(os.path.abspath(os.path.expanduser(name)))  # noqa: PTH100, PTH111
        if "://" in str(path):
            raise UserError(f"{message_prefix}: Orbax interprets it as {path}. Use a symbolic link to it.")
        return path

    if url["scheme"].lower() != "gs":
        raise UserError(f"{message_prefix}: it must be a local path or gs://BUCKET/DIRECTORY.")
    if not _BUCKET_PATH.fullmatch(url["path"]) or ".." in url["path"].split("/"):
        raise UserError(f"{message_prefix}: expected gs://BUCKET/DIRECTORY, without *, ?, #, [, ] or '..'.")
    _gcs.configure_gcs_clients()
    return epath.Path(f"gs:/{url['path']}")


def write_atomically(path: os.PathLike[str], content: str | bytes) -> None:
    """Replaces a file, so that a reader or a crash sees all of the old content or all of the new.

    Args:
        path: The file. Missing parent directories are created.
        content: Bytes, or text to encode as UTF-8.
    """
    if isinstance(content, str):
        content = content.encode()
    with wrap_storage_errors(f"Cannot write to {path}"):
        if is_remote(path):
            check_lease(path)
            _gcs.get_gcs_client().pipe_file(str(path), content)
        else:
            _replace_local_file(Path(path), content)


def append_local_file(source: Path, destination: epath.Path) -> None:
    """Moves a log from its `get_local_directory` to the end of its file in the output directory.

    Args:
        source: The local log. It may be absent, or be `destination` itself, and then nothing changes.
        destination: The file to extend, which need not exist.
    """
    if str(source) == str(destination) or not source.exists():
        return
    previous_content = b""
    with wrap_storage_errors(f"Cannot read {destination}"):
        if destination.exists():
            previous_content = destination.read_bytes()
    write_atomically(destination, previous_content + source.read_bytes())
    source.unlink()


def sync_to_disk(path: os.PathLike[str]) -> None:
    """Makes a local file's content, or a local directory's entries, survive a power failure."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def prepare_shared_directory(directory: epath.Path) -> bool:
    """Creates a subdirectory of a directory that another host has created.

    Args:
        directory: The subdirectory. A bucket has no directories, so there nothing is created.

    Returns:
        False if the parent of `directory` is not visible to this host.
    """
    if is_remote(directory):
        return True
    if not directory.parent.exists():
        return False
    directory.mkdir(exist_ok=True)
    return True


def list_directory(directory: epath.Path) -> list[str]:
    """Returns the sorted names in `directory`, or an empty list if it does not exist."""
    with wrap_storage_errors(f"Cannot list {directory}"):
        try:
            return sorted(path.name for path in directory.iterdir())
        except (FileNotFoundError, NotADirectoryError):
            return []


def list_file_sizes(directory: epath.Path) -> dict[str, int]:
    """Returns the size in bytes of every file below `directory`, by its relative path."""
    if is_remote(directory):
        return {name: int(metadata["size"]) for name, metadata in _gcs.list_objects(directory).items()}
    root = Path(directory)
    files = [path for path in sorted(root.rglob("*")) if path.is_file()]
    return {str(path.relative_to(root)): path.stat().st_size for path in files}


def list_stored_checksums(directory: epath.Path, names: Container[str]) -> dict[str, list[int]]:
    """Gets the checksums that the file system stores, and reads no file.

    Args:
        directory: A directory for which `has_stored_checksums` is true.
        names: Paths relative to `directory`.

    Returns:
        `[size, CRC-32C]` for each of `names` that exists.
    """
    with wrap_storage_errors(f"Cannot list {directory}"):
        objects = {name: metadata for name, metadata in _gcs.list_objects(directory).items() if name in names}
        checksums = _gcs.fetch_checksums(objects)
    return {
        name: [int(objects[name]["size"]), int.from_bytes(base64.b64decode(checksum))]
        for name, checksum in checksums.items()
    }


def has_stored_checksums(directory: epath.Path) -> bool:
    """Returns whether the file system of `directory` stores a CRC-32C for each file."""
    return is_remote(directory)


def get_kvstore_spec(directory: epath.Path) -> dict[str, Any]:
    """Returns TensorStore's specification of `directory`."""
    if is_remote(directory):
        return _gcs.get_gcs_kvstore_spec(directory)
    return {"driver": "file", "path": f"{directory}/"}


def _replace_local_file(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{path.name}.partial")
    try:
        temporary_path.write_bytes(content)
        sync_to_disk(temporary_path)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)
