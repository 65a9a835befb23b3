"""One of the two hosts of test_distributed.py. It prints one JSON line for each scenario.

Usage: host_program.py DIRECTORY COORDINATOR HOST_INDEX SETTINGS_BY_RUN_NAME
"""

import dataclasses
import json
import signal
import sys
from pathlib import Path
from unittest import mock

import jax
import psutil

import jaxdqn
from jaxdqn.algorithms import launch
from jaxdqn.runtime import devices
from jaxdqn.storage.serialization import compute_checksum
from jaxdqn.training import loop
from jaxdqn.training.callbacks import Callback
from tests import toy
from tests.training.fake_trainer import FakeTrainer, train_fake

DIRECTORY, HOST_INDEX = Path(sys.argv[1]), int(sys.argv[3])
CLUSTER = {"coordinator": sys.argv[2], "num_hosts": 2, "host_index": HOST_INDEX, "backend": "cpu"}


class EarlyStopping(Callback):
    def on_metrics(self, metrics):
        return metrics["step"] >= 40


def report_result(name, function, *arguments, **options):
    try:
        result = function(*arguments, **options)
    except jaxdqn.UserError as error:
        result = {"error": str(error)}
    except jaxdqn.Interrupted as interruption:
        result = {"exit_code": interruption.exit_code}
    print(json.dumps({name: result}, default=str), flush=True)


def train_real(workdir, **changes):
    """Returns the checksum of the agent that this host ends with."""
    with mock.patch.object(loop, "run_training_loop", wraps=loop.run_training_loop) as spy:
        toy.train(workdir, **CLUSTER, **changes)
    return compute_checksum(jax.device_get(spy.call_args.args[1].get_state().agent))


def resolve_num_envs():
    """Returns `num_envs` of a new run whose choice depends on the cores and on the host."""

    def resolve_config(config, platform, core_count):
        return dataclasses.replace(config, num_envs=core_count + 2 * HOST_INDEX)

    with (
        mock.patch.object(devices, "get_core_count", return_value=[8, 4][HOST_INDEX]),
        mock.patch.object(launch, "resolve_config", resolve_config),
        mock.patch.object(loop, "run_training_loop") as run_training_loop,
    ):
        toy.train(DIRECTORY / "automatic", **CLUSTER, num_envs=0)
    return run_training_loop.call_args.args[0].num_envs


def list_socket_addresses():
    connections = psutil.Process().net_connections("tcp")
    return sorted({connection.laddr.ip.removeprefix("::ffff:") for connection in connections})


def train_with_signal(name, signal_number, signal_step, **changes):
    """Trains a fake run in which host 1 receives a signal."""

    def send_signal(step):
        if HOST_INDEX == 1 and step == signal_step:
            signal.raise_signal(signal_number)

    trainer = FakeTrainer(on_advance=send_signal)
    train_fake(DIRECTORY / name, trainer, total_steps=1000, **changes)


# No other test can reuse programs for two hosts, so they are compiled as quickly as possible.
jax.config.update("jax_disable_most_optimizations", True)
report_result("slow_imports", lambda: sorted({"orbax", "tensorboardX", "gcsfs"} & set(sys.modules)))
report_result("different_flags", train_real, DIRECTORY / "different_flags", seed=5 * HOST_INDEX)
report_result("not_a_run", train_real, DIRECTORY)
report_result("automatic", resolve_num_envs)
for run_name, settings in json.loads(sys.argv[4]).items():
    report_result(run_name, train_real, DIRECTORY / run_name, **settings)
report_result("addresses", list_socket_addresses)
report_result("early_stop", train_fake, DIRECTORY / "early_stop", callbacks=[EarlyStopping()])
report_result("sigterm", train_with_signal, "sigterm", signal.SIGTERM, 40, eval_every=40)
train_with_signal("sigkill", signal.SIGKILL, 70, checkpoint_every=40)
