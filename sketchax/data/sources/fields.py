"""The text fields of records: choosing them, and reading them as documents or pairs."""

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from sketchax.data.sources.files import WHOLE_FILE, ErrorHandler, Portion, raise_error
from sketchax.data.sources.formats import Record, read_records
from sketchax.data.sources.listing import format_name_list
from sketchax.data.sources.parts import Example, SourcePart, create_file_parts
from sketchax.data.sources.splits import SplitFiles
from sketchax.errors import UserError, format_suggestion
from sketchax.storage import File

_COMMON_TEXT_FIELDS = ("content", "contents", "raw_content", "body", "document", "article", "sentence", "story", "code")
_MAX_LISTED_FIELDS = 20


def read_first_record(splits: SplitFiles) -> Record:
    """Returns the first record of `splits`, which determines the fields that are read."""
    for file in splits.all_files:
        for record in read_records(file):
            return record._replace(fields=_flatten_translation(record.fields))
    raise UserError(f"{splits.listing.path} is empty: it contains no records.")


def match_field_case(record: Record, field: str) -> str:
    """Returns the name in `record` that equals `field` but for letter case, or `field` if there is none."""
    if field in record.fields:
        return field
    return next((name for name in record.fields if name.lower() == field.lower()), field)


def choose_text_field(
    string_fields: Sequence[str], other_fields: Sequence[str], location: str, on_error: ErrorHandler = raise_error
) -> str:
    """Chooses the field that contains a document's text.

    Args:
        string_fields: The fields of the first record whose values are strings.
        other_fields: Its other fields.
        location: The record, for a message.
        on_error: Receives the message if the only string field has an uncommon name. It is chosen if this returns.

    Returns:
        "text" in any letter case, or else the only string field.
    """
    all_fields = [*string_fields, *other_fields]
    if "text" in all_fields:
        return "text"
    for name in all_fields:
        if name.lower() == "text":
            return name
    if len(string_fields) == 1 and string_fields[0].lower() in _COMMON_TEXT_FIELDS:
        return string_fields[0]

    message = (
        f"{location} has no field 'text'. Set `field` to the one that contains the text, as in DATA?field=NAME. "
        f"Text fields: {format_name_list(string_fields, _MAX_LISTED_FIELDS) or 'none'}."
    )
    if other_fields:
        message += f" Other fields: {format_name_list(other_fields, _MAX_LISTED_FIELDS)}."
    if len(string_fields) != 1:
        raise UserError(message)
    on_error(message)
    return string_fields[0]


def create_record_parts(splits: SplitFiles, fields: Sequence[str]) -> list[SourcePart]:
    """Returns a part for each file of `splits`, whose examples are the texts of each record's `fields`."""
    return create_file_parts(splits, ["records", fields], functools.partial(_read_fields, tuple(fields)))


def create_example(texts: Sequence[str]) -> Example:
    """Returns `texts` as an example. The sentences of a pair are stripped, and a single document is unchanged."""
    if len(texts) > 1:
        return tuple(map(str.strip, texts))
    return tuple(texts)


def _read_fields(
    names: tuple[str, ...], file: File, portion: Portion = WHOLE_FILE, on_error: ErrorHandler = raise_error
) -> Iterator[Example]:
    for record in read_records(file, names, portion, on_error):
        fields = _flatten_translation(record.fields)
        try:
            texts = [_get_text(fields, name) for name in names]
        except UserError as error:
            on_error(f"{record.location}: {error}")
        else:
            yield create_example(texts)


def _get_text(fields: dict[str, Any], name: str) -> str:
    """Returns a field's text. Null and NaN are empty, as the same table's cell is in CSV."""
    if name not in fields:
        hint = format_suggestion(name, fields) or f" It has: {', '.join(fields):.200}."
        raise UserError(f"no field {name!r}.{hint}")
    value = fields[name]
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if not isinstance(value, str):
        raise UserError(f"{name!r} is not text, but {value!r:.40}.")
    if not value.isascii():
        try:
            value.encode()
        except UnicodeEncodeError as error:
            raise UserError(f"{name!r} is not text: it has the unpaired surrogate {value[error.start]!r}.") from None
    return value


def _flatten_translation(fields: dict[str, Any]) -> dict[str, Any]:
    """Moves the languages to the top level. Hugging Face's translation data nests them under one field."""
    languages = fields.get("translation")
    if isinstance(languages, Mapping):
        return {**fields, **languages}
    return fields
