"""GaLore: Zhao and others, 2024, "Memory-Efficient LLM Training by Gradient Low-Rank Projection"."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from sketchax.errors import check_integer
from sketchax.optimizers._core import Hyperparameter, Params, Shape, Slot, Tensor
from sketchax.optimizers._core.matrix_detection import MatrixAxes
from sketchax.optimizers._matrix_optimizer import MatrixOptimizer
from sketchax.optimizers.adam import Adam, replace_unresolved


def _compute_projection(g: Array, rank: int) -> Array:
    """Returns the first left singular vectors, each with its largest entry positive, whatever the SVD's signs."""
    normalized = g / jnp.maximum(jnp.abs(g).max(), 1e-30)
    u, _, _ = jnp.linalg.svd(normalized, full_matrices=False)
    u = u[:, :rank]
    return u * jnp.sign(u.max(0) + u.min(0) + 1e-30)


class GaLore(MatrixOptimizer):
    """Adam on a projection of each hidden matrix's gradient along its shorter side. The other weights go to Adam.

        r = Pᵀ g
        m ← β m + (1 − β) r
        s ← ρ s + (1 − ρ) r²
        w ← w − η scale P m̂ / (√ŝ + ε)

    P holds the gradient's first `rank` singular vectors. The first gradient that is not 0 sets it, in whatever step.
    m̂ and ŝ are corrected for bias as in Adam.

    Args:
        learning_rate: η, which scales the step.
        momentum: β, the decay rate of the gradient's average.
        second_moment_averaging: ρ, the decay rate of the squared gradient's average.
        eps: ε, which keeps the divisor above 0.
        weight_decay: λ, the decoupled weight decay.
        scale: Multiplies the step of the hidden matrices.
        refresh_every: The number of steps between two recomputations of P.
        rank: The number of columns of P, at most the matrix's shorter side.
        not_hidden: Name patterns of the matrices that are not hidden. See `MatrixOptimizer`.
        matrix_axes: The row axes and column axes of weights, by name pattern. See `MatrixOptimizer`.
        **options: The options of `Optimizer`.
    """

    def __init__(
        self,
        learning_rate: Hyperparameter = 0.01,
        momentum: Hyperparameter = 0.9,
        second_moment_averaging: Hyperparameter = 0.999,
        eps: Hyperparameter = 1e-8,
        weight_decay: Hyperparameter = 0.0,
        scale: Hyperparameter = 0.25,
        refresh_every: Hyperparameter = 200,
        *,
        rank: int = 128,
        not_hidden: Sequence[str] | None = None,
        matrix_axes: Mapping[str, MatrixAxes | None] | None = None,
        **options: Any,
    ) -> None:
        check_integer("rank", rank, minimum=1)
        opt_params = {
            "learning_rate": learning_rate,
            "weight_decay": weight_decay,
            "refresh_every": refresh_every,
            "momentum": momentum,
            "second_moment_averaging": second_moment_averaging,
            "eps": eps,
            "scale": scale,
        }
        super().__init__(opt_params, not_hidden=not_hidden, matrix_axes=matrix_axes, **options)
        self.rank = rank
        self.rest = Adam(momentum_dtype=self.momentum_dtype)

    def slots(self, shape: Shape) -> dict[str, Slot]:
        short_axis = 0 if shape[0] <= shape[1] else 1
        long_axis = 1 - short_axis
        rank = min(self.rank, shape[short_axis])
        return {
            "projection": Slot(shape=(shape[short_axis], rank), axes=(short_axis, None)),
            "m": Slot(shape=(rank, shape[long_axis]), axes=(None, long_axis), is_momentum=True),
            "s": Slot(shape=(rank, shape[long_axis]), axes=(None, long_axis)),
        }

    def rule(self, x: Tensor, p: Params) -> None:
        beta = p["momentum"]
        rho = p["second_moment_averaging"]
        is_wide = x.shape[0] <= x.shape[1]
        g = x.g if is_wide else x.g.T

        # The first step may be skipped, or have a gradient of 0, which has no singular vectors.
        needs_projection = x.is_due(p["refresh_every"]) | ~x["projection"].any()
        has_gradient = x.max(jnp.abs(x.g)).reshape(()) > 0
        compute_projection = functools.partial(_compute_projection, g, self.rank)
        projection = x.compute_if(needs_projection & has_gradient, compute_projection, otherwise=x["projection"])

        r = x.once(x.set("projection", projection).T @ g)
        s = x.set("s", rho * x["s"] + (1 - rho) * r * r)
        root = jnp.sqrt(s / (1 - rho**x.t)) + p["eps"]
        rms = root * (1 - beta**x.t)
        m = x.set("m", beta * x["m"] + (1 - beta) * r, rms=rms)
        direction = replace_unresolved(x.bounded("m", m / rms), x.is_resolved("m", rms), r, root)
        d = x.once(projection @ direction)
        x.descend(p["learning_rate"] * p["scale"] * (d if is_wide else d.T))
