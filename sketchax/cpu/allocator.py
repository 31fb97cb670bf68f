"""Keeps a CPU step's scratch memory mapped from one step to the next."""

import ctypes
import importlib.util
import os
import platform

# The options of `mallopt`, from glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_ARENA_MAX = -8

_MAX_RETAINED_BYTES = 2**31 - 1


def keep_freed_memory() -> None:
    """Tells glibc, for the whole process, to reuse large freed blocks. Call it before JAX starts its threads.

    XLA allocates a step's scratch anew each time. By default glibc maps and unmaps such a block, and the page
    faults cost as much as a small model's arithmetic. Only the main arena can keep a block above 64 MB.
    """
    if not _should_tune_allocator():
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_ARENA_MAX, 1)
    libc.mallopt(_M_MMAP_THRESHOLD, _MAX_RETAINED_BYTES)
    libc.mallopt(_M_TRIM_THRESHOLD, _MAX_RETAINED_BYTES)


def release_freed_memory() -> None:
    """Returns the retained blocks to the operating system, such as the buffers that read a checkpoint."""
    if _should_tune_allocator():
        ctypes.CDLL(None).malloc_trim(0)


def _should_tune_allocator() -> bool:
    """Whether this is glibc and JAX will compute on the CPU. An accelerator's host threads need their own arenas."""
    requested_platforms = os.environ.get("JAX_PLATFORMS")
    if requested_platforms:
        uses_cpu = requested_platforms.partition(",")[0] == "cpu"
    else:  # Querying JAX would start its threads.
        uses_cpu = not any(importlib.util.find_spec(plugin) for plugin in ("jax_plugins", "libtpu"))
    return uses_cpu and platform.libc_ver()[0] == "glibc"
