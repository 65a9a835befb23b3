"""Formats a summary's numbers, and its findings as sentences."""

import collections
import math
from typing import Any

from jaxdqn.config.config import AGENT_FLAGS
from jaxdqn.config.options.study import EVALUATION_METRIC, REWARD_RATE_METRIC
from jaxdqn.studies import statistics
from jaxdqn.studies.collection import EVALUATION_OPTIONS, get_input_checksums
from jaxdqn.studies.measures import LENGTH_MEASURE
from jaxdqn.studies.statistics import Interval
from jaxdqn.studies.summary import Analysis, count_truncations

_MAX_DECIMALS = 9


def format_estimate(value: float | None, interval: Interval | None = None, sign: str = "") -> str:
    """Formats "value [low, high]" so that no number other than 0 is rounded to 0.

    Args:
        value: The point estimate, or None if there are no data.
        interval: Its confidence interval, if it has one.
        sign: "+" to show the sign of positive numbers.
    """
    if value is None:
        return "no data"
    numbers = [round(number, _MAX_DECIMALS) + 0.0 for number in (value, *(interval or ()))]
    magnitude = max(map(abs, numbers))
    decimals = 0 if magnitude >= 1000 else max(1, _count_decimals(magnitude) + 1)
    if interval:
        decimals = max(decimals, _count_decimals((interval[1] - interval[0]) / 2))
    value_text, *bounds = (
        f"{number:{sign},.{decimals if round(number, decimals) else _count_decimals(number)}f}"
        for number in numbers
    )
    return f"{value_text} [{', '.join(bounds)}]" if bounds else value_text


def _count_decimals(number: float) -> int:
    """Returns the position of the first significant digit after the decimal point."""
    return min(_MAX_DECIMALS, -math.floor(math.log10(abs(number)))) if number else 0


def format_measure_name(name: str) -> str:
    return "episode length" if name == LENGTH_MEASURE else name


def format_verdict(result: dict[str, Any]) -> str:
    """Formats a comparison's verdict, with the seeds that would decide an undecided one."""
    is_plannable = result.get("effect") and result["difference_interval"]
    if result["verdict"] != statistics.UNDECIDED or not is_plannable:
        return str(result["verdict"])
    count = result["seeds_needed"] or f"over {statistics.MAX_SEED_COUNT:,}"
    effect = format_estimate(result["effect"])
    return f"{result['verdict']}; {count} seeds would detect a difference of {effect}"


def format_findings(analysis: Analysis) -> list[str]:
    """Returns one finding on the primary measure for each comparison, or for each lone arm."""
    summary = analysis.summary
    aggregate = summary["aggregate"]
    if len(analysis.suite.games) > 1 and len(aggregate) == 1 and analysis.suite.is_normalized:
        return [
            _format_aggregate(arm, result) + _format_caveats(analysis, arm, arm)
            for arm, result in aggregate.items()
        ]
    if compared_arms := [arm for arm in aggregate if "comparison" in aggregate[arm]]:
        return [_format_suite_comparison(analysis, arm) for arm in compared_arms]
    findings = []
    for name, game in summary["games"].items():
        location = _format_location(analysis, name)
        for arm, result in game["arms"].items():
            if arm != game["baseline"]:
                findings.append(_format_game_comparison(analysis, arm, name))
            elif len(game["arms"]) == 1 and result["seeds"]:
                final = result["measures"]["final"]
                score = format_estimate(final["mean"], final["interval"])
                seeds = _format_count(len(result["seeds"]), "seed")
                findings.append(f"{arm}{location}: final {summary['score']} {score}, from {seeds}.")
    return findings


def _format_location(analysis: Analysis, game_name: str) -> str:
    return f" in {game_name}" if len(analysis.games) > 1 else ""


