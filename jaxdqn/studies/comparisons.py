"""Compares each arm with the baseline, within each game and over all games."""

import functools
import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxdqn.config.config import AGENT_FLAGS
from jaxdqn.config.options.study import REWARD_RATE_METRIC
from jaxdqn.storage.study_schema import Curve, RunId, StudyRecord
from jaxdqn.studies import aggregates, game_suites, measures, statistics
from jaxdqn.studies.collection import get_input_checksums
from jaxdqn.studies.game_suites import ReferenceScores
from jaxdqn.studies.measures import Measure, Series
from jaxdqn.studies.statistics import ERROR_RATE, Estimate

CENSORED = "too few steps to tell"
UNTESTED = "not tested"


class GameResults(NamedTuple):
    """The measured runs of one game."""

    name: str
    arms: list[str]  # The baseline comes first.
    scores: dict[RunId, Series]  # At the same steps in every run.
    measures: list[Measure]
    primary: Measure
    reference: ReferenceScores | None  # None if the scores cannot be human-normalised.

    def get_values(self, measure: Measure, arm: str) -> list[float]:
        return [value for run, value in measure.values.items() if run.name == arm]


def measure_game(
    record: StudyRecord, game: str, curves: Mapping[RunId, Curve], is_single_run: bool
) -> GameResults:
    """Measures the finished runs of `game`, or a single run as far as it has trained."""
    own_curves = {run: curve for run, curve in curves.items() if run.game == game}
    other_arms = {run.name for run in curves} - {run.name for run in own_curves}
    arms = [arm for arm in record.arms if record.games or arm not in other_arms]
    finished = {run: c for run, c in own_curves.items() if is_single_run or c.is_finished}
    scores = measures.align_scores(finished, record.score_metric)

    reference = game_suites.get_reference_scores(game)
    is_one_game = any(curve.settings["one_game"] == "true" for curve in own_curves.values())
    if (is_one_game and game == "Tennis") or record.score_metric == REWARD_RATE_METRIC:
        reference = None
    thresholds = {f"{x:g}": _convert_to_raw_score(record, reference, x) for x in record.thresholds}
    results = measures.compute_measures(own_curves, scores, record.score_metric, thresholds)
    primary = next(m for m in results if record.primary_measure in m.name)
    return GameResults(game, arms, scores, results, primary, reference)


def _convert_to_raw_score(
    record: StudyRecord, reference: ReferenceScores | None, score: float
) -> float:
    return reference.denormalize(score) if record.games and reference else score


def _get_raw_margin(record: StudyRecord, game: GameResults) -> float | None:
    if isinstance(record.margin, dict):
        return record.margin.get(game.name)
    if record.margin and record.games and record.primary_measure in measures.SCORE_MEASURES:
        return game.reference and record.margin * (game.reference.human - game.reference.random)
    return record.margin


def compare_within_game(
    record: StudyRecord, game: GameResults, error_rate: float
) -> dict[str, dict[str, Any]]:
    """Returns the seeds and the measures of each arm, as summary.json has them.

    Args:
        record: The study.
        game: The measured runs.
        error_rate: One minus the confidence level of each difference.
    """
    results: dict[str, dict[str, Any]] = {}
    for arm in game.arms:
        by_measure = {}
        for measure in game.measures:
            values = game.get_values(measure, arm)
            estimate = statistics.estimate_mean(values) if values else None
            by_measure[measure.name] = {
                "values": values,
                "mean": estimate and estimate.value,
                "interval": estimate and estimate.get_interval(),
                "unreached": sum(run.name == arm for run in measure.censored),
            }
            if arm != game.arms[0]:
                by_measure[measure.name] |= _compare_measure(record, game, measure, arm, error_rate)
        seeds = [run.seed for run in game.scores if run.name == arm]
        results[arm] = {"seeds": seeds, "measures": by_measure}
    return results


