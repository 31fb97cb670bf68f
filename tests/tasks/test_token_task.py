"""The loss of packed rows, and label smoothing."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from sketchax.step.gradients import look_up_tables
from tests.support.tasks import create_task_weights, write_sentence_pairs, write_short_documents
from tests.support.trainers import IN_BACKWARD, MESH, assert_same_training, create_trainer, load_config


@pytest.fixture(scope="module")
def pair_settings(tmp_path_factory):
    return write_sentence_pairs(tmp_path_factory.mktemp("pairs"))


@pytest.mark.slow
@pytest.mark.parametrize("config", ["sm3_transformer", "sm3_masked_lm", "sm3_translation"])
def test_a_packed_example_has_the_loss_that_it_has_alone(pair_settings, corpus, tmp_path, config):
    settings = pair_settings if config == "sm3_translation" else write_short_documents(tmp_path, corpus)
    task = load_config(settings, config=config).value.task
    weights = create_task_weights(task)
    batch = next(task.data.train_batches(1, 0))

    @jax.jit
    def compute_packed_loss(weights, batch):
        return task.compute_totals(look_up_tables(task, weights, batch), batch, None).loss

    @jax.jit
    def compute_unpacked_loss(weights, inputs, targets, sources):
        logits = task.model.apply({"params": weights}, inputs[None], sources)[0]
        return optax.softmax_cross_entropy_with_integer_labels(logits, targets).sum()

    segment_count = batch["segments"].max()
    assert segment_count > 2
    for segment in (2, segment_count):
        is_in_segment = batch["segments"] == segment
        sources = None
        if task.has_encoder:
            sources = batch["sources"][batch["source_segments"] == segment][None]
        inputs = batch["inputs"][is_in_segment]
        expected = compute_unpacked_loss(weights, inputs, batch["targets"][is_in_segment], sources)
        actual = compute_packed_loss(weights, batch | {"weights": is_in_segment.astype(np.float32)})
        np.testing.assert_allclose(actual, expected, rtol=1e-5)


@pytest.mark.slow
def test_training_smooths_the_labels(pair_settings):
    settings = pair_settings | {"Transformer.dropout": 0.0, "Transformer.loss_chunk": 100}
    task = load_config(settings, config="sm3_translation").value.task
    weights = create_task_weights(task)
    batch = next(task.data.train_batches(8, 0))

    def compute_expected_loss(weights):
        labels = optax.smooth_labels(jax.nn.one_hot(batch["targets"], task.model.vocab_size), 0.1)
        losses = optax.softmax_cross_entropy(task.outputs(weights, batch, None), labels)
        return jnp.sum(losses * batch["weights"])

    def compute_actual_loss(weights):
        return task.compute_totals(weights, batch, jax.random.key(0)).loss

    expected_leaves = jax.tree.leaves(jax.device_get(jax.jit(jax.value_and_grad(compute_expected_loss))(weights)))
    actual_leaves = jax.tree.leaves(jax.device_get(jax.jit(jax.value_and_grad(compute_actual_loss))(weights)))
    for actual, expected in zip(actual_leaves, expected_leaves, strict=True):
        assert np.linalg.norm(np.ravel(actual - expected)) <= 1e-4 * np.linalg.norm(np.ravel(expected))


@pytest.mark.slow
def test_an_encoder_decoder_trains_the_same_on_a_mesh_and_in_the_backward_pass(pair_settings):
    settings = pair_settings | {"Transformer.layers": 2, "Transformer.tied": False, "SM3.momentum": 0}
    expected_trainer = create_trainer(settings, config="sm3_translation")
    actual_trainer = create_trainer(settings | IN_BACKWARD | MESH, config="sm3_translation")
    assert_same_training(expected_trainer, actual_trainer)
