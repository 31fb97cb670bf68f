"""`kernel="mosaic"` against XLA's update: on the GPU if there is one, and in Mosaic GPU's interpreter."""

import contextlib
import functools
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AbstractMesh, AxisType

from sketchax import optimizers as so
from sketchax.errors import UserError
from sketchax.optimizers._backends import mosaic
from sketchax.planning import targets, traffic
from sketchax.utils.platform import get_compute_capability, override_platform

BF16, F32 = jnp.bfloat16, jnp.float32
INT8 = {"momentum_dtype": "int8"}


@pytest.fixture
def mock_h100(monkeypatch):
    monkeypatch.setattr(mosaic, "get_compute_capability", lambda w: (9, 0))
    with override_platform("gpu"):
        yield


@pytest.fixture(params=["on_gpu", pytest.param("interpreted", marks=pytest.mark.cuda)])
def kernel_context(request, monkeypatch):
    """Returns a context manager in which the kernel runs, on weights of any size."""
    from jax.experimental.pallas import mosaic_gpu as plgpu

    monkeypatch.setattr(mosaic, "MIN_KERNEL_SIZE", 0)
    if request.param == "on_gpu":
        if (get_compute_capability() or (0, 0)) < (9, 0):
            pytest.skip("There is no H100 or later GPU here.")
        return contextlib.nullcontext
    if jax.default_backend() != "cpu":
        pytest.skip("The interpreter runs on a CPU.")
    request.getfixturevalue("mock_h100")
    return functools.partial(plgpu.force_gpu_interpret_mode, plgpu.InterpretGPUParams())


@pytest.fixture
def require_h100_compiler():
    try:
        targets.get_devices("h100")
    except targets.MissingCompilerError as error:
        if os.environ.get("SKETCHAX_REQUIRE_CUDA"):
            pytest.fail(str(error))
        pytest.skip(str(error))


def create_update_arguments(optimizer, shape, dtype):
    """Returns the arguments of a third step. The gradient's rows and columns differ in scale."""
    rng = np.random.default_rng(0)
    scales = np.exp(rng.normal(size=(*shape[:-1], 1)) + rng.normal(size=shape[-1]))
    w, *grads = ({"w": jnp.asarray((scales * rng.normal(size=shape)).astype(dtype))} for _ in range(4))
    slots, _ = optimizer.tree_init(w)
    update = jax.jit(optimizer.tree_update)
    for step in range(2):
        w, slots, _ = update(jnp.int32(step), grads[step], w, slots, optimizer.opt_params)
    return jnp.int32(2), grads[2], w, slots, optimizer.opt_params


