"""The local cache, which holds only what can be recomputed."""

import contextlib
import hashlib
import os
import shutil
import warnings
from pathlib import Path

from sketchax.errors import UserError
from sketchax.storage._paths import is_remote

_MAX_COMPILATION_CACHE_BYTES = 2**31
_MIN_FREE_BYTES = 2**28


def get_cache_directory(name: str) -> Path:
    """Locates a part of the cache.

    Args:
        name: The subdirectory, such as "tokens".

    Returns:
        Its path under $SKETCHAX_CACHE, or else under the user's cache directory. It may not exist yet.
    """
    default_root = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "sketchax"
    root = Path(os.environ.get("SKETCHAX_CACHE") or default_root)
    try:
        return root.expanduser() / name
    except RuntimeError:
        raise UserError(f"There is no home directory for the cache {root}. Set SKETCHAX_CACHE to a path.") from None


def get_local_directory(directory: os.PathLike[str], cache_name: str, subdirectory: str = "") -> Path:
    """Locates the files of an output directory that a library or a subprocess can only write locally.

    Args:
        directory: The output directory.
        cache_name: The part of the cache to use if `directory` is remote.
        subdirectory: The subdirectory to use if `directory` is local.

    Returns:
        A local path that `directory` determines. It may not exist yet.
    """
    if is_remote(directory):
        url_digest = hashlib.sha256(str(directory).encode()).hexdigest()[:16]
        return get_cache_directory(cache_name) / url_digest
    return Path(directory, subdirectory)


def enable_compilation_cache() -> None:
    """Enables JAX's persistent cache, unless the user has configured it or its disk is full or read-only.

    Call it before JAX is imported.
    """
    if "JAX_COMPILATION_CACHE_DIR" in os.environ:
        return
    with contextlib.suppress(UserError, OSError):
        directory = get_cache_directory("compiled")
        if not _has_writable_space(directory):
            return
        # The disk may still fill up. That only costs a compilation, but JAX would warn once for every program.
        warnings.filterwarnings("ignore", "Error writing persistent compilation cache entry")
        os.environ["JAX_COMPILATION_CACHE_DIR"] = str(directory)
        os.environ.setdefault("JAX_COMPILATION_CACHE_MAX_SIZE", str(_MAX_COMPILATION_CACHE_BYTES))
        os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.05")
        _delete_incomplete_entries(directory)


def _has_writable_space(directory: Path) -> bool:
    existing_ancestor = next(path for path in (directory, *directory.parents) if path.exists())
    if not existing_ancestor.is_dir() or not os.access(existing_ancestor, os.W_OK):
        return False
    return shutil.disk_usage(existing_ancestor).free > _MIN_FREE_BYTES


def _delete_incomplete_entries(directory: Path) -> None:
    """JAX writes an entry in place and then its access time. It would never replace one that a kill truncated."""
    names = {path.name for path in directory.iterdir()}
    for name in names:
        access_time_name = f"{name.removesuffix('-cache')}-atime"
        if name.endswith("-cache") and access_time_name not in names:
            (directory / name).unlink(missing_ok=True)
