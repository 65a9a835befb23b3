"""The memory available to a run."""

import contextlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import psutil
from jax.sharding import Mesh

from jaxdqn.config.config import Config
from jaxdqn.errors import UserError
from jaxdqn.runtime import distributed
from jaxdqn.runtime.devices import is_cpu

_HEADROOM_BYTES = 2**30  # For networks, activations and the replay block that is being saved.
# By file system type: the limit's file, the usage's file, and the page cache's keys in memory.stat.
_CGROUP_FILES = {
    "cgroup2": ("memory.max", "memory.current", ("active_file", "inactive_file")),
    "cgroup": (
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        ("total_active_file", "total_inactive_file"),
    ),
}


def get_free_host_bytes(process_directory: Path = Path("/proc/self")) -> int:
    """Returns the host memory that this process can still allocate.

    That is the minimum over the machine, the process's cgroup (v1 or v2) and that cgroup's
    ancestors. Slurm, for one, sets its limit on an ancestor.

    Args:
        process_directory: The process's directory in procfs.
    """
    free_bytes = psutil.virtual_memory().available
    for directory, filesystem_type in _find_cgroup_directories(process_directory):
        limit_file, usage_file, cache_keys = _CGROUP_FILES[filesystem_type]
        # A cgroup without a limit has no such file, or has "max" in it.
        with contextlib.suppress(OSError, ValueError):
            limit_bytes = int((directory / limit_file).read_text())
            free_bytes = min(
                free_bytes, limit_bytes - _get_used_bytes(directory, usage_file, cache_keys)
            )
    return max(0, free_bytes)


def get_free_bytes(mesh: Mesh) -> int:
    """Returns the memory that the devices of `mesh` can still allocate, in total."""
    if is_cpu(mesh):
        return get_free_host_bytes() * distributed.get_host_count()
    stats = [device.memory_stats() for device in mesh.local_devices]
    return int(mesh.size * min(stat["bytes_limit"] - stat["bytes_in_use"] for stat in stats))


def check_memory_available(config: Config, mesh: Mesh, flag: str, required_bytes: int) -> None:
    """Raises `UserError` unless `required_bytes`, which is proportional to `flag`, are free."""
    value, free_bytes = getattr(config, flag), max(0, get_free_bytes(mesh) - _HEADROOM_BYTES)
    if required_bytes > free_bytes:
        raise UserError(
            f"--{flag}={value} needs {required_bytes / 1e9:.1f} GB and {free_bytes / 1e9:.1f} GB "
            f"are free for it; give at most {int(0.95 * value * free_bytes / required_bytes)}"
        )


def _find_cgroup_directories(process_directory: Path) -> Iterator[tuple[Path, str]]:
    """Yields the directory and file system type of the memory cgroup and of each ancestor."""
    if not (process_directory / "cgroup").exists():
        return
    cgroup_paths = {}
    for line in (process_directory / "cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            cgroup_paths["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    for line in (process_directory / "mountinfo").read_text(errors="replace").splitlines():
        mount_fields, filesystem_fields = (part.split() for part in line.split(" - ", 1))
        (root, mount_point), filesystem_type = mount_fields[3:5], filesystem_fields[0]
        if cgroup_path := cgroup_paths.get(filesystem_type):
            # A container mounts only its own subtree, whose path in the hierarchy is `root`.
            inside = cgroup_path.is_relative_to(root)
            relative_path = cgroup_path.relative_to(root) if inside else PurePosixPath()
            for ancestor in (relative_path, *relative_path.parents):
                yield Path(mount_point, ancestor), filesystem_type


def _get_used_bytes(directory: Path, usage_file: str, cache_keys: tuple[str, ...]) -> int:
    """Returns a cgroup's usage without its page cache, which the kernel can reclaim."""
    try:
        stats = dict(map(str.split, (directory / "memory.stat").read_text().splitlines()))
        usage_bytes = int((directory / usage_file).read_text())
    except OSError:  # Sandboxes such as gVisor expose the limit alone.
        return psutil.Process().memory_info().rss
    return usage_bytes - sum(int(stats.get(key, 0)) for key in cache_keys)
