"""Checks every game against ale-py, and trains a toy DQN agent on it.

    python experiments/benchmarks/all_games.py [GAME ...]

Needs the dev extra. All runs use 18 actions, so the networks compile once. A game that jaxdqn
refuses is listed with the cause. The exit code is 1 if a game differs from ale-py.
"""

import collections
import contextlib
import io
import re
import sys
import tempfile

import ale_py
import cv2
import numpy as np

import jaxdqn
from jaxdqn.config import games
from jaxdqn.config.constants import FRAME_SIZE
from jaxdqn.envs.atari import FRAME_SKIP, AtariEnv, resolve_game_options

TRAINING_SETTINGS = {
    "action_set": "full",
    "network": "small",
    "frame_size": 42,
    "background": "keep",
    "num_envs": 1,
    "num_devices": 1,
    "batch_size": 8,
    "update_every": 8,
    "learning_starts": 100,
    "replay_capacity": 400,
    "total_steps": 300,
    "eval_every": 0,
}


def load_ale(game: str, seed: int) -> ale_py.ALEInterface:
    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    ale = ale_py.ALEInterface()
    ale.setInt("random_seed", seed)
    ale.setFloat("repeat_action_probability", 0)
    # A capital letter starts a word of the ROM's name, and so does TicTacToe3d's "3d".
    ale.loadROM(ale_py.roms.get_rom_path(re.sub(r"\B([A-Z]|3d)", r"_\1", game).lower()))
    return ale


def get_game_spec(ale: ale_py.ALEInterface) -> games.GameSpec:
    return games.GameSpec(
        screen_rows=ale.getScreenDims()[0],
        minimal_actions=tuple(action.value for action in ale.getMinimalActionSet()),
        legal_actions=tuple(action.value for action in ale.getLegalActionSet()),
        difficulties=tuple(ale.getAvailableDifficulties()),
        modes=tuple(ale.getAvailableModes()),
    )


def find_difference(config: jaxdqn.Config, pass_count: int = 6) -> str | None:
    """Returns the first difference between `AtariEnv` and ale-py, if any.

    Both take all 18 actions for 3 steps each, in `pass_count` random orders or until game over.

    Args:
        config: A game and its variant, with `noop_max=1` and `fire_on_reset=False`.
        pass_count: The number of passes over the actions.
    """
    # The seed that AtariEnv draws below. Adventure's layout depends on it.
    ale = load_ale(config.game, int(np.random.default_rng(0).integers(2**31 - 1)))
    if (spec := get_game_spec(ale)) != games.GAME_SPECS[config.game]:
        return f"games.csv should have {spec}"
    if config.mode is not None:
        ale.setMode(config.mode)
    if config.difficulty is not None:
        ale.setDifficulty(config.difficulty)
    ale.reset_game()
    ale.act(games.NOOP)

    screen_rows = resolve_game_options(config).max_screen_rows
    rng = np.random.default_rng(1)
    passes = [rng.permutation(len(games.ACTION_NAMES)) for _ in range(pass_count)]
    with AtariEnv(config, 1, np.random.default_rng(0)) as env:
        env.receive()
        for step, action in enumerate(np.concatenate(passes).repeat(3)):
            env.send(np.array([action]))
            reward, screens = 0, []
            for _ in range(FRAME_SKIP):
                reward += ale.act(action)
                screens.append(ale.getScreenGrayscale()[:screen_rows])
            expected_frame = cv2.resize(
                np.maximum(*screens[-2:]), (FRAME_SIZE, FRAME_SIZE), interpolation=cv2.INTER_AREA
            )
            timestep = env.receive()
            if timestep.last[0] and ale.game_over():
                break
            pixel_error = cv2.absdiff(timestep.frames[0, 0], expected_frame).max()
            if timestep.last[0] or timestep.raw_reward[0] != reward or pixel_error > 1:
                return f"step {step} ({games.ACTION_NAMES[action]}) differs from ale-py's"
    return None


def train_game(game: str) -> str:
    """Returns "trained", or the cause for which jaxdqn refuses the game."""
    with tempfile.TemporaryDirectory() as workdir, contextlib.redirect_stderr(io.StringIO()):
        try:
            jaxdqn.train(jaxdqn.Config(game=game, workdir=workdir, **TRAINING_SETTINGS))
        except jaxdqn.UserError as error:
            return f"refused: {error}"
    return "trained"


def main() -> int:
    counts: collections.Counter[str] = collections.Counter()
    for game in map(games.parse_game, sys.argv[1:] or games.GAME_SPECS):
        spec, outcome = games.GAME_SPECS[game], train_game(game)
        config = jaxdqn.Config(
            game=game,
            # Training used the default variant.
            mode=spec.modes[-1],
            difficulty=spec.difficulties[-1],
            noop_max=1,
            fire_on_reset=False,
            max_screen_rows=0 if outcome == "trained" else games.CROPPED_SCREEN_ROWS,
        )
        difference = find_difference(config)
        print(f"{game}: {difference or 'matches ale-py'}; {outcome}", flush=True)
        counts.update(["different" if difference else "matching", outcome.partition(":")[0]])
    print(", ".join(f"{count} {name}" for name, count in counts.items()))
    return int(counts["different"] > 0)


if __name__ == "__main__":
    sys.exit(main())
