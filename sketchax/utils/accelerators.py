"""Common GPUs and TPUs, from their makers' published specifications. Imports no JAX."""

from typing import NamedTuple

_MIB = 2**20
_GIB = 2**30


class Accelerator(NamedTuple):
    """One card or chip. The fields from `compute_capability` on describe GPUs only.

    Attributes:
        device_kind: Its name in JAX's `Device.device_kind`.
        memory: The device memory in bytes.
        bfloat16_flops: The peak FLOP/s of dense bfloat16 matmuls with float32 accumulation, or None if unsupported.
        bandwidth: The memory bandwidth in bytes per second.
    """

    device_kind: str
    memory: int
    bfloat16_flops: float | None
    bandwidth: float
    compute_capability: tuple[int, int] | None = None
    multiprocessors: int = 0
    clock_ghz: float = 0.0
    l2_cache_mib: int = 0


GPUS = {
    "h100": Accelerator("NVIDIA H100 80GB HBM3", 81559 * _MIB, 989e12, 3350e9, (9, 0), 132, 1.98, 50),
    "h100-pcie": Accelerator("NVIDIA H100 PCIe", 81559 * _MIB, 756e12, 2000e9, (9, 0), 114, 1.755, 50),
    "h200": Accelerator("NVIDIA H200", 143771 * _MIB, 989e12, 4800e9, (9, 0), 132, 1.98, 50),
    "h200-nvl": Accelerator("NVIDIA H200 NVL", 143771 * _MIB, 835e12, 4800e9, (9, 0), 132, 1.785, 50),
    "b200": Accelerator("NVIDIA B200", 183359 * _MIB, 2250e12, 7700e9, (10, 0), 148, 1.965, 126),
    "gb200": Accelerator("NVIDIA GB200", 189471 * _MIB, 2500e12, 8000e9, (10, 0), 152, 2.062, 126),
    "b300": Accelerator("NVIDIA B300 SXM6 AC", 275040 * _MIB, 2250e12, 7700e9, (10, 3), 148, 2.032, 126),
    "a100": Accelerator("NVIDIA A100-SXM4-80GB", 80 * _GIB, 312e12, 2039e9, (8, 0), 108, 1.41, 40),
    "a100-pcie": Accelerator("NVIDIA A100 80GB PCIe", 80 * _GIB, 312e12, 1935e9, (8, 0), 108, 1.41, 40),
    "a100-40gb": Accelerator("NVIDIA A100-SXM4-40GB", 40 * _GIB, 312e12, 1555e9, (8, 0), 108, 1.41, 40),
    "l40s": Accelerator("NVIDIA L40S", 46068 * _MIB, 362e12, 864e9, (8, 9), 142, 2.52, 96),
    "l4": Accelerator("NVIDIA L4", 23034 * _MIB, 121e12, 300e9, (8, 9), 58, 2.04, 48),
    "t4": Accelerator("Tesla T4", 15 * _GIB, None, 320e9, (7, 5), 40, 1.59, 4),
    "rtx3090": Accelerator("NVIDIA GeForce RTX 3090", 24 * _GIB, 71e12, 936e9, (8, 6), 82, 1.695, 6),
    "rtx4090": Accelerator("NVIDIA GeForce RTX 4090", 24564 * _MIB, 165e12, 1008e9, (8, 9), 128, 2.52, 72),
    "rtx5090": Accelerator("NVIDIA GeForce RTX 5090", 32607 * _MIB, 209.5e12, 1792e9, (12, 0), 170, 2.407, 96),
}
TPUS = {
    "v4": Accelerator("TPU v4", 32 * _GIB, 275e12, 1200e9),
    "v5e": Accelerator("TPU v5 lite", 16 * _GIB, 197e12, 819e9),
    "v5p": Accelerator("TPU v5", 95 * _GIB, 459e12, 2765e9),
    "v6e": Accelerator("TPU v6 lite", 32 * _GIB, 918e12, 1640e9),
    "tpu7x": Accelerator("TPU7x", 96 * _GIB, 1153.5e12, 3690e9),  # A JAX device is one of the chip's two cores.
}
_DEVICE_KIND_ALIASES = {
    "NVIDIA H200 141GB HBM3e": "NVIDIA H200",
    "NVIDIA B300 SXM6": "NVIDIA B300 SXM6 AC",
    "TPU v5e": "TPU v5 lite",
    "TPU v5p": "TPU v5",
    "TPU v6e": "TPU v6 lite",
}


def find_accelerator(device_kind: str) -> Accelerator | None:
    """Looks up an accelerator's specifications.

    Args:
        device_kind: JAX's `Device.device_kind`, or a known alias of it.

    Returns:
        The accelerator, or None. Variants of a card differ in speed, so a name that is only similar gives None.
    """
    device_kind = _DEVICE_KIND_ALIASES.get(device_kind, device_kind)
    for accelerator in (GPUS | TPUS).values():
        if accelerator.device_kind == device_kind:
            return accelerator
    return None


def get_peak_flops(device_kind: str) -> float | None:
    """Returns the peak bfloat16 FLOP/s of one `device_kind`, which is the denominator of MFU, or None if unknown."""
    accelerator = find_accelerator(device_kind)
    if accelerator is None:
        return None
    return accelerator.bfloat16_flops
