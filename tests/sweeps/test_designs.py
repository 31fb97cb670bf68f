"""Ladders and searches, on scores that are known functions of the settings."""

import itertools
import math

import pytest

from sketchax.config.flags import ConfigArgs
from sketchax.errors import UserError
from sketchax.report._runs import Run
from sketchax.sweeps import Sweep
from sketchax.sweeps._designs import check_baseline, create_design, generate_probes, list_cells
from sketchax.sweeps._spec import Variant
from sketchax.sweeps._values import parse_search_range, to_json

BASE = ConfigArgs(("a.gin",))
SEEDS = {"SEED": ["0", "1", "2"]}


def simulate_design(sweep, compute_score, metric="eval/loss"):
    """Returns the rounds of trials of a sweep with one cell. `compute_score` takes the values of a trial's point."""
    [cell] = list_cells(sweep)
    design = create_design(sweep, cell, lambda _: {"LEARNING_RATE": "1.0", "A.b": "8"})
    rounds = []
    runs = None
    while True:
        try:
            rounds.append(design.send(runs))
        except StopIteration:
            return rounds
        runs = [simulate_run(trial, compute_score, metric) for trial in rounds[-1]]


def simulate_run(trial, compute_score, metric):
    """A score of None diverges. The test score favours high rates, so selecting on it would fail the tests."""
    point = {name: to_json(text) for name, text in trial.point.items()}
    score = compute_score(*point.values())
    run = Run(trial.title, "", "diverged", seed=point.get("SEED"), steps=10)
    if score is not None:
        run.status = "pruned" if score + 1 > trial.prune_thresholds.get(5, math.inf) else "done"
        run.values = {metric: score, "test/loss": -point.get("LEARNING_RATE", 0)}
        run.curves = {metric: {1: score + 2, 5: score + 1, 10: score}}
    return run


def list_points(rounds):
    return [[tuple(map(to_json, trial.point.values())) for trial in trials] for trials in rounds]


@pytest.mark.parametrize(
    ("best", "extensions", "selected"),
    [(1, [], 1), (2, [4], 2), (0.25, [0.25, 0.125], 0.25), (1000, [4, 8, 16], 16)],
)
def test_ladder_extends_until_the_best_rate_is_interior(best, extensions, selected):
    sweep = Sweep(BASE, SEEDS, rates=3, rate_factor=2)
    assert list_points(simulate_design(sweep, lambda seed, rate: math.log(rate / best) ** 2)) == [
        [(0, 0.5), (0, 1), (0, 2)],
        *([(0, rate)] for rate in extensions),
        [(1, selected), (2, selected)],
    ]


def test_ladder_extends_downwards_when_all_rates_diverge():
    rounds = simulate_design(Sweep(BASE, rates=2, rate_factor=10), lambda rate: None if rate > 0.05 else -rate)
    assert list_points(rounds) == [[(0.1,), (1,)], [(0.01,)], [(0.001,)]]


def test_rate_that_fails_on_another_seed_is_replaced_by_the_next_best():
    scores = {0.5: 2.0, 1: 1.0, 2: 3.0}
    sweep = Sweep(BASE, SEEDS, rates=3, rate_factor=2)
    rounds = simulate_design(sweep, lambda seed, rate: None if (seed, rate) == (2, 1) else scores[rate])
    assert list_points(rounds)[1:] == [[(1, 1), (2, 1)], [(1, 0.5), (2, 0.5)]]


def test_ladder_tunes_any_number_on_any_metric():
    sweep = Sweep(BASE, SEEDS, variants={"v": Variant(tune="A.b")}, rates=3, rate_factor=2, metric="eval/accuracy")
    assert list_points(simulate_design(sweep, lambda seed, b: -abs(b - 16), "eval/accuracy"))[-1] == [(1, 16), (2, 16)]


def test_search_is_reproducible_converges_and_prunes():
    texts = {"LEARNING_RATE": "log(1e-4, 10)", "A.b": "int(1, 4)", "A.c": "[x, y]", "A.d": "linear(0.99, 0.999)"}
    ranges = {name: parse_search_range(text, "") for name, text in texts.items()}

    def compute_score(seed, rate, b, c, d):
        assert 1e-4 <= rate <= 10
        assert b in (1, 2, 3, 4)
        assert 0.99 <= d <= 0.999
        return math.log10(rate / 0.02) ** 2 + (c == "x")

    sweep = Sweep(BASE, SEEDS, ranges, trials=40)
    *rounds, repeats = simulate_design(sweep, compute_score)
    tried = list(itertools.chain(*list_points(rounds)))
    best = min(tried, key=lambda point: compute_score(*point))
    assert len(tried) == 40
    assert compute_score(*best) < 0.05
    assert list_points([repeats]) == [[(1, *best[1:]), (2, *best[1:])]]
    assert not repeats[0].prune_thresholds
    assert sum(compute_score(*point) for point in tried[-8:]) < sum(compute_score(*point) for point in tried[:8]) / 2
    middle = sorted(compute_score(*point) + 1 for point in tried[:4])[1:3]
    assert rounds[0][0].prune_thresholds == {}
    assert rounds[1][0].prune_thresholds == {5: pytest.approx(sum(middle) / 2)}

    assert (
        list(itertools.chain(*list_points(simulate_design(Sweep(BASE, SEEDS, ranges, trials=14), compute_score)[:-1])))
        == tried[:14]
    )
    assert (
        list_points(simulate_design(Sweep(BASE, SEEDS, ranges, trials=4, search_seed=1), compute_score))[0] != tried[:4]
    )
    assert not simulate_design(Sweep(BASE, SEEDS, ranges, trials=8, early_stopping=False), compute_score)[1][
        0
    ].prune_thresholds
    probed = {item for trial in generate_probes(sweep, list_cells(sweep)[0]) for item in trial.point.items()}
    assert probed >= {("SEED", "2"), ("LEARNING_RATE", "10.0"), ("A.b", "4"), ("A.c", "'y'"), ("A.d", "0.99")}


def test_grid_points_are_separate_variants():
    grid = {"A.b": ["1", "2"], "LEARNING_RATE": ["0.1", "0.2"]} | SEEDS
    assert [cell.variant for cell in list_cells(Sweep(BASE, grid))] == [None] * 4
    labels = [cell.variant for cell in list_cells(Sweep(BASE, grid, variants={"v": Variant()}))]
    assert labels == ["v A.b=1", "v A.b=1", "v A.b=2", "v A.b=2"]


def test_baseline_names_an_overlay_or_entry_whatever_the_other_axes():
    grid = {"overlay": ["'adam'", "'muon'"], "A.b": ["1", "2"]}
    check_baseline(Sweep(BASE, grid, baseline="adam"))
    for name in ("v", "v A.b=1"):
        check_baseline(Sweep(BASE, {"A.b": ["1", "2"]}, variants={"v": Variant()}, baseline=name))
    with pytest.raises(UserError, match="one of adam, muon, not 'adan'"):
        check_baseline(Sweep(BASE, grid, baseline="adan"))
