"""Episodes as flat arrays: playing them in an environment, and reading them from a .npz file."""

import dataclasses
import zipfile
import zlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np

from sketchax.errors import UserError
from sketchax.serializers import map_spaces, space_leaves
from sketchax.storage import wrap_read_errors

_FORMAT_VERSION = 1
_TOP_LEVEL_KEYS = ("observations", "actions", "lengths", "rewards", "version")


@dataclasses.dataclass(frozen=True)
class Trajectories:
    """Concatenated episodes, with one row for each observation.

    Attributes:
        arrays: "observations" and "actions", or the leaves of a nested space, such as "observations/goal".
        row_counts: The number of rows of each episode.
        has_action: Whether an action followed each row's observation. If not, the row repeats the previous action.
        rewards: The reward for each action, or None if unknown.
    """

    arrays: dict[str, np.ndarray]
    row_counts: np.ndarray
    has_action: np.ndarray
    rewards: np.ndarray | None

    @classmethod
    def from_arrays(cls, npz_arrays: Mapping[str, np.ndarray], source_name: str) -> Self:
        """Validates arrays in the .npz format.

        Args:
            npz_arrays: The arrays, by key.
            source_name: The name of their source, for error messages.

        Returns:
            The episodes.
        """
        observation_keys = sorted(key for key in npz_arrays if get_top_level_key(key) == "observations")
        action_keys = sorted(key for key in npz_arrays if get_top_level_key(key) == "actions")
        if not observation_keys or not action_keys or "lengths" not in npz_arrays:
            raise UserError(
                f"{source_name} must contain observations, actions and lengths, but contains: {', '.join(npz_arrays)}."
            )
        version = npz_arrays.get("version", _FORMAT_VERSION)
        if not np.array_equal(version, _FORMAT_VERSION):
            raise UserError(f"{source_name} has format version {version}, expected {_FORMAT_VERSION}.")
        lengths = npz_arrays["lengths"]
        if lengths.ndim != 1 or lengths.dtype.kind not in "iu" or not len(lengths) or lengths.min() < 1:
            raise UserError(f"{source_name}: lengths must list each episode's number of actions, as positive integers.")
        lengths = lengths.astype(np.int64)

        has_final_observation = npz_arrays[observation_keys[0]].shape[:1] != (int(lengths.sum()),)
        row_counts = lengths + has_final_observation
        for key in observation_keys:
            _check_array(npz_arrays[key], row_counts, lengths, f"{source_name}: {key}")
        for key in action_keys:
            _check_array(npz_arrays[key], lengths, lengths, f"{source_name}: {key}")
        rewards = npz_arrays.get("rewards")
        if rewards is not None:
            _check_array(rewards, lengths, lengths, f"{source_name}: rewards")

        has_action = np.ones(row_counts.sum(), bool)
        has_action[row_counts.cumsum() - 1] = not has_final_observation
        action_indices = has_action.cumsum() - 1
        arrays = {key: npz_arrays[key] for key in observation_keys}
        arrays |= {key: npz_arrays[key][action_indices] for key in action_keys}
        return cls(arrays, row_counts, has_action, rewards)

    @classmethod
    def from_file(cls, path: Path) -> Self:
        """Reads and validates a .npz file.

        Args:
            path: The file. Arrays that are not part of the format are never read.

        Returns:
            The episodes.
        """
        npz_arrays = {}
        with wrap_read_errors(path), path.open("rb") as file:
            try:
                with np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
                    for key in archive:
                        is_used = get_top_level_key(key) in _TOP_LEVEL_KEYS
                        # An unused key is kept, so that an error message can list it.
                        npz_arrays[key] = np.asarray(archive[key] if is_used else None)
            except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
                raise UserError(f"{path} is not a .npz file of plain arrays: {error}.") from None
        return cls.from_arrays(npz_arrays, str(path))

    def get_batch(self, name: str, space: Any, rows: Any = slice(None)) -> Any:
        """Selects rows as a batch of elements of a space.

        Args:
            name: "observations" or "actions".
            space: The corresponding space.
            rows: An index into the rows.

        Returns:
            Arrays with the structure of `space`.
        """
        return map_spaces(lambda path, _: self.arrays[name + path][rows], space)

    def get_episode_indices(self) -> np.ndarray:
        """Returns the index of each row's episode."""
        return np.repeat(np.arange(len(self.row_counts), dtype=np.int32), self.row_counts)

    def compute_returns(self) -> np.ndarray | None:
        """Returns the sum of each episode's rewards, or None if the rewards are unknown."""
        if self.rewards is None:
            return None
        episode_indices = self.get_episode_indices()[self.has_action]
        step_rewards = self.rewards.reshape(len(episode_indices), -1).sum(1)
        return np.bincount(episode_indices, step_rewards)


