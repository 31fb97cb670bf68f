"""The matmuls of each platform, and their precision."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AbstractDevice, AbstractMesh

from sketchax.cpu import matmul as cpu_matmul
from sketchax.models import Transformer
from sketchax.models.attention import compute_cached_attention
from sketchax.models.matmul import get_operand_dtype, matmul
from sketchax.utils.platform import get_compute_capability, get_target_platform, override_platform


@pytest.mark.parametrize(("platform", "has_bfloat16"), [("cpu", False), ("cpu", True), ("gpu", False)])
@pytest.mark.parametrize(("batch_shape", "m", "k", "n"), [((), 1, 1, 1), ((2, 1), 5, 1, 64), ((), 130, 512, 9)])
def test_bfloat16_matmul_is_exact_in_every_layout(monkeypatch, platform, has_bfloat16, batch_shape, m, k, n):
    if has_bfloat16 and not cpu_matmul.has_bfloat16():
        pytest.skip("needs a CPU with bfloat16 instructions")
    monkeypatch.setattr(cpu_matmul, "has_bfloat16", lambda: has_bfloat16)
    rng = np.random.default_rng(0)
    a = rng.integers(-4, 5, (*batch_shape, m, k))
    b = rng.integers(-4, 5, (*batch_shape, k, n))

    @jax.jit
    def multiply_in_each_layout(a, b):
        return [matmul(a, b, -1, -2), matmul(a, b.mT, -1, -1), matmul(a.mT, b, -2, -2)]

    with override_platform(platform):
        products = multiply_in_each_layout(a.astype(jnp.bfloat16), b.astype(jnp.bfloat16))
    for product in products:
        np.testing.assert_array_equal(product, a @ b)


@pytest.mark.parametrize(
    ("device_kind", "platform", "capability", "dtype"),
    [
        ("NVIDIA H100 80GB HBM3", "gpu", (9, 0), "bfloat16"),
        ("Tesla T4", "gpu", (7, 5), "float32"),
        ("TPU v4", "tpu", None, "bfloat16"),
    ],
)
def test_target_comes_from_the_mesh_and_not_the_machine(device_kind, platform, capability, dtype):
    mesh = AbstractMesh((1,), ("x",), abstract_device=AbstractDevice(device_kind, 1, platform))
    with jax.sharding.use_abstract_mesh(mesh):
        assert get_target_platform() == platform
        assert get_compute_capability() == capability
        assert get_operand_dtype("auto") == dtype


@pytest.mark.parametrize("platform", ["gpu", "tpu"])
def test_float32_matmuls_use_the_highest_precision(platform):
    model = Transformer(16, 8, 1, 2, mlp_width=8, compute_dtype="float32")
    tokens = np.zeros((1, 4), np.int32)
    x = np.zeros((1, 2, 2, 4), np.float32)
    with override_platform(platform), jax.default_matmul_precision(None):
        variables = jax.eval_shape(model.init, jax.random.key(0), tokens)
        compute_gradient = jax.grad(lambda variables: model.apply(variables, tokens).sum())
        text = jax.jit(compute_gradient).lower(variables).as_text()
        text += jax.jit(compute_cached_attention).lower(x, x, x, np.ones((1, 2, 2), bool)).as_text()
    dots = [line for line in text.splitlines() if "stablehlo.dot_general" in line]
    assert len(dots) > 20
    assert all("precision = [HIGHEST, HIGHEST]" in line for line in dots)
