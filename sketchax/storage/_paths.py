"""Paths as users type them."""

import os
from pathlib import Path

GCS_PREFIX = "gs://"


def is_remote(path: str | os.PathLike[str]) -> bool:
    """Returns whether `path` is in an object store, which has no directories, no append and no atomic rename."""
    return os.fspath(path).startswith(GCS_PREFIX)


def expand_home(path: str | os.PathLike[str]) -> Path:
    """Expands a leading `~`. Unlike `Path.expanduser`, it accepts a file name such as "~a.txt".

    Args:
        path: A local path.

    Returns:
        The expanded path, which may still be relative.
    """
    return Path(os.path.expanduser(path))  # noqa: PTH111
