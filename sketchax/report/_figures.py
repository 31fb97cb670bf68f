"""The figures. Each `plot_` function returns None if the runs have nothing for it to draw."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from matplotlib import colors, ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.image import AxesImage

from sketchax.report._compare import Comparison
from sketchax.report._drawing import (
    COLORS,
    FIGURE_WIDTH,
    GRAY,
    add_legend,
    clip_to_axis,
    limit_to_inliers,
    separate_labels,
    use_log_x_axis,
)
from sketchax.report._formatting import format_bytes, format_difference, format_number, sanitize_text
from sketchax.report._runs import EVAL_LOSS, TRAIN_LOSS, Run, interpolate_total
from sketchax.report._statistics import Group, Variant, compute_rank_key, group_by
from sketchax.utils.metric import get_metric_sign

type _SketchRatios = dict[tuple[str, int], float]  # By weight and layer. Layer -1 is a whole weight.

_FIGURE_HEIGHT = 4.4
_MAX_HEAT_MAPS = 3
_MAX_HEAT_MAP_ROWS = 30
_MAX_ANNOTATED_COLUMNS = 18
_MAX_LABELLED_POINTS = 20
_MAX_CURVE_POINTS = 400


class _Curve(NamedTuple):
    """One line of a figure: the mean of `metric` over `runs`."""

    name: str
    color: str
    runs: list[Run]
    metric: str


class _ScoreRow(NamedTuple):
    """One row of the score figure: a variant at its selected group."""

    variant: Variant
    color: str
    group: Group


def plot_headline(comparison: Comparison) -> Figure | None:
    """Plots the variants' scores beside their curves, or only the curves if there is one variant."""
    if len(_list_score_rows(comparison)) < 2:
        return plot_curves(comparison)
    figure = Figure((FIGURE_WIDTH, _FIGURE_HEIGHT))
    grid = figure.add_gridspec(1, 2, width_ratios=[3, 2], wspace=0.03)
    score_axes = figure.add_subfigure(grid[0, 0]).subplots()
    curve_axes = figure.add_subfigure(grid[0, 1]).subplots()
    _draw_scores(score_axes, comparison)
    curves = _select_curves(comparison)
    _draw_curves(curve_axes, curves, "tokens" if _has_token_counts(curves) else "step")
    add_legend(figure, [(curve.name, curve.color) for curve in curves])
    return figure


def plot_scores(comparison: Comparison) -> Figure | None:
    """Plots each variant's score with its interval and its seeds."""
    row_count = len(_list_score_rows(comparison))
    if row_count < 2:
        return None
    figure = Figure((FIGURE_WIDTH, 1.0 + 0.27 * row_count))
    _draw_scores(figure.subplots(), comparison)
    return figure


def plot_curves(comparison: Comparison) -> Figure | None:
    """Plots the learning curves against steps, and against tokens and time where those were recorded."""
    curves = _select_curves(comparison)
    if not curves:
        return None
    curves_by_unit = {"step": curves}
    if _has_token_counts(curves):
        curves_by_unit["tokens"] = curves
    if timed_curves := [curve for curve in curves if all(run.seconds_by_step for run in curve.runs)]:
        curves_by_unit["training seconds"] = timed_curves
    figure = Figure((FIGURE_WIDTH, _FIGURE_HEIGHT))
    panels = figure.subplots(1, len(curves_by_unit), sharey=True, squeeze=False)[0]
    # The first panel is drawn last, so that it sets the shared y limits.
    for axes, unit in reversed(list(zip(panels, curves_by_unit, strict=True))):
        _draw_curves(axes, curves_by_unit[unit], unit)
        axes.label_outer()
    add_legend(figure, [(curve.name, curve.color) for curve in curves])
    return figure


