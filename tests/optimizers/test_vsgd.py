"""vSGD's blocks, burn-in and guards."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from sketchax.optimizers import VSGD
from tests.support.optimizers import compute_deltas, draw_normal, run_updates


def compute_block_reference(grads, h):
    """Returns one block's weights after a burn-in of 2 steps and the remaining updates."""
    w = np.zeros_like(h)
    mean = grads[:2].mean(0)
    v = 10 * (grads[:2] ** 2).sum(1).mean()
    h_mean = 10 * h
    tau = 2
    for g in grads[2:]:
        mean = mean + (g - mean) / tau
        v = v + (g @ g - v) / tau
        h_mean = h_mean + (h - h_mean) / tau
        w -= mean @ mean / (v * h_mean.max()) * g
        tau = (1 - mean @ mean / v) * tau + 1
    return w


@pytest.mark.parametrize(("form", "blocks"), [("block", [slice(0, 3), slice(3, 7)]), ("global", [slice(0, 7)])])
def test_blocks_follow_the_equations(form, blocks):
    rng = np.random.default_rng(0)
    grads = rng.standard_normal((6, 7)) + 1
    h = rng.uniform(0.5, 2, 7)
    expected = np.concatenate([compute_block_reference(grads[:, block], h[block]) for block in blocks])

    optimizer = VSGD(burn_in_steps=2, form=form, published=True)
    split_grads = [np.split(g, [3]) for g in grads]
    weights, _, stats = run_updates(optimizer, np.split(np.zeros(7), [3]), split_grads, curvature=np.split(h, [3]))
    np.testing.assert_allclose(np.concatenate(weights), expected, rtol=1e-4)
    assert stats["curvature"] == pytest.approx(h.mean())


def test_the_learning_rate_applies_where_there_is_no_curvature():
    grads = [jnp.array([1.0, 0.0])] * 2
    w, slots, _ = run_updates(VSGD(0.5, burn_in_steps=1), jnp.zeros(2), grads, curvature=jnp.zeros(2))
    assert w.tolist() == [-0.5, 0]
    assert slots["tau"].tolist() == [1, 1]


@pytest.mark.parametrize("form", ["local", "block"])
def test_skipped_steps_do_not_count_towards_the_burn_in(form):
    optimizer = VSGD(burn_in_steps=3, form=form)
    grads = draw_normal((12, 4, 3)) + 1
    skipped_steps = [0, 2, 3, 4]
    expected = compute_deltas(optimizer, np.delete(grads, skipped_steps, 0))
    grads[skipped_steps] = np.nan
    actual = np.delete(compute_deltas(optimizer, grads), skipped_steps, 0)
    assert expected[3:].all()
    np.testing.assert_allclose(actual, expected, atol=1e-6)


def test_a_burn_in_whose_stored_tau_is_positive_continues():
    ones = np.ones(2, np.float32)
    slots = {"mean": ones, "h": ones, "v": ones, "tau": 3 * ones}
    w, slots = jax.jit(VSGD(burn_in_steps=3).update)(2, 4 * ones, ones, slots, {}, ones)
    np.testing.assert_array_equal(w, ones)
    np.testing.assert_allclose([slots["mean"], slots["v"], slots["tau"]], [2 * ones, 60 * ones, 3 * ones], rtol=1e-6)


def test_the_guards_prevent_the_divergence_of_the_published_rule():
    # All 50 features are equal, so a diagonal curvature overshoots by a factor of 50.
    features = draw_normal((64, 1)).repeat(50, 1)
    curvature = (features * features).mean(0)

    @jax.jit
    @jax.value_and_grad
    def compute_loss_and_gradient(w):
        return jnp.square(features @ w - features[:, 0]).mean() / 2

    def compute_loss_ratio(published):
        transformation = VSGD(burn_in_steps=1, slow_start=1, published=published).as_optax()
        update = jax.jit(transformation.update)
        w = jnp.zeros(50)
        state = transformation.init(w)
        initial_loss, _ = compute_loss_and_gradient(w)
        for _ in range(3):
            loss, g = compute_loss_and_gradient(w)
            delta, state = update(g, state, w, curvature=curvature, value=loss)
            w += delta
        final_loss, _ = compute_loss_and_gradient(w)
        return final_loss / initial_loss

    assert compute_loss_ratio(published=False) < 0.5
    assert compute_loss_ratio(published=True) > 100
