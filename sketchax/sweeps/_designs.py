"""Decides which trials to run.

A cell is one variant at one point of the grid, without a seed. Each cell has a design: a generator that yields a round
of trials, and receives their runs once all of them have ended. A design depends on nothing but those runs, so a sweep
resumes by replaying its designs.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from statistics import median
from typing import Any

from sketchax.errors import UserError, check_choice
from sketchax.report import Budget, Group, Run, select_best_group, split_by_budget
from sketchax.sweeps._spec import RATE_NAME, SEED_NAMES, Sweep
from sketchax.sweeps._trial import Trial
from sketchax.sweeps._values import SearchRange, Settings, format_settings, to_json
from sketchax.utils.metric import get_metric_sign

type Design = Generator[list[Trial], list[Run], None]
type _Tuner = Generator[list[Trial], list[Run], list[tuple[Trial, Run]]]

_RANDOM_TRIAL_COUNT = 8
_MIN_RUNS_FOR_PRUNING = 3
_MIN_PROGRESS_FOR_PRUNING = 1 / 3  # As a fraction of the steps.


def list_cells(sweep: Sweep) -> list[Trial]:
    """Returns each variant at each point of the grid, without seeds. Each cell is tuned separately."""
    cells = []
    for entry in sweep.variants or [""]:
        for point in _list_grid_points(sweep, seed_axes=False):
            label = None
            if entry or sweep.search:
                axes = format_settings({name: value for name, value in point.items() if name != RATE_NAME})
                label = " ".join(filter(None, [entry, *axes])) or "search"
            cells.append(Trial(entry, sweep.get_variant(entry).settings, point, label))
    return cells


def check_baseline(sweep: Sweep) -> None:
    """Raises a `UserError` before any trial runs if the report would not find `sweep.baseline`."""
    cells = list_cells(sweep)
    names = [cell.entry or str(to_json(cell.point.get("overlay", "None")) or "") for cell in cells]
    names += [cell.variant or "" for cell in cells]
    if not any(names):
        raise UserError("--baseline must be a variant of a sweep file or an overlay in the grid, and there are none.")
    check_choice("baseline", sweep.baseline, dict.fromkeys(filter(None, names)))


def check_budgets(cell: Trial, budgets: Iterable[tuple[int, str]]) -> None:
    """Raises a `UserError` if tuning `cell` would select among trials with unequal `budgets`."""
    parts = split_by_budget((Budget(*budget) for budget in budgets), lambda budget: budget.amount)
    if len(parts) > 1:
        smallest = parts[-1][-1]
        largest = parts[0][0]
        raise UserError(
            f"{cell.title}: Tuning would select among trials of {smallest} to {largest}, and so favour the "
            "longest. Give each batch size, sequence length or STEPS its own variant, with the same product."
        )


def generate_probes(sweep: Sweep, cell: Trial) -> Iterator[Trial]:
    """Yields trials to check in advance for those that depend on results: each seed, search bound and choice."""
    space = sweep.get_search_space(cell.entry)
    origin = cell.with_settings({name: search_range.values[0] for name, search_range in space.items()})
    for seed in _list_grid_points(sweep, seed_axes=True):
        yield origin.with_settings(seed)
    for name, search_range in space.items():
        for value in search_range.values:
            yield origin.with_settings({name: value})


def create_design(sweep: Sweep, cell: Trial, resolve_values: Callable[[Trial], Settings]) -> Design:
    """Tunes a cell on its first seed, and repeats the best trial on the other seeds.

    Args:
        sweep: The sweep.
        cell: One of its cells.
        resolve_values: Returns the macros and the bindings of a trial's config.

    Yields:
        Rounds of trials. The caller sends back their runs, in the same order.
    """
    first_seed, *other_seeds = _list_grid_points(sweep, seed_axes=True)
    if sweep.get_search_space(cell.entry):
        results = yield from _tune_by_search(sweep, cell.with_settings(first_seed))
    elif sweep.rates:
        results = yield from _tune_by_ladder(sweep, cell.with_settings(first_seed), resolve_values)
    else:
        yield [cell.with_settings(seed) for seed in (first_seed, *other_seeds)]
        return

    distinct_results = {run.name: (trial, run) for trial, run in results}
    candidates = {Group([run], sweep.metric): trial for trial, run in distinct_results.values()}
    # A seed that fails disqualifies its group, and the next best is repeated instead.
    while other_seeds:
        best = select_best_group(candidates)
        if best is None or len(best.runs) > 1:
            return
        trial = candidates.pop(best)
        repeated_runs = yield [trial.with_settings(seed) for seed in other_seeds]
        candidates[Group(best.runs + repeated_runs, sweep.metric)] = trial


def _list_grid_points(sweep: Sweep, seed_axes: bool) -> list[Settings]:
    """Returns the product of the grid's seed axes, or of all its other axes."""
    axes = {name: values for name, values in sweep.grid.items() if (name in SEED_NAMES) == seed_axes}
    return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]


