"""AdaGrad: Duchi, Hazan and Singer, 2011."""

from typing import Any

import jax.numpy as jnp

from sketchax.optimizers._core import Hyperparameter, Params, Shape, Slot, Tensor
from sketchax.optimizers._optimizer import Optimizer


class AdaGrad(Optimizer):
    """Scales each element's gradient by the root of its sum of squares.

        s ← s + g²
        w ← w − η g / (√s + ε)

    Args:
        learning_rate: η, which scales the step.
        eps: ε, which keeps the divisor above 0. At 1, the rule starts out as plain SGD.
        weight_decay: λ, the decoupled weight decay.
        **options: The options of `Optimizer`.
    """

    exact_on_rows = True

    def __init__(
        self,
        learning_rate: Hyperparameter = 0.1,
        eps: Hyperparameter = 1e-10,
        weight_decay: Hyperparameter = 0.0,
        **options: Any,
    ) -> None:
        super().__init__({"learning_rate": learning_rate, "eps": eps, "weight_decay": weight_decay}, **options)

    def slots(self, shape: Shape) -> dict[str, Slot]:
        return {"s": Slot()}

    def rule(self, x: Tensor, p: Params) -> None:
        s = x.set("s", x["s"] + x.g * x.g)
        x.descend(p["learning_rate"] * x.g / (jnp.sqrt(s) + p["eps"]))
