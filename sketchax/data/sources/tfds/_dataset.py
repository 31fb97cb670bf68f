"""A prepared data set, read as raw example protos."""

import functools
import itertools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from sketchax.data.sources.files import Source
from sketchax.data.sources.listing import parse_source
from sketchax.data.sources.tfds._locate import INFO_FILE, locate_dataset, read_json_object
from sketchax.data.sources.tfds._names import format_dataset_name
from sketchax.data.sources.tfds._splits import Span, choose_split_expressions, find_shards, select_spans
from sketchax.errors import UserError, check_choice

Features = Any
"""An example's map from each feature's name to its proto."""

_SAMPLE_SIZE = 100
_IMAGE_SIGNATURES = (b"\x89PNG", b"\xff\xd8\xff")


def load(source: Source) -> "PreparedDataset":
    """Opens a TFDS data set, and prepares it if it is not on disk.

    Args:
        source: `tfds:NAME` or a prepared directory. A suffix such as `?train=train[:90%]&eval=train[90%:]` chooses
            the splits.

    Returns:
        The data set.
    """
    path, options = parse_source(source)
    try:
        return PreparedDataset(os.fspath(source), locate_dataset(path), options)
    except OSError as error:
        raise UserError(f"Cannot read {error.filename or source}: {error.strerror}.") from None


class PreparedDataset:
    """The examples of one TFDS version directory, by split.

    Each feature's type is inferred from the first records, so `features.json` is not needed. The name of a nested
    feature is joined by slashes.

    Attributes:
        name: For example, "c4/en:2.3.0".
        options: The values after the source's `?`.
        splits: The TFDS split expression for each of "train", "eval" and "test" that exists.
        spans: The records of each split, by shard.
        sizes: The number of examples in each split.
        files: The record files that the splits use.
        supervised: The input and the output feature, if the data set declares them.
    """

    def __init__(self, source: str, directory: Path, options: dict[str, str]) -> None:
        info = read_json_object(directory / INFO_FILE)
        shards = find_shards(directory, info)
        self.name = format_dataset_name(str(info.get("name")), info.get("configName"), info.get("version"))
        self.options = options
        self.splits = choose_split_expressions(source, options, shards)
        self.spans = select_spans(source, self.splits, shards)
        self.sizes = {split: sum(span.stop - span.start for span in spans) for split, spans in self.spans.items()}
        all_spans = itertools.chain.from_iterable(self.spans.values())
        self.files = list(dict.fromkeys(span.shard.path for span in all_spans))
        self.supervised = _get_supervised_keys(info)

    @property
    def feature_names(self) -> list[str]:
        """The sorted names of all features."""
        return sorted(self._sample[0])

    @property
    def text_features(self) -> list[str]:
        """The features that have one string in each example."""
        return self._filter_features(lambda feature: len(feature.bytes_list.value) == 1 and not _is_image(feature))

    @property
    def image_features(self) -> list[str]:
        """The features that have one PNG or JPEG image in each example."""
        return self._filter_features(_is_image)

    @property
    def integer_features(self) -> list[str]:
        """The features that have one integer in each example, as a class label does."""
        return self._filter_features(lambda feature: len(feature.int64_list.value) == 1)

    def texts(self, split: str, names: Sequence[str]) -> Iterator[tuple[str, ...]]:
        """Streams text features.

        Args:
            split: A key of `splits`.
            names: Some of `text_features`.

        Returns:
            The named texts of each example, in the order of the files.
        """
        for name in names:
            check_choice(f"A text feature of {self.name}", name, self.text_features)
        return itertools.chain.from_iterable(read_span_texts(span, names) for span in self.spans[split])

    def read_examples[T](self, split: str, convert: Callable[[Features], T]) -> Iterator[T]:
        """Streams converted examples.

        Args:
            split: A key of `splits`.
            convert: Takes an example's features. A `ValueError` from it is reported with the record's location.

        Returns:
            The result of `convert` for each example, in the order of the files.
        """
        return itertools.chain.from_iterable(_read_span(span, convert) for span in self.spans[split])

    @functools.cached_property
    def _sample(self) -> list[Features]:
        examples = self.read_examples("train", lambda features: features)
        return list(itertools.islice(examples, _SAMPLE_SIZE))

    def _filter_features(self, has_type: Callable[[Any], bool]) -> list[str]:
        return [name for name in self.feature_names if all(has_type(features[name]) for features in self._sample)]


def read_span_texts(span: Span, names: Sequence[str]) -> Iterator[tuple[str, ...]]:
    """Streams the text features `names` of each example in `span`."""

    def decode_texts(features: Features) -> tuple[str, ...]:
        texts = []
        for name in names:
            values = features[name].bytes_list.value
            if len(values) != 1:
                raise ValueError(f"{name!r} has {len(values)} strings, expected 1")
            texts.append(values[0].decode())
        return tuple(texts)

    return _read_span(span, decode_texts)


def _read_span[T](span: Span, convert: Callable[[Features], T]) -> Iterator[T]:
    from google.protobuf.message import DecodeError
    from tensorflow_datasets.proto.tf_example_generated_pb2 import Example

    for record_number, record in enumerate(span.shard.read(span.start, span.stop), span.start + 1):
        try:
            value = convert(Example.FromString(record).features.feature)
        except (DecodeError, ValueError) as error:
            raise UserError(f"{span.shard.path}, record {record_number:,}: {error}.") from None
        yield value


def _get_supervised_keys(info: Mapping[str, Any]) -> tuple[str, ...]:
    keys = info.get("supervisedKeys", {})
    names = [item.get("featureKey") for item in keys.get("tuple", {}).get("items", [])][:2]
    if not names:  # Older versions of TFDS name the two keys.
        names = [keys.get("input"), keys.get("output")]
    return tuple(names) if all(names) else ()


def _is_image(feature: Any) -> bool:
    values = feature.bytes_list.value
    return len(values) == 1 and values[0].startswith(_IMAGE_SIGNATURES)
