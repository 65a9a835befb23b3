"""Measures a trainer's speed in a few seconds, without writing a run."""

import dataclasses
import time

from jaxdqn.algorithms.registry import make_trainer
from jaxdqn.config.config import Config
from jaxdqn.runtime import devices

MEASUREMENT_SECONDS = 1.5
_MAX_REPLAY_CAPACITY = 100_000
_WARM_UP_ITERATIONS = 4  # After the first update, by which all programs are compiled.
_WARM_UP_VECTOR_STEPS = 32


def measure_seconds_per_step(config: Config) -> float:
    """Times the steps of the resolved `config` once updates have started, without evaluation."""
    devices.configure_allocator()
    devices.enable_compilation_cache()
    learning_starts = max(config.batch_size, _WARM_UP_VECTOR_STEPS * config.num_envs)
    config = dataclasses.replace(
        config,
        learning_starts=min(config.learning_starts, learning_starts),
        replay_capacity=min(config.replay_capacity, _MAX_REPLAY_CAPACITY),
    )
    trainer = make_trainer(config, devices.make_mesh(config))
    trainer.init(None)
    with trainer:
        step = 0
        while step < config.total_steps and not trainer.get_metrics(step).get("updates"):
            step = trainer.advance(step)[0]
        for _ in range(_WARM_UP_ITERATIONS):
            step = trainer.advance(step)[0]
        trainer.get_metrics(step)  # It waits for the device.
        first_step, start_time = step, time.monotonic()
        while time.monotonic() - start_time < MEASUREMENT_SECONDS:
            step = trainer.advance(step)[0]
        trainer.get_metrics(step)
        return (time.monotonic() - start_time) / (step - first_step)
