"""Converting a series to relative changes, and back."""

import numpy as np
import pytest

from sketchax.timeseries.relative import from_relative, to_relative


@pytest.fixture
def values():
    """Exponential growth with noise and missing values."""
    values = np.exp(np.arange(300) / 20) + np.random.default_rng(0).normal(size=300)
    values[[1, 40, 41, 199]] = np.nan
    return values


def test_changes_are_bounded_and_nan_where_undefined(values):
    relative, _ = to_relative(values)
    assert np.flatnonzero(np.isnan(relative)).tolist() == [0, 1, 2, 40, 41, 199]
    assert np.nanmax(np.abs(relative)) < 0.99


def test_from_relative_inverts_to_relative(values):
    relative, stats = to_relative(values)
    (restored,) = from_relative(relative[None, 200:], stats.select_steps([199]))
    np.testing.assert_allclose(restored, values[200:], rtol=1e-9)


def test_changes_do_not_depend_on_later_values(values):
    relative, _ = to_relative(values)
    prefix_relative, _ = to_relative(values[:100])
    np.testing.assert_array_equal(prefix_relative, relative[:100])


def test_changes_are_invariant_to_scale_and_offset(values):
    relative, _ = to_relative(values)
    rescaled_relative, _ = to_relative(values * 1e3 + 5)
    np.testing.assert_allclose(rescaled_relative, relative, atol=1e-9)


def test_constant_series_stays_constant():
    relative, stats = to_relative(np.full(20, 3.0))
    assert (relative[2:] == 0).all()
    forecast = from_relative(np.full((1, 3), 0.9), stats.select_steps([19]))
    assert (forecast == 3).all()
