"""The trainer's state, memory and programs, and its handling of steps that are not finite."""

import dataclasses
import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from sketchax.models import Block
from sketchax.planning.memory import count_elements, get_peak_bytes
from tests.support.trainers import (
    IN_BACKWARD,
    MESH,
    OPTAX_ADAMW,
    assert_same_training,
    create_trainer,
    load_config,
    run_steps,
)


@pytest.mark.slow
def test_state_is_initialized_sharded_and_each_sketch_follows_its_axis(tiny):
    state = create_trainer(tiny | MESH | {"Transformer.heads": 4}).init(0)
    for name, (row_axis, column_axis) in {"query": ("fsdp", "tensor"), "out": ("tensor", "fsdp")}.items():
        slot = state.slots["blocks"]["attention"][name]
        assert state.weights["blocks"]["attention"][name].sharding.spec == jax.P(None, row_axis, column_axis)
        assert slot["m"].sharding.spec == jax.P(None, row_axis, column_axis)
        assert slot["v0"].sharding.spec == jax.P(None, row_axis)
        assert slot["v1"].sharding.spec == jax.P(None, column_axis)


@pytest.mark.slow
def test_peak_memory_does_not_grow_with_the_microbatch_count(tiny):
    peaks = {}
    for count in (2, 16):
        trainer = create_trainer(tiny | {"BATCH_SIZE": 8 * count, "Experiment.microbatches": count})
        peaks[count] = get_peak_bytes(trainer.compiled_step)
    assert peaks[16] < 1.1 * peaks[2]


@pytest.mark.cpu
@pytest.mark.slow
def test_lean_config_peaks_in_its_step_at_3_2_bytes_per_parameter_on_the_cpu(corpus):
    """The CPU compiler's scratch depends on the instruction set. The documented 3 bytes are checked on the H100's."""
    settings = {"DATA": corpus, "MESH": {"data": 1}, "Transformer.compute_dtype": "bfloat16"}
    trainer = create_trainer(settings, config="lean_transformer_336m")
    parameter_count = count_elements(trainer.abstract_state.weights)
    step_peak = get_peak_bytes(trainer.compiled_step)
    assert round(parameter_count / 1e6) == 336
    assert step_peak / parameter_count <= 3.2
    assert get_peak_bytes(trainer.compiled_init()) < step_peak
    assert get_peak_bytes(trainer.compiled_evaluation) < step_peak


@pytest.mark.parametrize(
    ("overlay", "settings", "expected"),
    [
        ("adagrad", {}, ("embedding",)),
        ("adagrad", {"Transformer.tied": True}, ()),
        ("adagrad", {"AdaGrad.weight_decay": 0.1}, ()),
        (None, {"Experiment.groups": "{'embedding': @AdaGrad()}"}, ("embedding",)),
        (None, {"SM3.momentum": 0, "Experiment.schedules": "{'second_moment_averaging': @Schedule()}"}, ()),
        ("adam", {}, ()),
        ("adam", {"Experiment.row_updates": "lazy"}, ("embedding",)),
    ],
)
def test_row_updates_are_used_where_exact_or_requested(tiny, overlay, settings, expected):
    assert create_trainer(tiny | settings, overlay).train_step.sparse_tables == expected


@pytest.mark.parametrize("mesh", [{"data": 1}, {"data": 2, "fsdp": 4}])
def test_sparse_step_allocates_nothing_the_size_of_a_table_or_its_shard(corpus, mesh):
    experiment = load_config({"DATA": corpus, "MESH": mesh, "BATCH_SIZE": 16}, config="adagrad_embeddings").value
    experiment.task.data.vocab_size = 2**20
    compiled = experiment.create_trainer().compiled_step
    assert compiled.memory_analysis().temp_size_in_bytes < 2**20
    assert not re.search(r"\[1048576,64\]\S* all-gather", compiled.as_text())


@pytest.mark.slow
def test_polyak_average_is_what_is_evaluated(tiny):
    trainer = create_trainer(tiny | {"Experiment.polyak_decay": 0.9})
    first, _ = run_steps(trainer, 1)
    second, _ = run_steps(trainer, 2)
    expected = (np.asarray(first.weights["output"]) + np.asarray(second.weights["output"])) / 2
    np.testing.assert_allclose(second.average["output"], expected, atol=1e-6)
    assert second.best_weights is second.average


