"""Warm-up and decay for any hyperparameter."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from sketchax.errors import UserError, check_choice

_WARMUP_POWERS = {"linear": 1, "quadratic": 2}
# Functions of the decay's progress from 0 to 1, and of the step divided by the decay's first step.
_DECAYS: dict[str, Callable[[Array, Array], Array]] = {
    "constant": lambda progress, ratio: jnp.ones_like(progress),
    "inverse_sqrt": lambda progress, ratio: jnp.maximum(ratio, 1) ** -0.5,
    "cosine": lambda progress, ratio: (1 + jnp.cos(jnp.pi * progress)) / 2,
    "linear": lambda progress, ratio: 1 - progress,
}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Schedule:
    """Rises to `peak`, holds, and decays. It is a pytree, so changing its numbers recompiles nothing.

    Attributes:
        steps: The number of steps in the run.
        peak: The value after the warm-up.
        warmup_share: The fraction of the steps spent warming up.
        warmup_steps: The warm-up in steps, instead of `warmup_share`.
        min_warmup_steps: The lower limit of the warm-up that `warmup_share` gives, for a short run.
        warmup: "linear" or "quadratic".
        decay: "constant", "inverse_sqrt", "cosine" or "linear".
        decay_share: The fraction of the steps, at the end, spent decaying; at most all after the warm-up.
        start: The warm-up rises from this times the peak.
        end: The decay approaches this times the peak.
    """

    steps: float
    peak: float = 1.0
    warmup_share: float = 0.05
    warmup: str = dataclasses.field(default="linear", metadata={"static": True})
    decay: str = dataclasses.field(default="linear", metadata={"static": True})
    decay_share: float = 1.0
    start: float = 0.0
    end: float = 0.0
    warmup_steps: float | None = None
    min_warmup_steps: float = 0.0

    def __post_init__(self) -> None:
        check_choice("warmup", self.warmup, _WARMUP_POWERS)
        check_choice("decay", self.decay, _DECAYS)
        for name in ("warmup_share", "decay_share"):
            fraction = getattr(self, name)
            if isinstance(fraction, int | float) and not 0 <= fraction <= 1:
                raise UserError(f"{name} is a fraction of the steps, from 0 to 1, not {fraction}.")
        for name in ("warmup_steps", "min_warmup_steps"):
            step_count = getattr(self, name)
            if isinstance(step_count, int | float) and not 0 <= step_count < 2**31:
                raise UserError(f"{name} must be 0 or more, not {step_count}.")

    def __call__(self, step: ArrayLike) -> Array:
        """Evaluates the schedule.

        Args:
            step: The step, counted from 0.

        Returns:
            A float32 scalar.
        """
        step = jnp.asarray(step, jnp.float32)
        warmup_steps: Any = self.warmup_steps
        if warmup_steps is None:
            warmup_steps = jnp.maximum(self.warmup_share * self.steps, self.min_warmup_steps)
        warmup_progress = jnp.minimum((step + 1) / jnp.maximum(warmup_steps, 1), 1) ** _WARMUP_POWERS[self.warmup]
        decay_start = jnp.maximum(warmup_steps, (1 - self.decay_share) * self.steps)
        decay_progress = jnp.clip((step - decay_start) / jnp.maximum(self.steps - decay_start, 1), 0, 1)
        remaining = _DECAYS[self.decay](decay_progress, (step + 1) / jnp.maximum(decay_start, 1))
        warmed_up = self.peak * (self.start + (1 - self.start) * warmup_progress)
        return warmed_up * (self.end + (1 - self.end) * remaining)
