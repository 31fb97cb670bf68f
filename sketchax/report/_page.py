"""Renders report.html. `Markup.format` escapes its arguments, so a user's text cannot become markup."""

import base64
import math
from collections import Counter
from collections.abc import Iterable, Sequence

from markupsafe import Markup
from matplotlib.figure import Figure

from sketchax.report import _drawing, _figures, _tables
from sketchax.report._compare import Comparison, has_unequal_budgets
from sketchax.report._formatting import format_count, format_estimate, format_number, format_seconds, sanitize_text
from sketchax.report._identity import parse_value
from sketchax.report._runs import FAILED_STATUSES, TRAIN_LOSS
from sketchax.report._settings import format_value
from sketchax.report._statistics import Estimate, group_by
from sketchax.report._tables import MAX_VISIBLE_ROWS, Table
from sketchax.utils.metric import get_metric_sign

GENERATOR_TAG = '<meta name="generator" content="sketchax report'

_MAX_LISTED_VALUES = 12
_MAX_VISIBLE_FAILURES = 8
_MAX_UNWRAPPED_LENGTH = 32
_FAILURE_TEMPLATE = (
    '<dl><dt>{} · <span class="failed">{}</span> · <span class="quiet">{}</span></dt><dd><pre>{}</pre></dd></dl>'
)
_CSS = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2330; background: #fff; max-width: 1240px;
  margin: 0 auto; padding: 32px 24px 64px }
