"""Behaviour cloning."""

import collections
import contextlib
from typing import Any, ClassVar, final

import jax
import numpy as np
from jax import Array

from sketchax.errors import UserError, check_integer
from sketchax.models import Transformer
from sketchax.models.decoders import make_decoder
from sketchax.rl.episodes import Episodes
from sketchax.rl.trajectories import Trajectories, play_episodes, stack_elements, to_npz_arrays
from sketchax.rl.windows import StepWindows
from sketchax.serializers import map_spaces
from sketchax.tasks._types import Weights
from sketchax.tasks.sampling import SampleRequest, guard_output_file
from sketchax.tasks.step_task import StepSampler, StepTask

_SEED_STREAMS = {"eval": 1, "test": 2, "sample": 3}  # Collecting the data uses stream 0.
_DEFAULT_SAMPLE_EPISODES = 5


@final
class Policy(StepTask):
    """Predicts each action from the latest steps, and is scored by playing new episodes.

    Args:
        model: A causal Transformer.
        data: The episodes to imitate.
        context: The number of steps in a window.
        decay: The loss weight of a digit, relative to that of the previous digit.
        games: The number of episodes to play for a score.
    """

    may_change: ClassVar[dict[str, str]] = {"games": "always"}

    def __init__(
        self, model: Transformer, data: Episodes, context: int = 4, decay: float = 0.5, games: int = 20
    ) -> None:
        if not isinstance(data, Episodes):
            raise UserError(f"Policy.data must be @Episodes(), not {data!r}.")
        check_integer("Policy.games", games, 1, 10**5)
        super().__init__(model, StepWindows(data, context, decay, on_actions=True))
        self.episodes = data
        self.games = games

    def measure(self, weights: Weights, split: str) -> dict[str, float]:
        """Computes the mean return in the environment, and that of the held-out episodes."""
        rows = self.data.get_scored_rows(split)
        scores = {"clipped_share": self.episodes.compute_clipped_fraction(rows)}
        data_returns = self.episodes.trajectories.compute_returns()
        if data_returns is not None:
            episode_indices = np.unique(self.episodes.tokens.episode_indices[rows])
            scores["data_return"] = float(data_returns[episode_indices].mean())
        if self.episodes.environment:
            seed = [self.episodes.seed, _SEED_STREAMS[split]]
            arrays = self._play_episodes(weights, seed, self.games, StepSampler(self.layout))
            returns = self._compute_returns(arrays)
            scores["return"] = float(returns.mean())
            scores["least_return"] = float(returns.min())
        return scores

    def generate_preview(self, weights: Weights, key: Array) -> str:
        """Lists the returns of some new episodes."""
        if not self.episodes.environment:
            return "To score the policy by its return, set Episodes.environment to a Gymnasium id."
        seed = int(jax.random.randint(key, (), 0, 2**31 - 1))
        return self.sample(weights, SampleRequest(seed=seed))

    def sample(self, weights: Weights, request: SampleRequest) -> str:
        """Plays `request.count` episodes, and writes them to `request.output` as a .npz file."""
        request.reject_flags("a policy", "prompts", "input", "length", "beams")
        seed = [request.seed, _SEED_STREAMS["sample"]]
        sampler = self.create_sampler(request, default_temperature=0)
        arrays = self._play_episodes(weights, seed, request.count or _DEFAULT_SAMPLE_EPISODES, sampler)
        returns = self._compute_returns(arrays)
        formatted_returns = ", ".join(f"{value:.6g}" for value in returns)
        text = f"Returns in {self.episodes.environment}: {formatted_returns} (mean {returns.mean():.6g})"
        if not request.output:
            return text
        with guard_output_file(request.output, self.episodes.path), request.output.open("wb") as file:
            np.savez_compressed(file, allow_pickle=False, **arrays)
        return f"{text}\nWrote the episodes to {request.output}."

    def _compute_returns(self, arrays: dict[str, np.ndarray]) -> np.ndarray:
        returns = Trajectories.from_arrays(arrays, str(self.episodes.environment)).compute_returns()
        assert returns is not None
        return returns

    def _play_episodes(
        self, weights: Weights, seed: list[int], episode_count: int, sampler: StepSampler
    ) -> dict[str, np.ndarray]:
        """Plays episodes in parallel, and returns the arrays of their .npz file."""
        layout = self.layout
        action_start = layout.observation_length
        decoder = make_decoder(self.model, weights, episode_count, self.data.context * layout.step_length)
        recent_steps: collections.deque[np.ndarray] = collections.deque(maxlen=self.data.context)

        def choose_actions(observations: list[Any]) -> list[Any]:
            assert layout.actions is not None
            step = np.full((episode_count, layout.step_length), layout.missing_id, np.int32)
            step[:, :action_start] = layout.encode_observations(stack_elements(layout.observations.space, observations))
            recent_steps.append(step)
            window = np.concatenate(recent_steps, 1)
            step_start = window.shape[1] - layout.step_length
            # The window slides at every step, so its keys and values are recomputed, as in training.
            padded_window = np.pad(window, [(0, 0), (0, decoder.length - window.shape[1])])
            window_logits = np.asarray(decoder.extend(padded_window, 0))
            step[:, action_start] = sampler(window_logits[:, step_start + action_start - 1], action_start)
            for position in range(action_start + 1, layout.step_length):
                logits = decoder.extend(step[:, position - 1 : position], step_start + position - 1)
                step[:, position] = sampler(np.asarray(logits)[:, 0], position)
            digits = step - layout.id_offsets[:-1]
            actions = layout.actions.deserialize(digits[:, action_start:])
            return [_select_element(layout.actions.space, actions, index) for index in range(episode_count)]

        episode_seeds = np.random.default_rng(seed).integers(2**63, size=episode_count).tolist()
        with contextlib.ExitStack() as exit_stack:
            environments = [exit_stack.enter_context(self.episodes.make_environment()) for _ in range(episode_count)]
            return to_npz_arrays(play_episodes(environments, episode_seeds, choose_actions), environments[0])


def _select_element(space: Any, batch: Any, index: int) -> Any:
    """Returns element `index` of a batch of a nested Gymnasium space."""
    return map_spaces(lambda _path, _space, part: part[index], space, batch)
