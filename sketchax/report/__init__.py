"""Compares runs in a terminal table, results.csv and report.html. docs/reports.md describes them."""

from sketchax.report._budgets import Budget, split_by_budget
from sketchax.report._output import check_output_directory, write_report
from sketchax.report._reading import read_runs
from sketchax.report._runs import Run
from sketchax.report._statistics import Group, select_best_group

__all__ = [
    "Budget",
    "Group",
    "Run",
    "check_output_directory",
    "read_runs",
    "select_best_group",
    "split_by_budget",
    "write_report",
]
