"""Measures a full replay of a million 84x84 frames: memory, saving, resuming and insertion.

One process fills the replay with a loop of recorded frames, which is much faster than playing, and
saves. The command line then resumes that run, learns and saves again.
"""

import dataclasses
import multiprocessing
import resource
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from timing import JAXDQN, run_command, time_function

from jaxdqn import Config, load_metrics
from jaxdqn.algorithms.dqn.acting import ActorOutputs
from jaxdqn.algorithms.dqn.trainer import DqnTrainer
from jaxdqn.algorithms.registry import resolve_config
from jaxdqn.algorithms.unit import dataset
from jaxdqn.envs.atari import Episode
from jaxdqn.envs.rollout import StepInputs, make_initial_inputs
from jaxdqn.replay import buffer
from jaxdqn.runtime import devices
from jaxdqn.runtime.packing import pack_arrays
from jaxdqn.storage.checkpoints import CheckpointManager
from jaxdqn.storage.schema import FULL, MANIFEST
from jaxdqn.training import loop

CAPACITY, NUM_ENVS = 1_000_000, 16


def make_step(frames: np.ndarray) -> buffer.ReplayState:
    return buffer.ReplayState(frames, *np.zeros((4, NUM_ENVS), np.float32))


class FrameRecorder:
    """An actor that stores each frame, and runs no network."""

    def make_initial_state(self, num_envs: int) -> None:
        return None

    def __call__(
        self, variables: None, state: None, inputs: StepInputs, key: jax.Array
    ) -> ActorOutputs:
        return ActorOutputs(None, inputs.reward, inputs.frame)


def fill_replay(workdir: str) -> None:
    sizes = dict.fromkeys(("total_steps", "replay_capacity", "learning_starts"), CAPACITY)
    config = Config(
        workdir=workdir, prioritized=True, game="Qbert", eval_every=0, log_every=CAPACITY, **sizes
    )
    config = resolve_config(dataclasses.replace(config, num_envs=NUM_ENVS), "cpu", 1)
    recorded = dataset.record_frames(config, None, np.random.default_rng(0), NUM_ENVS, 200)

    class FillingTrainer(DqnTrainer):
        def make_actor(self) -> Any:
            return FrameRecorder()

        def advance(self, step: int) -> tuple[int, list[Episode]]:
            index = step // NUM_ENVS
            inputs = make_initial_inputs(NUM_ENVS)._replace(
                frame=recorded[:, index % recorded.shape[1]], last=np.zeros(NUM_ENVS, bool)
            )
            self.learner.insert_and_act(None, None, pack_arrays(inputs))
            return step + NUM_ENVS, []

    devices.configure_allocator()
    mesh = devices.make_mesh(config)
    loop.run_training_loop(
        config, FillingTrainer(config, mesh), "Filling", devices.get_hardware_record(config, mesh)
    )


def measure_insertion_microseconds(capacity: int) -> float:
    replay = jax.jit(lambda: buffer.make_buffer(NUM_ENVS, capacity // NUM_ENVS, 84))()
    new = make_step(np.ones((NUM_ENVS, 84, 84), np.uint8))
    insert = jax.jit(buffer.insert_step, donate_argnums=0)
    insert_counts = iter(range(10**9))

    def insert_once() -> None:
        nonlocal replay
        replay = jax.block_until_ready(insert(replay, next(insert_counts), new))

    return time_function(insert_once, 1000) * 1e6


class Measurements(NamedTuple):
    saving_s: float
    resuming_s: float  # To the first row, without Python's imports.
    peak_bytes: int


def measure_checkpointing(workdir: Path) -> Measurements:
    fill_process = multiprocessing.get_context("spawn").Process(
        target=fill_replay, args=(str(workdir),)
    )
    fill_process.start()
    fill_process.join()
    checkpoint = CheckpointManager(workdir).open(FULL, CAPACITY)
    flags = [f"--flagfile={workdir}/config.flags", f"--workdir={workdir}", "--log_every=16"]
    run_command(*JAXDQN, *flags, f"--total_steps={CAPACITY + 160}")
    first = next(row for row in load_metrics(workdir) if row["step"] > CAPACITY)
    # The rows are stored just before a save, and the manifest ends it.
    manifest = CheckpointManager(workdir).open(FULL, CAPACITY + 160).path / MANIFEST
    saving = manifest.stat().st_mtime - (workdir / "metrics.jsonl").stat().st_mtime
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024  # Linux counts in KiB.
    return Measurements(saving, first["wall_s"] - checkpoint.notes["wall_s"], peak)
