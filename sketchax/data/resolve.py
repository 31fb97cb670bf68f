"""From a source of text to its parts. This chooses among the readers in `sources/`, and recognizes conversations."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence

from sketchax.data.chat import conversations
from sketchax.data.sources import tfds
from sketchax.data.sources.fields import choose_text_field, create_record_parts, match_field_case, read_first_record
from sketchax.data.sources.files import Source
from sketchax.data.sources.formats import Record, read_records
from sketchax.data.sources.parts import (
    CONVERSATIONS,
    DOCUMENTS,
    Example,
    ResolvedSource,
    SourceRequest,
    create_file_parts,
)
from sketchax.data.sources.plain_text import create_plain_text_parts
from sketchax.data.sources.splits import SplitFiles
from sketchax.data.sources.standard_library import resolve_standard_library
from sketchax.data.sources.text_files import RECORDS, assign_text_files
from sketchax.errors import UserError
from sketchax.storage import File


def resolve_text_source(source: Source | None, request: SourceRequest) -> ResolvedSource:
    """Finds the parts of a source of text, and reads at most its first record.

    Args:
        source: A file, a directory, a glob or a TFDS data set. None is Python's standard library.
        request: How to read `source`.

    Returns:
        A source of plain text, documents, conversations or token shards.
    """
    if request.eval_source is None:
        # A scored source may be plain text even if the run's own data has a field.
        forced_field = None if request.scoring else request.field
        return _resolve_single_source(source, request, forced_field)

    eval_request = dataclasses.replace(request, eval_source=None, scoring=True)
    eval_data = _resolve_single_source(request.eval_source, eval_request, request.field)
    train_data = _resolve_single_source(source, request, request.field, excluded_files=eval_data.get_files("eval"))
    if eval_data.kind != train_data.kind:
        raise UserError(
            f"{request.eval_source} must hold {train_data.kind}, as the training data does, not {eval_data.kind}."
        )
    unread_names = [train_data.origins.get("eval"), train_data.origins.get("not read")]
    origins = train_data.origins | {
        "eval": f"{eval_data.origins['eval']}, from eval_source",
        "not read": ", ".join(filter(None, unread_names)),
    }
    parts = [part for part in train_data.parts if part.split != "eval"] + eval_data.parts
    return dataclasses.replace(train_data, parts=parts, origins=origins)


def _resolve_single_source(
    source: Source | None, request: SourceRequest, forced_field: str | None, excluded_files: Sequence[File] = ()
) -> ResolvedSource:
    """Resolves one source. With a `forced_field`, its files contain records whatever their suffixes."""
    if source is None:
        return resolve_standard_library(excluded_files)
    if tfds.is_tfds(source):
        return tfds.resolve_text_features(source, None, request)

    splits, kind = assign_text_files(source, forced_field, request.on_error, request.scoring, excluded_files)
    if request.scoring:
        splits = splits.select_for_scoring(request.split)
    elif kind != RECORDS and request.eval_source is None:
        splits = splits.use_test_as_eval()
    origins = splits.describe_origins(excluded_files)
    if kind == RECORDS:
        return _resolve_records(splits, origins, request)
    return ResolvedSource(splits.listing.path, kind, create_plain_text_parts(splits), origins, splits.listing)


def _resolve_records(splits: SplitFiles, origins: dict[str, str], request: SourceRequest) -> ResolvedSource:
    """Resolves files of records as conversations if the first record is one, and otherwise as documents."""
    listing = splits.listing
    first_record = read_first_record(splits)
    field = listing.options.get("field") or request.field
    if field:
        field = match_field_case(first_record, field)

    fields: tuple[str, ...] = ()
    if request.is_conversation(first_record.fields):
        fields = conversations.find_conversation_fields(first_record.fields, field)
    if fields:
        kind = CONVERSATIONS
        parts = create_file_parts(splits, [CONVERSATIONS, 1, field], functools.partial(_read_conversations, fields))
    else:
        kind = DOCUMENTS
        fields = (field or _choose_document_field(first_record, request),)
        parts = create_record_parts(splits, fields)
    return ResolvedSource(listing.path, kind, parts, origins | {"field": ", ".join(fields)}, listing)


def _choose_document_field(record: Record, request: SourceRequest) -> str:
    string_fields = [name for name, value in record.fields.items() if isinstance(value, str)]
    other_fields = [name for name in record.fields if name not in string_fields]
    return choose_text_field(string_fields, other_fields, record.location, request.on_error)


def _read_conversations(fields: tuple[str, ...], file: File) -> Iterator[Example]:
    for record in read_records(file):
        yield (conversations.serialize_conversation(record.fields, fields, record.location),)
