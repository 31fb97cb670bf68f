"""The loss of three matmuls, against Optax's on whole logits."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from sketchax.models import summed_loss
from sketchax.step.sharding import make_mesh


@pytest.mark.parametrize(
    ("token_count", "chunk_size", "smoothing", "z_loss", "mesh"),
    [(12, 12, 0.0, 0.0, {"data": 1}), (37, 5, 0.1, 0.05, {"data": 1}), (44, 4, 0.1, 0.05, {"data": 2, "fsdp": 2})],
)
def test_sum_and_gradients_match_optax(monkeypatch, token_count, chunk_size, smoothing, z_loss, mesh):
    for name in ("_CPU_LIMITS", "_ACCELERATOR_LIMITS"):
        monkeypatch.setattr(summed_loss, name, summed_loss._ChunkLimits(max_logits=1, min_tokens=chunk_size))
    rng = np.random.default_rng(token_count)
    x = rng.normal(size=(token_count, 8)).astype(np.float32)
    table = rng.normal(size=(13, 8)).astype(np.float32)
    targets = rng.integers(13, size=token_count, dtype=np.int32)
    weights = rng.choice([0, 0.5, 1], token_count).astype(np.float32)

    def compute_expected(x, table):
        logits = x @ table.T
        losses = optax.softmax_cross_entropy(logits, optax.smooth_labels(jax.nn.one_hot(targets, 13), smoothing))
        total = ((losses + z_loss * jax.nn.logsumexp(logits, -1) ** 2) * weights).sum()
        return 0.3 * total, (losses, logits.argmax(-1) == targets)

    def compute_actual(x, table):
        total, losses = summed_loss.sum_cross_entropy(x, table, targets, weights, smoothing, z_loss, jnp.float32)
        return 0.3 * total, (losses.loss, losses.correct)

    expected = jax.jit(jax.value_and_grad(compute_expected, (0, 1), has_aux=True))(x, table)
    with jax.set_mesh(make_mesh(mesh)):
        step = jax.jit(jax.value_and_grad(compute_actual, (0, 1), has_aux=True))
        actual = step(x, table)
        assert step.lower(x, table).as_text().count("stablehlo.dot_general") == 3
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-5), actual, expected)
