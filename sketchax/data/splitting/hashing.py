"""The held-out rule: a text is held out if its hash is below a threshold, so that its copies stay in one split."""

import hashlib
from collections.abc import Iterable

from sketchax.data.sources.parts import Example

# Up to both limits the held-out fraction is exact. Beyond either it is met on average, with no pass over the corpus.
MAX_EXACT_SPLIT_SIZE = 2**25
_MAX_EXACT_SPLIT_TEXTS = 2**14


def normalize_text(text: bytes) -> bytes:
    """Returns `text` without what copies most often change: ASCII letter case and whitespace."""
    return text.lower().translate(None, b" \t\n\r")


def hash_bytes(content: bytes) -> int:
    """Returns a 64-bit hash of `content`."""
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest())


def hash_text(text: str) -> int:
    """Returns a 64-bit hash of `text` that ignores its letter case and whitespace."""
    return hash_bytes(text.lower().encode().translate(None, b" \t\n\r"))


def compute_expected_threshold(fraction: float) -> int:
    """Returns the value below which `fraction` of all 64-bit hashes lie."""
    return int(fraction * 2**64)


def find_hash_threshold(hashes: Iterable[int], fraction: float) -> int:
    """Returns the value below which `fraction` of the distinct 64-bit `hashes` lie."""
    distinct = set()
    for value in hashes:
        distinct.add(value)
        if len(distinct) == _MAX_EXACT_SPLIT_TEXTS:
            return compute_expected_threshold(fraction)
    if not distinct:
        return 0
    held_out_count = max(1, round(fraction * len(distinct)))
    return sorted(distinct)[min(held_out_count, len(distinct) - 1)]


def compute_hash_threshold(examples: Iterable[Example], fraction: float, max_characters: int | None = None) -> int:
    """Computes the threshold that holds out `fraction` of the examples, by the hashes of their first texts.

    Args:
        examples: The examples of the training files, in order. Those with an empty text are ignored.
        fraction: The fraction to hold out.
        max_characters: If the examples have more, the rest are not read. The threshold then meets `fraction` on
            average, and holds out at least one example.

    Returns:
        The threshold.
    """
    hashes = set()
    character_count = 0
    for example in filter(all, examples):
        hashes.add(hash_text(example[0]))
        character_count += len(example[0])
        if len(hashes) == _MAX_EXACT_SPLIT_TEXTS:
            break
        if max_characters is not None and character_count > max_characters:
            return max(compute_expected_threshold(fraction), min(hashes) + 1)
    return find_hash_threshold(hashes, fraction)
