"""vSGD: Schaul, Zhang and LeCun, 2013, "No More Pesky Learning Rates"."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from sketchax.errors import UserError, check_choice
from sketchax.optimizers._core import Hyperparameter, Params, Shape, Slot, Tensor
from sketchax.optimizers._optimizer import Optimizer


class VSGD(Optimizer):
    """SGD that sets its own rates from running means of the gradient, its square and the curvature h.

        ḡ ← ḡ + (g − ḡ) / τ
        v̄ ← v̄ + (g² − v̄) / τ
        h̄ ← h̄ + (|h| − h̄) / τ
        w ← w − g ḡ² / (v̄ h̄)
        τ ← (1 − ḡ² / v̄) τ + 1

    Args:
        learning_rate: Only replaces a rate that is not finite.
        burn_in_steps: The number of updates that initialize the means and leave the weights unchanged.
        slow_start: Multiplies v̄ and h̄ at the end of the burn-in.
        weight_decay: λ. It adds λ w to the gradient, and λ to the curvature.
        form: A rate for each "local" element, each "block" (tensor), or one "global" rate.
        curvature: Where a training run gets h: "gauss_newton", "hutchinson" or "exact". A bare loss function exposes
            no model outputs, so there "gauss_newton" becomes "hutchinson".
        published: Omits the two guards. They add 0.3 of each tensor's mean to h, and where the loss is known, shorten
            a step that would, to first order, remove more than half of it.
        **options: The options of `Optimizer`.
    """

    takes_coarse_momentum = False  # Rounding noise would count as signal, and raise the rates.

    def __init__(
        self,
        learning_rate: Hyperparameter = 0.01,
        burn_in_steps: int = 10,
        slow_start: Hyperparameter = 10.0,
        weight_decay: Hyperparameter = 0.0,
        *,
        form: str = "local",
        curvature: str = "gauss_newton",
        published: bool = False,
        **options: Any,
    ) -> None:
        check_choice("form", form, ("local", "block", "global"))
        check_choice("curvature", curvature, ("gauss_newton", "hutchinson", "exact"))
        if not hasattr(burn_in_steps, "dtype") and (not isinstance(burn_in_steps, int) or burn_in_steps < 1):
            raise UserError(f"burn_in_steps must be a whole number of at least 1, not {burn_in_steps!r}.")
        self.form = form
        self.curvature = curvature
        self.joint = form == "global"
        self.guarded = not published
        opt_params = {
            "learning_rate": learning_rate,
            "burn_in_steps": burn_in_steps,
            "slow_start": slow_start,
            "weight_decay": weight_decay,
        }
        super().__init__(opt_params, **options)

    def slots(self, shape: Shape) -> dict[str, Slot]:
        axes = None if self.form == "local" else ()
        return {"mean": Slot(is_momentum=True), "h": Slot(), "v": Slot(axes), "tau": Slot(axes)}

    def rule(self, x: Tensor, p: Params) -> None:
        is_local = self.form == "local"

        def sum_block(value: Array) -> Array:
            return value if is_local else x.sum(value)

        g = x.g + x.decay
        h = jnp.abs(x.h + p["weight_decay"])
        burn_in_steps = p["burn_in_steps"]
        # During the burn-in, "tau" holds minus the number of updates, so that a skipped step does not count.
        in_burn_in = (x["tau"] <= 0) | (x.t <= burn_in_steps)
        count = jnp.where(x["tau"] <= 0, 1 - x["tau"], x.t)
        slow_start = jnp.where(in_burn_in & (count >= burn_in_steps), p["slow_start"], 1)
        r = 1 / jnp.where(in_burn_in, count, x["tau"])  # 1 / count gives the burn-in's unweighted means.

        mean = x.set("mean", (1 - r) * x["mean"] + r * g)
        v = x.set("v", slow_start * ((1 - r) * x["v"] + r * sum_block(g * g)))
        h_mean = x.set("h", slow_start * ((1 - r) * x["h"] + r * h))
        signal = jnp.minimum(sum_block(mean * mean) / v, 1)  # Only rounding can exceed 1.
        rate = signal / (h_mean if is_local else x.max(h_mean))
        rate = jnp.where(jnp.isfinite(rate), rate, p["learning_rate"])
        rate = jnp.where(in_burn_in, 0, rate)
        x.descend(rate * g, decay=False)

        tau = (1 - signal) * x["tau"] + 1
        tau = jnp.where(jnp.isfinite(tau), tau, x["tau"])
        tau = jnp.where(in_burn_in, burn_in_steps, tau)
        tau = jnp.where(in_burn_in & (count < burn_in_steps), -count, tau)
        tau = jnp.abs(x.set("tau", tau))

        x.report("gradient", jnp.abs(g))
        x.report("curvature", h)
        x.report("rate", rate)
        x.report("tau", tau)
