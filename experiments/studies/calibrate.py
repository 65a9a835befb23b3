"""Simulates studies to measure the rate of false verdicts and the power of predicted seed counts.

Prints the table in docs/studies.md.
"""

import itertools

import numpy as np

from jaxdqn.studies import aggregates
from jaxdqn.studies.statistics import ERROR_RATE, UNDECIDED, Estimate, estimate_mean, get_verdict
from jaxdqn.studies.summary import MIN_MATRIX_SEED_COUNT

STUDY_COUNT = 1000
GAME_COUNTS = (1, 3, 5, 26)
MATRIX_SIZE = 3


def sample_scores(rng: np.random.Generator, outcome: str, shape: tuple[int, ...]) -> np.ndarray:
    """Returns scores [arms, seeds, games] of equal arms. Each game has its own mean and noise."""
    means, noise = rng.lognormal(-1, 1, shape[-1]), rng.lognormal(-1.3, 0.8, shape[-1])
    errors = noise * rng.normal(size=shape)
    if outcome == "Normal":
        return means * (1 + errors)
    return means * ((rng.random(shape) < 0.6) + 0.05 * errors)


def estimate_difference(scores: np.ndarray) -> Estimate:
    """Compares two arms [2, seeds, games] as a report does: by the mean, or over games the IQM."""
    arm, baseline = (
        aggregates.bootstrap(aggregates.compute_iqm, matrix).estimate
        if matrix.shape[1] > 1
        else estimate_mean(matrix[:, 0])
        for matrix in scores
    )
    return arm - baseline


def is_decided(difference: Estimate, error_rate: float = ERROR_RATE) -> bool:
    return get_verdict(difference.get_interval(error_rate)) != UNDECIDED


def measure_false_verdicts(outcome: str, seed_count: int) -> list[float]:
    """Returns the rate for each of `GAME_COUNTS`, and then for any cell of a matrix."""
    rng, rates = np.random.default_rng(0), []
    for game_count in GAME_COUNTS:
        shape = (2, seed_count, game_count)
        studies = (sample_scores(rng, outcome, shape) for _ in range(STUDY_COUNT))
        rates.append(np.mean([is_decided(estimate_difference(scores)) for scores in studies]))
    if seed_count < MIN_MATRIX_SEED_COUNT:
        return [*rates, 0]
    shape, cell_error_rate = (1 + MATRIX_SIZE, seed_count, MATRIX_SIZE), ERROR_RATE / MATRIX_SIZE**2
    claims = [
        any(
            is_decided(estimate_difference(scores[[1 + row, 0]][..., [column]]), cell_error_rate)
            for row, column in np.ndindex(MATRIX_SIZE, MATRIX_SIZE)
        )
        for scores in (sample_scores(rng, outcome, shape) for _ in range(STUDY_COUNT))
    ]
    return [*rates, np.mean(claims)]


def measure_power(pilot_seed_count: int, game_count: int) -> float:
    """Returns how often the seed count predicted from a pilot detects the stated effect."""
    rng, detections = np.random.default_rng(0), []
    effect = 1 / np.sqrt(game_count)  # In standard deviations between seeds.
    for _ in range(STUDY_COUNT):
        pilot = estimate_difference(rng.normal(size=(2, pilot_seed_count, game_count)))
        scores = rng.normal(size=(2, pilot.count_required_seeds(effect), game_count))
        scores[0] += effect
        detections.append(is_decided(estimate_difference(scores)))
    return float(np.mean(detections))


if __name__ == "__main__":
    for outcome, seed_count in itertools.product(("Normal", "Two modes"), (3, 5)):
        cells = [f"{rate:.1%}" for rate in measure_false_verdicts(outcome, seed_count)]
        print(f"| {outcome} | {seed_count} | {' | '.join(cells)} |", flush=True)
    for seed_count, game_count in itertools.product((3, 5), (1, 5)):
        power = measure_power(seed_count, game_count)
        print(f"Power after a pilot of {seed_count} seeds in {game_count} game(s): {power:.0%}")
