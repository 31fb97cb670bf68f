"""Which files of a text source are read, and whether they are plain text, records or token shards."""

import re
from collections.abc import Callable, Collection, Mapping

from sketchax.data.sources import formats
from sketchax.data.sources.files import ErrorHandler, Source, get_suffix, raise_error
from sketchax.data.sources.formats.json_rows import starts_like_json_lines
from sketchax.data.sources.listing import Listing, list_source
from sketchax.data.sources.parts import PLAIN_TEXT, TOKEN_SHARDS
from sketchax.data.sources.split_names import CODE_SUFFIXES, find_other_words, find_split_words, infer_splits
from sketchax.data.sources.splits import SplitFiles, assign_splits
from sketchax.errors import UserError
from sketchax.storage import File, get_file_size, resolve_links

RECORDS = "records"
"""The kind of a file of documents or conversations, until its first record shows which."""

_TOKEN_SHARD_SUFFIXES = (".bin", ".npy")
_PROSE_SUFFIXES = {".md", ".rst", ".html"}
_TOOLING_SUFFIXES = {*CODE_SUFFIXES, ".pdf", ".yaml", ".yml", ".toml", ".gin", ".cfg", ".ini", ".log"}
_AUXILIARY_SUFFIXES = _PROSE_SUFFIXES | _TOOLING_SUFFIXES
_AUXILIARY_NAME = re.compile(
    r"(notes?|info|about|description|sources?|urls(_\w+)?|vocab\w*|merges|dict|stats|meta(data)?|labels|classes"
    r"|makefile|dockerfile|sample_submission)\b.*"
)
_RESULTS_NAME = re.compile(r".*[._-](results?|predictions|preds|scores|metrics|stats|log|labels|ids)\.\w+")


def assign_text_files(
    source: Source,
    field: str | None = None,
    on_error: ErrorHandler = raise_error,
    scoring: bool = False,
    excluded_files: Collection[File] = (),
) -> tuple[SplitFiles, str]:
    """Lists a source of text, and assigns its data files to splits.

    Args:
        source: A file, a directory or a glob, with any options.
        field: The default for `?field=`. With a field, every text file contains records. With "", none does.
        on_error: Receives the message for an ambiguous split or kind.
        scoring: Whether the files are only scored, so that the training split may be empty.
        excluded_files: Files that are read through `eval_source`.

    Returns:
        The files, and their kind: `PLAIN_TEXT`, `RECORDS` or `TOKEN_SHARDS`.
    """
    listing = list_source(source)
    field = listing.options.get("field", field)
    names = listing.get_data_names()
    excluded_paths = set(map(resolve_links, excluded_files))
    if excluded_paths:
        names = [name for name in names if resolve_links(listing.files[name]) not in excluded_paths]
    if not names:
        raise UserError(f"eval_source contains every file of {source}, which leaves no file for training.")

    names = _drop_auxiliary_files(listing, names, lambda name: _get_file_kind(listing.files[name], field))
    splits = assign_splits(listing, names, on_error, scoring, excluded_paths)
    files_by_kind = {_get_file_kind(file, field): file for file in splits.all_files}
    if len(files_by_kind) != 1:
        _report_mixed_kinds(source, splits, files_by_kind, field, on_error)
        return splits, PLAIN_TEXT

    (kind,) = files_by_kind
    first_file = splits.all_files[0]
    may_be_misnamed = kind == PLAIN_TEXT and field is None and get_suffix(first_file) not in CODE_SUFFIXES
    if may_be_misnamed and starts_like_json_lines(first_file):
        on_error(
            f"{first_file} looks like JSON Lines, but has another suffix. Give the field, as in "
            f"'{listing.path}?field=text', or an empty field to train on the file as plain text."
        )
    return splits, kind


def _get_file_kind(file: File, field: str | None) -> str:
    if field == "":
        return PLAIN_TEXT
    if get_suffix(file) in _TOKEN_SHARD_SUFFIXES:
        return TOKEN_SHARDS
    if field or formats.has_record_suffix(file):
        return RECORDS
    return PLAIN_TEXT


