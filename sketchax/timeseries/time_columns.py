"""Finding the columns of a sheet that give the time. A column that looks like time and does not parse is an error."""

import re
from typing import NamedTuple

import numpy as np

from sketchax.errors import UserError
from sketchax.timeseries.cells import Column, are_integers, is_majority, is_number, reject_cells
from sketchax.timeseries.dates import MONTH_NAME_PATTERN, YEAR_PATTERN, detect_numeric_dates, is_date, is_monotonic
from sketchax.timeseries.sheet import Sheet

_UNIT_PATTERNS = {
    "year": "years?|yr|fy|jahr|ann[eé]e|año|ano|anno",
    "quarter": "quarter|qtr|quartal",
    "month": "months?|mo|mon|monat|mois|mes",
    "week": "weeks?|wk|woche|kw",
    "day": "days?|dy|tag|jour",
    "hour": "hours?|hr",
    "minute": "minutes?",
}
_QUALIFIER_PATTERN = "fiscal|calendar|decimal|local|utc|start|end|ending|of|the|id|no|nr|num|number|index|s|ms|sec"
_ANY_UNIT_PATTERN = "|".join([*_UNIT_PATTERNS.values(), "time|t|ts|ds|dt|zeit|step|epoch|seconds?|semester|season"])
_TIME_HEADER = re.compile(
    r".*\b(?:date|datetime|datum|fecha|timestamp|period)\b.*"
    rf"|(?:(?:{_ANY_UNIT_PATTERN}|{_QUALIFIER_PATTERN}) )*(?:{_ANY_UNIT_PATTERN})(?: (?:{_QUALIFIER_PATTERN}))*"
    r"|.* ago"
)
_CALENDAR_WORD_PATTERN = rf"(?:{MONTH_NAME_PATTERN}|mon|tue|wed|thu|fri|sat|sun|spring|summer|autumn|fall|winter)\w*\.?"
_UNIX_TIME_PATTERN = r"[12]\d{8}0(?:000){0,3}"
_ADVICE = (
    "Set Series.date_format, name another Series.time_column, or set Series.time_column = False to take the rows "
    "as evenly spaced, oldest first."
)


class TimeColumns(NamedTuple):
    """The columns that give the time.

    Attributes:
        indices: The indices of the columns.
        timestamps: Their joined text for each row. None if the rows are consecutive steps.
    """

    indices: tuple[int, ...] = ()
    timestamps: Column | None = None


def select_time_column(sheet: Sheet, column: int) -> TimeColumns:
    """Takes the times from a given column.

    Args:
        sheet: The data.
        column: The index of the column.

    Returns:
        That column, joined with the next one if the next one contains times of day.
    """
    next_column = column + 1
    if next_column in sheet.rows and is_majority(sheet.sample_cells(next_column).str.match(r"\d\d?:\d\d")):
        return TimeColumns((column, next_column), sheet.rows[column] + " " + sheet.rows[next_column])
    return TimeColumns((column,), sheet.rows[column])


def detect_time_columns(
    sheet: Sheet, numeric_columns: list[int], value_column: int | None, has_date_format: bool
) -> TimeColumns:
    """Finds the columns that give the time.

    Args:
        sheet: The data.
        numeric_columns: The indices of the columns that contain mostly numbers.
        value_column: The index of the column of values, or None if it is not yet known.
        has_date_format: Whether `Series.date_format` is set, so that any column that looks like time is accepted.

    Returns:
        The columns, which may be none.
    """
    samples = {column: sheet.sample_cells(column) for column in sheet.rows if column != value_column}
    samples = {column: cells for column, cells in samples.items() if len(cells)}

    for column, cells in samples.items():
        if is_majority(is_date(cells)):
            return select_time_column(sheet, column)
    calendar_columns = _join_calendar_columns(sheet, list(samples))
    if calendar_columns is not None:
        return calendar_columns

    # Dates that are written as plain numbers.
    named_columns = [column for column in samples if _TIME_HEADER.fullmatch(_normalize_header(sheet.names[column]))]
    first_numeric = [column for column in numeric_columns[:1] if column in samples]
    sorted_columns = []
    if value_column is not None:
        sorted_columns = [column for column in numeric_columns if column in samples and _get_direction(samples[column])]
    for column in named_columns + first_numeric + sorted_columns:
        if detect_numeric_dates(sheet.names[column], samples[column]):
            return select_time_column(sheet, column)
    if not named_columns:
        for column in sorted_columns:
            if _are_years_or_unix_times(samples[column]):
                return select_time_column(sheet, column)

    # The remaining candidates must count steps. Ignoring one could leave the rows in the wrong order.
    label_columns = [
        column
        for column, cells in samples.items()
        if column not in numeric_columns and _are_time_labels(cells, is_first_column=column == 0)
    ]
    time_like_columns = sorted({*named_columns, *label_columns})
    sorted_first_numeric = [column for column in first_numeric if _get_direction(samples[column])]
    for column in time_like_columns + sorted_first_numeric:
        sample = samples[column]
        has_integers = are_integers(sample)
        if has_date_format or (has_integers and _are_step_numbers(sheet, column, column in named_columns)):
            return select_time_column(sheet, column)
        cells = sheet.get_cells(column)
        if column in numeric_columns and not has_integers and _increases_evenly(cells):
            reject_cells(cells, ~is_number(cells), "is not a time in the other rows' format.")
            return TimeColumns((column,))
        if column in time_like_columns or value_column is not None:
            raise UserError(
                f"row {sample.index[0]}: the column {sheet.names[column]!r} looks like time, but "
                f"{sample.iloc[0][:40]!r} and its other cells are neither dates nor step numbers. {_ADVICE}"
            )
    return TimeColumns()


