"""Filling a directory so that a failure leaves nothing in it, and a kill leaves nothing that blocks a retry."""

import contextlib
import json
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

import filelock

from sketchax.errors import UserError

_WORK_DIRECTORY = ".sketchax-export"
_STAGING_DIRECTORY = "files"
_JOURNAL_FILE = "moved.json"
_LEGACY_WORK_DIRECTORY = re.compile(r"\.export-[0-9a-f]{8}")  # A killed export of version 0.1 leaves one.


@contextlib.contextmanager
def stage_files(directory: Path, last_name: str) -> Iterator[Path]:
    """Yields a hidden directory, whose files are moved into `directory` when the block succeeds.

    Args:
        directory: It must be new or empty, except for the remains of a killed export. It is never replaced, since it
            may be a link, a mount point or the working directory.
        last_name: The file to move last, whose presence then shows that the export is complete.
    """
    work_directory = directory / _WORK_DIRECTORY
    is_new = not directory.exists()
    try:
        if not is_new:
            _check_no_foreign_files(directory)
        work_directory.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(work_directory / "lock", timeout=0):
            try:
                _remove_partial_export(directory)
                staging_directory = work_directory / _STAGING_DIRECTORY
                staging_directory.mkdir()
                yield staging_directory
                _commit_files(staging_directory, directory, last_name)
            except BaseException:
                _remove_partial_export(directory)
                raise
            finally:
                shutil.rmtree(work_directory, ignore_errors=True)
    except filelock.Timeout:
        raise UserError(f"Another export is writing to {directory}.") from None
    except OSError as error:
        raise UserError(f"Cannot write {directory}: {error.strerror}.") from None
    finally:
        if is_new:
            with contextlib.suppress(OSError):  # It is removed only if it is empty.
                directory.rmdir()


def _commit_files(staging_directory: Path, directory: Path, last_name: str) -> None:
    _check_no_foreign_files(directory)
    paths = sorted(staging_directory.iterdir(), key=lambda path: path.name == last_name)
    journal = [_get_file_stamp(path) for path in paths]
    (directory / _WORK_DIRECTORY / _JOURNAL_FILE).write_text(json.dumps(journal))
    for path in paths:
        path.rename(directory / path.name)


def _get_file_stamp(path: Path) -> list[object]:
    status = path.lstat()
    return [path.name, status.st_size, status.st_mtime_ns]


def _list_moved_files(directory: Path) -> list[Path]:
    """Returns the unmodified files that an unfinished export moved into `directory`."""
    try:
        journal = json.loads((directory / _WORK_DIRECTORY / _JOURNAL_FILE).read_bytes())
    except (OSError, ValueError):  # It had not started to move them.
        return []
    return [path for path in directory.iterdir() if _get_file_stamp(path) in journal]


def _check_no_foreign_files(directory: Path) -> None:
    own_paths = {directory / _WORK_DIRECTORY, *_list_moved_files(directory)}

    def is_foreign(path: Path) -> bool:
        return path not in own_paths and not _LEGACY_WORK_DIRECTORY.fullmatch(path.name)

    if not directory.is_dir() or any(map(is_foreign, directory.iterdir())):
        raise UserError(f"{directory} exists and is not an empty directory. Choose another.")


def _remove_partial_export(directory: Path) -> None:
    for path in _list_moved_files(directory):
        path.unlink()
    shutil.rmtree(directory / _WORK_DIRECTORY / _STAGING_DIRECTORY, ignore_errors=True)
