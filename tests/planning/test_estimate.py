"""The roofline estimate."""

import pytest

from sketchax.planning.estimate import estimate_cost, list_costliest_kernels
from sketchax.planning.hlo import Kernel
from sketchax.planning.hlo_text import Shape
from sketchax.planning.targets import get_accelerator

RESULT = Shape("bf16", (8,), 16)
KERNELS = [
    Kernel("gemm.1", "matmul", "bf16", 700e9, 1e6, 3, RESULT, "mlp/dot_general"),  # 1 ms, 3 times.
    Kernel("fmha", "attention", "bf16", 900e9, 1e6, 1, RESULT, "attend"),  # 2 ms.
    Kernel("add.1", "other", "", 0, 5.6e9, 1, RESULT, "add"),  # 2 ms.
    Kernel("add.2", "other", "", 0, 5.6e9, 1, RESULT, "add"),
]


def test_each_kernel_takes_the_longer_of_its_compute_and_memory_times():
    launch_seconds = 6 * 2e-6
    assert estimate_cost(KERNELS, get_accelerator("h100")).seconds == pytest.approx(9e-3 + launch_seconds)
    h200_seconds = 5e-3 + 4e-3 * 3350 / 4800 + launch_seconds
    assert estimate_cost(KERNELS, get_accelerator("h200")).seconds == pytest.approx(h200_seconds)


def test_equal_kernels_are_grouped_and_listed_slowest_first():
    groups = list_costliest_kernels(KERNELS, get_accelerator("h100"))
    assert [(description, cost.launch_count) for description, cost in groups] == [
        ("add bf16[8] add", 2),
        ("matmul bf16[8] mlp/dot_general", 3),
        ("attention bf16[8] attend", 1),
    ]
