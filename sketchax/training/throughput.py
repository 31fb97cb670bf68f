"""Tokens seen, tokens per second and model FLOPs utilization (MFU)."""

from sketchax.data import Dataset
from sketchax.step import Trainer
from sketchax.utils.accelerators import get_peak_flops


def get_row_length(data: Dataset) -> int:
    """Returns the number of target positions in one example of `data`, including padding."""
    example = next(data.eval_batches(1, 1))
    return int(example["weights"].size)


class Throughput:
    """Converts example counts to tokens, and times to rates. It reports nothing for a task with no tokens.

    Args:
        trainer: The task and its devices.
        with_mfu: False if the task's count of FLOPs does not apply, as when weights are frozen.

    Attributes:
        row_tokens: The tokens in an example, or 0.
    """

    def __init__(self, trainer: Trainer, with_mfu: bool = True) -> None:
        task = trainer.task
        self.row_tokens = get_row_length(task.data) if task.unit == "tokens" else 0
        self._peak_tokens_per_second = None
        if self.row_tokens and with_mfu:
            peak_flops = get_peak_flops(trainer.mesh.local_devices[0].device_kind)
            flops_per_token = task.count_flops_per_token(trainer.abstract_state.weights, self.row_tokens)
            if peak_flops and flops_per_token:
                self._peak_tokens_per_second = peak_flops * trainer.mesh.size / flops_per_token

    def count_tokens(self, example_count: int) -> dict[str, float]:
        """Returns the metric "tokens" for `example_count` examples."""
        if not self.row_tokens:
            return {}
        return {"tokens": example_count * self.row_tokens}

    def compute_rates(self, example_count: int, seconds: float) -> dict[str, float]:
        """Computes the rates of some steps.

        Args:
            example_count: The examples in those steps.
            seconds: Their duration.

        Returns:
            "tokens_per_second", and "mfu" if the devices' peak and the model's FLOPs are known.
        """
        if not self.row_tokens:
            return {}
        tokens_per_second = example_count * self.row_tokens / seconds
        rates = {"tokens_per_second": tokens_per_second}
        if self._peak_tokens_per_second:
            rates["mfu"] = tokens_per_second / self._peak_tokens_per_second
        return rates