h1 { font-size: 26px; line-height: 1.25; margin: 4px 0 8px; overflow-wrap: anywhere }
h2 { font-size: 19px; margin: 44px 0 4px; padding-top: 16px; border-top: 1px solid #e3e6eb }
p { margin: 6px 0 12px; overflow-wrap: anywhere } .quiet { color: #5b6472; font-size: 14px }
nav { margin: 12px 0 20px; font-size: 14px } nav a { color: #2166c4; margin-right: 16px; text-decoration: none }
.warning { background: #fff6e0; border-left: 4px solid #e8a20a; padding: 8px 12px }
img { display: block; width: 100%; margin: 12px 0 0 }
.scroll { overflow: auto; margin: 8px 0 } .tall { max-height: 560px; border-bottom: 1px solid #e3e6eb }
table { border-collapse: collapse; width: 100%; font-size: 13.5px; font-variant-numeric: tabular-nums }
th { position: sticky; top: 0; background: #f3f5f8; color: #434b58; font-weight: 600 }
th, td { text-align: left; vertical-align: top; padding: 5px 7px; border-bottom: 1px solid #eceef2 }
td { white-space: nowrap } tr:hover td { background: #f7f9fc } .number { text-align: right }
td.wrap { white-space: normal; overflow-wrap: break-word; min-width: 9em }
.first tbody tr:first-child { font-weight: 600 } .failed { color: #b3202b }
i { display: inline-block; width: 10px; height: 10px; border-radius: 50%; margin-right: 7px }
summary { cursor: pointer; color: #2166c4; font-size: 14px; margin: 8px 0 }
pre { white-space: pre-wrap; overflow-wrap: anywhere; font-size: 12.5px; background: #f7f8fa;
  padding: 8px 12px; margin: 2px 0 12px; max-height: 16em; overflow: auto }
dt { font-size: 14px; overflow-wrap: anywhere } dd { margin: 0 }
"""
_PAGE = Markup("""<!doctype html>
<html lang="en"><head><meta charset="utf-8">{generator_tag} {version}">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{title} · Sketchax</title><style>{css}</style></head>
<body><div class="quiet">Sketchax report · {counts}</div><h1>{title}</h1><p>{conclusion}</p>{notes}<nav>{links}</nav>
{summary}
{sections}
</body></html>
""")


def render_page(comparison: Comparison) -> str:
    """Returns report.html, which embeds its figures and loads nothing."""
    with _drawing.use_style():
        summary = _render_summary(comparison)
        bodies = _render_figure_sections(comparison)
    bodies["Bindings that differ"] = _render_differences(comparison)
    bodies["Failures"] = _render_failures(comparison)
    bodies["All runs"] = _render_all_runs(comparison)
    sections = [(f"s{index}", title, body) for index, (title, body) in enumerate(bodies.items()) if body]
    title, conclusion = _describe_result(comparison)
    page = _PAGE.format(
        generator_tag=Markup(GENERATOR_TAG),
        version=_tables.FORMAT_VERSION,
        css=Markup(_CSS),
        counts=f"{format_count(len(comparison.variants), 'variant')} · {_tables.format_run_counts(comparison)}",
        title=sanitize_text(title),
        conclusion=sanitize_text(conclusion),
        notes=_render_each('<p class="warning">{}</p>', ([sanitize_text(note)] for note in comparison.notes)),
        links=_render_each('<a href="#{}">{}</a>', sections),
        summary=summary,
        sections=_render_each('<h2 id="{}">{}</h2>{}', sections),
    )
    return str(page)


def _render_figure_sections(comparison: Comparison) -> dict[str, Markup]:
    metric = sanitize_text(comparison.metric)
    return {
        "Curves": _render_figure(
            _figures.plot_curves(comparison),
            "A line is the mean over seeds, and its band spans them. Time counts training steps only. "
            "The first points and far outliers may lie off the scale.",
        ),
        "Sensitivity to the rate": _render_figure(
            _figures.plot_rate_sensitivity(comparison),
            f"The final {metric} at each rate whose seeds all finished, on the seeds that a variant's rates share. "
            "A ring marks the selected rate. A wide, flat minimum means that the variant needs little tuning.",
        ),
        "Optimizer state": _render_figure(
            _figures.plot_state_bytes(comparison), "Each variant at its selected settings."
        ),
        "Peak memory": _render_figure(
            _figures.plot_peak_bytes(comparison), "The same, against the compiler's count of bytes."
        ),
        "Sketch diagnostics": _render_figure(
            _figures.plot_sketch_ratios(comparison),
            "How many times SM3's estimate exceeds the exact sum of squared gradients, at the last evaluation. "
            "At 1 the sketch loses nothing; at 4, it halves the steps.",
        ),
    }


def _describe_result(comparison: Comparison) -> tuple[str, str]:
    """Returns the title of the page, and a sentence on how far the data supports it."""
    first = comparison.variants[0]
    metric = comparison.reported_metric
    if first.best is None:
        return "No result yet", f"No group of runs has finished with a finite {comparison.metric} on all of its seeds."
    if has_unequal_budgets(comparison.variants):
        return "Runs with different budgets", ""
    if not _has_one_ranking(comparison):
        return "Runs on different data", ""
    name = sanitize_text(first.name, 80)
    score = format_estimate(first.best.estimate_score(metric))
    second = comparison.variants[1] if len(comparison.variants) > 1 else None
    if second is None or second.best is None:
        conclusion = ""
        if len(first.groups) > 1:
            conclusion = f"The best of {len(first.groups)} settings is {first.best.name}."
        return f"{name}: {metric} {score}", conclusion

    difference = second.best.estimate_difference(first.best, metric)
    conclusion = f"Its {metric} is {score}. Next is {sanitize_text(second.name, 80)}"
    if difference.seed_count:
        conclusion += f", at {format_estimate(difference, '+')} when paired by seed"
    return f"{name} leads on {comparison.metric}", f"{conclusion}. {_describe_significance(difference, comparison)}"


def _describe_significance(difference: Estimate, comparison: Comparison) -> str:
    if math.isnan(difference.half_width):
        return "They share fewer than two seeds, so the difference cannot be distinguished from noise."
    if abs(difference.mean) <= difference.half_width:
        return "That interval includes zero, so these seeds do not separate the two."
    if get_metric_sign(comparison.metric) * difference.mean > 0:
        return "That interval excludes zero."
    return "That interval excludes zero, against the order on validation data."


def _has_one_ranking(comparison: Comparison) -> bool:
    return len({variant.leader for variant in comparison.variants if variant.best}) <= 1


def _render_summary(comparison: Comparison) -> Markup:
    table = _tables.create_variant_table(comparison)
    visible_table = table._replace(rows=table.rows[:MAX_VISIBLE_ROWS])
    has_several_variants = len(comparison.variants) > 1
    if has_several_variants:
        html = _render_table(visible_table, "first" if _has_one_ranking(comparison) else "", _drawing.COLORS)
    else:
        html = _render_table(visible_table)
    if hidden_rows := table.rows[MAX_VISIBLE_ROWS:]:
        hidden_table = _render_table(table._replace(rows=hidden_rows), "tall")
        html += _render_details(format_count(len(hidden_rows), "more variant"), hidden_table)

    if len(comparison.runs) > 1:
        legend = (
            f"Each variant is at the rate with the best {comparison.metric}, among those whose seeds all finished. "
            "± is a 95% t interval over seeds, and Δ is paired by seed. Where the best rate is the lowest or highest "
            "tried, a better one may lie beyond."
        )
        if comparison.baseline:
            legend += f" {_tables.SPEEDUP_LEGEND}"
        if len(table.rows) > len(_drawing.COLORS):
            legend += f" Figures colour the first {len(_drawing.COLORS)}."
        html += _render_caption(legend)

    group_table = _tables.create_group_table(comparison)
    if len(group_table.rows) > len(table.rows):
        title = f"All {len(group_table.rows)} settings that were tried"
        html += _render_details(title, _render_table(group_table, "tall"), is_open=not has_several_variants)
    caption = "The dot is the mean, the bar its 95% interval, and each tick a seed. An arrow is a mean off the scale."
    return html + _render_figure(_figures.plot_scores(comparison), caption)


def _render_differences(comparison: Comparison) -> Markup:
    html = Markup()
    if rows := _list_differing_settings(comparison):
        html += _render_table(Table(["binding", "values (runs)"], rows, set()))
    if rows := _list_partial_bindings(comparison):
        table = _render_table(Table(["variant", "bindings"], rows, set()))
        html += _render_details("Bindings that only some variants have", table)
    return html


def _list_differing_settings(comparison: Comparison) -> list[list[str]]:
    """Returns a row for each setting that has several values, with the number of runs at each."""
    rows = []
    for name in comparison.setting_names:
        counts = Counter(format_value(run.settings[name]) or "none" for run in comparison.runs if name in run.settings)
        if len(counts) < 2:
            continue
        values = [f"{sanitize_text(text, 80)} ({counts[text]})" for text in sorted(counts, key=_get_numeric_sort_key)]
        if len(values) > _MAX_LISTED_VALUES:
            values = [*values[:3], f"{len(values) - 6} more", *values[-3:]]
        rows.append([name, " · ".join(values)])
    return rows


def _get_numeric_sort_key(text: str) -> tuple[float, str]:
    value = parse_value(text)
    if isinstance(value, str):
        return math.inf, text
    return value, text


def _list_partial_bindings(comparison: Comparison) -> list[list[str]]:
    """Returns a row for each variant with bindings that others lack, such as the parameters of its optimizer."""
    bindings_by_variant = {}
    for variant in comparison.variants[:MAX_VISIBLE_ROWS]:
        group = variant.best or variant.groups[0]
        if group.runs[0].bindings:
            bindings_by_variant[variant] = group.runs[0].bindings
    variant_counts = Counter(name for bindings in bindings_by_variant.values() for name in bindings)
    rows = []
    for variant, bindings in bindings_by_variant.items():
        names = [name for name in bindings if variant_counts[name] < len(bindings_by_variant)]
        if names:
            rows.append([variant.name, ", ".join(f"{name} = {bindings[name]}" for name in names)])
    return rows


def _render_failures(comparison: Comparison) -> Markup:
    """Renders one entry for all runs of a variant that failed with the same message."""
    variant_names = {run: variant.name for variant in comparison.variants for run in variant.runs}
    entries = []
    for runs in group_by(_tables.list_failed_runs(comparison), lambda run: (variant_names[run], run.status, run.error)):
        title = variant_names[runs[0]]
        if rates := dict.fromkeys(f"{run.rate:.4g}" for run in runs if run.rate is not None):
            title += f" at rate {', '.join(rates)}"
        run_names = ", ".join(run.name for run in runs)
        message = "\n".join(map(sanitize_text, runs[0].error.splitlines())) or "No message."
        entries.append((sanitize_text(title), runs[0].status, sanitize_text(run_names), message))
    html = _render_each(_FAILURE_TEMPLATE, entries[:_MAX_VISIBLE_FAILURES])
    if hidden_entries := entries[_MAX_VISIBLE_FAILURES:]:
        html += _render_details(f"{len(hidden_entries)} more", _render_each(_FAILURE_TEMPLATE, hidden_entries))
    return html


def _render_all_runs(comparison: Comparison) -> Markup:
    held_out_names = {name for run in comparison.runs for name in run.values if name.startswith(("eval/", "test/"))}
    score_names = list(dict.fromkeys([comparison.metric, *sorted(held_out_names), TRAIN_LOSS]))
    rows = []
    for run in comparison.runs:
        scores = [format_number(run.get_value(name)) for name in score_names]
        step = f"{run.values['step']:,}" if "step" in run.values else ""
        values = [run.settings.get(name) for name in comparison.setting_names]
        settings = ["" if value is None else format_value(value) for value in values]
        rows.append([run.name, run.status, *scores, step, format_seconds(run.seconds), *settings])
    numeric_columns = [*score_names, "step", "time"]
    table = Table(["run", "status", *numeric_columns, *comparison.setting_names], rows, set(numeric_columns))
    caption = _render_caption("results.csv has these rows with every metric, at full precision.")
    return caption + _render_table(table.drop_empty_columns(), "tall")


def _render_table(table: Table, css_class: str = "", row_colors: Sequence[str] = ()) -> Markup:
    column_classes = [_get_column_class(table, name) for name in table.header]
    rows = []
    for index, row in enumerate(table.rows):
        cells = [sanitize_text(cell) for cell in row]
        if index < len(row_colors):
            cells[0] = Markup('<i style="background:{}"></i>{}').format(row_colors[index], cells[0])
        cell_classes = map(_get_cell_class, row, column_classes)
        rows.append([_render_each('<td class="{}">{}</td>', zip(cell_classes, cells, strict=True), separator="")])
    header = _render_each('<th class="{}">{}</th>', zip(column_classes, map(sanitize_text, table.header), strict=True))
    template = Markup('<div class="scroll {}"><table><thead><tr>{}</tr></thead><tbody>{}</tbody></table></div>')
    return template.format(css_class, header, _render_each("<tr>{}</tr>", rows))


def _get_column_class(table: Table, name: str) -> str:
    if name in table.numeric_columns:
        return "number"
    return "wrap" if name == "notes" else ""


def _get_cell_class(cell: str, column_class: str) -> str:
    if cell in FAILED_STATUSES:
        return "failed"
    if len(cell) > _MAX_UNWRAPPED_LENGTH and " " in cell:
        return "wrap"
    return column_class


def _render_figure(figure: Figure | None, caption: str) -> Markup:
    if figure is None:
        return Markup()
    encoded = base64.b64encode(_drawing.encode_figure(figure, "svg")).decode()
    image = Markup('<img alt="{}" src="data:image/svg+xml;base64,{}">').format(caption, encoded)
    return image + _render_caption(caption)


def _render_caption(text: str) -> Markup:
    return Markup('<p class="quiet">{}</p>').format(sanitize_text(text))


def _render_details(title: str, body: Markup, is_open: bool = False) -> Markup:
    attribute = " open" if is_open else ""
    return Markup("<details{}><summary>{}</summary>{}</details>").format(attribute, title, body)


def _render_each(template: str, entries: Iterable[Sequence[str]], separator: str = "\n") -> Markup:
    """Fills `template` with each entry, and joins the results."""
    markup = Markup(template)
    return Markup(separator).join(markup.format(*entry) for entry in entries)
