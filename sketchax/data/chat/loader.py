"""The loader of a source of conversations: it splits them by dialogue, tokenizes them, and packs them into rows."""

import dataclasses
import functools
import itertools
import json
import math
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from sketchax.data.batching.packing import PackedRows, pack_tokens
from sketchax.data.batching.windows import RowLayout
from sketchax.data.chat import dialogues
from sketchax.data.chat.conversations import Conversation, find_ignored_fields, serialize_conversation
from sketchax.data.chat.masked_tokens import (
    ConversationError,
    MaskedRows,
    TokenizationStats,
    read_split_texts,
    write_masked_tokens,
)
from sketchax.data.chat.messages import select_answers
from sketchax.data.chat.settings import ChatSettings
from sketchax.data.chat.tokenizer import ChatTokenizer, Renderings
from sketchax.data.iteration import batch_by_size
from sketchax.data.loaders.base import LoadedDataset, TextLoader, describe_held_out_counts
from sketchax.data.loaders.cached import CachedLoader
from sketchax.data.sources.formats import Record, read_records
from sketchax.data.sources.listing import SPLITS, format_name_list
from sketchax.data.sources.parts import Example, ResolvedSource, SourceRequest
from sketchax.data.splitting import overlap
from sketchax.data.splitting.corpus import Corpus, load_examples
from sketchax.data.token_store.cache import CacheEntry, load_or_build
from sketchax.data.tokenizers.files import get_special_tokens, merge_config_files
from sketchax.data.tokenizers.tokenizer import Tokenizer
from sketchax.errors import UserError

# These are part of the cache's keys.
_READER_VERSION = 3  # Raise it when a row's `Conversation` or the split would change.
_TOKENS_VERSION = 3  # Raise it when a conversation's tokens or `TokenizationStats` would change.

_MAX_SAMPLED_ROWS = 2**10
_PASSAGE_BYTES = 2**11
_TEXT_BLOCK_BYTES = 2**20
_MAX_MEMOIZED_CHARACTERS = 2**25
_MAX_IGNORED_FIELDS = 100
_MAX_LISTED_FIELDS = 20


