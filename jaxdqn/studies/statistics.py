"""Estimates, confidence intervals, verdicts and sample sizes that hold with few seeds."""

import dataclasses
from collections.abc import Sequence

import numpy as np
import scipy.stats

ERROR_RATE = 0.05
POWER = 0.8
MAX_SEED_COUNT = 1000
UNDECIDED = "too few seeds to tell"
EQUIVALENT = "equivalent within"

type Interval = tuple[float, float]


@dataclasses.dataclass(frozen=True)
class Estimate:
    """A statistic whose error is a sum of independent terms, one for each sample of seeds.

    Attributes:
        value: The point estimate.
        variances: Each sample's contribution to the squared standard error, [samples].
        seed_counts: Each sample's size, [samples].
    """

    value: float
    variances: np.ndarray
    seed_counts: np.ndarray

    def __sub__(self, other: "Estimate") -> "Estimate":
        return Estimate(
            self.value - other.value,
            np.concatenate([self.variances, other.variances]),
            np.concatenate([self.seed_counts, other.seed_counts]),
        )

    def get_interval(self, error_rate: float = ERROR_RATE) -> Interval | None:
        """Returns the t interval: Student's for a mean, and Welch's for a difference of means.

        There is none if a sample has one seed or if no sample varies, since nothing then measures
        the noise.
        """
        if not self._has_variance():
            return None
        degrees = _compute_degrees_of_freedom(self.variances, self.seed_counts)
        radius = scipy.stats.t.isf(error_rate / 2, degrees) * np.sqrt(self.variances.sum())
        return float(self.value - radius), float(self.value + radius)

    def count_required_seeds(self, effect: float, error_rate: float = ERROR_RATE) -> int | None:
        """Returns the seeds per sample that detect `effect` with probability `POWER`.

        The variances are themselves estimates, so the power is averaged over their error, by the
        noncentral t distribution. Treating them as exact gives about 70% power after three seeds.

        Returns:
            None if there is no interval, or if `MAX_SEED_COUNT` seeds are too few.
        """
        if not self._has_variance():
            return None
        seed_variances = self.variances * self.seed_counts
        counts = np.unique(np.geomspace(2, MAX_SEED_COUNT, 200).round())
        degrees = _compute_degrees_of_freedom(seed_variances, counts[:, None])
        critical_values = scipy.stats.t.isf(error_rate / 2, degrees)
        pilot_degrees = _compute_degrees_of_freedom(self.variances, self.seed_counts)
        effect_sizes = abs(effect) / np.sqrt(seed_variances.sum() / counts)
        powers = scipy.stats.nct.cdf(effect_sizes, pilot_degrees, critical_values)
        return next((int(count) for count in counts[powers >= POWER]), None)

    def _has_variance(self) -> bool:
        return bool(self.seed_counts.min() > 1 and self.variances.sum() > 0)


def _compute_degrees_of_freedom(variances: np.ndarray, seed_counts: np.ndarray) -> np.ndarray:
    """The Welch-Satterthwaite approximation, over the last axis."""
    return 1 / ((variances / variances.sum()) ** 2 / (seed_counts - 1)).sum(axis=-1)


def estimate_mean(values: Sequence[float] | np.ndarray) -> Estimate:
    """Estimates the mean of one value for each seed, [seeds]."""
    # The variance of equal floats can be 1e-34 instead of 0.
    variance = np.var(values, ddof=1) / len(values) if np.ptp(values) else 0.0
    return Estimate(float(np.mean(values)), np.array([variance]), np.array([len(values)]))


def get_verdict(
    interval: Interval | None,
    margin: float | None = None,
    labels: tuple[str, str] = ("better", "worse"),
) -> str:
    """Interprets the interval of a difference.

    Args:
        interval: The confidence interval, if there is one.
        margin: The smallest difference that matters, if one was declared.
        labels: The verdicts for an interval above 0, and for one below 0.
    """
    if interval is None:
        return UNDECIDED
    low, high = interval
    if margin and -margin < low and high < margin:
        return f"{EQUIVALENT} {np.format_float_positional(margin, 3, fractional=False, trim='-')}"
    return UNDECIDED if low <= 0 <= high else labels[high < 0]
