"""The files and the options of a source, and which files are never data."""

import dataclasses
import functools
import os
import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path, PurePath

from sketchax.data.sources.files import Source, parse_local_source
from sketchax.errors import UserError, check_choice
from sketchax.storage import LOCK_FILE, File, FileTree, LocalFileTree, get_cache_directory, open_file_tree

SPLITS = ("train", "eval", "test")
HELD_OUT_SPLITS = ("eval", "test")
OPTIONS = (*SPLITS, "field", "dtype", "max_overlap", "on_error")
RUN_FILES = {
    *("run.json", "config.gin", "metrics.jsonl", "timing.jsonl", "summary.json"),
    *("artifacts", "checkpoints", "tensorboard", "wandb"),
}
SHARD_MANIFEST = "sketchax_shards.json"

_TRIAL_FILE = "trial.json"
_START_OF_OPTIONS = re.compile(r"\?(?=\s*\w+\s*=)")  # Any other question mark belongs to a path or a glob.
_NON_DATA_FILE = re.compile(
    r"""
    # Documentation.
      (.*[._ -])?read[_ -]?me([._ -].*)?\.(md|txt|rst|html?|pdf) | read[_ -]?me(\.\w+)?
    | (licen[cs]e|copying|copyright)([._-](mit|apache|bsd|cc|[al]?gpl|data|code)[\w.-]*)?(\.(md|txt|rst|html?|pdf))?
    | (notice|authors|contributors|contributing|change(s|log)|citation|credits|code_of_conduct|terms([_-]of[_-]use)?
        |data(set)?[_-]?(card|sheet|statement))(\.(md|txt|rst|html?|pdf|cff|bib))?
    # Metadata.
    | (data(set)?[_-]?(infos?|dict|package)|state|meta(data)?|info|features|config|manifest|index|schema|croissant
        |stat(istic)?s|vocab|tokenizer(_config)?|special_tokens_map|sketchax_\w+|.*[._-]metadata)\.(json|ya?ml)
    | metadata\.(jsonl|csv|tsv|parquet) | requirements\.txt | .*\.vocab | events\.out\.tfevents\..*
    | (md5|sha\d*|check)sums?(\.\w+)? | manifest(\.txt)? | _success | _(common_)?metadata | cache-[0-9a-f]+\.arrow
    | .*\.(md5|sha\d+|crc|pkl|pickle|idx|dvc|jinja)
    # Files that operating systems, editors and downloads create.
    | (eh)?thumbs\.db | desktop\.ini | icon\r | nohup\.out | slurm-[\d_]+\.out | ~\$.* | .*~ | \#.*\#
    | .*\.(pyc|swp|bak|orig|tmp|lock|lnk|crdownload|incomplete) | .*:zone\.identifier
    """,
    re.VERBOSE | re.IGNORECASE,
)
_NON_DATA_DIRECTORIES = {
    *("__macosx", "__pycache__", "$recycle.bin", "system volume information", "lost+found", "@eadir"),
    *("venv", "node_modules", "wandb", "mlruns", "lightning_logs"),
}


@dataclasses.dataclass(frozen=True)
class Listing:
    """The files of a source, without hidden files and Sketchax's own output.

    Attributes:
        path: The source without its options.
        options: The values after its `?`, by lowercase name.
        files: The files in sorted order, by name. A file's name is its path relative to the source's directory.
        is_file: Whether the source is a single file.
        is_directory: Whether the source is a directory, rather than a file or a glob.
    """

    path: str
    options: dict[str, str]
    files: dict[str, File]
    is_file: bool = False
    is_directory: bool = False

    def get_data_names(self) -> list[str]:
        """Returns the names that pass `is_data_name`, or all names if a file or a glob selects no such name."""
        data_names = [name for name in self.files if is_data_name(name)]
        if data_names:
            return data_names
        all_names = list(self.files)
        if self.is_directory:
            listed_names = format_name_list(all_names)
            raise UserError(f"{self.path} contains no data, only {listed_names}. Name a file to read it.")
        return all_names


def parse_source(source: Source) -> tuple[str, dict[str, str]]:
    """Separates a source from its options.

    Args:
        source: For example, "corpus?train=a.txt&field=body".

    Returns:
        The path, and the value of each option by its lowercase name.
    """
    path, *query = _START_OF_OPTIONS.split(os.fspath(source), maxsplit=1)
    options: dict[str, str] = {}
    for assignment in "".join(query).split("&"):
        if not assignment.strip():
            continue
        name, equals_sign, value = assignment.partition("=")
        name = name.strip().lower()
        check_choice(f"{source}: an option", name, OPTIONS)
        if name in options or not equals_sign:
            raise UserError(f"{source}: give each option once, as in ?train=FILES&eval=FILES.")
        options[name] = value.strip()
    return path, options


