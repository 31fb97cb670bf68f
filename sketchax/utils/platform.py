"""The device that the code being traced will be compiled for, which need not be attached to this machine."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

import jax
from jax.sharding import AbstractMesh

from sketchax.utils.accelerators import find_accelerator

_PLATFORM_OVERRIDE = jax.make_user_context(None)  # It is part of the key of every jit cache.


def get_target_mesh(*arrays: Any) -> AbstractMesh:
    """Finds the mesh that the traced code will run on.

    Args:
        *arrays: Arrays or tracers, which are consulted if no mesh is set.

    Returns:
        The current mesh, or else that of the first of `arrays` that has one, or else an empty mesh.
    """
    current_mesh = jax.sharding.get_abstract_mesh()
    if not current_mesh.empty:
        return current_mesh
    for array in arrays:
        array_mesh = jax.typeof(array).sharding.mesh
        if not array_mesh.empty:
            return array_mesh
    return AbstractMesh((), ())


def get_target_platform(*arrays: Any) -> str:
    """Finds the platform that the traced code will run on.

    Args:
        *arrays: As for `get_target_mesh`.

    Returns:
        "cpu", "gpu" or "tpu": that of `override_platform`, or else of the target mesh, or else of the default device.
    """
    platform = _PLATFORM_OVERRIDE.value or _get_target_device(arrays).platform
    if platform in ("cuda", "rocm"):
        return "gpu"
    return platform


def get_compute_capability(*arrays: Any) -> tuple[int, int] | None:
    """Finds the CUDA compute capability of the target device.

    Args:
        *arrays: As for `get_target_mesh`.

    Returns:
        A version such as (9, 0), or None if the target is not an NVIDIA GPU.
    """
    device_kind = _get_target_device(arrays).device_kind
    if accelerator := find_accelerator(device_kind):
        return accelerator.compute_capability
    attached_device = next((device for device in jax.devices() if device.device_kind == device_kind), None)
    version = re.match(r"(\d+)\.(\d+)", str(getattr(attached_device, "compute_capability", "")))
    if version is None:
        return None
    return int(version[1]), int(version[2])


@contextlib.contextmanager
def override_platform(platform: str) -> Iterator[None]:
    """Makes code traced in this context use its implementation for `platform`, whichever device then runs it."""
    with _PLATFORM_OVERRIDE(platform):
        yield


def _get_target_device(arrays: tuple[Any, ...]) -> Any:
    device = get_target_mesh(*arrays).abstract_device or jax.default_device.value
    if isinstance(device, str | None):  # The name of a platform, or None for the default one.
        return jax.devices(device)[0]
    return device
