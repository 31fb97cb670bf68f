"""The mathematics of one training step, in the form that suits the task and the optimizer."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import Array

from sketchax.optimizers import Optimizer, OptParams, Schedule
from sketchax.step import gradients
from sketchax.step.curvature import estimate_diagonal
from sketchax.step.gradients import ForwardResult
from sketchax.step.optimizer import StepOptimizer
from sketchax.step.state import State, cast_to_float32
from sketchax.tasks import Batch, Task, Totals, Weights

Metrics = dict[str, Any]


class _Update(NamedTuple):
    """The results of the forward pass, the backward pass and the optimizer."""

    weights: Weights
    slots: Any
    totals: Totals
    statistics: Weights
    optimizer_metrics: Metrics


@dataclasses.dataclass(frozen=True)
class TrainStep:
    """All that a compiled step depends on, besides the shapes and the mesh.

    Attributes:
        task: The model and its loss.
        optimizer: The optimizer.
        microbatches: The number of parts over which a batch's gradient is accumulated.
        polyak_decay: The decay of an average of the weights, or None for no average.
        max_skipped_steps: After this many consecutive skipped steps, every later step is skipped too.
        sparse_tables: The tables that are updated by rows.
        in_backward: Whether blocks are updated inside the backward pass.
        constant_params: The `opt_params` that are compile-time constants: weight decays of 0, which then cost no read
            of the weights.
    """

    task: Task
    optimizer: StepOptimizer
    microbatches: int
    polyak_decay: float | None
    max_skipped_steps: int
    sparse_tables: tuple[str, ...] = ()
    in_backward: bool = False
    constant_params: tuple[str, ...] = ()

    def init_state(self, seed: Array, opt_params: OptParams, weights: Weights | None) -> State:
        """Creates the state before the first step.

        Args:
            seed: Determines the initial weights and the run's random key.
            opt_params: The optimizer's hyperparameters.
            weights: The initial weights, or None for the task's own.

        Returns:
            The state.
        """
        init_key, key = jax.random.split(jax.random.key(seed))
        if weights is None:
            weights = self.task.init(init_key)
        average = None
        if self.polyak_decay or self.optimizer.has_evaluation_weights(weights):
            average = cast_to_float32(weights)
        slots, _ = self.optimizer.tree_init(weights)
        return State.create(weights=weights, slots=slots, opt_params=opt_params, key=key, average=average)

    def select_traced_params(self, opt_params: OptParams) -> OptParams:
        """Returns the `opt_params` that the compiled step reads."""
        return {key: value for key, value in opt_params.items() if key not in self.constant_params}

    def evaluate_batch(self, weights: Weights, batch: Batch) -> Totals:
        """Returns the totals of a held-out `batch`, computed a microbatch at a time."""

        def evaluate_microbatch(microbatch: Batch, _: Array) -> Totals:
            looked_up = gradients.look_up_tables(self.task, weights, microbatch)
            return self.task.compute_totals(looked_up, microbatch, None)

        return gradients.sum_over_microbatches(evaluate_microbatch, batch, jax.random.key(0), self.microbatches)

    def apply(self, state: State, batch: Batch, schedules: Mapping[str, Schedule]) -> tuple[State, Metrics]:
        """Takes one step. It is skipped, and counted as such, if the loss or the gradient is not finite.

        Args:
            state: The state before the step.
            batch: The training batch.
            schedules: The factor of each scheduled key of `opt_params`.

        Returns:
            The new state, and the step's metrics.
        """
        key = jax.random.fold_in(jax.random.wrap_key_data(state.key), state.step)
        scheduled = {name: state.opt_params[name] * schedule(state.step) for name, schedule in schedules.items()}
        opt_params = state.opt_params | scheduled
        is_active = state.streak < self.max_skipped_steps
        compute_update = self._update_in_backward if self.in_backward else self._update_after_backward
        update = compute_update(state, batch, key, self.select_traced_params(opt_params), is_active)

        totals = update.totals
        is_finite = jnp.isfinite(totals.loss + totals.auxiliary + update.optimizer_metrics["gradient_norm"])
        is_skipped = ~(is_active & is_finite)

        def select_statistic(old: Array, new: Array) -> Array:
            return jnp.where(is_skipped, old, new.astype(old.dtype))

        weights = dict(update.weights)
        for name, statistics in update.statistics.items():
            weights[name] = jax.tree.map(select_statistic, state.weights[name], statistics)
        average = self._update_average(state, weights, update.slots, opt_params)
        state = state._replace(
            step=state.step + 1,
            weights=weights,
            slots=update.slots,
            average=average,
            skipped=state.skipped + is_skipped,
            streak=jnp.where(is_skipped, state.streak + 1, 0),
        )
        train_metrics = totals.compute() | {"targets": totals.count, "skipped": state.skipped, "streak": state.streak}
        metrics = {f"train/{name}": value for name, value in train_metrics.items()}
        metrics |= {f"optimizer/{name}": value for name, value in (update.optimizer_metrics | scheduled).items()}
        return state, metrics

    def _update_average(self, state: State, weights: Weights, slots: Any, opt_params: OptParams) -> Weights | None:
        """Returns the `average` that follows `state`, given the updated `weights` and `slots`."""
        if state.average is None:
            return None
        latest = cast_to_float32(self.optimizer.evaluation_weights(state.step, weights, slots, opt_params))
        if not self.polyak_decay:
            return latest
        # It starts as a plain mean, so that the initial weights do not bias it.
        rate = jnp.maximum(1 - self.polyak_decay, 1 / (state.step + 1))
        return jax.tree.map(lambda old, new: old + rate * (new - old), state.average, latest)

    def _update_in_backward(
        self, state: State, batch: Batch, key: Array, opt_params: OptParams, is_active: Array
    ) -> _Update:
        def get_sparse_ids(batch: Batch, _: Array) -> dict[str, Array]:
            return {name: self.task.lookups(batch)[name] for name in self.sparse_tables}

        scale = jnp.where(is_active, gradients.compute_loss_scale(batch), jnp.nan)  # NaN makes `minimize` skip.
        objective = functools.partial(gradients.compute_objective, self.task, self.sparse_tables, scale)
        optimizer = cast(Optimizer, self.optimizer)
        minimize = optimizer.minimize(objective, has_aux=True, lookups=get_sparse_ids, skip_nonfinite=True)
        weights, slots, results, metrics = minimize(state.step, state.weights, state.slots, opt_params, batch, key)
        _, (totals, statistics) = results
        return _Update(weights, slots, totals, statistics, metrics)

    def _update_after_backward(
        self, state: State, batch: Batch, key: Array, opt_params: OptParams, is_active: Array
    ) -> _Update:
        (totals, statistics), grads, curvature = self._compute_derivatives(state.weights, batch, key)
        scale = gradients.compute_loss_scale(batch)
        loss = scale * (totals.loss + totals.auxiliary)

        def compute_loss(weights: Weights) -> Array:
            return gradients.compute_objective(self.task, (), scale, weights, batch, key)[0]

        weights, slots, metrics = self.optimizer.tree_update(
            state.step,
            grads,
            state.weights,
            state.slots,
            opt_params,
            curvature,
            loss=loss,
            only_if=is_active & jnp.isfinite(loss),
            loss_fn=compute_loss,
        )
        return _Update(weights, slots, totals, statistics, metrics)

    def _compute_derivatives(
        self, weights: Weights, batch: Batch, key: Array
    ) -> tuple[ForwardResult, Weights, Weights | None]:
        """Returns the forward pass's results, and the gradient and curvature of the mean loss over the whole batch."""
        scale = gradients.compute_loss_scale(batch)
        curvature_source = self.optimizer.curvature_source

        def differentiate_microbatch(microbatch: Batch, key: Array) -> tuple[ForwardResult, Weights, Weights | None]:
            grads, (totals, statistics) = gradients.compute_gradient(
                self.task, self.sparse_tables, scale, weights, microbatch, key
            )
            curvature = None
            if curvature_source:
                curvature = estimate_diagonal(curvature_source, self.task, weights, microbatch, key)
            statistics = jax.tree.map(lambda leaf: leaf / self.microbatches, statistics)  # The sum is their mean.
            curvature = jax.tree.map(lambda leaf: scale * leaf, curvature)
            return (totals, statistics), grads, curvature

        return gradients.sum_over_microbatches(differentiate_microbatch, batch, key, self.microbatches)
