"""World models, policies and forecasts."""

import jax
import numpy as np
import pandas as pd
import pytest
from gymnasium import spaces

from sketchax.errors import UserError
from sketchax.models import Transformer
from sketchax.models.decoding import Sampler
from sketchax.rl import Episodes
from sketchax.serializers import StepLayout, make_serializer
from sketchax.step.gradients import look_up_tables
from sketchax.tasks import Forecast, Policy, SampleRequest, WorldModel
from sketchax.tasks.step_task import StepSampler
from sketchax.timeseries import Series
from tests.support.commands import read_summary, run_train_command
from tests.support.tasks import (
    create_task_weights,
)

SIZES = {"width": 16, "layers": 1, "heads": 2, "mlp_width": 32, "compute_dtype": "float32"}
MODEL = Transformer(vocab_size=64, **SIZES)


def write_series(path, values):
    dates = pd.date_range("2020-01-01", periods=len(values), name="day")
    pd.DataFrame({"$ppm^": values}, dates).to_csv(path)
    return path


def train_shipped_config(directory, config, settings):
    """Trains a small version of a shipped config, and returns its summary."""
    sizes = {f"Transformer.{name}": value for name, value in (SIZES | {"width": 32}).items()}
    settings = settings | sizes | {"STEPS": 400, "MESH": {"data": 1}}
    assert run_train_command(directory, f"--gin_file=configs/{config}.gin", settings=settings) == 0
    return read_summary(directory)


@pytest.fixture(scope="module")
def world_model():
    return WorldModel(MODEL, Episodes(steps=300, vocab_size=8), context=3, horizon=4)


@pytest.fixture(scope="module")
def weights(world_model):
    return create_task_weights(world_model)


def test_no_prediction_depends_on_a_later_token_or_another_episode(world_model, weights):
    last_row = world_model.episodes.trajectories.row_counts[0] - 1
    # Each of the 27 rows has one step of the first episode and two of the second, which are 27 tokens.
    batch = world_model.data._gather_train_batch(np.full(27, last_row), np.zeros(27))

    @jax.jit
    def compute_logits(batch):
        return world_model.outputs(look_up_tables(world_model, weights, batch), batch, None)

    changed_inputs = (batch["inputs"] + np.eye(27, dtype=np.int32)) % world_model.data.vocab_size
    difference = np.asarray(compute_logits(batch | {"inputs": changed_inputs})) - np.asarray(compute_logits(batch))
    is_affected = np.abs(difference).max(-1) > 0
    np.testing.assert_array_equal(is_affected, np.triu(batch["segments"] == batch["segments"].T))


def test_padding_changes_neither_the_loss_nor_the_gradient(world_model, weights):
    batch = world_model.data._gather(np.array([0, 1]), end=3)
    is_padding = batch["segments"] < 0
    assert is_padding.any()
    changed_batch = batch | {
        "inputs": np.where(is_padding, 5, batch["inputs"]),
        "targets": np.where(np.roll(is_padding, -1, 1), 5, batch["targets"]),
    }

    @jax.jit
    @jax.value_and_grad
    def compute_loss_and_gradient(weights, batch):
        looked_up_weights = weights | {"embedding": weights["embedding"][batch["inputs"]]}
        return world_model.compute_totals(looked_up_weights, batch, None).loss

    loss, gradient = jax.device_get(compute_loss_and_gradient(weights, batch))
    assert loss > 0
    jax.tree.map(np.testing.assert_array_equal, compute_loss_and_gradient(weights, changed_batch), (loss, gradient))


def test_a_missing_value_gives_the_same_batch_under_any_marker(tmp_path):
    batches = []
    for marker in (-99.0, 1e9, np.nan):
        values = np.sin(np.arange(40))
        values[9] = marker
        series = Series(write_series(tmp_path / "a.csv", values), missing=[marker])
        data = Forecast(MODEL, series, context=16).data
        batches.append(data._gather_train_batch(np.array([0]), np.zeros(1, np.uint64)))
    np.testing.assert_equal(batches[:2], batches[1:])
    assert np.flatnonzero(batches[0]["weights"][0] == 0).tolist() == [0, 8, 15]


def test_a_rollout_depends_on_later_actions_and_not_on_later_observations(world_model, weights):
    layout = world_model.layout
    ids = world_model.episodes.tokens.ids[:6].astype(np.int32)
    rows = np.stack([ids] * 3)
    rows[1, 2:, : layout.observation_length] = layout.id_offsets[: layout.observation_length]
    rows[2, 1:, -1] = 2 * layout.id_offsets[-2] + 1 - ids[1:, -1]  # Swaps the two actions.
    scaled_weights = weights | {"output": 30 * np.asarray(weights["output"])}
    rollouts = world_model.predict_observations(scaled_weights, rows, np.full(3, 2), 4, StepSampler(layout))
    original, with_other_observations, with_other_actions = rollouts
    np.testing.assert_array_equal(original, with_other_observations)
    assert not np.array_equal(original, with_other_actions)


