"""Every game's actions and screen, for new runs and stored runs, on either EnvPool version."""

import shutil

import cv2
import envpool
import numpy as np
import pytest

import jaxdqn
from jaxdqn import Config, UserError
from jaxdqn.config.games import GAME_SPECS
from jaxdqn.envs.atari import (
    AtariEnv,
    check_model_compatibility,
    describe_protocol,
    resolve_game_options,
)
from jaxdqn.main import main
from tests import toy
from tests.envs.rollouts import HAS_ENVPOOL_1_4, collect_timesteps, get_frame_checksum

FIXTURES = toy.ROOT / "tests/fixtures/format1"
EXTENSION = toy.ROOT / "tests/fixtures/tiny_torso.py"


def test_table_has_every_envpool_game():
    specs = envpool.registration.registry.specs
    expected = {name for name in specs if specs[name][0] == "envpool.atari"}
    assert {f"{game}-v5" for game in GAME_SPECS} == expected


def test_every_game_steps_with_all_actions_or_is_refused():
    refused_games = []
    for game in GAME_SPECS:
        try:
            timesteps = collect_timesteps(Config(game=game), 18, range(18))
        except UserError as error:
            assert game in str(error) and "envpool>=1.4" in str(error)
            refused_games.append(game)
        else:
            assert any(timestep.frames.any() for timestep in timesteps), game
    expected = [] if HAS_ENVPOOL_1_4 else ["Adventure", "AirRaid", "KingKong", "SpaceWar"]
    assert refused_games == expected


@pytest.mark.parametrize(
    "settings",
    [{"game": "Skiing"}, {"game": "LostLuggage"}, {"game": "Breakout", "mode": 8, "difficulty": 1}],
    ids=str,
)
def test_actions_have_same_effect_as_in_ale_py(settings):
    pytest.importorskip("ale_py")
    from experiments.benchmarks.all_games import find_difference

    config = Config(**settings, noop_max=1, fire_on_reset=False)
    assert find_difference(config, pass_count=3) is None


@pytest.mark.parametrize(
    ("run_name", "expected_checksum", "expected_note"),
    [("skiing", 431967513, "action ids"), ("king_kong", 275946218, "210 of 250 rows")],
)
def test_stored_run_resumes_with_its_original_env(
    run_name, expected_checksum, expected_note, tmp_path, capsys
):
    """The checksums are those of the first release, with EnvPool 1.2."""
    workdir = shutil.copytree(FIXTURES / run_name, tmp_path / run_name)
    flags = [f"--flagfile={workdir}/config.flags", f"--workdir={workdir}"]
    assert main([*flags, f"--extension={EXTENSION}", "--total_steps=10"]) == 0
    assert expected_note in capsys.readouterr().err
    agent = jaxdqn.load_agent(workdir, "latest", EXTENSION)
    assert agent.step == 10
    assert get_frame_checksum(collect_timesteps(agent.config, 60)) == expected_checksum


@pytest.mark.skipif(not HAS_ENVPOOL_1_4, reason="EnvPool 1.2 crops the screen")
def test_new_run_observes_whole_screen():
    with AtariEnv(Config(game="KingKong"), 1, np.random.default_rng(0), render=True) as env:
        frame, screen = env.receive().frames[0, 0], env.render()
    assert screen.shape == (250, 160, 3)
    grey = cv2.cvtColor(screen, cv2.COLOR_RGB2GRAY)
    expected = cv2.resize(grey, (84, 84), interpolation=cv2.INTER_AREA)
    assert cv2.absdiff(frame, expected).max() <= 1


@pytest.mark.parametrize(
    ("version", "settings", "expected"),
    [
        ("1.2.7", {"game": "Pong"}, 250),
        ("1.2.7", {"game": "Pacman"}, 210),
        ("1.2.7", {"source_game": "Pacman"}, 210),
        ("1.2.9", {"game": "KingKong"}, "envpool>=1.4"),
        ("1.2.7", {"source_game": "KingKong"}, "envpool>=1.4"),
        ("1.2.7", {"game": "KingKong", "max_screen_rows": 210}, 210),
        ("1.2.7", {"game": "Pacman", "max_screen_rows": 250}, "envpool>=1.4"),
        ("1.4.0", {"game": "KingKong"}, 250),
        ("1.10.0", {"game": "KingKong", "max_screen_rows": 210}, 210),
        ("1.4.0", {"game": "Carnival", "max_screen_rows": 210}, "envpool<1.4"),
    ],
    ids=str,
)
def test_screen_is_kept_or_refused(version, settings, expected, monkeypatch):
    monkeypatch.setattr(envpool, "__version__", version)
    if isinstance(expected, str):
        with pytest.raises(UserError, match=expected):
            resolve_game_options(Config(**settings))
    else:
        assert resolve_game_options(Config(**settings)).max_screen_rows == expected


@pytest.mark.skipif(HAS_ENVPOOL_1_4, reason="EnvPool 1.4 has the whole screen")
def test_new_run_with_cropped_play_area_is_refused(tmp_path, capsys):
    assert main([*toy.make_flags(game="KingKong"), f"--workdir={tmp_path}/run"]) == 2
    assert "envpool>=1.4" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("game", "expected_flag"),
    [("Skiing", "--action_encoding=1"), ("Pacman", "--max_screen_rows=210"), ("Pong", None)],
)
def test_stored_model_is_incompatible_only_with_a_changed_env(game, expected_flag, monkeypatch):
    monkeypatch.setattr(envpool, "__version__", "1.4.0")
    stored_config, new_config = Config.from_stored_settings({"game": game}), Config(game=game)
    check_model_compatibility(stored_config, stored_config)
    if expected_flag:
        with pytest.raises(UserError, match=expected_flag):
            check_model_compatibility(stored_config, new_config)
    else:
        check_model_compatibility(stored_config, new_config)
    assert (describe_protocol(stored_config) != describe_protocol(new_config)) == bool(
        expected_flag
    )
