"""What the stages of the backward pass hand to each other: the optimizer's state and the cotangents."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from sketchax.optimizers._core.jaxprs import Value
from sketchax.optimizers._core.operands import StatSums

Arrays = dict[Value, Array]


class BackwardState(NamedTuple):
    """What the backward pass updates. `is_finite` is None unless `skip_nonfinite=True`."""

    weights: dict[str, Array]
    slots: dict[str, Any]
    is_finite: Array | None

    def check_loss(self, loss: Array) -> "BackwardState":
        """Returns this state with `is_finite` cleared if `loss` is not finite."""
        if self.is_finite is None:
            return self
        return self._replace(is_finite=self.is_finite & jnp.isfinite(loss))


UpdateFunction = Callable[[dict[str, Array], BackwardState, Array | None], tuple[BackwardState, StatSums]]
"""Applies gradients, by name, to whole weights, or with a layer's index, to that layer of stacked weights."""


def pop_cotangent(cotangents: Arrays, value: Value, primal: Array) -> Array:
    """Removes and returns the cotangent of `value`, or zeros like `primal` if it has none."""
    if value in cotangents:
        return cotangents.pop(value)
    return jnp.zeros_like(primal)


def add_cotangents(cotangents: Arrays, others: Arrays) -> None:
    """Adds `others` into `cotangents`."""
    for value, cotangent in others.items():
        if value in cotangents:
            cotangent = cotangents[value] + cotangent
        cotangents[value] = cotangent
