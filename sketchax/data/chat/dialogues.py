"""Which rows belong to one dialogue, and which held-out answers are training targets.

Both are decided on exchanges: an answer with the turns since the previous one. Letter case, whitespace, the system
prompt, reasoning and metadata are disregarded. A generic exchange, such as a greeting that opens every dialogue or a
"thanks" that follows different answers, neither links rows nor counts as a copy.
"""

import array
import json
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from sketchax.data.chat.conversations import Conversation
from sketchax.data.chat.messages import THINK_END, Turn, select_answers
from sketchax.data.splitting.hashing import find_hash_threshold, hash_text

# An exchange is generic if more distinct conversations have it than this count, or than this fraction of them all.
_MAX_BRANCH_COUNT = 64
_MAX_BRANCH_FRACTION = 0.25
_MIXING_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


class Exchanges(NamedTuple):
    """Hashes of some rows' exchanges, with an element for each, and one for the turns that lead up to its answer.

    Attributes:
        rows: The index of its row.
        keys: The hash of its text.
        previous_keys: The key of the exchange before it, or 0.
        prefix_keys: The hash of the system prompt and all exchanges up to it.
        row_keys: The prefix key of its row's last exchange.
        is_target: Whether the loss is on its answer.
    """

    rows: np.ndarray
    keys: np.ndarray
    previous_keys: np.ndarray
    prefix_keys: np.ndarray
    row_keys: np.ndarray
    is_target: np.ndarray


def index_exchanges(conversations: Iterable[Conversation], train_on: str) -> Exchanges:
    """Hashes exchanges.

    Args:
        conversations: The rows.
        train_on: Selects the targets, as `Text.train_on` does.

    Returns:
        The exchanges of all rows.
    """
    table = array.array("Q")
    for row, conversation in enumerate(conversations):
        turns = conversation["messages"]
        target_indices = set(select_answers(turns, train_on))
        prefix_key = hash_text("".join(turn["content"] for turn in turns if _is_system(turn)))
        previous_key = 0
        context_key = 0
        prompt = ""
        entries = []
        for index, turn in enumerate(turns):
            if turn["role"] == "assistant":
                prompt_key = hash_text(prompt)
                if prompt:  # This entry links the rows that give other answers in the same context.
                    entries.append((_combine_keys(context_key, prompt_key), 0, 0, False))
                key = _combine_keys(prompt_key, hash_text(_format_answer(turn)))
                context_key = _combine_keys(context_key, key)
                prefix_key = _combine_keys(prefix_key, key)
                entries.append((key, previous_key, prefix_key, index in target_indices))
                previous_key = key
                prompt = ""
            elif not _is_system(turn):
                prompt += f"\0{turn['content']}"
        row_key = prefix_key
        for *keys, is_target in entries:
            table.extend((row, *keys, row_key, is_target))
    columns = np.frombuffer(table, np.uint64).reshape(-1, len(Exchanges._fields)).T
    exchanges = Exchanges(*columns)
    return exchanges._replace(rows=exchanges.rows.astype(np.int64), is_target=exchanges.is_target.astype(bool))


def select_held_out(texts: Iterable[str], fraction: float) -> np.ndarray:
    """Chooses whole dialogues to hold out.

    Args:
        texts: The JSON of each row's `Conversation`.
        fraction: The fraction of the dialogues to hold out.

    Returns:
        For each row, whether it is held out. The choice does not depend on the order of the rows.
    """
    hash_buffer = array.array("Q")

    def parse_row(text: str) -> Conversation:
        hash_buffer.append(hash_text(text))
        return json.loads(text)

    exchanges = index_exchanges(map(parse_row, texts), "assistant")
    row_hashes = np.frombuffer(hash_buffer, np.uint64)
    row_count = len(row_hashes)
    if not row_count:
        return np.zeros(0, bool)

    # A dialogue is a connected component of the graph that links each row to its keys.
    is_specific = ~_find_generic(exchanges)
    link_rows = np.concatenate([exchanges.rows[is_specific], exchanges.rows])
    link_keys = np.concatenate([exchanges.keys[is_specific], exchanges.row_keys])
    _, key_indices = np.unique(link_keys, return_inverse=True)
    row_dialogues = _label_components(link_rows, row_count + key_indices)[:row_count]

    # A dialogue takes the hash of a pseudorandom one of its rows. The minimum would favour long dialogues.
    order = np.argsort(row_hashes * _MIXING_MULTIPLIER)
    _, first_indices = np.unique(row_dialogues[order], return_index=True)
    dialogue_hashes = row_hashes[order[first_indices]]

    # A row that is only the generic opening of other rows is part of all their dialogues, so it is trained on.
    exchange_dialogues = row_dialogues[exchanges.rows]
    is_eligible = np.ones(len(dialogue_hashes), bool)
    is_eligible[exchange_dialogues[_is_continued(exchanges)]] = False
    is_eligible[exchange_dialogues[is_specific]] = True
    threshold = find_hash_threshold(map(int, dialogue_hashes[is_eligible]), fraction)
    is_held_out = is_eligible & (dialogue_hashes < threshold)
    return is_held_out[row_dialogues]


