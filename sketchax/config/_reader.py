"""Finds and reads gin files, follows their includes and runs their imports."""

import importlib
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from gin import config_parser

from sketchax.config import _trax
from sketchax.config._syntax import Binding, join_scope, parse_statements
from sketchax.config.flags import PACKAGE_DIRECTORY, ConfigArgs
from sketchax.errors import UserError, format_suggestion

# The operative config records the directory of a user's module, since the run directory is elsewhere.
_IMPORT_COMMENT = "  # found in "


class ConfigReader:
    """Reads the files and the bindings in `args`.

    Attributes:
        bindings: All bindings in order, including those that later ones override.
        imports: Maps each imported module to the line of gin that imports it again.
    """

    def __init__(self, args: ConfigArgs) -> None:
        self.bindings: list[Binding] = []
        self.imports: dict[str, str] = {}
        self._search_paths = [Path(directory).expanduser() for directory in args.search_paths]
        for directory in self._search_paths:
            if not directory.is_dir():
                raise UserError(f"--gin_search_paths: {directory} is not a directory.")
        for name in args.files:
            self._read_file(name, "--gin_file", include_stack=())
        for text in args.bindings:
            self._read_text(text.strip(), lambda _: "--gin_bindings", include_stack=())

    def _read_file(self, name: str, location: str, include_stack: tuple[Path, ...]) -> None:
        try:
            path = _find_gin_file(name, [*self._list_search_paths(include_stack), PACKAGE_DIRECTORY], location)
            text = path.read_text(encoding="utf-8-sig")
        except UnicodeDecodeError:
            raise UserError(f"{location}: {path} is not UTF-8 text. Save it as UTF-8.") from None
        except OSError as error:
            raise UserError(f"{location}: Cannot read {name}: {error.strerror}.") from None
        if any(path.samefile(parent) for parent in include_stack):
            cycle = " -> ".join(map(str, (*include_stack, path)))
            raise UserError(f"{location}: Include cycle: {cycle}.")
        self._read_text(text, lambda line_number: f"{path}:{line_number}", (*include_stack, path))

    def _list_search_paths(self, include_stack: tuple[Path, ...]) -> list[Path]:
        directories = [Path()]
        if include_stack:
            directories.append(include_stack[-1].parent)
        return directories + self._search_paths

    def _read_text(self, text: str, format_location: Callable[[int], str], include_stack: tuple[Path, ...]) -> None:
        """Reads the `text` of the last file in `include_stack`, or of a flag if the stack is empty."""
        for statement in parse_statements(text, format_location):
            location = format_location(statement.location.line_num)
            if isinstance(statement, config_parser.IncludeStatement):
                self._read_file(statement.filename, location, include_stack)
            elif isinstance(statement, config_parser.ImportStatement):
                directories = self._list_search_paths(include_stack)
                _, comment, recorded_directory = statement.location.line_content.partition(_IMPORT_COMMENT)
                if comment:
                    directories.append(Path(recorded_directory.strip()))
                self.imports[statement.module] = _import_module(statement.module, directories, location)
            elif isinstance(statement, config_parser.BindingStatement):
                self.bindings.append(_create_binding(statement, location, include_stack))


def _create_binding(
    statement: config_parser.BindingStatement, location: str, include_stack: tuple[Path, ...]
) -> Binding:
    scope, name, parameter, value, _ = statement
    file = None
    if include_stack:
        file = include_stack[-1]
    else:
        location = f"--gin.{join_scope(scope, name)}.{parameter}".rstrip(".")
    if not parameter:
        return Binding("", join_scope(scope, name), "", value, location, file)
    return Binding(scope, name, parameter, value, location, file)


def _find_gin_file(name: str, directories: Sequence[Path], location: str) -> Path:
    requested = Path(name).expanduser()
    for directory in directories:
        path = directory / requested
        if path.exists() and not path.is_dir():
            return path
    raise UserError(f"{location}: No gin file {name!r}.{_suggest_gin_file(requested, directories)}")


def _suggest_gin_file(requested: Path, directories: Sequence[Path]) -> str:
    """Returns a hint that names the file with the most similar stem, or ""."""
    candidates = []
    for directory in directories:
        candidates += [requested.parent / file.name for file in (directory / requested.parent).glob("*.gin")]
    candidates += [file.relative_to(PACKAGE_DIRECTORY) for file in PACKAGE_DIRECTORY.glob("configs/**/*.gin")]
    by_stem = {candidate.stem: str(candidate) for candidate in reversed(candidates)}
    hint = format_suggestion(requested.stem, by_stem)
    for stem, candidate in by_stem.items():
        if repr(stem) in hint:
            return f" Did you mean {candidate!r}?"
    return ""


def _import_module(module: str, directories: Sequence[Path], location: str) -> str:
    """Imports `module` with `directories` ahead of `sys.path`. Returns the line of gin that imports it again."""
    if module.startswith("__gin__"):
        raise UserError(f"{location}: Dynamic registration is not supported. Use @gin.configurable.")
    if _trax.is_module(module):
        raise UserError(f"{location}: Cannot import {module}.{_trax.HINT}")
    roots = [str(directory.resolve()) for directory in directories]
    sys.path[:0] = roots
    importlib.invalidate_caches()
    try:
        file = getattr(importlib.import_module(module), "__file__", None)
    except ModuleNotFoundError as error:
        hint = ""
        if error.name == module:
            hint = format_suggestion(
                module, [path.stem for directory in directories for path in directory.glob("*.py")]
            )
        raise UserError(f"{location}: Cannot import {module}: {error}.{hint}") from None
    finally:
        for root in roots:
            sys.path.remove(root)

    top_level = module.partition(".")[0]
    if file and top_level != PACKAGE_DIRECTORY.name:
        for root in roots:
            if Path(file) == Path(root, f"{top_level}.py") or Path(file).is_relative_to(Path(root, top_level)):
                return f"import {module}{_IMPORT_COMMENT}{root}"
    return f"import {module}"
