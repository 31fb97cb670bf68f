"""GaLore against a NumPy reference, and with a gradient of 0."""

import jax.numpy as jnp
import numpy as np
import pytest

from sketchax.optimizers import GaLore
from tests.support.optimizers import compute_adam_direction, compute_deltas, draw_normal, run_updates


@pytest.mark.parametrize("shape", [(5, 9), (9, 5)])
def test_galore_follows_the_paper(shape):
    initial_w, *grads = np.random.default_rng(0).standard_normal((8, *shape))
    orient_matrix = np.transpose if shape[0] > shape[1] else np.asarray
    w = orient_matrix(initial_w)
    m = s = 0
    for t, g in enumerate(map(orient_matrix, grads), start=1):
        if t % 3 == 1:
            projection = np.linalg.eigh(g @ g.T)[1][:, :-3:-1]
            projection *= np.sign(projection[np.abs(projection).argmax(0), [0, 1]])
        projected_g = projection.T @ g
        m = 0.9 * m + 0.1 * projected_g
        s = 0.999 * s + 0.001 * projected_g**2
        w = w - 0.1 * 0.25 * projection @ compute_adam_direction(m, s, t, 0.9, 0.999)

    actual, slots, _ = run_updates(GaLore(0.1, refresh_every=3, rank=2), jnp.array(initial_w), grads)
    np.testing.assert_allclose(actual, orient_matrix(w), atol=2e-5)
    assert {name: array.shape for name, array in slots.items()} == {"projection": (5, 2), "m": (2, 9), "s": (2, 9)}


def test_a_refresh_with_a_zero_gradient_keeps_the_projection():
    grads = draw_normal((4, 5, 9))
    grads[2] = 0
    refreshed = compute_deltas(GaLore(rank=2, refresh_every=2), grads)
    never_refreshed = compute_deltas(GaLore(rank=2, refresh_every=99), grads)
    np.testing.assert_allclose(refreshed, never_refreshed, atol=1e-7)
