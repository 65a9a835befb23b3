"""Compiles every trainer for 1 and 4 H100s on a machine without a GPU, and prints a table.

    pip install "jax[cuda13]"
    JAX_PLATFORMS=cpu python experiments/benchmarks/compile_for_gpu.py [WORKLOAD ...]

Nothing is run or autotuned. It fails if the classic update has more than MAX_CLASSIC_KERNELS
kernels, or if a program copies its replay buffer.
"""

import argparse
import re
import sys
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.experimental import topologies
from jax.sharding import Mesh, NamedSharding
from timing import BENCHMARK_DIRECTORY

import jaxdqn
from jaxdqn.algorithms import registry
from jaxdqn.algorithms.dqn.acting import InsertionState
from jaxdqn.algorithms.dqn.learner import Programs
from jaxdqn.algorithms.dqn.update import UpdateInputs
from jaxdqn.algorithms.impala import update as impala_update
from jaxdqn.algorithms.impala.actors import Unrolls
from jaxdqn.algorithms.unit import update as unit_update
from jaxdqn.envs.rollout import make_initial_inputs
from jaxdqn.runtime import devices
from jaxdqn.runtime.devices import REPLICATED, SHARDED
from jaxdqn.runtime.packing import pack_arrays

MAX_CLASSIC_KERNELS = 45
HOST_CORE_COUNT = 16
WORKLOADS: dict[str, dict[str, Any]] = {
    "classic": {"flagfile": BENCHMARK_DIRECTORY / "classic.flags", "replay_capacity": 1_000_000},
    "rainbow": {"recipe": "rainbow"},
    "pqn": {"recipe": "pqn"},
    "impala": {"trainer": "impala"},
    "pretrain": {"recipe": "pretrain"},
    "unit": {"recipe": "unit", "batch_size": 4},
}
# The fields of XLA's GpuTargetConfigProto, from NVIDIA's data sheet for the H100 SXM.
H100_PROPERTIES = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "registers_per_block_limit": 2**16,
    "registers_per_core_limit": 2**16,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "shared_memory_per_block": 48 * 2**10,
    "shared_memory_per_block_optin": 227 * 2**10,
    "shared_memory_per_core": 228 * 2**10,
    "l2_cache_size": 50 * 2**20,
    "device_memory_size": 79 * 2**30,
    "memory_bandwidth": 3350 * 10**9,
}
KEY, COUNTER = np.zeros(2, np.uint32), np.int32(0)

type LoweredPrograms = Iterator[tuple[str, Any]]


def make_h100_mesh(device_count: int) -> Mesh:
    properties = " ".join(f"{name}: {value}" for name, value in H100_PROPERTIES.items())
    target_config = (
        'platform_name: "CUDA" device_description_str: "NVIDIA H100" runtime_version { major: 13 } '
        "dnn_version_info { major: 9 minor: 12 } "
        f"gpu_device_info {{ cuda_compute_capability {{ major: 9 }} {properties} }}"
    )
    topology = topologies.get_topology_desc(
        "h100", "cuda", target_config=target_config, topology=f"1x1x{device_count}"
    )
    return Mesh(np.array(topology.devices), (devices.AXIS,))


def to_shapes(mesh: Mesh, spec: Any, tree: Any) -> Any:
    sharding = NamedSharding(mesh, spec)
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), tree)


def get_variable_shapes(trainer: Any) -> Any:
    variables = {
        "params": trainer.network.get_parameter_shapes(),
        "background": np.zeros((84, 84), np.uint8),
    }
    return to_shapes(trainer.mesh, REPLICATED, variables)


def lower_q_learning(trainer: Any) -> LoweredPrograms:
    config, mesh = trainer.config, trainer.mesh
    actor, variables = trainer.make_actor(), get_variable_shapes(trainer)
    programs = Programs(mesh, trainer.make_update_spec(), trainer.make_buffer_spec(config), actor)
    state, replay = programs.make_state.lower(variables["params"]).compile().out_info
    key, counter = to_shapes(mesh, REPLICATED, (KEY, COUNTER))
    inputs = UpdateInputs(variables["background"], key, counter)
    yield "updates", programs.scan_updates.lower(state, replay, inputs)
    yield "irregular updates", programs.loop_updates.lower(state, replay, inputs, counter)

    pool_size = config.num_envs // 2
    step = (actor.make_initial_state(pool_size), pack_arrays(make_initial_inputs(pool_size)))
    actor_state, packed = to_shapes(mesh, SHARDED, step)
    insertion = InsertionState(replay, state.priorities, counter, counter)
    actor_variables = to_shapes(mesh, REPLICATED, trainer.get_actor_variables(variables))
    yield (
        "insert and act",
        programs.insert_and_act.lower(insertion, actor_state, actor_variables, key, packed),
    )


