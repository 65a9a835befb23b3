"""Figures over all games: the IQM curve, performance profiles and interval estimates."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from jaxdqn.studies import aggregates
from jaxdqn.studies.comparisons import Suite
from jaxdqn.studies.figures import style
from jaxdqn.studies.figures.style import Colors
from jaxdqn.studies.summary import Analysis

_CURVE_POINT_COUNT = 16
_PROFILE_POINT_COUNT = 50
_TITLES = {"iqm": "IQM", "median": "Median", "mean": "Mean", "optimality_gap": "Optimality gap"}


def draw_aggregates(analysis: Analysis) -> Figure:
    """Draws the aggregates of human-normalised scores. `analysis.suite` must be normalised."""
    suite = analysis.suite
    colors = {
        arm: color
        for arm, color in style.assign_colors(analysis.record.arms).items()
        if arm in suite.arms
    }
    heights = [3.4, 0.9 + 0.25 * len(colors)]
    figure = Figure(figsize=(10, sum(heights) + 0.3), layout="constrained")
    upper, lower = figure.subfigures(2, height_ratios=heights, squeeze=False)[:, 0]
    curve_axes, profile_axes = upper.subplots(1, 2)
    _draw_iqm_curves(curve_axes, suite, colors)
    _draw_profiles(profile_axes, suite, colors)
    for axes, (name, title) in zip(lower.subplots(1, 4, sharey=True), _TITLES.items(), strict=True):
        for row, (arm, result) in enumerate(analysis.summary["aggregate"].items()):
            style.draw_interval(axes, row, result[name], result[f"{name}_interval"], colors[arm])
        axes.set_title(title, fontsize=10)
        axes.locator_params(axis="x", nbins=4)
        style.label_rows(axes, suite.arms)
    lower.supxlabel(f"Final human-normalised score in {len(suite.games)} games", fontsize=9)
    style.add_legend(figure, colors)
    return figure


def _draw_iqm_curves(axes: Axes, suite: Suite, colors: Colors) -> None:
    steps_by_game = [next(iter(game.scores.values())).x for game in suite.games]
    last = min(steps[-1] for steps in steps_by_game)
    first = min(last, max(steps[0] for steps in steps_by_game))
    point_count = min(_CURVE_POINT_COUNT, *map(len, steps_by_game))
    steps = np.unique(np.linspace(last, first, point_count))
    scores = [{run: np.interp(steps, *s) for run, s in game.scores.items()} for game in suite.games]
    for arm, color in colors.items():
        matrices = suite.stack_values(arm, list(scores))
        results = [suite.bootstrap(aggregates.compute_iqm, arm, matrix) for matrix in matrices]
        values = [result.estimate.value for result in results]
        style.draw_band(axes, steps, values, [result.get_interval() for result in results], color)
    axes.set(xlabel=style.METRIC_LABELS["step"], ylabel="IQM of human-normalised score")
    style.format_step_axis(axes)


def _draw_profiles(axes: Axes, suite: Suite, colors: Colors) -> None:
    matrices = {arm: suite.get_matrix(arm, "final") for arm in colors}
    # A few games have scores hundreds of times a human's.
    low, high = np.quantile(np.concatenate(list(matrices.values())), [0.02, 0.95])
    thresholds = np.linspace(min(0, low), high, _PROFILE_POINT_COUNT)
    for arm, matrix in matrices.items():
        profile = aggregates.estimate_performance_profile(matrix, thresholds)
        intervals = [estimate.get_interval() for estimate in profile]
        style.draw_band(axes, thresholds, [x.value for x in profile], intervals, colors[arm])
    axes.set(xlabel="Final human-normalised score", ylabel="Fraction of runs above", ylim=(0, 1.02))
