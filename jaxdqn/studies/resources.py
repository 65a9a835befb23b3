"""Divides a machine's cores, memory and GPUs among a study's workers."""

import json
import math
import os
import subprocess
import sys
from collections.abc import Mapping
from typing import NamedTuple

import psutil

from jaxdqn.errors import UserError
from jaxdqn.runtime import devices
from jaxdqn.runtime.memory import get_free_host_bytes
from jaxdqn.studies.pool import WorkerResources

PROCESS_BYTES = 1.5e9  # Host memory for Python, JAX, the emulator and an update's temporaries.
_ACCELERATOR_HEADROOM_BYTES = 1.5e9  # For activations.
_GPU_CONTEXT_BYTES = 0.6e9  # What each process takes on a GPU outside JAX's allocator.

_FRACTION_VARIABLE = "XLA_CLIENT_MEM_FRACTION"
_DEPRECATED_FRACTION_VARIABLE = "XLA_PYTHON_CLIENT_MEM_FRACTION"  # JAX refuses both together.
_DEFAULT_FRACTION = "0.95"
_PROBE_SOURCE = (
    "import jax, json, sys; devices = jax.local_devices(backend=sys.argv[1] or None); "
    "stats = devices[0].memory_stats() or {}; "
    "print(json.dumps([devices[0].platform, len(devices), stats.get('bytes_limit', 0)]))"
)


class Machine(NamedTuple):
    cores: list[int]
    host_bytes: float
    platform: str = "cpu"
    device_count: int = 1
    device_bytes: float = 0  # What the study may use of one accelerator.


def detect_machine(backend: str) -> Machine:
    """Returns the resources that this process may use with `--backend=backend`."""
    core_count = devices.get_core_count()
    cores = psutil.Process().cpu_affinity() if psutil.LINUX else list(range(core_count))
    machine = Machine(cores[:core_count], get_free_host_bytes())
    if backend == "cpu":
        return machine
    # In a subprocess, because a process never releases an accelerator that it has opened.
    probe = subprocess.run(
        [sys.executable, "-c", _PROBE_SOURCE, "" if backend == "auto" else backend],
        env=_make_gpu_environment(1) | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"},
        capture_output=True,
        text=True,
    )
    if probe.returncode:
        cause = probe.stderr.strip().rpartition("\n")[2]
        raise UserError(f"--backend={backend}: JAX cannot open it ({cause}); use --backend=cpu")
    return Machine(machine.cores, machine.host_bytes, *json.loads(probe.stdout.splitlines()[-1]))


def estimate_host_bytes(machine: Machine, state_bytes: float) -> float:
    """Returns the host memory of a run whose parameters and experience take `state_bytes`."""
    return PROCESS_BYTES + (state_bytes if machine.platform == "cpu" else 0)


def get_state_limit(machine: Machine, devices_per_run: int = 1) -> float:
    """Returns the largest `state_bytes` that fits when the run has the machine to itself."""
    if machine.platform == "cpu":
        return machine.host_bytes - PROCESS_BYTES
    device_count = devices_per_run if machine.platform == "gpu" else machine.device_count
    return device_count * (machine.device_bytes - _ACCELERATOR_HEADROOM_BYTES - _GPU_CONTEXT_BYTES)


def allocate_workers(
    machine: Machine, max_count: int, state_bytes: float, devices_per_run: int = 1
) -> list[WorkerResources]:
    """Returns as many workers as cores and memory allow, and at least one.

    Two runs on one core each finish sooner than the same runs in turn on two cores. No GPU has a
    second worker until every GPU has one.

    Args:
        machine: The resources to divide.
        max_count: The most workers that are of use.
        state_bytes: The device memory of the largest run's parameters and experience.
        devices_per_run: The most GPUs that a run asks for.
    """
    limits = [max_count, len(machine.cores)]
    limits.append(int(machine.host_bytes // estimate_host_bytes(machine, state_bytes)))
    gpu_groups = _group_gpus(machine, devices_per_run)
    if gpu_groups:
        overhead_bytes = _ACCELERATOR_HEADROOM_BYTES + _GPU_CONTEXT_BYTES
        run_bytes = state_bytes / devices_per_run + overhead_bytes
        limits.append(len(gpu_groups) * int(machine.device_bytes // run_bytes))
    elif machine.platform != "cpu":
        limits.append(1)  # A TPU serves one process.
    count = max(1, min(limits))

    workers = []
    for index in range(count):
        environment: Mapping[str, str] = os.environ
        gpu_ids = gpu_groups[index % len(gpu_groups)] if gpu_groups else ""
        if gpu_ids:
            sharing_count = math.ceil((count - index % len(gpu_groups)) / len(gpu_groups))
            share = 1 / sharing_count - _GPU_CONTEXT_BYTES / machine.device_bytes
            environment = _make_gpu_environment(share) | {"CUDA_VISIBLE_DEVICES": gpu_ids}
        elif machine.platform == "cpu":
            environment = os.environ | {"JAX_PLATFORMS": "cpu"}
        workers.append(WorkerResources(machine.cores[index::count], dict(environment), gpu_ids))
    return workers


def _group_gpus(machine: Machine, group_size: int) -> list[str]:
    """Returns a value of CUDA_VISIBLE_DEVICES for each disjoint group of GPUs."""
    if machine.platform != "gpu":
        return []
    if group_size > machine.device_count:
        raise UserError(f"--num_devices={group_size}: JAX finds {machine.device_count}")
    all_ids = ",".join(map(str, range(machine.device_count)))
    ids = os.environ.get("CUDA_VISIBLE_DEVICES", all_ids).split(",")
    starts = range(0, machine.device_count - group_size + 1, group_size)
    return [",".join(ids[start : start + group_size]) for start in starts]


def _make_gpu_environment(share: float) -> dict[str, str]:
    """Returns the environment of a process with `share` of the study's memory on a GPU."""
    environment = dict(os.environ)
    deprecated_fraction = environment.pop(_DEPRECATED_FRACTION_VARIABLE, "")
    fraction = environment.get(_FRACTION_VARIABLE) or deprecated_fraction or _DEFAULT_FRACTION
    return environment | {_FRACTION_VARIABLE: f"{float(fraction) * share:.3f}"}
