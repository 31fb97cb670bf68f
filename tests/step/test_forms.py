"""The forms of the training step, including those of accelerators, give the same results."""

import contextlib

import jax
import numpy as np
import pytest

from sketchax.planning import memory
from sketchax.utils.platform import override_platform
from tests.support.trainers import IN_BACKWARD, MESH, OPTAX_ADAMW, assert_same_results, create_trainer, run_steps


@pytest.fixture(scope="module")
def run_once():
    """Calls a function of some settings and options, or returns the result of an earlier call with equal arguments."""
    results = {}

    def call_cached(function, *arguments):
        key = (function, repr(arguments))
        if key not in results:
            results[key] = function(*arguments)
        return results[key]

    return call_cached


def run_config(settings, overlay=None):
    return run_steps(create_trainer(settings, overlay))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overlay", "shared_settings", "form"),
    [
        (None, {}, MESH),
        (None, {"Transformer.kv_heads": 1, "Transformer.loss_chunk": 64}, MESH | {"Experiment.microbatches": 2}),
        ("momentum", {}, {"Experiment.microbatches": 4}),
        ("adagrad", {"AdaGrad.eps": 1e-3}, MESH | {"Experiment.microbatches": 2}),
        ("adagrad", {"AdaGrad.eps": 1e-3}, {"Experiment.row_updates": "dense"}),
        ("adagrad", {"AdaGrad.eps": 1e-3}, IN_BACKWARD),
        (None, {"Transformer.tied": True, "Transformer.dropout": 0.2, "SM3.clip_tensor_norm": 0.1}, IN_BACKWARD),
        (None, {"SM3.second_moment_averaging": 0.9, "Experiment.groups": {"*/norm": None}}, IN_BACKWARD | MESH),
        ("muon", {}, IN_BACKWARD | MESH),
        ("adafactor", {}, IN_BACKWARD),
        ("adam", {}, OPTAX_ADAMW | MESH),
    ],
)
def test_form_does_not_change_the_result(tiny, run_once, overlay, shared_settings, form):
    settings = tiny | shared_settings
    trainer = create_trainer(settings | form, overlay)
    assert trainer.train_step.in_backward == ("Experiment.update_in_backward" in form)
    assert_same_results(run_once(run_config, settings, overlay), run_steps(trainer))


@pytest.mark.slow
@pytest.mark.parametrize("form", [IN_BACKWARD, IN_BACKWARD | MESH])
def test_low_precision_storage_works_in_every_form(tiny, run_once, form):
    settings = tiny | {
        "Transformer.weight_dtype": "bfloat16",
        "Transformer.compute_dtype": "bfloat16",
        "SM3.momentum_dtype": "int8",
    }
    assert_same_results(run_once(run_config, settings), run_config(settings | form), tolerance=1e-2)


@pytest.mark.parametrize(
    ("overlay", "settings", "reason"),
    [
        (None, {"SM3.clip_grad_norm": 1.0}, "global-norm clipping"),
        (None, {"Experiment.microbatches": 2}, "gradient accumulation"),
        (None, OPTAX_ADAMW, "an Optax optimizer"),
        ("vsgd", {}, "curvature"),
    ],
)
def test_note_says_why_a_config_needs_the_whole_gradient(tiny, overlay, settings, reason):
    trainer = create_trainer(tiny | IN_BACKWARD | settings, overlay)
    assert not trainer.train_step.in_backward
    assert reason in trainer.notes[-1]


@pytest.mark.cpu
@pytest.mark.slow
def test_auto_chooses_the_first_form_that_fits_and_reports_it(tiny, monkeypatch):
    settings = tiny | {"Transformer.layers": 6, "Text.sequence_length": 64}
    peaks = []
    limit = np.inf
    monkeypatch.setattr(memory, "get_memory_limit", lambda mesh: limit)
    for remat in ("none", "products", "full"):
        trainer = create_trainer(settings)
        peaks.append(memory.get_peak_bytes(trainer.compiled_step))
        assert trainer.train_step.task.model.remat == remat
        assert any(f"chose {remat!r}" in note for note in trainer.notes)
        limit = 0.8 * peaks[-1]
    assert trainer.train_step.in_backward
    assert any("remat='products' needs at least" in note for note in trainer.notes)
    assert peaks == sorted(peaks, reverse=True)


def train_as_platform(settings, step_count, platform=None):
    """Runs the form of the step that `platform` uses. Returns the losses, and the change of each weight."""
    with override_platform(platform) if platform else contextlib.nullcontext():
        trainer = create_trainer(settings)
        state = trainer.init(0)
        initial_weights = jax.tree.map(np.array, state.weights)
        batches = trainer.iterate_batches(0)
        losses = []
        for _ in range(step_count):
            state, metrics = trainer.step(state, next(batches))
            losses.append(float(metrics["train/loss"]))
    deltas = jax.tree.map(np.subtract, jax.device_get(state.weights), initial_weights)
    return losses, jax.tree.leaves(deltas)


def assert_same_updates(actual, expected):
    actual_losses, actual_deltas = actual
    expected_losses, expected_deltas = expected
    np.testing.assert_allclose(actual_losses, expected_losses, rtol=1e-4)
    for actual_delta, expected_delta in zip(actual_deltas, expected_deltas, strict=True):
        assert np.linalg.norm(actual_delta - expected_delta) <= 1e-2 * np.linalg.norm(expected_delta)


def format_transformer_settings(**options):
    return {f"Transformer.{name}": value for name, value in options.items()}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("remat", "mesh"),
    [("full", {"fsdp": 2, "tensor": 2}), ("products", {"fsdp": 2, "tensor": 2}), ("none", {"data": 2, "fsdp": 2})],
)
def test_gathering_weights_ahead_does_not_change_the_result(tiny, run_once, remat, mesh):
    settings = tiny | format_transformer_settings(layers=3, kv_heads=1, biases=True, dropout=0.1)
    actual = train_as_platform(settings | {"Transformer.remat": repr(remat), "MESH": mesh}, 3, "gpu")
    assert_same_updates(actual, run_once(train_as_platform, settings, 3))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("remat", "in_backward", "weight_decay"), [("auto", None, 0), ("products", True, 0.1), ("full", True, 0)]
)
def test_accelerator_forms_on_one_device_match_the_cpu_form(tiny, run_once, remat, in_backward, weight_decay):
    """With a weight decay, SM3's momentum reads the weights, so the update copies them instead of working in place."""
    settings = tiny | format_transformer_settings(layers=3, kv_heads=1, biases=True, qk_norm=True, z_loss=0.01)
    settings["SM3.weight_decay"] = weight_decay
    form = {"Transformer.remat": repr(remat), "Experiment.update_in_backward": in_backward}
    expected = run_once(train_as_platform, settings | {"Transformer.loss_chunk": 64}, 3)
    assert_same_updates(train_as_platform(settings | form, 3, "gpu"), expected)


@pytest.mark.slow
def test_bfloat16_gradients_on_a_mesh_reach_the_loss_of_float32(tiny):
    settings = tiny | {"STEPS": 150, "Transformer.remat": "full"}
    float32_losses, _ = train_as_platform(settings, 150)
    mixed_settings = settings | {"MESH": {"fsdp": 4}, "Transformer.compute_dtype": "bfloat16"}
    mixed_losses, _ = train_as_platform(mixed_settings, 150, "gpu")
    final_loss = np.mean(float32_losses[-30:])
    assert final_loss < float32_losses[0] / 3
    assert np.mean(mixed_losses[-30:]) == pytest.approx(final_loss, rel=0.01)