@dataclasses.dataclass
class PlayedEpisode:
    """One episode, which has one more observation than actions."""

    observations: list[Any]
    actions: list[Any] = dataclasses.field(default_factory=list)
    rewards: list[float] = dataclasses.field(default_factory=list)


def play_episodes(
    envs: Sequence[Any], seeds: Sequence[int], choose_actions: Callable[[list[Any]], Sequence[Any]]
) -> list[PlayedEpisode]:
    """Plays one episode in each environment, in lockstep.

    Args:
        envs: The environments.
        seeds: The seed to reset each one with.
        choose_actions: Maps the latest observation of every environment to an action for every environment.

    Returns:
        The episode of each environment.
    """
    episodes = []
    for env, seed in zip(envs, seeds, strict=True):
        observation, _ = env.reset(seed=int(seed))
        episodes.append(PlayedEpisode([_copy_element(env.observation_space, observation)]))
    running_indices = set(range(len(envs)))
    while running_indices:
        actions = choose_actions([episode.observations[-1] for episode in episodes])
        for index in sorted(running_indices):
            env = envs[index]
            episode = episodes[index]
            episode.actions.append(_copy_element(env.action_space, actions[index]))
            observation, reward, terminated, truncated, _ = env.step(actions[index])
            episode.observations.append(_copy_element(env.observation_space, observation))
            episode.rewards.append(float(reward))
            if terminated or truncated:
                running_indices.remove(index)
    return episodes


def to_npz_arrays(episodes: Sequence[PlayedEpisode], env: Any) -> dict[str, np.ndarray]:
    """Converts played episodes to the .npz format.

    Args:
        episodes: The episodes.
        env: An environment with the spaces that they were played in.

    Returns:
        The arrays, by key.
    """
    arrays = {
        "version": np.array(_FORMAT_VERSION),
        "lengths": np.array([len(episode.actions) for episode in episodes]),
        "rewards": np.concatenate([episode.rewards for episode in episodes]),
    }
    for name, space in get_spaces(env).items():
        elements = [element for episode in episodes for element in getattr(episode, name)]
        for path, _, array in space_leaves(space, stack_elements(space, elements)):
            arrays[name + path] = array
    return arrays


def stack_elements(space: Any, elements: Sequence[Any]) -> Any:
    """Returns elements of `space` as one batch."""
    return map_spaces(lambda _path, _leaf, *values: np.array(values), space, *elements)


def get_spaces(env: Any) -> dict[str, Any]:
    """Returns the environment's two spaces, by their keys in the .npz format."""
    return {"observations": env.observation_space, "actions": env.action_space}


def get_top_level_key(key: str) -> str:
    """Returns "observations" for a key such as "observations/goal"."""
    return key.partition("/")[0]


def describe_row(row: int, row_counts: np.ndarray) -> str:
    """Returns the episode and the step of `row`, for an error message. `row_counts` has an entry for each episode."""
    episode = int(np.searchsorted(row_counts.cumsum(), row, "right"))
    step = row - row_counts[:episode].sum()
    return f"episode {episode}, step {step} (counted from 0)"


def _check_array(array: np.ndarray, row_counts: np.ndarray, lengths: np.ndarray, label: str) -> None:
    """Raises `UserError` unless `array` has `row_counts[i]` rows of finite numbers for each episode i."""
    if array.dtype.kind not in "biuf":
        raise UserError(f"{label} has dtype {array.dtype}, expected numbers.")
    if array.shape[:1] != (row_counts.sum(),) or not array.size:
        raise UserError(
            f"{label} has shape {array.shape}, but {len(lengths):,} episodes with {lengths.sum():,} steps in total "
            f"need {row_counts.sum():,} rows."
        )
    nonfinite_indices = np.argwhere(~np.isfinite(array))
    if len(nonfinite_indices):
        index = tuple(nonfinite_indices[0])
        value_name = "NaN" if np.isnan(array[index]) else "infinity"
        raise UserError(f"{label} contains {value_name} in {describe_row(int(index[0]), row_counts)}.")


def _copy_element(space: Any, element: Any) -> Any:
    """Copies an element of `space`, because an environment may reuse its arrays."""
    return map_spaces(lambda _, leaf, value: np.array(value, leaf.dtype)[()], space, element)
