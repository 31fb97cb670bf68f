"""What the report's figures draw."""

import json

import pytest

from sketchax.report import _drawing, _figures, write_report
from tests.support.report_runs import compare_directory, write_run


def test_sensitivity_is_drawn_on_shared_seeds(tmp_path):
    for rate, seed, loss in ((0.1, 0, 2.1), (0.3, 0, 2.0), (0.3, 1, 3.0), (1.0, 0, 2.2)):
        write_run(tmp_path, rate=rate, seed=seed, loss=loss)
    with _drawing.use_style():
        line, ring = _figures.plot_rate_sensitivity(compare_directory(tmp_path)).axes[0].lines
    assert line.get_ydata().tolist() == [2.1, 2.0, 2.2]
    assert ring.get_xydata().tolist() == [[0.3, 2.0]]


def test_outlier_is_labelled_and_does_not_set_the_axis_limits(tmp_path):
    for index, loss in enumerate((2.0, 2.1, 2.2, 2.3, 50.0)):
        write_run(tmp_path, f"Rule{index}", loss=loss)
    with _drawing.use_style():
        [axes] = _figures.plot_scores(compare_directory(tmp_path)).axes
    assert axes.get_xlim()[1] < 2.4
    assert {"50.0000", "+48.0000", "400 B"} <= {text.get_text() for text in axes.texts}


def test_curves_average_seeds_and_interpolate_resumed_timings(tmp_path):
    times = [(20, 99.0), (5, 1.0), (20, 7.0)]
    for seed, loss in enumerate((2.0, 3.0)):
        lines = (json.dumps({"step": step, "train_seconds": time + seed}) + "\n" for step, time in times)
        (write_run(tmp_path, seed=seed, loss=loss) / "timing.jsonl").write_text("".join(lines))
    with _drawing.use_style():
        by_step, by_time = _figures.plot_curves(compare_directory(tmp_path)).axes
    assert by_step.lines[0].get_xydata().tolist() == [[10, 5.0], [20, 2.5]]
    assert by_time.lines[0].get_xydata().tolist() == [[3.5, 5.0], [7.5, 2.5]]


def test_sketch_cells_are_geometric_means(tmp_path):
    for seed, ratio in enumerate((2.0, 8.0)):
        write_run(
            tmp_path, seed=seed, metrics={"sketch/blocks/up/10": ratio, "sketch/embedding": 3.0, "sketch/x": None}
        )
    cells = _figures.compute_sketch_ratios(compare_directory(tmp_path).variants[0].best)
    assert cells == pytest.approx({("blocks/up", 10): 4.0, ("embedding", -1): 3.0})


def test_state_figure_labels_variants_at_their_bytes_per_parameter(tmp_path):
    for label, state, loss in (("sgd", 0, 2.0), ("small", 4, 1.2), ("large", 800, 1.1)):
        write_run(tmp_path, name=label, status="done", label=label, state=state, loss=loss)
    (axes,) = _figures.plot_state_bytes(compare_directory(tmp_path)).axes
    assert {text.get_text(): text.xy for text in axes.texts} == {"sgd": (0, 2), "small": (0.04, 1.2), "large": (8, 1.1)}
    write_report([tmp_path], tmp_path, picture=tmp_path / "state.svg", figure="state")
    assert "bytes per parameter" in (tmp_path / "state.svg").read_text()


def test_labels_of_close_points_do_not_overlap(tmp_path):
    for label, state, loss in (("far", 4, 1), ("first", 400, 2), ("second", 440, 2.01), ("third", 480, 1.99)):
        write_run(tmp_path, name=label, status="done", label=label, state=state, loss=loss)
    write_run(tmp_path, name="low", status="done", label="low", state=40, loss=1.2)
    boxes = [text.get_window_extent() for text in _figures.plot_state_bytes(compare_directory(tmp_path)).axes[0].texts]
    assert [box.count_overlaps(boxes) for box in boxes] == [1] * 5
