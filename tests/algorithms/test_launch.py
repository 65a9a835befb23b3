"""`train` with the real DQN trainer. tests/training covers the loop with a fake one."""

import json
import shutil

import jax
import pytest

import jaxdqn
from jaxdqn.algorithms.registry import make_trainer
from jaxdqn.inference.model_io import export_model, find_checkpoint
from jaxdqn.main import main
from jaxdqn.runtime import devices
from jaxdqn.storage.metrics import load_metrics
from jaxdqn.training.callbacks import Callback
from tests import toy


def test_rows_count_updates_and_episodes(finished_run):
    rows = load_metrics(finished_run)
    counts = [(row["step"], row["updates"], row["target_updates"]) for row in rows]
    assert counts == [(40, 0, 0), (80, 10, 1), (120, 20, 3), (160, 30, 5)]
    assert [row.get("eval/episodes") for row in rows] == [None, 2, None, 2]
    assert [rows[1][name] for name in ("train/length", "eval/length")] == [30, 30]
    assert rows[3]["epsilon"] == pytest.approx(1 - 0.99 * 160 / 100_000)


def test_record_has_versions_and_hardware(finished_run):
    (launch,) = json.loads((finished_run / "run.json").read_text())["launches"]
    assert launch["versions"]["jax"] == jax.__version__
    assert launch["hardware"]["cores"] == devices.get_core_count()
    assert launch["hardware"]["precision"] in ("float32", "bfloat16")


def test_config_flags_repeats_the_run_and_profiling_changes_nothing(finished_run, tmp_path):
    flags = [f"--flagfile={finished_run}/config.flags", f"--workdir={tmp_path}", "--profile"]
    assert main([*flags, "--eval_every=0", "--snapshot_every=0", "--checkpoint_every=0"]) == 0
    assert toy.get_checksums(tmp_path) == toy.get_checksums(finished_run)
    assert list(tmp_path.glob("profile/**/*.xplane.pb"))


def test_early_stop_in_the_default_workdir(tmp_path, monkeypatch):
    class EarlyStopping(Callback):
        def on_metrics(self, metrics):
            return metrics["step"] >= 10

    monkeypatch.chdir(tmp_path)
    workdir = jaxdqn.train(toy.make_config(log_every=7), callbacks=[EarlyStopping()])
    assert str(workdir) == "runs/dqn-pong-seed0"
    assert jaxdqn.load_agent(workdir).step == 14


def test_resume_takes_automatic_options_from_the_manifest(finished_run, tmp_path):
    workdir = shutil.copytree(finished_run, tmp_path / "run")
    (workdir / "config.flags").write_text("--num_envs=8\n")
    toy.train(workdir, num_envs=0, total_steps=161)
    agent = jaxdqn.load_agent(workdir)
    assert (agent.step, agent.config.num_envs) == (162, 2)


def test_resume_truncates_the_episodes_in_replay(finished_run):
    checkpoint, config = find_checkpoint(finished_run / "checkpoints/full-160", "latest")
    trainer = make_trainer(config, devices.make_mesh(config))
    trainer.init(checkpoint)
    replay = trainer.get_state().replay
    stored = checkpoint.read_arrays("replay-0")
    newest_index = (80 - 1) % 50
    assert not stored["last"][:, newest_index].any()
    stored["last"][:, newest_index] = True
    actual = sorted(jax.tree.leaves(jax.tree.map(lambda x: jax.device_get(x).tobytes(), replay)))
    assert actual == sorted(array.tobytes() for array in stored.values())


def test_export_has_the_selected_agent_and_no_local_path(finished_run, tmp_path):
    agent = jaxdqn.load_agent(finished_run, 120)
    export_model(agent, tmp_path / "export")
    exported = jaxdqn.load_agent(tmp_path / "export")
    assert exported.step == 120 and toy.are_trees_equal(exported.params, agent.params)
    assert not toy.are_trees_equal(exported.params, jaxdqn.load_agent(finished_run, 160).params)
    content = b"".join(toy.read_files(tmp_path / "export").values())
    assert str(tmp_path.parent).encode() not in content
