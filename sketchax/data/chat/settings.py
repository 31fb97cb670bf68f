"""A data set's settings for conversations, and the part of them that a run stores."""

import datetime
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sketchax.data.chat.conversations import Conversation
from sketchax.data.chat.tokenizer import TEMPLATE_FILE, ChatTokenizer, get_tokenizer_template
from sketchax.data.loaders.base import check_token_id
from sketchax.data.sources.files import Source, parse_local_source, read_chunks
from sketchax.data.tokenizers.tokenizer import Tokenizer
from sketchax.errors import UserError, check_choice

_RECORD_FILE = "sketchax_chat.json"
_FORMAT = 2  # `sketchax.migrations.chat` reads the data of a run with format 1.
_PLAIN_TEMPLATE = (  # For a tokenizer that has no template.
    "{{ bos_token }}{% for message in messages %}"
    "{{ message.role | capitalize + ':\\n' + message.content + eos_token + '\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ 'Assistant:\\n' }}{% endif %}"
)


class ChatSettings:
    """How a data set renders its conversations. All sources of a mixture share one instance.

    Args:
        train_on: The tokens that the loss is on: each "assistant" turn's, the "last" one's, or "all".
        template: A Jinja file to use instead of the tokenizer's chat template.
        tokenizer_name: The published tokenizer's name, for errors about its template.

    Attributes:
        preview_prompt: A held-out conversation up to its first answer, once a source is loaded.
        format: The format of the run's `sketchax_chat.json`.
        embedding_size: The number of rows in the model's embedding table, if the tokenizer has more ids.
    """

    def __init__(
        self, train_on: str = "assistant", template: Source | None = None, tokenizer_name: str | None = None
    ) -> None:
        check_choice("train_on", train_on, ("assistant", "last", "all"))
        self.train_on = train_on
        self.preview_prompt: Conversation = {"messages": []}
        self.format = _FORMAT
        self.embedding_size: int | None = None
        self._max_ids_by_source: dict[str, int] = {}
        self._template_path = template
        self._tokenizer_name = tokenizer_name
        self._date = datetime.date.today()  # A run stores it, so that a template that renders it gives the same tokens.
        self._uses_stored_template = False

    def limit_token_ids(self, embedding_size: int | None) -> None:
        """Sets `embedding_size`. A source with an id beyond it raises a `UserError`, now or when it is loaded."""
        self.embedding_size = embedding_size
        for source_name, max_id in self._max_ids_by_source.items():
            check_token_id(max_id, embedding_size, source_name)

    def register_max_id(self, source_name: str, max_id: int) -> None:
        """Records the greatest token id of a loaded source, and checks it against `embedding_size`."""
        self._max_ids_by_source[source_name] = max_id
        check_token_id(max_id, self.embedding_size, source_name)

    def has_template(self, tokenizer: Tokenizer) -> bool:
        """Returns whether the user or `tokenizer` gives a template."""
        return self._template_path is not None or get_tokenizer_template(tokenizer) is not None

    def read_template(self, tokenizer: Tokenizer) -> str:
        """Returns the Jinja source of the user's template, or else of that of `tokenizer`, or else of a plain one."""
        if self._template_path is None or self._uses_stored_template:
            return get_tokenizer_template(tokenizer) or _PLAIN_TEMPLATE
        return "".join(read_chunks(parse_local_source(self._template_path)))

    def get_rendered_date(self, template: str) -> str | None:
        """Returns the date in ISO format if `template` renders it, and otherwise None."""
        return self._date.isoformat() if "strftime_now" in template else None

    def create_tokenizer(self, tokenizer: Tokenizer) -> ChatTokenizer:
        """Returns `tokenizer` combined with the template."""
        if self._template_path is not None:
            name = f"The chat template in {self._template_path}"
        elif self.has_template(tokenizer):
            name = f"The chat template of {self._tokenizer_name or 'the tokenizer'}"
        else:
            name = "The chat template for a tokenizer with none"
        return ChatTokenizer(tokenizer, self.read_template(tokenizer), self._date, name)

    def artifacts(self, tokenizer: Tokenizer) -> dict[str, str]:
        """Returns the files, by name, that a run stores beside those of `tokenizer`."""
        template = self.read_template(tokenizer)
        record = {"format": self.format, "file": self._get_template_name(), "date": self.get_rendered_date(template)}
        return {TEMPLATE_FILE: template, _RECORD_FILE: json.dumps(record)}

    def use_artifacts(self, files: Mapping[str, str]) -> None:
        """Takes the date and the format from a run's `files`, and its template unless another file is configured."""
        if _RECORD_FILE not in files:
            return
        record = _parse_record(files)
        self.format = record["format"]
        self._uses_stored_template = record["file"] == self._get_template_name()
        if record["date"]:
            self._date = datetime.date.fromisoformat(record["date"])

    def _get_template_name(self) -> str | None:
        return None if self._template_path is None else Path(self._template_path).name


def prepare_warm_start(files: Mapping[str, str]) -> dict[str, str]:
    """Converts a run's artifacts for a new run that starts from its weights.

    Args:
        files: The artifacts by name.

    Returns:
        Artifacts with which the new run has the current format, and reads its own `chat_template` file.
    """
    if _RECORD_FILE not in files:
        return dict(files)
    record = _parse_record(files) | {"format": _FORMAT, "file": None}
    return {**files, _RECORD_FILE: json.dumps(record)}


def _parse_record(files: Mapping[str, str]) -> dict[str, Any]:
    record = json.loads(files[_RECORD_FILE])
    if record["format"] not in range(1, _FORMAT + 1):
        raise UserError(f"The run's {_RECORD_FILE} has format {record['format']}, which is from a newer Sketchax.")
    return record
