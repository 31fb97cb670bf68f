"""Numbered subdirectories that appear and disappear atomically.

On a local file system, that is a rename. In a bucket, `<number>` is hidden while `<number>.unfinished` exists.
"""

import abc
import re
from pathlib import Path

from etils import epath

from sketchax.storage._directories import list_directory, list_file_sizes, sync_to_disk, write_atomically
from sketchax.storage._gcs import get_gcs_client
from sketchax.storage._lease import check_lease
from sketchax.storage._paths import is_remote

_STAGING_SUFFIX = ".orbax-checkpoint-tmp"  # Orbax's readers skip a directory with this suffix.
_MARKER_SUFFIX = ".unfinished"
_NUMBER = re.compile("0|[1-9][0-9]*")


class StagedDirectories(abc.ABC):
    """The numbered subdirectories of `parent`. Only one process may modify them.

    Listing and cleaning up recognize both kinds of incomplete directory, since `parent` may have been copied from the
    other kind of file system.
    """

    def __init__(self, parent: epath.Path) -> None:
        self.parent = parent

    def get_path(self, number: int) -> epath.Path:
        """Returns the path of the published directory `number`."""
        return self.parent / str(number)

    def list_published(self) -> list[int]:
        """Returns the numbers of the complete directories, in ascending order."""
        names = set(list_directory(self.parent))
        return sorted(int(name) for name in names if _NUMBER.fullmatch(name) and name + _MARKER_SUFFIX not in names)

    def delete_published(self, number: int) -> None:
        """Deletes the directory `number`. A kill leaves it either intact or hidden."""
        self._hide_directory(number)
        self.delete_incomplete()

    def delete_incomplete(self) -> None:
        """Deletes the directories that a kill or a failure left partly written or partly deleted."""
        check_lease(self.parent)
        for name in list_directory(self.parent):
            path = self.parent / name
            if re.fullmatch(f"[0-9]+{_MARKER_SUFFIX}", name):
                path.with_suffix("").rmtree(missing_ok=True)
                path.unlink()
            elif re.fullmatch(f"[0-9]+{_STAGING_SUFFIX}", name):
                if Path(path).is_symlink():  # The link's target is not ours to delete.
                    path.unlink()
                else:
                    path.rmtree()

    @abc.abstractmethod
    def get_staging_path(self, number: int) -> epath.Path:
        """Returns the path at which the directory `number` is written."""

    @abc.abstractmethod
    def start_staging(self, number: int) -> None:
        """Deletes incomplete directories, and makes `get_staging_path(number)` writable."""

    @abc.abstractmethod
    def publish_staged(self, number: int) -> None:
        """Makes the staged directory `number` durable and visible."""

    @abc.abstractmethod
    def move_published(self, number: int, destination: epath.Path) -> None:
        """Moves the directory `number` to `destination`, which must not exist."""

    @abc.abstractmethod
    def _hide_directory(self, number: int) -> None:
        """Marks the published directory `number` as incomplete."""


def open_staged_directories(parent: epath.Path) -> StagedDirectories:
    """Returns the numbered subdirectories of `parent`, which need not exist."""
    if is_remote(parent):
        return _MarkedDirectories(parent)
    return _RenamedDirectories(parent)


class _RenamedDirectories(StagedDirectories):
    def get_staging_path(self, number: int) -> epath.Path:
        return self.parent / f"{number}{_STAGING_SUFFIX}"

    def start_staging(self, number: int) -> None:
        self.delete_incomplete()
        self.get_staging_path(number).mkdir(parents=True)

    def publish_staged(self, number: int) -> None:
        staging_path = Path(self.get_staging_path(number))
        for path in (*staging_path.rglob("*"), staging_path):
            sync_to_disk(path)
        staging_path.rename(self.get_path(number))
        sync_to_disk(self.parent)

    def move_published(self, number: int, destination: epath.Path) -> None:
        self.get_path(number).rename(destination)

    def _hide_directory(self, number: int) -> None:
        self.get_path(number).rename(self.get_staging_path(number))


class _MarkedDirectories(StagedDirectories):
    def get_staging_path(self, number: int) -> epath.Path:
        return self.get_path(number)

    def start_staging(self, number: int) -> None:
        self.delete_incomplete()
        self._hide_directory(number)

    def publish_staged(self, number: int) -> None:
        check_lease(self.parent)
        self._get_marker_path(number).unlink(missing_ok=True)  # The request may have been retried.

    def move_published(self, number: int, destination: epath.Path) -> None:
        source = self.get_path(number)
        for name in list_file_sizes(source):
            get_gcs_client().cp_file(str(source / name), str(destination / name))
        self.delete_published(number)

    def _hide_directory(self, number: int) -> None:
        write_atomically(self._get_marker_path(number), "")

    def _get_marker_path(self, number: int) -> epath.Path:
        return self.parent / f"{number}{_MARKER_SUFFIX}"