def plot_rate_sensitivity(comparison: Comparison) -> Figure | None:
    """Plots the best finished group at each rate, below a strip that marks the rates that diverged."""
    metric = comparison.metric
    variant_colors = {
        variant: color for variant, color in _assign_colors(comparison).items() if _count_ended_rates(variant) > 1
    }
    if not variant_colors:
        return None
    diverged_rates = {}
    for variant in variant_colors:
        if rates := {run.rate for run in variant.runs if run.rate and _has_diverged(run, metric)}:
            diverged_rates[variant] = sorted(rates)
    strip_height = 0.19 * len(diverged_rates) + 0.1
    figure = Figure((FIGURE_WIDTH, 4.2 + strip_height))
    if diverged_rates:
        strip_axes, axes = figure.subplots(2, sharex=True, height_ratios=[strip_height, 3.4])
        _draw_diverged_rates(strip_axes, diverged_rates, variant_colors)
    else:
        axes = figure.subplots()

    all_means: list[float] = []
    selected_means = []
    for variant, color in variant_colors.items():
        scores_by_rate = _collect_scores_by_rate(variant, metric)
        means = {rate: float(np.mean(scores)) for rate, scores in scores_by_rate.items()}
        lows = [min(scores) for scores in scores_by_rate.values()]
        highs = [max(scores) for scores in scores_by_rate.values()]
        axes.plot(list(means), list(means.values()), "o-", color=color, markersize=4)
        axes.fill_between(list(means), lows, highs, color=color, alpha=0.15, linewidth=0)
        if variant.best and variant.best.rate:
            selected_means.append(means[variant.best.rate])
            axes.plot(variant.best.rate, selected_means[-1], "o", color=color, markersize=11, fillstyle="none")
        all_means += means.values()
    limit_to_inliers(axes, all_means, selected_means)
    use_log_x_axis(axes)
    axes.set(xlabel="peak learning rate", ylabel=sanitize_text(metric))
    add_legend(figure, [(variant.name, color) for variant, color in variant_colors.items()])
    return figure


def _count_ended_rates(variant: Variant) -> int:
    """Counts the rates at which a group has finished or diverged."""
    rates = set()
    for group in variant.groups:
        if group.rate and (group.is_finished or any(_has_diverged(run, group.metric) for run in group.runs)):
            rates.add(group.rate)
    return len(rates)


def _has_diverged(run: Run, metric: str) -> bool:
    """A run outside a sweep has no status "diverged", but ends on a loss that is not finite."""
    if run.status in ("done", "unfinished"):
        return any(math.isnan(run.values.get(name, 0)) for name in (metric, TRAIN_LOSS))
    return run.status == "diverged"


def _collect_scores_by_rate(variant: Variant, metric: str) -> dict[float, list[float]]:
    """Returns the seeds' scores in the best finished group at each rate."""
    finished_groups = [group for group in variant.groups if group.is_finished and group.rate]
    best_groups = [min(groups, key=compute_rank_key) for groups in group_by(finished_groups, lambda group: group.rate)]
    if not best_groups:
        return {}
    # The selected rate often has more seeds than the others, and their noise would distort the line.
    shared_seeds = set.intersection(*(group.seeds for group in best_groups))
    scores_by_rate = {}
    for group in best_groups:
        scores = group.get_scores_by_seed(metric)
        scores_by_rate[group.rate or 0.0] = [scores[seed] for seed in shared_seeds or group.seeds]
    return scores_by_rate


def _draw_diverged_rates(axes: Axes, rates: dict[Variant, list[float]], variant_colors: dict[Variant, str]) -> None:
    for row, (variant, variant_rates) in enumerate(rates.items()):
        axes.plot(variant_rates, [row] * len(variant_rates), "x", color=variant_colors[variant], markeredgewidth=2)
    axes.set_yticks(range(len(rates)), [sanitize_text(variant.name, 24) for variant in rates], fontsize=8)
    axes.set(ylim=(len(rates) - 0.4, -0.6), title="× diverged")
    axes.tick_params(which="both", length=0)


def plot_state_bytes(comparison: Comparison) -> Figure | None:
    """Plots each variant's score against the optimizer's bytes per parameter, on a logarithmic axis."""

    def compute_bytes_per_parameter(group: Group) -> float:
        parameter_count = group.estimate_score("parameters").mean or math.nan
        return group.estimate_score("state_bytes").mean / parameter_count

    figure = _plot_scores_by_cost(comparison, compute_bytes_per_parameter, "optimizer state, bytes per parameter")
    if figure is None:
        return None
    axes = figure.axes[0]
    sizes = np.array([label.xy[0] for label in axes.texts])  # type: ignore[attr-defined]
    min_decade = 10 ** math.floor(math.log10(sizes[sizes > 0].min(initial=1)))
    axes.set_xscale("symlog", linthresh=min_decade, linscale=0.3)  # Plain SGD has no state at all.
    axes.set_xlim(min_decade if sizes.all() else 0, 3 * sizes.max(initial=min_decade))
    axes.xaxis.set_major_formatter("{x:g}")
    separate_labels(axes)
    return figure


