"""The inputs and outputs of one weight's update."""

from typing import NamedTuple

from jax import Array

StatSums = dict[str, Array]
"""Diagnostics in a form that adds up over the parts of a model."""


class UpdateOptions(NamedTuple):
    """The static options of an update.

    Attributes:
        returns_delta: The result is what to add to the weight, instead of the new weight.
        has_decay: False if `weight_decay` is known to be 0.
        has_weight: False if the caller gave no weights, and zeros replace them.
    """

    returns_delta: bool = False
    has_decay: bool = True
    has_weight: bool = True


class Operands(NamedTuple):
    """The arrays of one weight's update, in their stored dtypes.

    Attributes:
        g: The gradient.
        w: The weight.
        slots: The stored arrays of the slots.
        h: The curvature, if the rule needs it.
        seed: The seed of this weight's random bits in this step.
        row_indices: The indices of a table's gathered rows. A padding index is past the table's end.
    """

    g: Array
    w: Array
    slots: dict[str, Array]
    h: Array | None
    seed: Array
    row_indices: Array | None = None


class UpdateResult(NamedTuple):
    """The new weight or its delta, the new slots, and the diagnostics."""

    w: Array
    slots: dict[str, Array]
    stat_sums: StatSums
