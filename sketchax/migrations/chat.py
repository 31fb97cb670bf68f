"""Loading the conversations of a run whose `sketchax_chat.json` has format 1.

Such a run split its rows by a hash of their JSON, and not by dialogue. It keeps that split when it resumes, with the
current reader and renderer. To score it on exactly the text that it was trained on, `replay_loader` also restores the
reader and the renderer of `chat_format_1`.
"""

import functools
import itertools
from collections.abc import Iterator

import numpy as np

from sketchax.data import Dataset, Text
from sketchax.data.chat.conversations import Conversation
from sketchax.data.chat.loader import ConversationLoader
from sketchax.data.chat.tokenizer import ChatTokenizer, Renderings
from sketchax.data.loaders.base import TextLoader
from sketchax.data.sources.parts import Example, SourcePart
from sketchax.data.splitting.corpus import Corpus, load_examples
from sketchax.data.splitting.hashing import compute_hash_threshold, hash_text
from sketchax.migrations import chat_format_1


class _Format1SplitLoader(ConversationLoader):
    """Holds out the rows that format 1 did."""

    def select_held_out(self, examples: Iterator[Example], fraction: float) -> np.ndarray:
        parts = [part for part in self._create_format_1_parts() if part.split == "train"]

        def read_examples() -> Iterator[Example]:
            return itertools.chain.from_iterable(part.read() for part in parts)

        threshold = compute_hash_threshold(read_examples(), fraction)
        return np.fromiter((hash_text(text) < threshold for (text,) in read_examples()), bool)

    def _create_format_1_parts(self) -> list[SourcePart]:
        parts = []
        for part in self.source.parts:
            read = functools.partial(chat_format_1.read_rows, self.fields, *part.files)
            parts.append(SourcePart(part.split, part.files, ["format 1", self.fields], read))
        return parts


class _Format1ReplayLoader(_Format1SplitLoader):
    """Reads, splits and renders the rows as format 1 did."""

    @functools.cached_property
    def corpus(self) -> Corpus:
        return load_examples(
            self.source.name, self._create_format_1_parts(), self.request.held_out, self.select_held_out
        )

    def render_answers(self, tokenizer: ChatTokenizer, conversation: Conversation) -> Renderings:
        return chat_format_1.render_answers(tokenizer.template, conversation, self.chat.train_on)


def migrate_chat(dataset: Dataset) -> None:
    """Makes a data set keep the split of a run with chat format 1.

    Args:
        dataset: Any data set, after `use_artifacts` and before it reads its sources.
    """
    if isinstance(dataset, Text) and dataset.chat.format == 1:
        dataset.conversation_loader_type = _Format1SplitLoader


def replay_loader(loader: TextLoader) -> TextLoader:
    """Replaces a loader with the one that a stored run used.

    Args:
        loader: A loader of a data set to which `migrate_chat` was applied.

    Returns:
        A loader that reads and renders as format 1 did, or `loader` if it is not for conversations of that format.
    """
    if isinstance(loader, _Format1SplitLoader):
        return _Format1ReplayLoader(loader.source, loader.request, loader.chat)
    return loader
