"""Finding out before a download, which may take hours, that a builder would fail after it for lack of a package.

TFDS declares no builder's dependencies, and imports them lazily, so the only evidence is the names in its code.
"""

import importlib.util
import inspect
import types
from typing import Any

from tensorflow_datasets.core.download import resource

from sketchax.errors import UserError

PACKAGE_TITLES = {"apache_beam": "Apache Beam", "tensorflow": "TensorFlow"}

_NAMES_BY_PACKAGE = {"apache_beam": {"beam", "apache_beam"}, "tensorflow": {"tf", "tensorflow", "iter_archive"}}


def check_builder_dependencies(builder_class: Any) -> None:
    """Raises a `UserError` if `builder_class` uses TensorFlow or Apache Beam, and that is not installed."""
    used_names: set[str] = set()
    for base_class in builder_class.__mro__:
        if not base_class.__module__.startswith("tensorflow_datasets.core"):
            for method in filter(inspect.isfunction, vars(base_class).values()):
                _collect_names(method.__code__, method.__globals__, used_names)
    if "download_and_extract" in used_names and _has_archives(builder_class):
        used_names.add("tensorflow")  # TFDS extracts archives with it.
    for package, names in _NAMES_BY_PACKAGE.items():
        if used_names & names and importlib.util.find_spec(package) is None:
            raise UserError(f"its builder needs {PACKAGE_TITLES[package]}")


def _collect_names(code: types.CodeType, module_globals: dict[str, Any], used_names: set[str]) -> None:
    """Adds the names in `code` to `used_names`, with those of its nested functions and its module's helpers."""
    new_names = set(code.co_names) - used_names
    used_names.update(new_names)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            _collect_names(constant, module_globals, used_names)
    for name in new_names:
        helper = module_globals.get(name)
        # `isinstance` would make a lazily imported module load.
        if type(helper) is types.FunctionType and helper.__globals__ is module_globals:
            _collect_names(helper.__code__, module_globals, used_names)


def _has_archives(builder_class: Any) -> bool:
    file_names = [info.filename or url for url, info in (builder_class.url_infos or {}).items()]
    return any(resource.guess_extract_method(name) != resource.ExtractMethod.NO_EXTRACT for name in file_names)
