"""Learning the dynamics of an environment."""

from typing import ClassVar, NamedTuple, final

import numpy as np
from jax import Array

from sketchax.errors import UserError, check_integer
from sketchax.models import Transformer
from sketchax.rl.episodes import Episodes
from sketchax.rl.trajectories import Trajectories
from sketchax.rl.windows import StepWindows
from sketchax.serializers import TokenizedSteps
from sketchax.tasks._types import Weights
from sketchax.tasks.sampling import SampleRequest, guard_output_file
from sketchax.tasks.step_task import StepSampler, StepTask, subsample_rows

_MAX_REPORTED_DIMENSIONS = 16


class _Rollouts(NamedTuple):
    """Flattened observations as (rollouts, steps, dimensions), and which steps are within their episode."""

    predicted: np.ndarray
    actual: np.ndarray
    is_in_episode: np.ndarray


@final
class WorldModel(StepTask):
    """Predicts each observation from the observations and actions before it.

    Args:
        model: A causal Transformer.
        data: The episodes.
        context: The number of steps in a window.
        decay: The loss weight of a digit, relative to that of the previous digit.
        horizon: The number of steps in a scored rollout, in which only the actions are given.
        rollouts: The number of held-out steps to start a scored rollout from.
    """

    may_change: ClassVar[dict[str, str]] = {"horizon": "always", "rollouts": "always"}

    def __init__(
        self,
        model: Transformer,
        data: Episodes,
        context: int = 4,
        decay: float = 0.5,
        horizon: int = 10,
        rollouts: int = 1024,
    ) -> None:
        if not isinstance(data, Episodes):
            raise UserError(f"WorldModel.data must be @Episodes(), not {data!r}.")
        check_integer("WorldModel.horizon", horizon, 1, 10**5)
        check_integer("WorldModel.rollouts", rollouts, 1, 10**5)
        super().__init__(model, StepWindows(data, context, decay, on_actions=False))
        self.episodes = data
        self.horizon = horizon
        self.rollouts = rollouts

    def measure(self, weights: Weights, split: str) -> dict[str, float]:
        """Computes mean absolute errors in the observation's units, and those of repeating the last observation."""
        rows = self.data.get_scored_rows(split)
        scores = {"clipped_share": self.episodes.compute_clipped_fraction(rows)}
        for name, errors in self._compute_errors(weights, rows).items():
            scores[name] = float(errors.mean())
            if name.endswith("error") and 1 < len(errors) <= _MAX_REPORTED_DIMENSIONS:
                scores |= {f"{name}_{dimension}": float(error) for dimension, error in enumerate(errors)}
        return scores

    def generate_preview(self, weights: Weights, key: Array) -> str:
        """Tabulates the errors of each dimension of the observation."""
        errors = self._compute_errors(weights, self.data.get_scored_rows("eval"))
        if not errors:
            return ""
        table = np.stack(list(errors.values()), 1)
        column_names = ("one step", "repeat last", f"{self.horizon} steps", "repeat last")
        lines = [
            "Mean absolute error on held-out episodes, in the observation's units:",
            "number" + "".join(f"{name:>13}" for name in column_names),
        ]
        for label, row in [*enumerate(table[:_MAX_REPORTED_DIMENSIONS]), ("mean", table.mean(0))]:
            lines.append(f"{label:>6}" + "".join(f"{error:13.4g}" for error in row))
        return "\n".join(lines)

    def sample(self, weights: Weights, request: SampleRequest) -> str:
        """Writes a CSV of rollouts from the first observation of held-out episodes, or of those in `request.input`."""
        request.reject_flags("a world model", "prompts", "beams")
        if request.input:
            trajectories = self.episodes.read_trajectories(request.input)
            steps = self.episodes.tokenize(trajectories)
        else:
            trajectories = self.episodes.trajectories
            steps = self.episodes.tokens
        row_counts = trajectories.row_counts
        first_rows = row_counts.cumsum() - row_counts
        is_eligible = (first_rows >= steps.train_end) & (row_counts > 1)
        episode_indices = np.flatnonzero(is_eligible)[: request.count or 1]
        if not len(episode_indices):
            raise UserError("No episode has a second observation to predict.")
        length = min(request.length or self.horizon, row_counts[episode_indices].max() - 1)
        sampler = self.create_sampler(request, default_temperature=0)
        rollouts = self._predict_rollouts(weights, trajectories, steps, first_rows[episode_indices], length, sampler)
        lines = _format_csv_lines(rollouts, episode_indices)
        if not request.output:
            return "\n".join(lines)
        with guard_output_file(request.output, request.input, self.episodes.path):
            request.output.write_text("\n".join(lines) + "\n")
        return f"Wrote {len(lines) - 1} predicted steps to {request.output}."

    def _compute_errors(self, weights: Weights, rows: np.ndarray) -> dict[str, np.ndarray]:
        """Returns the mean error of each dimension, over rollouts whose first prediction is one of `rows`."""
        trajectories = self.episodes.trajectories
        steps = self.episodes.tokens
        has_previous_step = steps.episode_indices[rows] == steps.episode_indices[rows - 1]
        origin_rows = subsample_rows(rows[has_previous_step], self.rollouts) - 1
        if not len(origin_rows):
            return {}
        sampler = StepSampler(self.layout)
        rollouts = self._predict_rollouts(weights, trajectories, steps, origin_rows, self.horizon, sampler)
        errors = np.abs(rollouts.predicted - rollouts.actual)
        baseline_errors = np.abs(self._get_observations(trajectories, origin_rows[:, None]) - rollouts.actual)
        return {
            "one_step_error": errors[:, 0].mean(0),
            "one_step_baseline": baseline_errors[:, 0].mean(0),
            "rollout_error": errors[rollouts.is_in_episode].mean(0),
            "rollout_baseline": baseline_errors[rollouts.is_in_episode].mean(0),
        }

    def _predict_rollouts(
        self,
        weights: Weights,
        trajectories: Trajectories,
        steps: TokenizedSteps,
        origin_rows: np.ndarray,
        length: int,
        sampler: StepSampler,
    ) -> _Rollouts:
        """Predicts the `length` observations after each of `origin_rows`."""
        episode_indices = steps.episode_indices[origin_rows]
        episode_starts = np.searchsorted(steps.episode_indices, episode_indices)
        episode_ends = np.searchsorted(steps.episode_indices, episode_indices, "right")[:, None]
        first_rows = np.maximum(episode_starts, origin_rows - (self.data.context - 2))
        window_rows = first_rows[:, None] + np.arange(self.data.context - 1 + length)
        ids = steps.ids[np.minimum(window_rows, episode_ends - 1)]
        predicted_rows = origin_rows[:, None] + 1 + np.arange(length)
        return _Rollouts(
            predicted=self.predict_observations(weights, ids, origin_rows + 1 - first_rows, length, sampler),
            actual=self._get_observations(trajectories, np.minimum(predicted_rows, episode_ends - 1)),
            is_in_episode=predicted_rows < episode_ends,
        )

    def _get_observations(self, trajectories: Trajectories, rows: np.ndarray) -> np.ndarray:
        serializer = self.layout.observations
        return serializer.flatten(trajectories.get_batch("observations", serializer.space, rows))


def _format_csv_lines(rollouts: _Rollouts, episode_indices: np.ndarray) -> list[str]:
    column_names = ["episode", "step"]
    for prefix in ("predicted", "true"):
        column_names += [f"{prefix}_{dimension}" for dimension in range(rollouts.actual.shape[-1])]
    lines = [",".join(column_names)]
    for row, step in np.argwhere(rollouts.is_in_episode):
        values = (*rollouts.predicted[row, step], *rollouts.actual[row, step])
        cells = ",".join(f"{value:.7g}" for value in values)
        lines.append(f"{episode_indices[row]},{step + 1},{cells}")
    return lines
