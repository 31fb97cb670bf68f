"""The default corpus: the source code of Python's standard library."""

import os
import re
import sysconfig
from collections.abc import Collection, Iterator
from pathlib import Path

from sketchax.data.sources.listing import Listing
from sketchax.data.sources.parts import PLAIN_TEXT, ResolvedSource
from sketchax.data.sources.plain_text import create_plain_text_parts
from sketchax.data.sources.splits import SplitFiles
from sketchax.errors import UserError
from sketchax.storage import File, expand_home

_SOURCE_NAME = "Python's standard-library source"
_TESTS_AND_GENERATED_TABLES = {
    *("test", "tests", "idle_test", "__pycache__"),
    *("encodings", "pydoc_data", "entities.py", "stringprep.py"),
}
# What builds and installers add beside the modules. `sys.stdlib_module_names` covers only the running version.
_NOT_A_MODULE = re.compile(r"-|^(__p?hello__|_sysconfigdata|_distutils_system_mod|_missing_stdlib_info|sitecustomize)")


def resolve_standard_library(excluded_files: Collection[File] = ()) -> ResolvedSource:
    """Resolves the default corpus.

    Args:
        excluded_files: Files that are read through `eval_source`.

    Returns:
        Plain text, all of it in the training split.
    """
    files: list[File] = [file for file in list_standard_library_files() if file not in excluded_files]
    listing = Listing(_SOURCE_NAME, options={}, files={})
    splits = SplitFiles(listing, {"train": files, "eval": [], "test": []})
    origins = {"train": f"the modules in {_get_library_directory()}"}
    return ResolvedSource(_SOURCE_NAME, PLAIN_TEXT, create_plain_text_parts(splits), origins, listing)


def list_standard_library_files() -> list[Path]:
    """Returns the library's modules in sorted order, without tests and generated tables."""
    files: list[Path] = []
    for path in sorted(_get_library_directory().iterdir()):
        if not _NOT_A_MODULE.search(path.name):
            files.extend(_walk_modules(path))
    return files


def _get_library_directory() -> Path:
    """Returns $SKETCHAX_STDLIB, or else the library of the running Python."""
    configured_path = os.environ.get("SKETCHAX_STDLIB")
    if not configured_path:
        return Path(sysconfig.get_path("stdlib"))
    directory = expand_home(configured_path)
    if not (directory / "os.py").is_file():
        raise UserError(
            f"SKETCHAX_STDLIB must be a directory such as /usr/lib/python3.11. {configured_path} has no os.py."
        )
    return directory


def _walk_modules(path: Path) -> Iterator[Path]:
    if path.name in _TESTS_AND_GENERATED_TABLES:
        return
    if path.suffix == ".py":
        yield path
    elif path.is_dir():
        for child in sorted(path.iterdir()):
            yield from _walk_modules(child)
