"""Every use of gin's private API. Gin has no public way to list its registry, its calls or its constants."""

import math
import tokenize
from collections.abc import Callable
from typing import Any

import gin
from gin import config_parser

type Call = tuple[str, str]  # The scope and the selector.

_PYTHON_SPELLINGS = {"true": "True", "false": "False", "none": "None", "null": "None"}


def list_selectors() -> list[str]:
    """Lists the selector, or full name, of every configurable."""
    return [selector for selector, _ in gin.config._REGISTRY.items()]


def match_selectors(name: str) -> list[str]:
    """Lists the selectors that end in `name`."""
    return list(gin.config._REGISTRY.matching_selectors(name))


def get_wrapped(selector: str) -> Callable[..., Any] | None:
    """Returns the function or class that gin was given under `selector`, or None."""
    if selector not in gin.config._REGISTRY:
        return None
    return gin.config._REGISTRY[selector].wrapped


def is_method(selector: str) -> bool:
    """Returns whether a configurable is a method, whose short name includes its class."""
    return bool(gin.config._REGISTRY[selector].is_method)


def is_constant(name: str) -> bool:
    """Returns whether `%name` was defined by `gin.constant`."""
    return bool(gin.config._CONSTANTS.matching_selectors(name))


def get_recorded_calls() -> dict[Call, dict[str, Any]]:
    """Returns the calls so far, each with the arguments that came from a binding or a default."""
    calls = {}
    for (scope, selector), arguments in gin.config._OPERATIVE_CONFIG.items():
        if selector not in ("gin.macro", "gin.constant"):
            calls[scope, selector] = dict(arguments)
    return calls


class Parser(config_parser.ConfigParser):
    """Gin's parser with `inf` and `nan`, so that the `repr` of every value parses."""

    def find_next_statement_line(self) -> int | None:
        """Returns the line on which the next statement starts, or None inside a block of bindings."""
        if self._statements_queue:
            return None
        self._skip_whitespace_and_comments()
        return int(self.current_token.start[0])

    def _maybe_parse_basic_type(self) -> tuple[bool, Any]:
        token = self.current_token
        if token.string == "-":  # Gin would drop the sign of -%MACRO.
            self._advance()
            _, value = self._maybe_parse_basic_type()
            if type(value) not in (int, float):
                self._raise_syntax_error("Only a number can follow a minus sign.")
            return True, -value
        if token.string in ("inf", "nan"):
            self._advance()
            return True, getattr(math, token.string)
        if token.type == tokenize.NAME and token.string not in ("True", "False", "None"):
            self._raise_syntax_error(_describe_bare_word(token.string))
        return super()._maybe_parse_basic_type()


def _describe_bare_word(word: str) -> str:
    if spelling := _PYTHON_SPELLINGS.get(word.lower()):
        return f"Write {spelling}, not {word}."
    return f"{word} is not a value. Put text in quotes; a macro is %{word} and an object is @{word}()."
