"""What the training step requires of an optimizer."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol

from jax import Array

from sketchax.errors import UserError
from sketchax.optimizers import Optimizer, OptParams
from sketchax.step.optax_adapter import OptaxAdapter
from sketchax.tasks import Task


class StepOptimizer(Protocol):
    """The part of `Optimizer` that the step uses, which `OptaxAdapter` implements too. `Optimizer` has the details.

    One whose `whole_gradient_reason` is None must also have `Optimizer.minimize`.
    """

    @property
    def opt_params(self) -> OptParams:
        """The initial values of the hyperparameters that the step traces."""

    @property
    def structure(self) -> Any:
        """Equal for optimizers that compile to the same step."""

    @property
    def curvature_source(self) -> str | None:
        """How to estimate the `curvature` of `tree_update`, or None if it takes none."""

    @property
    def whole_gradient_reason(self) -> str | None:
        """Why the update cannot run inside the backward pass, or None if it can."""

    def tree_init(self, weights: Any) -> tuple[Any, OptParams]:
        """Returns the initial slots and `opt_params`."""

    def tree_update(
        self,
        step: Array,
        grads: Any,
        weights: Any,
        slots: Any,
        opt_params: OptParams,
        curvature: Any = None,
        /,
        *,
        loss: Array | None = None,
        loss_fn: Callable[[Any], Array] | None = None,
        only_if: Array = ...,
    ) -> tuple[Any, Any, dict[str, Array]]:
        """Returns the new weights, the new slots, and statistics that include "gradient_norm"."""

    def has_evaluation_weights(self, weights: Any) -> bool:
        """Returns whether `evaluation_weights` differ from the trained ones."""

    def evaluation_weights(self, step: Array, weights: Any, slots: Any, opt_params: OptParams) -> Any:
        """Returns the weights to evaluate."""

    def is_schedule_free(self, weights: Any) -> bool:
        """Returns whether a run's schedules must not be applied."""

    def slot_shardings(self, weights: Any) -> Any:
        """Returns the sharding of each slot, for abstract weights with shardings."""

    def diagnostics(self, weights: Any, slots: Any) -> dict[str, Array]:
        """Returns metrics of the slots."""

    def row_updates(self, name: str, weights: Any) -> str | None:
        """Returns "exact" or "lazy" if the table `name` can be updated from `Rows`, and otherwise None."""


def create_step_optimizer(optimizer: Any, task: Task, groups: Mapping[str, Any] | None) -> StepOptimizer:
    """Adapts a config's optimizer to a task's weights.

    Args:
        optimizer: A Sketchax optimizer or an Optax transformation.
        task: Says which weights are stacked, and which are statistics that no optimizer updates.
        groups: `Experiment.groups`.

    Returns:
        The optimizer for a `Trainer`.

    Raises:
        UserError: `optimizer` is neither, or is from Optax and there are `groups`.
    """
    if isinstance(optimizer, Optimizer):
        frozen_groups = dict.fromkeys(task.statistics)
        return optimizer.for_model(task.stacked, frozen_groups | dict(groups or {}))
    if isinstance(optimizer, type) or not hasattr(optimizer, "update"):
        raise UserError(
            f"Experiment.optimizer must be an optimizer such as @SM3() or @optax.adamw(), not {optimizer!r}."
        )
    if groups:
        raise UserError("Experiment.groups needs a Sketchax optimizer. With Optax, use optax.partition.")
    return OptaxAdapter(optimizer, stacked=tuple(task.stacked), frozen=tuple(task.statistics))
