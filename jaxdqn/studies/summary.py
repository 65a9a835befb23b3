"""Analyses a collection of runs, and builds the contents of summary.json."""

from statistics import fmean
from typing import Any, NamedTuple

from jaxdqn.inference.model_io import count_inherited_steps
from jaxdqn.storage.study_schema import FORMAT, Curve, RunId, StudyRecord
from jaxdqn.studies import comparisons, measures
from jaxdqn.studies.collection import Collection, describe_run
from jaxdqn.studies.comparisons import GameResults, Suite
from jaxdqn.studies.statistics import ERROR_RATE

MIN_MATRIX_SEED_COUNT = 5


class Analysis(NamedTuple):
    record: StudyRecord
    curves: dict[RunId, Curve]
    games: list[GameResults]
    suite: Suite
    summary: dict[str, Any]


def analyze_runs(collection: Collection) -> Analysis:
    """Measures the finished runs of each game, up to the last step that all of them scored.

    In the summary, `games.GAME.arms.ARM.measures` compares each arm with the game's baseline, and
    `aggregate.ARM` covers all games. The intervals of differences hold simultaneously (Bonferroni).
    """
    record, curves, statuses = collection
    names = record.games or list(dict.fromkeys(run.game for run in curves)) or [""]
    games = [comparisons.measure_game(record, name, curves, len(statuses) == 1) for name in names]
    error_rate = ERROR_RATE / max(1, sum(len(game.arms) - 1 for game in games))
    suite = comparisons.select_suite(record, games, curves)
    properties = {run: describe_run(curve) for run, curve in curves.items()}
    shared_properties = _find_shared_properties(list(properties.values()))
    summary = {
        "format": FORMAT,
        "question": record.question,
        "score": record.score_metric,
        "primary": games[0].primary.name,
        "margin": record.margin,
        "baseline": record.arms[0],
        "runs": statuses,
        "arms": {arm: _describe_arm(record, arm, curves) for arm in record.arms},
        "aggregate": comparisons.aggregate_games(record, suite),
        "games": {
            game.name: {
                "baseline": game.arms[0],
                "budget": min((int(series.x[-1]) for series in game.scores.values()), default=0),
                "arms": comparisons.compare_within_game(record, game, error_rate),
            }
            for game in games
        },
        "differences": _find_differing_properties(record, properties, shared_properties),
        "shared": shared_properties,
    }
    _qualify_game_verdicts(record, summary)
    return Analysis(record, curves, games, suite, summary)


def flatten_summary(summary: dict[str, Any]) -> dict[str, Any]:
    """Returns summary.json, in which a single game's results are at the top level."""
    if len(summary["games"]) > 1:
        return summary
    (game,) = summary["games"].values()
    arms = {arm: result | game["arms"][arm] for arm, result in summary["arms"].items()}
    flattened = {key: value for key, value in summary.items() if key != "games"}
    return flattened | {"budget": game["budget"], "arms": arms}


def _qualify_game_verdicts(record: StudyRecord, summary: dict[str, Any]) -> None:
    """Prefixes "possibly" to the differences in single games that chance could explain.

    Where only some seeds learn, one of many games often separates a few seeds of two equal arms.
    So a game's verdict requires a difference over all games, or in a matrix, enough seeds.
    """
    directions = ("better", "worse", "longer", "shorter")
    for game in summary["games"].values():
        for arm, results in game["arms"].items():
            comparison = summary["aggregate"].get(arm, {}).get("comparison")
            seed_count = min(len(results["seeds"]), len(game["arms"][game["baseline"]]["seeds"]))
            if comparison:
                is_supported = comparison["verdict"] in directions
            else:
                is_matrix = bool(record.matrix_rows) and len(summary["games"]) > 1
                is_supported = not is_matrix or seed_count >= MIN_MATRIX_SEED_COUNT
            for result in results["measures"].values():
                if not is_supported and result.get("verdict") in directions:
                    result["verdict"] = f"possibly {result['verdict']}"


def count_truncations(
    record: StudyRecord, curves: dict[RunId, Curve], arm: str, game: str = ""
) -> int | None:
    """Counts an arm's truncated episodes in `game` or in all games. None if it logged no count."""
    metric = measures.get_sibling_metric(record.score_metric, "truncated")
    own_curves = [c for run, c in curves.items() if run.name == arm and game in ("", run.game)]
    counts = [row[metric] for curve in own_curves for row in curve.rows if metric in row]
    return int(sum(counts)) if counts else None


def _describe_arm(record: StudyRecord, arm: str, curves: dict[RunId, Curve]) -> dict[str, Any]:
    origins = [c.origin for run, c in curves.items() if run.name == arm and c.origin]
    return {
        "donors": sorted({origin["donor"] for origin in origins if "donor" in origin}),
        "pretraining_steps": fmean(map(count_inherited_steps, origins)) if origins else 0,
        "cut_games": count_truncations(record, curves, arm),
    }


def _find_shared_properties(properties: list[dict[str, str]]) -> dict[str, str]:
    first, *others = properties or [{}]
    return {name: text for name, text in first.items() if all(f[name] == text for f in others)}


def _find_differing_properties(
    record: StudyRecord, properties: dict[RunId, dict[str, str]], shared_properties: dict[str, str]
) -> dict[str, dict[str, list[str]]]:
    """Returns each arm's values of everything that varies between runs, to expose confounds."""
    names = (
        {name for own in properties.values() for name in own}
        - shared_properties.keys()
        - {"--game"}
    )
    return {
        name: {
            arm: sorted({own[name] for run, own in properties.items() if run.name == arm})
            for arm in record.arms
        }
        for name in sorted(names)
    }
