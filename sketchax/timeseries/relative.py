"""A series as changes relative to its own past, which are between -1 and 1 however far the series moves.

For each observed value x, in order:

    d = x - level
    u = d / √(d² + (2 · scale)²)        scale = 0.9 · recent + 0.1 · mean of every earlier |d|
    level += 0.2 · d                    recent += 0.05 · (|d| - recent)
"""

from typing import NamedTuple

import numpy as np

_LEVEL_RATE = 0.2
_RECENT_RATE = 0.05
_MEAN_WEIGHT = 0.1
_SCALE_MULTIPLIER = 2.0


class RunningStats(NamedTuple):
    """The statistics of a series after each step.

    Attributes:
        level: The exponential moving average of the values.
        recent_change: The exponential moving average of |d|.
        change_sum: The sum of every |d| so far.
        change_count: The number of terms in `change_sum`.
    """

    level: np.ndarray
    recent_change: np.ndarray
    change_sum: np.ndarray
    change_count: np.ndarray

    def select_steps(self, steps: np.ndarray | slice) -> "RunningStats":
        """Returns the statistics after the steps with these indices."""
        return RunningStats(*(array[steps] for array in self))

    def compute_width(self) -> np.ndarray:
        """Returns `2 · scale`."""
        recent_term = (1 - _MEAN_WEIGHT) * self.recent_change
        mean_term = _MEAN_WEIGHT * self.change_sum / np.maximum(self.change_count, 1)
        return _SCALE_MULTIPLIER * (recent_term + mean_term)


def to_relative(values: np.ndarray) -> tuple[np.ndarray, RunningStats]:
    """Converts a series to relative changes.

    Args:
        values: The value at each step, with NaN where it is missing.

    Returns:
        `(relative, stats)`, each with an entry for each step. `relative` is u. It is NaN where the value is missing,
        and for the first two values, which have no scale.
    """
    level = _compute_moving_average(values, _LEVEL_RATE)
    changes = values[1:] - level[:-1]
    magnitudes = np.concatenate([[0], np.abs(changes)])
    stats = RunningStats(
        level=level,
        recent_change=_compute_moving_average(magnitudes, _RECENT_RATE),
        change_sum=np.nancumsum(magnitudes),
        change_count=np.isfinite(magnitudes).cumsum() - 1,
    )
    norms = np.hypot(changes, stats.compute_width()[:-1])
    relative = changes / np.where(norms > 0, norms, 1)
    has_scale = stats.change_count[:-1] > 0
    relative = np.where(has_scale, relative, np.nan)
    return np.concatenate([[np.nan], relative]), stats


def from_relative(relative: np.ndarray, stats: RunningStats) -> np.ndarray:
    """Converts relative changes to values.

    Args:
        relative: u, with shape (rows, steps).
        stats: The statistics before the first step of each row.

    Returns:
        The values, with shape (rows, steps).
    """
    values = np.empty(relative.shape)
    for step, u in enumerate(relative.T):
        change = stats.compute_width() * u / np.sqrt(1 - u * u)
        values[:, step] = stats.level + change
        magnitude = np.abs(change)
        stats = RunningStats(
            level=stats.level + _LEVEL_RATE * change,
            recent_change=stats.recent_change + _RECENT_RATE * (magnitude - stats.recent_change),
            change_sum=stats.change_sum + magnitude,
            change_count=stats.change_count + 1,
        )
    return values


def _compute_moving_average(values: np.ndarray, rate: float) -> np.ndarray:
    """Returns the exponential moving average, which skips NaN."""
    import pandas as pd

    return pd.Series(values).ewm(alpha=rate, adjust=False, ignore_na=True).mean().to_numpy()
