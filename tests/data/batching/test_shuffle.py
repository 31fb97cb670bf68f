"""The permutation that orders an epoch."""

import numpy as np
import pytest

from sketchax.data.batching.shuffle import permute_indices


@pytest.mark.parametrize("size", [1, 2, 3, 4, 5, 17, 1000, 1025])
def test_result_is_a_permutation(size):
    result = permute_indices(np.arange(size), size, np.random.SeedSequence(size))
    assert sorted(result) == list(range(size))


def test_first_two_entries_are_uniform():
    prefixes = [permute_indices(np.arange(2), 5, np.random.SeedSequence(seed)) for seed in range(2000)]
    _, counts = np.unique(prefixes, axis=0, return_counts=True)
    assert len(counts) == 20
    assert np.sum((counts - 100) ** 2 / 100) < 44  # Chi-squared at p = 0.001.


def test_permutation_too_large_to_store_is_uniform_and_uncorrelated():
    order = permute_indices(np.arange(10_000), 10**10, np.random.SeedSequence(0)) / 10**10
    assert np.abs(np.sort(order) - np.linspace(0, 1, len(order))).max() < 0.02
    assert abs(np.corrcoef(order[1:], order[:-1])[0, 1]) < 0.04
