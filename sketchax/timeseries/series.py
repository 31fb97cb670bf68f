"""The data set of one time series, as steps with no actions."""

import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import ClassVar, NamedTuple, final

import numpy as np

from sketchax.data.batching.shuffle import draw_random_bits
from sketchax.data.sources.listing import format_name_list, list_source
from sketchax.data.splitting.corpus import check_held_out
from sketchax.errors import UserError, check_choice, check_integer
from sketchax.serializers import StepLayout, TokenizedSteps, make_serializer
from sketchax.timeseries.reader import SeriesReader
from sketchax.timeseries.relative import RunningStats, to_relative
from sketchax.timeseries.timeline import Timeline
from sketchax.utils import extras

_MIN_VALUE_COUNT = 10
_NOISE_SCALE = 2.0


class History(NamedTuple):
    """A series, and what the model sees of it.

    Attributes:
        timeline: The values.
        relative: Each step's relative change, or NaN.
        ids: The token ids of `relative`, with shape (steps, step_length).
        stats: The running statistics after each step.
    """

    timeline: Timeline
    relative: np.ndarray
    ids: np.ndarray
    stats: RunningStats


@final
class Series:
    """A time series from one column of a CSV file.

    Args:
        source: The file. None is a generated daily series with a trend, two cycles, noise and missing values.
        column: The name of the column of values, or its number from 1. Needed if several columns contain numbers.
        time_column: The name or number of the column of times. None detects it from its dates or its header. False
            takes the rows as evenly spaced, oldest first.
        date_format: A format for `strptime`, or "excel" for a spreadsheet's serial day numbers. Needed if the dates
            are ambiguous.
        decimal: The decimal mark, "." or ",". Needed if the numbers are ambiguous.
        step: A pandas frequency over which the values are averaged. None takes the usual interval between rows.
        missing: Additional words or numbers that mark a missing value, such as -99.99.
        held_out: The fraction of the values, at the end, that is excluded from training.
        vocab_size: The serializer's `vocab_size`. If it is odd, "no change" is the midpoint of a bin.
        precision: The serializer's `precision`.
        time_zone: A name such as "Europe/Berlin", for local times that follow daylight saving and have no offset.
    """

    may_change: ClassVar[dict[str, str]] = {
        "source": "path",
        "held_out": "reading",
        # A resumed run compares the values that these options produce.
        **dict.fromkeys(("column", "time_column", "date_format", "decimal", "missing", "time_zone"), "always"),
    }

    def __init__(
        self,
        source: str | Path | None = None,
        column: str | int | None = None,
        time_column: str | int | bool | None = None,
        date_format: str | None = None,
        decimal: str | None = None,
        step: str | None = None,
        missing: Sequence[str | float] = (),
        held_out: float = 0.2,
        vocab_size: int = 127,
        precision: int = 1,
        time_zone: str | None = None,
    ) -> None:
        extras.import_optional("gymnasium")
        extras.import_optional("pandas")
        check_held_out(held_out)
        check_integer("Series.vocab_size", vocab_size, minimum=2, maximum=2**18)
        check_integer("Series.precision", precision, minimum=1, maximum=64)
        if decimal is not None:
            check_choice("Series.decimal", decimal, (".", ","))
        if not isinstance(missing, list | tuple):
            missing = [missing]  # type: ignore[list-item]
        self.source = source
        self.held_out = held_out
        self.vocab_size = vocab_size
        self.precision = precision
        self.reader = SeriesReader(column, time_column, date_format, decimal, step, missing, time_zone)

    @functools.cached_property
    def layout(self) -> StepLayout:
        """The token ids of a step, which is one relative change."""
        from gymnasium.spaces import Box

        space = Box(-1, 1, (), np.float64)
        return StepLayout(make_serializer(space, self.vocab_size, self.precision))

    @functools.cached_property
    def history(self) -> History:
        """The whole series, which is read on first use."""
        if self.source is None:
            return self._create_history(_generate_timeline(), "The generated series")
        return self.read_history(self.source)

    def read_history(self, source: str | Path) -> History:
        """Reads a series with this object's options.

        Args:
            source: A CSV file, or a directory or glob with exactly one data file.

        Returns:
            The series.
        """
        listing = list_source(source)
        names = listing.get_data_names()
        if len(names) > 1:
            raise UserError(f"{source} contains {format_name_list(names)}, but a series is one file. Name that file.")
        if listing.options:
            raise UserError(f"{source}: a series' path takes no options. Set Series.column and Series.held_out.")
        timeline = self.reader.read_timeline(listing.files[names[0]])
        return self._create_history(timeline, str(source))

    @functools.cached_property
    def tokens(self) -> TokenizedSteps:
        """The series as one episode."""
        observed_count = len(self._observed_rows)
        train_count = round(observed_count * (1 - self.held_out))
        train_count = min(max(train_count, 2), observed_count - 1)
        ids = self.history.ids
        return TokenizedSteps(ids, np.zeros(len(ids), np.int32), int(self._observed_rows[train_count]))

    def add_noise(self, ids: np.ndarray, seeds: np.ndarray) -> np.ndarray:
        """Adds triangular noise to training windows, so that the model does not memorize a short series.

        Like the bin width of a histogram, the noise shrinks with the cube root of the number of training values.

        Args:
            ids: The windows' ids, with shape (batch, steps, step_length).
            seeds: A uint64 seed for each window.

        Returns:
            Ids of the same shape. Missing steps stay missing.
        """
        batch_size, step_count, _ = ids.shape
        uniform_pairs = draw_random_bits(seeds, 2 * step_count).T.reshape(batch_size, -1, 2) / 2**32
        train_count = len(self._observed_rows) * (1 - self.held_out)
        noise = (uniform_pairs.sum(-1) - 1) * _NOISE_SCALE * train_count ** (-1 / 3)
        relative = self.layout.decode_observations(ids)[..., 0]
        noisy_ids = self.layout.encode_observations(relative + noise)
        return np.where(ids == self.layout.missing_id, ids, noisy_ids)

    @property
    def description(self) -> str:
        """The source and the size of the series, and the time at which it is split."""
        timeline = self.history.timeline
        train_end = self.tokens.train_end
        split_time = timeline.get_times(train_end, train_end + 1).astype(str)[0]
        gap_count = np.isnan(timeline.values).sum()
        return (
            f"{timeline.name!r} of {self.source or 'a generated series'}: {len(timeline.values):,} steps, of which "
            f"{gap_count:,} are gaps, held out from {split_time}"
        )

    def artifacts(self) -> dict[str, str]:
        """Returns no files. Nothing is fitted, because each value is scaled by the values before it."""
        return {}

    def use_artifacts(self, files: Mapping[str, str]) -> None:
        """Does nothing, because a series has no artifacts."""

    @functools.cached_property
    def _observed_rows(self) -> np.ndarray:
        """The indices of the steps that have a relative change."""
        return np.flatnonzero(np.isfinite(self.history.relative))

    def _create_history(self, timeline: Timeline, source_name: str) -> History:
        value_count = np.isfinite(timeline.values).sum()
        if value_count < _MIN_VALUE_COUNT:
            raise UserError(f"{source_name} has {value_count} values, and a series needs at least {_MIN_VALUE_COUNT}.")
        relative, stats = to_relative(timeline.values)
        is_observed = np.isfinite(relative)
        ids = np.full((len(relative), self.layout.step_length), self.layout.missing_id, np.int32)
        ids[is_observed] = self.layout.encode_observations(relative[is_observed])
        return History(timeline, relative, ids, stats)


def _generate_timeline() -> Timeline:
    import pandas as pd

    day_count = 20_000
    days = np.arange(day_count)
    rng = np.random.default_rng(0)
    trend = 100 + 0.02 * days
    cycles = 6 * np.sin(2 * np.pi * days / 91) + 2 * np.sin(2 * np.pi * days / 7)
    random_walk = rng.normal(0, 0.1, day_count).cumsum()
    noise = rng.normal(0, 0.5, day_count)
    values = trend + cycles + random_walk + noise
    is_missing = rng.random(day_count - 2) < 0.05
    values[1:-1][is_missing] = np.nan
    return Timeline("value", values, pd.Timestamp("1970-01-01"), pd.offsets.Day())