def _format_count(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def _format_aggregate(arm: str, result: dict[str, Any]) -> str:
    text = (
        f"{arm}: IQM of the final human-normalised score "
        f"{format_estimate(result['iqm'], result['iqm_interval'])}, from {result['game_count']} "
        f"games and {_format_count(result['seed_count'], 'seed')}."
    )
    if "atari5_percent" in result:
        estimate = format_estimate(result["atari5_percent"], result["atari5_percent_interval"])
        text += f" Atari-5 estimate of the Atari-57 median, in percent: {estimate}."
    return text


def _format_suite_comparison(analysis: Analysis, arm: str) -> str:
    summary = analysis.summary
    baseline, primary = summary["baseline"], format_measure_name(summary["primary"])
    own = summary["aggregate"][arm]
    result = own["comparison"]
    text = f"{arm} against {baseline}: {format_verdict(result)}."
    if "difference" in result:
        difference = format_estimate(result["difference"], result["difference_interval"], "+")
        text += f" Difference in the IQM of human-normalised {primary}: {difference}."
    probability = format_estimate(
        result["probability_of_improvement"], result["probability_of_improvement_interval"]
    )
    text += (
        f" Probability of improvement in {primary}: {probability}, from {own['game_count']} games "
        f"with {own['seed_count']} and {summary['aggregate'][baseline]['seed_count']} seeds."
    )
    verdicts = collections.Counter(
        game["arms"][arm]["measures"][summary["primary"]].get("verdict", "")
        for game in summary["games"].values()
        if arm in game["arms"]
    )
    if counts := [
        f"{verdict} in {count} of {len(summary['games'])}"
        for verdict, count in sorted(verdicts.items())
        if verdict.endswith(("better", "worse"))
    ]:
        text += f" Game by game: {', '.join(counts)}."
    return text + _format_caveats(analysis, arm, baseline)


def _format_game_comparison(analysis: Analysis, arm: str, game_name: str) -> str:
    game, location = analysis.summary["games"][game_name], _format_location(analysis, game_name)
    baseline, primary = game["baseline"], analysis.summary["primary"]
    result = game["arms"][arm]["measures"][primary]
    difference = format_estimate(result["difference"], result["difference_interval"], "+")
    seed_counts = " and ".join(str(len(game["arms"][name]["seeds"])) for name in (arm, baseline))
    return (
        f"{arm} against {baseline}{location}: {format_verdict(result)}. Difference in "
        f"{format_measure_name(primary)}: {difference}, from {seed_counts} seeds."
    ) + _format_caveats(analysis, arm, baseline, game_name)


def _format_caveats(analysis: Analysis, arm: str, baseline: str, game_name: str = "") -> str:
    summary, sentences = analysis.summary, []
    donors = summary["arms"][arm]["donors"]
    if len(donors) == 1:
        sentences.append(f"The result is for the one donor {donors[0]}.")
    for flag in AGENT_FLAGS:
        checksums = set(get_input_checksums(analysis.curves, arm, flag))
        if flag != "transfer_from" and len(checksums) == 1:
            sentences.append(f"The result is for one --{flag}.")
    if flags := analysis.record.common_sources.get(arm):
        sources = " and ".join(f"one {flag}" for flag in flags)
        sentences.append(f"The result is for {sources}, which all its donors had.")
    differences = summary["differences"] if summary["score"] == EVALUATION_METRIC else {}
    if flags := [
        flag
        for flag, values in differences.items()
        if flag.removeprefix("--") in EVALUATION_OPTIONS and values[arm] != values[baseline]
    ]:
        sentences.append(f"The arms were evaluated with different {', '.join(flags)}.")
    # An agent that stalls can have a higher return than one that plays and loses.
    truncations = {
        name: count_truncations(analysis.record, analysis.curves, name, game_name)
        for name in (arm, baseline)
        if summary["score"] != REWARD_RATE_METRIC
    }
    if counts := " and ".join(f"{count} in {name}" for name, count in truncations.items() if count):
        sentences.append(f"Truncated episodes count with their score so far: {counts}.")
    return "".join(f" {sentence}" for sentence in sentences)