def test_the_baseline_repeats_the_last_observation(world_model, weights):
    trajectories = world_model.episodes.trajectories
    start = world_model.episodes.tokens.train_end
    observations = trajectories.arrays["observations"][start:]
    changes = np.abs(np.diff(observations, axis=0))[trajectories.has_action[start:-1]]
    assert world_model.measure(weights, "eval")["one_step_baseline"] == pytest.approx(changes.mean())
    csv_lines = world_model.sample(weights, SampleRequest(length=3)).splitlines()
    table = np.loadtxt(csv_lines[1:], delimiter=",")
    np.testing.assert_allclose(table[:, 6:], observations[1:4], rtol=1e-6)


def test_the_sampler_gives_valid_ids_and_the_median_of_a_number():
    layout = StepLayout(make_serializer(spaces.Box(0, 16, ()), 4, 2), make_serializer(spaces.Discrete(2), 64))
    logits = np.log([[0.4, 0.05, 0.25, 0.3, 1, 1, 1, 1, 0.4, 0.6, 99]])
    sampler = StepSampler(layout)
    # The median lies a fifth of the way through the third cell.
    assert [sampler(logits, position)[0] for position in range(3)] == [2, 4 + 0, 8 + 1]
    sampled_ids = StepSampler(layout, Sampler(1.0))(logits.repeat(2000, 0), 2)
    assert set(sampled_ids) == {8, 9}
    assert (sampled_ids == 9).mean() == pytest.approx(0.6, abs=0.04)


def test_a_policy_acts_as_the_model_does_beyond_its_context(tmp_path):
    episodes = Episodes("Pendulum-v1", steps=40, vocab_size=8, options={"max_episode_steps": 7})
    task = Policy(MODEL, episodes, context=3)
    weights = create_task_weights(task)
    output_path = tmp_path / "played.npz"
    task.sample(weights, SampleRequest(count=2, output=output_path))
    ids = episodes.tokenize(episodes.read_trajectories(output_path)).ids.astype(np.int32)
    windows = np.stack([ids[end - 3 : end].ravel() for end in range(3, 8)])
    logits = np.asarray(jax.jit(task.model.apply)({"params": weights}, windows))
    sampler = StepSampler(task.layout)
    expected_actions = np.stack([sampler(logits[:, position - 1], position) for position in (22, 23)], 1)
    np.testing.assert_array_equal(windows[:, 22:], expected_actions)


@pytest.mark.slow
def test_a_forecast_scales_with_its_input_and_overwrites_no_file(tmp_path):
    values = np.random.default_rng(0).normal(size=200)
    data_path = write_series(tmp_path / "a.csv", values)
    scaled_path = write_series(tmp_path / "b.csv", 50 * values + 1e4)
    task = Forecast(MODEL, Series(data_path), context=8, horizon=3)
    weights = create_task_weights(task)
    task.sample(weights, SampleRequest(output=tmp_path, count=39))
    task.sample(weights, SampleRequest(output=tmp_path, count=39, input=scaled_path))
    forecast = pd.read_csv(tmp_path / "forecast.csv", index_col="date")
    scaled_forecast = pd.read_csv(tmp_path / "forecast-2.csv", index_col="date")
    assert forecast.index.tolist() == ["2020-07-19", "2020-07-20", "2020-07-21"]
    assert (np.diff(forecast[["lower_95", "lower_80", "median", "upper_80", "upper_95"]]) >= 0).all()
    np.testing.assert_allclose(scaled_forecast, 50 * forecast + 1e4, rtol=1e-8)
    assert (tmp_path / "forecast.png").read_bytes().startswith(b"\x89PNG")
    with pytest.raises(UserError, match="would overwrite the data"):
        task.sample(weights, SampleRequest(output=data_path, count=39))


@pytest.mark.slow
def test_a_small_world_model_beats_repeating_the_last_observation(tmp_path):
    settings = {
        "Episodes.steps": 3000,
        "Episodes.vocab_size": 32,
        "Episodes.precision": 1,
        "WorldModel.context": 2,
        "WorldModel.horizon": 2,
    }
    scores = train_shipped_config(tmp_path, "sm3_world_model", settings)
    assert scores["eval/one_step_error"] < 0.85 * scores["eval/one_step_baseline"]


@pytest.mark.slow
def test_a_small_policy_clones_the_controller(tmp_path):
    # Some seeds need a longer run.
    settings = {"Episodes.steps": 3000, "Episodes.options": {"max_episode_steps": 60}, "SEED": 1}
    scores = train_shipped_config(tmp_path, "sm3_policy", settings)
    assert scores["eval/return"] >= 0.9 * scores["eval/data_return"] == 54


@pytest.mark.slow
def test_a_small_forecaster_beats_the_last_value(tmp_path):
    settings = {"Forecast.context": 16, "Forecast.horizon": 4, "Forecast.origins": 64}
    scores = train_shipped_config(tmp_path, "sm3_time_series", settings)
    assert scores["eval/horizon_error"] < 0.8 * scores["eval/horizon_baseline"]
    assert 0.7 < scores["eval/coverage_80"] < 0.95
