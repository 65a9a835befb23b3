"""Prints the steady steps/s of Stable-Baselines3 on Pong. Runs in the peer's own environment.

Usage: stable_baselines3_peer.py dqn|a2c NUM_ENVS serial|processes SECONDS
"""

import sys
import time

from stable_baselines3 import A2C, DQN
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_atari_env
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecFrameStack

LEARNING_STARTS = 200
WARMUP_SECONDS = 2


class RateMeter(BaseCallback):
    """Times whole cycles of collecting and learning, once learning has warmed up."""

    def __init__(self, seconds: float) -> None:
        super().__init__()
        self.seconds = seconds
        self.samples: list[tuple[float, int]] = []

    def _on_rollout_start(self) -> None:
        if self.model.num_timesteps > LEARNING_STARTS:
            self.samples.append((time.perf_counter(), self.model.num_timesteps))

    def _on_step(self) -> bool:
        return (
            not self.samples
            or self.samples[-1][0] - self.samples[0][0] < WARMUP_SECONDS + self.seconds
        )

    def compute_rate(self) -> float:
        warm = [
            sample for sample in self.samples if sample[0] - self.samples[0][0] >= WARMUP_SECONDS
        ]
        return (warm[-1][1] - warm[0][1]) / (warm[-1][0] - warm[0][0])


def main(algorithm: str, num_envs: int, vectorizer: str, seconds: float) -> None:
    vector = {"serial": DummyVecEnv, "processes": SubprocVecEnv}[vectorizer]
    envs = make_atari_env("ale_py:PongNoFrameskip-v4", num_envs, seed=0, vec_env_cls=vector)
    envs = VecFrameStack(envs, 4)
    if algorithm == "a2c":
        model = A2C("CnnPolicy", envs, ent_coef=0.01, vf_coef=0.25)
    else:
        # The settings of classic.flags. train_freq counts vector steps.
        model = DQN(
            "CnnPolicy",
            envs,
            learning_rate=1e-4,
            buffer_size=100_000,
            learning_starts=LEARNING_STARTS,
            batch_size=32,
            train_freq=max(1, 4 // num_envs),
            gradient_steps=max(1, num_envs // 4),
            target_update_interval=1000,
            exploration_initial_eps=0.01,
            exploration_final_eps=0.01,
            max_grad_norm=10,
        )
    meter = RateMeter(seconds)
    model.learn(10**9, callback=meter)
    envs.close()
    print(meter.compute_rate())


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), sys.argv[3], float(sys.argv[4]))