def copy_state_bytes(state):
    return [np.array(leaf).tobytes() for leaf in jax.tree.leaves((state.weights, state.slots))]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overlay", "settings"),
    [
        (None, {"SM3.momentum_dtype": "int8", "Transformer.weight_dtype": "bfloat16", "Transformer.mlp_width": 1024}),
        (None, IN_BACKWARD | {"SM3.momentum_dtype": "int8", "Transformer.mlp_width": 1024}),
        ("adagrad", MESH),
        ("muon", IN_BACKWARD),
        ("vsgd", {"VSGD.burn_in_steps": 1, "VSGD.form": "global"}),
        ("adam", OPTAX_ADAMW),
    ],
)
def test_non_finite_step_changes_nothing_and_a_streak_stops_all_updates(tiny, overlay, settings):
    trainer = create_trainer(tiny | settings | {"Experiment.most_skipped": 2}, overlay)
    state, _ = run_steps(trainer)
    finite_batch = next(trainer.iterate_batches(0))
    nan_weights = np.where(np.arange(16) == 3, np.nan, finite_batch["weights"]).astype(np.float32)
    nan_batch = finite_batch | {"weights": nan_weights}
    for batch, expect_update, expected_skipped in [
        (nan_batch, False, 1),
        (finite_batch, True, 1),
        (nan_batch, False, 2),
        (nan_batch, False, 3),
        (finite_batch, False, 4),
    ]:
        before = copy_state_bytes(state)
        state, metrics = trainer.step(state, batch)
        assert (copy_state_bytes(state) != before) == expect_update
        assert int(metrics["train/skipped"]) == expected_skipped


@pytest.mark.slow
@pytest.mark.parametrize("in_backward", [False, True])
def test_non_finite_gradient_of_a_finite_loss_reaches_no_weight(tiny, monkeypatch, in_backward):
    original_call = Block.__call__

    @nn.compact
    def call_with_singularity(self, x, context):
        singular_term = jnp.sqrt(jnp.abs(context.layer + 0 * x))  # It has no derivative in layer 0.
        return original_call(self, x, context) + singular_term

    monkeypatch.setattr(Block, "__call__", call_with_singularity)
    trainer = create_trainer(tiny | {"Experiment.update_in_backward": in_backward})
    state, losses = run_steps(trainer, steps=1)
    assert np.isfinite(losses[0])
    assert int(state.skipped) == 1
    assert trainer.is_finite(state)
    np.testing.assert_array_equal(state.weights["embedding"], trainer.init(0).weights["embedding"])


@pytest.mark.slow
def test_only_trainers_of_one_structure_share_their_programs(tiny):
    first = create_trainer(tiny)
    first_step = first.compiled_step  # It is compiled for floats, where `values` has integers.

    def create_trainer_of_same_task(changes):
        experiment = load_config(tiny | changes).value
        return dataclasses.replace(experiment, task=first.task).create_trainer()

    values = {"LEARNING_RATE": 1, "SM3.momentum": 0.5, "STEPS": 9, "Schedule.decay_share": 1}
    second = create_trainer_of_same_task(values)
    assert second.share_programs(first)
    assert second.compiled_step is first_step
    assert_same_training(second, create_trainer(tiny | values), tolerance=0)
    for change in ({"SM3.momentum_type": "nesterov"}, {"SM3.clip_grad_norm": 1.0}, {"Schedule.decay": "cosine"}):
        assert not create_trainer_of_same_task(change).share_programs(first)


@pytest.mark.cpu
@pytest.mark.slow
@pytest.mark.parametrize("overlay", [None, "muon"])
def test_scan_over_many_layers_converts_no_whole_stack_of_residuals(tiny, overlay):
    settings = {"Transformer.layers": 11, "Transformer.remat": "none", "Transformer.compute_dtype": "bfloat16"}
    trainer = create_trainer(tiny | settings, overlay)
    assert not re.search(r"= f32\[11,8,2,16,16\]\S* convert\(", trainer.compiled_step.as_text())
    _, losses = run_steps(trainer, 8)
    assert losses[-1] < losses[0] - 0.5
