"""Collects the Python source behind a config: the user's modules, and the modules of Sketchax that it uses.

Imports are found in the syntax tree and not in `sys.modules`. The result therefore includes imports inside functions,
and does not depend on which other configs the process has built.
"""

import ast
import dataclasses
import functools
import hashlib
import importlib.util
import pkgutil
import sys
import sysconfig
from collections.abc import Collection, Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import Any, NamedTuple

from sketchax.config._build import BuiltConfig

_PACKAGE = "sketchax"
# These packages of Sketchax compute no part of a run's result.
_INFRASTRUCTURE = {"checkpoint", "cli", "config", "errors", "hosts", "jobs", "report", "storage", "sweeps"}
_INSTALL_DIRECTORIES = {"site-packages", "dist-packages"}
_IMPORT_FUNCTIONS = {"import_module", "__import__"}


@dataclasses.dataclass(frozen=True)
class SourceFile:
    """A module's source.

    Attributes:
        module: The module's dotted name.
        content: The file's bytes.
        digest: A hash of its code that ignores comments, docstrings and formatting.
    """

    module: str
    content: bytes
    digest: str


class _Import(NamedTuple):
    """`from module import name`, where `module` may be relative. `name` is empty for `import module`."""

    module: str
    name: str = ""
    is_dynamic: bool = False  # The import may load any module in the package `module`.


class _ParsedSource(NamedTuple):
    """The `digest` of a file's code, its `imports` at any depth, and whether it defines a function or a class."""

    digest: str
    imports: list[_Import]
    has_definitions: bool


# The content of each imported file when it was first read, with the spec of that import. A reload replaces the spec.
_IMPORTED_CONTENT: dict[str, tuple[ModuleSpec | None, bytes]] = {}


def collect_sources(built: BuiltConfig[Any]) -> dict[str, SourceFile]:
    """Reads the modules that a config imports or takes configurables from, and all that those import.

    The standard library and installed packages are left out, except a package that the config imports and takes a
    configurable from. A module that this process has imported keeps the content that the first call found.

    Args:
        built: The config.

    Returns:
        The files by import path, such as "rules/lion.py", in sorted order.
    """
    user_packages = set(map(_get_top_level, built.imports)) & set(map(_get_top_level, built.defining_modules))
    pending = [_Import(module) for module in (*built.imports, *built.defining_modules)]
    visited = set()
    files = {}
    while pending:
        target = pending.pop()
        if target in visited:
            continue
        visited.add(target)
        if not _is_tracked(target.module, user_packages):
            continue
        spec = _find_spec(target.module)
        if spec is None:
            continue
        pending += _list_related_imports(target, spec)
        if not (spec.origin or "").endswith(".py"):
            continue
        content = _read_module(target.module, spec)
        parsed = _parse_source(content)
        imports = [absolute for statement in parsed.imports for absolute in _resolve_import(statement, spec)]
        is_package = spec.submodule_search_locations is not None
        if is_package and _get_top_level(target.module) == _PACKAGE and not parsed.has_definitions:
            # It only re-exports. Following only the imported name keeps adam.py out of an SM3 run's source.
            pending += [statement for statement in imports if target.name and target.name in (statement.name, "*")]
            continue
        path = target.module.replace(".", "/") + ("/__init__.py" if is_package else ".py")
        files[path] = SourceFile(target.module, content, parsed.digest)
        pending += imports
    return dict(sorted(files.items()))


def _get_top_level(module: str) -> str:
    return module.partition(".")[0]


def _is_tracked(module: str, user_packages: Collection[str]) -> bool:
    """Returns whether a module is the user's, or a part of Sketchax that can affect a run's result."""
    top_level, _, submodule = module.partition(".")
    if top_level == _PACKAGE:
        return _get_top_level(submodule) not in _INFRASTRUCTURE
    if (spec := _find_spec(top_level)) is None:
        return False
    locations = [spec.origin] if spec.has_location else list(spec.submodule_search_locations or ())
    return any(top_level in user_packages or not _is_installed(Path(str(path))) for path in locations)


def _is_installed(path: Path) -> bool:
    return not _INSTALL_DIRECTORIES.isdisjoint(path.parts) or path.is_relative_to(sysconfig.get_path("stdlib"))


def _find_spec(module: str) -> ModuleSpec | None:
    """Locates a module without importing it or its package."""
    if (imported := sys.modules.get(module)) is not None:
        if (spec := getattr(imported, "__spec__", None)) is not None:
            return spec
        script = getattr(imported, "__file__", None)
        return importlib.util.spec_from_file_location(module, script) if script else None
    package = module.rpartition(".")[0]
    if not package:
        return importlib.util.find_spec(module)
    parent = _find_spec(package)
    if parent is None or parent.submodule_search_locations is None:
        return None
    # By its last component, since the finder looks up the parent of a dotted namespace package in `sys.modules`.
    spec = PathFinder.find_spec(module.rpartition(".")[2], list(parent.submodule_search_locations))
    if spec is None:
        return None
    if spec.origin:
        return importlib.util.spec_from_file_location(module, spec.origin)
    namespace = ModuleSpec(module, None, is_package=True)
    namespace.submodule_search_locations = list(spec.submodule_search_locations or ())
    return namespace


