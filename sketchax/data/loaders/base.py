"""What a loader does, and what it returns."""

import abc
import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, Self

from sketchax.data.batching.rows import ConcatenatedRows, RowStream, ShuffledStream, TokenRows
from sketchax.data.batching.windows import RowLayout, Windows
from sketchax.data.sources.parts import CONVERSATIONS, DOCUMENTS, ResolvedSource, SourceRequest
from sketchax.data.splitting import overlap
from sketchax.data.token_store.arrays import TokenArray
from sketchax.data.tokenizers.vocabularies import TrainingSample
from sketchax.errors import UserError


class MixtureComponent(NamedTuple):
    """One source's weight in a held-out split of a mixture, and the indices of its rows in `LoadedDataset.held`."""

    fraction: float
    indices: range


@dataclasses.dataclass(frozen=True)
class LoadedDataset:
    """The rows of a source or of a mixture.

    Attributes:
        description: What the data is, and its size.
        digest: A digest of the rows.
        sizes: The number of rows of train, eval and test.
        train: The training rows, as a stream or as a table to shuffle.
        held: The rows of eval, and then those of test.
        opening: The start of the held-out text, where it is known without decoding.
        components: For a mixture, its sources by split and name.
    """

    description: str
    digest: str
    sizes: tuple[int, int, int]
    train: TokenRows | RowStream
    held: TokenRows
    _: dataclasses.KW_ONLY
    opening: bytes = b""
    components: Mapping[str, Mapping[str, MixtureComponent]] = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def stream(self) -> RowStream:
        """The training rows in the order of training."""
        if isinstance(self.train, RowStream):
            return self.train
        return ShuffledStream(self.train.gather_rows, self.sizes[0])

    def add_description_lines(self, lines: Sequence[str]) -> Self:
        """Returns a copy with `lines` indented under the first line of the description."""
        first_line, *other_lines = self.description.split("\n")
        indented_lines = [f"  {line}" for line in lines]
        return dataclasses.replace(self, description="\n".join([first_line, *indented_lines, *other_lines]))


class TextLoader(abc.ABC):
    """Takes one source of text through splitting, tokenization and batching. It reads nothing until it is called.

    Args:
        source: The source's files.
        request: How to split them.
    """

    def __init__(self, source: ResolvedSource, request: SourceRequest) -> None:
        self.source = source
        self.request = request
        self.has_documents = source.kind in (DOCUMENTS, CONVERSATIONS)

    @abc.abstractmethod
    def sample_training_text(self) -> TrainingSample:
        """Returns training text to fit a tokenizer to."""

    @abc.abstractmethod
    def load(self, layout: RowLayout) -> LoadedDataset:
        """Checks the splits, and returns their rows in this `layout`."""

    @abc.abstractmethod
    def sample_held_out_passages(self) -> dict[str, list[bytes]]:
        """Returns passages from all over the text of "eval", and of any "test". Shards must be loaded first."""

    @abc.abstractmethod
    def read_training_text(self) -> Iterable[bytes]:
        """Returns the training text in blocks, or a sample of it if the source is large."""

    def measure_overlap(self, training: "TextLoader") -> dict[str, float]:
        """Returns the fraction of each held-out split that `training`, which may be this loader, trains on."""
        return overlap.measure_text_overlap(self._held_out_passages, training.read_training_text)

    @functools.cached_property
    def _held_out_passages(self) -> dict[str, list[bytes]]:
        return self.sample_held_out_passages()


def create_held_out_windows(
    held_out_tokens: Sequence[TokenArray], layout: RowLayout, has_documents: bool
) -> tuple[int, int, TokenRows]:
    """Covers the held-out tokens with windows.

    Args:
        held_out_tokens: The tokens of eval, and those of test if there is such a split.
        layout: The layout of a row.
        has_documents: Whether the tokens are documents.

    Returns:
        The number of eval rows, the number of test rows, and the rows.
    """
    splits = [Windows(tokens, layout, has_documents, layout.eval_tokens) for tokens in held_out_tokens]
    eval_count, *test_counts = [windows.row_count for windows in splits]
    rows = ConcatenatedRows([(windows, range(windows.row_count)) for windows in splits])
    return eval_count, sum(test_counts), rows


def load_windows(
    name: str,
    digest: str,
    training_tokens: TokenArray | None,
    held_out_tokens: Sequence[TokenArray],
    layout: RowLayout,
    has_documents: bool = False,
) -> LoadedDataset:
    """Covers each split's tokens with windows.

    Args:
        name: The name of the source.
        digest: A digest of the tokens.
        training_tokens: The tokens to train on. With None, the source is only scored.
        held_out_tokens: The tokens of eval, and those of test if there is such a split.
        layout: The layout of a row.
        has_documents: Whether the tokens are documents.

    Returns:
        The rows.

    Raises:
        UserError: A split has too few tokens.
    """
    unit = layout.tokenizer.unit
    eval_tokens, *test_tokens = held_out_tokens
    is_too_small = len(eval_tokens) < 2
    if training_tokens is None:
        summary = f"{len(eval_tokens):,} {unit}"
        requirement = "2."
    else:
        is_too_small = is_too_small or len(training_tokens) <= layout.length
        summary = f"{len(training_tokens):,} {unit} for training and {len(eval_tokens):,} held out"
        for tokens in test_tokens:
            summary += f", {len(tokens):,} more for a test"
        requirement = f"{layout.length + 1:,} and 2. Give more text, or change sequence_length or held_out."
    if is_too_small:
        raise UserError(f"{name} is too small: it gives {summary}, and needs {requirement}")
    if layout.eval_tokens and layout.eval_tokens < len(eval_tokens):
        summary += f"; the first {layout.eval_tokens:,} held-out {unit} are scored"
    if layout.bos_first and not has_documents:
        digest += " bos first"

    if training_tokens is None:
        stream = Windows(eval_tokens, layout, has_documents).create_stream()
        train_count = 0
    else:
        stream = Windows(training_tokens, layout, has_documents).create_stream()
        train_count = stream.row_count
    eval_count, test_count, held_out_rows = create_held_out_windows(held_out_tokens, layout, has_documents)
    return LoadedDataset(f"{name}: {summary}", digest, (train_count, eval_count, test_count), stream, held_out_rows)


def check_token_id(max_id: int, embedding_size: int | None, name: str) -> None:
    """Raises a `UserError` if `max_id`, of the text called `name`, has no row in a table of `embedding_size` rows."""
    if embedding_size is not None and max_id >= embedding_size:
        raise UserError(
            f"{name} has the token {max_id:,}, which the tokenizer defines but the model's embedding table of "
            f"{embedding_size:,} rows lacks. Remove that added token from the text."
        )


def describe_held_out_counts(counts: Mapping[str, int]) -> str:
    """Returns the part of a description that gives `counts["eval"]` and `counts["test"]`."""
    description = f"{counts['eval']:,} held out"
    if counts["test"]:
        description += f", {counts['test']:,} more for a test"
    return description
