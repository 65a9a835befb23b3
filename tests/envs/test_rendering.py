import cv2
import numpy as np
import pytest

from jaxdqn import Config
from jaxdqn.envs.atari import AtariEnv
from jaxdqn.envs.rendering import merge_flickering_sprites
from tests import toy


def render_steps(config, step_count):
    """Returns the screens and `TimeStep`s of an env under random actions."""
    rng, screens, timesteps = np.random.default_rng(0), [], []
    with AtariEnv(config, 1, rng, render=True) as env:
        for _ in range(step_count):
            timesteps.append(env.receive())
            screens.append(env.render())
            env.send(rng.choice(config.action_ids, 1))
    return screens, timesteps


def draw_screen(column=None, color=255, size=4):
    screen = np.full((60, 60, 3), 128, np.uint8)
    if column is not None:
        screen[20 : 20 + size, column : column + size] = color
    return screen


@pytest.mark.parametrize("visible_index", range(4))
@pytest.mark.parametrize(("color", "size"), [(255, 4), (0, 4), (255, 30)])
def test_sprite_on_one_screen_of_four_is_kept(visible_index, color, size):
    screens = [draw_screen()] * 4
    screens[visible_index] = expected = draw_screen(10, color, size)
    np.testing.assert_array_equal(merge_flickering_sprites(screens), expected)


def test_moving_sprite_is_drawn_once():
    screens = [draw_screen(column) for column in (10, 15, 20, 25)]
    np.testing.assert_array_equal(merge_flickering_sprites(screens), screens[-1])


def test_asteroids_screen_has_ship_and_asteroids():
    """The game draws them on alternate emulator frames."""
    screens, _ = render_steps(Config(game="Asteroids", action_set="NOOP,LEFT"), 20)
    for screen in screens[5:]:
        is_ship = (screen[18:] == (240, 128, 128)).all(axis=-1)
        assert is_ship.sum() > 5 and (screen[18:].any(axis=-1) & ~is_ship).sum() > 200


@pytest.mark.parametrize(
    ("settings", "step_count"),
    [({"max_episode_steps": 50}, 100), (toy.TENNIS, 350), ({"game": "Breakout"}, 300)],
    ids=["truncation", "one_game", "game_over"],
)
def test_screens_match_observations_across_resets(settings, step_count):
    screens, timesteps = render_steps(Config(**settings, sticky_actions=0.25), step_count)
    assert any(timestep.last[0] for timestep in timesteps[:-30])
    greys = [cv2.cvtColor(screen, cv2.COLOR_RGB2GRAY) for screen in screens]
    resized = np.array([cv2.resize(x, (84, 84), interpolation=cv2.INTER_AREA) for x in greys], int)
    # An observation is the maximum of two screens, so it is no darker than the last one. The
    # exception is a step in which a sprite disappears.
    is_brighter = resized - np.array([timestep.frames[0, 0] for timestep in timesteps]) > 8
    assert (is_brighter.sum(axis=(1, 2)) > 4).sum() <= 3
