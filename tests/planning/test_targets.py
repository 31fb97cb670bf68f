"""Targets and their errors, with no CUDA build."""

import importlib.util
import os
import types

import jax
import pytest

from sketchax.errors import UserError
from sketchax.planning import targets
from sketchax.utils.accelerators import get_peak_flops


def test_only_an_exact_device_name_has_a_peak_rate():
    assert get_peak_flops("NVIDIA H100 80GB HBM3") > get_peak_flops("NVIDIA H100 PCIe") > get_peak_flops("TPU v5 lite")
    for device_kind in ("NVIDIA H100 NVL", "Tesla T4", "cpu"):
        assert get_peak_flops(device_kind) is None


@pytest.mark.parametrize("target", ["h10", "h100:8", "v5e", "v5e:4", "v5e:0x2"])
def test_unknown_target_error_lists_the_known_ones(target):
    with pytest.raises(UserError, match=r"Unknown target.*rtx4090.*v5e:4x4"):
        targets.get_devices(target)


@pytest.mark.parametrize(
    ("target", "module", "extra"), [("H100", "jax_plugins", "cuda13"), ("v4:2x2x1", "libtpu", "tpu")]
)
def test_missing_compiler_error_has_its_install_command(target, module, extra):
    if importlib.util.find_spec(module):
        pytest.skip(f"{module} is installed")
    with pytest.raises(UserError, match=rf"pip install 'jax\[{extra}\]=={jax.__version__}'"):
        targets.get_devices(target)


def test_metadata_query_is_disabled_before_libtpu_loads(monkeypatch):
    def mock_get_topology(name, platform):
        return types.SimpleNamespace(devices=[name, platform, os.environ["TPU_SKIP_MDS_QUERY"]])

    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: name == "libtpu")
    monkeypatch.setattr(targets.topologies, "get_topology_desc", mock_get_topology)
    assert targets.get_devices("V5e:2x2") == ["v5e:2x2", "tpu", "1"]
