"""The tables as rows of text, their rendering in a terminal, and results.csv."""

import csv
import io
import json
import math
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from tabulate import tabulate

from sketchax.report._compare import Comparison, has_unequal_budgets
from sketchax.report._formatting import (
    format_bytes,
    format_count,
    format_difference,
    format_estimate,
    format_seconds,
    sanitize_text,
)
from sketchax.report._runs import EVAL_LOSS, FAILED_STATUSES, STATUSES, Run
from sketchax.report._statistics import Variant, compute_rank_key, compute_speedups

CSV_VERSION_COLUMN = "sketchax_report"
FORMAT_VERSION = 1
MAX_VISIBLE_ROWS = 20
SPEEDUP_LEGEND = "Sooner is the baseline's whole cost over the cost of the first evaluation that matches its last."

_MAX_TERMINAL_FAILURES = 10
_SPEEDUP_COLUMNS = {"steps": "sooner in steps", "tokens": "sooner in tokens", "time": "sooner in time"}


class Table(NamedTuple):
    """Cells that are not yet escaped. The `numeric_columns` are aligned right."""

    header: list[str]
    rows: list[list[str]]
    numeric_columns: set[str]

    def drop_empty_columns(self) -> "Table":
        """Returns the table without the columns whose cells are all empty."""
        indices = [index for index in range(len(self.header)) if any(row[index] for row in self.rows)]
        header = [self.header[index] for index in indices]
        rows = [[row[index] for index in indices] for row in self.rows]
        return Table(header, rows, self.numeric_columns)


def _format_status_counts(runs: Sequence[Run]) -> str:
    counts = Counter(run.status for run in runs)
    return ", ".join(f"{counts[status]} {status}" for status in STATUSES if counts[status])


def _format_unfinished_counts(runs: Sequence[Run]) -> str:
    return _format_status_counts([run for run in runs if run.status != "done"])


def format_run_counts(comparison: Comparison) -> str:
    """Returns the number of runs, and how many have each status."""
    return f"{format_count(len(comparison.runs), 'run')}: {_format_status_counts(comparison.runs)}"


def create_variant_table(comparison: Comparison) -> Table:
    """Returns a row for each variant, with the figures of its selected group."""
    score_columns = [name for name in (comparison.metric, comparison.test_metric) if name]
    difference_column = f"Δ {comparison.reported_metric} from {comparison.baseline or 'best'}"
    numeric_columns = ["budget", "seeds", *score_columns, difference_column, "state", "peak", "time"]
    numeric_columns += _SPEEDUP_COLUMNS.values()
    header = ["variant", "rate", *numeric_columns, "notes"]
    reference_counts = Counter(variant.reference for variant in comparison.variants)
    shows_budgets = has_unequal_budgets(comparison.variants)
    rows = []
    for variant in comparison.variants:
        cells = {"variant": variant.name, "notes": _format_remarks(variant, comparison.metric)}
        if best := variant.best:
            cells["rate"] = best.name
            cells["seeds"] = str(len(best.seeds))
            cells["state"] = format_bytes(best.estimate_score("state_bytes").mean)
            cells["peak"] = format_bytes(best.estimate_score("peak_bytes").mean)
            cells["time"] = format_seconds(best.seconds)
            cells |= {name: format_estimate(best.estimate_score(name)) for name in score_columns}
            cells |= _format_speedups(variant)
            if shows_budgets:
                cells["budget"] = str(variant.budget)
            if reference_counts[variant.reference] > 1 or variant is variant.baseline:
                cells[difference_column] = format_difference(variant)
        rows.append([cells.get(column, "") for column in header])
    return Table(header, rows, set(numeric_columns)).drop_empty_columns()


def _format_speedups(variant: Variant) -> dict[str, str]:
    """Returns the cells of the speedup columns. Steps are shown only where tokens were not recorded."""
    baseline = variant.baseline
    if not variant.best or not baseline or not baseline.best or variant is baseline:
        return {}
    ratios = compute_speedups(variant.best, baseline.best)
    if ratios is None:
        return {_SPEEDUP_COLUMNS["time"]: "never"}
    if not math.isnan(ratios["tokens"]):
        del ratios["steps"]
    return {_SPEEDUP_COLUMNS[name]: f"{ratio:.2f}×" for name, ratio in ratios.items() if not math.isnan(ratio)}


def _format_remarks(variant: Variant, metric: str) -> str:
    remarks = []
    if edge := variant.range_edge:
        tuned = "value" if variant.tuned_setting else "rate"
        remarks.append(f"at the edge: {edge} {tuned} tried")
    if unfinished := _format_unfinished_counts(variant.runs):
        remarks.append(f"other runs: {unfinished}" if variant.best else unfinished)
    if any(run.status == "done" and math.isnan(run.get_value(metric)) for run in variant.runs):
        remarks.append(f"runs without a finite {metric}")
    if change_steps := sorted({change.step for change in variant.runs[0].changes}):
        remarks.append(f"changed at step {', '.join(map(str, change_steps))}")
    if variant.best and variant.reference is not variant:
        if variant.reference is None:
            remarks.append("the baseline has another budget" if variant.baseline else "no baseline")
        elif variant.difference.seed_count < len(variant.best.seeds):
            reference = "baseline" if variant.baseline else "best"
            remarks.append(f"{format_count(variant.difference.seed_count, 'seed')} shared with the {reference}")
    return "; ".join(remarks)


