import numpy as np
import pytest
import scipy.stats

from jaxdqn.studies import aggregates, game_suites
from jaxdqn.studies.statistics import UNDECIDED, estimate_mean, get_verdict

# From the tests of rliable (Agarwal et al., 2021).
X, Y = np.array([[1, 2], [2, 2], [1, 1], [2, 1]]), np.array([[1, 1], [2, 2], [3, 3]])


def compare_means(arm, baseline):
    return estimate_mean(arm) - estimate_mean(baseline)


def test_intervals_of_means_match_scipy():
    arm, baseline = [4, 5, 9, 11], [1, 2, 3]
    expected = scipy.stats.ttest_ind(arm, baseline, equal_var=False).confidence_interval(0.99)
    assert compare_means(arm, baseline).get_interval(0.01) == pytest.approx(expected)
    expected = scipy.stats.ttest_1samp(arm, 0).confidence_interval()
    assert estimate_mean(arm).get_interval() == pytest.approx(expected)


@pytest.mark.parametrize("samples", [([9], [1, 2, 3]), ([0.1] * 3, [0.7] * 3)])
def test_one_seed_or_zero_variance_gives_no_interval(samples):
    difference = compare_means(*samples)
    assert (difference.get_interval(), difference.count_required_seeds(1)) == (None, None)


@pytest.mark.parametrize(
    ("interval", "margin", "expected"),
    [
        ((1, 2), None, "better"),
        ((-2, -1), 1.5, "worse"),
        ((-1, 2), 1.5, UNDECIDED),
        ((-1, 1.4), 1.5, "equivalent within 1.5"),
        ((100, 200), 12_345, "equivalent within 12300"),
        (None, 1.5, UNDECIDED),
    ],
)
def test_verdict(interval, margin, expected):
    assert get_verdict(interval, margin) == expected


OUTCOMES = {
    "normal": lambda rng, shape: rng.normal(size=shape),
    "bimodal": lambda rng, shape: rng.normal(20 * (rng.random(shape) < 0.6)),
    "censored": lambda rng, shape: np.minimum(rng.lognormal(2, 0.4, shape) // 1, 9),
}


@pytest.mark.parametrize("seed_count", [3, 5])
@pytest.mark.parametrize("outcome", OUTCOMES)
def test_false_verdicts_in_one_game_are_at_most_7_percent(outcome, seed_count):
    studies = OUTCOMES[outcome](np.random.default_rng(0), (1000, 2, seed_count))
    verdicts = [get_verdict(compare_means(*study).get_interval()) for study in studies]
    assert verdicts.count(UNDECIDED) >= 930


@pytest.mark.parametrize(("seed_count", "game_count"), [(3, 3), (5, 5), (3, 26)])
def test_false_verdicts_over_games_are_at_most_7_percent(seed_count, game_count):
    rng, iqm_count, rank_count = np.random.default_rng(0), 0, 0
    for _ in range(300):
        scales = rng.lognormal(-1, 1, game_count)
        study = scales * rng.normal(1, 0.4, (2, seed_count, game_count))
        arm, baseline = (
            aggregates.bootstrap(aggregates.compute_iqm, scores, resample_count=200).estimate
            for scores in study
        )
        iqm_count += get_verdict((arm - baseline).get_interval()) != UNDECIDED
        low, high = aggregates.estimate_improvement_probability(*study)[1]
        rank_count += not low <= 0.5 <= high
    assert 0 < iqm_count <= 21 and 0 < rank_count <= 21


def test_required_seeds_give_80_percent_power():
    rng, detections = np.random.default_rng(0), []
    for _ in range(200):
        seed_count = compare_means(*rng.normal(size=(2, 3))).count_required_seeds(1.0)
        arm, baseline = rng.normal(size=(2, seed_count))
        detections.append(get_verdict(compare_means(arm + 1, baseline).get_interval()) == "better")
    assert np.mean(detections) == pytest.approx(0.8, abs=0.1)


def test_aggregates_match_reference_values():
    assert [aggregates.STATISTICS[name](X) for name in ("iqm", "median", "mean")] == [1.5] * 3
    assert aggregates.compute_iqm(2 ** np.arange(7)[:, None]) == pytest.approx(12.4)
    assert aggregates.compute_median(np.array([[0, 0, 9], [0, 4, 9]])) == 2
    assert aggregates.compute_optimality_gap(np.array([[0.5, 3]])) == 0.25
    assert aggregates.estimate_improvement_probability(X, Y)[0] == pytest.approx(1 / 3)
    profile = aggregates.estimate_performance_profile(Y, np.array([0, 1, 3]))
    assert [estimate.value for estimate in profile] == pytest.approx([1, 2 / 3, 0])


@pytest.mark.parametrize(("name", "expected"), [("iqm", (32.5, 46.5)), ("mean", (34.5, 44.5))])
def test_reported_interval_contains_the_stratified_percentile_interval(name, expected):
    scores = np.arange(80).reshape(5, 16)
    result = aggregates.bootstrap(aggregates.STATISTICS[name], scores, resample_count=50_000)
    assert result.percentile_interval == pytest.approx(expected, abs=0.25)
    low, high = result.get_interval()
    assert low < expected[0] < expected[1] < high


def test_games_that_share_a_donor_do_not_narrow_the_interval():
    scores = np.tile([[0.0], [1.0], [2.0], [3.0], [4.0]], (1, 20))
    result = aggregates.bootstrap(aggregates.compute_mean, scores, is_clustered=True)
    low, high = estimate_mean(scores[:, 0]).get_interval()
    assert result.get_interval()[0] < low < high < result.get_interval()[1]


def test_suites_and_atari5_estimate():
    sizes = [len(game_suites.expand_suites([f"atari{n}"])) for n in (3, 5, 10, 57, "100k")]
    assert sizes == [3, 5, 10, 57, 26]
    assert game_suites.get_reference_scores("Pong").normalize(14.6) == 1
    weights = np.array(list(game_suites.get_subset_weights()["atari5"].values()))
    scores = np.array([[0.99, -1, 0.09, 0, 0]])
    expected = 10 ** (2 * 0.3820 + 0.3108) - 1
    assert game_suites.estimate_atari57_median(scores, weights) == pytest.approx(expected)
