"""Batches of fixed-length windows over tokenized steps."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Protocol, final

import numpy as np

from sketchax.data.batching.rows import Batch
from sketchax.data.dataset import Dataset
from sketchax.data.token_store.digests import compute_array_digest
from sketchax.errors import UserError, check_integer
from sketchax.serializers import StepLayout, TokenizedSteps, interleave, representation_mask, significance_weights

_MAX_WINDOW_TOKENS = 2**14
_MAX_VOCAB_SIZE = 2**18
_PADDING_EPISODE = -1


class StepSource(Protocol):
    """`Episodes`, or a `Series`, which is one episode with no actions."""

    @property
    def layout(self) -> StepLayout: ...
    @property
    def tokens(self) -> TokenizedSteps: ...
    @property
    def description(self) -> str: ...
    def artifacts(self) -> dict[str, str]: ...
    def use_artifacts(self, files: Mapping[str, str]) -> None: ...


@final
class StepWindows(Dataset):
    """Windows of steps, packed across episodes. Evaluation scores each held-out step once.

    A batch has `inputs`, `targets`, `weights` and `segments`.

    Args:
        source: The steps.
        context: The number of steps in a window.
        decay: The loss weight of each digit relative to the previous digit.
        on_actions: Whether the loss is on the actions. If False, it is on each observation that follows another
            observation of its episode in the window.
        augment: Transforms the ids of training windows. It takes ids of shape (batch, context, step_length) and one
            seed for each window.
    """

    def __init__(
        self,
        source: StepSource,
        context: int,
        decay: float,
        *,
        on_actions: bool,
        augment: Callable[[np.ndarray, np.ndarray], np.ndarray] | None = None,
    ) -> None:
        unscored_steps = 0 if on_actions else 1  # Nothing precedes a window's first observation.
        check_integer("context", context, minimum=1 + unscored_steps, maximum=_MAX_WINDOW_TOKENS)
        if not 0 < decay <= 1:
            raise UserError(f"decay must be above 0 and at most 1, not {decay}.")
        self.source = source
        self.context = context
        self.decay = decay
        self.on_actions = on_actions
        self._augment = augment
        self._eval_stride = context - unscored_steps

    @functools.cached_property
    def vocab_size(self) -> int:
        """The number of ids, including `StepLayout.missing_id`."""
        layout = self.source.layout
        if self.context * layout.step_length > _MAX_WINDOW_TOKENS or layout.missing_id >= _MAX_VOCAB_SIZE:
            raise UserError(
                f"context={self.context} steps of {layout.step_length:,} tokens with {layout.missing_id:,} ids exceed "
                f"the limits of {_MAX_WINDOW_TOKENS:,} tokens and {_MAX_VOCAB_SIZE:,} ids. "
                "Lower context, precision or vocab_size."
            )
        return layout.missing_id + 1

    @functools.cached_property
    def description(self) -> str:  # type: ignore[override]
        return self.source.description

    @functools.cached_property
    def fingerprint(self) -> str:  # type: ignore[override]
        steps = self.source.tokens
        options = f"steps {self.context} {self.decay} {self.on_actions} {steps.train_end}"
        return compute_array_digest(options, steps.ids, steps.episode_indices)

    @functools.cached_property
    def train_size(self) -> int:  # type: ignore[override]
        return max(1, self.source.tokens.train_end - self.context + 1)

    @functools.cached_property
    def eval_size(self) -> int:  # type: ignore[override]
        steps = self.source.tokens
        held_out_count = len(steps.ids) - steps.train_end
        return math.ceil(held_out_count / self._eval_stride)

    def artifacts(self) -> dict[str, str]:
        return self.source.artifacts()

    def use_artifacts(self, files: Mapping[str, str]) -> None:
        self.source.use_artifacts(files)

    def get_scored_rows(self, split: str) -> np.ndarray:
        """Lists the steps that a held-out split scores.

        Args:
            split: "eval" or "test".

        Returns:
            Row indices into `source.tokens`.
        """
        windows = self._get_split_indices(split)
        steps = self.source.tokens
        start = steps.train_end + windows.start * self._eval_stride
        stop = steps.train_end + windows.stop * self._eval_stride
        return np.arange(start, min(stop, len(steps.ids)))

    def _gather_train_batch(self, keys: np.ndarray, seeds: np.ndarray) -> Batch:
        return self._gather(keys, self.source.tokens.train_end, seeds)

    def _gather_eval_batch(self, indices: np.ndarray) -> Batch:
        steps = self.source.tokens
        window_ends = steps.train_end + (indices + 1) * self._eval_stride
        return self._gather(window_ends - self.context, len(steps.ids))

    def _gather(self, starts: np.ndarray, end: int, seeds: np.ndarray | None = None) -> Batch:
        """Builds the windows that begin at the rows `starts`. Rows from `end` on become padding."""
        layout = self.source.layout
        steps = self.source.tokens
        rows = starts[:, None] + np.arange(self.context)
        is_padding = rows >= end
        episode_indices = np.where(is_padding, _PADDING_EPISODE, steps.episode_indices.take(rows, mode="clip"))
        ids = np.where(is_padding[..., None], layout.missing_id, steps.ids.take(rows, 0, mode="clip"))
        if self._augment and seeds is not None:
            ids = self._augment(ids, seeds)
        observation_ids, action_ids = np.split(ids, [layout.observation_length], -1)
        tokens = interleave(observation_ids, action_ids).astype(np.int32)
        weights = self._compute_weights(observation_ids, action_ids, episode_indices)
        return {
            "inputs": tokens,
            "targets": np.roll(tokens, -1, 1),  # The token that wraps around is a first observation's, of weight 0.
            "weights": np.roll(weights, -1, 1),
            "segments": np.repeat(episode_indices, layout.step_length, 1).astype(np.int32),
        }

    def _compute_weights(
        self, observation_ids: np.ndarray, action_ids: np.ndarray, episode_indices: np.ndarray
    ) -> np.ndarray:
        """Returns the loss weight of each token of the windows, with shape (batch, tokens)."""
        layout = self.source.layout
        observation_weights = np.zeros(observation_ids.shape, np.float32)
        action_weights = np.zeros(action_ids.shape, np.float32)
        if self.on_actions:
            assert layout.actions is not None
            mask = representation_mask(action_ids != layout.missing_id, layout.actions)
            action_weights = significance_weights(mask, layout.actions, self.decay)
        else:
            continues_episode = np.diff(episode_indices, prepend=_PADDING_EPISODE - 1) == 0
            is_scored = (observation_ids != layout.missing_id) & continues_episode[..., None]
            mask = representation_mask(is_scored, layout.observations)
            observation_weights = significance_weights(mask, layout.observations, self.decay)
        return interleave(observation_weights, action_weights)