def _tune_by_ladder(sweep: Sweep, cell: Trial, resolve_values: Callable[[Trial], Settings]) -> _Tuner:
    """Tries a geometric series of values around the config's own, and extends it while the best is at an end."""
    name = sweep.get_variant(cell.entry).tune
    center = to_json(resolve_values(cell).get(name, "None"))
    if type(center) not in (int, float) or center <= 0:
        raise UserError(f"{cell.title}: --rates needs the config to read a positive {name}, and it has {center!r}.")

    def create_trial(exponent: int) -> Trial:
        value = center
        if exponent:
            value = float(f"{center * sweep.rate_factor**exponent:.3g}")
        return cell.with_settings({name: repr(value)})

    results: dict[int, tuple[Trial, Run]] = {}
    exponents = [index - sweep.rates // 2 for index in range(sweep.rates)]
    while exponents and len(results) < sweep.rates + sweep.extensions:
        trials = [create_trial(exponent) for exponent in exponents]
        runs = yield trials
        for exponent, trial, run in zip(exponents, trials, runs, strict=True):
            results[exponent] = (trial, run)
        exponents = _extend_ladder({exponent: run for exponent, (_, run) in results.items()}, sweep.metric)
    return list(results.values())


def _extend_ladder(runs: Mapping[int, Run], metric: str) -> list[int]:
    """Returns the next exponent to try after the `runs`, which are keyed by exponent, or an empty list."""
    lowest = min(runs)
    highest = max(runs)
    exponents = {Group([run], metric): exponent for exponent, run in runs.items()}
    best = select_best_group(exponents)
    if best is None:
        return [lowest - 1] if runs[lowest].status == "diverged" else []
    if lowest == highest:
        return []
    if exponents[best] == lowest:
        return [lowest - 1]
    if exponents[best] == highest:
        return [highest + 1]
    return []


def _tune_by_search(sweep: Sweep, cell: Trial) -> _Tuner:
    """Runs Optuna's TPE in rounds. A round sees only earlier rounds, so the number of workers has no effect."""
    import optuna

    optuna.logging.set_verbosity(optuna.logging.WARNING)
    sampler = optuna.samplers.TPESampler(seed=sweep.search_seed, n_startup_trials=_RANDOM_TRIAL_COUNT)
    study = optuna.create_study(sampler=sampler)
    space = sweep.get_search_space(cell.entry)
    results: list[tuple[Trial, Run]] = []
    while remaining_count := sweep.trials - len(results):
        thresholds = {}
        if sweep.early_stopping:
            thresholds = _compute_prune_thresholds([run for _, run in results], sweep.metric)
        proposals = [study.ask() for _ in range(min(remaining_count, sweep.at_once))]
        trials = []
        for proposal in proposals:
            trial = cell.with_settings({name: _sample_value(proposal, name, space[name]) for name in space})
            trial.is_searched = True
            trial.prune_thresholds = thresholds
            trials.append(trial)
        runs = yield trials
        for proposal, trial, run in zip(proposals, trials, runs, strict=True):
            results.append((trial, run))
            score = get_metric_sign(sweep.metric) * run.get_value(sweep.metric)
            if run.status == "pruned":
                last_step = max(run.curves.get(sweep.metric, ()), default=0)
                proposal.report(score, int(last_step))
                study.tell(proposal, state=optuna.trial.TrialState.PRUNED)
            else:
                study.tell(proposal, score if math.isfinite(score) else math.inf)
    return results


def _sample_value(proposal: Any, name: str, search_range: SearchRange) -> str:
    """Draws the value of `name` for an Optuna trial, in gin syntax."""
    if search_range.kind == "choice":
        return str(proposal.suggest_categorical(name, search_range.values))
    low, high = map(to_json, search_range.values)
    if search_range.kind == "int":
        return repr(proposal.suggest_int(name, low, high))
    is_log = search_range.kind == "log"
    value = proposal.suggest_float(name, low, high, log=is_log)
    # Rounding to a thousandth of the range, or of the value, keeps the trial's name short.
    scale = high - low
    if is_log:
        scale = min(scale, value)
    rounded = round(value, 3 - math.floor(math.log10(scale)))
    return repr(min(max(rounded, low), high))


def _compute_prune_thresholds(runs: Sequence[Run], metric: str) -> dict[int, float]:
    """Returns the median signed score of the finished `runs`, at each step at which a trial may be stopped."""
    finished_runs = {run.name: run for run in runs if run.status == "done"}
    scores_by_step = defaultdict(list)
    for run in finished_runs.values():
        for step, score in run.curves.get(metric, {}).items():
            progress = step / (run.steps or step)
            if _MIN_PROGRESS_FOR_PRUNING <= progress < 1 and math.isfinite(score):
                scores_by_step[int(step)].append(get_metric_sign(metric) * score)
    return {step: median(scores) for step, scores in scores_by_step.items() if len(scores) >= _MIN_RUNS_FOR_PRUNING}
