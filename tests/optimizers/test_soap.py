"""SOAP against a NumPy reference, and with a rounded momentum."""

import jax.numpy as jnp
import numpy as np
import pytest

from sketchax.optimizers import SOAP
from tests.support.optimizers import compute_adam_direction, compute_deltas, draw_normal, run_updates


def compute_reference(w, grads, beta, rho, max_side):
    """Keeps the momentum in the eigenbasis, as the paper's code does. `SOAP` keeps it in the weight's basis."""
    rotated_axes = [axis for axis in (0, 1) if w.shape[axis] <= max_side]
    grams = [(1 - rho) * grads[0] @ grads[0].T, (1 - rho) * grads[0].T @ grads[0]]
    bases = [np.eye(size) for size in w.shape]
    for axis in rotated_axes:
        bases[axis] = np.linalg.eigh(grams[axis])[1][:, ::-1]
    m = np.zeros_like(w)
    s = np.zeros_like(w)
    for t, g in enumerate(grads[1:], start=1):
        rotated_g = bases[0].T @ g @ bases[1]
        m = beta * m + (1 - beta) * rotated_g
        s = rho * s + (1 - rho) * rotated_g**2
        w = w - 0.1 * bases[0] @ compute_adam_direction(m, s, t, beta, rho) @ bases[1].T
        grams = [rho * grams[0] + (1 - rho) * g @ g.T, rho * grams[1] + (1 - rho) * g.T @ g]
        if t % 3 == 0:
            unrotated_m = bases[0] @ m @ bases[1].T
            for axis in rotated_axes:
                order = np.argsort(-np.diag(bases[axis].T @ grams[axis] @ bases[axis]))
                bases[axis], _ = np.linalg.qr(grams[axis] @ bases[axis][:, order])
                s = s.take(order, axis)
            m = bases[0].T @ unrotated_m @ bases[1]
    return w


@pytest.mark.parametrize(("shape", "max_side"), [((6, 6), 99), ((5, 9), 5)])
def test_soap_follows_the_paper(shape, max_side):
    w, *grads = np.random.default_rng(3).standard_normal((10, *shape))
    actual = run_updates(SOAP(0.1, 0.9, 0.8, refresh_every=3, max_side=max_side), jnp.array(w), grads).weights
    np.testing.assert_allclose(actual, compute_reference(w, grads, 0.9, 0.8, max_side), atol=2e-4)


@pytest.mark.parametrize("dtype", ["int8", "bfloat16"])
def test_rounding_noise_outside_a_low_rank_gradient_is_not_amplified(dtype):
    grads = draw_normal((16, 2), 1) @ draw_normal((100, 2, 2)) @ draw_normal((2, 32), 2)
    assert np.abs(compute_deltas(SOAP(1.0, momentum_dtype=dtype), grads)).max() < 5
