"""SM3: Anil, Gupta, Koren and Singer, 2019, "Memory-Efficient Adaptive Optimization" (SM3-II)."""

import functools
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
from jax import Array

from sketchax.errors import check_choice
from sketchax.optimizers._core import Hyperparameter, Params, Shape, Slot, Tensor, is_constant
from sketchax.optimizers._optimizer import Optimizer
from sketchax.optimizers.momentum import MOMENTUM_TYPES, apply_momentum, compute_momentum_gain
from sketchax.utils.hashing import hash_integers


def _list_sketch_vectors(sketch: str, rank: int) -> dict[str, tuple[int, ...]]:
    """Returns the axis that each vector of a sketch keeps, by slot name. A scalar has one accumulator."""
    if rank == 0:
        return {f"{sketch}0": ()}
    return {f"{sketch}{axis}": (axis,) for axis in range(rank)}


def _update_sketch(x: Tensor, sketch: str, rho: Array | float, c: Array | float) -> Array:
    """Adds the squared gradient to a sketch, and returns a, the estimate of each element's sum."""
    vectors = _list_sketch_vectors(sketch, x.g.ndim)
    # ρ and c multiply only the vectors, which keeps the passes over the whole tensor short.
    decayed = [rho / c * x[name] for name in vectors]
    if len(decayed) > 1:
        decayed = [x.once(vector) for vector in decayed]
    estimate = functools.reduce(jnp.minimum, decayed) + x.g * x.g
    for name, axes in vectors.items():
        x.set(name, c * x.max(estimate, keep=axes))
    return c * estimate


def _precondition_gradient(g: Array, a: Array) -> Array:
    return jnp.where(a == 0, 0, g / (jnp.sqrt(a) + 1e-16))


def _sample_indices(rows: Array, axis: int, size: int) -> Array:
    """Returns the index along `axis` of the one element of each row whose exact sum the diagnostics keep."""
    return (hash_integers(axis, rows) % size).astype(jnp.int32)


def _update_exact_sums(x: Tensor, rho: Array, c: Array) -> None:
    matches = (x.index(axis) == _sample_indices(x.index(0), axis, x.shape[axis]) for axis in range(1, x.g.ndim))
    is_sampled = functools.reduce(jnp.logical_and, matches)
    squares = jnp.where(is_sampled, x.g * x.g, 0)
    x.set("exact", rho * x["exact"] + c * x.sum(squares, keep=(0,)))


