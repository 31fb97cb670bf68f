"""Adafactor: Shazeer and Stern, 2018, with the defaults of Optax."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from sketchax.optimizers._core import Hyperparameter, Params, Shape, Slot, Tensor, is_constant
from sketchax.optimizers._optimizer import Optimizer
from sketchax.optimizers.momentum import apply_momentum

_MIN_SECOND_MOMENT = 1e-37  # Late in a run, (1 − ρ) ε is below the smallest float32.
_MIN_FACTORED_SIZE = 128


def _select_factor_axes(shape: Shape) -> tuple[tuple[int, ...], tuple[int, ...]] | None:
    """Returns the axes that the two factors keep: all but the longest, and all but the next. None if too short."""
    axes = range(len(shape))
    by_size = sorted(axes, key=lambda axis: shape[axis])
    if len(shape) < 2 or shape[by_size[-2]] < _MIN_FACTORED_SIZE:
        return None
    row_axes = tuple(axis for axis in axes if axis != by_size[-1])
    column_axes = tuple(axis for axis in axes if axis != by_size[-2])
    return row_axes, column_axes


class Adafactor(Optimizer):
    """Keeps a matrix's second moment as the product of its row means R and column means C.

        ρ = 1 − t^(−decay_rate)
        R ← ρ R + (1 − ρ) (row_mean(g²) + ε)
        C ← ρ C + (1 − ρ) (column_mean(g²) + ε)
        d = g / √(R C / mean(R))
        w ← w − η max(rms(w), 0.001) d / max(rms(d), 1)

    A weight without two axes of at least 128 elements keeps its whole second moment.

    Args:
        learning_rate: η, the step's size relative to the weight's root mean square.
        decay_rate: The exponent in ρ.
        momentum: The decay rate of an average of the steps. The constant 0 keeps none.
        eps: ε, which is added to the squared gradient.
        weight_decay: λ, the decoupled weight decay.
        **options: The options of `Optimizer`.
    """

    def __init__(
        self,
        learning_rate: Hyperparameter = 0.01,
        decay_rate: Hyperparameter = 0.8,
        momentum: Hyperparameter = 0.0,
        eps: Hyperparameter = 1e-30,
        weight_decay: Hyperparameter = 0.0,
        **options: Any,
    ) -> None:
        self.momentum_type = None if is_constant(momentum, 0) else "ema"
        opt_params = {
            "learning_rate": learning_rate,
            "decay_rate": decay_rate,
            "eps": eps,
            "weight_decay": weight_decay,
        }
        if self.momentum_type:
            opt_params["momentum"] = momentum
        super().__init__(opt_params, **options)

    def slots(self, shape: Shape) -> dict[str, Slot]:
        slots = {"s": Slot()}
        if factor_axes := _select_factor_axes(shape):
            row_axes, column_axes = factor_axes
            slots = {"row": Slot(row_axes), "column": Slot(column_axes)}
        if self.momentum_type:
            slots["m"] = Slot(is_momentum=True)
        return slots

    def rule(self, x: Tensor, p: Params) -> None:
        def update_average(name: str, square: Array) -> Array:
            rate = x.t ** -p["decay_rate"]
            average = (1 - rate) * x[name] + rate * (square + p["eps"])
            return x.set(name, jnp.maximum(average, _MIN_SECOND_MOMENT))

        square = x.g * x.g
        if factor_axes := _select_factor_axes(x.shape):
            row_axes, column_axes = factor_axes
            row = update_average("row", x.mean(square, keep=row_axes))
            column = update_average("column", x.mean(square, keep=column_axes))
            shared_axes = [axis for axis in row_axes if axis in column_axes]
            row_scale = x.once(lax.rsqrt(row) * jnp.sqrt(x.mean(row, keep=shared_axes)))
            d = x.g * row_scale * x.once(lax.rsqrt(column))
        else:
            d = x.g * lax.rsqrt(update_average("s", square))
        weight_rms = jnp.maximum(jnp.sqrt(x.mean(x.w * x.w)), 1e-3)
        scale = weight_rms / jnp.maximum(jnp.sqrt(x.mean(d * d)), 1)
        x.descend(apply_momentum(x, p, p["learning_rate"] * scale * d, self.momentum_type))