def _compare_measure(
    record: StudyRecord, game: GameResults, measure: Measure, arm: str, error_rate: float
) -> dict[str, Any]:
    samples = [game.get_values(measure, name) for name in (arm, game.arms[0])]
    result: dict[str, Any] = {"difference": None, "difference_interval": None}
    result["verdict"] = statistics.UNDECIDED
    if all(samples):
        difference = statistics.estimate_mean(samples[0]) - statistics.estimate_mean(samples[1])
        margin = _get_raw_margin(record, game) if measure is game.primary else None
        result = _classify_difference(difference, error_rate, margin, measure.labels)
        if _is_order_censored(measure, arm, game.arms[0], result["verdict"]):
            result["verdict"] = CENSORED
        if measure is game.primary and result["verdict"] == statistics.UNDECIDED:
            result |= _plan_seeds(difference, error_rate, margin)
    if not _exceeds_floor(record, game, arm):
        result["verdict"] = UNTESTED
    return result


def _classify_difference(
    difference: Estimate, error_rate: float, margin: float | None, labels: tuple[str, str]
) -> dict[str, Any]:
    interval = difference.get_interval(error_rate)
    verdict = statistics.get_verdict(interval, margin, labels)
    return {"difference": difference.value, "difference_interval": interval, "verdict": verdict}


def _plan_seeds(difference: Estimate, error_rate: float, margin: float | None) -> dict[str, Any]:
    """Counts the seeds that detect `margin`.

    Without one, the effect is the observed difference, and at least the deviation between seeds.
    """
    seed_deviation = np.sqrt(difference.variances @ difference.seed_counts / 2)
    effect = margin or float(f"{max(abs(difference.value), seed_deviation):.2g}")
    return {"effect": effect, "seeds_needed": difference.count_required_seeds(effect, error_rate)}


def _exceeds_floor(record: StudyRecord, game: GameResults, arm: str) -> bool:
    maxima = [s.y.max() for run, s in game.scores.items() if run.name in (arm, game.arms[0])]
    if not maxima or record.floor is None:
        return bool(maxima)
    return bool(max(maxima) > _convert_to_raw_score(record, game.reference, record.floor))


def _is_order_censored(measure: Measure, arm: str, baseline: str, verdict: str) -> bool:
    """Returns whether runs that never met a threshold invalidate `verdict`.

    Such a run's step count is only a lower bound, so it supports no equivalence. If pretraining
    adds more steps to the other arm, the bound can be the smaller count and look like a win.
    """
    samples = [
        {run: value for run, value in measure.values.items() if run.name == name}
        for name in (arm, baseline)
    ]
    sooner, later = sorted(samples, key=lambda sample: float(np.mean(list(sample.values()))))
    runs = {*sooner, *later}
    return (
        measure.censored >= runs
        or bool(measure.censored & runs and verdict.startswith(statistics.EQUIVALENT))
        or any(sooner[run] < max(later.values()) for run in measure.censored & sooner.keys())
    )


class Suite(NamedTuple):
    """The games and arms that aggregates are computed over. Each arm has runs in each game."""

    games: list[GameResults]
    arms: list[str]
    clustered_arms: frozenset[str]  # Those whose runs of one seed share a donor.

    @property
    def is_normalized(self) -> bool:
        return bool(self.games) and all(game.reference for game in self.games)

    def stack_values(self, arm: str, values: list[Mapping[RunId, Any]]) -> np.ndarray:
        """Stacks one mapping for each game as [..., seeds, games], human-normalised if possible.

        Every game gets the seed count of the game with the fewest, so that all weigh the same.
        """
        columns = [[x for run, x in column.items() if run.name == arm] for column in values]
        seed_count = min(map(len, columns))
        arrays = [np.moveaxis(np.array(column[:seed_count]), 0, -1) for column in columns]
        if self.is_normalized:
            pairs = zip(self.games, arrays, strict=True)
            arrays = [game.reference.normalize(x) for game, x in pairs if game.reference]
        return np.stack(arrays, axis=-1)

    def get_matrix(self, arm: str, measure_name: str) -> np.ndarray:
        """Returns a measure as [seeds, games]."""
        measures = [m for game in self.games for m in game.measures if m.name == measure_name]
        return self.stack_values(arm, [measure.values for measure in measures])

    def bootstrap(
        self, statistic: aggregates.Statistic, arm: str, scores: np.ndarray
    ) -> aggregates.BootstrapResult:
        return aggregates.bootstrap(statistic, scores, is_clustered=arm in self.clustered_arms)


