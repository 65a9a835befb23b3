"""This machine's upper bounds: its emulator, its arithmetic and its memory bandwidth."""

import contextlib
import functools
import os

import jax
import jax.numpy as jnp
import numpy as np
from timing import time_function

from jaxdqn import Config
from jaxdqn.envs.atari import AtariEnv
from jaxdqn.networks.network import build_network
from jaxdqn.runtime import devices

# Timed subprocesses need the GPU's memory too.
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"


@functools.cache
def measure_emulator_rate(game: str, num_envs: int) -> float:
    """Returns the steps/s of random actions in two pools, which keeps every thread busy."""
    rng, config, pool_size = np.random.default_rng(0), Config(game=game), num_envs // 2
    with contextlib.ExitStack() as cleanup:
        pools = [cleanup.enter_context(AtariEnv(config, pool_size, rng)) for _ in range(2)]

        def step_pools() -> None:
            for pool in pools:
                pool.receive()
                pool.send(rng.choice(config.action_ids, pool_size))

        repeat_count = max(2, 1000 * devices.get_core_count() // num_envs)
        return num_envs / time_function(step_pools, repeat_count)


@functools.cache
def measure_matmul_rate() -> float:
    """Returns FLOP/s, at the default precision of training."""
    mesh = devices.make_mesh(Config(num_devices=1))
    size = 1024 if devices.is_cpu(mesh) else 8192
    matrix = jnp.ones((size, size), devices.resolve_compute(Config(), mesh).precision)
    multiply = jax.jit(lambda x: jnp.dot(x, x, preferred_element_type=jnp.float32))
    return 2 * size**3 / time_function(lambda: multiply(matrix).block_until_ready(), 10)


def measure_copy_rate() -> float:
    """Returns bytes/s in host memory."""
    source, target = np.ones((2, 2**28), np.uint8)
    return source.nbytes / time_function(lambda: np.copyto(target, source))


def count_flops(function: object, *arguments: object) -> float:
    return jax.jit(function).lower(*arguments).cost_analysis()["flops"]


def estimate_acting_limit(config: Config, num_envs: int, forward_passes: float) -> float:
    """Returns the steps/s if a step cost only the emulator and `forward_passes` of arithmetic."""
    network = build_network(config)
    stack = np.zeros((1, 4, config.frame_size, config.frame_size), np.uint8)
    variables = {
        "params": network.get_parameter_shapes(),
        "background": np.zeros((84, 84), np.uint8),
    }
    seconds = (
        1 / measure_emulator_rate(config.game, num_envs),
        forward_passes * count_flops(network.apply, variables, stack) / measure_matmul_rate(),
    )
    # A CPU does both, whereas an accelerator overlaps with the emulator.
    return 1 / (sum(seconds) if jax.default_backend() == "cpu" else max(seconds))


def estimate_training_limit(config: Config) -> float:
    """A backward pass counts as two forward passes."""
    passes = {
        "impala": 3,
        "pqn": 3 * config.num_epochs,
        "dqn": (4 + config.double_q) * config.batch_size / config.update_every,
    }
    return estimate_acting_limit(config, config.num_envs, 1 + passes[config.trainer])
