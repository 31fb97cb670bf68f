"""Finding the table of data among the rows of a CSV file, without its titles, comments, notes and totals."""

from collections import Counter
from typing import Any, NamedTuple

import numpy as np

from sketchax.data.sources.formats.csv_rows import CsvTable
from sketchax.errors import UserError, format_suggestion
from sketchax.timeseries.cells import MISSING_MARKERS, Column, is_missing, is_number, reject_cells
from sketchax.timeseries.dates import is_date

Rows = Any  # A pandas.DataFrame of text. Its columns count from 0, and its index is each row's number in the file.

SAMPLE_ROW_COUNT = 500  # The layout of a file is inferred from this many rows.

_COMMENT_PATTERN = r"#[#\s]|#$"
_SUMMARY_PATTERN = (
    r"\W*(?:(?:grand|sub)\W*)?(?:totals?|totale|sum|summe|gesamt\w*|insgesamt|overall|average|avg|mean|median|"
    r"mittelwert|moyenne|min(?:imum)?|max(?:imum)?|count|std)\b.*"
)
_NO_DATA_MESSAGE = "found no rows of numbers. The delimiter must be a comma, a semicolon, a tab or a vertical bar."


class Sheet(NamedTuple):
    """The data rows of a CSV file, and the names of their columns.

    Attributes:
        delimiter: The file's delimiter.
        names: Each column's header, or its number from 1 if there is no header.
        aliases: For each column, its case-folded cells in all the rows above the data, as in a stacked header.
        rows: The cells.
    """

    delimiter: str
    names: list[str]
    aliases: list[set[str]]
    rows: Rows

    def find_column(self, parameter: str, requested: str | int) -> int:
        """Looks up a column by its name, else by an alias, else by its number from 1.

        Args:
            parameter: The parameter of `Series` that names the column, for the error message.
            requested: Its value.

        Returns:
            The column's index.
        """
        key = str(requested).strip().casefold()
        by_name = [column for column, name in enumerate(self.names) if name.casefold() == key]
        by_alias = [column for column, aliases in enumerate(self.aliases) if key in aliases]
        by_number = [column for column in self.rows if key == str(column + 1)]
        matches = by_name or by_alias or by_number
        if len(matches) != 1:
            choices = ", ".join(map(repr, self.names))
            raise UserError(
                f"Series.{parameter} must name exactly one of {choices}, or be its number from 1, not {requested!r}."
                f"{format_suggestion(key, self.names)}"
            )
        return matches[0]

    def get_cells(self, column: int) -> Column:
        """Returns the cells of a column that are not missing."""
        cells = self.rows[column]
        return cells[~is_missing(cells)]

    def sample_cells(self, column: int) -> Column:
        """Returns the first `SAMPLE_ROW_COUNT` of `get_cells(column)`."""
        return self.get_cells(column)[:SAMPLE_ROW_COUNT]


def create_sheet(table: CsvTable) -> Sheet:
    """Finds the header and the data rows of a CSV file.

    Args:
        table: All the rows of the file.

    Returns:
        The data rows, without the columns that are empty.
    """
    all_rows = _create_rows(table.rows)
    heading_indices, header_index = _find_heading_rows(all_rows)
    heading_rows = all_rows.iloc[heading_indices]
    data_start = max(heading_indices, default=-1) + 1
    data_rows = all_rows[data_start : len(all_rows) - _count_trailing_notes(all_rows)]

    if header_index is None:
        columns = [column for column in data_rows if (data_rows[column] != "").any()]
        names = _number_columns(columns)
    else:
        header = all_rows.iloc[header_index]
        columns = [column for column in data_rows if header[column] or (data_rows[column] != "").any()]
        names = _name_columns(columns, header, heading_rows, data_rows)
    aliases = [set(heading_rows[column].str.casefold()) - {""} for column in columns]
    data_rows = data_rows[columns].set_axis(range(len(columns)), axis=1)
    return Sheet(table.delimiter, names, aliases, _drop_summary_rows(data_rows))


def _create_rows(ragged_rows: list[list[str]]) -> Rows:
    """Pads the rows to one width, and drops the empty rows and the comments."""
    import pandas as pd

    if not any(ragged_rows):
        raise UserError(_NO_DATA_MESSAGE)
    width = max(map(len, ragged_rows))
    padded_cell_count = width * len(ragged_rows)
    if padded_cell_count > 10**6:
        character_count = sum(len(row) + sum(map(len, row)) for row in ragged_rows) + len(ragged_rows)
        if padded_cell_count > 10 * character_count + 10**6:
            raise UserError(f"one row has {width:,} cells, far more than the others.")
    columns = {index: [row[index] if index < len(row) else "" for row in ragged_rows] for index in range(width)}
    rows = pd.DataFrame(columns, index=range(1, len(ragged_rows) + 1), dtype=str)
    is_empty = (rows == "").all(axis=1)
    is_comment = rows[0].str.match(_COMMENT_PATTERN)
    return rows[~is_empty & ~is_comment]


