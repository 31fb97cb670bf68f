"""Selects which of a host's accelerators a process uses. All of this must run before JAX initializes them."""

import importlib.metadata
import importlib.util
import os
import shutil
import subprocess
from collections.abc import Sequence

from sketchax.errors import RunError, UserError
from sketchax.hosts._jax_private import count_tpu_chips

# A worker of a pod has four chips, in the same topology as a single-host TPU with four.
_POD_WORKER_CHIP_COUNT = 4
_SINGLE_HOST_TPU_ENVIRONMENT = {
    "TPU_PROCESS_BOUNDS": "1,1,1",
    "TPU_HOST_BOUNDS": "1,1,1",
    "TPU_CHIPS_PER_PROCESS_BOUNDS": "2,2,1",
    "TPU_WORKER_ID": "0",
    "TPU_WORKER_HOSTNAMES": "localhost",
}
_TPU_SELECTION_VARIABLES = {"TPU_PROCESS_BOUNDS", "TPU_VISIBLE_CHIPS", "TPU_VISIBLE_DEVICES"}


def isolate_tpu_host() -> None:
    """Configures a worker of a TPU pod as a single-host TPU. Otherwise its chips would wait for every other host."""
    if os.environ.keys() & _TPU_SELECTION_VARIABLES:
        return
    if not importlib.util.find_spec("libtpu") or count_tpu_chips() != _POD_WORKER_CHIP_COUNT:
        return
    os.environ.update(_SINGLE_HOST_TPU_ENVIRONMENT)
    for name in list(os.environ):
        if name.startswith("MEGASCALE_"):  # These connect the slices of a multislice job.
            del os.environ[name]


def list_visible_gpus(platforms: str | None) -> list[str]:
    """Lists the NVIDIA GPUs that JAX could use in this process.

    Args:
        platforms: JAX's `jax_platforms` setting.

    Returns:
        An identifier for each GPU. Processes that see the same GPUs get equal lists.
    """
    if platforms and {"cuda", "gpu"}.isdisjoint(platforms.split(",")):
        return []
    plugins = importlib.metadata.entry_points(group="jax_plugins").names
    if not any("cuda" in name for name in plugins) or not shutil.which("nvidia-smi"):
        return []
    # nvidia-smi lists what the job's cgroup allows, and ignores CUDA_VISIBLE_DEVICES.
    command = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
    process = subprocess.run(command, capture_output=True, text=True)
    if process.returncode:
        output = (process.stdout + process.stderr).strip()
        raise RunError(f"nvidia-smi failed: {output} For the CPU, set JAX_PLATFORMS=cpu.")
    uuids = process.stdout.split()
    visible_devices = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible_devices is None:
        return uuids
    return [f"{name} of {'+'.join(uuids)}" for name in visible_devices.split(",") if name not in ("", "-1")]


def assign_gpus(process_index: int, gpus_by_process: Sequence[list[str]]) -> range:
    """Divides GPUs evenly among the processes that see the same ones.

    Args:
        process_index: The process whose part to return.
        gpus_by_process: The result of `list_visible_gpus` in each process.

    Returns:
        Indices into the list of that process.
    """
    gpus = gpus_by_process[process_index]
    peers = [index for index, other_gpus in enumerate(gpus_by_process) if other_gpus == gpus]
    gpus_per_process, remainder = divmod(len(gpus), len(peers))
    if remainder:
        raise UserError(
            f"{len(peers)} processes on one host cannot share its {len(gpus)} GPUs evenly. Start one process for "
            "each GPU or for each host, or set JAX_PLATFORMS=cpu."
        )
    start = peers.index(process_index) * gpus_per_process
    return range(start, start + gpus_per_process)
