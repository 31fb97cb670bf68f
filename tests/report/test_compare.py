"""Only equal experiments are averaged, and only equal budgets are ranked."""

import json
import math
import random

import pytest

from sketchax.report import _tables, write_report
from sketchax.report._budgets import count_examples
from sketchax.report._changes import Change
from sketchax.report._compare import compare_runs
from sketchax.report._reading import read_runs
from sketchax.report._runs import Run
from sketchax.utils.source_digests import compute_source_version
from tests.support.report_runs import ReportPage, compare_directory, read_csv_rows, write_run

pytestmark = pytest.mark.usefixtures("without_figures")

SOURCES = {"rule.py": "a", "helper.py": "b", "sketchax/models/block.py": "c"}
RATE_CHANGE = {"step": 10, "name": "SM3.learning_rate", "old": "0.001", "new": "0.1"}


def list_seed_sets(root):
    return sorted(sorted(group.seeds) for variant in compare_directory(root).variants for group in variant.groups)


def read_table(root, baseline=None):
    table = _tables.create_variant_table(compare_runs(read_runs([root], "eval/loss"), "eval/loss", baseline))
    return {row[0]: dict(zip(table.header, row, strict=True)) for row in table.rows}


def write_budget_run(root, optimizer, batch_size, steps, loss, row_length=16, extra_bindings=(), **options):
    bindings = {"Experiment.batch_size": str(batch_size), "Experiment.steps": str(steps)} | dict(extra_bindings)
    metrics = {"step": steps} | ({"tokens": batch_size * steps * row_length} if row_length else {})
    options |= {"name": f"{optimizer}-{batch_size}-{steps}", "record": {"steps": steps}, "metrics": metrics}
    return write_run(root, optimizer, loss=loss, extra_bindings=bindings, **options)


@pytest.mark.parametrize("label", [None, "tuned"])
@pytest.mark.parametrize(
    "difference",
    [
        {"sources": SOURCES | {"helper.py": "edited"}},
        {"sources": SOURCES | {"patch.py": "added"}},
        {"sources": SOURCES | {"sketchax/models/block.py": "edited"}},
        {"changes": [RATE_CHANGE]},
        {"changes": [{"step": 10, "name": "source", "old": "1234", "new": "5678"}]},
        {"changes": [{"step": 10, "name": "Distillation.temperature", "old": "1", "new": "2"}]},
        {"initial_weights": "step 80 of 1234"},
        {"data": "edited"},
        {"test_data": "edited"},
    ],
)
def test_runs_with_different_histories_are_separate_variants(tmp_path, difference, label):
    for seed in range(4):
        record = {"sources": SOURCES, "changes": [], "initial_weights": "step 40 of 1234", "test_data": "abc"}
        record |= difference if seed >= 2 else {}
        write_run(tmp_path, seed=seed, loss=seed, record=record, status="done", label=label)
    variants = compare_directory(tmp_path).variants
    assert [variant.best.estimate_score("eval/loss").mean for variant in variants] == [0.5, 2.5]
    assert variants[0].name != variants[1].name


@pytest.mark.parametrize("name", ["Experiment.mesh", "Experiment.microbatches", "Experiment.log_every", "Text.source"])
def test_change_that_does_not_affect_training_keeps_the_group(tmp_path, name):
    write_run(tmp_path, seed=0)
    write_run(tmp_path, seed=1, record={"changes": [{"step": 10, "name": name, "old": "1", "new": "2"}]})
    assert list_seed_sets(tmp_path) == [[0, 1]]


def test_changes_are_shown_by_macro_and_differ_by_step(tmp_path):
    for seed, changes in enumerate([[], [RATE_CHANGE], [RATE_CHANGE | {"step": 15}]]):
        write_run(tmp_path, seed=seed, loss=seed, record={"changes": changes})
    expected = ["", "step 10: LEARNING_RATE 0.001 -> 0.1", "step 15: LEARNING_RATE 0.001 -> 0.1"]
    assert [row["changes"] for row in read_csv_rows(tmp_path)] == expected
    assert list(read_table(tmp_path)) == ["SM3", f"SM3 changes={expected[1]}", f"SM3 changes={expected[2]}"]


