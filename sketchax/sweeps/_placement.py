"""Decides how many workers run on this machine, and which GPUs each one gets."""

import os
from collections.abc import Collection
from typing import NamedTuple

from sketchax.jobs import count_cpu_cores
from sketchax.sweeps._trial import CheckResult

# A step below these sizes leaves cores idle, and several such steps fit in memory at once.
_MAX_SMALL_PARAMETERS = 2**24
_MAX_SMALL_WORK = 2**34  # Parameters times targets in a batch.
_BYTES_PER_WORKER = 2**31
_MAX_CPU_WORKERS = 8


class Devices(NamedTuple):
    """JAX's platform, and its number of devices."""

    platform: str
    device_count: int


def plan_worker_environments(
    devices: Devices, checks: Collection[CheckResult], requested_count: int | None
) -> list[dict[str, str]]:
    """Divides the devices among workers.

    Args:
        devices: All devices of this machine.
        checks: The sweep's configs. The largest mesh among them decides the GPUs of a worker.
        requested_count: The value of `--workers`.

    Returns:
        The additional environment variables of each worker.
    """
    if devices.platform == "cpu":
        return [{}] * (requested_count or _count_cpu_workers(checks))
    mesh_size = max(check.device_count for check in checks)
    if devices.platform != "gpu" or devices.device_count <= mesh_size:
        return [{}]
    gpu_names = [str(index) for index in range(devices.device_count)]
    if visible_devices := os.environ.get("CUDA_VISIBLE_DEVICES"):
        gpu_names = visible_devices.split(",")
    starts = range(0, devices.device_count - mesh_size + 1, mesh_size)
    environments = [{"CUDA_VISIBLE_DEVICES": ",".join(gpu_names[start : start + mesh_size])} for start in starts]
    return environments[:requested_count]


def _count_cpu_workers(checks: Collection[CheckResult]) -> int:
    # Trials with different programs are compared by their times, so each needs all of the cores.
    if len({check.program for check in checks}) > 1 or not all(map(_is_small_step, checks)):
        return 1
    memory_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return max(1, min(count_cpu_cores(), memory_bytes // _BYTES_PER_WORKER, _MAX_CPU_WORKERS))


def _is_small_step(check: CheckResult) -> bool:
    work = check.parameter_count * check.target_count
    return check.parameter_count <= _MAX_SMALL_PARAMETERS and work <= _MAX_SMALL_WORK
