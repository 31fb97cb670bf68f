"""Steps, each an observation and an optional action, as token ids."""

import dataclasses
import functools
from typing import Any, NamedTuple

import numpy as np

from sketchax.serializers._serializer import Serializer


@dataclasses.dataclass(frozen=True)
class StepLayout:
    """The token ids of one step: those of its observation, followed by those of its action.

    Each position in a step has its own range of ids, so an id identifies the number that it is a digit of. One
    more id, `missing_id`, follows the last range.

    Attributes:
        observations: The serializer of the observations.
        actions: The serializer of the actions, or None for a time series.
    """

    observations: Serializer
    actions: Serializer | None = None

    @property
    def token_counts(self) -> np.ndarray:
        """`Serializer.token_counts` for a whole step."""
        return np.concatenate([serializer.token_counts for serializer in self._serializers])

    @property
    def significance_map(self) -> np.ndarray:
        """`Serializer.significance_map` for a whole step."""
        return np.concatenate([serializer.significance_map for serializer in self._serializers])

    @property
    def ordered(self) -> np.ndarray:
        """`Serializer.ordered` for a whole step."""
        return np.concatenate([serializer.ordered for serializer in self._serializers])

    @functools.cached_property
    def id_offsets(self) -> np.ndarray:
        """Position j has the ids in `range(id_offsets[j], id_offsets[j + 1])`."""
        return np.concatenate([[0], self.token_counts.cumsum()])

    @property
    def missing_id(self) -> int:
        """The id of padding and of masked steps."""
        return int(self.id_offsets[-1])

    @property
    def step_length(self) -> int:
        """The number of tokens in a step."""
        return len(self.id_offsets) - 1

    @property
    def observation_length(self) -> int:
        """The number of tokens in an observation."""
        return self.observations.representation_length

    @property
    def _serializers(self) -> list[Serializer]:
        if self.actions is None:
            return [self.observations]
        return [self.observations, self.actions]

    def encode_observations(self, observations: Any) -> np.ndarray:
        """Converts observations to ids.

        Args:
            observations: A batch of elements of the observation space.

        Returns:
            int32 ids of shape (..., observation_length).
        """
        digits = self.observations.serialize(observations)
        return (digits + self.id_offsets[: self.observation_length]).astype(np.int32)

    def decode_observations(self, ids: np.ndarray) -> np.ndarray:
        """Converts the ids of whole steps to their observations.

        Args:
            ids: Ids of shape (..., step_length).

        Returns:
            The flattened observations, of shape (..., numbers).
        """
        digits = ids - self.id_offsets[:-1]
        observations = self.observations.deserialize(digits[..., : self.observation_length])
        return self.observations.flatten(observations)


class TokenizedSteps(NamedTuple):
    """The concatenated steps of one or more episodes.

    Attributes:
        ids: Ids of shape (steps, step_length). An absent observation or action is `StepLayout.missing_id`.
        episode_indices: The index of each step's episode, in ascending order.
        train_end: The number of leading steps that are for training. The rest are held out.
    """

    ids: np.ndarray
    episode_indices: np.ndarray
    train_end: int