def plot_peak_bytes(comparison: Comparison) -> Figure | None:
    """Plots each variant's score against the peak memory of its step."""
    figure = _plot_scores_by_cost(
        comparison, lambda group: group.estimate_score("peak_bytes").mean, "peak memory of a step, per device"
    )
    if figure is None:
        return None
    axes = figure.axes[0]
    axes.xaxis.set_major_formatter(lambda value, _: format_bytes(value) if value >= 0 else "")
    axes.set_xlim(0, 1.15 * axes.get_xlim()[1])
    separate_labels(axes)
    return figure


def _plot_scores_by_cost(comparison: Comparison, get_cost: Callable[[Group], float], x_label: str) -> Figure | None:
    """Plots a labelled point for each variant. An outlier is an arrow at the edge of the axis."""
    points = []
    for variant in comparison.variants:
        if variant.best and variant.leader is comparison.variants[0] and math.isfinite(cost := get_cost(variant.best)):
            points.append((variant, cost, variant.best.estimate_score(comparison.reported_metric).mean))
    points = points[:_MAX_LABELLED_POINTS]
    if len(points) < 2:
        return None
    figure = Figure((0.75 * FIGURE_WIDTH, _FIGURE_HEIGHT))
    axes = figure.subplots()
    _, costs, scores = zip(*points, strict=True)
    axes.update_datalim(np.transpose([costs, scores]))
    axes.autoscale()
    limit_to_inliers(axes, scores, scores[:1])
    variant_colors = _assign_colors(comparison)
    for variant, cost, score in points:
        color = variant_colors.get(variant, COLORS[-1])
        position, marker = clip_to_axis(score, axes.get_ylim(), arrows="v^")
        axes.plot(cost, position, marker, color=color, clip_on=False)
        label = sanitize_text(variant.name, 30)
        if position != score:
            label += f" ({format_number(score)})"
        axes.annotate(label, (cost, position), (6, 0), textcoords="offset points", va="center", color=color)
    axes.set(xlabel=x_label, ylabel=sanitize_text(comparison.reported_metric))
    return figure


