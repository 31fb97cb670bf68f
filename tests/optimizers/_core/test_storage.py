"""Stochastic rounding, and momentum in bfloat16 and int8."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from sketchax import optimizers as so
from sketchax.optimizers._core.storage import AVOID_BITCASTS, round_to
from tests.support.optimizers import compute_deltas, draw_normal, run_updates


def compile_constant_gradient_steps(optimizer):
    """Returns a function that takes `step_count` steps with the gradient `g`."""

    @jax.jit
    def run_steps(w, slots, g, step_count):
        def take_step(step, state):
            return optimizer.update(step, g, *state, optimizer.opt_params)

        return jax.lax.fori_loop(0, step_count, take_step, (w, slots))

    return run_steps


def test_stochastic_rounding_gives_the_same_bits_without_bitcasts():
    rng = np.random.default_rng(0)
    powers = 2.0 ** rng.integers(-110, 127, 4096)
    edge_cases = [0, np.inf, -np.inf, np.nan, 3e38, *powers[:64], *np.nextafter(powers[:64].astype(np.float32), 0)]
    x = np.concatenate([rng.uniform(-2, 2, 4096) * powers, edge_cases]).astype(np.float32)
    results = []
    for avoid_bitcasts in (False, True):
        with AVOID_BITCASTS(avoid_bitcasts):
            rounded = jax.jit(lambda x: round_to(x, jnp.bfloat16, jnp.uint32(7)))(x)
        results.append(np.asarray(rounded, np.float32))
    np.testing.assert_array_equal(*results)
    assert 0.4 < np.mean(np.abs(results[0]) > np.abs(x)) < 0.6


def test_bfloat16_weights_accumulate_steps_far_below_their_precision():
    optimizer = so.Momentum(1e-4, momentum=0)
    w = jnp.ones((64, 64), jnp.bfloat16)
    new_w, _ = compile_constant_gradient_steps(optimizer)(w, optimizer.init(w), w, 1000)
    assert np.asarray(new_w, float).mean() == pytest.approx(0.9, abs=2e-3)


@pytest.mark.parametrize("dtype", ["bfloat16", "int8"])
def test_low_precision_momentum_keeps_zeros_and_small_values_and_decays(dtype):
    optimizer = so.Momentum(1.0, 0.99, momentum_type="ema", momentum_dtype=dtype)
    run_steps = compile_constant_gradient_steps(optimizer)
    g = np.tile(np.array([1.0, 0.0, 1e-5, -0.3, 0.02], np.float32), (4096, 1))
    zeros = np.zeros_like(g)
    w, slots = run_steps(zeros, optimizer.init(g), g, 300)
    np.testing.assert_allclose(np.mean(w, 0), -(300 - 99 * (1 - 0.99**300)) * g[0], rtol=0.05)
    assert not np.asarray(w)[:, 1].any()

    # The large element keeps its gradient, and the others in its block must decay as 0.99 ** t.
    first_column_only = g * (np.arange(5) == 0)
    _, slots = run_steps(w, slots, first_column_only, 100)
    delta, _ = run_steps(zeros, slots, first_column_only, 1)
    expected = g[0, 3:] * (1 - 0.99**300) * 0.99**101
    np.testing.assert_allclose(-np.asarray(delta).mean(0)[3:], expected, rtol=0.03)


@pytest.mark.parametrize("shape", [(3, 50), (300, 131)])
def test_int8_momentum_tracks_float32_at_any_width_in_about_a_byte(shape):
    grads = draw_normal((5, *shape))
    expected = run_updates(so.SM3(), jnp.zeros(shape), grads).weights
    actual, slots, _ = run_updates(so.SM3(momentum_dtype="int8"), jnp.zeros(shape), grads)
    assert 0 < np.linalg.norm(actual - expected) / np.linalg.norm(expected) < 0.02
    assert (slots["m"].nbytes + slots["m_scale"].nbytes) / actual.size < 1.1


@pytest.mark.parametrize(
    ("optimizer_class", "options"),
    [(so.Adam, {}), (so.Adam, {"lagged": True}), (so.GaLore, {"rank": 8, "scale": 1.0}), (so.SOAP, {})],
)
def test_int8_momentum_tracks_float32_where_scales_differ_within_a_block(optimizer_class, options):
    column_scales = np.where(np.arange(64) % 32 == 0, 1e-1, 10 ** np.linspace(-7, -2, 64)).astype(np.float32)
    grads = (draw_normal((300, 16, 64)) + 0.3) * column_scales
    expected = compute_deltas(optimizer_class(1.0, **options), grads)
    actual = compute_deltas(optimizer_class(1.0, momentum_dtype="int8", **options), grads)
    assert np.abs(actual).max() < 5
    assert np.linalg.norm(actual.sum(0) - expected.sum(0)) < 0.35 * np.linalg.norm(expected.sum(0))


def test_int8_adam_keeps_a_true_step_of_several_learning_rates():
    grads = np.zeros((400, 2, 32), np.float32)
    grads[-5:] = 1
    expected = compute_deltas(so.Adam(1.0), grads)
    actual = compute_deltas(so.Adam(1.0, momentum_dtype="int8"), grads)
    assert np.abs(expected).max() > 3
    np.testing.assert_allclose(actual, expected, rtol=0.03)
