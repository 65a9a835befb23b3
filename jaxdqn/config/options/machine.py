"""Options of the hardware, which may change when a run resumes."""

import dataclasses
import functools

from jaxdqn.config.option_spec import (
    MODEL_COMMANDS,
    REPLAY_TRAINERS,
    define_option,
)
from jaxdqn.config.parsers import (
    make_choice_parser,
    make_int_parser,
    parse_address,
)

_define_machine = functools.partial(define_option, fixed=False, per_host=True)


@dataclasses.dataclass(frozen=True, kw_only=True)
class MachineOptions:
    """Machine"""

    backend: str = _define_machine(
        "auto",
        make_choice_parser("auto", "cpu", "gpu", "tpu"),
        "auto, cpu, gpu or tpu.",
        commands=MODEL_COMMANDS,
    )
    num_devices: int = _define_machine(
        0,
        make_int_parser(0, 4096),
        "Devices to use on each host. 0: as many as the batch size justifies.",
        per_host=False,
    )
    coordinator: str = _define_machine(
        "", parse_address, "For several hosts: the first one's HOST:PORT, or auto in a cluster."
    )
    num_hosts: int = _define_machine(
        0, make_int_parser(0, 4096), "Processes that connect to --coordinator."
    )
    host_index: int = _define_machine(
        0, make_int_parser(0, 4095), "This process's index among them, from 0."
    )
    num_pools: int = _define_machine(
        0,
        make_int_parser(0, 16),
        "Groups of environments that step in turn. 0: chosen for the machine.",
        trainers=(*REPLAY_TRAINERS, "pqn"),
    )
    env_threads: int = _define_machine(
        0,
        make_int_parser(0, 1024),
        "Emulator threads. 0: one a core.",
        commands=("evaluate", "play", "translate"),
    )
    precision: str = _define_machine(
        "auto",
        make_choice_parser("auto", "float32", "bfloat16"),
        "Arithmetic in training: float32, bfloat16, or auto (bfloat16 where it is native).",
    )
