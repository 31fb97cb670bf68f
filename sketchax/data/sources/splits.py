"""The assignment of a source's files to splits. Every data set uses this one rule."""

import dataclasses
import fnmatch
from collections.abc import Collection, Mapping, Sequence

from sketchax.data.sources.files import ErrorHandler, raise_error
from sketchax.data.sources.listing import HELD_OUT_SPLITS, SPLITS, Listing, format_name_list
from sketchax.data.sources.split_names import find_ambiguous_files, find_split_words, infer_splits
from sketchax.errors import UserError, format_suggestion
from sketchax.storage import File, resolve_links

_MAX_SUGGESTION_CANDIDATES = 1000


@dataclasses.dataclass(frozen=True)
class SplitFiles:
    """A source's files by split.

    Attributes:
        listing: The source.
        files: The files of "train", "eval" and "test". A list may be empty.
    """

    listing: Listing
    files: dict[str, list[File]]

    @property
    def all_files(self) -> list[File]:
        return [file for split in SPLITS for file in self.files[split]]

    def describe_origins(self, excluded_files: Collection[File] = ()) -> dict[str, str]:
        """Names the files of each split, for a message.

        Args:
            excluded_files: Files that are read through another source, and so are not listed as "not read".

        Returns:
            A list of names for each split, and for the key "not read".
        """
        unread_names = {file: name for name, file in self.listing.files.items()}
        origins = {}
        for split in SPLITS:
            origins[split] = format_name_list([unread_names.pop(file) for file in self.files[split]])
        if excluded_files:
            excluded_paths = set(map(resolve_links, excluded_files))
            unread_names = {
                file: name for file, name in unread_names.items() if resolve_links(file) not in excluded_paths
            }
        origins["not read"] = format_name_list(list(unread_names.values()))
        return origins

    def select_for_scoring(self, requested_split: str | None) -> "SplitFiles":
        """Returns only the files that `eval --data --split=requested_split` scores, as the "eval" split."""
        available_splits = [split for split in SPLITS if self.files[split]]
        split = choose_scored_split(self.listing.path, available_splits, requested_split)
        return SplitFiles(self.listing, {"train": [], "eval": self.files[split], "test": []})

    def use_test_as_eval(self) -> "SplitFiles":
        """Returns splits with the test files as "eval", unless there are eval files or an option sets either split."""
        if self.files["eval"] or self.listing.options.keys() & set(HELD_OUT_SPLITS):
            return self
        return SplitFiles(self.listing, {"train": self.files["train"], "eval": self.files["test"], "test": []})

    def format_assignment_advice(self) -> str:
        """Returns the end of an error message, which shows these splits and how to override them."""
        origins = "".join(f"\n  {line}" for line in format_origins(self.describe_origins()))
        return (
            f"By their names, the files would be:{origins}\n"
            f"Assign them explicitly, as in '{self.listing.path}?train=FILES&eval=FILES&test=FILES'. FILES are names "
            "or patterns joined by +, or empty: with eval= empty, a fraction of the training data is held out."
        )


def assign_splits(
    listing: Listing,
    names: Sequence[str],
    on_error: ErrorHandler = raise_error,
    scoring: bool = False,
    excluded_paths: Collection[str] = (),
) -> SplitFiles:
    """Assigns each file to the split that the source's options give it, or else to the one that its name indicates.

    Args:
        listing: The source.
        names: The files of `listing` that are data. An option may select others too.
        on_error: Receives the message for an ambiguous name or an empty training split.
        scoring: Whether the files are only scored, so that the training split may be empty.
        excluded_paths: The `resolve_links` of files that no option may select.

    Returns:
        The files of each split, in the order of `listing`.
    """
    inferred_splits = infer_splits(listing, names)
    explicit_splits = _apply_split_options(listing, inferred_splits, excluded_paths)
    assigned_splits = {}
    for name in listing.files:
        if name in explicit_splits:
            assigned_splits[name] = explicit_splits[name]
        elif name in inferred_splits:
            split = inferred_splits[name] or "train"
            if split not in listing.options:  # An option lists all the files of its split.
                assigned_splits[name] = split

    splits = SplitFiles(listing, _group_by_split(listing, assigned_splits))
    if not assigned_splits or not (scoring or splits.files["train"]):
        held_out_names = [name for name, split in inferred_splits.items() if split in HELD_OUT_SPLITS]
        on_error(
            f"{listing.path} has no file to train on: {format_name_list(held_out_names)} are held out. "
            f"{splits.format_assignment_advice()}"
        )
        return SplitFiles(listing, {"train": [listing.files[name] for name in names], "eval": [], "test": []})

    implicit_splits = {name: inferred_splits[name] for name in assigned_splits if name not in explicit_splits}
    if ambiguous_files := find_ambiguous_files(listing, implicit_splits, assigned_splits):
        name, reason = next(iter(ambiguous_files.items()))
        on_error(f"{listing.path}: {name} {reason}. {splits.format_assignment_advice()}")
    return splits