def list_source(source: Source) -> Listing:
    """Lists a source.

    Args:
        source: A file, a directory or a glob, local or `gs://`, with any options.

    Returns:
        Its listing, which has at least one file.
    """
    path, options = parse_source(source)
    parse_local_source(path)  # Refuses an empty path and `tfds:NAME`.
    tree = open_file_tree(path)
    file_paths = _FileWalker(tree).list_files(path)
    files = tree.get_files({file_path.relative_to(tree.root).as_posix(): file_path for file_path in file_paths})
    return Listing(path, options, files, is_file=file_paths == [tree.pattern], is_directory=tree.root == tree.pattern)


def list_local_files(source: Source) -> list[Path]:
    """Lists a local source.

    Args:
        source: A file, a directory or a glob, without options.

    Returns:
        Its files in sorted order, without hidden files and Sketchax's own output.
    """
    tree = LocalFileTree(str(parse_local_source(source)))
    return [Path(path) for path in _FileWalker(tree).list_files(str(source))]


def is_data_name(name: str) -> bool:
    """Returns False if the relative path `name` is that of documentation, metadata or a system file."""
    components = name.lower().split("/")
    return _NON_DATA_DIRECTORIES.isdisjoint(components) and not _NON_DATA_FILE.fullmatch(components[-1])


def is_output_directory(names: Collection[str]) -> bool:
    """Returns whether a directory that contains `names` was written by a run, a trial, `export` or `prepare`."""
    is_export = any(name.endswith(".safetensors") for name in names)
    return _is_run_directory(names) or is_export or _TRIAL_FILE in names or SHARD_MANIFEST in names


def format_name_list(names: Sequence[str], max_count: int = 6) -> str:
    """Joins names for a message.

    Args:
        names: The names of files or fields.
        max_count: With more names than this, only the first few, the last and the count are shown.

    Returns:
        The names, separated by commas.
    """
    if len(names) <= max_count:
        return ", ".join(map(_escape_name, names))
    first_names = ", ".join(map(_escape_name, names[: max_count // 2]))
    return f"{first_names}, ..., {_escape_name(names[-1])} ({len(names):,} files)"


def _escape_name(name: str) -> str:
    return name if name.isprintable() else repr(name)


def _is_run_directory(names: Collection[str]) -> bool:
    return "run.json" in names and (LOCK_FILE in names or "config.gin" in names)


class _FileWalker:
    """Expands a tree's matches to files. It visits each file and directory once, however many links lead to it."""

    def __init__(self, tree: FileTree) -> None:
        self._tree = tree
        self._visited: set[PurePath] = set()
        self._cache_directory = get_cache_directory("").resolve()
        self._get_output_names = functools.cache(self._find_output_names)

    def list_files(self, source: str) -> list[PurePath]:
        if not self._tree.matches:
            raise UserError(f"No file or directory matches {source}.")
        files: list[PurePath] = []
        for match in self._tree.matches:
            if not self._is_in_output(match):
                files.extend(self._walk_path(match))
        if not files:
            raise UserError(f"{source} holds no files, except any hidden files and run directories.")
        return files

    def _walk_path(self, path: PurePath) -> Iterator[PurePath]:
        tree = self._tree
        is_file = tree.is_file(path)
        # A link to a file is a separate file, since its name may assign it to another split.
        real_path = tree.resolve_directory(path.parent) / path.name
        if not is_file:
            real_path = tree.resolve_directory(path)
        if real_path in self._visited:
            return
        self._visited.add(real_path)
        if is_file:
            yield path
            return

        names = tree.list_names(path)
        if "dataset_info.json" in names and any("record-" in name for name in names):
            raise UserError(f"{path} is a TFDS directory, which is not supported here or among other files.")
        output_names = self._get_output_names(path)
        for name in sorted(names):
            if not name.startswith(".") and name not in output_names:
                yield from self._walk_path(path / name)

    def _is_in_output(self, match: PurePath) -> bool:
        """Returns whether a wildcard matched Sketchax's output, or a path inside it."""
        if match == self._tree.pattern:
            return False
        paths_below_root = [path for path in (match, *match.parents) if self._tree.root in path.parents]
        return any(path.name in self._get_output_names(path.parent) for path in paths_below_root)

    def _find_output_names(self, directory: PurePath) -> Collection[str]:
        """Returns the names in `directory` that Sketchax wrote. Only the root can contain both output and data."""
        tree = self._tree
        names = tree.list_names(directory)
        if directory == tree.root:
            return RUN_FILES if _is_run_directory(names) else ()
        is_cache = tree.resolve_directory(directory) == self._cache_directory
        may_be_sweep = LOCK_FILE in names or not tree.retains_lock_files
        is_sweep = may_be_sweep and tree.has_grandchild(directory, _TRIAL_FILE)
        if is_cache or is_sweep or is_output_directory(names):
            return names
        return ()