def measure_trained_fraction(held_out: Exchanges, training: Exchanges) -> float:
    """Measures the overlap of two splits.

    Args:
        held_out: The exchanges that are scored.
        training: The exchanges that are trained on.

    Returns:
        The fraction of the targets of `held_out` that are also targets of `training`.
    """
    combined = Exchanges(*map(np.concatenate, zip(held_out, training, strict=True)))
    is_specific = ~_find_generic(combined)[: len(held_out.keys)]
    is_row_copied = np.isin(held_out.row_keys, training.row_keys)
    is_trained = np.isin(held_out.keys, training.keys[training.is_target]) & (is_specific | is_row_copied)
    return float(is_trained[held_out.is_target].sum() / max(1, held_out.is_target.sum()))


def _combine_keys(first: int, second: int) -> int:
    """Returns a 64-bit hash of two keys. Python does not salt the hash of integers, and keys are only compared."""
    return hash((first, second)) % 2**64


def _find_generic(exchanges: Exchanges) -> np.ndarray:
    """Returns whether each exchange is in many conversations, or follows several others that are not."""
    is_complete = ~_is_continued(exchanges)
    row_keys = exchanges.row_keys[is_complete]
    distinct_row_count = len(np.unique(row_keys))
    max_count = min(_MAX_BRANCH_COUNT, max(2, _MAX_BRANCH_FRACTION * distinct_row_count))
    widespread = _select_frequent(exchanges.keys[is_complete], row_keys, max_count)
    has_previous = (exchanges.previous_keys > 0) & ~np.isin(exchanges.previous_keys, widespread)
    recurring = _select_frequent(exchanges.keys[has_previous], exchanges.previous_keys[has_previous], 1)
    return np.isin(exchanges.keys, np.concatenate([widespread, recurring]))


def _is_continued(exchanges: Exchanges) -> np.ndarray:
    """Returns whether each exchange's row is a proper prefix of another row."""
    is_proper_prefix = exchanges.prefix_keys != exchanges.row_keys
    return np.isin(exchanges.row_keys, exchanges.prefix_keys[is_proper_prefix])


def _select_frequent(keys: np.ndarray, values: np.ndarray, max_count: float) -> np.ndarray:
    """Returns the keys that occur with more than `max_count` distinct values."""
    _, pair_indices = np.unique(keys * _MIXING_MULTIPLIER + values, return_index=True)
    distinct, counts = np.unique(keys[pair_indices], return_counts=True)
    return distinct[counts > max_count]


def _is_system(turn: Turn) -> bool:
    return turn["role"] in ("system", "developer")


def _format_answer(turn: Turn) -> str:
    text = turn["content"].rpartition(THINK_END)[2]
    for call in turn.get("tool_calls", ()):
        # The calls of a migrated run are not normalized.
        function = call.get("function", call) if isinstance(call, dict) else call
        text += json.dumps(function, sort_keys=True)
    if text.strip():
        return text
    return turn["content"] + str(turn.get("reasoning_content", ""))


def _label_components(sources: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Numbers the connected components of the graph with these edges, in the order of their lowest nodes."""
    roots = np.arange(max(sources.max(), targets.max()) + 1)
    while (roots[sources] != roots[targets]).any():
        lower = np.minimum(roots[sources], roots[targets])
        higher = np.maximum(roots[sources], roots[targets])
        np.minimum.at(roots, higher, lower)
        while (roots != roots[roots]).any():
            roots = roots[roots]
    return np.unique(roots, return_inverse=True)[1]
