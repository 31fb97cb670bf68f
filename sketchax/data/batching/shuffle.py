"""Randomness that is computed from a key and a position, so that it needs no memory and no replay."""

import functools
import math
from collections.abc import Callable

import numpy as np

_FEISTEL_ROUNDS = 8
_BLOCK_SIZE = 2**15  # Examples whose order is computed at once.
_SPLITMIX_STEPS = ((0x9E3779B97F4A7C15, 30), (0xBF58476D1CE4E5B9, 27))
_SPLITMIX_FINAL_MULTIPLIER = 0x94D049BB133111EB

type EpochTransform = Callable[[np.ndarray, np.random.Generator], np.ndarray]


def create_shuffle(size: int, seed: int, transform: EpochTransform | None = None) -> Callable[[np.ndarray], np.ndarray]:
    """Creates the order of endless epochs, each shuffled anew.

    Args:
        size: The number of examples in an epoch.
        seed: The seed of the order.
        transform: Maps some of an epoch's indices to keys. Its generator has the same state in every call for one
            epoch. By default the keys are the indices.

    Returns:
        A function from positions in the stream to the keys of their examples.
    """

    @functools.lru_cache(maxsize=1)
    def compute_block(block_start: int) -> np.ndarray:
        epoch, first = divmod(block_start, size)
        epoch_seed = np.random.SeedSequence(seed, spawn_key=[epoch])
        indices = permute_indices(np.arange(first, min(first + _BLOCK_SIZE, size)), size, epoch_seed)
        if transform is None:
            return indices
        return transform(indices, np.random.default_rng(epoch_seed.spawn(1)[0]))

    def get_keys(positions: np.ndarray) -> np.ndarray:
        offsets = positions % size % _BLOCK_SIZE
        keys = np.empty(len(positions), np.int64)
        for block_start, members in group_by_label(positions - offsets):
            keys[members] = compute_block(block_start)[offsets[members]]
        return keys

    return get_keys


def group_by_label(labels: np.ndarray) -> list[tuple[int, np.ndarray | slice]]:
    """Returns each distinct value of `labels`, in ascending order, with the indices that have it."""
    if (labels == labels[0]).all():
        return [(int(labels[0]), slice(None))]
    order = np.argsort(labels, kind="stable")
    boundaries = np.flatnonzero(np.diff(labels[order])) + 1
    return [(int(labels[indices[0]]), indices) for indices in np.split(order, boundaries)]


def draw_random_bits(seeds: np.ndarray, count: int) -> np.ndarray:
    """Draws random values with the SplitMix64 mixing function.

    Args:
        seeds: A uint64 for each example.
        count: The number of values for each seed.

    Returns:
        uint64 values of shape `(count, len(seeds))`, with 32 random bits each.
    """
    bits = seeds * np.uint64(count) + np.arange(1, count + 1, dtype=np.uint64)[:, None]
    for multiplier, shift in _SPLITMIX_STEPS:
        bits *= np.uint64(multiplier)
        bits ^= bits >> shift
    bits *= np.uint64(_SPLITMIX_FINAL_MULTIPLIER)
    bits >>= 32
    return bits


def scale_random_bits(bits: np.ndarray, limit: int) -> np.ndarray:
    """Returns a uniform int64 below `limit` for each value of `draw_random_bits`."""
    values = bits * np.uint64(limit)
    values >>= 32
    return values.view(np.int64)


def permute_indices(indices: np.ndarray, size: int, seed: np.random.SeedSequence) -> np.ndarray:
    """Evaluates a random permutation of `range(size)` without storing it.

    A Feistel network permutes the cells of a square of at least `size` cells. An index that maps beyond `size` goes
    through the network again.

    Args:
        indices: Where to evaluate the permutation.
        size: Its length.
        seed: Its seed.

    Returns:
        The permutation's entries at `indices`.
    """
    side = math.isqrt(size - 1) + 1
    # Each round function is a random table with `side` entries.
    tables = np.random.default_rng(seed).integers(side, size=(_FEISTEL_ROUNDS, side))

    def apply_network(cells: np.ndarray) -> np.ndarray:
        left, right = np.divmod(cells, side)
        for table in tables:
            left += table.take(right)
            left -= side * (left >= side)
            left, right = right, left
        return left * side + right

    result = apply_network(indices)
    out_of_range = np.flatnonzero(result >= size)
    while len(out_of_range):
        result[out_of_range] = apply_network(result[out_of_range])
        out_of_range = out_of_range[result[out_of_range] >= size]
    return result
