"""Steps an `AtariEnv` for the tests in this directory."""

import zlib

import envpool
import numpy as np

from jaxdqn.envs.atari import AtariEnv

HAS_ENVPOOL_1_4 = not envpool.__version__.startswith("1.2.")


def collect_timesteps(config, step_count, action=None, num_envs=1, **options):
    """Returns `step_count + 1` time steps, under `action` (an id or range; None: random)."""
    rng = np.random.default_rng(0)
    with AtariEnv(config, num_envs, rng, **options) as env:
        timesteps = [env.receive()]
        for index in range(step_count):
            random_actions = rng.choice(config.action_ids, num_envs)
            fixed_action = action[index] if isinstance(action, range) else action
            env.send(random_actions if action is None else np.full(num_envs, fixed_action))
            timesteps.append(env.receive())
    return timesteps


def get_frame_checksum(timesteps):
    return zlib.crc32(np.stack([timestep.frames for timestep in timesteps]))
