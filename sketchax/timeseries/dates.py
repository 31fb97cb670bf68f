"""Parsing a column of text cells as dates. An ambiguous cell is an error."""

import re
from typing import NamedTuple

import numpy as np

from sketchax.errors import UserError
from sketchax.timeseries.cells import Column, is_number, reject_cells

MONTH_NAME_PATTERN = "(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)"
YEAR_PATTERN = r"(?:1[6-9]|2[01])\d\d"

_EXCEL_FORMAT = "excel"  # The `date_format` of a spreadsheet's serial day numbers, such as 45301.
_EXCEL_EPOCH = "1899-12-30"
_SECONDS_PER_DAY = 86_400
_MAX_DISTINCT_OFFSETS = 6

_YEAR_LAST_PATTERN = r"^(\d{1,2})[-/.] ?(\d{1,2})[-/.] ?(\d{4})\b"
_WEEK_PATTERN = r"(\d{4})[-/ ]?w(\d\d?)"
# Notations for a month or a quarter, and their ISO forms. A quarter becomes its first month.
_PERIOD_REPLACEMENTS = {
    r"(\d\d?)[-/](\d{4})": lambda match: f"{match[2]}-{match[1]}",
    r"(\d{4})[-/ ]?m(\d\d?)": lambda match: f"{match[1]}-{match[2]}",
    r"(\d{4})[-/:. ]?q0?([1-4])": lambda match: f"{match[1]}-{3 * int(match[2]) - 2}",
    r"q([1-4])[-/ ]?(\d{4})": lambda match: f"{match[2]}-{3 * int(match[1]) - 2}",
    r"([1-4])q[-/ ]?(\d{4})": lambda match: f"{match[2]}-{3 * int(match[1]) - 2}",
}
_MAX_PERIOD_LENGTH = len("2020-Q01")
_DATE_PATTERN = "|".join(
    [
        r"\d{1,4}[-/.] ?\d\d?[-/.] ?\d{1,4}(?:\D.*)?",
        r"\d{4}[-/]\d\d?",
        rf".*{MONTH_NAME_PATTERN}.*\d\d.*",
        rf"\d{{4}}\W*{MONTH_NAME_PATTERN}.*",
        *(pattern.replace("(", "(?:") for pattern in (_WEEK_PATTERN, *_PERIOD_REPLACEMENTS)),
    ]
)
_OFFSET_PATTERN = (
    r"(?i)^(?P<local>.*(?:\d:\d\d(?:[.,]\d+)?(?: ?[ap]m)?|t\d{4,6}|-\d\d(?=z|[+-]\d\d:))) ?(?=z|utc|gmt|[+-]\d\d)"
    r"(?:z|utc|gmt)?(?:(?P<sign>[+-])(?P<hours>\d\d):?(?P<minutes>\d\d)?)?$"
)
_MONTH_AND_DAY_PATTERN = r"(?:0[1-9]|1[0-2])(?:0[1-9]|[12]\d|3[01])"
_COMPACT_HOUR_PATTERN = rf"{YEAR_PATTERN}{_MONTH_AND_DAY_PATTERN}(?:[01]\d|2[0-3])"
_COMPACT_PATTERNS = {
    "%Y%m%d": rf"[12]\d{{3}}{_MONTH_AND_DAY_PATTERN}",
    "%Y%m%d%H": _COMPACT_HOUR_PATTERN,
    "%Y%m%d%H%M": rf"{_COMPACT_HOUR_PATTERN}[0-5]\d",
    "%Y%m%d%H%M%S": rf"{_COMPACT_HOUR_PATTERN}[0-5]\d[0-5]\d",
}
_UNIX_TIME_PATTERNS = {"s": r"1\d{9}", "ms": r"1\d{12}"}


class Dates(NamedTuple):
    """Parsed dates.

    Attributes:
        local: The dates and times as they are written, with no time zone.
        offsets: Their offsets from UTC, or None if unknown.
    """

    local: Column
    offsets: Column | None = None


class NumericDates(NamedTuple):
    """The arguments for `parse_dates` that parse a column of dates written as plain numbers."""

    cells: Column
    date_format: str | None = None


def is_date(cells: Column) -> Column:
    """Returns a mask of the cells that have the form of a date and are not numbers."""
    return cells.str.fullmatch(_DATE_PATTERN, case=False) & ~is_number(cells)


def detect_numeric_dates(column_name: str, cells: Column) -> NumericDates | None:
    """Recognizes dates that are written as plain numbers, such as 202001, 45301 or a Unix time.

    Args:
        column_name: The column's header, which resolves some ambiguous cases.
        cells: Text cells.

    Returns:
        How to parse the dates, or None if the cells are not such dates.
    """
    name = column_name.lower()
    has_serial_numbers = re.search("date|datum", name) and _all_match(cells, r"\d{5}(?:[.,]\d+)?")
    if has_serial_numbers and not _all_match(cells, f"{YEAR_PATTERN}[1-4]"):
        return NumericDates(cells, _EXCEL_FORMAT)
    for date_format, pattern in _COMPACT_PATTERNS.items():
        if _all_match(cells, pattern):
            return NumericDates(cells, date_format)
    return _detect_unix_days(cells) or _detect_periods(name, cells)