def assert_nearly_identical(actual, expected):
    """Fused multiply-adds change a rare rounding. Other random bits would change a third of the stored values."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for x, y in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert (x.shape, x.dtype) == (y.shape, y.dtype)
        x = np.asarray(x, np.float64)
        y = np.asarray(y, np.float64)
        assert np.isclose(x, y, rtol=1e-5, atol=1e-7).mean() > 0.99
        np.testing.assert_allclose(x, y, atol=np.abs(y).max() / 60)


CASES = {
    "sm3": (so.SM3, {}, (128, 192), F32),
    "sm3-int8": (so.SM3, INT8 | {"weight_decay": 0.1}, (128, 256), BF16),
    "sm3-int8-stacked": (so.SM3, INT8 | {"stacked": "w", "diagnostics": True}, (2, 128, 192), BF16),
    "sm3-int8-rank-3": (so.SM3, INT8, (32, 4, 64), F32),
    "adam-stacked": (so.Adam, {"stacked": "w", "weight_decay": 0.1}, (2, 64, 128), F32),
    "adam-int8": (so.Adam, INT8, (128, 128), BF16),
    "momentum": (so.Momentum, {"clip_grad_norm": 1.0}, (64, 256), BF16),
    "momentum-int8-stacked": (so.Momentum, INT8 | {"stacked": "w", "momentum_type": "nesterov"}, (3, 64, 64), F32),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_the_kernel_equals_xla(case, kernel_context):
    optimizer_class, options, shape, dtype = CASES[case]
    arguments = create_update_arguments(optimizer_class(**options), shape, dtype)
    with kernel_context():
        traced = jax.jit(optimizer_class(**options, kernel="mosaic").tree_update).trace(*arguments)
        actual = traced.lower().compile()(*arguments)
    assert "update_strip" in str(traced.jaxpr)
    assert_nearly_identical(actual, jax.jit(optimizer_class(**options).tree_update)(*arguments))


@pytest.mark.slow
def test_a_skipped_step_changes_nothing(kernel_context):
    step, g, w, slots, opt_params = create_update_arguments(so.SM3(**INT8), (64, 64), BF16)
    update = jax.jit(so.SM3(**INT8, kernel="mosaic").tree_update)
    with kernel_context():
        skipped = update(step, {"w": g["w"].at[3, 5].set(jnp.inf)}, w, slots, opt_params, only_if=jnp.bool_(True))
        applied = update(step, g, w, slots, opt_params, only_if=jnp.bool_(True))
    jax.tree.map(np.testing.assert_array_equal, skipped[:2], (w, slots))
    assert_nearly_identical(applied, jax.jit(so.SM3(**INT8).tree_update)(step, g, w, slots, opt_params))


@pytest.mark.slow
def test_as_optax_returns_the_delta(kernel_context):
    _, g, w, *_ = create_update_arguments(so.Momentum(), (64, 64), BF16)
    with_mosaic = so.Adam(weight_decay=0.1, kernel="mosaic").as_optax()
    with_xla = so.Adam(weight_decay=0.1).as_optax()
    with kernel_context():
        actual = jax.jit(with_mosaic.update)(g, with_mosaic.init(w), w)
    expected = jax.jit(with_xla.update)(g, with_xla.init(w), w)
    assert_nearly_identical(jax.tree.leaves(actual), jax.tree.leaves(expected))


@pytest.mark.slow
@pytest.mark.cuda
@pytest.mark.parametrize(
    ("optimizer_class", "options", "shape", "dtype"),
    [
        (so.SM3, INT8 | {"weight_decay": 0.1}, (4096, 4096), BF16),
        (so.SM3, INT8 | {"stacked": "w"}, (30, 1536, 576), BF16),
        (so.SM3, {}, (4096, 4096), F32),
        (so.Adam, INT8, (4096, 4096), BF16),
    ],
)
def test_on_an_h100_the_update_is_one_sweep_in_place(require_h100_compiler, optimizer_class, options, shape, dtype):
    weights = {"w": jax.ShapeDtypeStruct(shape, dtype)}
    measured = traffic.measure_on_one_device(optimizer_class(**options, kernel="mosaic"), weights)
    text = measured.compiled.as_text()
    assert text.count('custom_call_target="mosaic_gpu') == 1
    assert measured.min_bytes <= measured.moved_bytes < 1.1 * measured.min_bytes
    assert measured.compiled.memory_analysis().temp_size_in_bytes < np.prod(shape) / 4


@pytest.mark.slow
def test_the_kernel_lowers_for_an_h100_in_this_jax(mock_h100):
    """Mosaic's API changes between versions, and lowering needs no CUDA build."""
    optimizer = so.SM3(**INT8, kernel="mosaic")
    w = jax.ShapeDtypeStruct((512, 512), BF16)
    update = jax.jit(lambda w, slots: optimizer.update(0, w, w, slots, {}))
    lowered = update.trace(w, jax.eval_shape(optimizer.init, w)).lower(lowering_platforms=("cuda",))
    assert "mosaic_gpu" in lowered.as_text()


def format_update_jaxpr(optimizer, shape, dtype=F32):
    w = jax.ShapeDtypeStruct(shape, dtype)
    slots = jax.eval_shape(optimizer.init, w)
    return str(jax.make_jaxpr(lambda w, slots: optimizer.update(0, w, w, slots, {}))(w, slots))


@pytest.mark.parametrize("shape", [(2**20,), (64, 64), (1000, 1024), (1024, 1000)])
def test_small_and_unaligned_weights_use_xla(mock_h100, shape):
    assert format_update_jaxpr(so.Momentum(kernel="mosaic"), shape) == format_update_jaxpr(so.Momentum(), shape)


@pytest.mark.parametrize(
    ("optimizer_class", "options", "dtype", "message"),
    [
        (so.Adafactor, {}, F32, "Adafactor .* needs a sum or maximum"),
        (so.SM3, {"second_moment_averaging": 0.9}, F32, "SM3 .* needs a sum or maximum"),
        (so.Adam, {"clip_tensor_norm": 1.0}, F32, "Adam .* needs a sum or maximum"),
        (so.Muon, {}, F32, "cannot apply"),
        (so.Momentum, {"momentum_dtype": "int4"}, F32, "cannot apply Momentum"),
        (so.Adam, {}, jnp.float16, "is float16"),
    ],
)
def test_an_unsupported_rule_or_dtype_is_rejected(mock_h100, optimizer_class, options, dtype, message):
    with pytest.raises(UserError, match=message):
        format_update_jaxpr(optimizer_class(**options, kernel="mosaic"), (512, 512), dtype)


def test_a_mesh_is_rejected(mock_h100):
    mesh = AbstractMesh((2,), ("data",), (AxisType.Auto,))
    with jax.sharding.use_abstract_mesh(mesh), pytest.raises(UserError, match="mesh of 2"):
        format_update_jaxpr(so.Adam(kernel="mosaic"), (512, 512))


def test_another_platform_or_kernel_name_is_rejected():
    with override_platform("cpu"), pytest.raises(UserError, match="needs an NVIDIA GPU"):
        format_update_jaxpr(so.Adam(kernel="mosaic"), (8, 8))
    with pytest.raises(UserError, match="kernel"):
        so.Adam(kernel="triton")
