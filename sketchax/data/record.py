"""The artifact that lets a run be used without its data, and that fixes the rules by which its data is read."""

import contextlib
import dataclasses
import json
from typing import NamedTuple, Self

from sketchax.errors import UserError

RECORD_FILE = "sketchax_data.json"
CURRENT_FORMAT = 3


class ReadingRules(NamedTuple):
    """The rules of one format. A stored run keeps those that it began with, and so its batches.

    Attributes:
        may_stream: Whether a large corpus is streamed.
        may_add_bos: Whether windows on plain text start with `bos` if the tokenizer adds one.
        prefers_conversations: Whether a record with both a conversation and a `text` field is a conversation.
        limits_exact_split: Whether text over 32 MiB has the same split when it is cached as when it is streamed.
    """

    may_stream: bool = True
    may_add_bos: bool = True
    prefers_conversations: bool = True
    limits_exact_split: bool = True


_RULES_BY_FORMAT = {
    1: ReadingRules(may_stream=False, may_add_bos=False, prefers_conversations=False, limits_exact_split=False),
    2: ReadingRules(limits_exact_split=False),
    CURRENT_FORMAT: ReadingRules(),
}


@dataclasses.dataclass(frozen=True)
class DataRecord:
    """The content of `sketchax_data.json`.

    Attributes:
        format: The version of the file and of the `rules`.
        has_documents: Whether the examples are separate texts.
        is_highly_compressed: Whether a source is streamed although the size of its files is below the limit.
        has_conversations: Whether a source holds conversations.
    """

    format: int = CURRENT_FORMAT
    has_documents: bool = True
    is_highly_compressed: bool = False
    has_conversations: bool = False

    @property
    def rules(self) -> ReadingRules:
        """The rules of its format."""
        return _RULES_BY_FORMAT[self.format]

    @classmethod
    def from_json(cls, text: str) -> Self:
        """Parses the file's `text`. Raises a `UserError` if it is invalid or of an unknown format."""
        with contextlib.suppress(ValueError, KeyError, TypeError):
            fields = json.loads(text)
            if fields["format"] in _RULES_BY_FORMAT and "has_documents" in fields:
                return cls(**fields)
        raise UserError(f"The run's {RECORD_FILE} is damaged, or from a newer Sketchax.")

    def to_json(self) -> str:
        """Returns the file's text. Checkpoints hold its digest, so optional fields appear only if they are true."""
        fields = dataclasses.asdict(self)
        return json.dumps({name: value for name, value in fields.items() if value or name == "has_documents"})
