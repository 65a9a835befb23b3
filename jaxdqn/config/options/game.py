"""Options of the game and its protocol."""

import dataclasses
import functools

from jaxdqn.config import games
from jaxdqn.config.option_spec import AGENT_TRAINERS, define_option
from jaxdqn.config.parsers import (
    make_choice_parser,
    make_int_parser,
    make_optional_parser,
    parse_bool,
    parse_sticky_probability,
)

# `evaluate` and `play` take such an option from the agent, unless the user gives it.
_define_overridable_option = functools.partial(define_option, commands=("evaluate", "play"))


@dataclasses.dataclass(frozen=True, kw_only=True)
class GameOptions:
    """Game"""

    game: str = _define_overridable_option(
        "Pong", games.parse_game, "Atari game, such as Pong or ALE/Breakout-v5."
    )
    mode: int | None = _define_overridable_option(
        None, make_optional_parser(make_int_parser(0)), "ALE game mode. Empty: the game's default."
    )
    difficulty: int | None = _define_overridable_option(
        None, make_optional_parser(make_int_parser(0)), "ALE difficulty. Empty: the game's default."
    )
    action_set: str = define_option(
        "minimal", games.parse_action_set, "minimal, full, or a list such as NOOP,RIGHT,LEFT."
    )
    sticky_actions: float = _define_overridable_option(
        0.0,
        parse_sticky_probability,
        "Probability that a frame repeats the last action. true: 0.25.",
    )
    life_signal: bool = define_option(
        True,
        parse_bool,
        "A lost life ends bootstrapping; the episode continues.",
        trainers=AGENT_TRAINERS,
    )
    clip_rewards: bool = define_option(
        True, parse_bool, "Learn from the sign of each reward.", trainers=AGENT_TRAINERS
    )
    noop_max: int = _define_overridable_option(
        30,
        make_int_parser(0, 1000),
        "Maximum no-op frames at the start of an episode. EnvPool 1.2 treats 0 as 1.",
    )
    fire_on_reset: bool = _define_overridable_option(
        True, parse_bool, "Press FIRE at the start of an episode, in games that use it."
    )
    max_episode_steps: int = _define_overridable_option(
        27_000, make_int_parser(1), "Steps after which an episode is truncated."
    )
    one_game: bool = _define_overridable_option(
        False, parse_bool, "In Tennis, an episode is the first game of the set."
    )
    max_screen_rows: int = _define_overridable_option(
        0,
        make_choice_parser(0, games.CROPPED_SCREEN_ROWS, games.WHOLE_SCREEN_ROWS),
        "250: whole screens. 210: crop taller screens, as EnvPool 1.2 does. 0: automatic.",
        automatic=True,
        stored_default=str(games.CROPPED_SCREEN_ROWS),
    )
    action_encoding: int = _define_overridable_option(
        0,
        make_choice_parser(0, games.LEGAL_INDEX_ENCODING, games.ALE_ID_ENCODING),
        "2: ALE action ids. 1: jaxdqn 0.1's, which differ in Skiing and LostLuggage. 0: automatic.",
        automatic=True,
        stored_default=str(games.LEGAL_INDEX_ENCODING),
    )
