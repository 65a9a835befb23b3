"""The Atari games of EnvPool, their actions and variants, and the standard protocols."""

import csv
import re
from pathlib import Path
from typing import Any, NamedTuple

from jaxdqn.errors import UserError, find_closest_match

# Indexed by the action ids of the Arcade Learning Environment (ALE).
ACTION_NAMES = (
    *("NOOP", "FIRE", "UP", "RIGHT", "LEFT", "DOWN", "UPRIGHT", "UPLEFT", "DOWNRIGHT", "DOWNLEFT"),
    *("UPFIRE", "RIGHTFIRE", "LEFTFIRE", "DOWNFIRE"),
    *("UPRIGHTFIRE", "UPLEFTFIRE", "DOWNRIGHTFIRE", "DOWNLEFTFIRE"),
)
NOOP = ACTION_NAMES.index("NOOP")
FIRE = ACTION_NAMES.index("FIRE")

# Values of --action_encoding. They differ only in games with fewer than 18 legal actions.
LEGAL_INDEX_ENCODING = 1  # An action id indexes the game's legal actions, as in jaxdqn 0.1.
ALE_ID_ENCODING = 2

# Values of --max_screen_rows.
CROPPED_SCREEN_ROWS = 210  # EnvPool 1.2 drops every row below.
WHOLE_SCREEN_ROWS = 250  # The tallest screen of any game.
# The other tall games have only a border or a status display (score, lives, timer) below row 210.
GAMES_WITH_TALL_PLAY_AREA = ("Adventure", "AirRaid", "KingKong", "SpaceWar")

# The flag settings of each standard evaluation protocol.
PROTOCOLS: dict[str, dict[str, Any]] = {
    # Machado et al. (2018), as Dopamine runs it.
    "machado": {
        "sticky_actions": 0.25,
        "noop_max": 0,
        "fire_on_reset": False,
        "life_signal": False,
        "max_episode_steps": 27_000,
    },
    # Kaiser et al. (2020), as Dopamine's DER and DrQ agents run it.
    "atari100k": {
        "sticky_actions": 0.0,
        "noop_max": 30,
        "fire_on_reset": False,
        "life_signal": True,
        "max_episode_steps": 27_000,
        "total_steps": 100_000,
    },
}


class GameSpec(NamedTuple):
    """What ALE reports of one game. EnvPool exposes only the sizes of the action sets."""

    screen_rows: int
    minimal_actions: tuple[int, ...]
    legal_actions: tuple[int, ...]  # ALE executes any other action as NOOP.
    difficulties: tuple[int, ...]
    modes: tuple[int, ...]


def _load_game_specs() -> dict[str, GameSpec]:
    """Reads games.csv, which experiments/benchmarks/all_games.py checks against ale-py."""

    def parse_ids(text: str) -> tuple[int, ...]:
        return tuple(range(len(ACTION_NAMES)) if text == "all" else map(int, text.split()))

    _, *rows = csv.reader(Path(__file__).with_suffix(".csv").read_text().splitlines())
    return {
        game: GameSpec(int(screen_rows), *map(parse_ids, id_lists))
        for game, screen_rows, *id_lists in rows
    }


GAME_SPECS = _load_game_specs()
MINIMAL_ACTIONS = {game: spec.minimal_actions for game, spec in GAME_SPECS.items()}


def parse_game(text: str) -> str:
    """Returns a game's canonical name, from its Gymnasium id, EnvPool id or ROM name."""
    name = re.sub(r"^ale/|(noframeskip|deterministic)?-v\d$|[-_ ]", "", text.lower())
    by_lowercase = {game.lower(): game for game in GAME_SPECS}
    if name not in by_lowercase:
        raise UserError(f"no such game; did you mean {find_closest_match(name, GAME_SPECS)}?")
    return by_lowercase[name]


def parse_action_set(text: str) -> str:
    """Returns "minimal", "full", or comma-separated names for a list of names or ALE ids."""
    if text.lower() in ("minimal", "full"):
        return text.lower()
    names_by_id = {str(action_id): name for action_id, name in enumerate(ACTION_NAMES)}
    names = [names_by_id.get(token, token) for token in text.upper().replace(",", " ").split()]
    if len(names) < 2 or len(set(names) & set(ACTION_NAMES)) < len(names):
        raise UserError(
            f"give minimal, full, or two or more distinct actions from {','.join(ACTION_NAMES)}"
        )
    return ",".join(names)


def parse_action_map(text: str) -> tuple[tuple[str, str], ...]:
    """Returns the (source, target) action names of "FROM:TO,FROM:TO,..."."""
    tokens = re.sub(r"\s*:\s*", ":", text.upper()).replace(",", " ").split()
    pairs = tuple(token.partition(":")[::2] for token in tokens)
    if len(dict(pairs)) < len(pairs) or not all(set(pair) <= set(ACTION_NAMES) for pair in pairs):
        raise UserError(
            f"give FROM:TO,FROM:TO,... with each FROM once, from {','.join(ACTION_NAMES)}"
        )
    return pairs


def get_action_ids(game: str, action_set: str) -> tuple[int, ...]:
    """Returns the ALE action id of each network output, for a result of `parse_action_set`."""
    if action_set == "minimal":
        return MINIMAL_ACTIONS[game]
    names = ACTION_NAMES if action_set == "full" else action_set.split(",")
    return tuple(ACTION_NAMES.index(name) for name in names)
