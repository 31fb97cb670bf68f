"""Held-out scores, for the training loop and for `sketchax eval`."""

import math
from collections.abc import Mapping

from sketchax.step import Trainer
from sketchax.tasks import Weights
from sketchax.training.memory import check_program_fits

_MAX_COUNTING_BATCH_SIZE = 64


def compute_held_out_scores(trainer: Trainer, weights: Weights, limit: int | None, split: str) -> dict[str, float]:
    """Scores a held-out split.

    Args:
        trainer: The task on its mesh.
        weights: The weights to evaluate.
        limit: The maximum number of examples, or None for all.
        split: "eval" or "test".

    Returns:
        The loss, the task's metrics and, for text, the bits per byte. For a mixture, each is the weighted mean over
        the sources, and "loss/SOURCE" is one source's loss.
    """
    check_program_fits(trainer, trainer.compiled_evaluation)
    fractions = trainer.task.data.get_source_fractions(split)
    if not fractions:
        return _score_split(trainer, weights, limit, split)
    by_source = {source: _score_split(trainer, weights, limit, f"{split}/{source}") for source in fractions}
    scores = {}
    for name in next(iter(by_source.values())):
        if all(name in source_scores for source_scores in by_source.values()):
            scores[name] = sum(fraction * by_source[source][name] for source, fraction in fractions.items())
    for source, source_scores in by_source.items():
        scores[f"loss/{source}"] = source_scores["loss"]
    return scores


def format_scores(metrics: Mapping[str, float]) -> str:
    """Returns the held-out scores among `metrics`, on one line."""
    parts = []
    for name, value in metrics.items():
        if name.startswith(("eval/", "test/")):
            label = name.replace("/", " ", 1)
            number_format = ".2%" if label.endswith(" accuracy") else ".5g"
            parts.append(f"{label} {value:{number_format}}")
    return ", ".join(parts)


def _score_split(trainer: Trainer, weights: Weights, limit: int | None, split: str) -> dict[str, float]:
    scores = trainer.evaluate(weights, limit, split)
    data = trainer.task.data
    token_bytes = data.token_bytes
    if token_bytes is None:
        return scores
    target_count = 0.0
    byte_count = 0.0
    batch_size = min(trainer.batch_size, _MAX_COUNTING_BATCH_SIZE)  # The rows are the same for any batch size.
    for batch in data.eval_batches(batch_size, limit, split):
        target_count += batch["weights"].sum(dtype=float)
        byte_count += (token_bytes[batch["targets"]] * batch["weights"]).sum(dtype=float)
    if byte_count:
        scores["bits_per_byte"] = float(scores["loss"] * target_count / byte_count / math.log(2))
    return scores
