import dataclasses

import numpy as np
import pytest

from jaxdqn.storage.study_schema import RunId, StudyRecord
from jaxdqn.studies import game_suites
from jaxdqn.studies.collection import Collection
from jaxdqn.studies.findings import format_estimate, format_findings
from jaxdqn.studies.summary import analyze_runs, flatten_summary
from tests.studies.synthetic import make_curve

DONOR = {"donor": "d", "game": "Breakout", "step": 600, "inherited_steps": 400, "layers": ["conv1"]}
SCRATCH = [[0, 0, 0, 6], [0, 0, 3, 6], [0, 10, 10, 10]]
COPY = [make_curve([30 + seed] * 4, origin=DONOR, learning_rate=0.1) for seed in range(3)]
UNDECIDED, CENSORED = "too few seeds to tell", "too few steps to tell"


def analyze(curves_by_arm, **record):
    """Analyses lists of curves, or of their scores. The seeds count from 0 in each game."""
    curves = {}
    for arm, own_curves in curves_by_arm.items():
        for curve in own_curves:
            curve = make_curve(curve) if isinstance(curve, list) else curve
            game = curve.settings["game"]
            seed = sum((run.name, run.game) == (arm, game) for run in curves)
            curves[RunId(arm, seed, game)] = curve
    record = StudyRecord("", list(curves_by_arm), [0, 1, 2], **record)
    return analyze_runs(Collection(record, curves, dict.fromkeys(map(str, curves), "finished")))


def get_measures(analysis, arm):
    return flatten_summary(analysis.summary)["arms"][arm]["measures"]


def make_suite_curves(normalized_means, noise=0.02, seed=0, seed_count=3, **settings):
    rng = np.random.default_rng(seed)
    return [
        make_curve(
            [game_suites.get_reference_scores(game).denormalize(rng.normal(mean, noise))] * 3,
            game=game,
            **settings,
        )
        for game, mean in normalized_means.items()
        for _ in range(seed_count)
    ]


def test_measures_match_hand_computation():
    analysis = analyze({"scratch": SCRATCH, "copy": COPY}, thresholds=[10])
    scratch, copy = get_measures(analysis, "scratch"), get_measures(analysis, "copy")
    assert scratch["area"]["values"] == pytest.approx([1, 2, 25 / 3])
    assert (copy["start"]["difference"], copy["area"]["verdict"]) == (31, "better")
    assert scratch["steps to 10"]["values"] == [400, 400, 200]
    assert scratch["steps to 10"]["unreached"] == 2
    assert copy["steps to 10 with pretraining"]["values"] == [1100] * 3
    assert scratch["game length"]["values"] == [106, 106, 110]
    assert copy["game length"]["verdict"] == "longer"
    assert analysis.summary["differences"].keys() == {
        "--learning_rate",
        "copied",
        "pretraining steps",
    }


@pytest.mark.parametrize(
    ("scratch", "threshold", "expected", "expected_with_pretraining"),
    [
        (SCRATCH, 10, UNDECIDED, CENSORED),
        (SCRATCH, 99, CENSORED, CENSORED),
        ([[10] * 4, [0, 10, 10, 10], [10] * 4], 10, UNDECIDED, "worse"),
        ([[10, 10, 0, 10]] * 5 + [[0, 10, 10, 10]], 10, "better", CENSORED),
    ],
)
def test_censored_seeds_win_no_threshold(scratch, threshold, expected, expected_with_pretraining):
    analysis = analyze({"scratch": scratch, "copy": COPY}, thresholds=[threshold])
    measures = get_measures(analysis, "copy")
    assert measures[f"steps to {threshold}"]["verdict"] == expected
    assert (
        measures[f"steps to {threshold} with pretraining"]["verdict"] == expected_with_pretraining
    )


