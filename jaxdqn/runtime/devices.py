"""The machine: its devices as a mesh, its cores, and compilation for it."""

import contextlib
import ctypes
import dataclasses
import functools
import math
import platform
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import joblib
import numpy as np
import platformdirs
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxdqn.config.config import OPTIONS, Config
from jaxdqn.errors import UserError
from jaxdqn.runtime import distributed

AXIS = "devices"
SHARDED = PartitionSpec(AXIS)  # Divided among the devices on the first axis.
REPLICATED = PartitionSpec()

_INSTALL_COMMANDS = {
    "gpu": 'pip install -U "jax[cuda12]"',
    "tpu": 'pip install -U "jax[tpu]"',
}
_COMPILER_OPTIONS: dict[str, dict[str, Any]] = {
    "cpu": {"xla_cpu_prefer_vector_width": 512},
    # An update is many short kernels, so its cost is their launch. CUDA graphs batch the launches,
    # and run independent kernels concurrently.
    "gpu": {
        "xla_gpu_enable_command_buffer": (
            "FUSION,CUBLAS,CUBLASLT,CUSTOM_CALL,CUDNN,CONVOLUTION,WHILE"
        ),
        "xla_gpu_graph_min_graph_size": 1,
        "xla_gpu_command_buffer_unroll_loops": True,
        "xla_gpu_command_buffer_scheduling_mode": "CONCURRENT",
    },
}
# With a smaller batch, a device is bound by kernel launches, and an all-reduce only adds to them.
_MIN_BATCH_PER_DEVICE = 64
_TPU_TILE = (8, 128)
_NVIDIA_DRIVER = Path("/proc/driver/nvidia")
_CPU_INFO = Path("/proc/cpuinfo")


@dataclasses.dataclass(frozen=True)
class ComputeSpec:
    """The arithmetic of a network's layers. `platform` matters only in bfloat16."""

    precision: str = "float32"
    platform: str = "cpu"

    def set_matmul_precision(self) -> contextlib.AbstractContextManager[Any]:
        """Returns a tracing context in which float32 is exact, where JAX would use TF32."""
        is_exact = self.precision == "float32"
        return jax.default_matmul_precision("highest") if is_exact else contextlib.nullcontext()


FLOAT32 = ComputeSpec()


def configure_allocator() -> None:
    """Stops glibc from unmapping XLA's scratch buffer after every call and faulting it in again.

    It applies to the whole process, and is fully effective only before the first JAX operation.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold, arena_max = -1, -3, -8
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(mmap_threshold, 2**30)
        mallopt(trim_threshold, 2**31 - 1)
        mallopt(arena_max, 1)


def enable_compilation_cache() -> None:
    if jax.config.values["jax_compilation_cache_dir"] is None:
        # Cached programs are trusted code, so they are stored with the user and not with a run.
        jax.config.update("jax_compilation_cache_dir", platformdirs.user_cache_dir("jaxdqn"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.02)


def find_devices(config: Config) -> list[Any]:
    """Returns this host's devices for `config.backend`."""
    try:
        return jax.local_devices(backend=None if config.backend == "auto" else config.backend)
    except RuntimeError:
        if config.backend not in _INSTALL_COMMANDS:
            raise
        raise UserError(
            f"--backend={config.backend}: JAX finds no such device; "
            f"run {_INSTALL_COMMANDS[config.backend]} or use --backend=cpu"
        ) from None


def make_mesh(config: Config, required_bytes: int = 0) -> Mesh:
    """Returns the one-dimensional mesh of a run whose sharded arrays take `required_bytes`."""
    available = find_devices(config)
    if config.num_devices > len(available):
        raise UserError(
            f"--num_devices={config.num_devices} exceeds the {len(available)} that JAX finds"
        )
    platform_name, host_count = available[0].platform, distributed.get_host_count()
    count = config.num_devices or len(available)
    if not config.num_devices and platform_name != "cpu" and host_count == 1:
        device_bytes = available[0].memory_stats()["bytes_limit"]
        count = choose_device_count(config, len(available), 1.25 * required_bytes / device_bytes)
    by_host = [jax.local_devices(host, platform_name)[:count] for host in range(host_count)]
    return Mesh(np.concatenate(by_host), (AXIS,))


