"""Row-sparse updates."""

import jax.numpy as jnp
import numpy as np
import pytest

from sketchax import optimizers as so
from tests.support.optimizers import assert_trees_close, draw_normal, run_updates


@pytest.mark.parametrize(
    "optimizer", [so.AdaGrad(), so.Momentum(momentum=0), so.SM3(momentum=0), so.AdaGrad(eps=1.0, clip_grad_norm=1.0)]
)
@pytest.mark.parametrize(("row_count", "width", "lookup_count"), [(9, 3, 6), (700, 128, 300)])
def test_rows_with_duplicates_and_padding_equal_the_dense_update(optimizer, row_count, width, lookup_count):
    rng = np.random.default_rng(0)
    table = draw_normal((row_count, width))
    sparse_grads = []
    dense_grads = []
    for _ in range(4):
        indices = rng.integers(-1, row_count + 1, (2, lookup_count))
        values = rng.standard_normal((2, lookup_count, width)).astype(np.float32)
        is_valid = (indices >= 0) & (indices < row_count)
        dense = np.zeros_like(table)
        np.add.at(dense, indices[is_valid], values[is_valid])
        sparse_grads.append(so.Rows(indices, values))
        dense_grads.append(dense)

    assert optimizer.row_updates("", table) == "exact"
    actual = run_updates(optimizer, table, sparse_grads)
    expected = run_updates(optimizer, table, dense_grads)
    assert_trees_close(actual, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    "optimizer", [so.Adam(weight_decay=0.1), so.SM3(momentum_dtype="int8"), so.Adafactor(), so.SMORMS3()]
)
def test_a_lazy_update_leaves_absent_rows_unchanged_and_ignores_padding(optimizer):
    table = np.ones((130, 128), np.float32)
    first = so.Rows(np.array([1, 2, 2]), table[:3])
    second = so.Rows(np.array([3, -1, -1]), table[:3])
    padded = so.Rows(np.array([1, 2, 2, -1]), jnp.ones((4, 128)).at[3].set(99))

    after_first = np.asarray(run_updates(optimizer, table, [first]).weights)
    after_second = np.asarray(run_updates(optimizer, table, [first, second]).weights)
    assert optimizer.row_updates("", table) == "lazy"
    assert np.flatnonzero((after_second != after_first).any(1)).tolist() == [3]
    np.testing.assert_allclose(run_updates(optimizer, table, [padded]).weights, after_first, atol=2e-5)
