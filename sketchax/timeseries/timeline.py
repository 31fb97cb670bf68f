"""Evenly spaced values, from values at given times."""

from typing import Any, NamedTuple

import numpy as np

from sketchax.errors import UserError
from sketchax.timeseries.cells import Column, reject_cells
from sketchax.timeseries.dates import Dates

_MAX_STEPS = 20_000_000
_ONE_DAY = np.timedelta64(1, "D")
_DAYS_IN_SHORTEST_MONTH = 28


class Timeline(NamedTuple):
    """Evenly spaced values.

    Attributes:
        name: The name of the values' column.
        values: The value at each step, with NaN where it is missing.
        start: The time of the first step: a pandas timestamp, or an integer.
        step: The interval between steps: a pandas offset, or an integer.
    """

    name: str
    values: np.ndarray
    start: Any = 0
    step: Any = 1

    def get_times(self, start: int, stop: int) -> Any:
        """Computes the times of a range of steps.

        Args:
            start: The index of the first step.
            stop: The index after the last step. It may exceed `len(values)`.

        Returns:
            A pandas index, named "step" or "date".
        """
        import pandas as pd

        if isinstance(self.step, int):
            return pd.Index(self.start + self.step * np.arange(start, stop), name="step")
        return pd.date_range(self.start + start * self.step, periods=stop - start, freq=self.step, name="date")


def align_to_grid(name: str, values: Column, times: Column | Dates, timestamps: Column) -> Timeline:
    """Places values on a grid whose step is the most common interval between their times.

    Args:
        name: The name of the values' column.
        values: The values, in any order.
        times: Their integer step numbers, or their dates.
        timestamps: The times as the file writes them, for error messages.

    Returns:
        The timeline. A time that repeats or is off the grid raises `UserError`.
    """
    if isinstance(times, Dates):
        times = _choose_local_or_utc(times)
    advice = "Correct it, or average the values in each step with Series.step, such as 'D', 'h' or 'MS'."
    duplicate_problem = f"repeats an earlier time. {advice}"
    if timestamps.str.contains(":").any():
        duplicate_problem += " If daylight saving time ended then, set Series.time_zone."
    reject_cells(timestamps, times.duplicated(), duplicate_problem)

    ticks, unit = _convert_to_ticks(times)
    stride = int(_find_mode(np.diff(np.sort(ticks))))
    phases = ticks % stride
    reject_cells(timestamps, phases != _find_mode(phases), f"lies between the even steps of the other rows. {advice}")
    indices = (ticks - ticks.min()) // stride
    _check_step_count(indices.max(), times)
    grid = np.full(indices.max() + 1, np.nan)
    grid[indices] = values
    return Timeline(name, grid, times.min(), stride * unit)


def resample_mean(name: str, values: Column, dates: Dates, step: str) -> Timeline:
    """Averages the values in each step.

    Args:
        name: The name of the values' column.
        values: The values, in any order.
        dates: Their dates.
        step: A pandas frequency. A day or longer follows local time, and a shorter step follows UTC.

    Returns:
        The timeline.
    """
    import pandas as pd

    message = f"Series.step must be a pandas frequency such as 'D', '15min' or 'MS', not {step!r}."
    try:
        offset = pd.tseries.frequencies.to_offset(step)
    except ValueError:
        raise UserError(message) from None
    if offset.n < 1:
        raise UserError(message)
    start = dates.local.min()
    step_duration = (start + 2 * offset) - (start + offset)  # The first step may be partial.
    _check_step_count((dates.local.max() - start) / step_duration, dates.local)
    times = dates.local
    if dates.offsets is not None and step_duration < _ONE_DAY:
        times = dates.local - dates.offsets
    means = pd.Series(values.to_numpy(), pd.DatetimeIndex(times)).resample(offset).mean()
    return Timeline(name, means.to_numpy(), means.index[0], offset)


def _find_mode(values: np.ndarray) -> Any:
    distinct_values, counts = np.unique(values, return_counts=True)
    return distinct_values[counts.argmax()]


def _has_one_time_of_day(times: Column) -> bool:
    return (times - times.dt.normalize()).nunique() == 1


def _choose_local_or_utc(dates: Dates) -> Column:
    """Returns local times, unless the rows are evenly spaced in UTC, as hours are across daylight saving time."""
    if dates.offsets is None or _has_one_time_of_day(dates.local):
        return dates.local
    utc = dates.local - dates.offsets
    intervals = np.diff(np.unique(utc))
    if not len(intervals):
        return dates.local
    usual_interval = _find_mode(intervals)
    if (intervals % usual_interval).any():
        return dates.local
    if usual_interval < _ONE_DAY:
        return utc
    latest_offset = dates.offsets[utc.idxmax()]
    return utc + latest_offset


def _convert_to_ticks(times: Column) -> tuple[np.ndarray, Any]:
    """Returns `(ticks, unit)`: the times as integer counts of steps, months, business days or microseconds."""
    from pandas import offsets

    if times.dtype.kind == "i":
        return times.to_numpy(), 1
    if _has_one_time_of_day(times):
        days = times.to_numpy().astype("datetime64[D]")
        monthly_offset = _detect_monthly_offset(times, days)
        if monthly_offset is not None:
            return days.astype("datetime64[M]").astype(np.int64), monthly_offset
        if np.is_busday(days).all() and times.dt.day_of_week.nunique() == 5:
            return np.busday_count(days.min(), days), offsets.BusinessDay()
    return times.to_numpy().astype(np.int64), offsets.Micro()


def _detect_monthly_offset(times: Column, days: np.ndarray) -> Any | None:
    """Returns the pandas offset of one month if all `times` are at one position in their months, or else None."""
    from pandas import offsets

    if times.dt.is_month_end.all():
        return offsets.MonthEnd()
    if times.dt.day.nunique() == 1 and times.dt.day.iloc[0] <= _DAYS_IN_SHORTEST_MONTH:
        return offsets.DateOffset(months=1)
    months = days.astype("datetime64[M]")
    first_days = months.astype("datetime64[D]")
    if (days == np.busday_offset(first_days, 0, "forward")).all():
        return offsets.BMonthBegin()
    last_days = (months + np.timedelta64(1, "M")).astype("datetime64[D]") - _ONE_DAY
    if (days == np.busday_offset(last_days, 0, "backward")).all():
        return offsets.BMonthEnd()
    return None


def _check_step_count(step_count: float, times: Column) -> None:
    if step_count >= _MAX_STEPS:
        raise UserError(
            f"there are {step_count:,.0f} steps from {times.min()} to {times.max()}, and the limit is {_MAX_STEPS:,}. "
            "Check those two times, or set a longer Series.step."
        )
