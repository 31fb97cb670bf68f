"""Giving distinct embeddings to the special tokens that a base model never saw, so that LoRA can learn them.

Such tokens have nearly equal rows in the embedding table and in the output layer. LoRA freezes both, and then no
adapter can tell the tokens apart, or rank a template's end token above the others.
"""

import math
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from sketchax.data import Dataset
from sketchax.data.tokenizers.files import read_added_tokens
from sketchax.data.tokenizers.tokenizer import Tokenizer

# In units of the median distance from a row to the mean row. In SmolLM2-135M-Instruct, the distance to the nearest
# other row is below 0.01 for unused tokens, and at least 0.17 for its turn markers.
_MIN_DISTANCE = 0.1
_SAMPLED_ROW_COUNT = 1024
_SCANNED_TOKEN_COUNT = 2**22


def reinitialize_untrained_rows(weights: Any, tokenizer: Tokenizer, data: Dataset, seed: int) -> Any:
    """Adds a random vector of a typical row's length to each untrained row of an added token that `data` uses.

    Args:
        weights: A published Transformer's. A table that changes is donated.
        tokenizer: The tokenizer of `data`.
        data: Its first 4 million training tokens decide which tokens are in use.
        seed: The seed of the random vectors.

    Returns:
        The new weights. The tokens whose rows changed are printed.
    """
    row_count = len(weights["embedding"])
    added_tokens = read_added_tokens(tokenizer.files)
    texts = {token_id: text for token_id, text in added_tokens.items() if token_id < row_count}
    input_ids, target_ids = _scan_token_ids(data)
    if "output" in weights:
        used_ids = {"embedding": input_ids, "output": target_ids}
    else:
        used_ids = {"embedding": input_ids | target_ids}
    spare_ids = range(tokenizer.vocab_size, row_count)[:_SAMPLED_ROW_COUNT]
    rng = np.random.default_rng(seed)
    changed_ids: set[int] = set()
    for name, ids in used_ids.items():
        table = weights[name]
        untrained_ids, radius = _find_untrained_rows(table, sorted(ids & texts.keys()), [*texts, *spare_ids])
        if untrained_ids:
            width = table.shape[1]
            offsets = rng.normal(0, radius / width**0.5, (len(untrained_ids), width))
            weights = weights | {name: _add_to_rows(table, untrained_ids, offsets)}
            changed_ids.update(untrained_ids)
    if changed_ids:
        names = ", ".join(repr(texts[index]) for index in sorted(changed_ids))
        print(f"Reinitialized the untrained embeddings of {names:.400}, so that LoRA can learn these tokens.")
    return weights


def _scan_token_ids(data: Dataset) -> tuple[set[int], set[int]]:
    """Returns the ids of the inputs and of the trained targets in the first epoch, up to `_SCANNED_TOKEN_COUNT`."""
    input_ids: set[int] = set()
    target_ids: set[int] = set()
    token_count = 0
    batch_size = 8
    for index, batch in enumerate(data.train_batches(batch_size, seed=0), 1):
        is_token = batch["segments"] > 0 if "segments" in batch else ...
        input_ids.update(np.unique(batch["inputs"][is_token]).tolist())
        target_ids.update(np.unique(batch["targets"][batch["weights"] > 0]).tolist())
        token_count += batch["inputs"].size
        if token_count >= _SCANNED_TOKEN_COUNT or index * batch_size >= data.train_size:
            break
    return input_ids, target_ids


def _find_untrained_rows(table: jax.Array, ids: list[int], other_ids: list[int]) -> tuple[list[int], float]:
    """Returns the `ids` whose row is near zero, the mean row or another of `other_ids`, and the unit of distance."""
    stride = math.ceil(len(table) / _SAMPLED_ROW_COUNT)
    sample = _gather_rows(table, range(0, len(table), stride))
    mean = sample.mean(0)
    radius = float(np.median(np.linalg.norm(sample - mean, axis=1)))
    rows = _gather_rows(table, ids) - mean
    others = np.concatenate([_gather_rows(table, other_ids), [np.zeros_like(mean), mean]]) - mean
    squared_distances = (rows**2).sum(1)[:, None] + (others**2).sum(1) - 2 * rows @ others.T
    neighbor_counts = (squared_distances < (_MIN_DISTANCE * radius) ** 2).sum(1) - 1  # Each row is among `others`.
    return [index for index, count in zip(ids, neighbor_counts, strict=True) if count > 0], radius


def _add_to_rows(table: jax.Array, ids: list[int], offsets: np.ndarray) -> jax.Array:
    """Returns `table`, which is donated, with `offsets` added to the rows `ids`."""
    add = jax.jit(lambda table, ids, rows: table.at[ids].add(rows), out_shardings=table.sharding, donate_argnums=0)
    return add(table, np.array(ids), offsets.astype(table.dtype))


def _gather_rows(table: jax.Array, ids: Iterable[int]) -> np.ndarray:
    """Returns rows of a sharded table in float32, on every host."""
    sharding = table.sharding
    if isinstance(sharding, jax.NamedSharding):
        sharding = jax.NamedSharding(sharding.mesh, jax.P())
    gather = jax.jit(lambda table, ids: table[ids], out_shardings=sharding)
    rows = gather(table, np.fromiter(ids, np.int32))
    return np.asarray(rows).astype(np.float32)
