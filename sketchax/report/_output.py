"""Writes the files of a report."""

import os
import re
from collections.abc import Sequence

from etils import epath

from sketchax.errors import UserError, check_choice, format_suggestion
from sketchax.report import _drawing, _figures, _page, _tables
from sketchax.report._compare import Comparison, compare_runs
from sketchax.report._reading import read_runs
from sketchax.report._runs import EVAL_LOSS
from sketchax.storage import resolve_run_directory, wrap_storage_errors, write_atomically
from sketchax.utils.metric import Metric

_FIGURES = {"headline": _figures.plot_headline, "state": _figures.plot_state_bytes, "peak": _figures.plot_peak_bytes}
# An existing file is overwritten only if it starts like one that a report wrote.
_FILE_SIGNATURES = {
    "results.csv": re.compile(rf"run,status,.*,{_tables.CSV_VERSION_COLUMN}\r?\n".encode()),
    "report.html": re.compile(rf"<!doctype html>\s.*{re.escape(_page.GENERATOR_TAG)}".encode()),
}


def write_report(
    folders: Sequence[epath.PathLike],
    output_dir: epath.PathLike,
    metric: str = EVAL_LOSS,
    picture: epath.PathLike | None = None,
    baseline: str | None = None,
    figure: str = "headline",
) -> str:
    """Writes results.csv and report.html for the runs in or below `folders`.

    Args:
        folders: Run directories, or directories above them.
        output_dir: The directory of the two files. It is created if necessary.
        metric: The validation metric that selects and ranks. A custom one needs the suffix ":max" or ":min".
        picture: A .png, .svg or .pdf file to save one figure in.
        baseline: The variant to compare the others with, instead of the best. In a grid, each point has its own.
        figure: What `picture` shows: "headline", or the score against the optimizer's "state" or the step's "peak".

    Returns:
        The summary table for a terminal.
    """
    if metric.startswith("test/"):
        validation_metric = f"eval/{metric.removeprefix('test/')}"
        raise UserError(
            f"Selecting on {metric} would bias it. Use {validation_metric}: the test score is shown beside it."
        )
    if picture:
        check_choice(f"The extension of {picture}", _get_image_format(picture), ("png", "svg", "pdf"))
    check_choice("figure", figure, _FIGURES)
    output_directory = check_output_directory(output_dir)

    metric_name = metric.removesuffix(":max").removesuffix(":min")
    runs = read_runs(folders, metric_name)
    logged_names = {name for run in runs for name in run.values}
    if metric_name != EVAL_LOSS and metric_name not in logged_names:
        raise UserError(f"No run has the metric {metric_name!r}.{format_suggestion(metric_name, logged_names)}")
    comparison = compare_runs(runs, Metric(metric), baseline)

    write_atomically(output_directory / "results.csv", _tables.format_results_csv(comparison))
    write_atomically(output_directory / "report.html", _page.render_page(comparison))
    if picture:
        _save_figure(comparison, figure, resolve_run_directory(picture))
    return _tables.format_terminal_summary(comparison)


def check_output_directory(output_dir: epath.PathLike) -> epath.Path:
    """Returns `output_dir` as a path, or raises a `UserError` if a report would overwrite a user's file there."""
    directory = resolve_run_directory(output_dir)
    with wrap_storage_errors(f"Cannot read {directory}"):
        if directory.exists() and not directory.is_dir():
            raise UserError(f"{output_dir} is not a directory.")
        for name, signature in _FILE_SIGNATURES.items():
            path = directory / name
            if path.exists() and (path.is_dir() or not signature.match(path.read_bytes())):
                raise UserError(f"{path} was not written by `sketchax report`. Move it, or give another --output_dir.")
    return directory


def _get_image_format(path: epath.PathLike) -> str:
    return os.fspath(path).rpartition(".")[2].lower()


def _save_figure(comparison: Comparison, figure_name: str, path: epath.Path) -> None:
    with _drawing.use_style():
        figure = _FIGURES[figure_name](comparison)
        if figure is None:
            reason = "no run has logged a loss" if figure_name == "headline" else "it needs two finished variants"
            raise UserError(f"There is nothing to draw in {path}: {reason}.")
        write_atomically(path, _drawing.encode_figure(figure, _get_image_format(path)))
