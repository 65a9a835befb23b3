"""Opens and resumes what the first release wrote. Never regenerate these fixtures.

`arrays.npz` holds every array of each run's last checkpoint, as that release read it.
"""

import json
import shutil

import jax
import numpy as np
import pytest
from orbax.checkpoint import v1 as ocp

import jaxdqn
from jaxdqn.main import main
from tests import toy

FIXTURES = toy.ROOT / "tests/fixtures/format1"
EXTENSION = toy.ROOT / "tests/fixtures/tiny_torso.py"


@pytest.fixture(autouse=True)
def use_repository_root(monkeypatch):
    """The fixtures' flagfiles name the extension and the teacher by relative paths."""
    monkeypatch.chdir(toy.ROOT)


def load_expected_arrays(run_name):
    with np.load(FIXTURES / "arrays.npz") as arrays:
        prefix = f"{run_name}/"
        return {key.removeprefix(prefix): arrays[key] for key in arrays if key.startswith(prefix)}


def load_checkpoint_arrays(workdir, step):
    """Reads with Orbax alone, so that the result does not depend on jaxdqn's own schema."""
    parts = [path for path in (workdir / f"checkpoints/full-{step}").iterdir() if path.is_dir()]
    return {f"{part.name}/{key}": x for part in parts for key, x in ocp.load(part).items()}


def read_metrics(workdir):
    return [json.loads(line) for line in (workdir / "metrics.jsonl").read_text().splitlines()]


def resume_copy(run_name, directory, *flags):
    workdir = shutil.copytree(FIXTURES / run_name, directory / run_name)
    assert main([f"--flagfile={workdir}/config.flags", f"--workdir={workdir}", *flags]) == 0
    return workdir


@pytest.mark.parametrize("name", ["dqn", "impala", "export"])
def test_agent_scores_match_stored_values(name):
    expected = json.loads((FIXTURES / "scores.json").read_text())[name]
    agent = jaxdqn.load_agent(FIXTURES / name, extension=EXTENSION)
    with jax.default_matmul_precision("highest"):
        scores = agent.scores(np.arange(4 * 84 * 84).astype(np.uint8).reshape(1, 4, 84, 84))
    np.testing.assert_allclose(scores[0], expected, atol=1e-5)


@pytest.mark.parametrize("name", ["dqn", "prioritized", "pretrain"])
def test_off_policy_resume_keeps_every_array(name, tmp_path):
    """One vector step triggers no update, so only the new replay index may change."""
    workdir = resume_copy(name, tmp_path, "--total_steps=82", "--eval_every=0")
    expected, actual = load_expected_arrays(name), load_checkpoint_arrays(workdir, 82)
    assert actual.keys() == expected.keys()

    capacity = expected["replay-0/last"].shape[1]
    inserted = 40 % capacity
    expected["replay-0/last"][:, inserted - 1] = True  # A resume truncates running episodes.
    # One index becomes sampleable, and one loses the oldest frame of its stack.
    changed = {"learner/priorities.values": [(40 - 3) % capacity, (40 + 3) % capacity]}
    for key in expected.keys() - {"learner/priorities.sums"}:
        indices, axis = ([inserted], 1) if key.startswith("replay") else (changed.get(key), -1)
        pair = [np.delete(x[key], indices, axis) if indices else x[key] for x in (actual, expected)]
        np.testing.assert_array_equal(*pair, err_msg=key, strict=True)


@pytest.mark.parametrize(
    ("name", "first_step", "total_steps", "update_count"),
    [
        ("dqn", 80, 120, 10),
        ("impala", 80, 120, 5),
        ("prioritized", 80, 120, 10),
        ("pretrain", 80, 120, 10),
        ("unit", 4, 6, 2),
    ],
)
def test_resume_continues_from_stored_state(name, first_step, total_steps, update_count, tmp_path):
    workdir = resume_copy(name, tmp_path, f"--total_steps={total_steps}", "--eval_every=0")
    *earlier_rows, last_row = read_metrics(workdir)
    assert earlier_rows == read_metrics(FIXTURES / name)
    assert (earlier_rows[-1]["step"], last_row["step"]) == (first_step, total_steps)

    before, after = load_expected_arrays(name), load_checkpoint_arrays(workdir, total_steps)
    assert after.keys() == before.keys()
    assert after["learner/adam.count"] == before["learner/adam.count"] + update_count
    assert last_row["updates"] == after["learner/adam.count"]
    parameter_keys = [key for key in before if key.startswith("agent/params")]
    largest_change = max(np.abs(after[key] - before[key]).max() for key in parameter_keys)
    assert 0 < largest_change < 0.01
    for key in {"agent/background", "learner/frames"} & before.keys():
        np.testing.assert_array_equal(after[key], before[key])


def test_study_is_complete_and_can_be_extended(tmp_path, capsys):
    workdir = shutil.copytree(FIXTURES / "study", tmp_path / "study")
    command = ["study", f"--study={FIXTURES}/study.toml", f"--workdir={workdir}", "--backend=cpu"]
    assert main([*command, "--dry_run"]) == 0
    assert "0 runs to do" in capsys.readouterr().out

    assert main([*command, "--total_steps=50", "--task=1"]) == 0
    expected = load_expected_arrays("study/runs/conv1-seed0")
    actual = load_checkpoint_arrays(workdir / "runs/conv1-seed0", 50)
    for key in expected:
        pair = [x[key][:, :23] if key.startswith("replay") else x[key] for x in (actual, expected)]
        np.testing.assert_array_equal(*pair, err_msg=key)
    assert main(["report", f"--workdir={workdir}"]) == 0