def select_suite(
    record: StudyRecord, games: list[GameResults], curves: Mapping[RunId, Curve]
) -> Suite:
    """Selects the arms that have measured runs, and the games in which all of them do."""
    arms_by_game = [{run.name for run in game.primary.values} for game in games]
    arms = [arm for arm in record.arms if any(arm in own for own in arms_by_game)]
    games = [game for game, own in zip(games, arms_by_game, strict=True) if own and own >= {*arms}]
    clustered_arms = set()
    for arm, flag in itertools.product(arms, AGENT_FLAGS):
        checksums = get_input_checksums(curves, arm, flag)
        if 1 < len(set(checksums)) < len(checksums):
            clustered_arms.add(arm)
    return Suite(games, arms if games else [], frozenset(clustered_arms))


def aggregate_games(record: StudyRecord, suite: Suite) -> dict[str, dict[str, Any]]:
    """Returns each arm's aggregates of the final score, and its comparison over all games."""
    results = {}
    for arm in suite.arms:
        scores = suite.get_matrix(arm, "final")
        result: dict[str, Any] = {"seed_count": len(scores), "game_count": len(suite.games)}
        if suite.is_normalized:
            result |= _aggregate_scores(suite, arm, scores)
        is_compared = len(suite.games) > 1 and not record.matrix_rows
        if is_compared and arm != suite.arms[0] == record.arms[0]:
            result["comparison"] = _compare_over_games(record, suite, arm)
        results[arm] = result
    return results


def _aggregate_scores(suite: Suite, arm: str, scores: np.ndarray) -> dict[str, Any]:
    names = [game.name for game in suite.games]
    functions = dict(aggregates.STATISTICS)
    for subset, weights in game_suites.get_subset_weights().items():
        if weights.keys() <= set(names):
            vector = np.array([weights.get(name, 0) for name in names])
            estimator = functools.partial(game_suites.estimate_atari57_median, weights=vector)
            functions[f"{subset}_percent"] = estimator
    results: dict[str, Any] = {}
    for name, function in functions.items():
        result = suite.bootstrap(function, arm, scores)
        results[name] = result.estimate.value
        results[f"{name}_interval"] = result.get_interval()
        results[f"{name}_percentile_interval"] = result.percentile_interval
    return results


def _compare_over_games(record: StudyRecord, suite: Suite, arm: str) -> dict[str, Any]:
    """Compares the primary measure by its IQM, or if it has no common scale, by ranks."""
    primary, names = suite.games[0].primary, (arm, suite.arms[0])
    error_rate = ERROR_RATE / (len(record.arms) - 1)
    scores, baseline_scores = (suite.get_matrix(name, primary.name) for name in names)
    probability, (low, high) = aggregates.estimate_improvement_probability(
        scores, baseline_scores, error_rate
    )
    verdict = statistics.get_verdict((low - 0.5, high - 0.5), labels=primary.labels)
    if primary.labels[0] == "worse":  # Fewer steps are an improvement.
        probability, low, high = 1 - probability, 1 - high, 1 - low
    result = {
        "probability_of_improvement": probability,
        "probability_of_improvement_interval": (low, high),
        "verdict": verdict if min(len(scores), len(baseline_scores)) > 1 else statistics.UNDECIDED,
    }
    if suite.is_normalized and primary.name in measures.SCORE_MEASURES:
        difference = (
            suite.bootstrap(aggregates.compute_iqm, arm, scores).estimate
            - suite.bootstrap(aggregates.compute_iqm, suite.arms[0], baseline_scores).estimate
        )
        margin = None if isinstance(record.margin, dict) else record.margin
        result |= _classify_difference(difference, error_rate, margin, primary.labels)
        if result["verdict"] == statistics.UNDECIDED:
            result |= _plan_seeds(difference, error_rate, margin)
    if not any(_exceeds_floor(record, game, arm) for game in suite.games):
        result["verdict"] = UNTESTED
    return result
