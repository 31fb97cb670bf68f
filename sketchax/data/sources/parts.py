"""The interface between a source and a data set: a request to read it, and its unread parts."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Iterable, Sequence

from sketchax.data.sources.files import ErrorHandler, Source, raise_error
from sketchax.data.sources.listing import SPLITS, Listing
from sketchax.data.sources.splits import SplitFiles, describe_held_out_fraction, format_origins
from sketchax.storage import File

# The kinds of source. They appear in messages and in the cache's keys.
PLAIN_TEXT = "plain text"
DOCUMENTS = "documents"
CONVERSATIONS = "conversations"
TOKEN_SHARDS = "token shards"
PAIRS = "pairs"

Example = tuple[str, ...]
"""One text, or a source sentence and its translation."""


@dataclasses.dataclass(frozen=True)
class SourceRequest:
    """How a data set reads a source.

    Attributes:
        held_out: The fraction of the data to hold out if the source has no eval split.
        field: The field that contains a document's text. If it is empty, every file is plain text.
        eval_source: A second source, which replaces the eval split.
        scoring: Whether to read only `split`, as the "eval" split.
        split: The split to score. None is the first held-out one.
        on_error: Receives the message for an ambiguous split or field. It returns only for a stored run that is being
            read and not trained.
        is_conversation: Receives the field names of the first record, and returns whether it may be a conversation.
    """

    held_out: float
    field: str | None = None
    eval_source: Source | None = None
    scoring: bool = False
    split: str | None = None
    on_error: ErrorHandler = raise_error
    is_conversation: Callable[[Collection[str]], bool] = bool


@dataclasses.dataclass(frozen=True)
class SourcePart:
    """Examples of one split, usually those of one file.

    Attributes:
        split: "train", "eval" or "test".
        files: The files that `read` reads.
        key: A JSON value that, with the content of `files`, determines what `read` yields.
        read: Streams the examples.
        takes_portion: Whether `read` also accepts a `Portion` of a divisible file, and an `ErrorHandler`.
    """

    split: str
    files: Sequence[File]
    key: object
    read: Callable[..., Iterable[Example]]
    takes_portion: bool = False


@dataclasses.dataclass(frozen=True)
class ResolvedSource:
    """A source whose files have been assigned to splits.

    Attributes:
        name: The source, for messages.
        kind: `PLAIN_TEXT`, `DOCUMENTS`, `CONVERSATIONS`, `TOKEN_SHARDS` or `PAIRS`.
        parts: Its parts, none of which has been read yet.
        origins: The text that a description shows for each split, for "field" and for "not read".
        listing: Its files and options.
    """

    name: str
    kind: str
    parts: list[SourcePart]
    origins: dict[str, str]
    listing: Listing

    def get_files(self, split: str) -> list[File]:
        """Returns the files of the parts in `split`."""
        return [file for part in self.parts if part.split == split for file in part.files]

    def describe_splits(self, held_out: float) -> list[str]:
        """Describes which files are in which split, and which field is read.

        Args:
            held_out: The fraction of the data that is held out if there are no eval files.

        Returns:
            Lines such as "train: a.txt, b.txt".
        """
        origins = dict(self.origins)
        if not origins.get("eval"):
            origins["eval"] = describe_held_out_fraction(held_out)
        if not any(part.split == "train" for part in self.parts):
            origins["scored"] = origins.pop("eval")
        return format_origins(origins)


def create_file_parts(splits: SplitFiles, key: object, read: Callable[..., Iterable[Example]]) -> list[SourcePart]:
    """Creates one part for each file.

    Args:
        splits: The files.
        key: The `key` of every part.
        read: Takes a file and, optionally, a `Portion` and an `ErrorHandler`.

    Returns:
        The parts of "train", then "eval", then "test".
    """
    return [
        SourcePart(split, [file], key, functools.partial(read, file), takes_portion=True)
        for split in SPLITS
        for file in splits.files[split]
    ]