def parse_dates(cells: Column, date_format: str | None) -> Dates:
    """Parses every cell as a date.

    Args:
        cells: Text cells.
        date_format: A format for `strptime`, or "excel". If None, the cells must show which field is the day.

    Returns:
        The dates.
    """
    if date_format == _EXCEL_FORMAT:
        return Dates(_parse_serial_numbers(cells))
    if not date_format:
        local_texts, offsets = _split_offsets(cells)
        return Dates(_parse_unknown_format(cells, local_texts), offsets)
    local_texts = cells
    offsets = None
    if date_format.endswith("%z"):
        local_texts, offsets = _split_offsets(cells)
    try:
        dates = _parse_with_format(local_texts, re.sub(" ?%z$", "", date_format))
    except ValueError as error:
        raise UserError(f"Series.date_format={date_format!r} is invalid: {error}.") from None
    reject_cells(cells, dates.isna(), f"does not match Series.date_format={date_format!r}.")
    if "%y" in date_format and not is_monotonic(dates):
        raise UserError("the dates are out of order when years 69 to 99 are read as 19xx. Write four-digit years.")
    return Dates(dates, offsets)


def convert_to_zone(dates: Dates, time_zone: str) -> Dates:
    """Converts dates to a time zone.

    Args:
        dates: The dates. If they have no offsets, they are local times in `time_zone` already.
        time_zone: An IANA name, such as "Europe/Berlin".

    Returns:
        Local times in `time_zone`, with their offsets.
    """
    import pandas as pd

    try:
        pd.Timestamp(0, tz=time_zone)
    except (KeyError, ValueError, OSError):
        raise UserError(f"Series.time_zone must be a name such as 'Europe/Berlin', not {time_zone!r}.") from None
    if dates.offsets is not None:
        zoned = (dates.local - dates.offsets).dt.tz_localize("UTC").dt.tz_convert(time_zone)
    else:
        # An hour repeats when daylight saving time ends. Its earlier row is the one in daylight saving time.
        is_ascending = dates.local.iloc[0] < dates.local.iloc[-1]
        is_daylight_saving = ~dates.local.duplicated(keep="first" if is_ascending else "last")
        zoned = dates.local.dt.tz_localize(time_zone, ambiguous=is_daylight_saving.to_numpy(), nonexistent="NaT")
        reject_cells(dates.local.astype(str), zoned.isna(), f"does not exist in Series.time_zone={time_zone!r}.")
    local = zoned.dt.tz_localize(None)
    utc = zoned.dt.tz_convert("UTC").dt.tz_localize(None)
    return Dates(local, local - utc)


def is_monotonic(times: Column) -> bool:
    """Returns whether the times are in ascending or in descending order."""
    return times.is_monotonic_increasing or times.is_monotonic_decreasing


def _all_match(cells: Column, pattern: str) -> bool:
    return bool(len(cells) and cells.str.fullmatch(pattern).all())


def _detect_unix_days(cells: Column) -> NumericDates | None:
    """Recognizes Unix times at midnight. As dates, they can be business days or months, which are uneven."""
    import pandas as pd

    for unit, pattern in _UNIX_TIME_PATTERNS.items():
        if _all_match(cells, pattern):
            times = cells.to_numpy(np.int64).astype(f"datetime64[{unit}]")
            days = times.astype("datetime64[D]")
            if (times == days).all():
                return NumericDates(pd.Series(days.astype(str), cells.index))
    return None


def _detect_periods(lowercase_name: str, cells: Column) -> NumericDates | None:
    """Recognizes a year followed by the number of a week, a quarter or a month."""
    if not _all_match(cells, rf"{YEAR_PATTERN}(?:[1-4]|0[1-9]|[1-4]\d|5[0-3])") or cells.str.len().nunique() > 1:
        return None
    years = cells.str[:4]
    period_texts = cells.str[4:]
    periods = period_texts.astype(int)
    has_two_digits = len(period_texts.iloc[0]) == 2
    if "week" in lowercase_name and has_two_digits:
        return NumericDates(years + "W" + period_texts)
    has_all_quarters = not has_two_digits and periods.nunique() == 4
    if periods.max() <= 4 and ("quart" in lowercase_name or has_all_quarters):
        return NumericDates(years + "Q" + period_texts)
    # Unless the header says "month", periods that never exceed 4 may be quarters. Those over 12 may be weeks.
    may_be_quarters = periods.max() <= 4 and periods.nunique() > 1 and "month" not in lowercase_name
    if has_two_digits and periods.max() <= 12 and not may_be_quarters:
        return NumericDates(cells, "%Y%m")
    return None


