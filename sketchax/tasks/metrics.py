"""The metrics of training and evaluation. This is the file to edit to add one.

To report a metric for every task that predicts classes or tokens, write a function that returns a value for each
target, and add it to `TARGET_METRICS`:

    def is_in_top_5(logits, batch):
        _, top_ids = jax.lax.top_k(logits, 5)
        return (top_ids == batch["targets"][..., None]).any(-1)

    TARGET_METRICS = {"top_5_accuracy": is_in_top_5}

Its weighted mean is logged as `train/top_5_accuracy` and `eval/top_5_accuracy`. For a metric of one task, override
`Task.metrics`. For one that needs decoding or a whole split, such as BLEU, override `Task.measure`.
"""

from collections.abc import Callable, Mapping
from typing import Self

import flax.struct
import jax
from clu.metrics import Metric
from jax import Array

from sketchax.errors import UserError
from sketchax.tasks._types import Batch

# Functions from (logits, batch) to a value per target, by name. The loss and the accuracy are always reported.
# With any entry, a language model materializes its logits, which its chunked loss otherwise avoids.
TARGET_METRICS: dict[str, Callable[[Array, Batch], Array]] = {}


@flax.struct.dataclass
class Totals(Metric):
    """Metrics as sums that are weighted by target. CLU's own average reads weights as a boolean mask.

    Attributes:
        loss: The summed loss.
        correct: The summed weight of the correct predictions.
        count: The summed weight of the targets.
        auxiliary: A summed loss that training adds to `loss`, and that the reported loss excludes.
        metrics: Other sums by name, which are reported divided by `count`.
    """

    loss: Array
    correct: Array
    count: Array
    auxiliary: Array | float = 0.0
    metrics: Mapping[str, Array] = flax.struct.field(default_factory=dict)

    @classmethod
    def from_model_output(cls, losses: Array, correct: Array, weights: Array) -> Self:  # type: ignore[override]
        """Sums the results of a batch.

        Args:
            losses: The loss of each target.
            correct: Whether each target is predicted.
            weights: The weight of each target.

        Returns:
            The weighted sums.
        """
        loss_sum = (losses * weights).sum()
        correct_sum = (correct.astype(weights.dtype) * weights).sum()
        return cls(loss=loss_sum, correct=correct_sum, count=weights.sum())

    def merge(self, other: Self) -> Self:  # type: ignore[override]
        return jax.tree.map(lambda first, second: first + second, self, other)

    def compute(self) -> dict[str, Array]:  # type: ignore[override]
        reserved_names = {"loss", "accuracy"} & self.metrics.keys()
        if reserved_names:
            raise UserError(f"A metric or a sown loss cannot be called {min(reserved_names)!r}. Give it another name.")
        nonzero_count = self.count + (self.count == 0)
        sums = {"loss": self.loss, "accuracy": self.correct, **self.metrics}
        return {name: value / nonzero_count for name, value in sums.items()}