def check_step_numbers(timestamps: Column, step_numbers: Column) -> None:
    """Raises `UserError` if integers encode a date or a time of day, as 2312 and 2401 do.

    As step numbers, their carries would become false gaps.

    Args:
        timestamps: The integers as text.
        step_numbers: The same integers.
    """
    ordered = step_numbers.sort_values()
    increments = ordered.diff()
    median_increment = increments.median()
    after_gaps = ordered[increments > median_increment]
    after_jumps = ordered[increments >= max(40, 2 * median_increment)]
    problem = f"looks like a date or a time of day, not a step number. {_ADVICE}"

    carries_into_tens = median_increment == 1 and len(after_gaps) > 2 and (after_gaps % 10 == 1).all()
    if carries_into_tens:  # Half years, such as 20202 and 20211.
        reject_cells(timestamps, timestamps.index.isin(after_gaps.index), problem)
    carries_into_hundreds = median_increment < 40 and is_majority(after_jumps % 100 <= max(4, median_increment))
    # If the year comes last, as in 122020 and 012021, sorting would shuffle the rows.
    if carries_into_hundreds or not is_monotonic(step_numbers):
        reject_cells(timestamps, timestamps.index.isin(after_jumps.index), problem)


def _normalize_header(name: str) -> str:
    """Returns the words of a header, in lowercase: "fiscal year" for "fiscalYear_2"."""
    spaced = re.sub("(?<=[a-z])(?=[A-Z])", " ", name)
    return " ".join(re.findall(r"[^\W\d_]+", spaced.lower()))


def _join_calendar_columns(sheet: Sheet, columns: list[int]) -> TimeColumns | None:
    """Joins a column of years with one of quarters or weeks, or with those of months, days, hours and minutes."""
    column_by_unit = {}
    for unit, pattern in _UNIT_PATTERNS.items():
        for column in columns:
            if re.fullmatch(pattern, _normalize_header(sheet.names[column])):
                column_by_unit[unit] = column
    cells = {unit: sheet.rows[column] for unit, column in column_by_unit.items()}
    if "year" not in cells:
        return None
    if "month" in cells:
        months = cells["month"].str.replace(r"^[mM](?=\d)", "", regex=True)
        timestamps = cells["year"] + "-" + months + "-" + cells.get("day", "1")
        if "hour" in cells:
            minutes = cells["minute"].str.zfill(2) if "minute" in cells else "00"
            timestamps += " " + cells["hour"].str.zfill(2) + ":" + minutes
    elif "week" in cells:
        timestamps = cells["year"] + "W" + cells["week"].str.lstrip("QWqw")
    elif "quarter" in cells:
        timestamps = cells["year"] + "Q" + cells["quarter"].str.lstrip("QWqw")
    else:
        return None
    return TimeColumns(tuple(column_by_unit.values()), timestamps)


def _are_years_or_unix_times(cells: Column) -> bool:
    if cells.str.fullmatch(_UNIX_TIME_PATTERN).all():
        return True
    is_evenly_spaced = are_integers(cells) and len(np.unique(_compute_increments(cells))) <= 2
    return is_evenly_spaced and _are_years(cells)


def _are_years(cells: Column) -> bool:
    return bool(cells.str.fullmatch(YEAR_PATTERN).all())


def _are_time_labels(cells: Column, is_first_column: bool) -> bool:
    """Returns whether text cells vary, and contain years, times of day or calendar words, or in column 0 any digit."""
    pattern = r"\d" if is_first_column else rf"\b{YEAR_PATTERN}\b|^\d\d?:\d\d|^fy"
    is_time_label = cells.str.contains(pattern, case=False) | cells.str.fullmatch(_CALENDAR_WORD_PATTERN, case=False)
    return cells.nunique() > 2 and is_majority(is_time_label)


def _are_step_numbers(sheet: Sheet, column: int, has_time_header: bool) -> bool:
    """Returns whether a column of integers counts time. Without a time header, they must be years or row numbers."""
    cells = sheet.get_cells(column)
    name = sheet.names[column]
    if has_time_header:
        return cells.is_unique and not _normalize_header(name).endswith("ago")
    has_no_header = name.isdecimal()
    # pandas' unnamed index decreases when the rows were reversed on purpose, so then it does not give their order.
    is_increasing_index = not name and _get_direction(cells) > 0
    return has_no_header or is_increasing_index or _increases_evenly(cells) or _are_years(cells)


def _compute_increments(cells: Column) -> np.ndarray:
    """Returns the differences between consecutive numbers, skipping the cells that are not numbers."""
    import pandas as pd

    texts = cells[is_number(cells)].str.replace(",", ".")
    return np.diff(pd.to_numeric(texts, errors="coerce"))


def _get_direction(cells: Column) -> int:
    """Returns 1 if the numbers strictly increase, -1 if they strictly decrease, and 0 otherwise."""
    increments = _compute_increments(cells)
    return int((increments > 0).all()) - int((increments < 0).all())


def _increases_evenly(cells: Column) -> bool:
    """Returns whether numbers, such as decimal years, show that the rows are consecutive steps with no gaps."""
    increments = _compute_increments(cells)
    return bool(len(increments) and 0 < increments.max() < 1.5 * increments.min())
