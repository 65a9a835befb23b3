"""Parallel Atari environments on EnvPool.

An episode's last frame arrives with `last` set. The next step ignores its action and returns the
first frame of a new episode, so that pair of frames is not a transition.
"""

import dataclasses
import functools
import textwrap
from typing import Any, NamedTuple, Self

import envpool
import numpy as np

from jaxdqn.config import games
from jaxdqn.config.config import Config
from jaxdqn.config.constants import FRAME_SIZE
from jaxdqn.envs.rendering import Renderer
from jaxdqn.errors import UserError
from jaxdqn.runtime import devices

FRAME_SKIP = 4
_TENNIS_GAMES_WON_ADDRESSES = [71, 72]  # In RAM. Counting rewards instead would fail at deuce.
_UPGRADE_COMMAND = "pip install 'envpool>=1.4'"


class Episode(NamedTuple):
    """One playthrough, over all its lives."""

    score: float  # Unclipped.
    length: int  # In steps.
    truncated: bool  # Ended by --max_episode_steps.


class TimeStep(NamedTuple):
    """The result of one step. Each array has a row for each of the N envs that took it."""

    frames: np.ndarray  # uint8 [N, stack, 84, 84], newest last.
    reward: np.ndarray  # float32 [N], clipped with --clip_rewards.
    terminal: np.ndarray  # bool [N]. No bootstrapping: game over, or a lost life (--life_signal).
    last: np.ndarray  # bool [N]. The episode ended, by game over or by truncation.
    episodes: dict[int, Episode]  # The episodes that ended, by env index.
    raw_reward: np.ndarray  # float32 [N], unclipped.


class AtariEnv:
    """A context manager in which `send` starts an asynchronous step and `receive` waits for it.

    The first `receive` needs no `send`, and returns each env's first frame.
    """

    def __init__(
        self,
        config: Config,
        num_envs: int,
        rng: np.random.Generator,
        *,
        stack: int = 1,
        render: bool = False,
    ) -> None:
        """Loads the emulators, during which EnvPool holds the GIL, and starts the first reset.

        Args:
            config: The game options and `env_threads`. Automatic options may still be 0.
            num_envs: The number of parallel environments.
            rng: The source of each env's seed.
            stack: The number of frames in an observation.
            render: Whether `render` may be called.

        Raises:
            UserError: As `resolve_game_options` does.
        """
        config = resolve_game_options(config)
        self.num_envs = num_envs
        self._clip_rewards, self._life_signal = config.clip_rewards, config.life_signal
        self._is_one_game_tennis = is_one_game_tennis(config)
        self._action_indices = np.array(_get_action_indices(config), np.int32)
        self._frame_rows = _get_frame_rows(config)
        self._scores = np.zeros(num_envs)
        self._lives = np.zeros(num_envs, np.int32)
        self._needs_reset = np.zeros(num_envs, bool)
        self._stepped_envs: np.ndarray | slice = slice(None)
        self._is_step_pending = False
        self._first_env_action = np.zeros(1, np.int32)

        # Given one seed, EnvPool counts up from it, so adjacent seeds would share episodes.
        seeds = rng.integers(2**31 - 1, size=num_envs).tolist()
        make_pool = functools.partial(_make_pool, config)
        self._pool = make_pool(
            seeds,
            num_threads=min(num_envs, config.env_threads or devices.get_core_count()),
            frame_skip=FRAME_SKIP,
            max_episode_steps=config.max_episode_steps,
            stack_num=stack,
            img_height=self._frame_rows,
        )
        self._renderer = (
            Renderer(functools.partial(make_pool, seeds[:1]), FRAME_SKIP) if render else None
        )
        self._pool.async_reset()

    def send(self, actions: np.ndarray, envs: np.ndarray | None = None) -> None:
        """Starts a step.

        Args:
            actions: int [N] ALE action ids.
            envs: int [N] indices of the envs to step. By default, all of them.
        """
        # EnvPool has no bounds checks.
        actions, env_count = np.asarray(actions), self.num_envs if envs is None else len(envs)
        if (
            actions.shape != (env_count,)
            or actions.min() < 0
            or actions.max() >= len(games.ACTION_NAMES)
        ):
            raise ValueError(f"expected {env_count} ALE action ids from 0 to 17, got {actions}")
        indices = self._action_indices[actions]
        self._pool.send(indices, envs)
        self._stepped_envs = slice(None) if envs is None else np.array(envs)
        self._is_step_pending = True
        if self._renderer:
            self._first_env_action = indices[:1] if envs is None else indices[envs == 0]

    def receive(self) -> TimeStep:
        """Waits for the step in progress, and returns its rows in the order that `send` had."""
        frames, reward, _, truncated, info = self._pool.recv()
        self._is_step_pending = False
        envs, lengths, lives = self._stepped_envs, info["elapsed_step"], info["lives"]
        if self._renderer:
            self._update_renderer(self._renderer, info)

        game_over = info["terminated"].astype(bool)
        if self._is_one_game_tennis:
            game_over |= info["ram"][:, _TENNIS_GAMES_WON_ADDRESSES].any(axis=1)
            # EnvPool stepped past the end of the first game, so a reset replaces that step.
            if (is_reset := self._needs_reset[envs]).any():
                frames[is_reset] = self._pool.reset(info["env_id"][is_reset])[0]
                for array in (reward, truncated, game_over, lengths):
                    array[is_reset] = 0
            self._needs_reset[envs] = game_over
        terminal, last = game_over, game_over | truncated

        # EnvPool's `episodic_life` resets the env, which would drop frames and their rewards.
        if self._life_signal:
            terminal = game_over | ((lives < self._lives[envs]) & (lengths > 0))
            self._lives[envs] = lives

        self._scores[envs] += reward
        episodes = {}
        for row in last.nonzero()[0]:
            env = int(info["env_id"][row])
            episodes[env] = Episode(float(self._scores[env]), int(lengths[row]), not game_over[row])
            self._scores[env] = 0

        if self._frame_rows != FRAME_SIZE:
            frames = frames[:, :, :FRAME_SIZE].copy()
        clipped_reward = np.sign(reward) if self._clip_rewards else reward
        return TimeStep(frames, clipped_reward, terminal, last, episodes, reward)

    def render(self) -> np.ndarray:
        """Returns env 0's RGB screen after the latest `receive`, with its flickering sprites.

        Returns:
            uint8 [rows, 160, 3]. `rows` is 210, or up to 250 in tall games with EnvPool 1.4.
        """
        if not self._renderer:
            raise RuntimeError("render() requires AtariEnv(..., render=True)")
        return self._renderer.render()

    def _update_renderer(self, renderer: Renderer, info: dict[str, np.ndarray]) -> None:
        """Repeats each step and reset of env 0, so that both emulators stay in the same state."""
        for length in info["elapsed_step"][info["env_id"] == 0]:
            if length:
                renderer.step(self._first_env_action)
            else:
                renderer.reset()
            if self._needs_reset[0]:
                renderer.reset()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        # A pending step must finish, since its threads reference the action array. A pending
        # first reset has no such array, costs as much as 20 steps, and is abandoned.
        if self._is_step_pending:
            self._pool.recv()
        self._pool.close()
        del self._pool, self._renderer  # Only the destructor joins EnvPool's threads.


