"""SMORMS3: Simon Funk, 2015, "RMSprop loses to SMORMS3"."""

from typing import Any

import jax.numpy as jnp

from sketchax.optimizers._core import Hyperparameter, Params, Shape, Slot, Tensor
from sketchax.optimizers._optimizer import Optimizer


class SMORMS3(Optimizer):
    """RMSprop whose averaging window n and largest rate follow each element's signal-to-noise ratio z.

        r = 1 / (n + 1)
        ḡ ← (1 − r) ḡ + r g
        s ← (1 − r) s + r g²
        z = ḡ² / (s + ε)
        w ← w − g min(η, z) / (√s + ε)
        n ← 1 + n (1 − z)

    Args:
        learning_rate: η, the upper limit of the rate.
        eps: ε, which keeps the divisor above 0.
        weight_decay: λ, the decoupled weight decay.
        **options: The options of `Optimizer`.
    """

    def __init__(
        self,
        learning_rate: Hyperparameter = 0.001,
        eps: Hyperparameter = 1e-16,
        weight_decay: Hyperparameter = 0.0,
        **options: Any,
    ) -> None:
        super().__init__({"learning_rate": learning_rate, "eps": eps, "weight_decay": weight_decay}, **options)

    def slots(self, shape: Shape) -> dict[str, Slot]:
        return {"n": Slot(first=1.0), "mean": Slot(is_momentum=True), "s": Slot()}

    def rule(self, x: Tensor, p: Params) -> None:
        r = 1 / (x["n"] + 1)
        mean = x.set("mean", (1 - r) * x["mean"] + r * x.g)
        s = x.set("s", (1 - r) * x["s"] + r * (x.g * x.g))
        signal = jnp.minimum(mean * mean / (s + p["eps"]), 1)  # Only a rounded mean can exceed 1.
        x.descend(x.g * jnp.minimum(p["learning_rate"], signal) / (jnp.sqrt(s) + p["eps"]))
        x.set("n", 1 + x["n"] * (1 - signal))