def _parse_serial_numbers(cells: Column) -> Column:
    import pandas as pd

    is_serial_number = cells.str.fullmatch(r"[0-9]{1,5}(?:[.,][0-9]+)?")
    reject_cells(cells, ~is_serial_number, "is not a spreadsheet's serial day number.")
    days = cells.str.replace(",", ".").astype(float)
    seconds = (days * _SECONDS_PER_DAY).round().astype(np.int64)
    dates = pd.Timestamp(_EXCEL_EPOCH) + pd.to_timedelta(seconds, unit="s")
    return dates.dt.as_unit("us")


def _split_offsets(cells: Column) -> tuple[Column, Column | None]:
    """Returns `(local_texts, offsets)`. `offsets` is None if no cell has an offset from UTC."""
    import pandas as pd

    if not cells.str.contains(r"[zZCT]$|[+:]|-\d{4}$").any():  # Plain dates skip the slower extraction.
        return cells, None
    groups = cells.str.extract(_OFFSET_PATTERN)
    lacks_offset = groups["local"].isna()
    if lacks_offset.all():
        return cells, None
    reject_cells(cells, lacks_offset, "has no offset from UTC, but other rows have one.")
    minutes = 60 * groups["hours"].astype(float).fillna(0) + groups["minutes"].astype(float).fillna(0)
    if minutes.nunique() > _MAX_DISTINCT_OFFSETS:  # The cells are intervals, such as "10:00-11:00".
        raise UserError(f"the times end in {minutes.nunique()} different offsets from UTC. Write one time in each row.")
    signed_minutes = minutes.where(groups["sign"] != "-", -minutes)
    offsets = pd.to_timedelta(signed_minutes, unit="min")
    return groups["local"], offsets.dt.as_unit("us")


def _parse_with_format(texts: Column, date_format: str) -> Column:
    """Parses with a format of `pandas.to_datetime`. A text that does not parse is NaT."""
    import pandas as pd

    dates = pd.to_datetime(texts, format=date_format, errors="coerce", utc=True)
    return dates.dt.tz_localize(None).dt.as_unit("us")


def _parse_unknown_format(cells: Column, texts: Column) -> Column:
    """Parses `texts`, which are `cells` without their offsets. Error messages quote `cells`."""
    texts = texts.str.replace(r"(?<=-\d\d)/\d{4}-\d\d-\d\d$", "", regex=True)  # pandas writes a week as "start/end".
    reject_cells(cells, ~texts.str.contains(r"\d\d"), "is not a date.")
    has_year = texts.str.contains(r"\d{4}")
    reject_cells(cells, ~has_year, "has no year of four digits. Set Series.date_format, such as '%d/%m/%y'.")
    candidates = _parse_in_each_field_order(texts)
    dates = max(candidates, key=lambda candidate: candidate.count())
    reject_cells(cells, dates.isna(), "is not a date in the other rows' format. Correct it, or set Series.date_format.")
    if all(candidate.count() == len(cells) for candidate in candidates):
        problem = "may have the day or the month first. Set Series.date_format, such as '%d/%m/%Y' or '%m/%d/%Y'."
        reject_cells(cells, candidates[0] != candidates[-1], problem)
    return dates


def _parse_in_each_field_order(texts: Column) -> list[Column]:
    """Returns the dates with the day first and, if the texts allow it, with the month first."""
    if texts.str.fullmatch(_WEEK_PATTERN, case=False).all():
        mondays = texts.str.replace(f"(?i){_WEEK_PATTERN}", r"\1-\2-1", regex=True)
        return [_parse_with_format(mondays, "%G-%V-%u")]
    if (texts.str.len() <= _MAX_PERIOD_LENGTH).any():
        for pattern, replacement in _PERIOD_REPLACEMENTS.items():
            texts = texts.str.replace(f"(?i)^{pattern}$", replacement, regex=True)
    iso_orders = [r"\3-\2-\1"]
    if texts.str.contains(r"^\d\d?[-/.]").any():
        iso_orders.append(r"\3-\1-\2")
    return [_parse_iso_or_words(texts.str.replace(_YEAR_LAST_PATTERN, order, regex=True)) for order in iso_orders]


def _parse_iso_or_words(texts: Column) -> Column:
    """Parses ISO 8601 dates, and dates with the name of a month or with AM or PM. Any other text is NaT."""
    dates = _parse_with_format(texts, "ISO8601")
    has_words = dates.isna() & texts.str.contains(rf"{MONTH_NAME_PATTERN}|[ap]m$", case=False)
    if has_words.any():
        dates = dates.fillna(_parse_with_format(texts[has_words], "mixed"))
    return dates