def plot_sketch_ratios(comparison: Comparison) -> Figure | None:
    """Plots a heat map by weight and layer for each of the best variants that tracked its sketches."""
    heat_maps: dict[str, _SketchRatios] = {}
    for variant in comparison.variants:
        if len(heat_maps) < _MAX_HEAT_MAPS and (ratios := _find_best_sketch_ratios(variant)):
            heat_maps[variant.name] = ratios
    if not heat_maps:
        return None
    cells = [(ratio, weight, layer) for ratios in heat_maps.values() for (weight, layer), ratio in ratios.items()]
    cells.sort(key=lambda cell: -cell[0])
    worst_weights = list(dict.fromkeys(weight for _, weight, _ in cells))
    weights = sorted(worst_weights[:_MAX_HEAT_MAP_ROWS])
    layers = sorted({layer for _, _, layer in cells})
    max_ratio = max(cells[0][0], 2)
    norm = colors.LogNorm(1, max_ratio)

    figure = Figure((FIGURE_WIDTH, 1.1 + 0.27 * max(len(weights), 4)))
    panels = figure.subplots(1, len(heat_maps), sharey=True, squeeze=False)[0]
    for axes, (name, ratios) in zip(panels, heat_maps.items(), strict=True):
        grid = np.array([[ratios.get((weight, layer), np.nan) for layer in layers] for weight in weights])
        image = _draw_heat_map(axes, grid, layers, norm, total_columns=len(layers) * len(heat_maps))
        axes.set(title=sanitize_text(name, 90 // len(heat_maps)), xlabel="layer")
    panels[0].set_yticks(range(len(weights)), [sanitize_text(weight, 40) for weight in weights])
    colorbar = figure.colorbar(image, ax=panels, label="estimate / exact", format="{x:g}×", pad=0.02)
    colorbar.ax.yaxis.set_minor_formatter(ticker.NullFormatter())
    whole_ticks = np.round(np.geomspace(1, max_ratio, 5) - 0.499)
    colorbar.set_ticks(np.unique(whole_ticks).tolist())
    return figure


def _find_best_sketch_ratios(variant: Variant) -> _SketchRatios:
    for group in sorted(variant.groups, key=lambda group: (group is not variant.best, compute_rank_key(group))):
        if ratios := compute_sketch_ratios(group):
            return ratios
    return {}


def compute_sketch_ratios(group: Group) -> _SketchRatios:
    """Returns the last ratio of estimate to exact value for each weight and layer, as a geometric mean over seeds."""
    log_ratios = defaultdict(list)
    for run in group.runs:
        for name, ratio in run.values.items():
            if not name.startswith("sketch/") or not ratio > 0:
                continue
            path = name.removeprefix("sketch/")
            weight, _, layer = path.rpartition("/")
            if weight and layer.isdecimal():
                log_ratios[weight, int(layer)].append(math.log(ratio))
            else:
                log_ratios[path, -1].append(math.log(ratio))
    return {cell: math.exp(sum(values) / len(values)) for cell, values in log_ratios.items()}


def _draw_heat_map(
    axes: Axes, grid: np.ndarray, layers: Sequence[int], norm: colors.LogNorm, total_columns: int
) -> AxesImage:
    """Draws one panel. `total_columns` counts all panels, and decides how much text fits."""
    image = axes.imshow(grid, cmap="YlOrRd", norm=norm, aspect="auto", interpolation="none")
    ticks = range(0, len(layers), total_columns // 30 + 1)
    axes.set_xticks(ticks, ["all" if layers[tick] < 0 else str(layers[tick]) for tick in ticks])
    axes.grid(False)
    if total_columns <= _MAX_ANNOTATED_COLUMNS:
        for row, column in np.argwhere(np.isfinite(grid)).tolist():
            ratio = grid[row, column]
            color = "white" if norm(ratio) > 0.65 else "black"
            text = f"{ratio:.1f}" if ratio < 100 else f"{ratio:.0f}"
            axes.text(column, row, text, ha="center", va="center", color=color, fontsize=8, in_layout=False)
    return image


def _assign_colors(comparison: Comparison) -> dict[Variant, str]:
    """Returns a color for as many of the best variants as there are colors."""
    return dict(zip(comparison.variants, COLORS, strict=False))


def _select_curves(comparison: Comparison) -> list[_Curve]:
    """Returns the best variants at their selected groups, or the groups of one variant, or both losses of one group."""
    variants = comparison.variants

    def count_points(group: Group) -> int:
        return sum(len(run.curves.get(name, ())) for run in group.runs for name in (comparison.metric, TRAIN_LOSS))

    if len(variants) > 1:
        named_groups = [
            (variant.name, variant.best or max(variant.groups, key=count_points)) for variant in variants[: len(COLORS)]
        ]
    else:
        groups = sorted(variants[0].groups, key=compute_rank_key)
        named_groups = [(f"{variants[0].name} {group.name}", group) for group in groups]
    runs = [run for _, group in named_groups for run in group.runs]
    logged_names = {name for run in runs for name, points in run.curves.items() if points}
    metric = next((name for name in (comparison.metric, EVAL_LOSS) if name in logged_names), TRAIN_LOSS)

    if len(named_groups) == 1 and metric == EVAL_LOSS:
        curves = [_Curve(metric, COLORS[0], runs, metric), _Curve(TRAIN_LOSS, GRAY, runs, TRAIN_LOSS)]
    else:
        colored_groups = zip(named_groups, COLORS, strict=False)
        curves = [_Curve(name, color, group.runs, metric) for (name, group), color in colored_groups]
    curves = [curve._replace(runs=[run for run in curve.runs if run.curves.get(curve.metric)]) for curve in curves]
    return [curve for curve in curves if curve.runs]


def _has_token_counts(curves: Sequence[_Curve]) -> bool:
    return bool(curves) and all(run.tokens_by_step for curve in curves for run in curve.runs)


def _align_runs(curve: _Curve) -> tuple[np.ndarray, np.ndarray]:
    """Returns the steps that every run has reached, and a row of values for each run. This avoids survivor bias."""
    histories = [np.array(sorted(run.curves[curve.metric].items()), float).T for run in curve.runs]
    steps = min((run_steps for run_steps, _ in histories), key=lambda run_steps: run_steps[-1])
    stride = len(steps) // _MAX_CURVE_POINTS + 1
    steps = steps[::-stride][::-1]  # Keeps the last step.
    return steps, np.array([np.interp(steps, run_steps, values, left=np.nan) for run_steps, values in histories])


def _draw_curves(axes: Axes, curves: Sequence[_Curve], x_unit: str) -> None:
    late_means = []
    final_means = []
    for index, curve in enumerate(curves):
        x, values = _align_runs(curve)
        if x_unit != "step":
            totals = [run.tokens_by_step if x_unit == "tokens" else run.seconds_by_step for run in curve.runs]
            x = np.mean([interpolate_total(run_totals, x) for run_totals in totals], axis=0)
        means = values.mean(axis=0)
        marker = "o" if len(x) <= 12 else ""
        axes.plot(x, means, color=curve.color, marker=marker, markersize=3, linewidth=1.6, zorder=20 - index)
        axes.fill_between(x, values.min(axis=0), values.max(axis=0), color=curve.color, alpha=0.18, linewidth=0)
        late_means += means[len(means) // 8 :].tolist()
        final_means.append(means[-1])
    limit_to_inliers(axes, late_means, final_means[:1])
    axes.set_xlabel(x_unit)
    if curves:
        axes.set_ylabel(sanitize_text(curves[0].metric))
    axes.set_xlim(left=0)
    if x_unit == "tokens":
        axes.xaxis.set_major_formatter(ticker.EngFormatter(sep=""))


def _list_score_rows(comparison: Comparison) -> list[_ScoreRow]:
    """Lists the best variants that are comparable with the first."""
    return [
        _ScoreRow(variant, color, variant.best)
        for variant, color in _assign_colors(comparison).items()
        if variant.best and variant.leader is comparison.variants[0]
    ]


def _draw_scores(axes: Axes, comparison: Comparison) -> None:
    """Draws a row for each variant, with its figures on the right. An outlier is an arrow at the edge of the axis."""
    rows = _list_score_rows(comparison)
    metric = comparison.reported_metric
    estimates = [row.group.estimate_score(metric) for row in rows]
    seed_scores = [list(row.group.get_scores_by_seed(metric).values()) for row in rows]
    visible_values = list(itertools.chain(*seed_scores))
    for mean, half_width, seed_count in estimates:
        if seed_count > 2:  # The interval of two seeds is 13 times their distance, so it may exceed the axis.
            visible_values += [mean - half_width, mean + half_width]
    limit_to_inliers(axes, visible_values, seed_scores[0], "xlim")
    for index, row in enumerate(rows):
        mean, half_width, _ = estimates[index]
        axes.hlines(index, mean - half_width, mean + half_width, color=row.color, linewidth=5, alpha=0.3)
        axes.plot(seed_scores[index], [index] * len(seed_scores[index]), "|", color=row.color, markersize=7)
        position, marker = clip_to_axis(mean, axes.get_xlim(), arrows="<>")
        axes.plot(position, index, marker, color=row.color, clip_on=False)
    columns = {
        "mean": [format_number(estimate.mean) for estimate in estimates],
        "paired Δ": [format_difference(row.variant) for row in rows],
        "state": [format_bytes(row.group.estimate_score("state_bytes").mean) for row in rows],
    }
    _draw_text_columns(axes, columns)
    axes.set_yticks(range(len(rows)), [sanitize_text(row.variant.name, 50) for row in rows])
    direction = "lower" if get_metric_sign(comparison.metric) > 0 else "higher"
    axes.set_xlabel(f"{sanitize_text(metric)} ({direction} is better), with 95% intervals")
    axes.set_ylim(len(rows) - 0.4, -1.3)
    axes.tick_params(axis="y", length=0)


def _draw_text_columns(axes: Axes, columns: dict[str, list[str]]) -> None:
    """Writes a table to the right of `axes`, with its titles at y = -1 and its rows from y = 0."""
    offset_points = 6.0
    for title, cells in columns.items():
        offset_points += 5.4 * max(map(len, [title, *cells])) + 10
        for y, cell in enumerate([title, *cells], start=-1):
            axes.annotate(
                cell,
                (1, y),
                (offset_points, 0),
                xycoords=("axes fraction", "data"),
                textcoords="offset points",
                ha="right",
                va="center",
                size=8.5,
                weight="bold" if y < 0 else "normal",
            )