def _find_data_cells(rows: Rows) -> np.ndarray:
    """Returns a (rows, columns) mask of the cells that are numbers or dates."""
    return np.stack([is_number(rows[column]) | is_date(rows[column]) for column in rows], 1)


def _find_heading_rows(rows: Rows) -> tuple[list[int], int | None]:
    """Returns the indices of the titles and headers above the data, and that of the header, or None."""
    sample = rows[:SAMPLE_ROW_COUNT]
    data_masks = [tuple(mask) for mask in _find_data_cells(sample)]
    mask_counts = Counter(mask for mask in data_masks if any(mask))
    if not mask_counts:
        raise UserError(_NO_DATA_MESSAGE)
    typical_mask, _ = mask_counts.most_common(1)[0]
    first_typical_index = data_masks.index(typical_mask)
    is_all_missing = sample.apply(is_missing).all(axis=1).to_numpy()
    indices = [
        index for index in range(first_typical_index) if not any(data_masks[index]) and not is_all_missing[index]
    ]
    if not indices:
        if _has_numeric_header(rows, is_first_column_data=typical_mask[0]):
            return [0], 0
        _check_leading_zero(rows)
        return [], None
    # The header is the last of those rows that is as wide as the data, or else the last of the widest.
    cell_counts = (sample != "").sum(axis=1).to_numpy()
    capped_counts = np.minimum(cell_counts, cell_counts[first_typical_index])
    return indices, max(reversed(indices), key=lambda index: capped_counts[index])


def _has_numeric_header(rows: Rows, is_first_column_data: bool) -> bool:
    """Returns whether a first row with numbers is a header: "date,2020", or ",0" as pandas writes a Series."""
    first_cell, *other_cells = rows.iloc[0]
    if not first_cell:
        has_index_column = any(rows[0][1:2])
        return has_index_column and other_cells == [str(index) for index in range(len(other_cells))]
    is_name = first_cell.lower() not in MISSING_MARKERS and not any(map(str.isdigit, first_cell))
    return is_first_column_data and is_name


def _check_leading_zero(rows: Rows) -> None:
    """Raises `UserError` for one column of decimals below a "0", which may be pandas' default column name."""
    if len(rows.columns) == 1 and rows.iloc[0, 0] == "0" and rows[0][1:].str.contains(".", regex=False).all():
        raise UserError("the first 0 may be a value, or the header that pandas writes. Write 0.0 or a name there.")


def _count_trailing_notes(rows: Rows) -> int:
    """Returns the number of rows at the end that contain no number and no date."""
    has_data = _find_data_cells(rows[-SAMPLE_ROW_COUNT:]).any(1)
    return int(np.flip(has_data).argmax())


def _name_columns(columns: list[int], header: Column, heading_rows: Rows, data_rows: Rows) -> list[str]:
    """Returns the name of each of `columns`. `header` is one of `heading_rows`."""
    last_named_column = max(np.flatnonzero(header != ""))
    unnamed_columns = [column for column in columns if column > last_named_column]
    if unnamed_columns:
        # Above dates and values, a row of one cell is a title. Otherwise the extra column may be a split number.
        has_single_cells = (heading_rows != "").sum(axis=1).max() == 1
        is_title = has_single_cells and len(columns) <= 2 and is_date(data_rows[columns[0]][:SAMPLE_ROW_COUNT]).any()
        if not is_title:
            cells = data_rows[unnamed_columns[0]]
            reject_cells(cells, cells != "", "has no column in the header. Quote the numbers that contain a comma.")
        return _number_columns(columns)
    names = [header[column] for column in columns]
    is_last_heading_row = header.name == heading_rows.index[-1]
    if is_last_heading_row and len(set(names)) == len(names):
        return names
    return _join_stacked_header(heading_rows[columns])


def _number_columns(columns: list[int]) -> list[str]:
    return [str(column + 1) for column in columns]


def _join_stacked_header(heading_rows: Rows) -> list[str]:
    """Joins each column's header cells. pandas writes the first column's name on a last row of its own."""
    first_cells, *other_columns = ([cell for cell in heading_rows[column] if cell] for column in heading_rows)
    first_name = first_cells[-1] if first_cells else ""
    return [first_name, *(" ".join(cells) for cells in other_columns)]


def _drop_summary_rows(rows: Rows) -> Rows:
    """Drops rows such as "Total" at both ends. A label that half of the rows have is a category instead."""
    for direction in (1, -1):
        end_rows = rows[::direction][:SAMPLE_ROW_COUNT]
        is_label = end_rows.apply(lambda cells: cells.str.fullmatch(_SUMMARY_PATTERN, case=False))
        is_summary = is_label.loc[:, is_label.mean() < 0.5].any(axis=1)
        rows = rows.drop(end_rows.index[is_summary.cummin()])
    return rows
