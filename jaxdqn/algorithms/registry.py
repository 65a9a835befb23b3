"""One entry for each `--trainer`. Code outside this package uses the functions here."""

import dataclasses
import math
from collections.abc import Callable, Collection
from typing import Any

from jax.sharding import Mesh

from jaxdqn.algorithms.dqn.pretraining import PretrainTrainer
from jaxdqn.algorithms.dqn.teacher import load_frozen_models
from jaxdqn.algorithms.dqn.trainer import DqnTrainer
from jaxdqn.algorithms.impala.trainer import ImpalaTrainer
from jaxdqn.algorithms.pqn import PqnTrainer
from jaxdqn.algorithms.unit import dataset
from jaxdqn.algorithms.unit.trainer import UnitTrainer
from jaxdqn.config.config import OPTIONS, Config
from jaxdqn.envs.atari import resolve_game_options
from jaxdqn.errors import UserError
from jaxdqn.networks.network import Params, build_network
from jaxdqn.networks.unit import build_unit
from jaxdqn.runtime import devices, distributed
from jaxdqn.runtime.memory import check_memory_available
from jaxdqn.training.loop import Trainer
from jaxdqn.training.optimizers import Optimizer
from jaxdqn.transfer.kickstarting import load_teacher_agent

# Ignoring one of these would train something other than what a flagfile asks for.
_INPUT_FLAGS = (
    "source_game",
    "source_agent",
    "target_agent",
    "teacher",
    "translator",
    "transfer_from",
    "kickstart_from",
)
# Each environment should finish some episodes, and keep them in replay.
_MIN_STEPS_PER_ENV, _MIN_REPLAY_PER_ENV = 2000, 500


@dataclasses.dataclass(frozen=True)
class Algorithm:
    """What the rest of the package needs to know about a trainer.

    Attributes:
        trainer: A `Trainer` class with the constructor `(config, mesh)`, and with the class
            methods `validate_config(config, device_count)` and `get_experience_shapes(config)`.
        memory_flag: The flag that the memory of its experience is proportional to.
        build_network: Returns an object with `get_parameter_shapes()`.
        min_env_count: The automatic `--num_envs` on a CPU.
        envs_per_core: The automatic `--num_envs` for each core of an accelerator's host.
        validate_inputs: Checks the models that it reads, except those of the given flags.
    """

    trainer: Any
    memory_flag: str
    build_network: Callable[[Config], Any] = build_network
    min_env_count: int = 16
    envs_per_core: int = 16
    validate_inputs: Callable[[Config, Collection[str]], None] = lambda config, pending_flags: None


def _validate_teacher(config: Config, pending_flags: Collection[str]) -> None:
    if not {"teacher", "translator"} & set(pending_flags):
        load_frozen_models(config)


def _validate_policies(config: Config, pending_flags: Collection[str]) -> None:
    for domain, game in enumerate((config.source.game, config.game)):
        if dataset.POLICY_FLAGS[domain] not in pending_flags:
            dataset.load_policy(config, domain, game)


ALGORITHMS = {
    "dqn": Algorithm(DqnTrainer, "replay_capacity"),
    "pqn": Algorithm(PqnTrainer, "unroll_length", min_env_count=32, envs_per_core=8),
    "impala": Algorithm(ImpalaTrainer, "unroll_length", min_env_count=32, envs_per_core=8),
    "pretrain": Algorithm(
        PretrainTrainer,
        "replay_capacity",
        validate_inputs=_validate_teacher,
    ),
    "unit": Algorithm(
        UnitTrainer,
        "unit_frames",
        build_unit,
        envs_per_core=0,
        validate_inputs=_validate_policies,
    ),
}


def resolve_config(config: Config, platform: str, core_count: int) -> Config:
    """Chooses every automatic option that is still 0, for hosts of `core_count` cores."""
    num_envs = config.num_envs or _choose_env_count(config, platform, core_count)
    return resolve_game_options(dataclasses.replace(config, num_envs=num_envs))


def validate_config(config: Config, pending_flags: Collection[str] = ()) -> None:
    """Raises `UserError` for what a run would refuse on any machine, apart from its donor.

    Args:
        config: The result of `resolve_config`.
        pending_flags: The flags that name models which do not exist yet.
    """
    algorithm = ALGORITHMS[config.trainer]
    _validate_settings(config, config.num_devices or 1)
    algorithm.build_network(config)
    algorithm.validate_inputs(config, pending_flags)
    if config.kickstart_from and "kickstart_from" not in pending_flags:
        load_teacher_agent(config)


def estimate_experience_bytes(config: Config, platform: str = "cpu") -> int:
    """Returns the device memory of a run's replay, unrolls or dataset."""
    shapes = ALGORITHMS[config.trainer].trainer.get_experience_shapes(config)
    return devices.get_padded_bytes(shapes, platform)


def get_parameter_shapes(config: Config) -> Params:
    return dict(ALGORITHMS[config.trainer].build_network(config).get_parameter_shapes())


def make_trainer(config: Config, mesh: Mesh) -> Trainer:
    """Validates a resolved `config` for `mesh`, and returns its uninitialized trainer."""
    algorithm = ALGORITHMS[config.trainer]
    _validate_settings(config, mesh.size)
    required_bytes = estimate_experience_bytes(config, devices.get_platform(mesh))
    check_memory_available(config, mesh, algorithm.memory_flag, required_bytes)
    return algorithm.trainer(config, mesh)


def _validate_settings(config: Config, device_count: int) -> None:
    for flag in _INPUT_FLAGS:
        readers = OPTIONS[flag].trainers
        if getattr(config, flag) and config.trainer not in readers:
            or_study = ", or the study command" if "study" in OPTIONS[flag].commands else ""
            raise UserError(
                f"--{flag} has no effect with --trainer={config.trainer}; remove it, or use "
                f"--trainer={' or '.join(readers)}{or_study}"
            )
    Optimizer.from_config(config)
    ALGORITHMS[config.trainer].trainer.validate_config(config, device_count)


def _choose_env_count(config: Config, platform: str, core_count: int) -> int:
    """On an accelerator, many environments amortize the host's cost of a vector step."""
    algorithm, host_count = ALGORITHMS[config.trainer], distributed.get_host_count()
    count = algorithm.min_env_count
    if platform != "cpu":
        limits = [
            algorithm.envs_per_core * core_count * host_count,
            config.total_steps // _MIN_STEPS_PER_ENV,
        ]
        if config.trainer in OPTIONS["replay_capacity"].trainers:
            limits.append(config.replay_capacity // _MIN_REPLAY_PER_ENV)
        count = 2 ** int(math.log2(max(count, min(limits))))
    pool_count = (
        config.num_actors if config.trainer in OPTIONS["num_actors"].trainers else config.num_pools
    )
    multiple = host_count * (config.num_devices or 1) * (pool_count or 1)
    return -(-count // multiple) * multiple
