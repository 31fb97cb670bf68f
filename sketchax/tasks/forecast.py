"""Forecasting a series, with prediction intervals."""

import itertools
from pathlib import Path
from typing import Any, ClassVar, final

import numpy as np
from jax import Array

from sketchax.errors import UserError, check_integer
from sketchax.models import Transformer
from sketchax.rl.windows import StepWindows
from sketchax.tasks._types import Weights
from sketchax.tasks.sampling import SampleRequest, guard_output_file
from sketchax.tasks.step_task import StepSampler, StepTask, subsample_rows
from sketchax.timeseries.relative import from_relative
from sketchax.timeseries.series import History, Series
from sketchax.timeseries.timeline import Timeline
from sketchax.utils import extras

_QUANTILES = {"median": 0.5, "lower_80": 0.1, "upper_80": 0.9, "lower_95": 0.025, "upper_95": 0.975}
_MIN_PATH_COUNT = 39  # The extremes of this many paths are a 95% interval.
_DEFAULT_PATH_COUNT = 399
_ONE_STEP_ORIGIN_COUNT = 4096
_MAX_SAMPLED_VALUES = 10**7


@final
class Forecast(StepTask):
    """Predicts each value of a series from those before it. A forecast gives quantiles of sampled paths.

    Args:
        model: A causal Transformer.
        data: The series.
        context: The number of steps in a window.
        decay: The loss weight of a digit, relative to that of the previous digit.
        horizon: The number of steps in a forecast.
        origins: The number of held-out times to score a forecast from.
    """

    may_change: ClassVar[dict[str, str]] = {"horizon": "always", "origins": "always"}

    def __init__(
        self,
        model: Transformer,
        data: Series,
        context: int = 128,
        decay: float = 0.5,
        horizon: int = 30,
        origins: int = 128,
    ) -> None:
        if not isinstance(data, Series):
            raise UserError(f"Forecast.data must be @Series(), not {data!r}.")
        check_integer("Forecast.horizon", horizon, minimum=1)
        check_integer("Forecast.origins", origins, minimum=1)
        limit = _MAX_SAMPLED_VALUES // _MIN_PATH_COUNT
        if horizon * origins > limit:
            raise UserError(f"Forecast.horizon times origins is {horizon * origins:,}, over the limit of {limit:,}.")
        super().__init__(model, StepWindows(data, context, decay, on_actions=False, augment=data.add_noise))
        self.series = data
        self.horizon = horizon
        self.origins = origins

    def measure(self, weights: Weights, split: str) -> dict[str, float]:
        """Computes mean absolute errors, those of repeating the last value, and the coverage of the intervals."""
        rows = self.data.get_scored_rows(split)
        rows = rows[np.isfinite(self.series.history.timeline.values[rows])]
        if not len(rows):
            return {}
        scores = self._measure_one_step(weights, rows) | self._measure_horizon(weights, rows)
        return {name: float(score) for name, score in scores.items()}

    def generate_preview(self, weights: Weights, key: Array) -> str:
        """Summarizes the scores of `measure`."""
        scores = self.measure(weights, "eval")
        if not scores:
            return ""
        return (
            "Mean absolute error on the held-out end of the series, and that of repeating the last value:\n"
            f"  one step ahead: {scores['one_step_error']:.4g} and {scores['one_step_baseline']:.4g}\n"
            f"  over {self.horizon} steps: {scores['horizon_error']:.4g} and {scores['horizon_baseline']:.4g}\n"
            f"The 80% and 95% intervals hold {scores['coverage_80']:.0%} and {scores['coverage_95']:.0%} of the values."
        )

    def sample(self, weights: Weights, request: SampleRequest) -> str:
        """Forecasts from the end of the series, or of `request.input`, and writes a CSV file and a plot."""
        import pandas as pd

        extras.import_optional("matplotlib", "rl")
        request.reject_flags("a forecast", "prompts", "beams")
        length = request.length or self.horizon
        path_count = request.count or _DEFAULT_PATH_COUNT
        if path_count < _MIN_PATH_COUNT or length * path_count > _MAX_SAMPLED_VALUES:
            raise UserError(
                f"--count, the number of sampled paths, must be at least {_MIN_PATH_COUNT}, and times --length at "
                f"most {_MAX_SAMPLED_VALUES:,}."
            )
        table_path, plot_path = _choose_output_paths(request.output)
        history = self.series.read_history(request.input) if request.input else self.series.history
        end = len(history.ids)
        sampler = self.create_sampler(request, default_temperature=1)
        quantiles = self._forecast_quantiles(weights, history, np.array([end]), length, path_count, sampler)
        columns = {name: values[0] for name, values in quantiles.items()}
        frame = pd.DataFrame(columns, history.timeline.get_times(end, end + length))

        input_paths = [request.input]
        if self.series.source:
            input_paths.append(Path(self.series.source).expanduser())
        with guard_output_file(table_path, *input_paths), guard_output_file(plot_path, *input_paths):
            frame.to_csv(table_path, float_format="%.10g")
            _plot_forecast(history.timeline, frame, plot_path)
        summary = frame.to_string(max_rows=10, float_format="{:.6g}".format)
        return f"{summary}\nWrote {table_path} and {plot_path}."

    def _measure_one_step(self, weights: Weights, rows: np.ndarray) -> dict[str, Any]:
        history = self.series.history
        values = history.timeline.values
        first_rows = subsample_rows(rows, _ONE_STEP_ORIGIN_COUNT)
        predicted = self._sample_paths(weights, history, first_rows, 1, StepSampler(self.layout))[:, 0]
        serializer = self.layout.observations
        max_relative_value = serializer.deserialize(serializer.serialize(1.0))
        return {
            "one_step_error": np.abs(predicted - values[first_rows]).mean(),
            "one_step_baseline": np.abs(_get_previous_values(values, first_rows) - values[first_rows]).mean(),
            "saturated_share": (np.abs(history.relative[rows]) > max_relative_value).mean(),
        }

    def _measure_horizon(self, weights: Weights, rows: np.ndarray) -> dict[str, Any]:
        history = self.series.history
        values = history.timeline.values
        first_rows = subsample_rows(rows, self.origins)
        predicted_rows = first_rows[:, None] + np.arange(self.horizon)
        actual = np.where(predicted_rows <= rows[-1], values.take(predicted_rows, mode="clip"), np.nan)
        sampler = self.create_sampler(SampleRequest(), default_temperature=1)
        quantiles = self._forecast_quantiles(weights, history, first_rows, self.horizon, _MIN_PATH_COUNT, sampler)
        scores = {
            "horizon_error": np.nanmean(np.abs(quantiles["median"] - actual)),
            "horizon_baseline": np.nanmean(np.abs(_get_previous_values(values, first_rows)[:, None] - actual)),
        }
        for level in (80, 95):
            is_covered = (quantiles[f"lower_{level}"] <= actual) & (actual <= quantiles[f"upper_{level}"])
            scores[f"coverage_{level}"] = is_covered.sum() / np.isfinite(actual).sum()
        return scores

    def _forecast_quantiles(
        self,
        weights: Weights,
        history: History,
        first_rows: np.ndarray,
        length: int,
        path_count: int,
        sampler: StepSampler,
    ) -> dict[str, np.ndarray]:
        """Returns each quantile as (origins, length). Weibull's rule gives the stated coverage for any `path_count`."""
        paths = self._sample_paths(weights, history, first_rows.repeat(path_count), length, sampler)
        paths = paths.reshape(len(first_rows), path_count, length)
        quantiles = np.quantile(paths, list(_QUANTILES.values()), 1, method="weibull")
        return dict(zip(_QUANTILES, quantiles, strict=True))

    def _sample_paths(
        self, weights: Weights, history: History, first_rows: np.ndarray, length: int, sampler: StepSampler
    ) -> np.ndarray:
        """Returns values for the `length` steps from each of `first_rows`, given only the steps before it."""
        given_count = max(self.data.context - length, self.data.context // 2)
        rows = first_rows[:, None] + np.arange(-given_count, length)
        is_past = (rows >= 0) & (rows < first_rows[:, None])
        ids = np.where(is_past[..., None], history.ids.take(rows, 0, mode="clip"), self.layout.missing_id)
        given_counts = np.full(len(first_rows), given_count)
        relative_values = self.predict_observations(weights, ids, given_counts, length, sampler)[..., 0]
        return from_relative(relative_values, history.stats.select_steps(first_rows - 1))


def _get_previous_values(values: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Returns the last finite value before each of `rows`."""
    finite_rows = np.flatnonzero(np.isfinite(values))
    return values[finite_rows[np.searchsorted(finite_rows, rows) - 1]]


def _choose_output_paths(output: Path | None) -> tuple[Path, Path]:
    """Returns the paths of the table and of the plot. They replace no file unless `output` names it."""
    if output is not None and not output.is_dir():
        if output.suffix.lower() == ".png":
            return output.with_suffix(".csv"), output
        return output, output.with_suffix(".png")
    directory = output or Path()
    stems = itertools.chain(["forecast"], (f"forecast-{number}" for number in itertools.count(2)))
    candidates = ((directory / f"{stem}.csv", directory / f"{stem}.png") for stem in stems)
    return next(paths for paths in candidates if not any(path.exists() for path in paths))


def _plot_forecast(timeline: Timeline, forecast: Any, path: Path) -> None:
    from matplotlib import dates
    from matplotlib.figure import Figure

    end = len(timeline.values)
    start = max(0, end - max(4 * len(forecast), 60))
    figure = Figure(figsize=(9, 4.5), layout="constrained")
    axes = figure.subplots()
    times = timeline.get_times(start, end)
    axes.plot(times, timeline.values[start:], ".-", color="0.25", ms=3, lw=0.8, label="observed")
    axes.plot(forecast.index, forecast["median"], ".-", color="C0", ms=3, label="median forecast")
    for level, alpha in ((80, 0.3), (95, 0.15)):
        lower = forecast[f"lower_{level}"]
        upper = forecast[f"upper_{level}"]
        axes.fill_between(forecast.index, lower, upper, color="C0", alpha=alpha, lw=0, label=f"{level}% interval")
    if forecast.index.name == "date":
        axes.xaxis.set_major_formatter(dates.ConciseDateFormatter(axes.xaxis.get_major_locator()))
    axes.set_ylabel(timeline.name, parse_math=False)
    axes.grid(alpha=0.3)
    axes.legend(frameon=False)
    figure.savefig(path, dpi=120)
