"""Intervals, grouping, selection and baselines."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from sketchax.errors import UserError
from sketchax.report import _figures, _tables, write_report
from sketchax.report._compare import compare_runs
from sketchax.report._reading import read_runs
from sketchax.report._statistics import estimate_mean
from tests.support.report_runs import compare_directory, read_csv_rows, write_baseline_runs, write_run

pytestmark = pytest.mark.usefixtures("without_figures")


@settings(max_examples=30, derandomize=True, deadline=None, database=None)
@given(st.lists(st.integers(-1000, 1000), min_size=2, max_size=9, unique=True))
def test_interval_matches_scipy(values):
    mean, half_width, _ = estimate_mean(value / 100 for value in values)
    expected = stats.ttest_1samp(np.array(values) / 100, 0).confidence_interval()
    assert (mean - half_width, mean + half_width) == pytest.approx(tuple(expected), abs=1e-9)


def test_selects_on_validation_and_pairs_test_scores_by_seed(tmp_path):
    sm3 = [2.1, 2.5, 2.3]
    adam = [2.2, 2.65, 2.42]
    for seed in range(3):
        write_run(tmp_path, "SM3", 0.1, seed, 2.0, metrics={"test/loss": sm3[seed]})
        write_run(tmp_path, "SM3", 0.3, seed, 2.1, metrics={"test/loss": 0.1})
        write_run(tmp_path, "SM3", 0.03, seed, 2.2, metrics={"test/loss": 0.1})
        write_run(tmp_path, "Adam", 0.01, seed, 2.05, metrics={"test/loss": adam[seed]}, name=f"adam{-seed}")
        write_run(tmp_path, "Adam", 0.03, seed, 3.0, metrics={"test/loss": 0.1})
    first, second = compare_directory(tmp_path).variants
    assert (first.name, first.best.rate, first.range_edge) == ("SM3", 0.1, "")
    assert (second.name, second.best.rate, second.range_edge) == ("Adam", 0.01, "lowest")
    low, high = stats.ttest_rel(adam, sm3).confidence_interval()
    assert second.difference == pytest.approx(((low + high) / 2, (high - low) / 2, 3))
    assert f"+0.1233 ± {(high - low) / 2:.4f}" in _tables.format_terminal_summary(compare_directory(tmp_path))


@pytest.mark.parametrize("status", ["diverged", "crashed", "pruned", "running", "pending", "done"])
def test_seed_without_a_result_excludes_its_group(tmp_path, status):
    write_run(tmp_path, rate=0.1, seed=0, status="done")
    write_run(tmp_path, rate=0.1, seed=1, status="done")
    write_run(tmp_path, rate=0.3, seed=0, loss=1.0, status="done")
    write_run(tmp_path, rate=0.3, seed=1, loss=None if status == "done" else 1.0, status=status)
    (variant,) = compare_directory(tmp_path).variants
    assert variant.best.rate == 0.1


@pytest.mark.parametrize(
    ("losses", "expected"),
    [
        # Seed 0 is lucky, so the mean of the repeated rate lies above the others' single values.
        ({0.1: {0: 2.0, 1: 3.0, 2: 3.0}, 0.3: {0: 2.1}, 1.0: {0: 2.2}}, 0.1),
        # Two were repeated, and the further seeds overturn the first.
        ({0.1: {0: 2.0, 1: 3.0}, 0.3: {0: 2.2, 1: 2.5}, 1.0: {0: 2.1}}, 0.3),
        # Seed 1 is lucky, which must not hide that another rate wins on the seed they share.
        ({0.1: {0: 2.0, 1: 1.0}, 0.3: {0: 1.9}}, 0.3),
        ({0.1: {0: 1.0}, 0.3: {1: 2.0, 2: 2.0}}, 0.3),
    ],
)
def test_groups_are_compared_on_shared_seeds(tmp_path, losses, expected):
    for rate, by_seed in losses.items():
        for seed, loss in by_seed.items():
            write_run(tmp_path, rate=rate, seed=seed, loss=loss)
    assert compare_directory(tmp_path).variants[0].best.rate == expected


@pytest.mark.parametrize(
    ("status", "files"),
    [(None, ["run.json"]), ("done", ["run.json"]), ("done", ["trial.json"]), ("done", ["run.json", "trial.json"])],
)
def test_damaged_seed_excludes_its_group(tmp_path, status, files):
    for rate, seed, loss in ((0.1, 0, 2.0), (0.1, 1, 2.0), (0.3, 0, 1.0), (0.3, 1, 9.0)):
        last = write_run(tmp_path, rate=rate, seed=seed, loss=loss, status=status, label="mine")
    for file in files:
        (last / file).write_text("{")
    (variant,) = (comparison := compare_directory(tmp_path)).variants
    assert variant.best.rate == 0.1
    assert variant.groups[1].seeds == {0, 1}
    assert not comparison.notes


def test_damaged_run_without_a_group_is_reported(tmp_path):
    write_run(tmp_path)
    (write_run(tmp_path, seed=1, status="crashed") / "trial.json").write_text("{")
    assert "SM3-0.1-1 has no known group" in compare_directory(tmp_path).notes[0]


def test_shared_cores_do_not_bias_times(tmp_path):
    write_run(tmp_path, rate=0.1, status="done", time=8.0, crowded=True)
    write_run(tmp_path, rate=0.3, status="done", time=4.0)
    assert [run.seconds_by_step for run in compare_directory(tmp_path).runs] == [{20: 6.0}] * 2
    write_run(tmp_path, "Adam", loss=3.0, status="done", time=5.0)
    comparison = compare_directory(tmp_path)
    assert [run.seconds_by_step for run in comparison.runs] == [{}, {20: 4.0}, {20: 5.0}]
    assert "--workers=1" in comparison.notes[0]
    assert "8 s" not in _tables.format_terminal_summary(comparison)
    assert read_csv_rows(tmp_path)[0]["train_seconds"] == "8.0"


def test_range_edge_is_reported_for_any_tuned_parameter(tmp_path):
    for start in (5, 10, 20):
        options = {"extra_bindings": {"SM3.start": str(start)}, "swept": {"SM3.start": start}}
        write_run(tmp_path, loss=1 / start, name=str(start), status="done", label="mine", **options)
    (variant,) = compare_directory(tmp_path).variants
    assert (variant.best.name, variant.range_edge) == ("start=20", "highest")


def test_repeated_seed_counts_once(tmp_path):
    for name, seed, loss in (("a", 0, 1.0), ("b", 0, 1.0), ("c", 1, 2.0)):
        write_run(tmp_path, seed=seed, loss=loss, name=name)
    assert compare_directory(tmp_path).variants[0].best.estimate_score("eval/loss")[::2] == (1.5, 2)


def test_label_merges_swept_settings_into_one_variant(tmp_path):
    for sweep, label, width in (("labelled", "mine", "8"), ("wider", "mine", "16"), ("bare", None, "8")):
        for momentum, loss in ((0.9, 2.0), (0.5, 1.5)):
            extra_bindings = {"SM3.momentum": repr(momentum), "Net.width": width}
            swept = {"SM3.momentum": momentum}
            write_run(
                tmp_path / sweep,
                loss=loss,
                name=str(momentum),
                status="done",
                label=label,
                extra_bindings=extra_bindings,
                swept=swept,
            )
    assert {variant.name: variant.best.name for variant in compare_directory(tmp_path).variants} == {
        "mine width=8": "momentum=0.5",
        "mine width=16": "momentum=0.5",
        "sm3 momentum=0.5": "0.1",
        "sm3 momentum=0.9": "0.1",
    }


@pytest.mark.parametrize(
    ("change", "expected_name"),
    [
        ({"data": "other"}, "the data's content"),
        ({"extra_bindings": {"Text.tokenizer": "@BPE()"}}, "Text.tokenizer"),
        ({"extra_bindings": {"Text.source": "'copy.txt'"}}, None),
    ],
)
def test_runs_on_different_data_are_ranked_separately(tmp_path, change, expected_name):
    write_run(tmp_path, "SM3")
    write_run(tmp_path, "Adam", loss=3.0, **change)
    comparison = compare_directory(tmp_path)
    if expected_name:
        assert "not comparable" in comparison.notes[0]
        assert expected_name in comparison.notes[0]
        assert math.isnan(comparison.variants[1].difference.mean)
    else:
        assert not comparison.notes
        assert comparison.variants[1].difference.mean == 1.0


def test_seed_dependent_data_does_not_split_a_group(tmp_path):
    for seed in range(2):
        write_run(
            tmp_path,
            seed=seed,
            data=f"hash{seed}",
            extra_bindings={"Text.seed": str(seed)},
            links={"Text.seed": "SEED"},
        )
    assert compare_directory(tmp_path).variants[0].best.seeds == {0, 1}


def test_metric_direction_controls_selection(tmp_path):
    write_run(tmp_path, rate=0.1, loss=1.0, metrics={"eval/bleu": 20.0})
    write_run(tmp_path, rate=0.3, loss=2.0, metrics={"eval/bleu": 30.0})
    assert compare_directory(tmp_path, "eval/bleu").variants[0].best.rate == 0.3
    with pytest.raises(UserError, match="Did you mean 'eval/bleu'"):
        write_report([tmp_path], tmp_path, "eval/blue")
    with pytest.raises(UserError, match="would bias"):
        write_report([tmp_path], tmp_path, "test/loss")


@pytest.mark.parametrize("tokens", [True, False])
def test_baseline_gives_differences_and_speed_ups(tmp_path, tokens):
    write_baseline_runs(tmp_path, tokens)
    comparison = compare_runs(read_runs([tmp_path], "eval/loss"), "eval/loss", baseline="adam")
    table = _tables.create_variant_table(comparison)
    muon, adam, sm3 = (dict(zip(table.header, row, strict=True)) for row in table.rows)
    assert [row["Δ eval/loss from Adam"] for row in (muon, adam, sm3)] == [
        "-0.5000 ± 0.0000",
        "baseline",
        "+1.0000 ± 0.0000",
    ]
    assert (muon["sooner in time"], sm3["sooner in time"]) == (f"{8 / 3:.2f}×", "never")
    assert (muon.get("sooner in tokens"), muon.get("sooner in steps")) == (
        ("4.00×", None) if tokens else (None, "2.00×")
    )
    panels = {axes.get_xlabel(): axes for axes in _figures.plot_curves(comparison).axes}
    assert list(panels) == ["step", *["tokens"] * tokens, "training seconds"]
    assert not tokens or [line.get_xdata()[-1] for line in panels["tokens"].lines] == [640, 1280, 1280]


def test_custom_metric_requires_a_direction(tmp_path):
    for name, score in (("Adam", 0.9), ("SM3", 0.1)):
        write_run(tmp_path, name, metrics={"eval/f1": score})
    with pytest.raises(UserError, match="eval/f1:max"):
        write_report([tmp_path], tmp_path, "eval/f1")
    for direction, order in (("max", ["Adam", "SM3"]), ("min", ["SM3", "Adam"])):
        table = write_report([tmp_path], tmp_path, f"eval/f1:{direction}")
        assert sorted(order, key=table.index) == order
