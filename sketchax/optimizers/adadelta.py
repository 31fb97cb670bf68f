"""AdaDelta: Zeiler, 2012."""

from typing import Any

import jax.numpy as jnp

from sketchax.optimizers._core import Hyperparameter, Params, Shape, Slot, Tensor
from sketchax.optimizers._optimizer import Optimizer


class AdaDelta(Optimizer):
    """Takes steps in the weight's own units, from the ratio of past steps to past gradients.

        s ← ρ s + (1 − ρ) g²
        d = g √(q + ε) / √(s + ε)
        q ← ρ q + (1 − ρ) d²
        w ← w − η d

    Args:
        learning_rate: η, which scales the step.
        second_moment_averaging: ρ, the decay rate of both averages.
        eps: ε, which also sets the size of the first steps.
        weight_decay: λ, the decoupled weight decay.
        lagged: Uses d = g (√q + ε) / (√s + ε) with s from before this gradient, so the first d is the gradient.
        **options: The options of `Optimizer`.
    """

    def __init__(
        self,
        learning_rate: Hyperparameter = 1.0,
        second_moment_averaging: Hyperparameter = 0.95,
        eps: Hyperparameter = 1e-6,
        weight_decay: Hyperparameter = 0.0,
        *,
        lagged: bool = False,
        **options: Any,
    ) -> None:
        self.lagged = lagged
        opt_params = {
            "learning_rate": learning_rate,
            "second_moment_averaging": second_moment_averaging,
            "eps": eps,
            "weight_decay": weight_decay,
        }
        super().__init__(opt_params, **options)

    def slots(self, shape: Shape) -> dict[str, Slot]:
        return {"s": Slot(), "q": Slot()}

    def rule(self, x: Tensor, p: Params) -> None:
        rho = p["second_moment_averaging"]
        eps = p["eps"]
        s = rho * x["s"] + (1 - rho) * (x.g * x.g)
        if self.lagged:
            d = x.g * ((jnp.sqrt(x["q"]) + eps) / (jnp.sqrt(x["s"]) + eps))
        else:
            d = x.g * jnp.sqrt((x["q"] + eps) / (s + eps))
        x.descend(p["learning_rate"] * d)
        x.set("q", rho * x["q"] + (1 - rho) * (d * d))
        x.set("s", s)