def _report_mixed_kinds(
    source: Source, splits: SplitFiles, files_by_kind: Mapping[str, File], field: str | None, on_error: ErrorHandler
) -> None:
    """Reports a source with several kinds of file. It returns if all the files are to be read as plain text."""
    kinds = " and ".join(f"{kind} ({file.name})" for kind, file in files_by_kind.items())
    message = f"{source} mixes {kinds}. {splits.format_assignment_advice()}"
    other_suffixes = {get_suffix(file) for file in splits.all_files if _get_file_kind(file, field) != PLAIN_TEXT}
    if not other_suffixes <= formats.AMBIGUOUS_SUFFIXES:
        raise UserError(message)
    is_source_tree = any(get_suffix(file) in CODE_SUFFIXES for file in splits.all_files)
    if not is_source_tree:  # In a source tree, JSON and CSV files are text like the rest.
        on_error(message)


def _drop_auxiliary_files(listing: Listing, names: list[str], get_kind: Callable[[str], str]) -> list[str]:
    """Drops the scripts and notes beside a data set, and files of other kinds beside named splits."""
    splits = infer_splits(listing, names)
    main_names = [name for name in names if get_suffix(listing.files[name]) not in _AUXILIARY_SUFFIXES]
    split_names = [name for name in main_names if splits[name]]
    distinct_splits = {splits[name] for name in split_names}
    has_train_split = "train" in distinct_splits
    has_unambiguous_name = any(not find_other_words(name) for name in split_names)
    has_named_splits = has_unambiguous_name or (has_train_split and len(distinct_splits) > 1)

    script_names = _find_scripts_and_notes(listing, splits, has_train_split)
    is_data_set = has_named_splits or all(get_kind(name) != PLAIN_TEXT for name in main_names)
    if script_names and is_data_set:
        # If the scripts are larger than the rest, and no file is named for training, the data is a source tree.
        is_named_for_training = has_named_splits and has_train_split
        if is_named_for_training or _sum_file_sizes(listing, script_names) <= _sum_file_sizes(listing, main_names):
            names = [name for name in names if name not in script_names]
    if not has_named_splits or "train" in listing.options:
        return names

    if any(splits[name] == "train" and not _RESULTS_NAME.fullmatch(name.lower()) for name in split_names):
        names = [name for name in names if not _is_results_file(name)]
        split_names = [name for name in split_names if not _is_results_file(name)]

    split_kinds = set(map(get_kind, split_names))
    kept_names = []
    for name in names:
        has_auxiliary_name = _AUXILIARY_NAME.fullmatch(listing.files[name].name.lower())
        if splits[name] or (get_kind(name) in split_kinds and not has_auxiliary_name):
            kept_names.append(name)
    if any(splits[name] in (None, "train") for name in kept_names):
        return kept_names
    return names


def _find_scripts_and_notes(listing: Listing, splits: Mapping[str, str | None], has_train_split: bool) -> set[str]:
    suffixes = {name: get_suffix(listing.files[name]) for name in splits}
    names = {name for name, split in splits.items() if split is None and suffixes[name] in _AUXILIARY_SUFFIXES}
    has_code_in_split_directory = any(
        split and "/" in name and suffixes[name] in CODE_SUFFIXES for name, split in splits.items()
    )
    if has_train_split and not has_code_in_split_directory:
        names |= {name for name in splits if suffixes[name] in _TOOLING_SUFFIXES}  # For example, train.log.
    return names


def _is_results_file(name: str) -> bool:
    """Returns whether `name` is like test_results.txt. A file in a split's directory may have any name."""
    file_name = name.rpartition("/")[2]
    return bool(find_split_words(file_name) and _RESULTS_NAME.fullmatch(name.lower()))


def _sum_file_sizes(listing: Listing, names: Collection[str]) -> int:
    return sum(get_file_size(listing.files[name]) for name in names)
