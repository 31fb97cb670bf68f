"""A TFDS data set as a source of documents or pairs."""

import functools
from collections.abc import Iterator, Sequence

from sketchax.data.sources.fields import choose_text_field, create_example
from sketchax.data.sources.files import Source
from sketchax.data.sources.listing import Listing
from sketchax.data.sources.parts import DOCUMENTS, Example, ResolvedSource, SourcePart, SourceRequest
from sketchax.data.sources.splits import choose_scored_split
from sketchax.data.sources.tfds._dataset import load, read_span_texts
from sketchax.data.sources.tfds._splits import Span
from sketchax.errors import UserError, check_choice


def resolve_text_features(
    source: Source, feature_names: Sequence[str] | None, request: SourceRequest
) -> ResolvedSource:
    """Resolves a TFDS source of text.

    Args:
        source: A source for which `is_tfds` is true.
        feature_names: The texts of an example. None is one document, in the requested or the default field.
        request: How to read `source`.

    Returns:
        A source of kind `DOCUMENTS`, with a part for each selected shard.
    """
    dataset = load(source)
    text_features = dataset.text_features
    if not text_features:
        raise UserError(f"{dataset.name} has no text features.")
    if feature_names:
        names = list(feature_names)
    else:
        field = dataset.options.get("field") or request.field
        names = [field or choose_text_field(text_features, [], dataset.name, request.on_error)]
    for name in names:
        check_choice(f"A text feature of {dataset.name}", name, text_features)

    dataset_splits = {split: split for split in dataset.splits}
    if request.scoring:
        dataset_splits = {"eval": choose_scored_split(dataset.name, dataset.splits, request.split)}
    parts = []
    origins = {}
    for split, dataset_split in dataset_splits.items():
        origins[split] = f"the TFDS split {dataset.splits[dataset_split]}"
        for span in dataset.spans[dataset_split]:
            key = ["tfds", span.start, span.stop, names]
            parts.append(SourcePart(split, [span.shard.path], key, functools.partial(_read_examples, span, names)))
    origins["field"] = ", ".join(names)
    return ResolvedSource(str(source), DOCUMENTS, parts, origins, Listing(str(source), dataset.options, files={}))


def _read_examples(span: Span, names: Sequence[str]) -> Iterator[Example]:
    return map(create_example, read_span_texts(span, names))
