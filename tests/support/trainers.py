"""Creates trainers from the shipped configs, and compares their results."""

import jax
import numpy as np

from sketchax.config.flags import ConfigArgs, format_binding
from sketchax.training.experiment import load_experiment

MESH = {"MESH": {"data": 2, "fsdp": 2, "tensor": 2}}
IN_BACKWARD = {"Experiment.update_in_backward": True}
OPTAX_ADAMW = {
    "Experiment.optimizer": "@optax.adamw()",
    "optax.adamw.learning_rate": "%LEARNING_RATE",
    "optax.adamw.weight_decay": 0.0,
}


def load_config(settings, overlay=None, config="sm3_transformer"):
    """Builds a shipped `config` with an optimizer `overlay` and `settings`, which are as on a command line."""
    files = [f"configs/{config}.gin"]
    if overlay:
        files.append(f"configs/optimizers/{overlay}.gin")
    bindings = tuple(format_binding(name, str(value)) for name, value in settings.items())
    return load_experiment(ConfigArgs(tuple(files), bindings))


def create_trainer(settings, overlay=None, config="sm3_transformer"):
    """Returns the trainer of `load_config`."""
    return load_config(settings, overlay, config).value.create_trainer()


def run_steps(trainer, steps=3):
    """Returns the final state and each step's loss. Examples have unequal target counts, as padded ones do."""
    state = trainer.init(0)
    batches = trainer.iterate_batches(0)
    keep_probabilities = np.linspace(0.1, 1, trainer.batch_size)
    losses = []
    for _ in range(steps):
        batch = next(batches)
        is_kept = keep_probabilities > np.random.default_rng(0).random(batch["weights"].shape).T
        state, metrics = trainer.step(state, batch | {"weights": batch["weights"] * is_kept.T})
        losses.append(float(metrics["train/loss"]))
    return state, losses


def flatten_to_vector(tree):
    """Concatenates the leaves of `tree` into one float64 NumPy vector."""
    return np.concatenate([np.asarray(leaf, float).ravel() for leaf in jax.tree.leaves(tree)])


def assert_same_results(expected, actual, tolerance=1e-4):
    """Asserts that two results of `run_steps` have the same losses and weights, within a relative `tolerance`."""
    expected_state, expected_losses = expected
    actual_state, actual_losses = actual
    np.testing.assert_allclose(expected_losses, actual_losses, rtol=tolerance)
    expected_weights = flatten_to_vector(expected_state.weights)
    actual_weights = flatten_to_vector(actual_state.weights)
    assert np.linalg.norm(expected_weights - actual_weights) <= tolerance * np.linalg.norm(expected_weights)


def assert_same_training(expected_trainer, actual_trainer, tolerance=1e-4):
    """Asserts that three steps of two trainers give the same results."""
    assert_same_results(run_steps(expected_trainer), run_steps(actual_trainer), tolerance)
