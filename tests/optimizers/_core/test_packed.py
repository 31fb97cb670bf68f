"""Momentum in 4 and 2 bits."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec

from sketchax import optimizers as so
from sketchax.checkpoint import Checkpoints
from sketchax.errors import UserError
from sketchax.optimizers._backends import accelerator
from sketchax.optimizers._core.executor import Executor
from sketchax.optimizers._core.slots import QUANTIZED_FORMATS
from sketchax.planning import hlo
from sketchax.step import sharding
from sketchax.utils.platform import override_platform
from tests.support.optimizers import assert_finite, draw_normal, to_abstract

BITS = {"int4": 4, "int2": 2}
each_dtype = pytest.mark.parametrize("dtype", BITS)


@functools.partial(jax.jit, static_argnums=0)
def encode_and_decode(dtype, value, seed=0):
    arrays = QUANTIZED_FORMATS[dtype].encode(value, jnp.uint32(seed), Executor())
    return arrays, QUANTIZED_FORMATS[dtype].decode(arrays, value.shape)


def decode_momentum(dtype, slots, shape):
    arrays = {name.removeprefix("m"): array for name, array in slots.items() if name.startswith("m")}
    return QUANTIZED_FORMATS[dtype].decode(arrays, shape)


@functools.partial(jax.jit, static_argnums=0)
def _scan_updates(optimizer, w, grads, opt_params):
    def take_step(state, inputs):
        w, slots = optimizer.update(*inputs, *state, opt_params)
        return (w, slots), w

    _, trajectory = jax.lax.scan(take_step, (w, optimizer.init(w)), (jnp.arange(len(grads)), grads))
    return trajectory


def compute_trajectory(optimizer, w, grads, **overrides):
    """Returns the weight after each step. Calls that differ only in `overrides` of `opt_params` compile once."""
    return np.asarray(_scan_updates(optimizer, w, grads, optimizer.opt_params | overrides))


@functools.cache
def create_ema_optimizer(dtype):
    return so.Momentum(1.0, momentum_type="ema", momentum_dtype=dtype)


@each_dtype
def test_the_stored_bytes_have_the_documented_format(dtype):
    bits = BITS[dtype]
    max_code = 2 ** (bits - 1) - 1
    value = draw_normal((16, 6)) * np.logspace(-3, 3, 16, dtype=np.float32)[:, None]
    arrays, decoded = encode_and_decode(dtype, value)

    row_scales = np.sqrt((value**2).mean(1))
    u = np.abs(value) / row_scales[:, None]
    clip_factor = {4: 1.7, 2: 1.0}[bits]
    column_scales = clip_factor * (u**2).sum(0) / u.sum(0) / max_code
    np.testing.assert_allclose(arrays["_rows"], row_scales, rtol=1e-5)
    np.testing.assert_allclose(arrays["_columns"], column_scales, rtol=1e-5)

    fields = np.unpackbits(np.asarray(arrays[""]), axis=0, bitorder="little").reshape(16, bits, 6)
    twos_complement_weights = [*2 ** np.arange(bits - 1), -(2 ** (bits - 1))]
    codes = np.einsum("rbc,b->rc", fields, twos_complement_weights)
    scales = np.outer(row_scales, column_scales)
    np.testing.assert_allclose(decoded, codes * scales, rtol=1e-5)
    assert np.abs(codes - np.clip(value / scales, -max_code, max_code)).max() < 1


@each_dtype
@pytest.mark.parametrize("shape", [(7, 5), (3, 128), (3, 3, 2, 9), (5, 1, 4)])
def test_int4_rounds_without_bias_and_int2_nearly_to_nearest_at_any_shape(dtype, shape):
    value = draw_normal(shape) * (draw_normal(shape, 1) > -1)
    sample = jax.jit(jax.vmap(lambda seed: encode_and_decode(dtype, value, seed)))
    arrays, decoded = jax.device_get(sample(np.arange(2000)))
    declared = QUANTIZED_FORMATS[dtype].describe_arrays(shape, tuple(range(len(shape))))
    actual_types = {suffix: (array.shape[1:], array.dtype) for suffix, array in arrays.items()}
    assert actual_types == {suffix: (array.shape, array.dtype) for suffix, array in declared.items()}

    spacing = np.multiply.outer(arrays["_rows"][0], arrays["_columns"][0])
    max_code = 2 ** (BITS[dtype] - 1) - 1
    level = np.clip(value / np.where(spacing > 0, spacing, 1), -max_code, max_code)
    offset_from_half = 2 * (level % 1) - 1
    exponent = {"int4": 1, "int2": 1 / 3}[dtype]
    round_up_probability = (1 + np.sign(offset_from_half) * np.abs(offset_from_half) ** exponent) / 2
    expected = (np.floor(level) + round_up_probability) * spacing
    assert (np.abs(decoded.mean(0) - expected) <= 0.06 * spacing).all()
    assert not decoded[:, value == 0].any()


@each_dtype
def test_the_state_is_the_codes_and_two_vectors_and_a_vector_is_not_packed(dtype):
    shapes = {"matrix": (512, 256), "heads": (256, 4, 64), "blocks": (3, 64, 32), "row": (1, 8), "bias": (8,)}
    weights = {name: jax.ShapeDtypeStruct(shape, jnp.bfloat16) for name, shape in shapes.items()}
    slots, _ = jax.eval_shape(so.Momentum(momentum_dtype=dtype, stacked="blocks").tree_init, weights)
    actual = {name: sum(x.size * x.dtype.itemsize for x in arrays.values()) for name, arrays in slots.items()}
    sketch_sizes = {"matrix": 512 + 256, "heads": 256 + 256, "blocks": 3 * (64 + 32)}
    expected = {name: weights[name].size * BITS[dtype] // 8 + 4 * size for name, size in sketch_sizes.items()}
    assert actual == expected | {"row": 32, "bias": 32}


@each_dtype
@pytest.mark.parametrize("beta", [0.8, 0.99])
def test_momentum_follows_the_gradient_then_decays_to_zero_and_stays_zero_without_one(dtype, beta):
    first_g, second_g = draw_normal((2, 32, 48))
    never_has_gradient, loses_gradient = draw_normal((2, 32, 48), 1) > 1
    never_has_gradient[3] = True
    never_has_gradient[:, 5] = True
    decay_steps = 4400 if (dtype, beta) == ("int2", 0.99) else 1400  # There a stale code lasts about 300 steps.
    phases = [first_g, second_g, second_g * ~loses_gradient]
    grads = np.repeat(phases, [200, 400, decay_steps], axis=0) * ~never_has_gradient
    trajectory = compute_trajectory(create_ema_optimizer(dtype), 0 * first_g, grads, momentum=beta)

    assert not trajectory[:, never_has_gradient].any()
    assert (trajectory[-1] == trajectory[-100])[loses_gradient].all()
    movement = trajectory[500] - trajectory[599]
    correlation = np.corrcoef(movement[~never_has_gradient], second_g[~never_has_gradient])[0, 1]
    assert correlation > {"int4": 0.93, "int2": 0.75}[dtype]


@each_dtype
@pytest.mark.parametrize("beta", [0.8, 0.95, 0.99])
def test_rounding_noise_does_not_inflate_the_scales(dtype, beta):
    scales = np.exp(draw_normal((32, 1), 1) + draw_normal((1, 48), 2))
    grads = draw_normal((1000, 32, 48)) * scales
    trajectory = compute_trajectory(create_ema_optimizer(dtype), 0 * scales, grads, momentum=beta)
    expected_std = math.sqrt((1 - beta) / (1 + beta))
    actual_std = (np.diff(trajectory[-200:], axis=0) / scales).std()
    assert 0.2 * expected_std < actual_std < 1.5 * expected_std


@each_dtype
def test_a_sparse_gradient_keeps_its_momentum(dtype):
    g = np.diag(np.logspace(-4, 4, 64, dtype=np.float32) * (np.arange(64) % 8 == 0))
    trajectory = compute_trajectory(create_ema_optimizer(dtype), 0 * g, np.stack([g] * 400))
    np.testing.assert_allclose((trajectory[99] - trajectory[399]) / 300, g, rtol=0.15)


OPTIMIZERS = {
    "sm3": functools.partial(so.SM3, 0.05, second_moment_averaging=0.98, grafting=False),
    "sm3-grafted-nesterov": functools.partial(so.SM3, 0.03, second_moment_averaging=0.98, momentum_type="nesterov"),
    "heavy-ball": functools.partial(so.Momentum, 0.01),
    "adam": functools.partial(so.Adam, 0.03),
    "adam-lagged": functools.partial(so.Adam, 0.03, lagged=True),
    "adafactor": functools.partial(so.Adafactor, 0.05, momentum=0.9),
    "muon": functools.partial(so.Muon, 0.1, scale_columns=True),
    "muon-whitened": functools.partial(so.Muon, 0.1, scale_columns=True, whitening=0.2),
    "galore": functools.partial(so.GaLore, 0.1, rank=16, refresh_every=1000),
    "smorms3": functools.partial(so.SMORMS3, 0.03),
}


@pytest.mark.slow
@each_dtype
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_every_rule_solves_a_noisy_quadratic_at_any_momentum_and_stays_finite_after_a_spike(name, dtype):
    optimizer = OPTIMIZERS[name](momentum_dtype=dtype)
    target = draw_normal((16, 24))
    is_flat = draw_normal((16, 24), 3) > 1.5
    curvature = np.exp(draw_normal((16, 24), 2) / 2) * np.where(is_flat, 1e-4, 1).astype(np.float32)
    noise = draw_normal((1000, 16, 24), 1)

    @jax.jit
    def solve_quadratic(beta, spike, noise):
        def take_step(step, state):
            g = curvature * (state[0] - target + 0.3 * noise[step])
            g = g.at[2, 3].add(spike * (step == 5))
            opt_params = {"learning_rate": optimizer.opt_params["learning_rate"] * (1 - step / 1000)}
            if "momentum" in optimizer.opt_params:
                opt_params["momentum"] = beta
            return optimizer.update(step, g, *state, opt_params)

        return jax.lax.fori_loop(0, 1000, take_step, (draw_normal((16, 24), 4), optimizer.init(target)))

    for beta in (0.8, 0.9, 0.99):
        w = np.asarray(solve_quadratic(beta, 0.0, noise)[0])
        relative_error = np.sum(curvature * (w - target) ** 2) / np.sum(2 * curvature)
        is_stale = (name, dtype, beta) == ("adam-lagged", "int2", 0.99)  # It steps by codes that seldom change.
        assert relative_error < (0.15 if is_stale else 0.1)
        assert np.abs(w).max() < 10
    assert_finite(solve_quadratic(0.9, 3e38, noise))


@pytest.mark.parametrize("optimizer_class", [so.SOAP, so.VSGD])
def test_a_rule_that_would_diverge_rejects_packed_momentum(optimizer_class):
    with pytest.raises(UserError, match="unstable with int4 momentum"):
        optimizer_class(momentum_dtype="int4")


def test_rows_are_rejected_because_absent_rows_share_the_column_scales():
    optimizer = so.SM3(momentum_dtype="int4")
    table = jnp.ones((8, 4))
    assert optimizer.row_updates("", table) is None
    with pytest.raises(UserError, match="int4 or int2"):
        optimizer.update(0, so.Rows(jnp.array([1]), jnp.ones((1, 4))), table, optimizer.init(table), {})


def test_each_layer_of_a_stack_has_its_own_sketch_and_a_skipped_step_changes_nothing():
    optimizer = so.Momentum(momentum_dtype="int2", stacked="blocks")
    update = jax.jit(optimizer.tree_update)
    grads = {"blocks": draw_normal((3, 8, 12)) * np.array([1e-6, 1, 1e6], np.float32)[:, None, None]}
    weights, slots, _ = update(0, grads, grads, optimizer.tree_init(grads)[0], {}, only_if=True)
    for layer, g in enumerate(grads["blocks"]):
        expected, _ = encode_and_decode("int2", g)
        for suffix in ("_rows", "_columns"):
            np.testing.assert_allclose(slots["blocks"]["m" + suffix][layer], expected[suffix], rtol=1e-5)
    skipped = update(1, grads, weights, slots, {}, only_if=False)
    jax.tree.map(np.testing.assert_array_equal, skipped[:2], (weights, slots))


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "shape"), [("int2", (2, 512, 256)), ("int4", (2, 301, 515))])
def test_the_cpu_and_accelerator_backends_follow_the_equations(dtype, shape):
    optimizer = so.Momentum(1.0, 0.9, 0.1, momentum_dtype=dtype, stacked="*")
    update = jax.jit(optimizer.update)
    decode_layers = jax.jit(jax.vmap(lambda slots: decode_momentum(dtype, slots, shape[1:])))
    initial_w, first_g, second_g = (draw_normal(shape, seed) for seed in range(3))
    momenta = []
    for platform in ("cpu", "gpu"):
        with override_platform(platform):
            w, slots = update(0, first_g, initial_w, optimizer.init(initial_w), optimizer.opt_params)
            new_w, _ = update(1, second_g, w, slots, optimizer.opt_params)
        m = np.asarray(decode_layers(slots))
        np.testing.assert_allclose(new_w, 0.9 * np.asarray(w) - 0.9 * m - second_g, atol=1e-5)
        assert np.corrcoef(m.ravel(), first_g.ravel())[0, 1] > {"int4": 0.98, "int2": 0.83}[dtype]
        momenta.append(m)
    assert np.mean(np.abs(momenta[0] - momenta[1]) > 1e-4) < 1e-4


@pytest.mark.slow
@each_dtype
def test_column_maxima_that_share_the_packing_kernel_are_exact(dtype, monkeypatch):
    monkeypatch.setattr(accelerator, "_MIN_FOLDED_SIZE", 0)
    optimizer = so.SM3(1.0, 0.9, weight_decay=0.5, momentum_dtype=dtype)
    w = draw_normal((384, 700))
    g = draw_normal(w.shape, 1)
    with override_platform("gpu"):
        new_w, slots = jax.jit(optimizer.update)(0, g, w, optimizer.init(w), optimizer.opt_params)
    np.testing.assert_array_equal(slots["v0"], (g * g).max(1))
    np.testing.assert_array_equal(slots["v1"], (g * g).max(0))
    np.testing.assert_allclose(new_w, w - 0.1 * (np.sign(g) + 0.5 * w), atol=1e-6)
    momentum = jax.jit(lambda slots: decode_momentum(dtype, slots, w.shape))(slots)
    np.testing.assert_array_equal(np.sign(momentum), np.sign(g))


@functools.cache
def create_decaying_sm3(momentum_type, dtype):
    return so.SM3(1e-3, weight_decay=0.1, momentum_type=momentum_type, momentum_dtype=dtype)


@pytest.mark.parametrize("dtype", ["int8", "int2"])
@pytest.mark.parametrize(
    ("momentum_type", "beta"), [("ema", 0.9), ("heavy_ball", 0.9), ("nesterov", 0.9), ("heavy_ball", 1.0)]
)
def test_quantized_sm3_decays_weights_as_float32_does(dtype, momentum_type, beta):
    w = draw_normal((8, 40))
    grads = np.zeros((30, 8, 40), np.float32)
    actual = compute_trajectory(create_decaying_sm3(momentum_type, dtype), w, grads, momentum=beta)
    expected = compute_trajectory(create_decaying_sm3(momentum_type, "float32"), w, grads, momentum=beta)
    np.testing.assert_allclose(actual - w, expected - w, rtol=0.02, atol=1e-6)


@pytest.fixture(scope="module")
def int2_sm3():
    """One instance, so that its unsharded trajectory compiles once."""
    return so.SM3(momentum_dtype="int2")


@pytest.mark.slow
@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_on_a_mesh_only_sketches_are_exchanged_and_a_resume_is_exact(int2_sm3, platform, tmp_path):
    shape = (1024, 256)
    mesh = sharding.make_mesh({"fsdp": 4, "tensor": 2})
    weight_sharding = NamedSharding(mesh, PartitionSpec("fsdp", "tensor"))
    w, *grads = (jax.device_put(draw_normal(shape, seed), weight_sharding) for seed in range(4))
    slots = int2_sm3.init(w)
    assert slots["m"].addressable_shards[0].data.shape == (64, 128)

    def take_step(step, g, state):
        return int2_sm3.update(step, g, *state, {})

    shardings = jax.tree.map(lambda x: x.sharding, (w, slots))
    with override_platform(platform):
        update = jax.jit(take_step, out_shardings=shardings).lower(0, w, (w, slots)).compile()
    collectives = hlo.Program(update.as_text()).collectives()
    assert 0 < max(operand.bytes for collective in collectives for operand in collective.operands) <= 4 * max(shape)

    state = update(0, grads[0], (w, slots))
    with Checkpoints(tmp_path) as checkpoints:
        checkpoints.save(1, state, {})
        restored = checkpoints.restore(to_abstract(state))
    uninterrupted = update(2, grads[2], update(1, grads[1], state))
    resumed = update(2, grads[2], update(1, grads[1], restored))
    jax.tree.map(np.testing.assert_array_equal, resumed, uninterrupted)

    unsharded = compute_trajectory(int2_sm3, draw_normal(shape), np.stack(grads))[-1]
    assert np.mean(np.abs(unsharded - uninterrupted[0]) > 1e-5) < 1e-3


@pytest.mark.slow
@each_dtype
def test_the_momentum_is_never_fully_dequantized(dtype):
    optimizer = so.SM3(momentum_dtype=dtype)
    w = jax.ShapeDtypeStruct((4096, 2048), jnp.float32)
    update = jax.jit(optimizer.update, donate_argnums=(2, 3))
    compiled = update.lower(0, w, w, jax.eval_shape(optimizer.init, w), optimizer.opt_params).compile()
    assert compiled.memory_analysis().temp_size_in_bytes / w.size < 0.1 + 2 * BITS[dtype] / 8
