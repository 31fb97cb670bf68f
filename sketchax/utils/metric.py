"""The direction of a metric: whether higher or lower values are better."""

import re

from sketchax.errors import UserError

_SIGN_BY_DIRECTION = {"min": 1, "max": -1}
_WORDS_BY_DIRECTION = {
    "min": {"loss", "perplexity", "bits", "error", "mae", "mse", "rmse", "mase", "crps"},
    "max": {"accuracy", "bleu", "chrf", "return", "reward"},
}


class Metric(str):
    """A metric's name, parsed from "eval/loss", or with an explicit direction from "eval/f1:max" or "eval/wer:min".

    Attributes:
        sign: The factor, 1 or -1, that makes lower values better.
    """

    sign: int

    def __new__(cls, text: str) -> "Metric":
        if isinstance(text, cls):
            return text
        name, _, direction = text.rpartition(":")
        if direction not in _SIGN_BY_DIRECTION:
            name = text
            direction = _infer_direction(name)
        metric = super().__new__(cls, name)
        metric.sign = _SIGN_BY_DIRECTION[direction]
        return metric


def get_metric_sign(metric: str) -> int:
    """Returns the factor, 1 or -1, that makes lower values of `metric` better."""
    return Metric(metric).sign


def _infer_direction(name: str) -> str:
    words = set(re.split("[^a-z]+", name.lower()))
    directions = [direction for direction, known_words in _WORDS_BY_DIRECTION.items() if words & known_words]
    if len(directions) != 1:
        raise UserError(f"The metric {name} has no known direction. Give --metric={name}:max or --metric={name}:min.")
    return directions[0]
