"""The transfer matrix: a heat map of each source game's effect in each target game."""

from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch, Rectangle

from jaxdqn.studies import measures, statistics
from jaxdqn.studies.comparisons import GameResults
from jaxdqn.studies.figures.style import METRIC_LABELS
from jaxdqn.studies.findings import format_estimate, format_measure_name
from jaxdqn.studies.summary import Analysis

_MAX_ANNOTATED_GAMES = 7
_UNDECIDED_STYLE: dict[str, Any] = {"hatch": "///", "fill": False, "edgecolor": "#00000030"}


def draw_matrix(analysis: Analysis) -> Figure:
    """Draws one heat map for each arm that the study expanded over `source_games`."""
    arms_by_matrix: dict[str, dict[str, str]] = {}
    for arm, (name, source_game) in analysis.record.matrix_rows.items():
        arms_by_matrix.setdefault(name, {})[source_game] = arm
    game_count, row_count = len(analysis.games), len(analysis.record.matrix_rows)
    cell_width, cell_height = (1.75, 0.95) if game_count <= _MAX_ANNOTATED_GAMES else (0.25, 0.25)
    size = (
        max(6, 2.6 + cell_width * game_count),
        1.7 * len(arms_by_matrix) + cell_height * row_count,
    )
    figure = Figure(figsize=size, layout="constrained")
    grid = figure.subplots(len(arms_by_matrix), squeeze=False)[:, 0]
    primary, baseline = analysis.summary["primary"], analysis.summary["baseline"]
    title = f"Difference in {format_measure_name(primary)} from {baseline}"
    if primary in measures.SCORE_MEASURES:
        title += f"\n{METRIC_LABELS[analysis.summary['score']]}"
    for axes, (name, arms) in zip(grid, arms_by_matrix.items(), strict=True):
        _draw_heat_map(axes, analysis, arms)
        axes.set_title(f"{name}: {title}" if len(arms_by_matrix) > 1 else title)
    key = Patch(label="Undecided", **_UNDECIDED_STYLE)
    figure.legend(handles=[key], loc="outside lower right", frameon=False)
    return figure


def _draw_heat_map(axes: Axes, analysis: Analysis, arms: dict[str, str]) -> None:
    games, primary = analysis.games, analysis.games[0].primary
    is_normalized = primary.name in measures.SCORE_MEASURES and all(g.reference for g in games)
    is_annotated = len(games) <= _MAX_ANNOTATED_GAMES
    results = {}
    effects = np.full((len(arms), len(games)), np.nan)
    for row, arm in enumerate(arms.values()):
        for column, game in enumerate(games):
            arm_results = analysis.summary["games"][game.name]["arms"].get(arm, {})
            results[row, column] = result = arm_results.get("measures", {}).get(primary.name, {})
            if result.get("difference") is not None:
                effects[row, column] = result["difference"] / _get_scale(game, is_normalized)

    limit = np.abs(np.nan_to_num(effects)).max() or 1
    # The darkest colours are left out, so that black text is legible in every cell.
    colors = matplotlib.colormaps["RdBu"](np.linspace(0.2, 0.8, 255))
    colormap = matplotlib.colors.ListedColormap(
        colors[::-1] if primary.labels[0] == "worse" else colors
    )
    image = axes.imshow(effects, cmap=colormap, vmin=-limit, vmax=limit, aspect="auto")
    for (row, column), result in results.items():
        verdict = result.get("verdict", "")
        is_decided = verdict in primary.labels or verdict.startswith(statistics.EQUIVALENT)
        if not is_decided:
            axes.add_patch(Rectangle((column - 0.5, row - 0.5), 1, 1, **_UNDECIDED_STYLE))
        if is_annotated:
            text = format_estimate(result.get("difference"), result.get("difference_interval"), "+")
            lines = [*text.replace(" [", "\n[").splitlines(), verdict]
            if verdict == statistics.UNDECIDED:
                lines.pop()
            weight = "bold" if is_decided else "normal"
            axes.text(column, row, "\n".join(lines), ha="center", va="center", weight=weight)
    names = [game.name for game in games]
    axes.set_xticks(range(len(games)), names, rotation=0 if is_annotated else 90)
    axes.set_yticks(range(len(arms)), list(arms))
    axes.set(xlabel="Target game", ylabel="Source game")
    axes.grid(False)
    axes.spines[:].set_visible(False)
    unit = "Human-normalised" if is_normalized else "In standard deviations of the game's runs"
    axes.figure.colorbar(image, ax=axes, label=unit)


def _get_scale(game: GameResults, is_normalized: bool) -> float:
    """Returns the unit in which the colours of different games are comparable."""
    if is_normalized and game.reference:
        return game.reference.human - game.reference.random
    return float(np.std(list(game.primary.values.values()))) or 1
