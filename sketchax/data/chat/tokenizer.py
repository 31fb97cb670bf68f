"""The token ids of conversations under a chat template, and their loss mask."""

import datetime
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from sketchax.data.chat.conversations import Conversation, Message, parse_conversation
from sketchax.data.chat.messages import parse_turns
from sketchax.data.iteration import batch_by_size
from sketchax.data.tokenizers.files import get_special_tokens, merge_config_files
from sketchax.data.tokenizers.tokenizer import Tokenizer
from sketchax.errors import UserError
from sketchax.utils import extras

TEMPLATE_FILE = "chat_template.jinja"

# For each answer of a conversation in order, a text and its character ranges to train.
Renderings = Iterator[tuple[str, list[tuple[int, int]]]]

_DISPLAYED_CHARACTERS = 160  # At each end of a span of the example.
_DISPLAYED_SPANS = 6  # Before the last one.
# The library takes over 200 bytes for each token, so only a prefix of a very long text is tokenized.
_MIN_PREFIX_CHARACTERS = 2**18
_PREFIX_MARGIN_TOKENS = 2**10  # The last tokens of a prefix may differ from those of the whole text.


class EncodedConversation(NamedTuple):
    """One conversation's tokens.

    Attributes:
        sequences: The ids and the loss mask of each of its texts that has a target within the limit. A text that
            exceeds the limit ends with its last target.
        is_truncated: Whether a text exceeds the limit.
        token_count: The length of the longest text, or None if some text was not tokenized to its end.
    """

    sequences: list[tuple[np.ndarray, np.ndarray]]
    is_truncated: bool
    token_count: int | None


