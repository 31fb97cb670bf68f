"""The interface between a task and training."""

import abc
import dataclasses
from collections.abc import Mapping

import jax
import jax.numpy as jnp
from jax import Array

from sketchax.data import Dataset
from sketchax.models.cross_entropy import compute_token_losses
from sketchax.tasks._types import Batch, Weights
from sketchax.tasks.metrics import TARGET_METRICS, Totals


class Task(abc.ABC):
    """A model with its data and its loss. A subclass must set `data`, and implement `init` and `outputs`.

    By default, the outputs are the logits of `batch["targets"]`, weighted by `batch["weights"]`. A subclass may also
    implement the protocols `SupportsSampling`, `SupportsPreview` and `SupportsExport`.

    Attributes:
        data: The data set.
        unit: The name of the unit in which targets are counted.
        stacked: Name patterns of the weights whose first axis stacks layers.
        weight_axes: The logical name of each axis of the weights to shard. Others are sharded along their last axis.
        statistics: The top-level keys of the weights that `forward` updates and the optimizer does not.
        recomputes_blocks: Whether the model rematerializes its blocks. They are then updated in the backward pass
            by default.
    """

    data: Dataset
    unit: str = "examples"
    stacked: tuple[str, ...] = ()
    weight_axes: Mapping[str, tuple[str | None, ...]] = {}
    statistics: tuple[str, ...] = ()
    recomputes_blocks: bool = False

    # The model.

    @abc.abstractmethod
    def init(self, key: Array) -> Weights:
        """Initializes the model.

        Args:
            key: A PRNG key.

        Returns:
            The initial weights.
        """

    @abc.abstractmethod
    def outputs(self, weights: Weights, batch: Batch, key: Array | None) -> Array:
        """Applies the model.

        Args:
            weights: The weights, in which each table of `lookups` is replaced by its looked-up rows.
            batch: A batch of `data`.
            key: A PRNG key in training, and None in evaluation.

        Returns:
            The model's outputs.
        """

    def lookups(self, batch: Batch) -> dict[str, Array]:
        """Declares the top-level tables that are only indexed, so that they can get row-sparse updates.

        Args:
            batch: A batch of `data`.

        Returns:
            The ids that are looked up, by the table's name. A negative id is padding.
        """
        return {}

    def load_pretrained_weights(self, abstract: Weights, seed: int = 0) -> Weights | None:
        """Loads the weights that a new run starts from.

        Args:
            abstract: The shape, dtype and sharding of each weight.
            seed: The seed of any weights that the source lacks.

        Returns:
            The weights, or None to start from those of `init`.
        """
        return None

    def check_model(self, weights: Weights) -> None:  # noqa: B027 - most tasks have nothing to check
        """Raises a `UserError` if the model would give misleading scores with `weights`."""

    # The loss and the metrics of a batch.

    def score(self, outputs: Array, batch: Batch) -> Totals:
        """Computes the loss. The default is the cross-entropy, and a tie between logits counts as incorrect.

        Args:
            outputs: The result of `outputs`.
            batch: The batch.

        Returns:
            The weighted sums of the loss, the accuracy and the `metrics`.
        """
        target_weights = batch["weights"]
        losses = compute_token_losses(outputs, batch["targets"])
        metrics = self.metrics(outputs, batch)
        metric_sums = {name: (values * target_weights).sum() for name, values in metrics.items()}
        totals = Totals.from_model_output(losses.loss, losses.correct, target_weights)
        return dataclasses.replace(totals, metrics=metric_sums)

    def metrics(self, outputs: Array, batch: Batch) -> dict[str, Array]:
        """Computes additional metrics. The default is those of `sketchax.tasks.metrics.TARGET_METRICS`.

        Args:
            outputs: The result of `outputs`.
            batch: The batch.

        Returns:
            A value for each target, by name. The weighted means are reported as train/NAME and eval/NAME.
        """
        return {name: compute_metric(outputs, batch) for name, compute_metric in TARGET_METRICS.items()}

    def compute_totals(self, weights: Weights, batch: Batch, key: Array | None) -> Totals:
        """Applies the model and scores it. Override this to avoid materializing the outputs.

        Args:
            weights: As for `outputs`.
            batch: The batch.
            key: A PRNG key in training, and None in evaluation.

        Returns:
            The `score` of the `outputs`.
        """
        return self.score(self.outputs(weights, batch, key), batch)

    def forward(self, weights: Weights, batch: Batch, key: Array) -> tuple[Totals, Weights]:
        """Runs the forward pass of a training step.

        Args:
            weights: As for `outputs`.
            batch: The batch.
            key: A PRNG key.

        Returns:
            The totals, and the new values of the `statistics`.
        """
        return self.compute_totals(weights, batch, key), {}

    def compute_hessian_probe(self, outputs: Array, batch: Batch, signs: Array) -> Array:
        """Transforms noise for the Gauss-Newton estimate of the curvature.

        Args:
            outputs: The result of `outputs`.
            batch: The batch.
            signs: Rademacher noise with the shape of `outputs`.

        Returns:
            A vector whose covariance is the Hessian of the summed loss with respect to `outputs`.
        """
        probabilities = jax.nn.softmax(outputs)
        scaled = jnp.sqrt(probabilities) * signs
        centered = scaled - probabilities * scaled.sum(-1, keepdims=True)
        return jnp.sqrt(batch["weights"])[..., None] * centered

    # The metrics of a whole split.

    def measure(self, weights: Weights, split: str) -> dict[str, float]:
        """Computes the expensive metrics, at the last step and in `sketchax eval`.

        Args:
            weights: The whole weights.
            split: "eval" or "test".

        Returns:
            The values by name.
        """
        return {}

    def get_metric_signatures(self) -> dict[str, str]:
        """Returns the settings of each metric of `measure`, by name. Raises a `UserError` if one is unavailable."""
        return {}

    def disable_eval_limits(self) -> None:  # noqa: B027 - most tasks have no limits
        """Makes `measure` score a whole split."""

    # The files that a run stores.

    def artifacts(self) -> dict[str, str]:
        """Returns the text files, by name, with which a run can be used without its data or the network."""
        return self.data.artifacts()

    def use_artifacts(self, files: Mapping[str, str]) -> None:
        """Restores the task's fitted state. It is called before any other method.

        Args:
            files: The result of `artifacts` in an earlier run.
        """
        self.data.use_artifacts(files)

    # Memory and throughput.

    def list_remat_variants(self) -> dict[str, "Task"]:
        """Returns this task for each `remat` mode, fastest first, if the trainer should choose the first that fits."""
        return {}

    def prepare_for_planning(self) -> list[str]:
        """Drops the need for files that do not affect the step's shapes. Returns notes for `sketchax plan`."""
        return []

    def count_flops_per_token(self, weights: Weights, length: int) -> float | None:
        """Counts the model FLOPs of training, for the MFU.

        Args:
            weights: The weights, or their shapes.
            length: The number of tokens in a row.

        Returns:
            The FLOPs per token, or None if they are unknown.
        """
        return None
