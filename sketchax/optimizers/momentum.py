"""Gradient descent with momentum, and the momentum that other rules share."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from sketchax.errors import check_choice
from sketchax.optimizers._core import Hyperparameter, Params, Shape, Slot, Tensor, is_constant
from sketchax.optimizers._optimizer import Optimizer

MOMENTUM_TYPES = ("ema", "heavy_ball", "nesterov")


def apply_momentum(x: Tensor, p: Params, direction: Array, momentum_type: str | None) -> Array:
    """Accumulates a direction in the slot "m".

    Args:
        x: The weight.
        p: The hyperparameters, with "momentum" among them unless `momentum_type` is None.
        direction: This step's direction.
        momentum_type: One of `MOMENTUM_TYPES`, or None to return `direction` unchanged.

    Returns:
        The direction to descend in.
    """
    if momentum_type is None:
        return direction
    beta = p["momentum"]
    if momentum_type == "ema":
        return x.set("m", beta * x["m"] + (1 - beta) * direction)
    m = x.set("m", beta * x["m"] + direction)
    if momentum_type == "nesterov":
        return direction + beta * m
    return m


def compute_momentum_gain(beta: Array, t: Array, momentum_type: str) -> Array:
    """Computes what `apply_momentum` returns for a direction that has been 1 in every step.

    Args:
        beta: The momentum, from 0 to 1.
        t: The step, counted from 1.
        momentum_type: One of `MOMENTUM_TYPES`.

    Returns:
        A scalar.
    """
    average = 1 - beta**t
    if momentum_type == "ema":
        return average
    total = jnp.where(beta == 1, t, average / (1 - beta))
    if momentum_type == "nesterov":
        return 1 + beta * total
    return total


class Momentum(Optimizer):
    """Gradient descent with momentum.

        "heavy_ball":  m ← β m + g          w ← w − η m
        "nesterov":    m ← β m + g          w ← w − η (g + β m)
        "ema":         m ← β m + (1 − β) g  w ← w − η m

    Args:
        learning_rate: η, which scales the step.
        momentum: β. The constant 0 gives plain SGD, with no state and no such key in `opt_params`.
        weight_decay: λ, the decoupled weight decay.
        momentum_type: "heavy_ball", "nesterov" or "ema".
        **options: The options of `Optimizer`.
    """

    def __init__(
        self,
        learning_rate: Hyperparameter = 0.01,
        momentum: Hyperparameter = 0.9,
        weight_decay: Hyperparameter = 0.0,
        *,
        momentum_type: str = "heavy_ball",
        **options: Any,
    ) -> None:
        check_choice("momentum_type", momentum_type, MOMENTUM_TYPES)
        self.momentum_type = None if is_constant(momentum, 0) else momentum_type
        opt_params = {"learning_rate": learning_rate, "weight_decay": weight_decay}
        if self.momentum_type:
            opt_params["momentum"] = momentum
        super().__init__(opt_params, **options)

    @property
    def exact_on_rows(self) -> bool:  # type: ignore[override]
        return self.momentum_type is None

    def slots(self, shape: Shape) -> dict[str, Slot]:
        return {"m": Slot(is_momentum=True)} if self.momentum_type else {}

    def rule(self, x: Tensor, p: Params) -> None:
        x.descend(p["learning_rate"] * apply_momentum(x, p, x.g, self.momentum_type))