class ConversationLoader(CachedLoader):
    """Loads conversations.

    Args:
        source: The source's parts.
        request: How to split it.
        chat: How to render it.

    Attributes:
        fields: The fields of a row that hold its conversation.
    """

    def __init__(self, source: ResolvedSource, request: SourceRequest, chat: ChatSettings) -> None:
        super().__init__(source, request)
        self.chat = chat
        self.fields = source.origins["field"].split(", ")
        self._files = [file for part in source.parts for file in part.files]

    @functools.cached_property
    def corpus(self) -> Corpus:
        memo = _ExampleMemo()
        parts = []
        for part in self.source.parts:
            key = [part.key, _READER_VERSION, type(self).__name__]
            parts.append(dataclasses.replace(part, key=key, read=functools.partial(memo.read_examples, part.read)))
        return load_examples(self.source.name, parts, self.request.held_out, self.select_held_out)

    def select_held_out(self, examples: Iterator[Example], fraction: float) -> np.ndarray:
        """Returns whether each of the training `examples` is held out. They are split by dialogue."""
        return dialogues.select_held_out((text for (text,) in examples), fraction)

    def render_answers(self, tokenizer: ChatTokenizer, conversation: Conversation) -> Renderings:
        """Yields the texts of `conversation`, and the ranges in them to train."""
        return tokenizer.template.render_answers(conversation, self.chat.train_on)

    def load(self, layout: RowLayout) -> LoadedDataset:
        split_lines = self.check_splits()
        if layout.eval_tokens:
            raise UserError("eval_tokens is for plain text and token shards. For documents, set eval_examples.")
        tokens = self._load_tokens(layout.tokenizer, layout.length)
        stats = TokenizationStats(**tokens.info)
        self._check_has_targets(stats, layout.length)
        self.chat.register_max_id(self.source.name, stats.max_id)
        assert stats.preview_prompt is not None
        self.chat.preview_prompt = stats.preview_prompt

        packed = pack_tokens(tokens, stats.sequence_counts, layout.length, _keep_sequences_whole, "conversations")
        train_count, eval_count, test_count = (packed.info[split]["rows"] for split in SPLITS)
        loaded = LoadedDataset(
            self._format_description(stats, packed.info["train"]["tokens"], layout),
            tokens.digest + packed.digest,
            (train_count, eval_count, test_count),
            MaskedRows(PackedRows(tokens, packed, "train", 1, layout.length, 1)),
            MaskedRows(PackedRows(tokens, packed, "held", 1, layout.length, 1)),
        )
        if ignored_fields := self._list_ignored_fields():
            split_lines.append(f"ignored fields: {format_name_list(ignored_fields, _MAX_LISTED_FIELDS)}")
        return loaded.add_description_lines(split_lines)

    def measure_overlap(self, training: TextLoader) -> dict[str, float]:
        if not isinstance(training, ConversationLoader):
            return super().measure_overlap(training)
        return {
            split: dialogues.measure_trained_fraction(self._index_exchanges(split), training._training_exchanges)
            for split in self._held_out_splits
        }

    def sample_held_out_passages(self) -> dict[str, list[bytes]]:
        return {split: self._sample_answers(split) for split in self._held_out_splits}

    def read_training_text(self) -> Iterable[bytes]:
        turns = (turn for conversation in self._read_conversations("train") for turn in conversation["messages"])
        lines = (f"{turn['content']}\n".encode() for turn in turns)
        return map(b"".join, batch_by_size(lines, len, _TEXT_BLOCK_BYTES))

    @property
    def _overlap_key(self) -> list[object]:
        return [*super()._overlap_key, self.chat.train_on]

    @functools.cached_property
    def _training_exchanges(self) -> dialogues.Exchanges:
        return self._index_exchanges("train")

    def _load_tokens(self, tokenizer: Tokenizer, length: int) -> CacheEntry:
        def write_tokens(directory: Path) -> dict[str, Any]:
            chat_tokenizer = self.chat.create_tokenizer(tokenizer)
            render_answers = functools.partial(self.render_answers, chat_tokenizer)
            stats = write_masked_tokens(directory, self.corpus, chat_tokenizer, render_answers, length)
            return dataclasses.asdict(stats)

        template = self.chat.read_template(tokenizer)
        key = {
            "version": [_TOKENS_VERSION, type(self).__name__],
            "corpus": [self.corpus.entry.digest, self.corpus.entry.info],
            "tokenizer": [tokenizer.digest, get_special_tokens(merge_config_files(tokenizer.files))],
            "template": [template, self.chat.get_rendered_date(template)],
            "train_on": self.chat.train_on,
            "length": length,
        }
        try:
            return load_or_build("chat", key, write_tokens)
        except ConversationError as error:
            raise UserError(f"{self._locate_row(error.text)}: {error}") from None

    def _check_has_targets(self, stats: TokenizationStats, length: int) -> None:
        if not stats.conversation_counts["eval"]:
            split_name = "held-out"
        elif not stats.conversation_counts["train"] and not self.request.scoring:
            split_name = "training"
        else:
            return
        message = f"{self.source.name} has no {split_name} conversation with anything to learn."
        raise UserError(" ".join([message, *stats.describe_irregular_conversations(length)]))

    def _format_description(self, stats: TokenizationStats, train_token_count: int, layout: RowLayout) -> str:
        tokenizer = layout.tokenizer
        counts = stats.conversation_counts
        if self.request.scoring:
            lines = [f"{self.source.name}: {counts['eval']:,} conversations"]
        else:
            lines = [
                f"{self.source.name}: {counts['train']:,} conversations ({train_token_count:,} {tokenizer.unit}, "
                f"{stats.trained_token_count:,} of them trained on) for training and {describe_held_out_counts(counts)}"
            ]
        template_words = set(re.findall(r"\w+", self.chat.read_template(tokenizer)))
        if ignored_fields := [name for name in stats.extra_turn_fields if name not in template_words]:
            lines.append(f"  ignored fields of turns: {format_name_list(ignored_fields, _MAX_LISTED_FIELDS)}")
        lines += stats.describe_irregular_conversations(layout.length)
        if not self.request.scoring:
            if not self.chat.has_template(tokenizer):
                lines.append("The tokenizer has no chat template, so the run has a plain one.")
            lines.append(f"An example, with the trained tokens in «»: {stats.example}")
        return "\n".join(lines)

    def _read_conversations(self, split: str) -> Iterator[Conversation]:
        return map(json.loads, read_split_texts(self.corpus, split))

    def _index_exchanges(self, split: str) -> dialogues.Exchanges:
        return dialogues.index_exchanges(self._read_conversations(split), self.chat.train_on)

    def _sample_answers(self, split: str) -> list[bytes]:
        """Returns passages of the scored answers of evenly spaced rows, with each answer on lines of its own."""
        stride = math.ceil(self.corpus.entry.info[split] / _MAX_SAMPLED_ROWS)
        answers = []
        for conversation in itertools.islice(self._read_conversations(split), 0, None, stride):
            turns = conversation["messages"]
            answers += [turns[index]["content"] for index in select_answers(turns, self.chat.train_on)]
        text = "\n".join(["", *answers, ""]).encode()
        return [text[start : start + _PASSAGE_BYTES] for start in overlap.compute_probe_positions(len(text))]

    def _read_records(self) -> Iterator[Record]:
        return itertools.chain.from_iterable(map(read_records, self._files))

    def _list_ignored_fields(self) -> list[str]:
        def scan_records(_: Path) -> dict[str, Any]:
            names: dict[str, None] = {}
            for record in self._read_records():
                names |= dict.fromkeys(find_ignored_fields(record.fields, self.fields))
                if len(names) >= _MAX_IGNORED_FIELDS:
                    break
            return {"names": list(names)}

        return load_or_build("ignored", [_READER_VERSION, self.fields], scan_records, self._files).info["names"]

    def _locate_row(self, text: str) -> str:
        """Finds the row of a conversation's JSON. The corpus does not store locations, so equal rows stay equal."""
        for record in self._read_records():
            if serialize_conversation(record.fields, self.fields, record.location) == text:
                return record.location
        return f"{self.source.name}, {text:.150}"


class _ExampleMemo:
    """Keeps parsed conversations in memory, up to a limit. The split and the cache each read them once."""

    def __init__(self) -> None:
        self._examples_by_reader: dict[Callable[[], Iterable[Example]], list[Example]] = {}
        self._character_count = 0

    def read_examples(self, read: Callable[[], Iterable[Example]]) -> Iterator[Example]:
        if read in self._examples_by_reader:
            yield from self._examples_by_reader[read]
            return
        examples = []
        for example in read():
            self._character_count += len(example[0])
            if self._character_count <= _MAX_MEMOIZED_CHARACTERS:
                examples.append(example)
            yield example
        if self._character_count <= _MAX_MEMOIZED_CHARACTERS:
            self._examples_by_reader[read] = examples


def _keep_sequences_whole(
    starts: np.ndarray, lengths: np.ndarray, is_training: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    return np.arange(len(starts)), starts, lengths - 1