class _TokenizedText:
    """A text's ids and loss mask, truncated to `limit`.

    Attributes:
        token_count: That of the whole text, or None if only a prefix was tokenized.
    """

    def __init__(self, encoding: Any, is_whole: bool, limit: int | None) -> None:
        self.ids = np.array(encoding.ids[:limit], np.int64)
        offsets = np.fromiter(itertools.chain.from_iterable(encoding.offsets[:limit]), np.int64)
        self.starts = offsets[::2]
        self.ends = offsets[1::2]
        self.mask = np.zeros(len(self.ids), bool)
        self.token_count = len(encoding) if is_whole else None
        self.is_truncated = self.token_count != len(self.ids)

    def add_targets(self, start: int, end: int) -> None:
        """Sets the mask of the tokens that overlap a character range, except the first token, which has no input."""
        if start >= end:
            return
        first_index = self.ends.searchsorted(start, "right") if start else 0
        end_index = self.starts.searchsorted(end)
        self.mask[max(1, first_index) : end_index] = True

    def trim_sequence(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns the ids and the mask. If the text is truncated, they end with its last target."""
        if not self.is_truncated:
            return self.ids, self.mask
        length = np.flatnonzero(self.mask)[-1] + 1
        return self.ids[:length], self.mask[:length]


class ChatTokenizer:
    """A tokenizer with a chat template.

    Args:
        tokenizer: The tokenizer.
        template: The Jinja source.
        date: The date that the template renders. None is today.
        name: What errors call the template.

    Attributes:
        vocab_size: That of `tokenizer`.
        stop_ids: The ids that end an answer.
    """

    def __init__(
        self, tokenizer: Tokenizer, template: str, date: datetime.date | None = None, name: str = "The chat template"
    ) -> None:
        extras.import_optional("jinja2")
        tokenizers = extras.import_optional("tokenizers", "pretrained")
        from sketchax.data.chat.template import ChatTemplate

        self._library = tokenizers.Tokenizer.from_str(tokenizer.files["tokenizer.json"])
        self._library.no_padding()
        self._library.no_truncation()
        variables = {"eos_token": self._library.id_to_token(tokenizer.eos)}
        variables |= get_special_tokens(merge_config_files(tokenizer.files))
        added_ids = {token.content: index for index, token in self._library.get_added_tokens_decoder().items()}
        self.template = ChatTemplate(template, variables, list(added_ids), date, name)
        self.vocab_size = tokenizer.vocab_size
        self.stop_ids = {tokenizer.eos, added_ids.get(self.template.end_marker, tokenizer.eos)}

    def encode_messages(self, messages: Sequence[Message]) -> list[int]:
        """Returns the prompt's ids for the assistant's turn after `messages`, which may be in any supported layout."""
        return self.encode_prompt({"messages": parse_turns(list(messages), "messages")})

    def encode_prompt(self, conversation: Conversation) -> list[int]:
        """Returns the prompt's ids for the assistant's turn after `conversation`."""
        return self._library.encode(self.template.render_prompt(conversation), add_special_tokens=False).ids

    def encode(
        self, rows: Iterable[Mapping[str, Any]], train_on: str = "assistant"
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Tokenizes rows for training.

        Args:
            rows: Rows that have `messages`.
            train_on: `Text.train_on`.

        Yields:
            The ids and the loss mask of each training sequence.
        """
        conversations = (self.template.render_answers(parse_conversation(row), train_on) for row in rows)
        for encoded in self.encode_renderings(conversations):
            yield from encoded.sequences

    def encode_renderings(
        self, conversations: Iterable[Renderings], limit: int | None = None
    ) -> Iterator[EncodedConversation]:
        """Tokenizes rendered conversations.

        Args:
            conversations: Each one's renderings. Those after an answer that starts beyond `limit` are not requested.
            limit: The maximum number of tokens in a sequence.

        Yields:
            Each conversation's tokens, with a sequence for each distinct text.
        """
        # Most conversations have one text, so the first texts of a batch are tokenized in parallel.
        started = map(_peek_first_text, conversations)
        for batch in batch_by_size(started, lambda pair: len(pair[0]) + 1, _MIN_PREFIX_CHARACTERS):
            tokenized_texts = self._tokenize_texts([first_text for first_text, _ in batch], limit)
            for (first_text, renderings), tokenized in zip(batch, tokenized_texts, strict=True):
                yield self._encode_conversation({first_text: tokenized}, renderings, limit)

    def format_sequence(self, ids: np.ndarray, mask: np.ndarray) -> str:
        """Formats a training sequence for display.

        Args:
            ids: Its ids.
            mask: Its loss mask.

        Returns:
            Its text on one line, with the trained spans in «», and with long spans abbreviated.
        """
        spans = []
        for is_trained, pairs in itertools.groupby(zip(ids.tolist(), mask, strict=True), lambda pair: pair[1]):
            text = self._library.decode([token_id for token_id, _ in pairs], skip_special_tokens=False)
            if len(text) > 2 * _DISPLAYED_CHARACTERS:
                text = f"{text[:_DISPLAYED_CHARACTERS]} … {text[-_DISPLAYED_CHARACTERS:]}"
            text = "".join(map(_escape_character, text))
            spans.append(f"«{text}»" if is_trained else text)
        if len(spans) > _DISPLAYED_SPANS + 1:
            spans[_DISPLAYED_SPANS:-1] = [" …"]
        return "".join(spans)

    def _encode_conversation(
        self, tokenized_by_text: dict[str, _TokenizedText], renderings: Renderings, limit: int | None
    ) -> EncodedConversation:
        has_skipped_texts = False
        for text, spans in renderings:
            if text not in tokenized_by_text:
                (tokenized_by_text[text],) = self._tokenize_texts([text], limit)
            tokenized = tokenized_by_text[text]
            for start, end in spans:
                tokenized.add_targets(start, end)
            if tokenized.is_truncated and spans[0][0] >= tokenized.ends[-1]:
                has_skipped_texts = len(tokenized_by_text) > 1
                break
        texts = tokenized_by_text.values()
        token_counts = [text.token_count for text in texts if text.token_count is not None]
        is_count_known = len(token_counts) == len(texts) and not has_skipped_texts
        return EncodedConversation(
            sequences=[text.trim_sequence() for text in texts if text.mask.any()],
            is_truncated=any(text.is_truncated for text in texts),
            token_count=max(token_counts) if is_count_known else None,
        )

    def _tokenize_texts(self, texts: Sequence[str], limit: int | None) -> Iterator[_TokenizedText]:
        initial_length = max(map(len, texts)) if limit is None else _MIN_PREFIX_CHARACTERS
        required_token_count = (limit or 0) + _PREFIX_MARGIN_TOKENS
        encodings = self._library.encode_batch([text[:initial_length] for text in texts], add_special_tokens=False)
        for text, encoding in zip(texts, encodings, strict=True):
            prefix_length = initial_length
            while prefix_length < len(text) and len(encoding) <= required_token_count:
                prefix_length *= 2
                encoding = self._library.encode(text[:prefix_length], add_special_tokens=False)
            yield _TokenizedText(encoding, is_whole=prefix_length >= len(text), limit=limit)


def get_tokenizer_template(tokenizer: Tokenizer) -> str | None:
    """Finds a tokenizer's chat template.

    Args:
        tokenizer: The tokenizer.

    Returns:
        The Jinja source, or None. If the tokenizer also has a `tool_use` template, the result selects that one when
        there are tools, as `transformers` does.
    """
    template = tokenizer.files.get(TEMPLATE_FILE) or merge_config_files(tokenizer.files).get("chat_template")
    if not template:
        return None
    tool_template = None
    if isinstance(template, list):
        template = {entry.get("name"): entry.get("template") for entry in template if isinstance(entry, dict)}
    if isinstance(template, dict):
        tool_template = template.get("tool_use")
        template = template.get("default") or tool_template
    if not isinstance(template, str):
        raise UserError("The tokenizer has no default chat template. Give one as Text.chat_template.")
    if not isinstance(tool_template, str) or tool_template == template:
        return template
    # Jinja drops a template's last newline, and the first one after a tag.
    tool_branch = tool_template.removesuffix("\n")
    default_branch = template.removesuffix("\n")
    return "{% if tools is not none %}\n" + tool_branch + "{%+ else %}\n" + default_branch + "{%+ endif %}"


def _peek_first_text(renderings: Renderings) -> tuple[str, Renderings]:
    """Returns the first text, or "" if there is none, and all the renderings."""
    first = next(renderings, None)
    if first is None:
        return "", renderings
    return first[0], itertools.chain([first], renderings)


def _escape_character(character: str) -> str:
    return character if character.isprintable() else repr(character)[1:-1]
