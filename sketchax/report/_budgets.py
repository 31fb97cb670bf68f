"""Training budgets. Scores are ranked only among runs that trained on equally many tokens or examples."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from sketchax.report._runs import Run

_BATCH_SIZE = "Experiment.batch_size"
# A whole number of steps cannot give every batch size the same total.
_TOLERANCE = 0.01


class Budget(NamedTuple):
    """An `amount` of "tokens" or of "examples"."""

    amount: int
    unit: str

    def __str__(self) -> str:
        return f"{self.amount:,} {self.unit}"


def count_examples(run: Run) -> int:
    """Returns the examples that `run` trains on by its last step, at the batch size that each step had."""
    total = 0
    start = 0
    for change in run.changes:
        if change.name == _BATCH_SIZE:
            total += (change.step - start) * _parse_batch_size(change.old)
            start = change.step
    return total + ((run.steps or 0) - start) * _parse_batch_size(run.bindings.get(_BATCH_SIZE, ""))


def measure_budgets(runs: Sequence[Run]) -> list[Budget]:
    """Returns the budget of each finished run: in tokens if all of them recorded tokens, and otherwise in examples."""
    if all(math.isfinite(run.get_value("tokens")) for run in runs):
        return [Budget(int(run.get_value("tokens")), "tokens") for run in runs]
    return [Budget(count_examples(run), "examples") for run in runs]


def split_by_budget[T](items: Iterable[T], get_amount: Callable[[T], float]) -> list[list[T]]:
    """Partitions items into equal budgets.

    Args:
        items: What to partition.
        get_amount: Gives an item's tokens or examples.

    Returns:
        The parts, from the largest budget down. The amounts in a part are within 1% of its largest.
    """
    parts: list[list[T]] = []
    for item in sorted(items, key=get_amount, reverse=True):
        if not parts or get_amount(item) < (1 - _TOLERANCE) * get_amount(parts[-1][0]):
            parts.append([])
        parts[-1].append(item)
    return parts


def _parse_batch_size(text: str) -> int:
    """A config may give a whole number as 1e3. A run that recorded none is compared by its steps."""
    try:
        return int(float(text))
    except (ValueError, OverflowError):
        return 1
