"""Adam: Kingma and Ba, 2015, with the decoupled weight decay of AdamW."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from sketchax.optimizers._core import Hyperparameter, Params, Shape, Slot, Tensor
from sketchax.optimizers._optimizer import Optimizer


def replace_unresolved(ratio: Array, is_resolved: Array | bool, g: Array, root: Array) -> Array:
    """Takes RMSprop's step, clipped to ±1, for the elements whose stored momentum is mostly rounding noise.

    Args:
        ratio: Adam's step: the momentum divided by `root`.
        is_resolved: False for the elements to replace.
        g: The gradient.
        root: The gradient's root mean square, plus eps.

    Returns:
        The step, in learning rates.
    """
    if is_resolved is True:
        return ratio
    return jnp.where(is_resolved, ratio, jnp.clip(g / root, -1, 1))


class Adam(Optimizer):
    """Scales the gradient's average by its root mean square. With `weight_decay`, it is AdamW.

        m ← β m + (1 − β) g
        s ← ρ s + (1 − ρ) g²
        w ← w − η (m / (1 − βᵗ)) / (√(s / (1 − ρᵗ)) + ε)

    Args:
        learning_rate: η, which scales the step.
        momentum: β, the decay rate of the gradient's average.
        second_moment_averaging: ρ, the decay rate of the squared gradient's average.
        eps: ε, which keeps the divisor above 0.
        weight_decay: λ, the decoupled weight decay.
        lagged: The step uses m from before this gradient, so the first step moves nothing.
        **options: The options of `Optimizer`.
    """

    def __init__(
        self,
        learning_rate: Hyperparameter = 0.001,
        momentum: Hyperparameter = 0.9,
        second_moment_averaging: Hyperparameter = 0.999,
        eps: Hyperparameter = 1e-8,
        weight_decay: Hyperparameter = 0.0,
        *,
        lagged: bool = False,
        **options: Any,
    ) -> None:
        self.lagged = lagged
        opt_params = {
            "learning_rate": learning_rate,
            "momentum": momentum,
            "second_moment_averaging": second_moment_averaging,
            "eps": eps,
            "weight_decay": weight_decay,
        }
        super().__init__(opt_params, **options)

    def slots(self, shape: Shape) -> dict[str, Slot]:
        return {"m": Slot(is_momentum=True), "s": Slot()}

    def rule(self, x: Tensor, p: Params) -> None:
        beta = p["momentum"]
        rho = p["second_moment_averaging"]
        s = x.set("s", rho * x["s"] + (1 - rho) * (x.g * x.g))
        root = jnp.sqrt(s) * (1 - rho**x.t) ** -0.5 + p["eps"]
        new_m = beta * x["m"] + (1 - beta) * x.g
        rms = root * (1 - beta**x.t)
        m = x["m"] if self.lagged else x.set("m", new_m, rms=rms)
        ratio = x.bounded("m", m * (1 / (1 - beta**x.t)) / root)
        direction = replace_unresolved(ratio, x.is_resolved("m", rms), x.g, root)
        x.descend(p["learning_rate"] * direction)
        if self.lagged:
            x.set("m", new_m, rms=rms)
