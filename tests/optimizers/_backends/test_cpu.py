"""The CPU back end's scratch memory, and its update of models with many weights."""

import math

import jax
import jax.numpy as jnp
import pytest

from sketchax import optimizers as so
from sketchax.optimizers._backends import cpu
from sketchax.utils.platform import override_platform
from tests.support.optimizers import assert_trees_close, draw_normal, run_updates


@pytest.mark.parametrize("optimizer_class", [so.SM3, so.AdaDelta])
def test_a_single_pass_update_equals_a_multipass_one(optimizer_class, monkeypatch):
    monkeypatch.setattr(cpu, "_MAX_MULTIPASS_WEIGHTS", 2)
    optimizer = optimizer_class(weight_decay=0.1)
    w, *grads = draw_normal((3, 128, 256))
    weights = {"a": w, "b": w, "large": jnp.zeros((512, 256))}
    assert cpu.CpuBackend.create_for_sizes([x.size for x in weights.values()]).min_multipass_size > w.size
    with override_platform("cpu"):
        expected = run_updates(optimizer, w, grads)
        actual = run_updates(optimizer, weights, [{"a": g, "b": g, "large": None} for g in grads])
    assert_trees_close((actual.weights["b"], actual.slots["b"]), expected[:2], rtol=1e-5, atol=1e-6)


@pytest.mark.cpu
@pytest.mark.slow
@pytest.mark.parametrize(
    ("optimizer", "shape", "max_bytes_per_parameter"),
    [
        (so.SM3(), (8191, 4099), 0.1),
        (so.SM3(), (3, 3, 2048, 2048), 0.1),
        (so.SM3(second_moment_averaging=0.99), (8191, 4099), 0.1),
        (so.SM3(stacked="w"), (12, 1024, 4096), 0.1),
        (so.SM3(momentum_dtype="int8"), (8192, 4096), 0.4),
        (so.Adafactor(), (8192, 4096), 0.1),
        (so.AdaDelta(), (8192, 4096), 0.1),
    ],
)
def test_scratch_memory_is_a_fraction_of_a_byte_per_parameter(optimizer, shape, max_bytes_per_parameter):
    def update(weights, slots, grads, opt_params):
        return optimizer.tree_update(0, grads, weights, slots, opt_params)[:2]

    weights = {"w": jax.ShapeDtypeStruct(shape, jnp.float32)}
    slots, opt_params = jax.eval_shape(optimizer.tree_init, weights)
    compiled = jax.jit(update, donate_argnums=(0, 1)).lower(weights, slots, weights, opt_params).compile()
    assert compiled.memory_analysis().temp_size_in_bytes / math.prod(shape) <= max_bytes_per_parameter