def resolve_game_options(config: Config) -> Config:
    """Returns `config` with a value for each automatic game option that is 0.

    Raises:
        UserError: The game lacks the mode or difficulty, or the installed EnvPool cannot provide
            the screen of the game or of the source game.
    """
    spec = games.GAME_SPECS[config.game]
    for name, choices in (("mode", spec.modes), ("difficulty", spec.difficulties)):
        if (value := getattr(config, name)) not in (None, *choices):
            listed = textwrap.shorten(", ".join(map(str, choices)), 200, placeholder=" ...")
            raise UserError(f"--{name}={value}: {config.game} has no such {name}; it has {listed}")

    tall_games = [game for game in (config.game, config.source_game) if game and _is_tall(game)]
    # A run without a tall game stores the same value with every EnvPool version.
    is_cropped = tall_games and not _has_envpool_1_4()
    automatic_rows = games.CROPPED_SCREEN_ROWS if is_cropped else games.WHOLE_SCREEN_ROWS
    for game in tall_games:
        _check_screen(game, config.max_screen_rows)
    return dataclasses.replace(
        config,
        max_screen_rows=config.max_screen_rows or automatic_rows,
        action_encoding=config.action_encoding or games.ALE_ID_ENCODING,
    )


def check_model_compatibility(model_config: Config, env_config: Config) -> None:
    """Refuses an env whose screen or action ids differ from those that a model was trained on.

    Args:
        model_config: The stored settings of an agent, or of one domain of a translator.
        env_config: The settings of the env that the model will observe, for the same game.
    """
    env_config = resolve_game_options(env_config)
    game = env_config.game
    is_relevant = {
        "max_screen_rows": _is_tall(game),
        "action_encoding": _has_illegal_actions(game),
    }
    for name in filter(is_relevant.get, is_relevant):
        expected, actual = getattr(model_config, name), getattr(env_config, name)
        if expected not in (0, actual):
            raise UserError(
                f"it was trained on {game} with --{name}={expected}, and this run has {actual}; "
                f"give --{name}={expected}"
            )


