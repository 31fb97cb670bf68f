"""Comparisons of source digests: mappings from a file's import path, such as "rules/lion.py", to a hash of its code."""

import hashlib
import json
from collections.abc import Mapping, Sequence

SOURCE_CHANGE = "source"
"""The `name` of the entry in a run's `changes` that records a resume with edited source."""
UNRECORDED = "unrecorded"
"""The source version of a run that was stored without source digests."""

_MAX_LISTED_FILES = 5


def is_user_file(path: str) -> bool:
    """Returns whether the import path `path` is outside the `sketchax` package."""
    return not path.startswith("sketchax/")


def compute_source_version(digests: Mapping[str, str]) -> str:
    """Returns one short hash of all the `digests`, or `UNRECORDED` if there are none."""
    if not digests:
        return UNRECORDED
    return hashlib.sha256(json.dumps(digests, sort_keys=True).encode()).hexdigest()[:8]


def find_changed_files(old: Mapping[str, str], new: Mapping[str, str]) -> list[str]:
    """Lists the files that were edited, and the user's files that only one side imports.

    A file of Sketchax on one side only is no edit: the config selects which of them a run uses.

    Args:
        old: The earlier source digests.
        new: The current source digests.

    Returns:
        The sorted import paths.
    """
    compared = (old.keys() & new.keys()) | set(filter(is_user_file, old.keys() | new.keys()))
    return sorted(path for path in compared if old.get(path) != new.get(path))


def format_file_list(paths: Sequence[str]) -> str:
    """Returns the first few `paths` for a message, with the user's files first."""
    ordered = sorted(paths, key=lambda path: not is_user_file(path))
    text = ", ".join(ordered[:_MAX_LISTED_FILES])
    if len(ordered) > _MAX_LISTED_FILES:
        text += f" and {len(ordered) - _MAX_LISTED_FILES} more"
    return text
