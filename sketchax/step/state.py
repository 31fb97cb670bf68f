"""Everything on the devices that a run carries from step to step."""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array


class State(NamedTuple):
    """The training state. The field names are part of the checkpoint format.

    Attributes:
        step: The number of completed steps.
        weights: The weights that training updates.
        slots: The optimizer's state.
        opt_params: The peak values, which schedules multiply.
        key: The data of the run's random key. Each step folds its number into it.
        average: A Polyak average or the optimizer's own, if that is evaluated in place of `weights`. Otherwise None.
        skipped: The number of steps whose loss or gradient was not finite.
        streak: The number of consecutive skipped steps up to this one.
    """

    step: Array
    weights: Any
    slots: Any
    opt_params: dict[str, Array]
    key: Array
    average: Any
    skipped: Array
    streak: Array

    @classmethod
    def create(cls, *, weights: Any, slots: Any, opt_params: dict[str, Array], key: Array, average: Any) -> Self:
        """Returns the state before the first step. `key` is a typed random key."""
        zero = jnp.zeros((), jnp.int32)
        key_data = jax.random.key_data(key)
        return cls(zero, weights, slots, opt_params, key_data, average, skipped=zero, streak=zero)

    @property
    def best_weights(self) -> Any:
        """The weights to evaluate."""
        return self.weights if self.average is None else self.average


def cast_to_float32(tree: Any) -> Any:
    """Returns `tree` with each array as float32."""
    return jax.tree.map(lambda leaf: leaf.astype(jnp.float32), tree)
