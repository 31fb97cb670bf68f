"""Groups of seeds, variants, selection on validation data, and paired differences."""

import dataclasses
import functools
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from statistics import fmean, stdev
from typing import NamedTuple

from scipy.special import stdtrit

from sketchax.report import _identity, _settings
from sketchax.report._budgets import Budget
from sketchax.report._runs import Run
from sketchax.utils.metric import get_metric_sign


class Estimate(NamedTuple):
    """A mean over seeds, and the half-width of its 95% t interval, which is NaN for a single seed."""

    mean: float
    half_width: float
    seed_count: int


_NO_ESTIMATE = Estimate(math.nan, math.nan, 0)


def estimate_mean(values: Iterable[float]) -> Estimate:
    """Returns the mean of `values` with its interval. It is NaN if there are none, or if one is not finite."""
    values = list(values)
    if not values or not all(map(math.isfinite, values)):
        return _NO_ESTIMATE
    count = len(values)
    half_width = math.nan
    if count > 1:
        half_width = float(stdtrit(count - 1, 0.975)) * stdev(values) / math.sqrt(count)
    return Estimate(fmean(values), half_width, count)


def group_by[T](items: Iterable[T], get_key: Callable[[T], Hashable]) -> list[list[T]]:
    """Partitions `items` by their keys, in the order in which the keys first appear."""
    parts = defaultdict(list)
    for item in items:
        parts[get_key(item)].append(item)
    return list(parts.values())


@dataclasses.dataclass(eq=False)
class Group:
    """Runs that differ only in seed.

    Attributes:
        runs: The runs.
        metric: The validation metric that selects among groups.
        name: Distinguishes it from the other groups of its variant.
    """

    runs: list[Run]
    metric: str
    name: str = ""

    @property
    def rate(self) -> float | None:
        return self.runs[0].rate

    @property
    def seconds(self) -> float:
        return fmean(run.seconds for run in self.runs)

    @functools.cached_property
    def config_key(self) -> _identity.Key:
        return _identity.compute_config_key(self.runs[0])

    @functools.cached_property
    def is_finished(self) -> bool:
        return all(run.status == "done" and math.isfinite(run.get_value(self.metric)) for run in self.runs)

    @functools.cached_property
    def seeds(self) -> set[int | None]:
        return {run.seed for run in self.runs}

    def get_scores_by_seed(self, name: str) -> dict[int | None, float]:
        """Returns the metric `name` for each seed. A seed that ran twice counts once, with its mean."""
        runs_by_seed = group_by(self.runs, lambda run: run.seed)
        return {runs[0].seed: fmean(run.get_value(name) for run in runs) for runs in runs_by_seed}

    def estimate_score(self, name: str) -> Estimate:
        """Returns the mean of the metric `name` over seeds, or NaN unless every seed has finished."""
        if not self.is_finished:
            return _NO_ESTIMATE
        return estimate_mean(self.get_scores_by_seed(name).values())

    def estimate_difference(self, other: "Group", name: str) -> Estimate:
        """Returns this group's metric `name` minus that of `other`, paired on the seeds that they share."""
        scores = self.get_scores_by_seed(name)
        other_scores = other.get_scores_by_seed(name)
        return estimate_mean(scores[seed] - other_scores[seed] for seed in scores if seed in other_scores)

    def find_step_reaching(self, target_score: float) -> float | None:
        """Returns the first step at which every seed was evaluated and their mean is at least as good as the target."""
        curves = [run.curves.get(self.metric, {}) for run in self.runs]
        for step in sorted(set.intersection(*map(set, curves))):
            mean_score = fmean(curve[step] for curve in curves)
            if get_metric_sign(self.metric) * (mean_score - target_score) <= 0:
                return step
        return None

    def compute_costs(self, step: float) -> dict[str, float]:
        """Returns the mean "steps", "tokens" and "time" up to `step`. A cost that was not recorded is NaN."""
        return {
            "steps": step,
            "tokens": fmean(run.tokens_by_step.get(step, math.nan) for run in self.runs),
            "time": fmean(run.interpolate_seconds(step) for run in self.runs),
        }


