import dataclasses

import jax
import numpy as np
import pytest

from jaxdqn.algorithms.dqn import update
from jaxdqn.algorithms.dqn.acting import InsertionState
from jaxdqn.algorithms.dqn.learner import Programs
from jaxdqn.algorithms.dqn.trainer import DqnTrainer
from jaxdqn.envs.rollout import make_initial_inputs
from jaxdqn.networks.heads import NetworkOutputs
from jaxdqn.replay.buffer import SampleIndices, Transitions
from jaxdqn.runtime import devices
from jaxdqn.runtime.devices import REPLICATED, SHARDED
from jaxdqn.runtime.packing import pack_arrays
from tests import toy

requires_two_devices = pytest.mark.skipif(jax.local_device_count() < 2, reason="one device")
BACKGROUND, KEY = np.zeros((84, 84), np.uint8), np.zeros(2, np.uint32)


def make_trainer(**changes):
    config = toy.make_config(**changes)
    return DqnTrainer(config, devices.make_mesh(config))


def compute_raw_gradient(num_devices, precision):
    trainer = make_trainer(num_devices=num_devices, precision=precision, double_q=False)
    spec, rng = trainer.make_update_spec(), np.random.default_rng(0)
    s_tm1, s_t = rng.integers(256, size=(2, 8, 4, 42, 42), dtype=np.uint8)
    rewards, weights = rng.random((2, 8), np.float32)

    def compute(params, batch, weight, q_t):
        minibatch = update.Minibatch(
            SampleIndices(None, None, weight), batch._replace(key=KEY), None, NetworkOutputs(q_t)
        )
        return update.compute_gradient(
            spec, update.LearnerState(params, *[None] * 5), BACKGROUND, minibatch
        )[1]

    program = devices.compile_data_parallel(
        trainer.mesh, compute, in_specs=(REPLICATED, *[SHARDED] * 3), out_specs=REPLICATED
    )
    batch = Transitions(s_tm1, rng.integers(3, size=8), rewards, np.full(8, 0.9), s_t)
    return jax.device_get(
        program(jax.device_get(trainer.network.init(KEY)), batch, weights, rng.random((8, 3)))
    )


@requires_two_devices
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_raw_gradients_agree_on_one_and_two_devices(precision):
    errors = jax.tree.map(
        toy.get_relative_error, *(compute_raw_gradient(count, precision) for count in (2, 1))
    )
    assert max(jax.tree.leaves(errors)) < (2e-3 if jax.default_backend() == "cpu" else 2e-2)


@pytest.mark.parametrize("num_devices", [1, pytest.param(2, marks=requires_two_devices)])
def test_no_program_copies_replay_of_million_frames(num_devices):
    trainer = make_trainer(
        frame_size=84, num_envs=16, num_devices=num_devices, prioritized=True, replay_capacity=10**6
    )
    actor, params = trainer.make_actor(), trainer.network.get_parameter_shapes()
    programs = Programs(
        trainer.mesh, trainer.make_update_spec(), trainer.make_buffer_spec(trainer.config), actor
    )
    state, replay = programs.make_state.lower(params).out_info
    counter = np.int32(0)
    acting = programs.insert_and_act.lower(
        InsertionState(replay, state.priorities, counter, counter),
        actor.make_initial_state(8),
        {"params": params, "background": BACKGROUND},
        KEY,
        pack_arrays(make_initial_inputs(8)),
    )
    updating = programs.apply_update.lower(
        state, replay, update.UpdateInputs(BACKGROUND, KEY, counter)
    )
    acting_memory, updating_memory = (
        program.compile().memory_analysis() for program in (acting, updating)
    )
    assert acting_memory.alias_size_in_bytes * num_devices > 7e9
    assert max(acting_memory.temp_size_in_bytes, updating_memory.temp_size_in_bytes) < 100e6


def test_runs_that_differ_in_seed_share_programs():
    specs = [make_trainer(seed=seed).make_update_spec() for seed in (0, 1)]
    assert len(set(specs)) == 1 and specs[0] != dataclasses.replace(specs[0], augmentation=True)
