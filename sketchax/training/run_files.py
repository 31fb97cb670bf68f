"""The files that describe a run in its directory: run.json, config.gin and the artifacts. See docs/runs.md."""

import hashlib
import json
import time
from collections.abc import Mapping
from typing import Any

from etils import epath

from sketchax.errors import RunError, UserError
from sketchax.storage import wrap_storage_errors, write_atomically

_VISIBILITY_TIMEOUT_SECONDS = 30.0  # A network file system may serve a stale listing.
_POLL_INTERVAL_SECONDS = 0.2


def read_json_object(path: epath.Path, required_keys: set[str]) -> dict[str, Any]:
    """Reads a file that a run may have written.

    Args:
        path: The file.
        required_keys: The keys that show that a run wrote it.

    Returns:
        Its JSON object, or {} if it is missing, is invalid or lacks one of the keys.
    """
    with wrap_storage_errors(f"Cannot read {path}"):
        try:
            content = json.loads(path.read_bytes())
        except (FileNotFoundError, IsADirectoryError, ValueError):
            return {}
    if isinstance(content, dict) and required_keys <= content.keys():
        return content
    return {}


def has_content(path: epath.Path, text: str) -> bool:
    """Returns whether `path` is a file whose content is exactly `text`."""
    with wrap_storage_errors(f"Cannot read {path}"):
        try:
            return path.read_bytes() == text.encode()
        except (FileNotFoundError, IsADirectoryError):
            return False


def wait_until_visible(path: epath.Path, text: str) -> None:
    """Waits until this host reads the `text` that the primary host wrote to `path`.

    Raises:
        UserError: The hosts do not share the directory. Each saves its own shards, so no checkpoint would be complete.
    """
    deadline = time.monotonic() + _VISIBILITY_TIMEOUT_SECONDS
    while not has_content(path, text):
        if time.monotonic() > deadline:
            raise UserError(f"Not every host sees {path.parent}. Use gs://, or a file system that they all mount.")
        time.sleep(_POLL_INTERVAL_SECONDS)


def read_finished_summary(directory: epath.Path, config_text: str) -> dict[str, Any]:
    """Returns the summary.json in `directory` if the run finished with this `config_text`, and otherwise {}."""
    if not has_content(directory / "config.gin", config_text):
        return {}
    return read_json_object(directory / "summary.json", {"train/loss", "parameters", "state_bytes"})


def read_launch_directory(directory: epath.Path) -> str | None:
    """Returns where the relative paths of the run in `directory` start, or None if the run did not record it."""
    return read_json_object(directory / "run.json", {"directory"}).get("directory")


def read_source_digests(directory: epath.Path) -> dict[str, str]:
    """Returns the source digests in the run.json of `directory`, which are empty if the run recorded none."""
    return read_json_object(directory / "run.json", {"sources"}).get("sources", {})


def write_artifacts(directory: epath.Path, artifacts: Mapping[str, str]) -> None:
    """Writes the result of `Task.artifacts` into the run `directory`."""
    for name, text in artifacts.items():
        write_atomically(directory / "artifacts" / name, text)


def hash_artifacts(artifacts: Mapping[str, str]) -> dict[str, str]:
    """Returns the digest of each of the `artifacts`, which a checkpoint stores."""
    return {name: hashlib.sha256(text.encode()).hexdigest() for name, text in artifacts.items()}


def read_artifacts(directory: epath.Path, digests: Mapping[str, str]) -> dict[str, str]:
    """Reads the artifacts that a checkpoint was trained with.

    Args:
        directory: The run directory.
        digests: The checkpoint's result of `hash_artifacts`.

    Returns:
        The text of each artifact.

    Raises:
        RunError: A file is missing or has changed.
    """
    artifacts = {}
    for name, digest in digests.items():
        path = directory / "artifacts" / name
        content = path.read_bytes() if path.exists() else b""
        if hashlib.sha256(content).hexdigest() != digest:
            raise RunError(f"{path} is missing or changed. Restore it from a copy: the weights depend on it.")
        artifacts[name] = content.decode()
    return artifacts
