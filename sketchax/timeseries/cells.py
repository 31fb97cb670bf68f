"""Parsing a column of text cells as numbers. An ambiguous cell is an error."""

from typing import Any

import numpy as np

from sketchax.errors import UserError

Column = Any  # A pandas.Series whose index is each row's number in the file. pandas is optional.

MISSING_MARKERS = ("", "na", "n/a", "#n/a", "nan", "null", "none", "-", "--", ".", "?")
_IGNORED_CHARACTERS = "[\\s\u00a0\u202f'’$€£%]"


def reject_cells(cells: Column, is_invalid: Any, problem: str) -> None:
    """Raises `UserError` for the first invalid cell, if there is one.

    Args:
        cells: Text cells.
        is_invalid: A mask over `cells`.
        problem: The message's predicate, which follows the cell's row number and text.
    """
    if is_invalid.any():
        row_number = cells.index[is_invalid][0]
        text = cells[is_invalid].iloc[0]
        raise UserError(f"row {row_number}: {text[:40]!r} {problem}")


def is_majority(mask: Column) -> bool:
    """Returns whether more than half of the entries of `mask` are True."""
    return bool(mask.sum() > len(mask) / 2)


def is_missing(cells: Column) -> Column:
    """Returns a mask of the cells that are empty or that mark a missing value."""
    return cells.str.lower().isin(MISSING_MARKERS)


def is_number(cells: Column) -> Column:
    """Returns a mask of the cells that are numbers, with either decimal mark."""
    return _parse_with_mark(cells, ".").notna() | _parse_with_mark(cells, ",").notna()


def are_integers(cells: Column) -> bool:
    """Returns whether every cell is an integer that fits in int64."""
    return bool(cells.str.fullmatch(r"-?[0-9]{1,18}").all())


def parse_numbers(cells: Column, decimal: str | None, delimiter: str) -> Column:
    """Parses every cell as a number.

    Args:
        cells: Text cells, none of which is missing.
        decimal: The decimal mark, "." or ",". If None, the cells must be unambiguous.
        delimiter: The file's delimiter.

    Returns:
        The numbers, as floats.
    """
    if decimal is not None:
        marks = [decimal]
    elif delimiter == "," and not cells.str.contains(",").any():
        marks = ["."]
    else:
        marks = [".", ","]
    candidates = [_parse_with_mark(cells, mark) for mark in marks]
    numbers = max(candidates, key=lambda candidate: candidate.count())
    reject_cells(
        cells, ~np.isfinite(numbers), "is not a number. If it marks a missing value, add it to Series.missing."
    )
    if all(candidate.count() == len(cells) for candidate in candidates):
        problem = "may have a decimal mark or a thousands separator. Set Series.decimal to '.' or ','."
        reject_cells(cells, candidates[0] != candidates[-1], problem)
    return numbers


def _parse_with_mark(cells: Column, decimal: str) -> Column:
    """Parses with one decimal mark, and the other as the thousands separator. A cell that does not parse is NaN."""
    thousands = "," if decimal == "." else "."
    integer_pattern = rf"(?:[0-9]+|[1-9][0-9]{{0,2}}(?:[{thousands}][0-9]{{3}})+)"
    mantissa_pattern = rf"(?:{integer_pattern}(?:[{decimal}][0-9]*)?|[{decimal}][0-9]+)"
    cells = cells.str.replace(_IGNORED_CHARACTERS, "", regex=True).str.replace("−", "-")
    is_valid = cells.str.fullmatch(rf"[+-]?{mantissa_pattern}(?:[eE][+-]?[0-9]+)?")
    return cells.where(is_valid).str.replace(thousands, "").str.replace(decimal, ".").astype(float)