def create_group_table(comparison: Comparison) -> Table:
    """Returns a row for each group. Test scores are left out, so that nobody tunes on them."""
    rows = []
    for variant in comparison.variants:
        groups = variant.groups
        if len(groups) > MAX_VISIBLE_ROWS:
            groups = sorted(groups, key=compute_rank_key)
        for group in groups:
            score = format_estimate(group.estimate_score(comparison.metric))
            note = "selected" if group is variant.best else _format_unfinished_counts(group.runs)
            rows.append([variant.name, group.name, str(len(group.seeds)), score, note])
    header = ["variant", "rate", "seeds", comparison.metric, "notes"]
    return Table(header, rows, {"seeds", comparison.metric}).drop_empty_columns()


def list_failed_runs(comparison: Comparison) -> list[Run]:
    """Lists the runs that failed or have a corrupt file, with those that diverged last."""
    runs = [run for run in comparison.runs if run.status in FAILED_STATUSES or (run.error and run.status != "pruned")]
    return sorted(runs, key=lambda run: run.status == "diverged")


def format_terminal_summary(comparison: Comparison) -> str:
    """Returns the tables, the notes and the failures as plain text."""
    sections = [format_run_counts(comparison), _format_table(create_variant_table(comparison))]
    if len(comparison.variants) == 1 and len(comparison.variants[0].groups) > 1:
        sections.append(_format_table(create_group_table(comparison)))

    notes = []
    if any("±" in section for section in sections):
        notes.append(f"± is a 95% t interval over seeds. Rates are selected on {comparison.metric}.")
    if comparison.baseline and len(comparison.variants) > 1:
        notes.append(SPEEDUP_LEGEND)
    sections.append("\n".join(map(sanitize_text, notes + comparison.notes)))

    failed_runs = [run for run in list_failed_runs(comparison) if run.status != "diverged"]  # The table counts those.
    lines = []
    for run in failed_runs[:_MAX_TERMINAL_FAILURES]:
        last_line = run.error.rpartition("\n")[2]
        lines.append(sanitize_text(f"{run.name} ({run.status}): {last_line}".removesuffix(": "), 200))
    sections.append(_join_lines(lines, omitted_count=len(failed_runs) - len(lines)))
    return "\n\n".join(filter(None, sections))


def _format_table(table: Table) -> str:
    visible_rows = [[sanitize_text(cell, 80) for cell in row] for row in table.rows[:MAX_VISIBLE_ROWS]]
    text = tabulate(
        visible_rows,
        [sanitize_text(name) for name in table.header],
        colalign=["right" if name in table.numeric_columns else "left" for name in table.header],
        disable_numparse=True,
    )
    return _join_lines([text], omitted_count=len(table.rows) - len(visible_rows))


def _join_lines(lines: list[str], omitted_count: int) -> str:
    if omitted_count:
        lines = [*lines, f"... and {omitted_count} more in report.html"]
    return "\n".join(lines)


def format_results_csv(comparison: Comparison) -> str:
    """Returns the content of results.csv: a row for each run, at full precision."""
    metric_names = {name for run in comparison.runs for name in run.values}
    columns = ["run", "status", EVAL_LOSS, comparison.metric, *comparison.setting_names, "variant"]
    columns += sorted(metric_names, key=lambda name: (name.startswith("sketch/"), name))
    columns = list(dict.fromkeys([*columns, "error", CSV_VERSION_COLUMN]))
    buffer = io.StringIO()
    writer = csv.writer(buffer)
    writer.writerow(map(_format_csv_cell, columns))
    for variant in comparison.variants:
        for run in variant.runs:
            row = run.values | run.settings
            row |= {"run": run.name, "status": run.status, "variant": variant.name, "error": run.error}
            row[CSV_VERSION_COLUMN] = FORMAT_VERSION
            writer.writerow(_format_csv_cell(row.get(name)) for name in columns)
    return buffer.getvalue()


def _format_csv_cell(value: Any) -> Any:
    if isinstance(value, float) and math.isnan(value):
        return None
    if value is None or isinstance(value, int | float):
        return value
    if not isinstance(value, str):
        value = json.dumps(value, ensure_ascii=False)
    text = sanitize_text(value)
    if text.lstrip().startswith(("=", "+", "-", "@")):
        return f"'{text}"  # The apostrophe keeps a spreadsheet from evaluating the text as a formula.
    return text
