"""Optax transformations as a run's optimizer."""

import operator

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from sketchax.errors import UserError
from sketchax.step import OptaxAdapter
from sketchax.step.gradients import look_up_tables
from tests.support.trainers import create_trainer, flatten_to_vector


def select_optax(name):
    return {"Experiment.optimizer": f"@optax.{name}()", f"optax.{name}.learning_rate": "%LEARNING_RATE"}


def unstack_blocks(weights):
    weights = jax.device_get(weights)
    blocks = [jax.tree.map(operator.itemgetter(layer), weights["blocks"]) for layer in range(2)]
    return weights | {"blocks": blocks}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "schedules"),
    [
        ("contrib.muon", {"Experiment.schedules": None}),
        ("contrib.schedule_free_adamw", {}),
        ("contrib.momo", {"Experiment.schedules": None}),
    ],
)
def test_steps_equal_those_of_a_plain_loop_over_separate_layers(tiny, name, schedules):
    trainer = create_trainer(tiny | select_optax(name) | schedules | {"LEARNING_RATE": 0.01})
    task = trainer.task
    state = trainer.init(0)
    transformation = optax.with_extra_args_support(operator.attrgetter(name)(optax)(0.01))
    weights = jax.tree.map(np.array, unstack_blocks(state.weights))
    optax_state = jax.jit(transformation.init)(weights)

    def compute_loss(weights, batch):
        stacked = weights | {"blocks": jax.tree.map(lambda *layers: jnp.stack(layers), *weights["blocks"])}
        return task.compute_totals(look_up_tables(task, stacked, batch), batch, None).compute()["loss"]

    @jax.jit
    def take_plain_step(weights, optax_state, batch):
        loss, grads = jax.value_and_grad(compute_loss)(weights, batch)
        updates, optax_state = transformation.update(grads, optax_state, weights, value=loss)
        return optax.apply_updates(weights, updates), optax_state

    batches = trainer.iterate_batches(0)
    for _ in range(3):
        batch = next(batches)
        state, _ = trainer.step(state, batch)
        weights, optax_state = take_plain_step(weights, optax_state, batch)
    if "schedule_free" in name:
        weights = jax.jit(optax.contrib.schedule_free_eval_params)(optax_state, weights)
    actual = flatten_to_vector(unstack_blocks(state.best_weights))
    expected = flatten_to_vector(weights)
    assert np.linalg.norm(actual - expected) < 1e-4 * np.linalg.norm(expected)


def select_matrices(tree):
    return jax.tree.map(lambda weight: weight.ndim == 2, tree)


@pytest.mark.parametrize(
    ("transformation", "expected_leaf_count"),
    [(optax.adamw(0.1), 3), (optax.lamb(0.1), 5), (optax.adamw(0.1, mask=select_matrices), 5)],
)
def test_stacks_stay_whole_only_for_an_element_wise_transformation(transformation, expected_leaf_count):
    weights = {"blocks": {"norm": np.ones((2, 3)), "up": np.ones((2, 3, 3))}, "output": np.ones((3, 3))}
    leaf_counts = []

    def record_init(params):
        leaf_counts.append(len(jax.tree.leaves(params)))
        return transformation.init(params)

    adapter = OptaxAdapter(optax.GradientTransformation(record_init, transformation.update), ("blocks",))
    jax.eval_shape(adapter.tree_init, weights)
    assert leaf_counts[-1] == expected_leaf_count


def test_transformation_that_needs_more_than_the_loss_is_rejected(tiny):
    with pytest.raises(UserError, match="cannot take a step"):
        create_trainer(tiny | select_optax("contrib.sophia")).lower_step()
