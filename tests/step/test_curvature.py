"""The estimates of the Hessian's diagonal."""

import functools

import jax
import numpy as np
import pytest

from sketchax.errors import UserError
from sketchax.step.curvature import estimate_diagonal
from tests.support.trainers import create_trainer, run_steps


@pytest.mark.slow
def test_every_source_estimates_the_diagonal_of_the_hessian():
    """For softmax regression the Gauss-Newton matrix is the Hessian, whose diagonal is known."""
    trainer = create_trainer({"MLP.hidden": [], "MESH": {"data": 1}, "BATCH_SIZE": 4}, config="vsgd_mlp")
    task = trainer.task
    weights = trainer.init(0).weights
    batch = next(task.data.train_batches(4, 0))
    pixel_mask = np.arange(batch["inputs"][0].size) % 37 == 0
    batch["inputs"] = batch["inputs"] * pixel_mask.reshape(task.data.image_shape)
    probabilities = np.asarray(jax.jit(lambda weights: jax.nn.softmax(task.outputs(weights, batch, None)))(weights))
    expected = (batch["inputs"].reshape(4, -1) ** 2).T @ (probabilities * (1 - probabilities))
    for source, sample_count, tolerance in (
        ("exact", 1, 1e-4),
        ("gauss_newton", 2000, 0.06),
        ("hutchinson", 2000, 0.25),
    ):
        keys = jax.random.split(jax.random.key(0), sample_count)
        samples = jax.jit(jax.vmap(functools.partial(estimate_diagonal, source, task, weights, batch)))(keys)
        estimate = np.asarray(samples["output"]["kernel"]).mean(0)
        assert np.linalg.norm(estimate - expected) < tolerance * np.linalg.norm(expected)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_hutchinson_estimate_trains_the_transformer(tiny, dtype):
    settings = {"VSGD.curvature": "hutchinson", "VSGD.burn_in_steps": 2, "Transformer.compute_dtype": dtype}
    _, losses = run_steps(create_trainer(tiny | settings, "vsgd"), 20)
    assert losses[-1] < losses[0] - 1


def test_exact_diagonal_rejects_a_large_model(tiny):
    with pytest.raises(UserError, match="limited to 20,000"):
        create_trainer(tiny | {"VSGD.curvature": "exact"}, "vsgd").lower_step()
