"""The syntax of gin: bindings, references, macros and scopes, and their parser. No name is resolved here."""

import dataclasses
import re
import tokenize
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from gin import config_parser

from sketchax.config import _gin
from sketchax.config.flags import PACKAGE_DIRECTORY
from sketchax.errors import UserError

type Key = tuple[str, str, str]  # The scope, the configurable and the parameter.

_STRING_OR_COMMENT = re.compile(r"""'(\\.|[^'\\])*'|"(\\.|[^"\\])*"|#.*""")


@dataclasses.dataclass(frozen=True)
class Reference:
    """`@scope/name`, or `@scope/name()` if `is_called`."""

    scope: str
    name: str
    is_called: bool

    def __repr__(self) -> str:
        parentheses = "()" if self.is_called else ""
        return f"@{join_scope(self.scope, self.name)}{parentheses}"


@dataclasses.dataclass(frozen=True)
class Macro:
    """`%name`."""

    name: str

    def __repr__(self) -> str:
        return f"%{self.name}"


@dataclasses.dataclass(frozen=True)
class Binding:
    """`scope/name.parameter = value`. A macro has no scope and no parameter.

    Attributes:
        location: The file and line, or the flag, for error messages.
        file: The file that holds it, or None for a flag.
        inherited_from: The key of the base class's binding, if this is a copy of one.
    """

    scope: str
    name: str
    parameter: str
    value: Any
    location: str
    file: Path | None
    inherited_from: Key | None = None

    @property
    def key(self) -> Key:
        return self.scope, self.name, self.parameter

    @property
    def is_macro(self) -> bool:
        return not self.parameter

    @property
    def is_shipped(self) -> bool:
        """Whether it is in one of the package's own configs."""
        return self.file is not None and self.file.resolve().is_relative_to(PACKAGE_DIRECTORY.resolve() / "configs")


def join_scope(scope: str, name: str) -> str:
    """Returns "scope/name", or `name` if `scope` is empty."""
    return f"{scope}/{name}" if scope else name


def list_scopes(scope: str) -> list[str]:
    """Lists the scopes whose bindings apply in `scope`, from the innermost to the empty scope."""
    parts = scope.split("/") if scope else []
    return ["/".join(parts[:length]) for length in range(len(parts), -1, -1)]


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """Applies `function` to everything inside the lists, tuples and dicts of `value`, dict keys included."""
    if type(value) is dict:
        return {map_leaves(function, key): map_leaves(function, item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map_leaves(function, item) for item in value)
    return function(value)


def _list_leaves(value: Any) -> list[Any]:
    leaves: list[Any] = []
    map_leaves(leaves.append, value)
    return leaves


def list_macros(value: object) -> list[str]:
    """Lists the names of the macros in `value`, without the constants that Python code defined."""
    names = [leaf.name for leaf in _list_leaves(value) if isinstance(leaf, Macro)]
    return [name for name in names if not _gin.is_constant(name)]


def list_references(value: object) -> list[Reference]:
    """Lists the references in `value`."""
    return [leaf for leaf in _list_leaves(value) if isinstance(leaf, Reference)]


class _ParserDelegate(config_parser.ParserDelegate):
    def configurable_reference(self, name: str, evaluate: bool) -> Reference:
        scope, _, name = name.rpartition("/")
        return Reference(scope, name, evaluate)

    def macro(self, name: str) -> Macro:
        return Macro(name)


def parse_statements(text: str, format_location: Callable[[int], str]) -> Iterator[Any]:
    """Parses gin text.

    Args:
        text: The content of a file or a flag.
        format_location: Returns the prefix of an error message for a line number.

    Yields:
        Gin's include, import and binding statements.
    """
    start_line = 1
    try:
        parser = _gin.Parser(text + "\n", _ParserDelegate())
        while True:
            start_line = parser.find_next_statement_line() or start_line
            statement = parser.parse_statement()
            if statement is None:
                return
            yield statement
    except SyntaxError as error:
        error_line = error.lineno or start_line
        cause = error.msg
    except tokenize.TokenError as error:
        cause, (error_line, _) = error.args
        if "EOF" in cause:
            error_line = start_line
            cause = "A bracket or a quote is not closed."
    except TypeError:
        error_line = start_line
        cause = "A list or a dict cannot be the key of a dict."
    lines = text.split("\n")
    line = lines[min(error_line, len(lines)) - 1].strip()
    message = f"{format_location(error_line)}: {_describe_syntax_error(cause, line)}"
    if start_line < error_line:
        message += f" The statement starts on line {start_line}."
    raise UserError(f"{message}\n  {line}")


def _describe_syntax_error(cause: str, line: str) -> str:
    """Returns a more specific message than the parser's `cause`, where `line` allows one."""
    code = _STRING_OR_COMMENT.sub("", line)
    if re.search("[‘’“”„]", code):
        return "Use plain quotes (' or \"), not typographic ones."
    if re.search("['\"]", code):
        return "A quote is not closed."
    if non_ascii := re.search(r"[^\t -~]", code):
        return f"Unexpected character {non_ascii[0]!r} (U+{ord(non_ascii[0]):04X})."
    if re.match(r"include\s+[^\s'\"=]", line):
        return "Put the file's name in quotes."
    if cause.startswith("Expected ')'"):
        return "A reference takes no arguments. Set each on a line of its own: Name.parameter = value."
    if cause.startswith(("Expected newline", "Unable to parse value")):
        return "Expected one value: a number, quoted text, a list, a dict, %MACRO or @Name()."
    if cause.startswith(("Couldn't parse statement", "Unexpected token", "Expected indentation")):
        return "Expected NAME = value, Name.parameter = value, include 'file' or import module."
    return cause.splitlines()[0]
