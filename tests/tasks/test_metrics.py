"""Adding a metric in `sketchax/tasks/metrics.py`."""

import jax
import numpy as np
import pytest

from sketchax.data import Text
from sketchax.models import Transformer
from sketchax.tasks import LanguageModel, metrics
from tests.support.tasks import create_task_weights


def test_the_documented_metric_is_reported_by_a_language_model(corpus, monkeypatch):
    example = "\n".join(line[4:] for line in metrics.__doc__.splitlines() if line.startswith("    "))
    namespace = dict(vars(metrics))
    exec(example, namespace)
    monkeypatch.setitem(metrics.TARGET_METRICS, "top_5_accuracy", namespace["TARGET_METRICS"]["top_5_accuracy"])
    model = Transformer(width=8, layers=1, heads=1, mlp_width=8, tied=True, compute_dtype="float32")
    task = LanguageModel(model, Text(corpus, 16))
    batch = next(task.data.train_batches(8, 0))

    @jax.jit
    def compute_scores(weights):
        return task.compute_totals(weights, batch, None).compute(), task.outputs(weights, batch, None)

    scores, logits = jax.device_get(compute_scores(create_task_weights(task)))
    target_logits = np.take_along_axis(logits, batch["targets"][..., None], -1)
    expected = ((logits > target_logits).sum(-1) < 5).mean()
    assert expected > 0
    assert scores["top_5_accuracy"] == pytest.approx(expected)
