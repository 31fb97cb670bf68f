"""Which accelerators a process uses, and when the compilation cache stays enabled, on mock hardware."""

import importlib.machinery
import importlib.metadata
import os
import sys
import types

import jax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sketchax import hosts
from sketchax.errors import UserError
from sketchax.hosts import _cluster, _devices, _jax_private


@pytest.fixture
def list_gpus(tmp_path, monkeypatch):
    """Returns a function that gives the visible GPUs of a process on a host where nvidia-smi lists `cards`."""
    plugins = types.SimpleNamespace(names={"xla_cuda12"})
    monkeypatch.setattr(importlib.metadata, "entry_points", lambda group: plugins)
    (tmp_path / "nvidia-smi").write_text('#!/bin/sh\nprintf "GPU-%s\\n" $CARDS\n')
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)

    def list_gpus(cards, visible=None, platforms=None):
        monkeypatch.setenv("CARDS", " ".join(cards))
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        if visible is not None:
            monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        return _devices.list_visible_gpus(platforms)

    return list_gpus


@pytest.mark.parametrize(
    ("processes", "expected"),
    [
        ([("abcd", "0,1,2,3"), ("efgh", "0,1,2,3")], [[0, 1, 2, 3]] * 2),  # Slurm, a task for each node
        ([("ab", "0,1")] * 2 + [("cd", "0,1")] * 2, [[0], [1], [0], [1]]),  # Slurm, a task for each GPU
        ([("a", "0"), ("b", "0")], [[0], [0]]),  # Slurm, each task confined to its GPU
        ([("abcd", None)] * 2, [[0, 1], [2, 3]]),  # Manual
        ([("abcd", "0,1"), ("abcd", "2,3")], [[0, 1], [0, 1]]),  # Manual, already divided
    ],
)
def test_processes_divide_the_gpus_of_their_host(list_gpus, processes, expected):
    gpus_by_process = [list_gpus(*process) for process in processes]
    assert [list(_devices.assign_gpus(index, gpus_by_process)) for index in range(len(gpus_by_process))] == expected


def test_gpus_that_jax_will_not_use_are_not_counted(list_gpus):
    assert list_gpus("a", platforms="cpu") == list_gpus("a", visible="") == []
    with pytest.raises(UserError, match="2 processes on one host cannot share its 1 GPUs"):
        _devices.assign_gpus(0, [list_gpus("a")] * 2)


@settings(derandomize=True, max_examples=30, deadline=None)
@given(st.lists(st.sampled_from([1, 2, 4, 8]), min_size=1, max_size=4), st.randoms())
def test_every_gpu_goes_to_exactly_one_process(counts, random):
    gpus_by_process = [[f"{host}/{n}" for n in range(8)] for host, count in enumerate(counts) for _ in range(count)]
    random.shuffle(gpus_by_process)
    assigned = [
        gpus[n] for index, gpus in enumerate(gpus_by_process) for n in _devices.assign_gpus(index, gpus_by_process)
    ]
    assert len(assigned) == len(set(assigned)) == 8 * len(counts)


@pytest.mark.parametrize(
    ("chips", "environment", "bounds"), [(4, {}, "1,1,1"), (8, {}, None), (4, {"TPU_VISIBLE_CHIPS": "0"}, None)]
)
def test_single_process_on_a_pod_is_isolated(monkeypatch, chips, environment, bounds):
    monkeypatch.setitem(
        sys.modules, "libtpu", types.SimpleNamespace(__spec__=importlib.machinery.ModuleSpec("libtpu", None))
    )
    monkeypatch.setattr(_devices, "count_tpu_chips", lambda: chips)
    monkeypatch.setattr(os, "environ", {"MEGASCALE_NUM_SLICES": "2"} | environment)
    with hosts.join_cluster(None):
        assert os.environ.get("TPU_PROCESS_BOUNDS") == bounds
        assert ("MEGASCALE_NUM_SLICES" in os.environ) != bool(bounds)


@pytest.mark.parametrize(
    ("size", "is_shared", "is_enabled"), [(2**31, True, False), (-1, False, False), (-1, True, True)]
)
def test_cache_stays_enabled_only_if_shared_and_unbounded(tmp_path, monkeypatch, size, is_shared, is_enabled):
    class TwoHosts(hosts.HostGroup):
        def run_on_all_hosts(self, function):
            result = function()
            return [result, is_shared if result is True else result]

    config = types.SimpleNamespace(
        values={"jax_compilation_cache_dir": str(tmp_path), "jax_compilation_cache_max_size": size}
    )
    monkeypatch.setattr(jax, "config", config)
    assert _cluster._is_cache_consistent(TwoHosts()) == is_enabled
    assert not list(tmp_path.iterdir())


def test_private_jax_api_is_unchanged():
    state = _jax_private.get_distributed_state()
    assert (state.process_id, state.num_processes, state.client, state.service) == (0, 1, None, None)
    assert _jax_private.count_tpu_chips() == 0 or jax.default_backend() == "tpu"
    settings = {
        "jax_cuda_visible_devices",
        "jax_platforms",
        "jax_compilation_cache_dir",
        "jax_compilation_cache_max_size",
    }
    assert settings <= jax.config.values.keys()
