"""Devices that programs can be compiled for, but not run on: GPUs and TPUs that this machine does not have."""

import importlib.util
import os
import re
from typing import Any, NamedTuple

import jax
from jax.experimental import topologies

from sketchax.errors import UserError, format_suggestion
from sketchax.utils.accelerators import GPUS, TPUS, Accelerator

GPUS_PER_NODE = 8


class _Multiprocessor(NamedTuple):
    shared_memory_kib: int
    resident_threads: int
    float32_cores: int


_MULTIPROCESSOR_BY_CAPABILITY = {
    (7, 5): _Multiprocessor(64, 1024, 64),
    (8, 0): _Multiprocessor(164, 2048, 64),
    (8, 6): _Multiprocessor(100, 1536, 128),
    (8, 9): _Multiprocessor(100, 1536, 128),
    (9, 0): _Multiprocessor(228, 2048, 128),
    (10, 0): _Multiprocessor(228, 2048, 128),
    (10, 3): _Multiprocessor(228, 2048, 128),
    (12, 0): _Multiprocessor(100, 1536, 128),
}


class MissingCompilerError(UserError):
    """The target's compiler is not installed."""


def get_accelerator(target: str) -> Accelerator:
    """Looks up the hardware of a target.

    Args:
        target: A GPU's name such as "h100", or a TPU topology such as "v5e:4x4".

    Returns:
        The card or chip.

    Raises:
        UserError: The target is unknown.
    """
    name, _, topology = target.lower().partition(":")
    if name in GPUS and not topology:
        return GPUS[name]
    if name in TPUS and re.fullmatch(r"[1-9]\d?(x[1-9]\d?){1,2}", topology):
        return TPUS[name]
    raise UserError(
        f"Unknown target {target!r}.{format_suggestion(target, GPUS)} Give a GPU ({', '.join(GPUS)}), whose count "
        f"MESH sets, or a TPU ({', '.join(TPUS)}) with its topology, as in v5e:4x4 or v5p:2x2x4."
    )


def get_devices(target: str, count: int = 1) -> list[Any]:
    """Creates compile-only devices.

    Args:
        target: As for `get_accelerator`.
        count: The number of GPUs, of which a node has `GPUS_PER_NODE`.

    Returns:
        The GPUs, or all the chips of a TPU topology.

    Raises:
        MissingCompilerError: JAX's build for the target is not installed.
    """
    card = get_accelerator(target)
    if card.compute_capability is None:
        return _get_tpu_devices(target.lower())
    node_count = -(-count // GPUS_PER_NODE)
    topology = f"{node_count}x1x{min(count, GPUS_PER_NODE)}"
    config = _format_gpu_config(card)
    try:
        description = topologies.get_topology_desc(platform="cuda", target_config=config, topology=topology)
    except NotImplementedError:
        raise MissingCompilerError(
            f"Compiling for {target} needs JAX's CUDA build (Linux, 7 GB), though no card. "
            f"Run: pip install 'jax[cuda13]=={jax.__version__}'"
        ) from None
    return description.devices[:count]


def get_float32_rate(card: Accelerator) -> float:
    """Returns the peak FLOP/s of the GPU `card` in true float32, which does not use the tensor cores."""
    assert card.compute_capability is not None
    core_count = _MULTIPROCESSOR_BY_CAPABILITY[card.compute_capability].float32_cores
    return 2e9 * card.clock_ghz * card.multiprocessors * core_count


def is_compile_only(device: Any) -> bool:
    """Returns whether `device` came from `get_devices`, and cannot run a program."""
    return bool(device.client.runtime_type == "compile_only_runtime")


def _get_tpu_devices(topology: str) -> list[Any]:
    if importlib.util.find_spec("libtpu") is None:
        raise MissingCompilerError(
            f"Compiling for {topology} needs libtpu (Linux), though no TPU. "
            f"Run: pip install 'jax[tpu]=={jax.__version__}'"
        )
    os.environ["TPU_SKIP_MDS_QUERY"] = "1"  # Otherwise libtpu asks the cloud's metadata server which TPU it is on.
    os.environ["ENABLE_RUNTIME_UPTIME_TELEMETRY"] = "0"
    os.environ.setdefault("TPU_WORKER_HOSTNAMES", "localhost")
    try:
        return topologies.get_topology_desc(topology, platform="tpu").devices
    except jax.errors.JaxRuntimeError as error:
        raise UserError(f"libtpu cannot compile for {topology}: {str(error).splitlines()[0]}") from None


def _format_gpu_config(card: Accelerator) -> str:
    """Returns XLA's `GpuTargetConfigProto`, as text."""
    assert card.compute_capability is not None
    major, minor = card.compute_capability
    multiprocessor = _MULTIPROCESSOR_BY_CAPABILITY[card.compute_capability]
    features = "ACCELERATED_FEATURES" if major >= 9 else "NONE"
    reserved_kib = 1 if major >= 8 else 0  # Since Ampere, CUDA reserves some shared memory.
    device_info = {
        "cuda_compute_capability": f"{{ major: {major} minor: {minor} feature_extension: {features} }}",
        "core_count": card.multiprocessors,
        "fpus_per_core": multiprocessor.float32_cores,
        "clock_rate_ghz": card.clock_ghz,
        "device_memory_size": card.memory,
        "memory_bandwidth": int(card.bandwidth),
        "l2_cache_size": card.l2_cache_mib * 2**20,
        "shared_memory_per_core": multiprocessor.shared_memory_kib * 1024,
        "shared_memory_per_block": 48 * 1024,
        "shared_memory_per_block_optin": (multiprocessor.shared_memory_kib - reserved_kib) * 1024,
        "threads_per_core_limit": multiprocessor.resident_threads,
        "threads_per_block_limit": 1024,
        "threads_per_warp": 32,
        "registers_per_core_limit": 2**16,
        "registers_per_block_limit": 2**16,
        "block_dim_limit_x": 2**31 - 1,
        "block_dim_limit_y": 2**16 - 1,
        "block_dim_limit_z": 2**16 - 1,
        "thread_dim_limit_x": 1024,
        "thread_dim_limit_y": 1024,
        "thread_dim_limit_z": 64,
        "driver_version": '"13.0.0"',
        "runtime_version": '"12.8.0"',
        "dnn_version": '"9.10.0"',
    }
    fields = " ".join(f"{name}: {value}" for name, value in device_info.items())
    return (
        f'platform_name: "CUDA" device_description_str: "{card.device_kind}" '
        f"dnn_version_info {{ major: 9 minor: 10 }} gpu_device_info {{ {fields} }}"
    )