def describe_protocol(config: Config) -> str:
    """Returns one line with the protocol in effect, for the banner of a run or an evaluation."""
    config = resolve_game_options(config)
    spec = games.GAME_SPECS[config.game]
    is_legacy = config.action_encoding == games.LEGAL_INDEX_ENCODING
    parts = [
        f"one game of {config.game}" if is_one_game_tennis(config) else config.game,
        config.mode is not None and f"mode {config.mode}",
        config.difficulty is not None and f"difficulty {config.difficulty}",
        f"{len(config.action_ids)} actions",
        is_legacy and _has_illegal_actions(config.game) and "action ids of jaxdqn 0.1",
        spec.screen_rows > config.max_screen_rows
        and f"screen cropped to {config.max_screen_rows} of {spec.screen_rows} rows",
        f"sticky actions {config.sticky_actions:g}",
        f"up to {_get_noop_max(config)} no-ops",
        f"FIRE on reset {'on' if _is_fire_pressed_on_reset(config) else 'off'}",
        f"life signal {'on' if config.life_signal else 'off'}",
        f"rewards {'clipped' if config.clip_rewards else 'unclipped'}",
        f"truncated at {config.max_episode_steps} steps",
    ]
    return "Game: " + ", ".join(part for part in parts if part)


def is_one_game_tennis(config: Config) -> bool:
    """Returns whether an episode is the first game of a Tennis set."""
    return config.one_game and config.game == "Tennis"


def _make_pool(config: Config, seeds: list[int], **options: Any) -> Any:
    """Returns an EnvPool with an env for each seed, whose actions index the legal actions."""
    variant = {"mode": config.mode, "difficulty": config.difficulty}
    return envpool.make_gymnasium(
        f"{config.game}-v5",
        num_envs=len(seeds),
        env_seed=seeds,
        full_action_space=True,
        use_fire_reset=_is_fire_pressed_on_reset(config),
        repeat_action_probability=config.sticky_actions,
        noop_max=_get_noop_max(config),
        **{name: value for name, value in variant.items() if value is not None},
        **options,
    )


def _has_envpool_1_4() -> bool:
    """Returns whether EnvPool has whole screens and accepts `noop_max=0`."""
    return tuple(map(int, envpool.__version__.split(".")[:2])) >= (1, 4)


def _is_tall(game: str) -> bool:
    return games.GAME_SPECS[game].screen_rows > games.CROPPED_SCREEN_ROWS


def _has_illegal_actions(game: str) -> bool:
    return len(games.GAME_SPECS[game].legal_actions) < len(games.ACTION_NAMES)


def _is_fire_pressed_on_reset(config: Config) -> bool:
    return config.fire_on_reset and games.FIRE in games.MINIMAL_ACTIONS[config.game]


def _get_noop_max(config: Config) -> int:
    return config.noop_max if _has_envpool_1_4() else max(config.noop_max, 1)


def _get_action_indices(config: Config) -> list[int]:
    """Returns EnvPool's action index for each ALE action id. An illegal action becomes NOOP."""
    legal_actions = games.GAME_SPECS[config.game].legal_actions
    if config.action_encoding == games.LEGAL_INDEX_ENCODING:
        legal_actions = tuple(range(len(legal_actions)))
    return [
        legal_actions.index(action if action in legal_actions else games.NOOP)
        for action in range(len(games.ACTION_NAMES))
    ]


def _get_frame_rows(config: Config) -> int:
    """Returns the height to resize to, whose top 84 rows cover `config.max_screen_rows`."""
    if not _has_envpool_1_4():
        return FRAME_SIZE
    screen_rows = games.GAME_SPECS[config.game].screen_rows
    return FRAME_SIZE * screen_rows // min(screen_rows, config.max_screen_rows)


def _check_screen(game: str, max_screen_rows: int) -> None:
    """Raises `UserError` if the installed EnvPool cannot provide this screen of a tall game."""
    screen_rows, cropped_rows = games.GAME_SPECS[game].screen_rows, games.CROPPED_SCREEN_ROWS
    version = f"EnvPool {envpool.__version__}"
    if _has_envpool_1_4():
        # The crop must fall between two rows of the resized frame.
        if max_screen_rows == cropped_rows and FRAME_SIZE * screen_rows % cropped_rows:
            raise UserError(
                f"--max_screen_rows={cropped_rows}: {version} cannot reproduce EnvPool 1.2's "
                f"cropped screen of {game}; run pip install 'envpool<1.4', or evaluate on the "
                f"whole screen with --max_screen_rows={games.WHOLE_SCREEN_ROWS}"
            )
    elif max_screen_rows == games.WHOLE_SCREEN_ROWS:
        raise UserError(
            f"--max_screen_rows={max_screen_rows} requires all {screen_rows} rows of {game}, but "
            f"{version} crops the screen to {cropped_rows}; run {_UPGRADE_COMMAND}"
        )
    elif not max_screen_rows and game in games.GAMES_WITH_TALL_PLAY_AREA:
        raise UserError(
            f"{version} crops the screen of {game} to {cropped_rows} of {screen_rows} rows, which "
            f"removes part of the play area; run {_UPGRADE_COMMAND}"
        )
