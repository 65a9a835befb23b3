"""Reduces the learning curves of one game to a few numbers for each run."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np

from jaxdqn.config.options.study import REWARD_RATE_METRIC
from jaxdqn.inference.model_io import count_inherited_steps
from jaxdqn.storage.study_schema import Curve, RunId

THRESHOLD_WINDOW = 3  # Consecutive scores that must meet a threshold.
SCORE_MEASURES = ("start", "area", "final")
LENGTH_MEASURE = "game length"  # The key in summary.json of the episode length.

_STEP_TOLERANCE = 0.1  # Rows within this fraction of their period count as the same step.
_MIN_SHARED_STEPS = 3


class Series(NamedTuple):
    x: np.ndarray  # [rows]
    y: np.ndarray  # [rows]


class Measure(NamedTuple):
    name: str
    labels: tuple[str, str]  # The verdicts for an arm above the baseline, and for one below it.
    values: dict[RunId, float]
    censored: frozenset[RunId] = frozenset()  # Runs that never met the threshold.


def get_series(curve: Curve, metric: str, x_metric: str = "step") -> Series:
    """Returns `metric` against `x_metric`, from the rows that have it."""
    rows = [row for row in curve.rows if metric in row]
    return Series(
        np.array([row[x_metric] for row in rows]), np.array([row[metric] for row in rows])
    )


def get_sibling_metric(score_metric: str, name: str) -> str:
    """Returns the metric `name` of the episodes behind `score_metric`, such as eval/length."""
    return f"{score_metric.partition('/')[0]}/{name}"


def align_scores(curves: Mapping[RunId, Curve], metric: str) -> dict[RunId, Series]:
    """Resamples `metric` at the same steps in every run, and omits the runs that lack it.

    Runs that follow one curve then have equal measures, however often each was scored.
    """
    raw = {run: series for run, c in curves.items() if len((series := get_series(c, metric)).x)}
    if not raw:
        return {}
    steps = _choose_common_steps([series.x for series in raw.values()])
    if metric != REWARD_RATE_METRIC:
        return {run: Series(steps, np.interp(steps, *series)) for run, series in raw.items()}
    # A rate is a mean since the previous row, so it is rebinned. A short last bin would be noisy.
    if len(steps) > 2 and steps[-1] - steps[-2] < (steps[-2] - steps[-3]) / 2:
        steps = np.delete(steps, -2)
    return {run: Series(steps, _rebin_rates(series, steps)) for run, series in raw.items()}


def _choose_common_steps(steps_by_run: Collection[np.ndarray]) -> np.ndarray:
    """Returns the steps that every run scored, or if those are few, the sparsest run's steps."""
    last = min(steps[-1] for steps in steps_by_run)
    first = min(last, max(steps[0] for steps in steps_by_run))
    sparsest = min((steps[(first <= steps) & (steps < last)] for steps in steps_by_run), key=len)
    candidates = np.append(sparsest, last)
    if len(candidates) <= _MIN_SHARED_STEPS:
        return candidates
    tolerance = _STEP_TOLERANCE * np.median(np.diff(candidates))
    is_shared = np.ones(len(candidates), bool)
    for steps in steps_by_run:
        following = steps[np.searchsorted(steps, candidates[:-1] - tolerance)]
        is_shared[:-1] &= following <= candidates[:-1] + tolerance
    return candidates[is_shared] if is_shared.sum() >= _MIN_SHARED_STEPS else candidates


def _rebin_rates(rates: Series, steps: np.ndarray) -> np.ndarray:
    totals = np.cumsum(rates.y * np.diff(rates.x, prepend=0))
    resampled = np.interp(steps, np.append(0, rates.x), np.append(0, totals))
    return np.diff(resampled, prepend=0) / np.diff(steps, prepend=0)


def compute_area(scores: Series, is_rate: bool = False) -> float:
    """Returns the normalised area under the curve (AUC): the mean score during training."""
    if is_rate:
        return float(np.average(scores.y, weights=np.diff(scores.x, prepend=0)))
    if len(scores.x) == 1:
        return float(scores.y[0])
    return float(np.trapezoid(scores.y, scores.x) / np.ptp(scores.x))


def find_threshold_step(threshold: float, scores: Series) -> float | None:
    """Returns the first step from which `THRESHOLD_WINDOW` scores met `threshold`, if any."""
    for index in range(len(scores.x) - THRESHOLD_WINDOW + 1):
        if scores.y[index : index + THRESHOLD_WINDOW].min() >= threshold:
            return float(scores.x[index])
    return None


def compute_measures(
    curves: Mapping[RunId, Curve],
    scores: Mapping[RunId, Series],
    score_metric: str,
    thresholds: Mapping[str, float],
) -> list[Measure]:
    """Computes every measure of the runs in `scores`.

    Args:
        curves: The runs of one game, finished or not.
        scores: The result of `align_scores` for the runs to measure.
        score_metric: The metric in `scores`.
        thresholds: Raw scores to count the steps to, by label.
    """
    is_rate = score_metric == REWARD_RATE_METRIC
    lengths = {}
    for run, series in scores.items():
        length_series = get_series(curves[run], get_sibling_metric(score_metric, "length"))
        if len(length_series.x):
            lengths[run] = float(np.interp(series.x[-1], *length_series))
    # A run in which no episode ended has the longest ones, so a mean of the others is biased.
    incomplete_arms = {run.name for run in scores.keys() - lengths.keys()}
    lengths = {run: length for run, length in lengths.items() if run.name not in incomplete_arms}
    labels = ("better", "worse")
    measures = [
        Measure("start", labels, {run: float(s.y[0]) for run, s in scores.items()}),
        Measure("area", labels, {run: compute_area(s, is_rate) for run, s in scores.items()}),
        Measure("final", labels, {run: float(s.y[-1]) for run, s in scores.items()}),
        Measure(LENGTH_MEASURE, ("longer", "shorter"), lengths),
    ]
    inherited_steps = {run: count_inherited_steps(curve.origin) for run, curve in curves.items()}
    for label, threshold in thresholds.items():
        reached = {run: find_threshold_step(threshold, series) for run, series in scores.items()}
        steps = {run: step or float(scores[run].x[-1]) for run, step in reached.items()}
        censored = frozenset(run for run, step in reached.items() if step is None)
        measures.append(Measure(f"steps to {label}", ("worse", "better"), steps, censored))
        if any(inherited_steps.values()):
            totals = {run: step + inherited_steps[run] for run, step in steps.items()}
            name = f"steps to {label} with pretraining"
            measures.append(Measure(name, ("worse", "better"), totals, censored))
    return measures