def _list_related_imports(target: _Import, spec: ModuleSpec) -> Iterator[_Import]:
    """Yields the parent package of `target`, and the submodules that it may load."""
    if package := target.module.rpartition(".")[0]:
        yield _Import(package)
    if target.is_dynamic:
        for submodule in pkgutil.iter_modules(spec.submodule_search_locations or []):
            yield _Import(f"{target.module}.{submodule.name}")
    elif target.name and spec.submodule_search_locations is not None:
        yield _Import(f"{target.module}.{target.name}")


def _resolve_import(statement: _Import, importer: ModuleSpec) -> list[_Import]:
    """Makes an import absolute. A dynamic import of no known package stands for every module beside `importer`."""
    if not statement.is_dynamic and not statement.module.startswith("."):
        return [statement]
    if statement.is_dynamic and _get_top_level(importer.name) == _PACKAGE:
        return []
    if statement.module.startswith(".") and not importer.parent:
        if not statement.is_dynamic:
            return []
        siblings = pkgutil.iter_modules([str(Path(str(importer.origin)).parent)])
        return [_Import(sibling.name) for sibling in siblings]
    try:
        return [statement._replace(module=importlib.util.resolve_name(statement.module, importer.parent))]
    except ImportError:  # It points above the top-level package, so it cannot have run.
        return []


def _read_module(module: str, spec: ModuleSpec) -> bytes:
    """Returns the file's content. An edit after the import does not change what this process executes."""
    path = str(spec.origin)
    imported = sys.modules.get(module)
    import_spec = getattr(imported, "__spec__", None)
    cached_spec, content = _IMPORTED_CONTENT.get(path, (None, None))
    was_reloaded = cached_spec is not None and cached_spec is not import_spec
    if content is None or imported is None or was_reloaded:
        try:
            content = Path(path).read_bytes()
        except OSError:  # It is in an archive, or was deleted after its import.
            content = b""
    _IMPORTED_CONTENT[path] = (import_spec, content)
    return content


@functools.cache
def _parse_source(content: bytes) -> _ParsedSource:
    try:
        tree = ast.parse(content)
    except (SyntaxError, ValueError):  # Only a module that has not been imported can be invalid.
        return _ParsedSource(_hash_bytes(content), [], has_definitions=True)
    nodes = list(ast.walk(tree))
    imports = _list_attribute_imports(nodes)
    for node in nodes:
        if isinstance(node, ast.Import):
            imports += [_Import(alias.name) for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            module = "." * node.level + (node.module or "")
            imports += [_Import(module, alias.name) for alias in node.names]
        elif isinstance(node, ast.Call) and node.args and _get_function_name(node) in _IMPORT_FUNCTIONS:
            imports.append(_parse_import_call(node.args[0]))
        elif isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
            node.body = [statement for statement in node.body if not _is_docstring(statement)]
    digest = _hash_bytes(ast.unparse(tree).encode())
    has_definitions = any(isinstance(node, ast.ClassDef | ast.FunctionDef) for node in tree.body)
    return _ParsedSource(digest, list(dict.fromkeys(imports)), has_definitions)


def _list_attribute_imports(nodes: Sequence[ast.AST]) -> list[_Import]:
    """Treats each attribute of a Sketchax module, as in `optimizers.SM3`, as an import of that name."""
    full_names = {}  # By the name that an import binds.
    for node in nodes:
        if isinstance(node, ast.Import):
            for alias in node.names:
                if alias.asname:
                    full_names[alias.asname] = alias.name
                else:
                    full_names[_get_top_level(alias.name)] = _get_top_level(alias.name)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            for alias in node.names:
                full_names[alias.asname or alias.name] = f"{node.module}.{alias.name}"

    def resolve_name(node: ast.expr) -> str:
        if isinstance(node, ast.Attribute):
            return f"{resolve_name(node.value)}.{node.attr}"
        return full_names.get(node.id, "") if isinstance(node, ast.Name) else ""

    imports = [_Import(resolve_name(node.value), node.attr) for node in nodes if isinstance(node, ast.Attribute)]
    return [statement for statement in imports if _get_top_level(statement.module) == _PACKAGE]


def _get_function_name(call: ast.Call) -> str | None:
    return getattr(call.func, "attr", None) or getattr(call.func, "id", None)


def _parse_import_call(argument: ast.expr) -> _Import:
    """Returns what `import_module(argument)` may load: one module, or any in the package that an f-string names."""
    if isinstance(argument, ast.Constant):
        return _Import(str(argument.value))
    package = ""
    if isinstance(argument, ast.JoinedStr) and argument.values and isinstance(argument.values[0], ast.Constant):
        package = str(argument.values[0].value).rpartition(".")[0]
    return _Import(package or ".", is_dynamic=True)


def _is_docstring(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)


def _hash_bytes(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
