"""`train`: resolves a `Config` for this machine, builds its trainer and runs the loop."""

import dataclasses
from collections.abc import Iterable
from pathlib import Path

import jax

from jaxdqn.algorithms.registry import estimate_experience_bytes, make_trainer, resolve_config
from jaxdqn.config.config import OPTIONS, Config
from jaxdqn.envs import atari
from jaxdqn.errors import UserError
from jaxdqn.runtime import devices, distributed
from jaxdqn.runtime.extensions import pin_extensions
from jaxdqn.storage import paths, schema
from jaxdqn.storage.run_directory import load_stored_config
from jaxdqn.training import loop
from jaxdqn.training.callbacks import Callback
from jaxdqn.training.loggers import WandbLogger
from jaxdqn.training.profiling import Profiler
from jaxdqn.transfer.initialization import apply_donor_defaults


@pin_extensions()
def train(config: Config, callbacks: Iterable[Callback] = ()) -> Path:
    """Trains a new run in `config.workdir`, or resumes the one that is there.

    Args:
        config: The settings.
        callbacks: Observers of the run, which can also stop it early.

    Returns:
        The run directory.

    Raises:
        UserError: The settings are invalid, or contradict the stored run.
        Interrupted: A signal stopped the run, which saved a checkpoint first.
    """
    callbacks = _validate_callbacks(callbacks)
    config = dataclasses.replace(config, workdir=config.workdir or config.get_default_workdir())
    devices.configure_allocator()
    devices.enable_compilation_cache()
    distributed.initialize(config)
    # The cluster's addresses are not stored, because the run may resume on other hosts.
    config = dataclasses.replace(config, coordinator="", num_hosts=0, host_index=0)
    # Initialization and evaluation run on the default device.
    with jax.default_device(None if config.backend == "auto" else devices.find_devices(config)[0]):
        _run_training(_resolve_automatic_options(config), callbacks)
    return paths.parse_path(config.workdir)


def _run_training(config: Config, callbacks: list[Callback]) -> None:
    callbacks = [*_make_optional_callbacks(config), *callbacks]
    platform = devices.find_devices(config)[0].platform
    mesh = devices.make_mesh(config, estimate_experience_bytes(config, platform))
    loop.run_training_loop(
        config,
        make_trainer(config, mesh),
        f"{devices.describe_devices(config, mesh)}\n{atari.describe_protocol(config)}",
        devices.get_hardware_record(config, mesh),
        callbacks,
        # On a CPU, a concurrent evaluation would take its cores from training.
        evaluate_in_background=not devices.is_cpu(mesh) and distributed.get_host_count() == 1,
    )


def _validate_callbacks(callbacks: Iterable[Callback]) -> list[Callback]:
    validated = list(callbacks) if isinstance(callbacks, Iterable) else [callbacks]
    for callback in validated:
        if not isinstance(callback, Callback):
            raise UserError(f"callbacks has {callback!r}; expected instances of jaxdqn.Callback")
    return validated


def _resolve_automatic_options(config: Config) -> Config:
    """Takes each automatic option from the stored run, or chooses it. All hosts agree."""
    workdir = paths.parse_path(config.workdir)
    if stored := distributed.run_on_all_hosts(lambda: load_stored_config(workdir)):
        config = config.inherit_automatic_options(stored)
    if config.transfer_from:
        config = distributed.run_on_all_hosts(lambda: apply_donor_defaults(config, stored))
    core_count = min(distributed.all_gather(devices.get_core_count()))
    config = resolve_config(config, devices.find_devices(config)[0].platform, core_count)
    settings = config.to_settings()
    choices = {name: settings[name] for name, option in OPTIONS.items() if option.automatic}
    return dataclasses.replace(config, **distributed.all_gather(choices)[0])


def _make_optional_callbacks(config: Config) -> list[Callback]:
    callbacks: list[Callback] = []
    if config.wandb_project:
        distributed.run_on_primary(lambda: callbacks.append(WandbLogger()))
    if config.profile:
        has_warm_up = config.trainer in OPTIONS["learning_starts"].trainers
        directory = paths.parse_path(config.workdir) / schema.PROFILE_DIRECTORY
        callbacks.append(Profiler(directory, config.learning_starts if has_warm_up else 0))
    return callbacks