def test_changes_come_from_the_newest_readable_checkpoint_if_run_json_has_none(tmp_path):
    write_run(tmp_path, seed=0)
    resumed = write_run(tmp_path, seed=1)
    manifests = {"9": json.dumps({"info": {"changes": []}}), "15": json.dumps({"info": {"changes": [RATE_CHANGE]}})}
    for step, text in (manifests | {"20": "{"}).items():
        (resumed / "checkpoints" / step / "manifest").mkdir(parents=True)
        (resumed / "checkpoints" / step / "manifest/metadata").write_text(text)
    assert list_seed_sets(tmp_path) == [[0], [1]]


@pytest.mark.parametrize("record", [{"changes": 3}, {"changes": [{}]}, {"sources": []}, {"task_files": 1}])
def test_invalid_history_marks_the_run_as_damaged(tmp_path, record):
    write_run(tmp_path, record=record)
    assert [row["status"] for row in read_csv_rows(tmp_path)] == ["damaged"]


@pytest.mark.parametrize(("user_sources", "expected"), [({}, [[0, 1]]), ({"rule.py": "a"}, [[0], [1]])])
def test_run_without_recorded_source_is_averaged_only_if_it_imports_no_user_module(tmp_path, user_sources, expected):
    newer_record = {"sources": user_sources | {"sketchax/models/block.py": "c"}, "test_data": "abc"}
    for seed, record in enumerate([{}, newer_record]):
        config = write_run(tmp_path, seed=seed, record=record) / "config.gin"
        config.write_text("import rule\n" * bool(user_sources) + config.read_text())
    assert list_seed_sets(tmp_path) == expected


def test_failed_seed_excludes_its_group_when_source_is_recorded(tmp_path):
    write_run(tmp_path, seed=0, status="done", record={"sources": SOURCES})
    write_run(tmp_path, seed=1, status="crashed")
    assert list_seed_sets(tmp_path) == [[0, 1]]


@pytest.mark.parametrize(("edited_file", "is_ranked"), [("rule.py", True), ("helper.py", False)])
def test_edited_optimizer_is_ranked_and_edited_task_is_not(tmp_path, edited_file, is_ranked):
    for name, sources in {"before": SOURCES, "after": SOURCES | {edited_file: "edited"}}.items():
        write_run(tmp_path, name=name, record={"sources": sources, "task_files": ["helper.py"]})
    comparison = compare_directory(tmp_path)
    assert (comparison.variants[0].leader is comparison.variants[1].leader) == is_ranked
    assert edited_file in comparison.notes[-1]


def test_runs_scored_on_different_subsets_are_ranked_separately(tmp_path):
    write_run(tmp_path, "SM3", extra_bindings={"Experiment.eval_examples": "32"})
    write_run(tmp_path, "Adam", extra_bindings={"Experiment.eval_examples": "512"})
    assert all(variant.leader is variant for variant in compare_directory(tmp_path).variants)


@pytest.mark.parametrize(("row_length", "budget"), [(16, "64,000 tokens"), (0, "4,000 examples")])
def test_only_equal_budgets_are_ranked(tmp_path, row_length, budget):
    write_budget_run(tmp_path, "A", 8, 500, 2.5, row_length)
    write_budget_run(tmp_path, "B", 24, 166, 2.0, row_length)  # 3,984 examples, within the tolerance of A's 4,000.
    write_budget_run(tmp_path, "C", 8, 500, 3.0, row_length, {"Experiment.microbatches": "4"})
    write_budget_run(tmp_path, "D", 16, 500, 1.0, row_length)
    write_budget_run(tmp_path, "E", 8, 400, 0.5, row_length)
    table = read_table(tmp_path)
    differences = {name: row["Δ eval/loss from best"] for name, row in table.items()}
    assert differences == {"D": "", "B": "best", "A": "+0.5000", "C": "+1.0000", "E": ""}
    assert table["A"]["budget"] == budget
    write_report([tmp_path], tmp_path)
    assert "leads" not in ReportPage(tmp_path).text


def test_row_length_is_part_of_the_budget(tmp_path):
    write_budget_run(tmp_path, "A", 8, 20, 2.0, row_length=16)
    write_budget_run(tmp_path, "B", 8, 20, 1.0, row_length=32)
    assert all(variant.leader is variant for variant in compare_directory(tmp_path).variants)


