"""The table of accelerators, against JAX's own."""

import pytest
from jax._src import tpu_info

from sketchax.utils.accelerators import find_accelerator, get_peak_flops


@pytest.mark.parametrize("kind", ["TPU v4", "TPU v5e", "TPU v5 lite", "TPU v5", "TPU v5p", "TPU v6e", "TPU7x"])
def test_tpu_peak_flops_match_jax(kind):
    chip = tpu_info.chip_version_from_device_kind(kind)
    core_count = chip.num_physical_tensor_cores_per_chip if chip.supports_megacore else 1
    expected = tpu_info.get_tpu_info_for_chip(chip, core_count).bf16_ops_per_second * core_count
    assert get_peak_flops(kind) == pytest.approx(expected, rel=0.01)


def test_alias_is_the_same_accelerator_and_a_variant_is_not():
    assert find_accelerator("NVIDIA H200 141GB HBM3e") == find_accelerator("NVIDIA H200")
    assert get_peak_flops("NVIDIA H200 NVL") < get_peak_flops("NVIDIA H200")