def lower_impala(trainer: Any) -> LoweredPrograms:
    config, mesh, spec = trainer.config, trainer.mesh, trainer.make_update_spec()
    variables = get_variable_shapes(trainer)
    optimizer_state = jax.eval_shape(spec.optimizer.init, variables["params"])
    state = impala_update.LearnerState(optimizer_state, COUNTER, np.zeros(4, np.float32))
    count, length = config.batch_size // config.unroll_length, config.unroll_length
    unrolls = Unrolls(
        observations=jax.ShapeDtypeStruct((count, length + 1, 4, 84, 84), np.uint8),
        last=np.zeros((count, length), bool),
        action=np.zeros((count, length), np.int32),
        logits=np.zeros((count, length, len(config.action_ids)), np.float32),
        reward=np.zeros((count, length), np.float32),
        terminal=np.zeros((count, length), bool),
        policy_version=np.zeros(count, np.int32),
    )
    arguments = (
        *to_shapes(mesh, REPLICATED, (state, COUNTER)),
        to_shapes(mesh, SHARDED, pack_arrays(unrolls)),
    )
    yield "update", impala_update.compile_update(mesh, spec).lower(variables, *arguments)


def lower_unit(trainer: Any) -> LoweredPrograms:
    spec = trainer.spec
    state = jax.eval_shape(lambda: unit_update.make_state(spec.unit, spec.optimizer, KEY))
    arguments = (state, trainer.get_experience_shapes(trainer.config), KEY, COUNTER)
    yield "iterations", trainer.loop_updates.lower(*to_shapes(trainer.mesh, REPLICATED, arguments))


def count_kernels(hlo_text: str) -> int:
    """Returns the kernel launches of the largest loop body, or of the whole program."""
    computations = dict(re.findall(r"(?ms)^(?:ENTRY )?%(\S+) (.*?)^}", hlo_text))
    names = re.findall(r"body=%([\w.-]+)", hlo_text)
    names = [
        name for name in names if "__cublas" in computations[name] or "gemm" in computations[name]
    ]
    names = names or re.findall(r"(?m)^ENTRY %(\S+)", hlo_text)
    launch = re.compile(r" (?:fusion|custom-call|copy|sort|all-reduce\S*)\(")
    return max(len(launch.findall(computations[name])) for name in names)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workloads", nargs="*", help=", ".join(WORKLOADS))
    parser.add_argument("--gpus", type=int, nargs="+", default=[1, 4])
    arguments = parser.parse_args()
    failures = []
    print(
        "| Workload | GPUs | Program | Kernels | Temporary MB | Updated in place MB |"
        "\n|---|---|---|---|---|---|"
    )
    for name in arguments.workloads or WORKLOADS:
        config = registry.resolve_config(
            jaxdqn.load_config(**WORKLOADS[name]), "gpu", HOST_CORE_COUNT
        )
        lower = {"impala": lower_impala, "unit": lower_unit}.get(config.trainer, lower_q_learning)
        for device_count in arguments.gpus:
            trainer = registry.ALGORITHMS[config.trainer].trainer(
                config, make_h100_mesh(device_count)
            )
            shard_bytes = registry.estimate_experience_bytes(config) / device_count
            for program, lowered in lower(trainer):
                compiled = lowered.compile()
                kernel_count, memory = count_kernels(compiled.as_text()), compiled.memory_analysis()
                temporary, aliased = memory.temp_size_in_bytes, memory.alias_size_in_bytes
                row = (
                    name,
                    device_count,
                    program,
                    kernel_count,
                    f"{temporary / 1e6:,.0f}",
                    f"{aliased / 1e6:,.0f}",
                )
                print("|", " | ".join(map(str, row)), "|", flush=True)
                if (name, device_count, program) == (
                    "classic",
                    1,
                    "updates",
                ) and kernel_count > MAX_CLASSIC_KERNELS:
                    failures.append(f"the classic update has {kernel_count} kernels")
                is_copied = temporary > shard_bytes / 2 or (
                    program == "insert and act" and aliased < shard_bytes
                )
                if config.replay_capacity >= 1_000_000 and is_copied:
                    failures.append(f"{name}: {program} copies the replay buffer")
    sys.exit("; ".join(failures) or None)


if __name__ == "__main__":
    main()