def choose_device_count(config: Config, available_count: int, min_count: float) -> int:
    """Returns the accelerator count that leaves each a batch of `_MIN_BATCH_PER_DEVICE`.

    Args:
        config: Its batch size and number of environments must divide by the result.
        available_count: The devices on this host.
        min_count: The devices that the run's memory requires.
    """
    unit = math.gcd(config.batch_size, config.num_envs)
    if config.trainer in OPTIONS["unroll_length"].trainers:
        unit = math.gcd(unit, max(1, config.batch_size // config.unroll_length))
    counts = [count for count in range(1, available_count + 1) if unit % count == 0]
    useful = max(
        count
        for count in counts
        if count == 1 or count * _MIN_BATCH_PER_DEVICE <= config.batch_size
    )
    return next((count for count in counts if count >= max(useful, min_count)), counts[-1])


def check_divisible(config: Config, device_count: int, *flags: str) -> None:
    for name in flags:
        if getattr(config, name) % device_count:
            raise UserError(
                f"--{name}={getattr(config, name)} is not divisible by {device_count} devices; "
                f"give a multiple of {device_count}, or fewer --num_devices"
            )


def get_platform(mesh: Mesh) -> str:
    return str(mesh.devices[0].platform)


def is_cpu(mesh: Mesh) -> bool:
    return get_platform(mesh) == "cpu"


def get_padded_bytes(shapes: Any, platform_name: str) -> int:
    """Returns the device memory of a tree of arrays. A TPU pads the last two axes to a tile."""

    def get_leaf_bytes(leaf: Any) -> int:
        shape = [1, 1, *leaf.shape]
        if platform_name == "tpu":
            shape[-2:] = (
                -(-size // tile) * tile for size, tile in zip(shape[-2:], _TPU_TILE, strict=True)
            )
        return int(math.prod(shape) * leaf.dtype.itemsize)

    return sum(map(get_leaf_bytes, jax.tree.leaves(shapes)))


def describe_devices(config: Config, mesh: Mesh) -> str:
    host_count = distributed.get_host_count()
    text = (
        f"Devices: {mesh.size} x {mesh.devices[0].device_kind}, "
        f"{f'{host_count} hosts of ' * (host_count > 1)}{get_core_count()} cores, "
        f"{resolve_compute(config, mesh).precision}"
    )
    if config.backend == "auto" and is_cpu(mesh) and _NVIDIA_DRIVER.exists():
        text += f"\nJAX does not use this machine's NVIDIA GPU. Run: {_INSTALL_COMMANDS['gpu']}"
    return text


def get_hardware_record(config: Config, mesh: Mesh) -> dict[str, Any]:
    """Returns the `hardware` entry of run.json."""
    cpu_info = _CPU_INFO.read_text() if _CPU_INFO.exists() else ""
    return {
        "devices": [device.device_kind for device in mesh.devices],
        "processor": next(iter(re.findall(r"model name\s*: (.*)", cpu_info)), platform.machine()),
        "hosts": distributed.get_host_count(),
        "cores": get_core_count(),
        "precision": resolve_compute(config, mesh).precision,
    }


def get_core_count() -> int:
    """Returns the cores that this process may use, which a container or affinity mask limits."""
    return int(joblib.cpu_count())


def resolve_compute(config: Config, mesh: Mesh) -> ComputeSpec:
    """Returns the arithmetic for training: `--precision`, or bfloat16 where it is native."""
    if is_cpu(mesh):
        is_native = _CPU_INFO.exists() and "avx512_bf16" in _CPU_INFO.read_text()
    else:
        # NVIDIA GPUs have it from Ampere on, and TPUs always.
        is_native = float(getattr(mesh.devices[0], "compute_capability", 8)) >= 8
    if config.precision == "bfloat16" or (config.precision == "auto" and is_native):
        return ComputeSpec("bfloat16", get_platform(mesh))
    return FLOAT32


def put_on_mesh(mesh: Mesh, spec: PartitionSpec, tree: Any) -> Any:
    """Transfers a tree to the devices. For `SHARDED`, each host passes its own rows."""
    sharding = NamedSharding(mesh, spec)
    if distributed.get_host_count() == 1:
        return jax.device_put(tree, sharding)
    return jax.tree.map(functools.partial(jax.make_array_from_process_local_data, sharding), tree)


def put_donatable(mesh: Mesh, spec: PartitionSpec, tree: Any) -> Any:
    """`put_on_mesh` with a copy, since a CPU array that aliases NumPy cannot be donated."""
    return jax.tree.map(jax.numpy.copy, put_on_mesh(mesh, spec, tree))


def get_local_shard(array: jax.Array) -> np.ndarray:
    """Waits for an array that is sharded by rows, and returns this host's rows."""
    if array.is_fully_addressable:
        return np.asarray(array)
    shards = sorted(array.addressable_shards, key=lambda shard: shard.index[0].start)
    return np.concatenate([shard.data for shard in shards])


@functools.lru_cache(maxsize=256)
def compile_for_platform(platform_name: str, function: Callable[..., Any], *static: Any) -> Any:
    """Returns `function(*static, ...)` as a single-device program, shared by equal arguments.

    An empty `platform_name` sets no compiler options, which a nested `jit` requires.
    """
    options = _COMPILER_OPTIONS.get(platform_name)
    return jax.jit(functools.partial(function, *static), compiler_options=options)


@functools.lru_cache(maxsize=256)
def compile_data_parallel(
    mesh: Mesh,
    function: Callable[..., Any],
    *static: Any,
    in_specs: Any,
    out_specs: Any,
    donate: tuple[int, ...] = (),
) -> Any:
    """Returns `function(*static, ...)` as a program that runs on each device's shard.

    Equal arguments share one program, so they must all be hashable. A sharded NumPy argument of
    the program holds this host's rows alone.

    Args:
        mesh: The devices.
        function: A pure function.
        *static: Its leading arguments, which are compile-time constants.
        in_specs: `SHARDED` or `REPLICATED` for the other arguments, as a tree prefix.
        out_specs: The same for the result.
        donate: The indices, among those other arguments, of buffers to update in place.
    """
    sharded = jax.shard_map(
        functools.partial(function, *static), mesh=mesh, in_specs=in_specs, out_specs=out_specs
    )
    options = _COMPILER_OPTIONS.get(get_platform(mesh))
    program = jax.jit(sharded, donate_argnums=donate, compiler_options=options)

    def put_local_arrays(spec: PartitionSpec, tree: Any) -> Any:
        return jax.tree.map(
            lambda x: put_on_mesh(mesh, spec, x) if type(x) is np.ndarray else x, tree
        )

    def call_program(*arguments: Any) -> Any:
        if distributed.get_host_count() > 1:
            arguments = jax.tree.map(put_local_arrays, in_specs, arguments)
        result = program(*arguments)
        # CPU devices share one thread pool. A program queued ahead can occupy the thread that a
        # collective waits for, and XLA then aborts the process.
        return jax.block_until_ready(result) if is_cpu(mesh) else result

    call_program.lower = program.lower  # type: ignore[attr-defined]
    return call_program if mesh.size > 1 else program


def compute_mean_gradient(
    loss: Callable[[Any], tuple[jax.Array, Any]], params: Any
) -> tuple[Any, Any]:
    """Inside `compile_data_parallel`: `((loss, aux), gradient)` of the mean loss over devices."""

    def compute_global_loss(replicated: Any) -> tuple[jax.Array, Any]:
        # The gradient of this cast is the sum over devices, so the mean belongs on the loss:
        # a mean of the summed gradient would leave it too large by the number of devices.
        local_loss, aux = loss(jax.lax.pcast(replicated, AXIS, to="varying"))
        return jax.lax.pmean(local_loss, AXIS), aux

    return jax.value_and_grad(compute_global_loss, has_aux=True)(params)
