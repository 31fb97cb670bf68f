"""The shards of each TFDS split, the expressions for train, eval and test, and the records that they select."""

import itertools
import re
import types
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from sketchax.data.sources.listing import SPLITS
from sketchax.data.sources.tfds._locate import INFO_FILE
from sketchax.data.sources.tfds._records import FILE_FORMATS, Shard, count_records
from sketchax.errors import UserError

_DEFAULT_PATH_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"
_EVAL_CANDIDATES = ("validation", "valid", "val", "dev", "test")
_MIXED_UNITS = re.compile(r"\[-?[1-9][\d.]*:[^\]]*(%|shard)\]|(%|shard):-?[\d.]+\]")

ShardsBySplit = Mapping[str, list[Shard]]
"""The shards of each split, by TFDS's name for it."""


class Span(NamedTuple):
    """The records of one shard from `start` up to `stop`."""

    shard: Shard
    start: int
    stop: int


def find_shards(directory: Path, info: Mapping[str, Any]) -> ShardsBySplit:
    """Lists the shards that a data set declares, whether or not they are on disk.

    Args:
        directory: The version directory.
        info: The content of its `dataset_info.json`.

    Returns:
        The shards of each split.
    """
    declared_formats = [info.get("fileFormat", "tfrecord"), *info.get("alternativeFileFormats", [])]
    readable_formats = [name for name in declared_formats if name in FILE_FORMATS]
    if not readable_formats:
        raise UserError(f"{directory} is stored as {declared_formats[0]}. Prepare it with --file_format=array_record.")
    formats_on_disk = (name for name in readable_formats if any(directory.glob(f"*{name}*")))
    file_format = next(formats_on_disk, readable_formats[0])
    try:
        return {
            split["name"]: _list_split_shards(directory, info["name"], split, file_format) for split in info["splits"]
        }
    except UserError:
        raise
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise UserError(f"{directory / INFO_FILE} does not describe a prepared data set's splits: {error!r}.") from None


def choose_split_expressions(source: str, options: Mapping[str, str], tfds_splits: Collection[str]) -> dict[str, str]:
    """Completes the user's choice of splits from the TFDS splits that it does not mention.

    Args:
        source: The source, for a message.
        options: The source's options. An empty value drops that split.
        tfds_splits: The names of the data set's splits.

    Returns:
        The TFDS expression for "train", and for "eval" and "test" if they exist.
    """
    expressions = {split: "".join(options[split].split()) for split in SPLITS if split in options}
    mentioned_names = {term.partition("[")[0] for expression in expressions.values() for term in expression.split("+")}
    unused_names = []
    if "all" not in mentioned_names:
        unused_names = [name for name in _EVAL_CANDIDATES if name in tfds_splits and name not in mentioned_names]

    if "train" in tfds_splits:
        expressions.setdefault("train", "train")
    if unused_names:
        expressions.setdefault("eval", unused_names[0])
    if "test" in unused_names and expressions["eval"] not in ("test", ""):
        expressions.setdefault("test", "test")
    if not expressions.get("train"):
        raise UserError(f"{source} has no split to train on. Name one of {', '.join(tfds_splits)} as in ?train=NAME.")
    return {split: expressions[split] for split in SPLITS if expressions.get(split)}


def select_spans(source: str, expressions: Mapping[str, str], shards: ShardsBySplit) -> dict[str, list[Span]]:
    """Evaluates split expressions.

    Args:
        source: The source, for a message.
        expressions: The result of `choose_split_expressions`.
        shards: The result of `find_shards`.

    Returns:
        The records of each split. Their files exist, and no record is selected twice.
    """
    spans_by_split = {split: _evaluate_expression(source, text, shards) for split, text in expressions.items()}
    for split, spans in spans_by_split.items():
        option = f"{split}={expressions[split]}"
        if not spans:
            raise UserError(f"{source}: {option} selects no examples.")
        missing_paths = [span.shard.path for span in spans if not span.shard.path.is_file()]
        if missing_paths:
            raise UserError(
                f"{missing_paths[0]} is missing ({len(missing_paths):,} of the {len(spans):,} files of {option}). "
                "Copy the rest, or select the shards that exist, as in ?train=train[:8shard]&eval=."
            )
    _check_disjoint(source, expressions, spans_by_split)
    return spans_by_split


def _list_split_shards(directory: Path, dataset_name: str, split: Mapping[str, Any], file_format: str) -> list[Shard]:
    lengths = [int(length) for length in split.get("shardLengths", [])]
    shard_count = len(lengths) or int(split.get("numShards", 0))
    digit_count = max(5, len(str(shard_count)))
    template = split.get("filepathTemplate") or _DEFAULT_PATH_TEMPLATE
    shards = []
    for index in range(shard_count):
        padded_index = f"{index:0{digit_count}}"
        padded_count = f"{shard_count:0{digit_count}}"
        path = directory / template.format(
            DATASET=dataset_name,
            SPLIT=split["name"],
            FILEFORMAT=file_format,
            SHARD_INDEX=padded_index,
            NUM_SHARDS=padded_count,
            SHARD_X_OF_Y=f"{padded_index}-of-{padded_count}",
        )
        length = lengths[index] if lengths else count_records(path, file_format)  # The oldest data sets declare none.
        shards.append(Shard(path, file_format, length))
    return shards


def _check_disjoint(source: str, expressions: Mapping[str, str], spans_by_split: Mapping[str, list[Span]]) -> None:
    labelled_spans = [(span, split) for split, spans in spans_by_split.items() for span in spans]
    labelled_spans.sort(key=lambda item: (item[0].shard.path, item[0].start, item[0].stop))
    for (span, split), (next_span, next_split) in itertools.pairwise(labelled_spans):
        if span.shard.path == next_span.shard.path and next_span.start < span.stop:
            options = sorted({f"{name}={expressions[name]}" for name in (split, next_split)})
            raise UserError(
                f"{source}: examples overlap in {' and '.join(options)}. "
                "Select each once, as in ?train=train[:90%]&eval=train[90%:]."
            )


def _evaluate_expression(source: str, expression: str, shards: ShardsBySplit) -> list[Span]:
    spans = []
    for name, start, stop in _parse_ranges(source, expression, shards):
        shard_offset = 0
        for shard in shards[name]:
            shard_start = max((start or 0) - shard_offset, 0)
            shard_stop = shard.length if stop is None else min(stop - shard_offset, shard.length)
            if shard_start < shard_stop:
                spans.append(Span(shard, shard_start, shard_stop))
            shard_offset += shard.length
    return spans


def _parse_ranges(source: str, expression: str, shards: ShardsBySplit) -> list[tuple[str, int | None, int | None]]:
    """Returns the split's name, the start and the stop of each term of `expression`."""
    if expression in shards:
        return [(expression, None, None)]
    if _MIXED_UNITS.search(expression):  # TFDS would read [10:50%] as [10%:50%].
        raise UserError(f"{source}: give both ends of the slice in {expression} the same unit.")
    from tensorflow_datasets.core.splits import AbstractSplit

    split_infos = {}
    for name, split_shards in shards.items():
        lengths = [shard.length for shard in split_shards]
        split_infos[name] = types.SimpleNamespace(num_examples=sum(lengths), shard_lengths=lengths)
    try:
        terms = AbstractSplit.from_spec(expression).to_absolute(split_infos)
    except (ValueError, NotImplementedError) as error:
        reason = str(error).strip().splitlines()[-1]
        raise UserError(f"{source}: cannot select {expression}. {reason}") from None
    return [(term.splitname, term.from_, term.to) for term in terms]
