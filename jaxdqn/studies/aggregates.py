"""The aggregate statistics of Agarwal et al. (2021), "Deep RL at the Edge of the Statistical
Precipice". A score matrix is [..., seeds, games], as in their library rliable.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy.stats

from jaxdqn.studies.statistics import ERROR_RATE, Estimate, Interval

RESAMPLE_COUNT = 2000
# Without it, scores with two modes (some seeds never learn) give false verdicts in 7% of studies.
_VARIANCE_INFLATION = 1.2

type Statistic = Callable[[np.ndarray], np.ndarray]


def compute_iqm(scores: np.ndarray) -> np.ndarray:
    """Returns the interquartile mean of all runs, [...]."""
    return scipy.stats.trim_mean(scores.reshape(*scores.shape[:-2], -1), 0.25, axis=-1)


def compute_median(scores: np.ndarray) -> np.ndarray:
    """Returns the median over games of the mean over seeds, [...]."""
    return np.median(scores.mean(axis=-2), axis=-1)


def compute_mean(scores: np.ndarray) -> np.ndarray:
    """Returns the mean of all runs, [...]."""
    return scores.mean(axis=(-2, -1))


def compute_optimality_gap(scores: np.ndarray) -> np.ndarray:
    """Returns the mean shortfall from the human score of 1, [...]."""
    return 1 - compute_mean(np.minimum(scores, 1))


STATISTICS: dict[str, Statistic] = {
    "iqm": compute_iqm,
    "median": compute_median,
    "mean": compute_mean,
    "optimality_gap": compute_optimality_gap,
}


class BootstrapResult(NamedTuple):
    estimate: Estimate
    percentile_interval: Interval  # What rliable reports.

    def get_interval(self) -> Interval | None:
        """Returns the percentile interval, extended to cover the t interval of `estimate`."""
        if not (t_interval := self.estimate.get_interval()):
            return None
        bounds = (*t_interval, *self.percentile_interval)
        return min(bounds), max(bounds)


def bootstrap(
    statistic: Statistic,
    scores: np.ndarray,
    *,
    is_clustered: bool = False,
    resample_count: int = RESAMPLE_COUNT,
) -> BootstrapResult:
    """Estimates a statistic by the stratified bootstrap, which resamples seeds within each game.

    With n seeds the bootstrap's variance is too small by (n - 1) / n, and its percentiles ignore
    the error of that variance. The estimate corrects the first, and its t interval the second.

    Args:
        statistic: Maps [..., seeds, games] to [...].
        scores: [seeds, games].
        is_clustered: Whether the runs of one seed depend on each other, through a shared donor.
            Whole rows are then resampled.
        resample_count: The number of resamples, which are the same in every call.
    """
    seed_count, game_count = scores.shape
    shape = (resample_count, seed_count, 1 if is_clustered else game_count)
    resamples = scores[np.random.default_rng(0).integers(seed_count, size=shape), range(game_count)]
    replicates = statistic(resamples)
    low, high = np.quantile(replicates, [ERROR_RATE / 2, 1 - ERROR_RATE / 2])
    variances = np.zeros(1)
    if high - low > 1e-12:
        fractions = np.ones(1) if is_clustered else _attribute_variance(replicates, resamples)
        correction = _VARIANCE_INFLATION * seed_count / (seed_count - 1)
        variances = fractions * replicates.var() * correction
    estimate = Estimate(float(statistic(scores)), variances, np.full(len(variances), seed_count))
    return BootstrapResult(estimate, (float(low), float(high)))


def _attribute_variance(replicates: np.ndarray, resamples: np.ndarray) -> np.ndarray:
    """Returns each game's fraction of the variance, from its correlation with the replicates.

    Where one game dominates, the interval then has only that game's degrees of freedom.
    """
    game_means = resamples.mean(axis=1)
    game_means -= game_means.mean(axis=0)
    covariances = (replicates - replicates.mean()) @ game_means
    explained = covariances**2 / np.maximum((game_means**2).sum(axis=0), 1e-18) + 1e-300
    return explained / explained.sum()


def estimate_improvement_probability(
    scores: np.ndarray, baseline_scores: np.ndarray, error_rate: float = ERROR_RATE
) -> tuple[float, Interval]:
    """Estimates the probability that a run beats a baseline run in a random game. Ties count half.

    The interval is Wilson's, with the Mann-Whitney variance and a continuity correction. A
    bootstrap interval has no width when all seeds of one arm beat all of the other, which three
    seeds of equal arms do one time in ten.

    Args:
        scores: [seeds, games], on any scale.
        baseline_scores: [baseline seeds, games].
        error_rate: One minus the confidence level.
    """
    (count, game_count), baseline_count = scores.shape, len(baseline_scores)
    signs = np.sign(scores[:, None] - baseline_scores[None])
    probability = float(signs.mean() + 1) / 2
    effective_count = 3 * count * baseline_count * game_count / (count + baseline_count + 1)
    spread = scipy.stats.norm.isf(error_rate / 2) ** 2 / effective_count
    sides = np.array([-1, 1])
    corrected = np.clip(probability + sides / (2 * signs.size), 0, 1)
    radii = np.sqrt(spread * corrected * (1 - corrected) + spread**2 / 4)
    low, high = (corrected + spread / 2 + sides * radii) / (1 + spread)
    return probability, (float(low), float(high))


def estimate_performance_profile(scores: np.ndarray, thresholds: np.ndarray) -> list[Estimate]:
    """Estimates the fraction of runs in `scores` [seeds, games] above each of `thresholds`."""
    seed_count, game_count = scores.shape
    is_above = scores > thresholds[:, None, None]
    variances = is_above.var(axis=1) / max(1, seed_count - 1) / game_count**2
    return [
        Estimate(float(fraction), game_variances, np.full(game_count, seed_count))
        for fraction, game_variances in zip(compute_mean(is_above), variances, strict=True)
    ]
