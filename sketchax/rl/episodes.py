"""The data set of episodes, from a Gymnasium environment or a .npz file."""

import functools
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, ClassVar, final

import numpy as np

from sketchax.data.sources.files import parse_local_source
from sketchax.data.splitting.corpus import check_held_out
from sketchax.errors import UserError, check_integer, format_suggestion
from sketchax.rl import bounds
from sketchax.rl.trajectories import PlayedEpisode, Trajectories, play_episodes, to_npz_arrays
from sketchax.serializers import StepLayout, TokenizedSteps, make_serializer, space_leaves
from sketchax.utils import extras

_DEFAULT_ENVIRONMENT = "CartPole-v1"
_DEFAULT_MAX_EPISODE_STEPS = 1000
_MAX_NUMBERS_PER_STEP = 2048
_TOKENS_PER_CHUNK = 2**20  # Serializing needs several times the memory of its result.


@final
class CartPoleController:
    """A linear policy for CartPole. It pushes the cart under the falling pole, and back to the middle of the track."""

    def __call__(self, observation: Any) -> int:
        """Returns the action for one observation: 0 to push left, or 1 to push right."""
        if getattr(observation, "shape", None) != (4,):
            raise UserError(
                "CartPoleController supports only CartPole. Bind Episodes.policy to your own function, "
                "or use random actions with --gin.Episodes.policy=None."
            )
        return int(np.dot(observation, [0.05, 0.2, 2.0, 0.5]) > 0)


