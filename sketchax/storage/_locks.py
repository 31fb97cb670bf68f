"""Exclusive write access to an output directory."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from sketchax.errors import DiskFullError, StorageUnavailableError, UserError
from sketchax.storage._directories import get_kvstore_spec, resolve_run_directory
from sketchax.storage._errors import convert_storage_error
from sketchax.storage._lease import LOCK_FILE, hold_lease
from sketchax.storage._paths import is_remote
from sketchax.utils import slurm


@contextlib.contextmanager
def lock_directory(directory: str | os.PathLike[str]) -> Iterator[None]:
    """Creates a directory and excludes other writers. Only one of a run's processes may call this.

    The kernel releases a local lock when its process dies, and a lease in a bucket expires after a few seconds.
    After an exception, the lock file and any empty directories that this call created are removed.

    Args:
        directory: A local path, or gs://BUCKET/DIRECTORY.

    Raises:
        UserError: Another process holds the lock, or `directory` is not usable.
    """
    path = resolve_run_directory(directory)
    message_prefix = f"Cannot use {path} as a run directory"
    with contextlib.ExitStack() as stack:
        try:
            if is_remote(path):
                stack.enter_context(hold_lease(path, get_kvstore_spec(path)))
            else:
                stack.enter_context(_hold_file_lock(Path(path)))
        except BlockingIOError:
            raise UserError(f"Another run is writing to {path}. Stop it, or use another directory.") from None
        except FileExistsError:
            raise UserError(f"{message_prefix}: it is not a directory.") from None
        except (OSError, ValueError) as error:
            converted_error = convert_storage_error(message_prefix, error)
            # On a first start, an unreachable bucket is probably misconfigured, and must not be requeued indefinitely.
            is_restart = 0 < slurm.get_restart_count() <= slurm.MAX_REQUEUES
            should_requeue = isinstance(converted_error, StorageUnavailableError) and is_restart
            if should_requeue or isinstance(converted_error, DiskFullError):
                raise converted_error from None
            raise UserError(str(converted_error)) from None
        yield


@contextlib.contextmanager
def _hold_file_lock(directory: Path) -> Iterator[None]:
    import filelock

    lock_path = directory / LOCK_FILE
    is_new_lock_file = not lock_path.exists()
    new_directories = [path for path in lock_path.parents if not path.exists()]
    directory.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(lock_path, thread_local=False).acquire(blocking=False)
    except filelock.Timeout:
        raise BlockingIOError from None
    with lock:
        try:
            yield
        except BaseException:
            with contextlib.suppress(OSError):
                if is_new_lock_file:
                    lock_path.unlink()
                for path in new_directories:
                    path.rmdir()
            raise
