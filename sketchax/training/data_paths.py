"""The data paths in a stored run's config, of which the relative ones start at the run's launch directory."""

import ast
import contextlib
import glob
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from sketchax.config import BuiltConfig
from sketchax.data.sources.listing import parse_source
from sketchax.training.bindings import is_path_binding


def list_data_paths(built: BuiltConfig[Any]) -> list[str]:
    """Returns the files, directories and patterns that the config `built` names as its data."""
    paths: list[str] = []
    for value in _parse_path_bindings(built).values():
        _map_sources(lambda source: paths.append(parse_source(source)[0]), value)
    return paths


def format_absolute_bindings(built: BuiltConfig[Any], directory: Path) -> str:
    """Makes a config's relative data paths absolute.

    Args:
        built: The config.
        directory: Where the paths start. A path that does not exist there stays relative.

    Returns:
        Lines of gin to append to the config. They set the macro behind a parameter if there is one, so that a flag
        can still override it.
    """
    lines = []
    for name, value in _parse_path_bindings(built).items():
        absolute_value = _map_sources(lambda source: _make_absolute(source, directory), value)
        if absolute_value != value:
            macro = re.search(rf"^{re.escape(name)} = %(\S+)$", built.text, re.MULTILINE)
            lines.append(f"\n{macro[1] if macro else name} = {absolute_value!r}")
    return "".join(lines)


def _make_absolute(source: str, directory: Path) -> str:
    path = parse_source(source)[0]
    if not path or Path(path).is_absolute():
        return source
    if os.path.exists(directory / path):  # noqa: PTH110 - Path.exists raises in a directory that may not be read
        return f"{directory}/{source}"
    if next(glob.iglob(path, root_dir=directory, recursive=True), None):  # noqa: PTH207
        return f"{glob.escape(str(directory))}/{source}"
    return source


def _parse_path_bindings(built: BuiltConfig[Any]) -> dict[str, Any]:
    values = {}
    for name in filter(is_path_binding, built.bindings):
        with contextlib.suppress(ValueError, SyntaxError):  # A reference to a configurable is not a path.
            values[name] = ast.literal_eval(built.bindings[name])
    return values


def _map_sources(function: Callable[[str], Any], value: Any) -> Any:
    """Applies `function` to a source, to each source in a list, or to the keys of a mixture."""
    if isinstance(value, dict):
        return {_map_sources(function, source): weight for source, weight in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(_map_sources(function, source) for source in value)
    if isinstance(value, str):
        return function(value)
    return value
