"""The base of the tasks on episodes and series: embeddings ordered by digit, and decoding within the space."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sketchax.models import Transformer
from sketchax.models.decoding import Sampler, generate
from sketchax.rl.windows import StepWindows
from sketchax.serializers import StepLayout
from sketchax.tasks._types import Weights
from sketchax.tasks.sampling import SampleRequest
from sketchax.tasks.token_task import TokenTask

_MAX_FREQUENCY_COUNT = 32
_MAX_BATCH_TOKENS = 2**16


class StepSampler:
    """Chooses, from a position's logits, one of the ids that are valid at that position.

    At temperature 0 it gives the most likely value of a discrete space, and the median of a Box's number, which has
    the lowest absolute error. Call it in order of position: each digit refines the quantile of the previous one.

    Args:
        layout: The tokens of a step.
        sampler: The temperature and the truncation. None is temperature 0.
        seed: The seed of `sampler`.
    """

    def __init__(self, layout: StepLayout, sampler: Sampler | None = None, seed: int = 0) -> None:
        self._layout = layout
        self._sampler = sampler or Sampler(0.0)
        self._rng = np.random.default_rng(seed)
        self._is_ordered = layout.ordered
        self._significance = layout.significance_map
        self._quantile: np.ndarray | float = 0.5

    def __call__(self, logits: np.ndarray, position: int) -> np.ndarray:
        position %= self._layout.step_length
        first_id, end_id = self._layout.id_offsets[position : position + 2]
        logits = logits[:, first_id:end_id]
        if self._sampler.temperature or not self._is_ordered[position]:
            return first_id + self._sampler(logits, self._rng)
        if not self._significance[position]:  # The first digit of a number.
            self._quantile = 0.5
        masses = np.exp((logits - logits.max(-1, keepdims=True)).astype(np.float64))
        cumulative_masses = masses.cumsum(-1)
        target_mass = cumulative_masses[:, -1] * self._quantile
        digits = (cumulative_masses >= target_mass[:, None]).argmax(-1)
        rows = np.arange(len(digits))
        excess_mass = cumulative_masses[rows, digits] - target_mass
        self._quantile = np.clip(1 - excess_mass / masses[rows, digits], 1e-6, 1)
        return first_id + digits


class StepTask(TokenTask):
    """Predicts the tokens of windows of steps.

    Args:
        model: A causal Transformer.
        data: The windows.
    """

    data: StepWindows

    def __init__(self, model: Transformer, data: StepWindows) -> None:
        super().__init__(model, data)

    @property
    def layout(self) -> StepLayout:
        """The tokens of a step."""
        return self.data.source.layout

    def init(self, key: Array) -> Weights:
        """Puts the rows of a Box's digits on random smooth curves, so that adjacent values have similar rows."""
        weights = super().init(key)
        first_ids = self.layout.id_offsets[:-1][self.layout.ordered]
        if not len(first_ids):
            return weights
        digit_count = self.layout.observations.vocab_size
        digit_ids = first_ids[:, None] + np.arange(digit_count)
        basis = _create_cosine_basis(digit_count)
        for index, name in enumerate(sorted({"embedding", "output"} & weights.keys())):
            table = weights[name]
            noise_shape = (len(first_ids), basis.shape[1], table.shape[1])
            noise = jax.random.normal(jax.random.fold_in(key, index), noise_shape)
            rows = jnp.einsum("vk,nkw->nvw", basis, noise) * table.astype(jnp.float32).std()
            weights[name] = table.at[digit_ids].set(rows.astype(table.dtype))
        return weights

    def create_sampler(self, request: SampleRequest, default_temperature: float) -> StepSampler:
        """Creates the sampler of a request.

        Args:
            request: The flags of `sketchax sample`.
            default_temperature: The temperature if `request` has none.

        Returns:
            The sampler.
        """
        temperature = default_temperature if request.temperature is None else request.temperature
        return StepSampler(self.layout, Sampler(temperature, request.top_k, request.top_p), request.seed)

    def predict_observations(
        self, weights: Weights, ids: np.ndarray, given_counts: np.ndarray, length: int, sampler: StepSampler
    ) -> np.ndarray:
        """Rolls the model out. Actions are read from `ids`, and observations are predicted.

        Args:
            weights: The whole weights.
            ids: The tokens, as (rows, steps, tokens of a step).
            given_counts: For each row, the number of leading steps whose observations are given.
            length: The number of steps to predict.
            sampler: Chooses each token.

        Returns:
            The flattened observations, as (rows, length, numbers of an observation).
        """
        layout = self.layout
        row_count, step_count, _ = ids.shape
        window = self.data.context * layout.step_length - 1  # Training predicts nothing from a window's last token.
        steps_ahead = np.arange(step_count) - given_counts[:, None]
        is_predicted_step = (steps_ahead >= 0) & (steps_ahead < length)
        is_observation = np.arange(layout.step_length) < layout.observation_length
        is_generated = is_predicted_step[..., None] & is_observation

        batch_count = math.ceil(row_count / max(1, _MAX_BATCH_TOKENS // window))
        batch_size = math.ceil(row_count / batch_count)
        batches = []
        for start in range(0, row_count, batch_size):
            rows = np.arange(start, start + batch_size) % row_count  # Batches of one size share one compilation.
            tokens = ids[rows].reshape(batch_size, -1)
            mask = is_generated[rows].reshape(batch_size, -1)
            filled = generate(self.model, weights, tokens, mask, sampler, window=window, align=layout.step_length)
            batches.append(filled)
        steps = np.concatenate(batches)[:row_count].reshape(ids.shape)
        predicted_indices = given_counts[:, None] + np.arange(length)
        return layout.decode_observations(steps[np.arange(row_count)[:, None], predicted_indices])


def subsample_rows(rows: np.ndarray, max_count: int) -> np.ndarray:
    """Returns a fixed random subset of at most `max_count` of `rows`, sorted."""
    return np.sort(np.random.default_rng(0).permutation(rows)[:max_count])


def _create_cosine_basis(digit_count: int) -> np.ndarray:
    """Returns (digits, frequencies) cosines that decay with frequency, with a mean squared row norm of 1."""
    frequencies = np.arange(min(digit_count, _MAX_FREQUENCY_COUNT))
    centers = np.arange(digit_count)[:, None] + 0.5
    basis = np.cos(np.pi * frequencies * centers / digit_count) / (1 + frequencies / 2)
    return (basis / np.sqrt((basis**2).sum(1).mean())).astype(np.float32)
