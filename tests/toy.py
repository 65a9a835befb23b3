"""A run small enough for tests, and helpers that start and inspect it."""

import contextlib
import os
import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np

import jaxdqn
from jaxdqn.algorithms import registry
from jaxdqn.config.config import OPTIONS
from jaxdqn.runtime import devices
from jaxdqn.storage.checkpoints import CheckpointManager
from jaxdqn.storage.metrics import load_metrics

ROOT = Path(__file__).parents[1]

TOY = {
    "network": "small",
    "frame_size": 42,
    "background": "keep",
    "action_set": "NOOP,RIGHT,LEFT",
    "num_envs": 2,
    "num_devices": 1,
    "batch_size": 8,
    "unroll_length": 4,
    "update_every": 4,
    "target_every": 24,
    "learning_starts": 40,
    "replay_capacity": 100,
    "max_episode_steps": 30,
    "total_steps": 160,
    "log_every": 40,
    "eval_every": 0,
    "eval_episodes": 2,
}
# A torso without real convolutions, for tests that need a program of their own.
TINY = {
    "network": "tiny",
    "extension": str(ROOT / "tests/fixtures/tiny_torso.py"),
    "layer_norm_scope": "dense",  # Its one channel would normalize to a constant.
}
TENNIS = {
    "game": "Tennis",
    "one_game": True,
    "action_set": "FIRE,UPFIRE,RIGHTFIRE,LEFTFIRE,DOWNFIRE",
    "background": "remove",
    "crop": "6,77",
}
_FROM_PONG = TENNIS | {"source_game": "Pong", "source_crop": "9,84", "source_rotation": 90}
UNIT = _FROM_PONG | {
    "trainer": "unit",
    "frame_size": 84,
    "batch_size": 2,
    "total_steps": 16,
    "log_every": 4,
    "unit_frames": 100,
    "unit_width": 1,
    "unit_depth": 1,
    "discriminator_width": 2,
    "discriminator_depth": 1,
    "precision": "float32",
}
PRETRAIN = _FROM_PONG | {
    "trainer": "pretrain",
    "action_map": "NOOP:FIRE,RIGHT:LEFTFIRE,LEFT:RIGHTFIRE",
}


def make_config(**changes):
    return jaxdqn.Config(**TOY | changes)


def train(workdir, **changes):
    return jaxdqn.train(make_config(workdir=workdir, **changes))


def make_initialized_trainer(config):
    config = registry.resolve_config(config, "cpu", 1)
    trainer = registry.make_trainer(config, devices.make_mesh(config))
    trainer.init(None)
    return trainer


def advance_to(trainer, last_step, step=0):
    """Returns the episodes that ended."""
    episodes = []
    while step < last_step:
        step, ended = trainer.advance(step)
        episodes += ended
    return episodes


def make_flags(**changes):
    """Leaves out the toy flags that the trainer does not read, which the command line refuses."""
    trainer = changes.get("trainer", "dqn")
    settings = {name: value for name, value in TOY.items() if trainer in OPTIONS[name].trainers}
    return [f"--{name}={value}" for name, value in (settings | changes).items()]


@contextlib.contextmanager
def spawn(*arguments, program=("-m", "jaxdqn.main"), **options):
    """The real command line, in a process of its own that never outlives the test."""
    search = [str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])]
    with subprocess.Popen(
        [sys.executable, *map(str, (*program, *arguments))],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(search)},
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        **options,
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_for_step(workdir, step, process):
    deadline = time.monotonic() + 300
    while not any(row["step"] >= step for row in load_metrics(workdir)):
        assert process.poll() is None, process.stderr.read()
        assert time.monotonic() < deadline
        time.sleep(0.05)


def get_checksums(workdir):
    """Checksums of every array in a run's latest checkpoint."""
    checkpoints = CheckpointManager(Path(workdir))
    return checkpoints.open("full", checkpoints.list_steps("full")[-1]).checksums


def read_files(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def are_trees_equal(a, b):
    return jax.tree.all(jax.tree.map(np.array_equal, a, b))


def get_relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)
