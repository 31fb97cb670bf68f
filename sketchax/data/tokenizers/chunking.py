"""Splitting a long text into chunks whose ids concatenate to those of the whole text.

The `tokenizers` library takes over 100 bytes for each token, so it is never given a long text at once.
"""

import itertools
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

_CHUNK_CHARACTERS = 2**14
_CONTEXT_CHARACTERS = 128
_MAX_ARBITRARY_CUTS = 12  # The positions to try where there is no word boundary.
_WORD_BOUNDARY = re.compile(r"(?<=\w)(?= \w)|(?<=\S\n)(?=\S)")


class Chunk(NamedTuple):
    """A part of a text.

    Attributes:
        text: The part, after some context from the previous chunk. The context keeps the tokenizer from treating
            the part as the start of a text, for example by prepending a space.
        context_token_count: The number of leading ids that belong to the context.
    """

    text: str
    context_token_count: int


def split_into_chunks(library: Any, blocks: Iterable[str]) -> Iterator[Chunk]:
    """Splits a text at positions that no token spans.

    Args:
        library: A `tokenizers.Tokenizer`.
        blocks: Consecutive parts of the text, of any size.

    Yields:
        The chunks.
    """
    text = ""
    context_token_count = 0
    search_position = _CHUNK_CHARACTERS
    for block in blocks:
        text += block
        start = 0
        while len(text) - search_position > 2 * _CHUNK_CHARACTERS:
            if boundary := _find_token_boundary(library, text, search_position):
                cut, next_context_token_count = boundary
                yield Chunk(text[start:cut], context_token_count)
                start = cut - _CONTEXT_CHARACTERS
                context_token_count = next_context_token_count
                search_position = cut
            search_position += _CHUNK_CHARACTERS
        text = text[start:]
        search_position -= start
    yield Chunk(text, context_token_count)


def _find_token_boundary(library: Any, text: str, position: int) -> tuple[int, int] | None:
    """Returns a position near `position` that no token spans, and the number of ids in the context before it."""
    matches = _WORD_BOUNDARY.finditer(text, position, position + _CHUNK_CHARACTERS // 2)
    word_boundaries = [match.start() for match in itertools.islice(matches, 2)]
    for cut in (*word_boundaries, *range(position, position + _MAX_ARBITRARY_CUTS)):
        context_token_count = _count_context_tokens(library, text, cut)
        if context_token_count is not None:
            return cut, context_token_count
    return None


def _count_context_tokens(library: Any, text: str, cut: int) -> int | None:
    """Returns the number of ids in the context before `cut`, or None if cutting there may change the ids."""

    def encode(start: int, stop: int) -> Any:
        return library.encode(text[start:stop], add_special_tokens=False)

    start = cut - _CONTEXT_CHARACTERS
    stop = cut + _CONTEXT_CHARACTERS
    context_ids = encode(start, cut).ids
    count = len(context_ids)
    window = encode(start, stop)
    if window.ids[:count] != context_ids:
        return None
    # A shifted context must agree. In a long run, such as of digits, the tokens depend on where the run starts.
    if encode(start + 1, stop).ids != encode(start + 1, cut).ids + window.ids[count:]:
        return None
    if type(library.model).__name__ == "Unigram":
        # Unigram chooses the best split of a whole word, so no context can show that a cut inside one is safe.
        word_ids = window.word_ids
        if not 0 < count < len(word_ids) or word_ids[count - 1] == word_ids[count]:
            return None
    return count
