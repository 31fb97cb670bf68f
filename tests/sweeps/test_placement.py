"""How many workers a sweep starts, and which GPUs they get."""

import os
from types import SimpleNamespace

import pytest

from sketchax.sweeps._placement import Devices, plan_worker_environments


@pytest.mark.parametrize(
    ("gpu_count", "visible_devices", "mesh_sizes", "requested_count", "expected"),
    [
        (3, None, [1], None, ["0", "1", "2"]),
        (3, None, [1], 2, ["0", "1"]),
        (5, None, [1, 2], None, ["0,1", "2,3"]),
        (2, None, [2], 4, [None]),
        (2, "7,GPU-ab", [1], None, ["7", "GPU-ab"]),
    ],
)
def test_workers_divide_the_gpus(monkeypatch, gpu_count, visible_devices, mesh_sizes, requested_count, expected):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible_devices:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible_devices)
    checks = [SimpleNamespace(device_count=size) for size in mesh_sizes]
    environments = plan_worker_environments(Devices("gpu", gpu_count), checks, requested_count)
    assert [environment.get("CUDA_VISIBLE_DEVICES") for environment in environments] == expected


@pytest.mark.parametrize(
    ("parameter_count", "programs", "requested_count", "expected"),
    [(10**6, "aa", None, 4), (10**8, "aa", None, 1), (10**8, "aa", 3, 3), (10**6, "ab", None, 1), (10**6, "ab", 2, 2)],
)
def test_only_small_equal_steps_share_the_cpu(monkeypatch, parameter_count, programs, requested_count, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(4), raising=False)
    monkeypatch.setattr(os, "sysconf", lambda _: 2**18)
    checks = [SimpleNamespace(parameter_count=parameter_count, target_count=4096, program=name) for name in programs]
    assert len(plan_worker_environments(Devices("cpu", 1), checks, requested_count)) == expected
