"""Options of the `study` and `report` commands."""

import dataclasses
import functools
import re

from jaxdqn.config import games
from jaxdqn.config.option_spec import define_option
from jaxdqn.config.parsers import (
    make_choice_parser,
    make_float_parser,
    make_int_parser,
    make_optional_parser,
    parse_bool,
    parse_local_path,
    parse_seeds,
)
from jaxdqn.errors import UserError, prefix_errors

SUITES = ("atari3", "atari5", "atari10", "atari57", "atari100k")
EVALUATION_METRIC, REWARD_RATE_METRIC = "eval/return", "train/reward_per_step"
SCORE_METRICS = (EVALUATION_METRIC, "train/return_100", REWARD_RATE_METRIC)

_define_study = functools.partial(define_option, trainers=(), commands=("study",), fixed=False)
_define_report = functools.partial(_define_study, commands=("study", "report"))


def parse_games(text: str) -> tuple[str, ...]:
    """Parses a comma-separated list of games and suites. Suites are not expanded."""
    names = []
    for word in filter(None, map(str.strip, text.split(","))):
        suite = re.sub(r"[-_ ]", "", word.lower())
        with prefix_errors(word):
            if suite.startswith("atari") and suite not in SUITES:
                raise UserError(f"no such suite; give one of {', '.join(SUITES)}")
            names.append(suite if suite in SUITES else games.parse_game(word))
    return tuple(names)


parse_margin = make_float_parser(1e-9, 1e9)
parse_score_metric = make_choice_parser(*SCORE_METRICS)


@dataclasses.dataclass(frozen=True, kw_only=True)
class StudyOptions:
    """Study"""

    study: str = _define_study("", parse_local_path, "TOML file of arms, games, seeds and stages.")
    seeds: tuple[int, ...] = _define_study(5, parse_seeds, "A count, or a list such as 3,4,5.")
    games: tuple[str, ...] = _define_study(
        (), parse_games, f"Games of every arm: a list, or {', '.join(SUITES)}."
    )
    source_games: tuple[str, ...] = _define_study(
        (), parse_games, "Games to train donors in, for a transfer matrix."
    )
    score: str | None = _define_report(
        None,
        make_optional_parser(parse_score_metric),
        f"Metric to compare: {', '.join(SCORE_METRICS)}. Empty: the first that the runs log.",
    )
    margin: float | None = _define_study(
        None,
        make_optional_parser(parse_margin),
        "Smallest difference that matters. With --games it is human-normalised.",
    )
    baseline: str = _define_report("", str, "Arm to compare the others with. Empty: the first.")
    wall_time: bool = _define_report(False, parse_bool, "Also plot scores against wall time.")
    parallel: int = _define_study(
        0, make_int_parser(0, 4096), "Maximum concurrent runs. 0: all that fit."
    )
    task: int | None = _define_study(
        None, make_optional_parser(make_int_parser(0)), "Execute only the run with this index."
    )
    dry_run: bool = _define_study(
        False, parse_bool, "Validate and list the runs, estimate their time, and start none."
    )
