"""The gin flags of the command line. This module imports no JAX, so that `--help` is fast."""

import argparse
import dataclasses
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from sketchax.errors import UserError, format_suggestion

PACKAGE_DIRECTORY = Path(__file__).parent.parent
"""The directory that holds the shipped `configs`. It is the last search path."""

_SHORT_PREFIX = "--gin."
_KEYWORDS = {"true": "True", "false": "False", "none": "None", "inf": "inf", "-inf": "-inf", "nan": "nan"}
# Commas count as part of a number, so that 1,000 is a syntax error and not a string.
_NUMBER = re.compile(r"[-+]?\.?\d[\d_.,]*([eE][-+]?\d+)?")
_BRACKET_GLOB = re.compile(r"\[[\w!-]+\].+")
_GIN_VALUE_PREFIXES = "@%([{'\"‘’“”"


@dataclasses.dataclass(frozen=True)
class ConfigArgs:
    """The inputs of a configuration.

    Attributes:
        files: Gin files. A later one overrides an earlier one.
        bindings: Lines of gin, which are applied after the files.
        search_paths: Additional directories for files, includes and imports.
    """

    files: tuple[str, ...] = ()
    bindings: tuple[str, ...] = ()
    search_paths: tuple[str, ...] = ()


def add_config_flags(parser: argparse.ArgumentParser) -> None:
    """Adds the gin flags, which `parse_arguments` reads, to `parser`."""
    group = parser.add_argument_group(
        "configuration",
        "--gin.NAME=VALUE sets a macro or a parameter, as in --gin.STEPS=50 or --gin.SM3.momentum=0. "
        "A path or a word needs no quotes.",
    )
    group.add_argument(
        "--gin_file",
        "--config_file",
        action="append",
        metavar="FILE",
        help="a gin file; repeatable, and a later file overrides an earlier one",
    )
    group.add_argument(
        "--gin_bindings",
        "--config",
        action="append",
        metavar="'A.b=1'",
        help="a line of gin; repeatable, applied after the files",
    )
    group.add_argument(
        "--gin_search_paths", action="append", metavar="A,B", help="more directories for files, includes and imports"
    )


def parse_arguments(parser: argparse.ArgumentParser, argv: Sequence[str]) -> tuple[argparse.Namespace, ConfigArgs]:
    """Parses a command line that may contain `--gin.NAME=VALUE`.

    Args:
        parser: The parser of the command.
        argv: The arguments, without the program's name.

    Returns:
        The parser's own options, and the gin flags.
    """
    expanded_argv = list(_expand_short_bindings(argv, _list_known_flags(parser, argv)))
    options, unexpected = parser.parse_known_args(expanded_argv)
    if unexpected:
        raise UserError(f"Unexpected argument {unexpected[0]!r}.{_suggest_flag(unexpected[0])}")
    files = getattr(options, "gin_file", None) or ()
    bindings = getattr(options, "gin_bindings", None) or ()
    path_lists = getattr(options, "gin_search_paths", None) or ()
    search_paths = [path.strip() for path in ",".join(path_lists).split(",")]
    return options, ConfigArgs(tuple(files), tuple(bindings), tuple(filter(None, search_paths)))


def _suggest_flag(argument: str) -> str:
    if argument.endswith(".gin") and "=" not in argument:
        return f" Did you mean --gin_file={argument}?"
    if "=" in argument.strip("=") and not argument.startswith("-"):
        return f" Did you mean {_SHORT_PREFIX}{argument}?"
    return ""


def format_binding(name: str, value: str) -> str:
    """Converts `--gin.name=value` to gin syntax.

    Args:
        name: A macro or a parameter.
        value: The text after the equals sign. A path or a word is quoted.

    Returns:
        A line of gin.
    """
    value = value.strip()
    if not name or not value:
        example = f"{_SHORT_PREFIX}{name or 'STEPS'}=VALUE"
        raise UserError(f"{_SHORT_PREFIX}{name} needs a name and a value, as in {example}.")
    if value.lower() in _KEYWORDS:
        value = _KEYWORDS[value.lower()]
    elif _NUMBER.fullmatch(value):
        value = value.removeprefix("+")
    elif value.startswith("~/"):
        value = repr(str(Path(value).expanduser()))
    elif value[0] not in _GIN_VALUE_PREFIXES or _BRACKET_GLOB.fullmatch(value):
        value = repr(value)
    return f"{name} = {value}"


def split_binding(name: str) -> tuple[str, str]:
    """Returns the configurable and the parameter of a `name` of the form "scope/Name.parameter"."""
    owner, _, parameter = name.rpartition("/")[2].rpartition(".")
    return owner, parameter


def get_overlay_file(name: str) -> str:
    """Returns the gin file of an overlay, whose `name` is that of a shipped optimizer or of a file."""
    if name.endswith(".gin"):
        return name
    return f"configs/optimizers/{name.lower()}.gin"


def _list_known_flags(parser: argparse.ArgumentParser, argv: Sequence[str]) -> list[str]:
    """Lists the flags of `parser` and of the subcommand that `argv` names, or of all subcommands if it names none."""
    flags: list[str] = []
    for action in parser._actions:
        flags += action.option_strings
        if isinstance(action, argparse._SubParsersAction):
            named_commands = [argument for argument in argv if argument in action.choices]
            for command in named_commands[:1] or action.choices:
                flags += _list_known_flags(action.choices[command], argv)
    return flags


def _expand_short_bindings(argv: Sequence[str], known_flags: list[str]) -> Iterator[str]:
    """Yields `argv` with each `--gin.NAME=VALUE` rewritten as `--gin_bindings`. Rejects unknown flags."""
    accepts_gin = "--gin_bindings" in known_flags
    arguments = iter(argv)
    for argument in arguments:
        flag, equals, value = argument.partition("=")
        if argument == "--":
            yield argument
            yield from arguments
        elif flag.startswith(_SHORT_PREFIX) and accepts_gin:
            if not equals:
                value = next(arguments, "")
                if value.startswith("--"):
                    value = ""
            name = flag.removeprefix(_SHORT_PREFIX).strip()
            yield f"--gin_bindings={format_binding(name, value)}"
        elif flag.startswith("--") and " " not in flag and flag not in known_flags:
            hint = format_suggestion(flag, known_flags)
            if accepts_gin and flag[2:3].isupper():
                hint = f" Did you mean '{_SHORT_PREFIX}{flag[2:]}'?"
            raise UserError(f"Unknown flag {flag}.{hint}")
        else:
            yield argument
