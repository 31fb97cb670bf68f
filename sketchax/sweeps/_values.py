"""Parses the values of a sweep, from flags or TOML. Each value is stored as its text in gin syntax."""

import ast
import json
import math
import re
from typing import Any, NamedTuple

from sketchax.config.flags import format_binding
from sketchax.errors import UserError, check_choice

type Settings = dict[str, str]  # Maps the name of a macro or a parameter, or "overlay", to a value in gin syntax.

_ASSIGNMENT = re.compile(r"\s*([\w./]+)\s*=\s*(\S.*)", re.DOTALL)
_RANGE_CALL = re.compile(r"(\w+)\s*\((.*)\)", re.DOTALL)
_STRING_OR_CHARACTER = re.compile(r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|.""", re.DOTALL)


class SearchRange(NamedTuple):
    """The distribution of one searched setting.

    Attributes:
        kind: "log", "linear", "int" or "choice".
        values: The two bounds, or the choices.
    """

    kind: str
    values: list[str]


def parse_assignment(text: Any, location: str) -> tuple[str, str]:
    """Splits NAME=VALUE, or raises a `UserError` that starts with `location`."""
    match = _ASSIGNMENT.fullmatch(text) if isinstance(text, str) else None
    if not match:
        raise UserError(f"{location}: Expected NAME=VALUE, not {text!r}.")
    return match[1], match[2].strip()


def to_gin(value: Any) -> str:
    """Formats a TOML or flag value in gin syntax. A string at any depth means what it would after --gin.NAME=."""
    if isinstance(value, list):
        return f"[{', '.join(map(to_gin, value))}]"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key!r}: {to_gin(item)}" for key, item in value.items()) + "}"
    return format_binding("_", str(value).strip() or "''").removeprefix("_ = ")


def to_json(text: str) -> Any:
    """Returns the JSON value of the gin literal `text`, or `text` itself if JSON cannot represent it."""
    try:
        return json.loads(json.dumps(ast.literal_eval(text), allow_nan=False))
    except (ValueError, SyntaxError, TypeError):
        return text


def format_settings(settings: Settings) -> list[str]:
    """Returns NAME=VALUE for each setting, and only the value for an overlay."""
    return [f"{name}={to_json(text)}".removeprefix("overlay=") for name, text in settings.items()]


def parse_value_list(values: Any, location: str) -> list[str]:
    """Parses the values of a grid axis.

    Args:
        values: A TOML array, or text such as "[0.1, word, {'data': 2}, @Adam()]".
        location: The prefix of an error message.

    Returns:
        The distinct values in gin syntax.
    """
    if isinstance(values, str) and values.startswith("[") and values.endswith("]"):
        values = _split_items(values[1:-1], location)
    if not isinstance(values, list) or not values:
        raise UserError(f"{location}: Expected one or more values in brackets, such as [0.03, 0.1], not {values!r}.")
    return list(dict.fromkeys(map(to_gin, values)))


def parse_search_range(value: Any, location: str) -> SearchRange:
    """Parses the range of a searched setting.

    Args:
        value: log(LOW, HIGH), linear(LOW, HIGH), int(LOW, HIGH), choice(A, B) or [A, B].
        location: The prefix of an error message.

    Returns:
        The range.
    """
    if isinstance(value, list) or str(value).startswith("["):
        return SearchRange("choice", parse_value_list(value, location))
    call = _RANGE_CALL.fullmatch(str(value).strip())
    if not call:
        raise UserError(f"{location}: Expected a range such as log(1e-3, 1), linear(0, 1) or int(1, 8), not {value!r}.")
    kind = call[1].lower()
    check_choice(f"{location}: The kind of range", kind, ("log", "linear", "int", "choice"))
    if kind == "choice":
        return SearchRange(kind, parse_value_list(f"[{call[2]}]", location))
    try:
        low, high = map(int if kind == "int" else float, call[2].split(","))
    except ValueError:
        expected = "integers" if kind == "int" else "numbers"
        raise UserError(f"{location}: {value} needs two {expected}.") from None
    if kind == "log" and not 0 < low < high < math.inf:
        raise UserError(f"{location}: {value} needs finite bounds with 0 < low < high.")
    if not -math.inf < low < high < math.inf:
        raise UserError(f"{location}: {value} needs finite bounds with low < high.")
    return SearchRange(kind, [repr(low), repr(high)])


def _split_items(text: str, location: str) -> list[str]:
    """Splits `text` at the commas that lie outside brackets and quotes."""
    unbalanced_error = UserError(f"{location}: Unbalanced bracket or quote in [{text}].")
    items = [""]
    depth = 0
    for token in _STRING_OR_CHARACTER.findall(text):
        if token in ("(", "[", "{"):
            depth += 1
        elif token in (")", "]", "}"):
            depth -= 1
        if depth < 0 or token in ("'", '"'):
            raise unbalanced_error
        if token == "," and depth == 0:
            items.append("")
        else:
            items[-1] += token
    if depth:
        raise unbalanced_error
    return [item for item in items if item.strip()]
