"""The specification of a sweep."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from sketchax.config.flags import ConfigArgs
from sketchax.errors import UserError, check_integer
from sketchax.jobs import PoolOptions
from sketchax.sweeps._values import SearchRange, Settings
from sketchax.utils.metric import Metric

MAX_TRIALS = 10_000
RATE_NAME = "LEARNING_RATE"
SEED_NAMES = ("SEED", "Experiment.seed")

_MAX_RATES = 100
_MINIMA = {"rates": 0, "extensions": 0, "trials": 1, "at_once": 1, "search_seed": 0, "workers": 1}


@dataclasses.dataclass(frozen=True)
class Variant:
    """One of the configurations that a sweep compares.

    Attributes:
        settings: Its overlay and bindings.
        tune: The setting that `Sweep.rates` varies.
        search: Its own search ranges, which override the sweep's.
    """

    settings: Settings = dataclasses.field(default_factory=dict)
    tune: str = RATE_NAME
    search: Mapping[str, SearchRange] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class Sweep:
    """The validated content of a sweep file and the flags. docs/sweeps.md describes the fields."""

    base: ConfigArgs
    grid: Mapping[str, list[str]] = dataclasses.field(default_factory=dict)
    search: Mapping[str, SearchRange] = dataclasses.field(default_factory=dict)
    variants: Mapping[str, Variant] = dataclasses.field(default_factory=dict)
    rates: int = 0
    rate_factor: float = 3.0
    extensions: int = 3
    trials: int = 20
    at_once: int = 4
    search_seed: int = 0
    early_stopping: bool = True
    metric: str = "eval/loss"
    baseline: str | None = None
    wandb_project: str | None = None
    workers: int | None = None
    cluster: str | None = None
    submitit: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    ignore_source_changes: bool = False

    def __post_init__(self) -> None:
        self._check_scalars()
        self._check_design()
        self.create_pool_options()  # Validates `cluster` and `submitit`.
        object.__setattr__(self, "metric", Metric(self.metric))

    @property
    def has_search(self) -> bool:
        return bool(self.search or any(variant.search for variant in self.variants.values()))

    def get_variant(self, name: str) -> Variant:
        """Returns the variant `name`, or one with no settings if the sweep has no such variant."""
        return self.variants.get(name, Variant())

    def get_search_space(self, variant_name: str) -> dict[str, SearchRange]:
        """Returns the sweep's search ranges, overridden by those of the variant."""
        return {**self.search, **self.get_variant(variant_name).search}

    def create_pool_options(self) -> PoolOptions:
        """Returns where the trials run."""
        return PoolOptions(self.workers, self.cluster, self.submitit)

    def _check_scalars(self) -> None:
        for name, minimum in _MINIMA.items():
            if getattr(self, name) is not None:
                check_integer(name, getattr(self, name), minimum)
        if self.rates + self.extensions > _MAX_RATES:
            raise UserError(f"rates + extensions must be at most {_MAX_RATES}, not {self.rates + self.extensions}.")
        if not isinstance(self.rate_factor, int | float) or not 1.05 <= self.rate_factor <= 100:
            raise UserError(f"rate_factor must be from 1.05 to 100, not {self.rate_factor!r}.")
        if self.search_seed >= 2**32:
            raise UserError("search_seed must be below 2**32.")
        if not isinstance(self.early_stopping, bool):
            raise UserError("early_stopping must be true or false.")
        if not str(self.metric).startswith("eval/"):
            raise UserError(f"metric must be a validation metric such as eval/accuracy, not {self.metric!r}.")

    def _check_design(self) -> None:
        if not self.base.files:
            raise UserError("Give a config, such as --gin_file=configs/sm3_transformer.gin.")
        if not (self.grid or self.search or self.variants or self.rates):
            raise UserError(
                f"There is nothing to sweep. Give --grid='{RATE_NAME}=[0.03,0.1]', --search, --rates or --sweep_file."
            )
        searched_names = set(self.search).union(*(variant.search for variant in self.variants.values()))
        if conflicts := sorted(self.grid.keys() & searched_names):
            raise UserError(f"{', '.join(conflicts)} cannot be both in the grid and searched.")
        unsearched_variants = [name for name in self.variants if not self.get_search_space(name)]
        if searched_names and unsearched_variants:
            raise UserError(f"The other variants are searched, so give {', '.join(unsearched_variants)} a search too.")
        if searched_names.intersection(SEED_NAMES):
            raise UserError("--search cannot include SEED. Use --seeds=N.")
        if self.rates and (searched_names or RATE_NAME in self.grid):
            raise UserError(f"--rates cannot be combined with --search or a grid of {RATE_NAME}. Give --rates=0.")
        if (trial_count := self._count_trials()) > MAX_TRIALS:
            raise UserError(f"A sweep is limited to {MAX_TRIALS:,} trials, and this one has {trial_count:,}.")

    def _count_trials(self) -> int:
        seed_count = math.prod(len(values) for name, values in self.grid.items() if name in SEED_NAMES)
        point_count = math.prod(len(values) for name, values in self.grid.items() if name not in SEED_NAMES)
        tuning_count = self.trials if self.has_search else max(self.rates, 1)
        return max(len(self.variants), 1) * point_count * (tuning_count + seed_count - 1)
