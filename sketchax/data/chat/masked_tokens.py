"""Conversations in the token store. Each token is stored as twice its id, plus 1 if the loss is on it.

The loss mask therefore passes through packing and batching with the tokens, and needs no array of its own.
"""

import dataclasses
import itertools
import json
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from sketchax.data.batching.packing import PackedRows
from sketchax.data.batching.rows import Batch
from sketchax.data.chat.conversations import Conversation
from sketchax.data.chat.messages import Turn
from sketchax.data.chat.tokenizer import ChatTokenizer, EncodedConversation, Renderings
from sketchax.data.sources.listing import SPLITS
from sketchax.data.splitting.corpus import Corpus
from sketchax.data.token_store.cache import create_array_file
from sketchax.errors import UserError

_SPLITS_BY_PARTITION = {"train": ("train",), "held": ("eval", "test")}


class ConversationError(UserError):
    """The template cannot render a conversation, whose JSON is `text`."""

    def __init__(self, message: str, text: str) -> None:
        super().__init__(message)
        self.text = text


@dataclasses.dataclass
class TokenizationStats:
    """A summary of tokenized conversations. It is the `info` of their cache entry.

    Attributes:
        conversation_counts: The number of conversations that have a sequence, by split.
        sequence_counts: The number of their sequences, by split.
        truncated_count: The number of conversations that are cut to the row length.
        too_long_count: The number that are dropped, because no answer starts within the row length.
        unanswered_count: The number that are dropped, because every answer is empty or masked.
        multi_sequence_count: The number that have more than one sequence.
        trained_token_count: The number of targets in the training split.
        max_id: The greatest token id.
        max_token_count: The length of the longest text, or None if some text was not tokenized to its end.
        extra_turn_fields: The keys of turns that Sketchax only passes to the template.
        example: The first training sequence, formatted for display.
        preview_prompt: The first evaluation conversation, up to its first answer.
    """

    conversation_counts: dict[str, int] = dataclasses.field(default_factory=lambda: dict.fromkeys(SPLITS, 0))
    sequence_counts: dict[str, int] = dataclasses.field(default_factory=lambda: dict.fromkeys(SPLITS, 0))
    truncated_count: int = 0
    too_long_count: int = 0
    unanswered_count: int = 0
    multi_sequence_count: int = 0
    trained_token_count: int = 0
    max_id: int = 0
    max_token_count: int | None = 0
    extra_turn_fields: list[str] = dataclasses.field(default_factory=list)
    example: str | None = None
    preview_prompt: Conversation | None = None

    def add_conversation(self, encoded: EncodedConversation, split: str) -> None:
        """Counts one conversation of `split`."""
        if self.max_token_count is None or encoded.token_count is None:
            self.max_token_count = None
        else:
            self.max_token_count = max(self.max_token_count, encoded.token_count)
        if not encoded.sequences:
            if encoded.is_truncated:
                self.too_long_count += 1
            else:
                self.unanswered_count += 1
            return
        self.conversation_counts[split] += 1
        self.sequence_counts[split] += len(encoded.sequences)
        self.truncated_count += encoded.is_truncated
        self.multi_sequence_count += len(encoded.sequences) > 1
        for ids, mask in encoded.sequences:
            self.max_id = max(self.max_id, int(ids.max()))
            if split == "train":
                self.trained_token_count += int(mask.sum())

    def describe_irregular_conversations(self, length: int) -> list[str]:
        """Returns a line for each kind of conversation that is not one whole sequence in rows of `length`."""
        lines = []
        if long_count := self.truncated_count + self.too_long_count:
            line = (
                f"Too long for sequence_length = {length:,}: {long_count:,} conversations, of which "
                f"{self.truncated_count:,} are cut short and {self.too_long_count:,} left out, since no answer starts "
                "within it."
            )
            if self.max_token_count:
                line += f" Text.sequence_length = {self.max_token_count - 1} holds them all."
            lines.append(line)
        if self.unanswered_count:
            lines.append(
                f"Left out, since every answer is empty or has weight 0: {self.unanswered_count:,} conversations."
            )
        if self.multi_sequence_count:
            lines.append(
                "Split into several sequences, since the template rewrites earlier turns: "
                f"{self.multi_sequence_count:,} conversations."
            )
        return lines


