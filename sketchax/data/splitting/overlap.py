"""Measuring how much of the held-out data is also training data."""

import contextlib
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from sketchax.data.sources.files import ErrorHandler
from sketchax.data.splitting.hashing import normalize_text
from sketchax.errors import UserError

VERSION = 2  # Part of the cache's keys. Increase it when a measured fraction would change.
MIN_LINE_BYTES = 32  # Shorter lines recur by chance.

_DEFAULT_MAX_OVERLAP = 0.4
_MIN_REPORTED_OVERLAP = 0.02
_PROBE_COUNT = 2**10
_STRIDE_BYTES = 32
_PROBE_BYTES = 4 * _STRIDE_BYTES  # A probe holds three whole strides, however it is aligned.
_MULTIPLIERS = np.random.default_rng(0).integers(2**63, size=(3, _STRIDE_BYTES // 8), dtype=np.uint64) * 2 + 1

type TextReader = Callable[[], Iterable[bytes]]


def check_overlap(
    source_name: str, fractions: Mapping[str, float], options: Mapping[str, str], on_error: ErrorHandler
) -> list[str]:
    """Compares measured overlaps with the source's `max_overlap` option.

    Args:
        source_name: The name of the source, for messages.
        fractions: For each held-out split, the fraction of it that is also training data.
        options: The source's options.
        on_error: Called with a message for each split that is over the limit.

    Returns:
        A line of the data's description for each overlap of 2% or more.
    """
    max_overlap = -1.0
    with contextlib.suppress(ValueError):
        max_overlap = float(options.get("max_overlap", _DEFAULT_MAX_OVERLAP))
    if not 0 <= max_overlap <= 1:
        raise UserError(f"{source_name}: max_overlap must be from 0 to 1, not {options['max_overlap']!r}.")
    lines = []
    for split, fraction in fractions.items():
        if fraction > max_overlap:
            on_error(
                f"{source_name}: {fraction:.0%} of the {split} split is in the training data too, so its loss would "
                "not be a held-out loss. Remove the copies or give other held-out data. To accept it, end the source "
                "in ?max_overlap=1."
            )
        if fraction >= _MIN_REPORTED_OVERLAP:
            lines.append(f"overlap: {fraction:.0%} of {split} is training data too")
    return lines


def compute_probe_positions(size: int) -> list[int]:
    """Returns the evenly spaced positions, below `size`, at which held-out data is sampled."""
    return np.unique(np.arange(_PROBE_COUNT) * size // _PROBE_COUNT).tolist()


def split_stripped_lines(text: bytes) -> Iterable[bytes]:
    """Returns the lines of `text` without their surrounding whitespace."""
    return map(bytes.strip, text.split(b"\n"))


def list_long_lines(text: bytes) -> list[bytes]:
    """Returns the stripped lines of `text` that are too long to recur by chance."""
    return [line for line in split_stripped_lines(text) if len(line) >= MIN_LINE_BYTES]


def measure_text_overlap(passages: Mapping[str, Sequence[bytes]], read_training_text: TextReader) -> dict[str, float]:
    """Measures how much held-out text the training text has, as long lines or as longer substrings.

    Args:
        passages: For each held-out split, passages that start at its probe positions and hold a few lines each.
        read_training_text: Returns the training text in blocks of whole lines.

    Returns:
        The overlapping fraction of each split.
    """
    fractions = {}
    for split, split_passages in passages.items():
        line_overlap = _measure_line_overlap(split_passages, read_training_text)
        normalized_passages = [normalize_text(passage) for passage in split_passages]
        substring_overlap = measure_substring_overlap(normalized_passages, map(normalize_text, read_training_text()))
        fractions[split] = max(line_overlap, substring_overlap)
    return fractions


def measure_substring_overlap(passages: Sequence[bytes], training_blocks: Iterable[bytes]) -> float:
    """Returns the fraction of `passages` whose first hundred bytes or so occur in `training_blocks`."""
    prefixes = [passage[:_PROBE_BYTES] for passage in passages if len(passage) >= _PROBE_BYTES]
    if not prefixes:
        return 0.0
    probes = np.frombuffer(b"".join(prefixes), np.uint8).reshape(-1, _PROBE_BYTES)
    hashes_by_shift = []
    for shift in range(_STRIDE_BYTES):
        shifted = probes[:, shift : shift + 3 * _STRIDE_BYTES]
        hashes_by_shift.append(_hash_strides(shifted.tobytes())[::3])
    probe_hashes = np.stack(hashes_by_shift)
    distinct_hashes, inverse_indices = np.unique(probe_hashes, return_inverse=True)

    is_found = np.zeros(len(distinct_hashes), bool)
    remainder = b""
    for block in training_blocks:
        text = remainder + block
        aligned_size = len(text) - len(text) % _STRIDE_BYTES
        block_hashes = np.sort(_hash_strides(text[:aligned_size]))
        remainder = text[max(0, aligned_size - 2 * _STRIDE_BYTES) :]
        if len(block_hashes):
            nearest = block_hashes.take(np.searchsorted(block_hashes, distinct_hashes), mode="clip")
            is_found |= nearest == distinct_hashes
    is_probe_found = is_found[inverse_indices.reshape(probe_hashes.shape)].any(axis=0)
    return float(is_probe_found.mean())


def _measure_line_overlap(passages: Sequence[bytes], read_training_text: TextReader) -> float:
    whole_lines = [passage[passage.find(b"\n") + 1 : passage.rfind(b"\n") + 1] for passage in passages]
    long_lines = [line for text in whole_lines for line in list_long_lines(text)]
    if not long_lines:
        return 0.0
    distinct_lines = set(long_lines)
    found_lines = set[bytes]()
    for block in read_training_text():
        found_lines.update(distinct_lines.intersection(split_stripped_lines(block)))
    found_bytes = sum(len(line) + 1 for line in long_lines if line in found_lines)
    total_bytes = sum(map(len, whole_lines))
    fraction_with_lines = np.mean([bool(text) for text in whole_lines])
    return float(found_bytes / total_bytes * fraction_with_lines)


def _hash_strides(text: bytes) -> np.ndarray:
    """Returns a hash of every three consecutive strides."""
    words = np.frombuffer(text, np.uint64).reshape(-1, _STRIDE_BYTES // 8)
    mixed = words * _MULTIPLIERS[0, 0]
    terms = (mixed ^ (mixed >> 32)) @ _MULTIPLIERS.T
    return terms[:-2, 0] + terms[1:-1, 1] + terms[2:, 2]