class SM3(Optimizer):
    """AdaGrad with a sketch, one accumulator vector v_i per axis, instead of one accumulator per element.

        a = ρ min_i v_i + c g²    (c = 1 if ρ = 1, else 1 − ρ)
        v_i ← the maximum of a over the other axes
        w ← w − η momentum(g / √a + λ w)

    A quantized momentum holds only g / √a. λ w is added after it, times the momentum's gain for a constant input, so
    the decay is not quantized and the sweeps that compute the scales do not read the weight.

    Args:
        learning_rate: η, which scales the step.
        momentum: β. The constant 0 keeps no momentum slot, and no such key in `opt_params`.
        second_moment_averaging: ρ, the decay rate of the sketch. At 1 the sketch is a sum.
        weight_decay: λ, which passes through the momentum.
        momentum_type: "ema", "heavy_ball" or "nesterov", as in `Momentum`.
        grafting: If ρ is not the constant 1, the step takes its norm from a second sketch with ρ = 1. If False, the
            one sketch is corrected for bias as in Adam, and Adam's learning rates suit it.
        diagnostics: Keeps one more vector, with the exact sum for one element of each row, for `diagnose`.
        **options: The options of `Optimizer`.

    Examples:
        >>> opt = SM3(learning_rate=0.5, momentum=0)
        >>> w = jnp.ones((2, 3))
        >>> slots, opt_params = opt.tree_init(w)
        >>> w, slots, _ = opt.tree_update(0, 2 * w, w, slots, opt_params)
        >>> float(w[0, 0]), slots["v0"].tolist()
        (0.5, [4.0, 4.0])
    """

    def __init__(
        self,
        learning_rate: Hyperparameter = 0.01,
        momentum: Hyperparameter = 0.9,
        second_moment_averaging: Hyperparameter = 1.0,
        weight_decay: Hyperparameter = 0.0,
        *,
        momentum_type: str = "ema",
        grafting: bool = True,
        diagnostics: bool = False,
        **options: Any,
    ) -> None:
        check_choice("momentum_type", momentum_type, MOMENTUM_TYPES)
        self.momentum_type = None if is_constant(momentum, 0) else momentum_type
        self.grafting = grafting and not is_constant(second_moment_averaging, 1)
        self.corrects_bias = not grafting
        self.keeps_exact_sums = diagnostics
        opt_params = {
            "learning_rate": learning_rate,
            "second_moment_averaging": second_moment_averaging,
            "weight_decay": weight_decay,
        }
        if self.momentum_type:
            opt_params["momentum"] = momentum
        super().__init__(opt_params, **options)

    @property
    def exact_on_rows(self) -> bool:  # type: ignore[override]
        return self.momentum_type is None and is_constant(self.hyperparameters["second_moment_averaging"], 1)

    def slots(self, shape: Shape) -> dict[str, Slot]:
        vectors = _list_sketch_vectors("v", len(shape))
        if self.grafting:
            vectors |= _list_sketch_vectors("u", len(shape))
        slots = {name: Slot(axes, merge_by_maximum=True) for name, axes in vectors.items()}
        if self.keeps_exact_sums and len(shape) > 1:
            slots["exact"] = Slot((0,))
        if self.momentum_type:
            slots["m"] = Slot(is_momentum=True)
        return slots

    def rule(self, x: Tensor, p: Params) -> None:
        rho = p["second_moment_averaging"]
        c = jnp.where(rho == 1, 1, 1 - rho)
        if self.keeps_exact_sums and x.g.ndim > 1:
            _update_exact_sums(x, rho, c)
        d = _precondition_gradient(x.g, _update_sketch(x, "v", rho, c))
        if self.grafting:
            graft = _precondition_gradient(x.g, _update_sketch(x, "u", 1.0, 1.0))
            graft_norm = jnp.sqrt(x.sum(graft * graft))
            d = d * (graft_norm / (jnp.sqrt(x.sum(d * d)) + 1e-16))
        if self.corrects_bias:
            d = d * jnp.where(rho == 1, 1, jnp.sqrt(1 - rho**x.t))
        if self.momentum_type and x.has_decay and x.is_quantized("m"):
            step = apply_momentum(x, p, d, self.momentum_type)
            gain = x.once(compute_momentum_gain(p["momentum"], x.t, self.momentum_type))
            step = step + gain * x.decay
        else:
            step = apply_momentum(x, p, d + x.decay, self.momentum_type)
        x.descend(p["learning_rate"] * step, decay=False)

    def diagnose(self, slots: Mapping[str, Array]) -> dict[str, Array]:
        """Measures how much the sketch overestimates, if `diagnostics=True`.

        Args:
            slots: One weight's stored slots, or one layer's.

        Returns:
            Under "sketch", the geometric mean of the estimate over the exact sum, for the sampled elements that have
            had a gradient.
        """
        if "exact" not in slots:
            return {}
        exact = slots["exact"]
        estimate = slots["v0"]
        axis = 1
        while f"v{axis}" in slots:
            vector = slots[f"v{axis}"]
            indices = _sample_indices(jnp.arange(len(exact)), axis, len(vector))
            estimate = jnp.minimum(estimate, vector[indices])
            axis += 1
        log_ratio = jnp.log(estimate) - jnp.log(exact)
        return {"sketch": jnp.exp(jnp.mean(log_ratio, where=exact > 0))}
