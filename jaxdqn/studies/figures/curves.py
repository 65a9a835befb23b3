"""Learning curves: one figure for a single game, or a grid with a panel for each game."""

import math

import numpy as np
import scipy.stats
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from jaxdqn.storage.study_schema import Curve, RunId
from jaxdqn.studies import measures
from jaxdqn.studies.figures import style
from jaxdqn.studies.figures.style import METRIC_LABELS, Colors
from jaxdqn.studies.findings import format_measure_name
from jaxdqn.studies.measures import Series
from jaxdqn.studies.statistics import ERROR_RATE
from jaxdqn.studies.summary import Analysis

_MAX_POINTS = 200
_MAX_GAMES_WITH_SEEDS = 10  # Larger grids omit the line of each seed.
_FIGURE_WIDTH = 10.0  # Inches.


def draw_single_game(analysis: Analysis, show_wall_time: bool) -> Figure:
    """Draws score and episode length, and below them each arm's difference from the baseline."""
    (game,) = analysis.games
    colors, score = style.assign_colors(game.arms), analysis.record.score_metric
    x_metrics = ["step", "wall_s"] if show_wall_time else ["step"]
    is_compared = len(game.arms) > 1 and game.get_values(game.primary, game.arms[0])
    heights = [3.4 * len(x_metrics), *([0.7 + 0.3 * len(colors)] if is_compared else [])]
    figure = Figure(figsize=(_FIGURE_WIDTH, sum(heights) + 0.3), layout="constrained")
    panels = figure.subfigures(len(heights), height_ratios=heights, squeeze=False)[:, 0]
    length = measures.get_sibling_metric(score, "length")
    # The reward per step needs no finished episode, so a short run can have no lengths.
    has_lengths = all(
        any(length in row for row in curve.rows)
        for curve in analysis.curves.values()
        if curve.is_finished
    )
    y_metrics, widths = ([score, length], [3, 2]) if has_lengths else ([score], [1])
    grid = panels[0].subplots(len(x_metrics), len(y_metrics), width_ratios=widths, squeeze=False)
    for row, x_metric in zip(grid, x_metrics, strict=True):
        for axes, metric in zip(row, y_metrics, strict=True):
            _draw_arms(axes, analysis.curves, metric, x_metric, colors, show_seeds=True)
            axes.set(xlabel=METRIC_LABELS[x_metric], ylabel=METRIC_LABELS[metric])
            style.format_step_axis(axes)
    if is_compared:
        _draw_differences(panels[1].subplots(), analysis, colors)
    style.add_legend(figure, colors)
    return figure


def draw_game_grid(analysis: Analysis, metric: str, x_metric: str = "step") -> Figure:
    """Draws `metric` against `x_metric` in a panel for each game."""
    colors, game_count = style.assign_colors(analysis.record.arms), len(analysis.games)
    column_count = min(game_count, 3 if game_count <= 9 else 5)
    row_count = math.ceil(game_count / column_count)
    legend_rows = math.ceil(len(colors) / style.count_legend_columns(_FIGURE_WIDTH, colors))
    top, bottom = 0.45 + 0.2 * legend_rows, 0.6
    height = row_count * min(2.8, 8 / column_count) + top + bottom
    figure = Figure(figsize=(_FIGURE_WIDTH, height))
    # Fixed margins, because a layout engine takes several seconds for 57 panels.
    margins = {"left": 0.085, "right": 0.98, "top": 1 - top / height, "bottom": bottom / height}
    grid = figure.add_gridspec(row_count, column_count, wspace=0.33, hspace=0.45, **margins)
    for index, game in enumerate(analysis.games):
        axes = figure.add_subplot(grid[index])
        curves = {run: curve for run, curve in analysis.curves.items() if run.game == game.name}
        _draw_arms(axes, curves, metric, x_metric, colors, game_count <= _MAX_GAMES_WITH_SEEDS)
        axes.set_title(game.name, fontsize=10, y=1)
        axes.tick_params(labelsize=8)
        axes.yaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]))
        if max(map(abs, axes.get_ylim())) >= 1000:
            axes.yaxis.set_major_formatter(EngFormatter(sep=""))
        style.format_step_axis(axes, tick_count=3)
    figure.supxlabel(METRIC_LABELS[x_metric], y=0.1 / height)
    figure.supylabel(METRIC_LABELS[metric], x=0.005)
    style.add_legend(figure, colors, "upper center")
    return figure


def _draw_arms(
    axes: Axes,
    curves: dict[RunId, Curve],
    metric: str,
    x_metric: str,
    colors: Colors,
    show_seeds: bool,
) -> None:
    for arm, color in colors.items():
        own_curves = [curve for run, curve in curves.items() if run.name == arm]
        for curve in own_curves if show_seeds else []:
            series = measures.get_series(curve, metric, x_metric)
            axes.plot(*series, color=color, linewidth=0.6, alpha=0.35)
        # A seed that has just started would shorten the mean.
        finished = [curve for curve in own_curves if curve.is_finished]
        seeds = [measures.get_series(curve, metric, x_metric) for curve in finished or own_curves]
        _draw_mean(axes, [series for series in seeds if finished or len(series.x)], color)
    # A band of two or three seeds can be several times the range of the data.
    values = [row[metric] for curve in curves.values() for row in curve.rows if metric in row]
    if values and (padding := 0.2 * np.ptp(values)):
        low, high = axes.get_ylim()
        axes.set_ylim(max(low, min(values) - padding), min(high, max(values) + padding))


def _draw_mean(axes: Axes, seeds: list[Series], color: str) -> None:
    """Draws the mean with Student's interval, over the range in which every seed has values."""
    if not seeds or not all(len(series.x) for series in seeds):
        return
    first, last = max(series.x[0] for series in seeds), min(series.x[-1] for series in seeds)
    x = np.unique(np.concatenate([series.x for series in seeds]))
    x = x[(first <= x) & (x <= last)]
    if len(x) > _MAX_POINTS:
        x = np.linspace(first, last, _MAX_POINTS)
    if not len(x):
        return
    values = np.array([np.interp(x, *series) for series in seeds])
    means, radii = values.mean(axis=0), np.zeros(len(x))
    if len(seeds) > 1:
        standard_errors = values.std(axis=0, ddof=1) / np.sqrt(len(seeds))
        radii = scipy.stats.t.isf(ERROR_RATE / 2, len(seeds) - 1) * standard_errors
    style.draw_band(axes, x, means, list(zip(means - radii, means + radii, strict=True)), color)


def _draw_differences(axes: Axes, analysis: Analysis, colors: Colors) -> None:
    (game,), primary = analysis.summary["games"].values(), analysis.summary["primary"]
    results = {arm: result["measures"][primary] for arm, result in game["arms"].items()}
    axes.axvline(0, color="grey", linewidth=0.8)
    for row, (arm, result) in enumerate(results.items()):
        seeds = np.subtract(result["values"], results[game["baseline"]]["mean"])
        axes.plot(seeds, np.full(len(seeds), row), "o", color=colors[arm], alpha=0.45)
        if interval := result.get("difference_interval"):
            style.draw_interval(axes, row, result["difference"], interval, colors[arm])
    style.label_rows(axes, list(results))
    axes.set_xlabel(
        f"Difference in {format_measure_name(primary)} from {game['baseline']}: "
        f"each seed, and the mean with its {1 - ERROR_RATE:.0%} interval"
    )