@pytest.mark.parametrize("periods", [(20, 80), (20, 30)])
def test_one_curve_at_two_evaluation_periods_has_no_difference(periods):
    arms = {
        str(period): [
            make_curve(np.sqrt(np.arange(period, 241, period)) + seed / 1000, period=period)
            for seed in range(3)
        ]
        for period in periods
    }
    for result in get_measures(analyze(arms), str(periods[1])).values():
        assert (result["difference"], result["verdict"]) == (pytest.approx(0), UNDECIDED)


def test_reward_rate_is_averaged_over_steps_whatever_the_logging_period():
    metric = "train/reward_per_step"
    arms = {
        "fine": [make_curve([0, 4, 8, 0], period=50, metric=metric)],
        "coarse": [make_curve([2, 4], period=100, metric=metric)],
    }
    analysis = analyze(arms, score_metric=metric)
    for arm in arms:
        means = [get_measures(analysis, arm)[name]["mean"] for name in ("start", "area", "final")]
        assert means == [2, 3, 4]


def test_runs_are_measured_at_the_shortest_finished_budget():
    scratch = [[0, 0, 0, 6, 99], *SCRATCH[1:], make_curve([50], total_steps=400)]
    final = get_measures(analyze({"scratch": scratch, "copy": COPY}), "scratch")["final"]
    assert final["values"] == [6, 6, 10]


def test_single_unfinished_run_is_measured():
    analysis = analyze({"mine": [make_curve([1, 3], total_steps=400)]})
    assert get_measures(analysis, "mine")["area"]["mean"] == 2


def test_scores_below_the_floor_are_not_tested():
    analysis = analyze({"scratch": SCRATCH, "copy": COPY}, floor=50)
    assert get_measures(analysis, "copy")["area"]["verdict"] == "not tested"


def test_margin_gives_equivalence_or_a_seed_count():
    arms = {"a": [[0], [1], [2]], "b": [[0.2], [1.2], [2.2]]}
    assert "equivalent within 3" in format_findings(analyze(arms, margin=3))[0]
    analysis = analyze(arms, margin={"Pong": 1})
    result = get_measures(analysis, "b")["area"]
    assert (
        result["effect"] == 1 and 17 < result["seeds_needed"] < 30
    )  # 17 if the variance is known.
    assert f"{result['seeds_needed']} seeds" in format_findings(analysis)[0]


@pytest.mark.parametrize(("checksums", "has_caveat"), [((7, 7, 7), True), ((7, 8, 9), False)])
def test_kickstarted_arm_reports_its_teacher(checksums, has_caveat):
    origins = [{"kickstart_from": {"step": 500, "checksum": checksum}} for checksum in checksums]
    student = [make_curve([seed] * 4, origin=origin) for seed, origin in enumerate(origins)]
    analysis = analyze({"scratch": SCRATCH, "student": student})
    assert analysis.summary["arms"]["student"]["pretraining_steps"] == 500
    assert ("for one --kickstart_from" in format_findings(analysis)[0]) == has_caveat


@pytest.mark.parametrize("flag", ["transfer_from", "kickstart_from"])
def test_games_that_share_an_input_for_each_seed_are_resampled_together(flag):
    def make_origin(seed):
        entry = {"checksum": seed}
        return DONOR | entry if flag == "transfer_from" else {flag: entry}

    runs = [(game, seed) for game in ("Pong", "Breakout") for seed in range(3)]
    scratch = [make_curve([seed], game=game) for game, seed in runs]
    student = [make_curve([seed], game=game, origin=make_origin(seed)) for game, seed in runs]
    analysis = analyze({"scratch": scratch, "student": student}, games=["Pong", "Breakout"])
    assert analysis.suite.clustered_arms == {"student"}


def test_findings_state_their_caveats():
    rows = [row | {"eval/truncated": 1} for row in COPY[0].rows]
    copy = [dataclasses.replace(COPY[0], rows=rows), make_curve([9] * 4, eval_epsilon=0.5)]
    analysis = analyze({"scratch": SCRATCH, "copy": copy}, common_sources={"copy": ["teacher"]})
    (finding,) = format_findings(analysis)
    for expected in ("one donor d", "one teacher", "4 in copy", "--eval_epsilon"):
        assert expected in finding


