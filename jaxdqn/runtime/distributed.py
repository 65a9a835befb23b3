"""Connects the hosts of one run, and provides collective operations on Python values.

Every host must make the same calls in the same order. With one host they need no communication.
"""

import functools
import json
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from jaxdqn.config.config import OPTIONS, Config
from jaxdqn.errors import UserError

_TIMEOUT_SECONDS = 20  # For the heartbeat of each host, and for the shutdown barrier.
_LOOPBACK_HOSTNAMES = ("localhost", "127.0.0.1")


def initialize(config: Config) -> None:
    """Connects to the other hosts and compares their flags. It must precede any use of JAX."""
    if config.coordinator and not jax.distributed.is_initialized():
        _connect_hosts(config)
    elif not config.coordinator and (config.num_hosts or config.host_index):
        raise UserError(
            "--num_hosts and --host_index need the first host's --coordinator=HOST:PORT"
        )
    settings = config.to_settings()
    shared = {name: text for name, text in settings.items() if not OPTIONS[name].per_host}
    expected, *others = all_gather(shared)
    for index, actual in enumerate(others, start=1):
        if flags := [f"--{name}={text}" for name, text in actual.items() if text != expected[name]]:
            raise UserError(f"host {index} has {' '.join(flags)}; give every host the same flags")


def _connect_hosts(config: Config) -> None:
    if config.coordinator != "auto" and config.host_index >= config.num_hosts:
        raise UserError(
            f"--host_index={config.host_index} is not below --num_hosts={config.num_hosts}; "
            "give the number of hosts, and index them from 0"
        )
    # The loop handles signals itself, in the same way for any number of hosts.
    jax.config.update("jax_enable_preemption_service", False)
    if config.backend == "cpu":
        jax.config.update("jax_platforms", "cpu")  # Otherwise collectives would use any GPUs.
    initialize_jax = functools.partial(
        jax.distributed.initialize,
        heartbeat_timeout_seconds=_TIMEOUT_SECONDS,
        shutdown_timeout_seconds=_TIMEOUT_SECONDS,
    )
    if config.coordinator == "auto":
        try:
            initialize_jax()
        except ValueError:
            raise UserError(
                "--coordinator=auto finds no cluster; give HOST:PORT, --num_hosts and --host_index"
            ) from None
        return
    initialize_jax(
        config.coordinator,
        config.num_hosts,
        config.host_index,
        cluster_detection_method="deactivate",
        coordinator_bind_address=config.coordinator,
    )
    if (hostname := config.coordinator.rpartition(":")[0]) in _LOOPBACK_HOSTNAMES:
        _bind_cpu_collectives(hostname)


def _bind_cpu_collectives(hostname: str) -> None:
    """Makes Gloo listen on `hostname`, instead of the machine's public address."""
    # JAX has no public setting for this. Only loopback runs depend on these private modules.
    from jax._src import distributed, xla_bridge
    from jax._src.lib import _jax

    client: Any = distributed.global_state.client
    collectives = _jax.make_gloo_tcp_collectives(client, hostname=hostname)
    make_client = functools.partial(xla_bridge.make_cpu_client, collectives)
    xla_bridge.register_backend_factory("cpu", make_client, fail_quietly=False)


def get_host_count() -> int:
    return jax.process_count()


def is_primary() -> bool:
    """Returns whether this is host 0, which evaluates and writes the logs."""
    return jax.process_index() == 0


def get_stream_indices() -> tuple[int, ...]:
    """Returns the indices that make this host's random stream differ from the other hosts'."""
    return () if is_primary() else (jax.process_index(),)


def all_gather(value: Any) -> list[Any]:
    """Returns each host's `value`, which must be JSON-serialisable, in host order."""
    if get_host_count() == 1:
        return [value]
    data = json.dumps(value).encode()
    max_length = int(multihost_utils.process_allgather(np.int32(len(data))).max())
    # Padding to a power of 16 limits the number of compiled shapes.
    padded = data.ljust(16 ** -(-max_length.bit_length() // 4))
    rows = multihost_utils.process_allgather(np.frombuffer(padded, np.uint8))
    return [json.loads(row.tobytes()) for row in rows]


def run_on_all_hosts[Result](function: Callable[[], Result]) -> Result:
    """Returns `function()`. If it raises on any host, the other hosts raise `UserError`."""
    try:
        result = function()
    except Exception as error:
        all_gather(str(error) or type(error).__name__)
        raise
    for index, message in enumerate(all_gather(None)):
        if message:
            raise UserError(f"host {index}: {message}")
    return result


def run_on_primary(function: Callable[[], object]) -> None:
    """Calls `function` on host 0, between two barriers. An error is raised on every host."""
    all_gather(None)  # Other hosts may still be reading files that `function` changes.
    run_on_all_hosts(function if is_primary() else lambda: None)
