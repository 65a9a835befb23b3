"""Writes the report of a run, a directory of runs or a study, finished or not."""

import base64
import csv
import io
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import jinja2
import matplotlib
from matplotlib.figure import Figure

from jaxdqn.errors import UserError
from jaxdqn.storage import paths
from jaxdqn.storage.study_schema import CURVE_COLUMNS
from jaxdqn.studies import findings, measures, statistics
from jaxdqn.studies.collection import Collection
from jaxdqn.studies.figures import aggregate, curves, matrix, style
from jaxdqn.studies.summary import Analysis, analyze_runs, flatten_summary

SUMMARY_FILE, PAGE_FILE = "summary.json", "report.html"
_FIGURE_NAMES = ("matrix", "aggregate", "curves", "lengths", "wall_time")
_ALL_FILES = {SUMMARY_FILE, PAGE_FILE, "curves.csv", "scores.csv"} | {
    f"{name}.{suffix}" for name in _FIGURE_NAMES for suffix in ("png", "pdf")
}
# What a report consisted of before summary.json listed its files.
_UNLISTED_FILES = (SUMMARY_FILE, PAGE_FILE, "curves.csv", "curves.png", "curves.pdf")


def write_report(
    collection: Collection, output_directory: Path, show_wall_time: bool = False
) -> list[str]:
    """Writes the page, the summary, the tables and the figures, and returns the findings.

    Raises:
        UserError: A file that no earlier report wrote would be overwritten.
    """
    earlier_files = check_output_directory(output_directory)
    analysis = analyze_runs(collection)
    sentences = findings.format_findings(analysis)
    files = {
        "curves.csv": _format_csv(["arm", "seed", *CURVE_COLUMNS, "game"], _list_rows(analysis)),
        "scores.csv": _format_csv(
            ["arm", "game", "seed", "score", "normalized_score"], _list_scores(analysis)
        ),
    }
    images = {}
    with matplotlib.rc_context(style.RC_PARAMS):
        for name, figure in _draw_figures(analysis, show_wall_time):
            for suffix in ("png", "pdf"):
                figure.savefig(buffer := io.BytesIO(), format=suffix, dpi=120)
                files[f"{name}.{suffix}"] = buffer.getvalue()
            images[name] = base64.b64encode(files[f"{name}.png"]).decode()
    files[PAGE_FILE] = _render_page(analysis, sentences, images).encode()

    output_directory.mkdir(parents=True, exist_ok=True)
    for name in earlier_files - files.keys() - {SUMMARY_FILE}:
        (output_directory / name).unlink(missing_ok=True)
    # The summary comes first, so that the next report may replace the files of an interrupted one.
    summary = flatten_summary(analysis.summary) | {"files": sorted([SUMMARY_FILE, *files])}
    paths.write_text_atomic(output_directory / SUMMARY_FILE, json.dumps(summary, indent=1) + "\n")
    for name, contents in files.items():
        (output_directory / name).write_bytes(contents)
    return sentences


def check_output_directory(directory: Path) -> set[str]:
    """Returns the files of the report in `directory`, and refuses others with a report's names."""
    if directory.exists() and not directory.is_dir():
        raise UserError(f"--output={directory} is a file; give a directory")
    try:
        summary = json.loads((directory / SUMMARY_FILE).read_bytes())
        is_report = {"format", "question", "baseline", "arms"} <= summary.keys()
    except (AttributeError, FileNotFoundError, ValueError):
        is_report = False
    own_files = _ALL_FILES & set(summary.get("files", _UNLISTED_FILES)) if is_report else set()
    for name in sorted(_ALL_FILES - own_files):
        if (directory / name).exists(follow_symlinks=False):
            raise UserError(
                f"{directory / name} is not part of a jaxdqn report, and could be overwritten; "
                "move it, or give another --output"
            )
    return own_files


def _draw_figures(analysis: Analysis, show_wall_time: bool) -> Iterator[tuple[str, Figure]]:
    score = analysis.record.score_metric
    if analysis.record.matrix_rows:
        yield "matrix", matrix.draw_matrix(analysis)
    if len(analysis.games) == 1:
        yield "curves", curves.draw_single_game(analysis, show_wall_time)
        return
    if analysis.suite.is_normalized and len(analysis.suite.games) > 1:
        yield "aggregate", aggregate.draw_aggregates(analysis)
    yield "curves", curves.draw_game_grid(analysis, score)
    yield "lengths", curves.draw_game_grid(analysis, measures.get_sibling_metric(score, "length"))
    if show_wall_time:
        yield "wall_time", curves.draw_game_grid(analysis, score, "wall_s")


def _list_rows(analysis: Analysis) -> Iterator[dict[str, Any]]:
    for run, curve in analysis.curves.items():
        for row in curve.rows:
            yield {"arm": run.name, "game": run.game, "seed": run.seed} | row


def _list_scores(analysis: Analysis) -> Iterator[dict[str, Any]]:
    for game in analysis.games:
        for run, series in game.scores.items():
            score = float(series.y[-1])
            row = {"arm": run.name, "game": run.game, "seed": run.seed, "score": score}
            yield row | {"normalized_score": game.reference and game.reference.normalize(score)}


def _format_csv(columns: list[str], rows: Iterable[dict[str, Any]]) -> bytes:
    writer = csv.DictWriter(text := io.StringIO(), columns)
    writer.writeheader()
    for row in rows:
        # An arm can be named after any directory, and a spreadsheet would run it as a formula.
        is_formula = row["arm"].startswith(("=", "+", "-", "@", "\t", "\r"))
        writer.writerow(row | {"arm": f"'{row['arm']}"} if is_formula else row)
    return text.getvalue().encode()


def _render_page(analysis: Analysis, sentences: list[str], images: dict[str, str]) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("jaxdqn.studies"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.globals |= {
        "format_estimate": findings.format_estimate,
        "format_verdict": findings.format_verdict,
        "format_measure_name": findings.format_measure_name,
        "confidence": f"{1 - statistics.ERROR_RATE:.0%}",
        "power": f"{statistics.POWER:.0%}",
        "threshold_window": measures.THRESHOLD_WINDOW,
    }
    template = environment.get_template(PAGE_FILE)
    return template.render(analysis.summary, findings=sentences, images=images)