@final
class Episodes:
    """Whole episodes of observations and actions.

    Args:
        source: A Gymnasium id or a .npz file. None is CartPole-v1.
        policy: Maps an observation to an action while episodes are collected. None takes random actions.
        steps: Episodes are collected until they contain this many actions.
        seed: The seed for collecting episodes.
        held_out: The fraction of the episodes, at the end, that is excluded from training and from fitting bounds.
        vocab_size: The serializers' `vocab_size`.
        precision: The serializers' `precision`.
        environment: For a file, the Gymnasium id that defines its spaces and in which a policy is evaluated.
        options: Keyword arguments for `gymnasium.make`, such as `max_episode_steps`.
    """

    may_change: ClassVar[dict[str, str]] = {"source": "path", "held_out": "reading", "environment": "reading"}

    def __init__(
        self,
        source: str | Path | None = None,
        policy: Callable[[Any], Any] | None = None,
        steps: int = 50_000,
        seed: int = 0,
        held_out: float = 0.1,
        vocab_size: int = 64,
        precision: int = 2,
        environment: str | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> None:
        extras.import_optional("gymnasium")
        check_integer("Episodes.steps", steps, minimum=1, maximum=20_000_000)
        check_integer("Episodes.seed", seed, minimum=0)
        check_integer("Episodes.vocab_size", vocab_size, minimum=2, maximum=2**18)
        check_integer("Episodes.precision", precision, minimum=1, maximum=64)
        check_held_out(held_out)
        if isinstance(policy, type) or not (policy is None or callable(policy)):
            raise UserError(f"Episodes.policy must be a function of an observation, or None, not {policy!r}.")
        if not isinstance(options or {}, Mapping):
            raise UserError(f"Episodes.options must be a dict, not {options!r}.")
        self.policy = policy
        self.steps = steps
        self.seed = seed
        self.held_out = held_out
        self.vocab_size = vocab_size
        self.precision = precision
        self.options = dict(options or {})

        if source is None:
            source = environment or _DEFAULT_ENVIRONMENT
        self.name = str(source)
        self.path: Path | None = None
        self.environment = environment
        path = parse_local_source(self.name)
        if path.suffix.lower() == ".npz" or path.is_file():
            self.path = path
        elif environment in (None, self.name):
            self.environment = self.name
        else:
            raise UserError(f"Episodes.environment={environment!r} differs from Episodes.source={self.name!r}.")

    def make_environment(self) -> Any:
        """Returns a new Gymnasium environment. One that has no time limit gets one, so that every episode ends."""
        import gymnasium

        if self.environment is None:
            raise UserError(f"{self.name} names no environment. Set Episodes.environment, such as 'CartPole-v1'.")
        try:
            env = gymnasium.make(self.environment, **self.options)
        except gymnasium.error.UnregisteredEnv:
            hint = format_suggestion(self.environment, gymnasium.registry)
            raise UserError(f"{self.environment} is neither a Gymnasium id nor a .npz file.{hint}") from None
        except (gymnasium.error.Error, ImportError, TypeError) as error:
            raise UserError(f"Cannot create the environment {self.environment}: {error}") from None
        if env.spec and env.spec.max_episode_steps:
            return env
        return gymnasium.wrappers.TimeLimit(env, _DEFAULT_MAX_EPISODE_STEPS)

    @functools.cached_property
    def trajectories(self) -> Trajectories:
        """All the episodes, which are read or collected on first use."""
        if self.path:
            return self.read_trajectories(self.path)
        return Trajectories.from_arrays(self._collect_episodes(), self.name)

    def read_trajectories(self, path: Path) -> Trajectories:
        """Reads episodes from a file.

        Args:
            path: A .npz file. Its arrays must match the environment's spaces, or else the run's if those are known.

        Returns:
            The episodes.
        """
        trajectories = Trajectories.from_file(path)
        if self._closed_env is not None:
            leaves = bounds.get_leaf_spaces(self._closed_env)
            bounds.check_trajectories(trajectories, leaves, str(path), check_discrete_values=True)
        elif "_leaf_spaces" in vars(self):
            bounds.check_trajectories(trajectories, self._leaf_spaces, str(path), check_discrete_values=False)
        return trajectories

    @functools.cached_property
    def train_episode_count(self) -> int:
        """The number of leading episodes that are for training."""
        episode_count = len(self.trajectories.row_counts)
        if episode_count < 2:
            raise UserError(
                f"{self.name} has only one episode, and a second is needed to hold out. "
                "Increase Episodes.steps, or add episodes to the file."
            )
        train_count = round(episode_count * (1 - self.held_out))
        return min(max(train_count, 1), episode_count - 1)

    @functools.cached_property
    def layout(self) -> StepLayout:
        """The token ids of a step."""
        observation_space, action_space = bounds.build_spaces(self._leaf_spaces, self._closed_env)
        return StepLayout(
            observations=make_serializer(observation_space, self.vocab_size, self.precision),
            actions=make_serializer(action_space, self.vocab_size, self.precision),
        )

    @functools.cached_property
    def tokens(self) -> TokenizedSteps:
        """All the episodes as token ids."""
        return self.tokenize(self.trajectories, self.train_episode_count)

    def tokenize(self, trajectories: Trajectories, train_episode_count: int = 0) -> TokenizedSteps:
        """Converts episodes to token ids.

        Args:
            trajectories: The episodes.
            train_episode_count: The number of leading episodes that are for training.

        Returns:
            One row of ids for each row of `trajectories`.
        """
        layout = self.layout
        assert layout.actions is not None
        action_start = layout.observation_length
        action_offsets = layout.id_offsets[action_start:-1]
        row_count = len(trajectories.has_action)
        ids = np.empty((row_count, layout.step_length), np.min_scalar_type(layout.missing_id))
        chunk_size = max(1, _TOKENS_PER_CHUNK // layout.step_length)
        for start in range(0, row_count, chunk_size):
            rows = slice(start, start + chunk_size)
            observations = trajectories.get_batch("observations", layout.observations.space, rows)
            actions = trajectories.get_batch("actions", layout.actions.space, rows)
            ids[rows, :action_start] = layout.encode_observations(observations)
            ids[rows, action_start:] = layout.actions.serialize(actions) + action_offsets
        ids[~trajectories.has_action, action_start:] = layout.missing_id
        train_end = int(trajectories.row_counts[:train_episode_count].sum())
        return TokenizedSteps(ids, trajectories.get_episode_indices(), train_end)

    @property
    def description(self) -> str:
        """The source and the size of the data."""
        episode_count = len(self.trajectories.row_counts)
        step_count = self.trajectories.has_action.sum()
        held_out_count = episode_count - self.train_episode_count
        if self.path:
            origin = self.name
        elif self.policy:
            origin = f"{self.name} played by the given policy"
        else:
            origin = f"{self.name} played at random"
        return f"{origin}: {step_count:,} steps in {episode_count:,} episodes, {held_out_count:,} held out"

    def compute_clipped_fraction(self, rows: np.ndarray) -> float:
        """Measures how much of the data the serializers clip.

        Args:
            rows: Row indices into `trajectories`.

        Returns:
            The fraction of the numbers in those rows' observations and actions that are out of bounds.
        """
        trajectories = self.trajectories
        layout = self.layout
        assert layout.actions is not None
        action_rows = rows[trajectories.has_action[rows]]
        observations = trajectories.get_batch("observations", layout.observations.space, rows)
        actions = trajectories.get_batch("actions", layout.actions.space, action_rows)
        is_observation_clipped = layout.observations.is_out_of_bounds(observations)
        is_action_clipped = layout.actions.is_out_of_bounds(actions)
        clipped_count = is_observation_clipped.sum() + is_action_clipped.sum()
        return float(clipped_count / (is_observation_clipped.size + is_action_clipped.size))

    def artifacts(self) -> dict[str, str]:
        """Returns the fitted bounds, as files for a run to store."""
        return bounds.save_leaf_spaces(self._leaf_spaces)

    def use_artifacts(self, files: Mapping[str, str]) -> None:
        """Uses the bounds in a stored run's `files`, even if `source` has changed since."""
        self._leaf_spaces = bounds.load_leaf_spaces(files)

    @functools.cached_property
    def _leaf_spaces(self) -> bounds.LeafSpaces:
        """The leaf spaces, fitted to the training episodes."""
        train_end = self.trajectories.row_counts[: self.train_episode_count].sum()
        train_arrays = {key: array[:train_end] for key, array in self.trajectories.arrays.items()}
        declared = None
        if self._closed_env is not None:
            declared = bounds.get_leaf_spaces(self._closed_env)
        leaves = bounds.fit_leaf_spaces(train_arrays, declared)
        self._check_step_size(leaves)
        return leaves

    @functools.cached_property
    def _closed_env(self) -> Any | None:
        """An environment that is kept only for its spaces, or None if `environment` is None."""
        if self.environment is None:
            return None
        with self.make_environment() as env:
            self._check_step_size(bounds.get_leaf_spaces(env))
            return env

    def _check_step_size(self, leaves: bounds.LeafSpaces) -> None:
        number_count = sum(math.prod(leaf.shape) for leaf in leaves.values())
        if number_count > _MAX_NUMBERS_PER_STEP:
            raise UserError(
                f"A step of {self.name} has {number_count:,} numbers, over the limit of {_MAX_NUMBERS_PER_STEP:,}."
            )

    def _collect_episodes(self) -> dict[str, np.ndarray]:
        """Plays episodes until they contain `steps` actions, and returns them in the .npz format."""
        assert self._closed_env is not None
        action_space = self._closed_env.action_space
        rng = np.random.default_rng([self.seed, 0])
        action_space.seed(int(rng.integers(2**31)))

        def choose_actions(observations: list[Any]) -> list[Any]:
            if self.policy is None:
                return [action_space.sample()]
            action = self.policy(observations[0])
            _check_action(action, action_space)
            return [action]

        episodes: list[PlayedEpisode] = []
        step_count = 0
        with self.make_environment() as env:
            while step_count < self.steps:
                seed = int(rng.integers(2**63))
                (episode,) = play_episodes([env], [seed], choose_actions)
                episodes.append(episode)
                step_count += len(episode.actions)
            return to_npz_arrays(episodes, env)


def _check_action(action: Any, action_space: Any) -> None:
    """Raises `UserError` unless `action` is in `action_space`. A Box's values may be out of bounds."""
    for _, leaf, value in space_leaves(action_space, action):
        is_valid = np.shape(value) == leaf.shape and (bounds.is_box(leaf) or leaf.contains(value))
        if not is_valid:
            raise UserError(f"Episodes.policy returned {action!r}, which is not in {action_space}.")
