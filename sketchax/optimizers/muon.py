"""Muon: Jordan and others, 2024, scaled to take Adam's rates as in Liu and others, 2025."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from sketchax.errors import check_integer
from sketchax.optimizers._core import Hyperparameter, Params, Shape, Slot, Tensor, is_constant
from sketchax.optimizers._core.matrix_detection import MatrixAxes
from sketchax.optimizers._matrix_optimizer import MatrixOptimizer
from sketchax.optimizers.sm3 import SM3


def orthogonalize_matrix(matrix: Array, steps: int) -> Array:
    """Brings the singular values near 1, by Newton-Schulz iterations.

    Args:
        matrix: Its dtype is that of the matmuls' operands.
        steps: The number of iterations.

    Returns:
        A matrix with the same singular vectors.
    """
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalize_matrix(matrix.T, steps).T

    wide_dtype = jnp.promote_types(matrix.dtype, jnp.float32)
    norm = jnp.linalg.norm(matrix.astype(wide_dtype))
    x = (matrix / (norm + 1e-8)).astype(matrix.dtype)
    matmul = functools.partial(jnp.matmul, precision="default" if x.dtype == jnp.bfloat16 else "highest")
    for _ in range(steps):
        gram = matmul(x, x.T)
        square = matmul(gram, gram, preferred_element_type=wide_dtype)
        polynomial = 3.4445 * jnp.eye(len(x), dtype=wide_dtype) - 4.775 * gram.astype(wide_dtype) + 2.0315 * square
        x = matmul(polynomial.astype(x.dtype), x)
    return x


class Muon(MatrixOptimizer):
    """Moves each hidden matrix along its orthogonalized Nesterov momentum.

        m ← β m + (1 − β) g
        n = β m / (1 − βᵗ⁺¹) + gradient_weight (1 − β) g / (1 − βᵗ)
        w ← w − 0.2 η √max(rows, columns) orthogonalize(n)

    The other weights go to SM3 with bias correction, which shares η, β and λ.

    Args:
        learning_rate: η, on the same scale as Adam's.
        momentum: β. None keeps no momentum for any weight, so that n = g, and `gradient_weight` and `whitening`
            have no effect.
        second_moment_averaging: SM3's ρ.
        weight_decay: λ, the decoupled weight decay.
        gradient_weight: Multiplies the current gradient in the Nesterov sum.
        whitening: The fraction of the stored momentum that its orthogonalized form replaces, at the same norm. It
            raises weak directions above int2's rounding noise, and is harmful with a finer format.
        scale_columns: Divides each column of the step by its running root mean square, at the same norm.
        not_hidden: Name patterns of the matrices that are not hidden. See `MatrixOptimizer`.
        matrix_axes: The row axes and column axes of weights, by name pattern. See `MatrixOptimizer`.
        newton_schulz_steps: The number of iterations that orthogonalize. Fewer are cheaper and less exact.
        **options: The options of `Optimizer`.
    """

    distributes_layers = True

    def __init__(
        self,
        learning_rate: Hyperparameter = 0.01,
        momentum: Hyperparameter | None = 0.95,
        second_moment_averaging: Hyperparameter = 0.99,
        weight_decay: Hyperparameter = 0.0,
        gradient_weight: Hyperparameter = 1.0,
        *,
        whitening: Hyperparameter = 0.0,
        scale_columns: bool = False,
        not_hidden: Sequence[str] | None = None,
        matrix_axes: Mapping[str, MatrixAxes | None] | None = None,
        newton_schulz_steps: int = 5,
        **options: Any,
    ) -> None:
        check_integer("newton_schulz_steps", newton_schulz_steps, minimum=1)
        self.newton_schulz_steps = newton_schulz_steps
        self.scale_columns = scale_columns
        self.has_momentum = momentum is not None
        opt_params = {
            "learning_rate": learning_rate,
            "second_moment_averaging": second_moment_averaging,
            "weight_decay": weight_decay,
        }
        if momentum is not None:
            opt_params["momentum"] = momentum
            opt_params["gradient_weight"] = gradient_weight
            if not is_constant(whitening, 0):
                opt_params["whitening"] = whitening
        super().__init__(opt_params, not_hidden=not_hidden, matrix_axes=matrix_axes, **options)
        # The constant only decides whether SM3 has a momentum slot. Its value comes from `opt_params`.
        rest_momentum = 0.9 if self.has_momentum else 0.0
        self.rest = SM3(momentum=rest_momentum, grafting=False, momentum_dtype=self.momentum_dtype)

    def slots(self, shape: Shape) -> dict[str, Slot]:
        slots = {}
        if self.has_momentum:
            slots["m"] = Slot(is_momentum=True)
        if self.scale_columns:
            slots["columns"] = Slot(axes=(1,))
        return slots

    def rule(self, x: Tensor, p: Params) -> None:
        nesterov = x.g
        if self.has_momentum:
            beta = p["momentum"]
            m = beta * x["m"] + (1 - beta) * x.g
            m = x.once(m) if "whitening" in p else x.set("m", m)
            momentum_term = beta / (1 - beta ** (x.t + 1)) * m
            nesterov = momentum_term + p["gradient_weight"] * (1 - beta) / (1 - beta**x.t) * x.g
        orthogonalize = functools.partial(orthogonalize_matrix, steps=self.newton_schulz_steps)
        d = x.apply_unsharded(orthogonalize, x.cast_for_matmul(nesterov)).astype(x.g.dtype)
        if "whitening" in p:
            whitened = d * x.once(jnp.sqrt(x.sum(m * m) / (x.sum(d * d) + 1e-20)))
            x.set("m", m + p["whitening"] * (whitened - m))
        if self.scale_columns:
            squares = x.mean(d * d, keep=(1,))
            average_squares = x.set("columns", 0.95 * x["columns"] + 0.05 * squares)
            scale = lax.rsqrt(average_squares + 1e-20)
            norm_ratio = jnp.sqrt(squares.sum() / (jnp.sum(squares * scale * scale) + 1e-20))
            d = d * x.once(scale * norm_ratio)
        x.descend(p["learning_rate"] * 0.2 * math.sqrt(max(x.shape)) * d)