@pytest.mark.parametrize(
    ("value", "interval", "expected"),
    [
        (-1.17, (-2.31, -0.028), "-1.2 [-2.3, -0.03]"),
        (0.0021, (-0.0004, 0.0046), "+0.0021 [-0.0004, +0.0046]"),
        (20.03, (20.01, 20.05), "+20.03 [+20.01, +20.05]"),
        (-1e-16, (-12_345.6, 12_345.6), "+0 [-12,346, +12,346]"),
    ],
)
def test_formatting_never_rounds_a_bound_to_zero(value, interval, expected):
    assert format_estimate(value, interval, "+") == expected


def test_arms_are_compared_only_within_their_game():
    arms = {
        name: [make_curve([mean + seed], game=game) for seed in range(3)]
        for name, game, mean in [("a", "Pong", 0), ("b", "Qbert", 900), ("c", "Qbert", 800)]
    }
    analysis = analyze(arms)
    qbert = analysis.summary["games"]["Qbert"]
    assert (qbert["baseline"], qbert["arms"]["c"]["measures"]["area"]["difference"]) == ("b", -100)
    assert not any("against a" in finding for finding in format_findings(analysis))


def test_aggregate_compares_normalized_scores():
    games = game_suites.expand_suites(["atari5"])
    means = {"a": 0.5, "b": 0.7, "c": 0.5}
    arms = {
        arm: make_suite_curves(dict.fromkeys(games, mean), seed=index)
        for index, (arm, mean) in enumerate(means.items())
    }
    summary = analyze(arms, games=games, margin=0.1, thresholds=[0.6]).summary
    for arm, mean in means.items():
        low, high = summary["aggregate"][arm]["iqm_interval"]
        assert mean - 0.05 < low < summary["aggregate"][arm]["iqm"] < high < mean + 0.05
    assert summary["aggregate"]["a"]["atari5_percent"] == pytest.approx(43.5, abs=2)
    better, equivalent = (summary["aggregate"][arm]["comparison"] for arm in "bc")
    assert (better["verdict"], better["probability_of_improvement"]) == ("better", 1)
    assert equivalent["verdict"] == "equivalent within 0.1"
    qbert = summary["games"]["Qbert"]["arms"]
    assert [qbert[arm]["measures"]["steps to 0.6"]["unreached"] for arm in "ab"] == [3, 0]


def test_one_game_makes_no_claim_against_an_undecided_aggregate():
    means = dict.fromkeys(game_suites.expand_suites(["atari5"]), 0.5) | {"Qbert": 3}
    arms = {"a": make_suite_curves(means), "b": make_suite_curves(means | {"Qbert": 4})}
    summary = analyze(arms, games=list(means)).summary
    assert summary["aggregate"]["b"]["comparison"]["verdict"] == UNDECIDED
    assert (
        summary["games"]["Qbert"]["arms"]["b"]["measures"]["area"]["verdict"] == "possibly better"
    )


def test_games_without_human_scores_are_compared_by_rank():
    games = ["Pong", "Tetris", "Frogger"]
    arms = {
        arm: [make_curve([offset + seed], game=game) for game in games for seed in range(3)]
        for arm, offset in (("a", 10), ("b", 0))
    }
    aggregate = analyze(arms, games=games).summary["aggregate"]["b"]
    assert "iqm" not in aggregate and aggregate["comparison"]["verdict"] == "worse"


def test_unequal_seed_counts_do_not_reweight_games():
    curves = make_suite_curves({"Pong": 0}, noise=0, seed_count=9)
    curves += make_suite_curves({"Qbert": 1}, noise=0, seed_count=2)
    aggregate = analyze({"a": curves}, games=["Pong", "Qbert"]).summary["aggregate"]["a"]
    assert aggregate["iqm"] == pytest.approx(0.5)