def choose_scored_split(source_name: str, available_splits: Collection[str], requested_split: str | None) -> str:
    """Chooses the split that `eval --data` scores.

    Args:
        source_name: The source, for a message.
        available_splits: The splits that have examples.
        requested_split: The value of `--split`, if any.

    Returns:
        `requested_split`, by default the first held-out split, or "train" if the source has no held-out split.
    """
    held_out_splits = [split for split in HELD_OUT_SPLITS if split in available_splits]
    if not held_out_splits:
        return "train"
    default_split = held_out_splits[0]
    if requested_split and requested_split not in held_out_splits:
        raise UserError(
            f"{source_name} has no {requested_split} split, only {default_split}. "
            f"Give --split={default_split}, or name a file."
        )
    return requested_split or default_split


def format_origins(origins: Mapping[str, str]) -> list[str]:
    """Returns a line for each non-empty entry of `origins`: the splits, then "scored", "not read" and "field"."""
    return [f"{key}: {origins[key]}" for key in (*SPLITS, "scored", "not read", "field") if origins.get(key)]


def describe_held_out_fraction(fraction: float) -> str:
    """Returns the origin of an eval split that is `fraction` of the training data."""
    return f"{100 * fraction:.3g}% of the data, kept from training"


def _group_by_split(listing: Listing, assigned_splits: Mapping[str, str]) -> dict[str, list[File]]:
    """Returns each split's files, with only the first of several links to one file."""
    files_by_real_path: dict[str, dict[str, File]] = {split: {} for split in SPLITS}
    for name, split in assigned_splits.items():
        file = listing.files[name]
        files_by_real_path[split].setdefault(resolve_links(file), file)
    return {split: list(files.values()) for split, files in files_by_real_path.items()}


def _apply_split_options(
    listing: Listing, inferred_splits: Mapping[str, str | None], excluded_paths: Collection[str]
) -> dict[str, str]:
    """Returns the splits that `?train=...&eval=...&test=...` sets. A held-out pattern takes precedence over train."""
    explicit_splits: dict[str, str] = {}
    for split in SPLITS:
        patterns = [pattern.strip() for pattern in listing.options.get(split, "").split("+")]
        for pattern in filter(None, patterns):
            for name in _expand_split_pattern(listing, inferred_splits, split, pattern):
                if split == "test" and explicit_splits.get(name) == "eval":
                    raise UserError(f"{listing.path}: both eval= and test= match {name}.")
                if not excluded_paths or resolve_links(listing.files[name]) not in excluded_paths:
                    explicit_splits[name] = split
    return explicit_splits


def _expand_split_pattern(
    listing: Listing, inferred_splits: Mapping[str, str | None], split: str, pattern: str
) -> list[str]:
    """Returns the names that the option `split=pattern` selects. It matches other files only if no data file does."""
    normalized_pattern = pattern.removeprefix("./").rstrip("/")
    if normalized_pattern in listing.files:
        names = [normalized_pattern]
    else:
        names = _match_names(inferred_splits, normalized_pattern) or _match_names(listing.files, normalized_pattern)
    if not names:
        data_names = format_name_list(list(inferred_splits), max_count=20)
        hint = format_suggestion(pattern, list(listing.files)[:_MAX_SUGGESTION_CANDIDATES])
        raise UserError(f"{listing.path}: {split}={pattern} matches none of {data_names}.{hint}")

    names_held_out_split = any(word in HELD_OUT_SPLITS for word in find_split_words(normalized_pattern))
    if split != "train" or names_held_out_split:
        return names
    # train=* does not select valid.txt, but it does resolve an ambiguous name.
    default_splits = {name: inferred_split or "train" for name, inferred_split in inferred_splits.items()}
    ambiguous_files = find_ambiguous_files(listing, inferred_splits, default_splits)
    return [name for name in names if inferred_splits.get(name) not in HELD_OUT_SPLITS or name in ambiguous_files]


def _match_names(names: Collection[str], pattern: str) -> list[str]:
    """Returns the names that match `pattern`, or that are in a directory that does."""
    return [name for name in names if fnmatch.fnmatchcase(name, pattern) or fnmatch.fnmatchcase(name, f"{pattern}/*")]
