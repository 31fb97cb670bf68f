"""Collecting and reading episodes, and fitting their bounds."""

import gymnasium
import numpy as np
import pytest

from sketchax.errors import UserError
from sketchax.rl import CartPoleController, Episodes
from tests.support.episodes import create_npz_arrays, save_episodes


def test_collection_depends_only_on_the_seed():
    first = Episodes(steps=100, seed=1).trajectories
    same_seed = Episodes(steps=100, seed=1).trajectories
    other_seed = Episodes(steps=100, seed=2).trajectories
    np.testing.assert_equal(first.arrays, same_seed.arrays)
    assert not np.array_equal(first.arrays["observations"][0], other_seed.arrays["observations"][0])


def test_collected_transitions_match_the_environment():
    trajectories = Episodes(steps=100, seed=1).trajectories
    np.testing.assert_array_equal(trajectories.compute_returns(), trajectories.row_counts - 1)
    observations = trajectories.arrays["observations"]
    env = gymnasium.make("CartPole-v1").unwrapped
    for row in np.flatnonzero(trajectories.has_action):
        env.state = observations[row].astype(float)
        env.steps_beyond_terminated = None
        next_observation, *_ = env.step(trajectories.arrays["actions"][row])
        np.testing.assert_allclose(next_observation, observations[row + 1], atol=1e-5)


def test_cartpole_controller_gets_the_maximum_return():
    episodes = Episodes(policy=CartPoleController(), steps=1000)
    assert episodes.trajectories.compute_returns().tolist() == [500, 500]


def test_nested_space_in_an_environment_without_a_time_limit():
    episodes = Episodes("Blackjack-v1", steps=20)
    assert episodes.layout.id_offsets.tolist() == [0, 32, 43, 45, 47]
    assert episodes.tokens.ids.max() == 47


def test_bounds_are_fitted_to_training_episodes_and_restored_from_artifacts(tmp_path):
    episodes = save_episodes(tmp_path, create_npz_arrays())
    assert episodes.tokens.train_end == 9
    assert episodes.layout.observations.space.high.tolist() == [8, 0]
    assert episodes.compute_clipped_fraction(np.arange(9, 14)) == 10 / 14

    restored = Episodes("deleted.npz")
    restored.use_artifacts(episodes.artifacts())
    assert restored.layout.observations.space == episodes.layout.observations.space
    assert restored.layout.actions.space == gymnasium.spaces.Discrete(3)


def test_stored_bounds_are_kept_when_the_source_changes(tmp_path):
    collected = Episodes(steps=100)
    arrays = create_npz_arrays() | {"observations": np.zeros((14, 4)), "actions": np.ones(10, int)}
    from_file = save_episodes(tmp_path, arrays)
    from_file.use_artifacts(collected.artifacts())
    assert from_file.layout.observations.space == collected.layout.observations.space
    assert from_file.layout.observations.space.high[0] == np.float32(4.8)
    assert from_file.layout.actions.space == gymnasium.spaces.Discrete(2)

    other_environment = Episodes("Pendulum-v1")
    other_environment.use_artifacts(collected.artifacts())
    with pytest.raises(UserError, match="keys and shapes"):
        _ = other_environment.layout


def test_file_with_nested_keys_and_no_final_observations(tmp_path):
    arrays = {
        "observations/a": np.arange(4.0),
        "observations/b/0": np.arange(4) > 0,
        "actions": np.ones((4, 2)),
        "lengths": [3, 1],
    }
    episodes = save_episodes(tmp_path, arrays)
    assert episodes.layout.token_counts.tolist() == [64, 64, 2, 64, 64, 64, 64]
    assert episodes.trajectories.has_action.all()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"observations": np.where(np.arange(14) == 5, np.nan, 0)}, "observations contains NaN in episode 1, step 2"),
        ({"actions": np.where(np.arange(10) == 6, np.inf, 0)}, "actions contains infinity in episode 3, step 0"),
        ({"actions": np.zeros(9)}, "need 10 rows"),
        ({"actions": np.array([{}] * 10)}, "not a .npz file of plain arrays"),
        ({"lengths": [2.5, 7.5]}, "lengths must list"),
        ({"version": 2}, "format version 2"),
    ],
)
def test_invalid_array_raises(tmp_path, overrides, message):
    episodes = save_episodes(tmp_path, create_npz_arrays() | overrides)
    with pytest.raises(UserError, match=message):
        _ = episodes.tokens


def test_text_file_with_npz_suffix_raises(tmp_path):
    path = tmp_path / "text.npz"
    path.write_text("words")
    with pytest.raises(UserError, match=r"not a \.npz file"):
        _ = Episodes(path).tokens


def test_stored_action_outside_the_action_space_raises(tmp_path):
    arrays = create_npz_arrays() | {"observations": np.zeros((14, 4))}
    episodes = save_episodes(tmp_path, arrays, environment="CartPole-v1")
    with pytest.raises(UserError, match="actions contains 2 in episode 1, step 0"):
        _ = episodes.tokens


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"source": "Cartpole-v1"}, "Did you mean 'CartPole-v1'"),
        ({"policy": lambda _: 2}, "returned 2, which is not in Discrete"),
        ({"source": "Pendulum-v1", "policy": CartPoleController()}, "supports only CartPole"),
        ({"steps": 1}, "only one episode"),
    ],
)
def test_invalid_collection_options_raise(options, message):
    episodes = Episodes(**options)
    with pytest.raises(UserError, match=message):
        _ = episodes.tokens
