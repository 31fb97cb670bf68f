"""A roofline estimate of a compiled program's time on a GPU. It is a model, not a measurement.

Each kernel takes the longer of its FLOPs at the card's rate and its bytes at the card's bandwidth, plus a launch.
Caches, autotuning, overlap and collectives are ignored.
"""

import collections
import dataclasses
import re
from collections.abc import Iterable

from sketchax.planning.hlo import Kernel
from sketchax.planning.targets import GPUS_PER_NODE, get_float32_rate
from sketchax.utils.accelerators import GPUS, Accelerator

# What an H100 sustains, in FLOPs or bytes per second. Another card is assumed to reach the same fractions of its peaks.
_H100_RATES = {"matmul": 700e12, "attention": 450e12}
_H100_BANDWIDTH = 2.8e12
_NVLINK_BANDWIDTH = 300e9
_NETWORK_BANDWIDTH = 50e9
_LAUNCH_SECONDS = 2e-6
_RELATIVE_RATES = {"tf32": 0.5, "f8e4m3fn": 1.8, "f8e5m2": 1.8}  # Of the tensor cores, relative to bfloat16.


@dataclasses.dataclass
class Cost:
    """The totals of some kernels, over all their runs in one call of the program."""

    seconds: float = 0.0
    flops: float = 0.0
    bytes: float = 0.0
    launch_count: int = 0


def estimate_cost(kernels: Iterable[Kernel], card: Accelerator) -> Cost:
    """Estimates the cost of running kernels one after another.

    Args:
        kernels: Some or all of `Program.list_kernels()`.
        card: A GPU.

    Returns:
        The totals.
    """
    bandwidth = _H100_BANDWIDTH * card.bandwidth / GPUS["h100"].bandwidth
    total = Cost()
    for kernel in kernels:
        compute_seconds = kernel.flops / _get_flop_rate(kernel, card) if kernel.flops else 0
        memory_seconds = kernel.bytes / bandwidth
        total.seconds += kernel.runs * (max(compute_seconds, memory_seconds) + _LAUNCH_SECONDS)
        total.flops += kernel.runs * kernel.flops
        total.bytes += kernel.runs * kernel.bytes
        total.launch_count += kernel.runs
    return total


def list_costliest_kernels(kernels: Iterable[Kernel], card: Accelerator) -> list[tuple[str, Cost]]:
    """Groups the kernels that differ only in their layer.

    Args:
        kernels: The result of `Program.list_kernels()`.
        card: A GPU.

    Returns:
        Each group's description and cost, slowest first.
    """
    groups = collections.defaultdict(list)
    for kernel in kernels:
        groups[_describe_kernel(kernel)].append(kernel)
    costs = [(description, estimate_cost(group, card)) for description, group in groups.items()]
    return sorted(costs, key=lambda item: -item[1].seconds)


def is_network_bound(fsdp_size: int, tokens_per_device: float) -> bool:
    """Compares the time to gather a layer's weights with the time of its forward pass, on nodes of H100s.

    Args:
        fsdp_size: The number of devices that shard each weight.
        tokens_per_device: The tokens of a batch on each device.

    Returns:
        Whether the gather takes longer.
    """
    bandwidth = _NVLINK_BANDWIDTH if fsdp_size <= GPUS_PER_NODE else _NETWORK_BANDWIDTH
    # A weight has 2 bytes, and takes 2 FLOPs for each token.
    return tokens_per_device / _H100_RATES["matmul"] < 1 / bandwidth


def _describe_kernel(kernel: Kernel) -> str:
    name = re.sub(r"[.]\d+", "", kernel.name) if kernel.kind == "other" else kernel.kind
    scopes = [scope for scope in kernel.source.split("/") if "->" not in scope]  # An einsum is a scope too.
    result = f"{kernel.result.dtype}{list(kernel.result.dims)}"
    return f"{name} {result} {'/'.join(scopes[-3:])}".strip()


def _get_flop_rate(kernel: Kernel, card: Accelerator) -> float:
    h100_peak = GPUS["h100"].bfloat16_flops or 0
    peak = card.bfloat16_flops
    if kernel.operand_dtype == "f32" or peak is None:
        peak = get_float32_rate(card)
    return _H100_RATES[kernel.kind] * peak / h100_peak * _RELATIVE_RATES.get(kernel.operand_dtype, 1)
