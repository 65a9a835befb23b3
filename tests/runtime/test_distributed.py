"""Runs on two hosts. One pair of processes, on loopback, goes through every scenario."""

import contextlib
import json
import signal
import socket
import types

import pytest

import jaxdqn
from jaxdqn.algorithms.registry import make_trainer
from jaxdqn.runtime import devices
from jaxdqn.storage.checkpoints import CheckpointManager
from jaxdqn.storage.metrics import load_metrics
from jaxdqn.storage.run_directory import parse_stored_config
from jaxdqn.storage.serialization import compute_checksum
from tests import toy
from tests.training.fake_trainer import list_checkpoint_names, list_logged_steps, train_fake

SHORT = {"total_steps": 64, "log_every": 16, "eval_every": 0, "max_episode_steps": 5}
RUNS = {
    "dqn": SHORT | toy.TINY | {"prioritized": True, "eval_every": 64},
    "pqn": SHORT | toy.TINY | {"trainer": "pqn"},
    "impala": SHORT | toy.TINY | {"trainer": "impala", "num_envs": 4},
    "unit": toy.UNIT | {"total_steps": 4, "log_every": 1, "unit_frames": 10},
    "pretrain": SHORT | toy.TINY | toy.PRETRAIN,
}


@pytest.fixture(scope="module")
def hosts(finished_run, tmp_path_factory):
    """The directory, settings, results by scenario and exit codes of host_program.py."""
    directory = tmp_path_factory.mktemp("hosts")
    runs = RUNS | {"pretrain": RUNS["pretrain"] | {"teacher": str(finished_run)}}
    toy.train(directory / "dqn", **runs["dqn"] | {"total_steps": 32, "eval_every": 0})
    with socket.create_server(("127.0.0.1", 0)) as server:
        coordinator = f"127.0.0.1:{server.getsockname()[1]}"
    program = (toy.ROOT / "tests/runtime/host_program.py", directory, coordinator)
    with contextlib.ExitStack() as stack:
        processes = [
            stack.enter_context(toy.spawn(index, json.dumps(runs), program=program))
            for index in range(2)
        ]
        outputs = [process.communicate(timeout=900) for process in processes]
    results = {}
    for stdout, stderr in outputs:
        assert '"sigterm"' in stdout, stderr
        for line in stdout.splitlines():
            if line.startswith("{"):  # Gloo prints too.
                ((name, result),) = json.loads(line).items()
                results.setdefault(name, []).append(result)
    exit_codes = [process.returncode for process in processes]
    return types.SimpleNamespace(
        directory=directory, runs=runs, results=results, exit_codes=exit_codes
    )


@pytest.mark.parametrize("name", RUNS)
def test_hosts_end_with_equal_agents_that_one_host_restores(hosts, name):
    assert isinstance(hosts.results[name][0], int), hosts.results[name]
    workdir, settings = hosts.directory / name, hosts.runs[name]
    manager = CheckpointManager(workdir)
    checkpoint = manager.open("full", settings["total_steps"])
    config = parse_stored_config(checkpoint, toy.TINY["extension"])
    trainer = make_trainer(config, devices.make_mesh(config))
    trainer.init(checkpoint)
    assert hosts.results[name] == [compute_checksum(trainer.get_state().agent)] * 2

    rows = load_metrics(workdir)
    assert [row["step"] / settings["log_every"] for row in rows[:4]] == [1, 2, 3, 4]
    assert rows[3]["devices"] == 2 and rows[3]["updates"] > 0
    assert bool(manager.list_steps("best")) == bool(settings.get("eval_every"))


def test_run_moves_from_one_host_to_two_and_back(hosts):
    settings = hosts.runs["dqn"] | {"total_steps": 80, "eval_every": 0}
    rows = load_metrics(toy.train(hosts.directory / "dqn", **settings))
    assert [row["devices"] for row in rows] == [1, 1, 2, 2, 1]
    assert rows[-2]["updates"] < rows[-1]["updates"]
    assert not (hosts.directory / "dqn/superseded").exists()


def test_each_host_contributes_its_own_episodes_and_replay(hosts):
    workdir = hosts.directory / "pretrain"
    frames = CheckpointManager(workdir).open("full", 64).read_arrays("replay-0")["frame"]
    assert frames[0].any() and frames[1].any() and (frames[0] != frames[1]).any()
    assert load_metrics(workdir)[0]["train/episodes"] == 2


@pytest.mark.parametrize(
    ("name", "expected"), [("different_flags", "host 1 has --seed=5"), ("not_a_run", "not a run")]
)
def test_refusal_reaches_both_hosts(hosts, name, expected):
    assert [expected in result["error"] for result in hosts.results[name]] == [True, True]
    assert not (hosts.directory / name).exists()


def test_hosts_with_different_core_counts_agree_on_automatic_options(hosts):
    assert hosts.results["automatic"] == [4, 4]


def test_importing_train_defers_slow_imports(hosts):
    assert hosts.results["slow_imports"] == [[], []]


def test_sockets_are_bound_to_loopback(hosts):
    assert hosts.results["addresses"] == [["127.0.0.1"]] * 2


def test_callback_on_the_first_host_stops_both(hosts):
    assert hosts.results["early_stop"] == [str(hosts.directory / "early_stop")] * 2
    assert list_checkpoint_names(hosts.directory / "early_stop") == ["full-0", "full-40"]


def test_signal_to_one_host_cancels_the_evaluation_and_stops_both(hosts):
    assert hosts.results["sigterm"] == [{"exit_code": 143}] * 2
    assert list_checkpoint_names(hosts.directory / "sigterm") == ["full-0", "full-40"]
    assert list_logged_steps(hosts.directory / "sigterm") == [20, 40]


def test_loss_of_a_host_ends_the_other_and_the_run_resumes(hosts):
    assert hosts.exit_codes[0] != 0 and hosts.exit_codes[1] == -signal.SIGKILL
    workdir = train_fake(hosts.directory / "sigkill")
    assert (workdir / "superseded/resume-40-0").exists()
    assert [row["updates"] for row in load_metrics(workdir)] == [2, 4, 6, 8]


@pytest.mark.parametrize(
    ("changes", "pattern"),
    [
        ({"num_hosts": 2}, "--coordinator"),
        ({"coordinator": "127.0.0.1:1", "num_hosts": 2, "host_index": 2}, "--host_index=2"),
    ],
)
def test_incomplete_cluster_flags_are_refused(tmp_path, changes, pattern):
    with pytest.raises(jaxdqn.UserError, match=pattern):
        toy.train(tmp_path, **changes)
