"""The files and directories that a path or a glob refers to, behind one interface for walking them."""

import abc
import collections
import functools
import glob
import re
from collections.abc import Collection, Mapping
from pathlib import Path, PurePath, PurePosixPath

from sketchax.errors import UserError
from sketchax.storage import _gcs
from sketchax.storage._directories import resolve_run_directory
from sketchax.storage._errors import wrap_storage_errors
from sketchax.storage._files import File, RemoteFile, wrap_read_errors
from sketchax.storage._paths import GCS_PREFIX, expand_home, is_remote


class FileTree(abc.ABC):
    """A read-only view of what a pattern matches. Its methods take only paths that the same tree has returned.

    Attributes:
        pattern: The file, directory or glob.
        root: The directory that files are named from: `pattern` itself, a file's parent, or a glob's fixed prefix.
        matches: The sorted files and directories that match. A wildcard does not match a hidden name.
        retains_lock_files: Whether the lock file of `lock_directory` remains after it is released.
    """

    pattern: PurePath
    root: PurePath
    matches: list[PurePath]
    retains_lock_files: bool

    @abc.abstractmethod
    def is_file(self, path: PurePath) -> bool:
        """Returns whether `path` is a file, or else a directory. Any other type raises a `UserError`."""

    @abc.abstractmethod
    def list_names(self, directory: PurePath) -> Collection[str]:
        """Returns the names in `directory`."""

    @abc.abstractmethod
    def has_grandchild(self, directory: PurePath, name: str) -> bool:
        """Returns whether a subdirectory of `directory` contains `name`."""

    @abc.abstractmethod
    def resolve_directory(self, directory: PurePath) -> PurePath:
        """Returns `directory` with its symbolic links resolved."""

    @abc.abstractmethod
    def get_files(self, paths: Mapping[str, PurePath]) -> dict[str, File]:
        """Returns the `File` for each of `paths`, under the same key."""


def open_file_tree(pattern: str) -> FileTree:
    """Finds the matches of a pattern.

    Args:
        pattern: A file, a directory or a glob, which is local or starts with `gs://`. `**` recurses.

    Returns:
        The tree, which may have no matches.
    """
    if is_remote(pattern):
        return _BucketFileTree(pattern)
    return LocalFileTree(pattern)


class LocalFileTree(FileTree):
    """A tree on the local file system, which is queried on demand."""

    retains_lock_files = True

    def __init__(self, pattern: str) -> None:
        path = expand_home(pattern)
        self.pattern = path
        self._resolve_path = functools.cache(Path.resolve)
        with wrap_read_errors(path):
            if path.exists():
                self.matches = [path]
                self.root = path if path.is_dir() else path.parent
            else:
                self.matches = sorted(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
                self.root = Path(_get_fixed_directory(str(path)))

    def is_file(self, path: PurePath) -> bool:
        path = Path(path)
        with wrap_read_errors(path):
            path.stat()  # Raises for a broken link.
            if path.is_file():
                return True
            if path.is_dir():
                return False
        raise UserError(f"{path} is not a regular file.")

    def list_names(self, directory: PurePath) -> Collection[str]:
        with wrap_read_errors(Path(directory)):
            return {child.name for child in Path(directory).iterdir()}

    def has_grandchild(self, directory: PurePath, name: str) -> bool:
        return any(Path(directory).glob(f"*/{name}"))

    def resolve_directory(self, directory: PurePath) -> PurePath:
        return self._resolve_path(Path(directory))

    def get_files(self, paths: Mapping[str, PurePath]) -> dict[str, File]:
        return {key: Path(path) for key, path in paths.items()}


class _BucketFileTree(FileTree):
    """A tree in a bucket, built from one recursive listing. Its paths are URLs without `gs://`."""

    retains_lock_files = False

    def __init__(self, pattern: str) -> None:
        from fsspec.utils import glob_translate

        self._url = pattern
        root_url = str(resolve_run_directory(_get_fixed_directory(pattern)))
        self.pattern = PurePosixPath(pattern.removeprefix(GCS_PREFIX))
        self.root = PurePosixPath(root_url.removeprefix(GCS_PREFIX))
        with wrap_storage_errors(f"Cannot list {pattern}"):
            listing = _gcs.get_gcs_client().find(root_url, detail=True)

        self._objects: dict[PurePath, _gcs.ObjectMetadata] = {}
        self._children: dict[PurePath, set[str]] = collections.defaultdict(set)
        for name, metadata in listing.items():
            if name.endswith("/"):  # A placeholder for a directory.
                continue
            path = PurePosixPath(name)
            self._objects[path] = metadata
            while path.name and path.name not in self._children[path.parent]:
                self._children[path.parent].add(path.name)
                path = path.parent

        if self.pattern in self._objects:
            self.root = self.pattern.parent
            self.matches = [self.pattern]
        elif self.pattern in self._children:
            self.matches = [self.pattern]
        else:
            regex = re.compile(glob_translate(str(self.pattern)))
            candidates = [path for path in (*self._objects, *self._children) if regex.match(str(path))]
            self.matches = sorted(filter(self._is_visible, candidates))

    def is_file(self, path: PurePath) -> bool:
        return path in self._objects and path not in self._children

    def list_names(self, directory: PurePath) -> Collection[str]:
        return self._children.get(directory, ())

    def has_grandchild(self, directory: PurePath, name: str) -> bool:
        return any(name in self.list_names(directory / child) for child in self.list_names(directory))

    def resolve_directory(self, directory: PurePath) -> PurePath:
        return directory

    def get_files(self, paths: Mapping[str, PurePath]) -> dict[str, File]:
        objects = {key: self._objects[path] for key, path in paths.items()}
        with wrap_storage_errors(f"Cannot read the checksums of {self._url}"):
            checksums = _gcs.fetch_checksums(objects)
        return {
            key: RemoteFile(f"{GCS_PREFIX}{metadata['name']}", int(metadata["size"]), checksums[key])
            for key, metadata in objects.items()
        }

    def _is_visible(self, path: PurePath) -> bool:
        names_below_root = path.parts[len(self.root.parts) :]
        return bool(names_below_root) and not any(name.startswith(".") for name in names_below_root)


def _get_fixed_directory(pattern: str) -> str:
    """Returns the directory before the first wildcard, or `pattern` if it has none."""
    fixed_prefix = re.split(r"[*?\[]", pattern)[0]
    if fixed_prefix == pattern:
        return pattern.rstrip("/")
    directory = fixed_prefix.rpartition("/")[0]
    if directory:
        return directory
    return "/" if pattern.startswith("/") else "."
