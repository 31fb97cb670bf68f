"""Reading one column of a CSV file as evenly spaced values."""

import codecs
import dataclasses
from collections.abc import Sequence

import numpy as np

from sketchax.data.sources.formats.csv_rows import read_csv_table
from sketchax.errors import UserError
from sketchax.storage import File
from sketchax.timeseries.cells import Column, are_integers, is_majority, is_number, parse_numbers
from sketchax.timeseries.dates import convert_to_zone, detect_numeric_dates, parse_dates
from sketchax.timeseries.sheet import Sheet, create_sheet
from sketchax.timeseries.time_columns import TimeColumns, check_step_numbers, detect_time_columns, select_time_column
from sketchax.timeseries.timeline import Timeline, align_to_grid, resample_mean

_WINDOWS_1252_HANDLER = "sketchax.windows-1252"


def _decode_windows_1252(error: UnicodeError) -> tuple[str, int]:
    """A codec error handler for the bytes that are not UTF-8, as in a header that Excel saved with "°C".

    The five bytes that Windows-1252 leaves undefined are read as Latin-1. Numbers and dates are ASCII, so a file in
    another legacy encoding still gives the right values.
    """
    assert isinstance(error, UnicodeDecodeError)
    byte = error.object[error.start : error.start + 1]
    return byte.decode("cp1252", "ignore") or byte.decode("latin-1"), error.start + 1


codecs.register_error(_WINDOWS_1252_HANDLER, _decode_windows_1252)


@dataclasses.dataclass(frozen=True)
class SeriesReader:
    """Reads a series from a CSV file. The fields are the parameters of `Series` with the same names."""

    column: str | int | None = None
    time_column: str | int | None = None
    date_format: str | None = None
    decimal: str | None = None
    step: str | None = None
    missing: Sequence[str | float] = ()
    time_zone: str | None = None

    def read_timeline(self, file: File) -> Timeline:
        """Reads the series.

        Args:
            file: A CSV file. Error messages number its rows from 1, as a spreadsheet does.

        Returns:
            The values, in chronological order.
        """
        table = read_csv_table(file, errors=_WINDOWS_1252_HANDLER)
        try:
            sheet = create_sheet(table)
            del table  # Its Python strings take several times the memory of the sheet.
            return self._parse_sheet(sheet)
        except UserError as error:
            raise UserError(f"{file}: {error}") from None

    @property
    def _requires_dates(self) -> bool:
        return bool(self.step or self.date_format or self.time_zone)

    def _parse_sheet(self, sheet: Sheet) -> Timeline:
        value_column, time_columns = self._select_columns(sheet)
        name = sheet.names[value_column]
        values = self._parse_values(sheet, value_column)
        if time_columns.timestamps is None:
            return Timeline(name, self._align_to_rows(sheet, values))

        timestamps = time_columns.timestamps[values.index]
        numeric_dates = None
        if not self.date_format:
            numeric_dates = detect_numeric_dates(sheet.names[time_columns.indices[0]], timestamps)
        if numeric_dates is not None:
            dates = parse_dates(numeric_dates.cells, numeric_dates.date_format)
        elif self._requires_dates or not are_integers(timestamps):
            dates = parse_dates(timestamps, self.date_format)
        else:
            step_numbers = timestamps.astype(np.int64)
            check_step_numbers(timestamps, step_numbers)
            return align_to_grid(name, values, step_numbers, timestamps)

        if self.time_zone:
            dates = convert_to_zone(dates, self.time_zone)
        if self.step:
            return resample_mean(name, values, dates, self.step)
        return align_to_grid(name, values, dates, timestamps)

    def _select_columns(self, sheet: Sheet) -> tuple[int, TimeColumns]:
        """Returns the index of the column of values, and the columns of times."""
        numeric_columns = [column for column in sheet.rows if is_majority(is_number(sheet.sample_cells(column)))]
        value_column = None
        if self.column is not None:
            value_column = sheet.find_column("column", self.column)
        elif len(numeric_columns) == 1:
            value_column = numeric_columns[0]

        if self.time_column is False:
            time_columns = TimeColumns()
        elif self.time_column is None:
            time_columns = detect_time_columns(sheet, numeric_columns, value_column, bool(self.date_format))
        else:
            time_columns = select_time_column(sheet, sheet.find_column("time_column", self.time_column))

        candidates = numeric_columns if value_column is None else [value_column]
        candidates = [column for column in candidates if column not in time_columns.indices]
        if len(candidates) != 1:
            choices = ", ".join(repr(sheet.names[column]) for column in candidates or sheet.rows)
            raise UserError(f"{len(candidates)} columns contain numbers. Set Series.column to one of {choices}.")
        return candidates[0], time_columns

    def _parse_values(self, sheet: Sheet, column: int) -> Column:
        """Returns the numbers in a column, without the rows whose value is missing."""
        missing_words = [marker.lower() for marker in self.missing if isinstance(marker, str)]
        missing_numbers = [marker for marker in self.missing if not isinstance(marker, str)]
        cells = sheet.get_cells(column)
        cells = cells[~cells.str.lower().isin(missing_words)]
        values = parse_numbers(cells, self.decimal, sheet.delimiter)
        values = values[~values.isin(missing_numbers)]
        if len(values) < 2:
            raise UserError(f"the column {sheet.names[column]!r} has fewer than two values.")
        return values

    def _align_to_rows(self, sheet: Sheet, values: Column) -> np.ndarray:
        """Returns one value or NaN for each row of a sheet that has no times."""
        if self._requires_dates:
            raise UserError("found no column of dates. Name it in Series.time_column.")
        row_numbers = sheet.rows.index
        row_numbers = row_numbers[(row_numbers >= values.index[0]) & (row_numbers <= values.index[-1])]
        rows_before_blanks = row_numbers[:-1][np.diff(row_numbers) > 1]
        if len(sheet.names) == 1 and len(rows_before_blanks):
            raise UserError(
                f"row {rows_before_blanks[0] + 1} is empty, which may be a missing value. Write NA there, or remove it."
            )
        if self.time_column is not False and _ends_with_total(values.to_numpy()):
            raise UserError(
                f"row {values.index[-1]} is the sum of the others. Remove it if it is their total, "
                "and otherwise set Series.time_column = False."
            )
        return np.asarray(values.reindex(row_numbers))


def _ends_with_total(values: np.ndarray) -> bool:
    """Returns whether the last value is the sum of the others, and too large for that to be a coincidence."""
    others = values[:-1]
    last = values[-1]
    is_outlier = len(others) > 3 and abs(last) > 2 * np.abs(others).max()
    return bool(is_outlier and np.isclose(last, others.sum(), rtol=1e-4))
