"""Masks, loss weights and interleaving."""

import jax
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

from sketchax.errors import UserError
from sketchax.serializers import deinterleave, interleave, make_serializer, representation_mask, significance_weights

with_and_without_jit = pytest.mark.parametrize("transform", [lambda function: function, jax.jit], ids=["numpy", "jit"])


@with_and_without_jit
def test_weights_match_trax(transform):
    space = spaces.Box(np.float32([-1, 0]), np.float32([1, 8]))
    serializer = make_serializer(space, vocab_size=4, precision=3)

    def compute_weights(mask):
        return significance_weights(representation_mask(mask, serializer), serializer, decay=0.5)

    weights = transform(compute_weights)(np.array([[[1, 0], [0, 0], [1, 1]]]))
    step_weights = [1, 0.5, 0.25] * 2
    assert weights.tolist() == [[step_weights, [0] * 6, step_weights]]


@with_and_without_jit
def test_interleave_matches_trax(transform):
    x = np.array([[[1, 2], [3, 4], [5, 6]]])
    y = np.array([[[7], [8]]])
    assert transform(interleave)(x, y).tolist() == [[1, 2, 7, 3, 4, 8, 5, 6]]


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(st.integers(0, 4), st.booleans(), st.integers(1, 3), st.integers(0, 3), st.sampled_from([(), (2,)]))
def test_deinterleave_inverts_interleave(step_count, ends_with_x, x_size, y_size, trailing_shape):
    x_step_count = step_count + 1 if ends_with_x and y_size > 0 else step_count
    rng = np.random.default_rng(0)
    x = rng.random((2, x_step_count, x_size, *trailing_shape))
    y = rng.random((2, step_count, y_size, *trailing_shape))
    restored_x, restored_y = deinterleave(interleave(x, y), x_size, y_size)
    np.testing.assert_array_equal(restored_x, x, strict=True)
    np.testing.assert_array_equal(restored_y, y, strict=True)


def test_interleave_rejects_mismatched_step_counts():
    with pytest.raises(UserError, match="Cannot interleave"):
        interleave(np.zeros((1, 4, 2)), np.zeros((1, 2, 1)))
