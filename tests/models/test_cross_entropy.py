"""The chunked cross-entropy, and the one on stored logits."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from sketchax.models.cross_entropy import compute_token_losses, cross_entropy


@pytest.mark.parametrize("chunk_size", [2, 3, 7])
def test_target_is_correct_only_if_its_logit_is_strictly_the_largest(chunk_size):
    logits = np.random.default_rng(0).integers(0, 4, (200, 7)).astype(np.float32)
    targets = np.arange(200) % 7
    expected = [(row >= row[target]).sum() == 1 for row, target in zip(logits, targets, strict=True)]

    @jax.jit
    def compute_both(logits):
        chunked = cross_entropy(logits, jnp.eye(7), targets, 0.0, chunk_size, logits.dtype)
        return chunked, compute_token_losses(logits, targets)

    for losses in compute_both(logits):
        np.testing.assert_array_equal(losses.correct, expected)
        np.testing.assert_allclose(losses.log_z, np.log(np.exp(logits).sum(1)), rtol=1e-6)
