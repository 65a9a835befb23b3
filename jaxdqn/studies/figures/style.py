"""The colours, labels and drawing primitives that the figures share."""

from collections.abc import Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.legend import Legend
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator

from jaxdqn.studies.statistics import Interval

RC_PARAMS: dict[Any, Any] = {
    "text.parse_math": False,  # Names are text, not TeX.
    "pdf.fonttype": 42,  # Publishers refuse Type 3 fonts.
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.alpha": 0.25,
}
METRIC_LABELS = {
    "step": "Agent steps",
    "wall_s": "Wall time (s)",
    "eval/return": "Evaluation return",
    "eval/length": "Episode length",
    "train/return_100": "Return, last 100 training episodes",
    "train/reward_per_step": "Training reward per step",
    "train/length": "Episode length",
}

type Colors = dict[str, Any]


def assign_colors(arms: Sequence[str]) -> Colors:
    if len(arms) <= 10:
        return {arm: f"C{index}" for index, arm in enumerate(arms)}
    return dict(zip(arms, matplotlib.colormaps["turbo"](np.linspace(0, 1, len(arms))), strict=True))


def count_legend_columns(figure_width: float, colors: Colors) -> int:
    """Returns how many arms fit in one row of a legend that is `figure_width` inches wide."""
    return max(1, min(len(colors), int(figure_width / (0.8 + 0.075 * max(map(len, colors))))))


def add_legend(figure: Figure, colors: Colors, location: Any = "outside upper center") -> Legend:
    handles = [Line2D([], [], color=color, linewidth=2) for color in colors.values()]
    column_count = count_legend_columns(figure.get_figwidth(), colors)
    return figure.legend(handles, colors, loc=location, ncols=column_count, frameon=False)


def format_step_axis(axes: Axes, tick_count: int = 6) -> None:
    axes.set_xlim(0, None)
    axes.xaxis.set_major_locator(MaxNLocator(tick_count, steps=[1, 2, 5, 10]))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))


def draw_band(
    axes: Axes, x: np.ndarray, y: Any, intervals: Sequence[Interval | None], color: Any
) -> None:
    """Draws a line through `x` and `y`, with a band through the intervals that exist."""
    bounds = [interval or (value, value) for value, interval in zip(y, intervals, strict=True)]
    low, high = np.transpose(bounds)
    if len(x) == 1:  # A band of one point has no width.
        axes.vlines(x, low, high, color=color, alpha=0.3, linewidth=5)
    else:
        axes.fill_between(x, low, high, color=color, alpha=0.12, linewidth=0)
    axes.plot(x, y, color=color, linewidth=1.6, marker="o" if len(x) == 1 else "")


def draw_interval(
    axes: Axes, row: int, value: float, interval: Interval | None, color: Any
) -> None:
    """Draws a point estimate and its horizontal interval at height `row`."""
    ticks = [interval[0], value, interval[1]] if interval else [value]
    axes.plot(ticks, [row] * len(ticks), marker="|", markersize=10, color=color, linewidth=2)


def label_rows(axes: Axes, names: Sequence[str]) -> None:
    axes.set_yticks(range(len(names)), names)
    axes.set_ylim(len(names) - 0.5, -0.5)
