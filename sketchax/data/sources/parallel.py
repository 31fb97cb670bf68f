"""Sources of translations: parallel files, records or a TFDS data set."""

import dataclasses
import functools
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from sketchax.data.sources import formats, tfds
from sketchax.data.sources.fields import create_record_parts, match_field_case, read_first_record
from sketchax.data.sources.files import Source, get_suffix, read_lines
from sketchax.data.sources.listing import SPLITS, list_source
from sketchax.data.sources.parts import PAIRS, Example, ResolvedSource, SourcePart, SourceRequest
from sketchax.data.sources.splits import assign_splits
from sketchax.errors import UserError
from sketchax.storage import File, get_absolute_path

_VOCABULARY_NAME = re.compile(r"vocab\b.*|dict\.\w+\.txt", re.IGNORECASE)  # OpenNMT and fairseq write these.
_OPTIONAL_SUFFIXES = r"(?:\.txt)?(?:\.(?:gz|bz2|xz|zstd?))?"


class _Side(NamedTuple):
    """One file of a parallel corpus. `corpus` is its path before and after the language, which is lowercase."""

    corpus: tuple[str, str]
    language: str


def resolve_pair_source(source: Source, languages: tuple[str, str], request: SourceRequest) -> ResolvedSource:
    """Resolves a source of translations.

    Args:
        source: A file, a directory, a glob or a TFDS data set.
        languages: The source and the target language. Files in other languages are not read.
        request: How to read `source`.

    Returns:
        A source of kind `PAIRS`.
    """
    if tfds.is_tfds(source):
        return dataclasses.replace(tfds.resolve_text_features(source, languages, request), kind=PAIRS)
    listing = list_source(source)
    if "field" in listing.options:
        raise UserError(f"{source}: the fields of pairs are Pairs.source_language and Pairs.target_language.")

    files = {name: listing.files[name] for name in listing.get_data_names()}
    record_names = [name for name, file in files.items() if formats.has_record_suffix(file)]
    sides = _find_sides([file for file in files.values() if not formats.has_record_suffix(file)], languages)
    if not sides and not record_names:
        raise UserError(
            f"{source} has no parallel files such as train.{languages[0]} and train.{languages[1]}, and no records "
            f"(.jsonl, .csv, .parquet); its first file is {next(iter(files))}. "
            "Check source_language and target_language."
        )
    unambiguous_names = [name for name in record_names if get_suffix(files[name]) not in formats.AMBIGUOUS_SUFFIXES]
    if sides and unambiguous_names and "train" not in listing.options:
        raise UserError(
            f"{source} mixes records ({unambiguous_names[0]}) and parallel files. "
            f"Select one kind, as in '{source}?train=FILES'."
        )

    names = [name for name, file in files.items() if file in sides] or record_names
    names_without_vocabularies = [name for name in names if not _VOCABULARY_NAME.fullmatch(files[name].name)]
    splits = assign_splits(listing, names_without_vocabularies or names, request.on_error, request.scoring)
    if request.scoring:
        splits = splits.select_for_scoring(request.split)
    origins = splits.describe_origins()

    if all(map(formats.has_record_suffix, splits.all_files)):
        first_record = read_first_record(splits)
        fields = [match_field_case(first_record, language) for language in languages]
        origins["field"] = ", ".join(fields)
        parts = create_record_parts(splits, fields)
    else:
        parts = [
            SourcePart(split, pair, "parallel", functools.partial(_read_parallel_files, *pair))
            for split in SPLITS
            for pair in _pair_files(splits.files[split], sides, languages)
        ]
    return ResolvedSource(listing.path, PAIRS, parts, origins, listing)


def _find_sides(files: Sequence[File], languages: tuple[str, str]) -> dict[File, _Side]:
    """Returns the side of each file that is in a directory named for a language, or whose name ends in one."""
    language = "|".join(map(re.escape, languages))
    directory_pattern = rf"(.*/)({language})(/[^/]*?)(?:[._-]\2)?{_OPTIONAL_SUFFIXES}"
    sides = _match_sides(files, directory_pattern)
    # With only one language, the directory has that name by coincidence.
    if len({side.language for side in sides.values()}) == 2:
        return sides
    return _match_sides(files, rf"(.*[/._-])({language})(){_OPTIONAL_SUFFIXES}")


def _match_sides(files: Sequence[File], pattern: str) -> dict[File, _Side]:
    """Matches absolute paths with `pattern`, whose groups are the prefix, the language and the suffix."""
    sides = {}
    for file in files:
        if match := re.fullmatch(pattern, get_absolute_path(file), re.IGNORECASE):
            prefix, language, suffix = match.groups()
            sides[file] = _Side((prefix, suffix), language.lower())
    return sides


def _pair_files(files: list[File], sides: Mapping[File, _Side], languages: tuple[str, str]) -> list[list[File]]:
    """Returns the source file and the target file of each corpus."""
    corpora: dict[tuple[str, str], dict[str, File]] = {}
    for file in files:
        if file not in sides:
            raise UserError(f"{file} is not one of two parallel files, whose names differ only by the language.")
        side = sides[file]
        files_by_language = corpora.setdefault(side.corpus, {})
        if side.language in files_by_language:
            other_file = files_by_language[side.language]
            raise UserError(f"{other_file} and {file} are the same side of one corpus. Select one with a glob.")
        files_by_language[side.language] = file

    pairs = []
    for files_by_language in corpora.values():
        for language in languages:
            if language.lower() not in files_by_language:
                unpaired_file = next(iter(files_by_language.values()))
                raise UserError(
                    f"{unpaired_file} has no {language!r} file beside it in its split. "
                    "Give a directory or a glob that contains both."
                )
        pairs.append([files_by_language[language.lower()] for language in languages])
    return pairs


def _read_parallel_files(source_file: File, target_file: File) -> Iterator[Example]:
    for source_line, target_line in itertools.zip_longest(read_lines(source_file), read_lines(target_file)):
        if source_line is not None and target_line is not None:
            yield source_line.strip(), target_line.strip()
        elif (source_line or target_line or "").strip():  # Trailing blank lines are ignored.
            raise UserError(
                f"{source_file} has {_count_lines(source_file):,} lines, but {target_file} has "
                f"{_count_lines(target_file):,}. They must be parallel."
            )


def _count_lines(file: File) -> int:
    return sum(1 for _ in read_lines(file))