@dataclasses.dataclass(eq=False)
class Variant:
    """Groups that differ only in tuned hyperparameters.

    Attributes:
        data_key: Equal for variants whose scores measure the same thing.
        best: The group selected on validation data, if any has finished.
        budget: What the best group trained on.
        leader: The best of the variants that share this one's data and budget.
        baseline: The baseline that shares its data and its point of the grid, at any budget.
        reference: The leader. If a baseline was requested, `baseline` if that has the same budget, and otherwise None.
        difference: This variant's score minus the reference's, paired by seed.
    """

    groups: list[Group]
    data_key: _identity.Key
    best: Group | None
    name: str = ""
    budget: Budget | None = None
    leader: "Variant | None" = None
    baseline: "Variant | None" = None
    reference: "Variant | None" = None
    difference: Estimate = _NO_ESTIMATE

    @property
    def runs(self) -> list[Run]:
        return [run for group in self.groups for run in group.runs]

    @functools.cached_property
    def tuned_setting(self) -> str | None:
        """The one numeric setting that its groups differ in, if they do not differ in the rate."""
        if len({group.rate for group in self.groups}) > 1:
            return None
        return _settings.find_tuned_number([group.runs[0] for group in self.groups])

    @property
    def range_edge(self) -> str:
        """Whether the best value is the "lowest" or the "highest" that was tried, or "" for neither."""

        def get_tuned_value(run: Run) -> float | None:
            return run.settings.get(self.tuned_setting) if self.tuned_setting else run.rate

        values = [get_tuned_value(run) for run in self.runs if run.status != "pending"]
        tried_values = {value for value in values if value is not None}
        if self.best is None or len(tried_values) < 2:
            return ""
        best_value = get_tuned_value(self.best.runs[0])
        if best_value == min(tried_values):
            return "lowest"
        if best_value == max(tried_values):
            return "highest"
        return ""


def select_best_group(groups: Iterable[Group]) -> Group | None:
    """Selects the best finished group, comparing only on seeds that the candidates share.

    Means over different seeds are not comparable. If the best group on the shared seeds was repeated on more seeds,
    the selection is made again among the groups that were repeated.

    Args:
        groups: The candidates.

    Returns:
        The best group, or None if none has finished.
    """
    candidates = [group for group in groups if group.is_finished]
    while candidates:
        shared_seeds = set.intersection(*(group.seeds for group in candidates))
        if shared_seeds:
            best = min(candidates, key=functools.partial(compute_rank_key, seeds=shared_seeds))
            if best.seeds == shared_seeds:
                return best
            remaining = [group for group in candidates if group.seeds != shared_seeds]
        else:
            best = min(candidates, key=compute_rank_key)
            max_seed_count = max(len(group.seeds) for group in candidates)
            remaining = [group for group in candidates if len(group.seeds) == max_seed_count]
        if len(remaining) == len(candidates):
            return best
        candidates = remaining
    return None


def compute_rank_key(group: Group | None, seeds: set[int | None] | None = None) -> float:
    """Returns a key that sorts groups by their mean validation score on `seeds`, with unfinished ones last."""
    if group is None or not group.is_finished:
        return math.inf
    scores = group.get_scores_by_seed(group.metric)
    return get_metric_sign(group.metric) * fmean(scores[seed] for seed in seeds or scores)


def compute_speedups(group: Group, baseline: Group) -> dict[str, float] | None:
    """Computes how many times sooner a group reaches the final validation score of a baseline.

    Only evaluations count, with no interpolation, so the ratios are lower bounds.

    Args:
        group: A finished group.
        baseline: The finished group of the baseline.

    Returns:
        The ratio for each cost of `Group.compute_costs`, or None if `group` never reaches that score.
    """
    step = group.find_step_reaching(baseline.estimate_score(baseline.metric).mean)
    if step is None:
        return None
    baseline_costs = baseline.compute_costs(baseline.runs[0].get_value("step"))
    costs = group.compute_costs(step)
    return {name: baseline_costs[name] / cost if cost else math.nan for name, cost in costs.items()}
