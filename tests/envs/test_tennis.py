import envpool
import numpy as np
import pytest

from jaxdqn import Config
from jaxdqn.config.games import NOOP
from jaxdqn.envs.atari import Episode
from jaxdqn.inference import evaluation
from tests import toy
from tests.envs.rollouts import collect_timesteps

CONFIG = Config(**toy.TENNIS)


class FakeTennisPool:
    """Plays one scripted point per step, and keeps the score in RAM as the ROM does."""

    def __init__(self, point_winners):
        self.point_winners, self.ram = iter(point_winners), np.zeros((1, 128))
        self.step_count = self.reward = 0

    def send(self, *_):
        winner = next(self.point_winners)
        self.step_count, self.reward = self.step_count + 1, 1 - 2 * winner
        points = self.ram[0, 69:71]
        points[winner] += 1
        if points.min() == 4:
            points[:] = 3
        if points.max() >= 4 and np.ptp(points) >= 2:
            points[:], self.ram[0, 71 + winner] = 0, 1

    def recv(self):
        info = {"env_id": 0, "elapsed_step": self.step_count, "terminated": 0, "lives": 0}
        info = {name: np.array([value]) for name, value in info.items()} | {"ram": self.ram}
        return np.zeros((1, 1, 84, 84)), np.array([self.reward]), None, np.array([False]), info

    def async_reset(self):
        pass

    close = async_reset


@pytest.mark.parametrize(
    ("point_winners", "expected_score"),
    [("0000", 4), ("10111", -3), ("01010100", 2), ("01010101100111", -2)],
)
def test_one_game_ends_at_game_and_not_at_advantage(point_winners, expected_score, monkeypatch):
    pool, point_count = FakeTennisPool(map(int, point_winners)), len(point_winners)
    monkeypatch.setattr(envpool, "make_gymnasium", lambda *_, **__: pool)
    timesteps = collect_timesteps(CONFIG, point_count)
    assert [timestep.terminal[0] for timestep in timesteps] == [False] * point_count + [True]
    assert timesteps[-1].episodes == {0: Episode(expected_score, point_count, truncated=False)}


def test_one_game_ends_with_two_point_lead_and_resets():
    episodes, is_first = [], np.zeros(2, bool)
    for timestep in collect_timesteps(CONFIG, 600, num_envs=2, stack=4):
        assert (timestep.frames[is_first] == timestep.frames[is_first, :1]).all()
        assert not (timestep.reward[is_first].any() or timestep.last[is_first].any())
        episodes += timestep.episodes.values()
        is_first = timestep.last
    assert len(episodes) >= 3
    for score, length, truncated in episodes:
        assert abs(score) in (2, 3, 4) and length > 100 and not truncated


def test_stalled_game_is_truncated():
    timestep = collect_timesteps(Config(**toy.TENNIS, max_episode_steps=100), 100, NOOP)[-1]
    assert timestep.episodes[0][1:] == (100, True) and not timestep.terminal[0]


def test_stalled_game_counts_as_lost_for_best_agent(monkeypatch):
    episodes = [Episode(0, 200, truncated=True), Episode(2, 99, truncated=False)]
    monkeypatch.setattr(evaluation, "run_episodes", lambda *_: episodes)
    state = {"params": {}, "background": 0}
    score, metrics = evaluation.evaluate_in_training(CONFIG, 0, state, None)
    assert score == -1 and metrics["eval/truncated"] == 1
