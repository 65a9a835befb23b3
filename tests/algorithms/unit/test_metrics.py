import envpool
import numpy as np
import pytest

from jaxdqn import Config
from jaxdqn.algorithms.unit import metrics
from jaxdqn.envs.preprocessing import Preprocessor, estimate_background
from tests import toy


def record_frames(config, actions):
    """Returns preprocessed frames, and the emulator's RAM at each."""
    pool = envpool.make_gymnasium(
        f"{config.game}-v5", num_envs=2, stack_num=1, full_action_space=True
    )
    pool.reset()
    steps = [pool.step(action_pair) for action_pair in actions]
    frames = np.concatenate([step[0][:, 0] for step in steps])
    processed = Preprocessor.from_config(config).prepare(frames, estimate_background(config))
    return np.asarray(processed), np.concatenate([step[4]["ram"] for step in steps]).astype(int)


def make_repeated_actions(choices):
    return np.random.default_rng(0).choice(choices, (75, 2)).repeat(4, axis=0)


TENNIS = Config(**toy.UNIT)


@pytest.fixture(scope="module")
def tennis():
    return record_frames(TENNIS, make_repeated_actions(TENNIS.action_ids))


@pytest.fixture(scope="module")
def pong():
    return record_frames(TENNIS.source, make_repeated_actions([0, 3, 4]))


def compute_correlation(actual, expected):
    is_visible = ~np.isnan(actual)
    return np.corrcoef(actual[is_visible], expected[is_visible])[0, 1]


def test_detector_matches_tennis_ram(tennis):
    # The addresses are from Anand et al. (2019). RAM counts the ball's height upward.
    frames, ram = tennis
    positions = metrics.detect_objects(frames)
    assert not np.isnan(positions.top).any() and not np.isnan(positions.bottom).any()
    assert (
        np.mean(~np.isnan(positions.ball)) > 0.3
    )  # Between points there is none, or it is in hand.
    assert compute_correlation(positions.top[:, 1], ram[:, 26]) > 0.95
    assert compute_correlation(positions.bottom[:, 1], ram[:, 27]) > 0.95
    assert compute_correlation(positions.ball[:, 1], ram[:, 16]) > 0.95
    assert compute_correlation(positions.ball[:, 0], ram[:, 55]) < -0.9


def test_detector_finds_pong_agent_at_top(pong):
    frames, ram = pong
    positions = metrics.detect_objects(frames)
    assert compute_correlation(positions.top[:, 1], ram[:, 51]) > 0.95
    assert compute_correlation(positions.ball[:, 0], ram[:, 49]) < -0.95


def test_action_map_moves_both_agents_in_same_direction():
    # RIGHT and LEFT in Pong, and LEFTFIRE and RIGHTFIRE in Tennis.
    for config, actions in ((TENNIS.source, [3, 4]), (TENNIS, [12, 11])):
        frames, _ = record_frames(config, np.tile(actions, (20, 1)))
        leftward, rightward = np.nanmean(
            metrics.detect_objects(frames).top[:, 1].reshape(-1, 2), axis=0
        )
        assert leftward + 10 < rightward


def test_identity_mirror_and_empty_translations_score_low(pong, tennis):
    paddles, players = pong[0][::4], tennis[0]
    real = metrics.measure_translation(players[1::4], players[1::4], players[::2])
    unchanged = metrics.measure_translation(paddles, paddles, players[::2])
    assert unchanged["ball_kept"] == 1 and unchanged["top_column_r"] == pytest.approx(1)
    assert (
        metrics.compute_translation_score(unchanged)
        < 0.7
        < 0.9
        < metrics.compute_translation_score(real)
    )
    assert metrics.measure_translation(paddles, paddles[..., ::-1], players)["top_column_r"] < -0.99
    assert (
        metrics.compute_translation_score(
            metrics.measure_translation(paddles, 0 * paddles, players)
        )
        == 0
    )