def test_label_does_not_select_across_budgets(tmp_path):
    for batch_size in (8, 16):
        swept = {"Experiment.batch_size": batch_size}
        write_budget_run(tmp_path, "SM3", batch_size, 20, 1 / batch_size, status="done", label="search", swept=swept)
    assert [str(variant.budget) for variant in compare_directory(tmp_path).variants] == ["5,120 tokens", "2,560 tokens"]


@pytest.mark.parametrize("seed", range(10))
def test_example_count_is_the_sum_of_each_steps_batch_size(seed):
    rng = random.Random(seed)
    batch_sizes = [size for _ in range(rng.randint(1, 5)) for size in [rng.randint(1, 64)] * rng.randint(1, 9)]
    changes = [
        Change(step, "Experiment.batch_size", str(batch_sizes[step - 1]), str(batch_sizes[step]))
        for step in range(1, len(batch_sizes))
        if batch_sizes[step - 1] != batch_sizes[step]
    ]
    bindings = {"Experiment.batch_size": str(batch_sizes[-1])}
    assert count_examples(Run("", "", steps=len(batch_sizes), changes=changes, bindings=bindings)) == sum(batch_sizes)


@pytest.mark.parametrize("is_labelled", [False, True])
def test_baseline_is_matched_at_each_point_of_a_grid(tmp_path, is_labelled):
    losses = {("Adam", 16): 3.0, ("Muon", 16): 2.75, ("Adam", 32): 2.0, ("Muon", 32): 2.5, ("Muon", 64): 1.0}
    for (optimizer, width), loss in (losses | {("Adam", 64): None}).items():
        options = {"swept": {"Net.width": width}, "extra_bindings": {"Net.width": str(width)}}
        if is_labelled:
            options |= {"entry": f"my_{optimizer}", "label": f"my_{optimizer} Net.width={width}"}
        status = "done" if loss else "crashed"
        write_run(tmp_path, optimizer, loss=loss, name=f"{optimizer}-{width}", status=status, **options)
    comparison = compare_runs(read_runs([tmp_path], "eval/loss"), "eval/loss", "my_Adam" if is_labelled else "adam")
    differences = {variant.runs[0].name: variant.difference.mean for variant in comparison.variants}
    assert {name: x for name, x in differences.items() if math.isfinite(x)} == {"Muon-16": -0.25, "Muon-32": 0.5}


def test_ambiguous_baseline_gives_no_difference_and_lists_the_candidates(tmp_path):
    for momentum in ("0.5", "0.9"):
        write_run(tmp_path, "SM3", name=momentum, extra_bindings={"SM3.momentum": momentum})
    write_run(tmp_path, "Adam", loss=3.0)
    assert "'SM3 momentum=0.5', 'SM3 momentum=0.9'" in write_report([tmp_path], tmp_path, baseline="SM3")
    assert read_table(tmp_path, "SM3")["Adam"]["Δ eval/loss from SM3"] == ""
    assert read_table(tmp_path, "SM3 momentum=0.9")["Adam"]["Δ eval/loss from SM3 momentum=0.9"] == "+1.0000"


def test_baseline_with_another_budget_gives_a_speed_up_and_no_difference(tmp_path):
    write_budget_run(tmp_path, "Adam", 8, 40, 2.0)
    write_budget_run(tmp_path, "Muon", 8, 20, 1.9)
    muon = read_table(tmp_path, "Adam")["Muon"]
    assert (muon["Δ eval/loss from Adam"], muon["sooner in tokens"]) == ("", "2.00×")


@pytest.mark.parametrize(("resumed_digest", "expected"), [("declared", [[0, 1]]), ("edited later", [[0], [1]])])
def test_declared_equivalence_does_not_cover_a_later_edit(tmp_path, resumed_digest, expected):
    original, declared, resumed = ({"rule.py": digest} for digest in ("original", "declared", resumed_digest))
    write_run(tmp_path, seed=0, status="done", record={"sources": declared})
    versions = [compute_source_version(sources) for sources in (original, declared)]
    change = {"step": 10, "name": "source", "old": versions[0], "new": compute_source_version(resumed)}
    path = write_run(tmp_path, seed=1, status="done", record={"sources": resumed, "changes": [change]}) / "trial.json"
    declaration = {"equivalent_sources": declared, "equivalent_versions": versions}
    path.write_text(json.dumps(json.loads(path.read_text()) | declaration))
    assert list_seed_sets(tmp_path) == expected
