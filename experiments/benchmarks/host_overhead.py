"""Times the host's share of a vector step, with the emulator and the network stubbed out.

    python experiments/benchmarks/host_overhead.py

What remains is packing, the upload, insertion, dispatch, action selection and bookkeeping. On a CPU
it includes the device's copies of the frames, which an accelerator would do itself.
"""

import contextlib
from typing import Any
from unittest import mock

import jax
import numpy as np
from timing import time_function

import jaxdqn
from jaxdqn.algorithms import registry
from jaxdqn.envs.atari import TimeStep
from jaxdqn.networks.torsos import Torso
from jaxdqn.runtime import devices

NUM_ENVS = 256


class StubEnv(contextlib.AbstractContextManager):
    def __init__(self, config: jaxdqn.Config, num_envs: int, rng: np.random.Generator) -> None:
        self.num_envs = num_envs
        frames = rng.integers(256, size=(num_envs, 1, 84, 84), dtype=np.uint8)
        reward, is_last = np.zeros(num_envs, np.float32), np.zeros(num_envs, bool)
        self._timestep = TimeStep(frames, reward, is_last, is_last, {}, reward)

    def send(self, actions: np.ndarray, envs: None) -> None:
        pass

    def receive(self) -> TimeStep:
        return self._timestep

    def __exit__(self, *error: Any) -> None:
        pass


def get_corner_pixels(pixels: jax.Array, conv: Any) -> jax.Array:
    return pixels[:, 0, 0]


def time_vector_step(num_pools: int) -> float:
    config = jaxdqn.Config(
        network=Torso(get_corner_pixels),
        background="keep",
        num_envs=NUM_ENVS,
        num_pools=num_pools,
        num_devices=1,
        replay_capacity=100 * NUM_ENVS,
        learning_starts=0,
        batch_size=1,
    )
    trainer: Any = registry.make_trainer(config, devices.make_mesh(config))
    trainer.init(None)
    trainer.learner.uses_device_loops = True
    step = 0

    def advance() -> None:
        nonlocal step
        step, _ = trainer.advance(step)

    with mock.patch("jaxdqn.algorithms.dqn.trainer.AtariEnv", StubEnv), trainer:
        return time_function(advance, 200)


if __name__ == "__main__":
    devices.configure_allocator()
    for pool_count in (1, 2):
        milliseconds = 1000 * time_vector_step(pool_count)
        print(
            f"{NUM_ENVS} environments in {pool_count} pool(s): {milliseconds:.2f} ms a vector step"
        )
