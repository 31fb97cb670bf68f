"""SOAP: Vyas and others, 2024, "SOAP: Improving and Stabilizing Shampoo using Adam"."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from sketchax.optimizers._core import Hyperparameter, Params, Shape, Slot, Tensor
from sketchax.optimizers._core.matrix_detection import MatrixAxes
from sketchax.optimizers._matrix_optimizer import MatrixOptimizer
from sketchax.optimizers.adam import Adam, replace_unresolved

_MIN_SIGNAL_TO_NOISE = 8


def _create_identity(size: int, _weight: Array) -> Array:
    return jnp.eye(size)


def _compute_gram(g: Array, axis: int) -> Array:
    return g @ g.T if axis == 0 else g.T @ g


def _normalize_gram(gram: Array) -> Array:
    return gram / jnp.maximum(jnp.abs(gram).max(), 1e-30)


def _compute_basis(gram: Array) -> Array:
    """Returns the eigenvectors, by descending eigenvalue."""
    _, eigenvectors = jnp.linalg.eigh(_normalize_gram(gram))
    return eigenvectors[:, ::-1]


def _refine_basis(gram: Array, basis: Array, s: Array, axis: int) -> tuple[Array, Array]:
    """Returns the basis after one power iteration, by descending eigenvalue, and `s` in the same order."""
    product = _normalize_gram(gram) @ basis
    eigenvalues = (basis * product).sum(0)
    order = jnp.argsort(-eigenvalues)
    new_basis, _ = jnp.linalg.qr(product[:, order])
    return new_basis, jnp.take(s, order, axis)


class SOAP(MatrixOptimizer):
    """Adam in the eigenbases Q of Shampoo's two factors L, for each hidden matrix. The other weights go to Adam.

        m ← β m + (1 − β) g
        s ← ρ s + (1 − ρ) (Q₀ᵀ g Q₁)²
        w ← w − η Q₀ (Q₀ᵀ m̂ Q₁ / (√ŝ + ε)) Q₁ᵀ
        L₀ ← ρ L₀ + (1 − ρ) g gᵀ
        L₁ ← ρ L₁ + (1 − ρ) gᵀ g

    m̂ and ŝ are corrected for bias as in Adam. The first gradient that is not 0 only initializes the bases.

    Args:
        learning_rate: η, which scales the step.
        momentum: β, the decay rate of the gradient's average.
        second_moment_averaging: ρ, the decay rate of s and of the factors.
        eps: ε, which keeps the divisor above 0.
        weight_decay: λ, the decoupled weight decay.
        refresh_every: The number of steps between two refinements of the bases.
        max_side: An axis longer than this keeps the identity as its basis, and has no factor.
        not_hidden: Name patterns of the matrices that are not hidden. See `MatrixOptimizer`.
        matrix_axes: The row axes and column axes of weights, by name pattern. See `MatrixOptimizer`.
        **options: The options of `Optimizer`.
    """

    takes_coarse_momentum = False  # Rounding noise would dominate the directions in which the gradient is small.

    def __init__(
        self,
        learning_rate: Hyperparameter = 0.003,
        momentum: Hyperparameter = 0.95,
        second_moment_averaging: Hyperparameter = 0.95,
        eps: Hyperparameter = 1e-8,
        weight_decay: Hyperparameter = 0.0,
        refresh_every: Hyperparameter = 10,
        *,
        max_side: int = 10_000,
        not_hidden: Sequence[str] | None = None,
        matrix_axes: Mapping[str, MatrixAxes | None] | None = None,
        **options: Any,
    ) -> None:
        opt_params = {
            "learning_rate": learning_rate,
            "weight_decay": weight_decay,
            "refresh_every": refresh_every,
            "momentum": momentum,
            "second_moment_averaging": second_moment_averaging,
            "eps": eps,
        }
        super().__init__(opt_params, not_hidden=not_hidden, matrix_axes=matrix_axes, **options)
        self.max_side = max_side
        self.rest = Adam(momentum_dtype=self.momentum_dtype)

    def slots(self, shape: Shape) -> dict[str, Slot]:
        slots = {"m": Slot(is_momentum=True), "s": Slot()}
        for axis, size in enumerate(shape):
            if size <= self.max_side:
                identity = functools.partial(_create_identity, size)
                slots[f"gram{axis}"] = Slot(shape=(size, size), axes=(axis, None))
                slots[f"basis{axis}"] = Slot(shape=(size, size), axes=(axis, None), first=identity)
        return slots

    def rule(self, x: Tensor, p: Params) -> None:
        beta = p["momentum"]
        rho = p["second_moment_averaging"]
        t = jnp.maximum(x.t - 1, 1)
        bases = {axis: x[f"basis{axis}"] for axis in (0, 1) if x.shape[axis] <= self.max_side}

        def rotate_matrix(matrix: Array, inverse: bool = False) -> Array:
            for axis, basis in bases.items():
                if inverse:
                    basis = basis.T
                matrix = basis.T @ matrix if axis == 0 else matrix @ basis
            return x.once(matrix)

        # Step 0 may be skipped, or have a gradient of 0. The factors show whether any gradient has arrived.
        is_first = ~x[f"gram{min(bases)}"].any() if bases else x.t == 1
        g = x.g * ~is_first
        unrounded_m = beta * x["m"] + (1 - beta) * g
        m = x.set("m", unrounded_m)
        rotated_g = rotate_matrix(g)
        s = rho * x["s"] + (1 - rho) * rotated_g**2
        root = jnp.sqrt(s / (1 - rho**t)) + p["eps"]
        direction = rotate_matrix(m) / (1 - beta**t) / root
        if self.momentum_dtype != "float32":
            # The rotation spreads the rounding errors of all steps over all directions, however small their gradient.
            noise = jnp.sqrt(x.mean((m - unrounded_m) ** 2) / (1 - beta**2)) / (1 - beta**t)
            direction = replace_unresolved(direction, _MIN_SIGNAL_TO_NOISE * noise <= root, rotated_g, root)
        x.descend(p["learning_rate"] * rotate_matrix(direction, inverse=True))

        for axis, basis in bases.items():
            gram = x.set(f"gram{axis}", rho * x[f"gram{axis}"] + (1 - rho) * _compute_gram(x.g, axis))
            refine_basis = functools.partial(_refine_basis, gram, basis, s, axis)
            basis, s = x.every(p["refresh_every"], refine_basis, otherwise=(basis, s))
            basis = x.compute_if(is_first & gram.any(), functools.partial(_compute_basis, gram), otherwise=basis)
            x.set(f"basis{axis}", basis)
        x.set("s", s)
