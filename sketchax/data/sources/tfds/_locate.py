"""From a TFDS source string to its version directory."""

import json
import os
import re
from pathlib import Path
from typing import Any

from sketchax.data.sources.listing import is_data_name, is_output_directory, parse_source
from sketchax.errors import UserError
from sketchax.storage import LOCK_FILE, expand_home

INFO_FILE = "dataset_info.json"

_PREFIX = "tfds:"
_VERSION = re.compile(r"\d+\.\d+\.\d+")
_NAME = re.compile(r"(?P<name>\w+)(/(?P<config>\w[\w.-]*(/\w[\w.-]*)*))?(:(?P<version>(\d+|\*)(\.(\d+|\*)){2}))?")


def is_tfds(source: object) -> bool:
    """Returns whether `source` is `tfds:NAME` or a prepared directory, with or without options."""
    if not isinstance(source, str | os.PathLike):
        return False
    path, _ = parse_source(source)
    if path.lower().startswith(_PREFIX):
        return True
    try:
        return bool(path and _find_version_directories(expand_home(path)))
    except OSError:  # The caller reports it when it reads the source as plain files.
        return False


def locate_dataset(path: str) -> Path:
    """Finds a data set on disk, and prepares a `tfds:NAME` that is absent.

    Args:
        path: `tfds:NAME`, a version directory or a parent of one, without options.

    Returns:
        The version directory.
    """
    if not path.lower().startswith(_PREFIX):
        return _get_only_directory(path, _find_version_directories(expand_home(path)))
    match = _NAME.fullmatch(path[len(_PREFIX) :].strip())
    if not match:
        raise UserError(
            f"{path} is not of the form tfds:NAME, tfds:NAME/CONFIG or tfds:NAME/CONFIG:1.2.3. "
            "For a community data set, or one outside TFDS_DATA_DIR, give the path of its prepared directory."
        )
    name = match["name"].lower()
    config = match["config"]
    version = match["version"]

    data_directory = _get_data_directory()
    metadata_path = data_directory / name / ".config" / "metadata.json"
    if config is None and metadata_path.exists():
        config = read_json_object(metadata_path).get("default_config_name")
    if directories := _find_newest_versions(data_directory / name, config, version):
        return _get_only_directory(path, directories)

    from sketchax.data.sources.tfds._prepare import prepare_dataset  # Importing TFDS is slow.

    return prepare_dataset(path, name, config, version, data_directory)


def read_json_object(path: Path) -> dict[str, Any]:
    """Returns the object in the JSON file `path`, or raises a `UserError`."""
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(content, dict):
        raise UserError(f"{path} does not contain a JSON object.")
    return content


def _get_data_directory() -> Path:
    data_directory = os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets"
    if "://" in data_directory:
        raise UserError(f"TFDS_DATA_DIR must be a local directory, not {data_directory}. Copy or mount the data.")
    return expand_home(data_directory)


def _find_newest_versions(dataset_directory: Path, config: str | None, version: str | None) -> list[Path]:
    """Returns the newest matching version directory of `config`, or of each config if that is None."""
    pattern = f"{version or '*'}/{INFO_FILE}"
    info_paths = list((dataset_directory / (config or "")).glob(pattern))
    if not info_paths and not config:
        info_paths = list(dataset_directory.glob(f"*/{pattern}"))
    directories = [path.parent for path in info_paths if _VERSION.fullmatch(path.parent.name)]
    directories.sort(key=lambda directory: [int(number) for number in directory.name.split(".")])
    newest_by_config = {directory.parent: directory for directory in directories}
    return sorted(newest_by_config.values())


def _find_version_directories(directory: Path, max_depth: int = 2) -> list[Path]:
    """Returns the version directories at or below `directory`, or none if it also contains other data."""
    info_path = directory / INFO_FILE
    if info_path.is_file():
        # Hugging Face's `datasets` also writes a file of that name.
        is_version = any(directory.glob("*record-*")) or b"shardLengths" in info_path.read_bytes()
        return [directory] if is_version else []
    if max_depth == 0 or not directory.is_dir():
        return []
    version_directories: list[Path] = []
    for child in filter(_may_be_data, directory.iterdir()):
        child_versions = _find_version_directories(child, max_depth - 1)
        if not child_versions:
            return []
        version_directories += child_versions
    return sorted(version_directories)


def _may_be_data(path: Path) -> bool:
    is_temporary = path.name.startswith(".") or path.name == "downloads" or "incomplete" in path.name
    if is_temporary or not is_data_name(path.name):
        return False
    names = {child.name for child in path.iterdir()} if path.is_dir() else {path.name}
    return not (names <= {LOCK_FILE} or is_output_directory(names))


def _get_only_directory(path: str, directories: list[Path]) -> Path:
    if not directories:
        raise UserError(f"{path} is not a prepared TFDS directory, which has {INFO_FILE} and record files.")
    if len(directories) > 1:
        raise UserError(f"{path} is ambiguous. Give one of {', '.join(map(str, directories))}.")
    return directories[0]
