"""Runs are averaged as seeds only if every learning rate is equal."""

import pytest

from tests.support.report_runs import compare_directory, write_run


def list_group_sizes(root):
    return [[len(group.runs) for group in variant.groups] for variant in compare_directory(root).variants]


@pytest.mark.parametrize("is_swept", [False, True])
def test_rate_of_a_parameter_group_separates_runs(tmp_path, is_swept):
    name = "embedding/SM3.learning_rate"
    for embedding_rate in (0.1, 0.5):
        options = {"status": "done", "swept": {name: embedding_rate}} if is_swept else {}
        for rate in (0.1, 0.3):
            bindings = {name: repr(embedding_rate)}
            write_run(tmp_path, rate=rate, name=f"{rate}-{embedding_rate}", extra_bindings=bindings, **options)
    assert list_group_sizes(tmp_path) == [[1, 1], [1, 1]]
    assert [variant.name[-3:] for variant in compare_directory(tmp_path).variants] == ["0.1", "0.5"]


def test_parameter_group_that_reads_the_main_rate_is_tuned_with_it(tmp_path):
    name = "embedding/SM3.learning_rate"
    for rate in (0.1, 0.3):
        write_run(tmp_path, rate=rate, extra_bindings={name: repr(rate)}, links={name: "LEARNING_RATE"})
    assert list_group_sizes(tmp_path) == [[1, 1]]


def test_peak_of_an_optax_schedule_is_the_rate(tmp_path):
    for peak, loss in ((0.1, 2.0), (0.3, 1.0)):
        write_run(
            tmp_path,
            "optax.adam",
            name=str(peak),
            loss=loss,
            extra_bindings={"optax.adam.learning_rate": "@schedule()", "schedule.peak_value": repr(peak)},
            links={"optax.adam.learning_rate": "SCHEDULE", "schedule.peak_value": "LEARNING_RATE"},
            record={"learning_rate": None},
        )
    [variant] = compare_directory(tmp_path).variants
    assert [group.rate for group in variant.groups] == [0.1, 0.3]
    assert variant.best.estimate_score("eval/loss").mean == 1.0


def test_rate_macro_that_the_main_optimizer_does_not_read_separates_runs(tmp_path):
    for other_rate in (0.2, 0.4):
        links = {"SM3.learning_rate": "MAIN_RATE", "Adam.learning_rate": "LEARNING_RATE"}
        write_run(tmp_path, name=str(other_rate), extra_bindings={"Adam.learning_rate": repr(other_rate)}, links=links)
    names = [variant.name for variant in compare_directory(tmp_path).variants]
    assert names == ["SM3 learning_rate=0.2", "SM3 learning_rate=0.4"]