class MaskedRows:
    """Decodes packed `rows` of stored tokens into ids and loss `weights`."""

    def __init__(self, rows: PackedRows) -> None:
        self._rows = rows

    def gather_rows(self, keys: np.ndarray) -> list[Batch]:
        (batch,) = self._rows.gather_rows(keys)
        weights = (batch["targets"] & 1).astype(np.float32)
        return [batch | {"inputs": batch["inputs"] >> 1, "targets": batch["targets"] >> 1, "weights": weights}]


def write_masked_tokens(
    directory: Path,
    corpus: Corpus,
    tokenizer: ChatTokenizer,
    render_answers: Callable[[Conversation], Renderings],
    length: int,
) -> TokenizationStats:
    """Tokenizes conversations into the arrays "train" and "held", with "train_edges" and "held_edges" between them.

    Args:
        directory: The directory of the new cache entry.
        corpus: The JSON of each `Conversation`.
        tokenizer: The tokenizer.
        render_answers: Gives a conversation's texts and the ranges in them to train.
        length: The number of targets in a row.

    Returns:
        The summary.

    Raises:
        ConversationError: The template cannot render a conversation.
    """
    import tqdm

    dtype = np.min_scalar_type(2 * tokenizer.vocab_size - 1)
    stats = TokenizationStats()
    turn_fields: set[str] = set()

    def render_text(text: bytes) -> Renderings:
        conversation = json.loads(text)
        turn_fields.update(*conversation["messages"])
        try:
            yield from render_answers(conversation)
        except UserError as error:
            raise ConversationError(str(error), text.decode()) from None

    for partition, splits in _SPLITS_BY_PARTITION.items():
        with (
            create_array_file(directory, partition, dtype) as token_file,
            create_array_file(directory, f"{partition}_edges", np.int64) as edge_file,
        ):
            token_count = 0
            edge_file.write(np.int64(token_count).tobytes())
            for split in splits:
                texts, texts_to_render = itertools.tee(read_split_texts(corpus, split))
                results = tokenizer.encode_renderings(map(render_text, texts_to_render), length + 1)
                progress = tqdm.tqdm(
                    results, "Tokenizing", corpus.entry.info[split], delay=2, leave=False, disable=None
                )
                for encoded, text in zip(progress, texts, strict=True):
                    stats.add_conversation(encoded, split)
                    for ids, mask in encoded.sequences:
                        token_count += len(ids)
                        token_file.write((2 * ids + mask).astype(dtype).data)
                        edge_file.write(np.int64(token_count).tobytes())
                    if encoded.sequences and split == "train" and stats.example is None:
                        stats.example = tokenizer.format_sequence(*encoded.sequences[0])
                    if encoded.sequences and split == "eval" and stats.preview_prompt is None:
                        stats.preview_prompt = _truncate_before_answer(json.loads(text))
    stats.extra_turn_fields = sorted(turn_fields - Turn.__annotations__.keys())
    return stats


def read_split_texts(corpus: Corpus, split: str) -> Iterator[bytes]:
    """Yields the JSON of each conversation in `split` of `corpus`."""
    counts = corpus.entry.info
    texts = corpus.read_texts("train" if split == "train" else "held")
    start = counts["eval"] if split == "test" else 0
    return itertools.islice(texts, start, start + counts[split])


def _truncate_before_answer(conversation: Conversation) -> Conversation:
    first_turn, *later_turns = conversation["messages"]
    prompt_turns = itertools.takewhile(lambda turn: turn["role"] != "assistant", later_turns)
    conversation["messages"] = [first_turn, *prompt_turns]
    return conversation
