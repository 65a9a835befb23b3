import dataclasses
import errno
import fcntl
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest

from jaxdqn.algorithms import registry
from jaxdqn.main import main
from jaxdqn.storage import locks
from jaxdqn.storage.metrics import load_metrics
from jaxdqn.storage.study_schema import StudyRecord
from jaxdqn.studies import cost, plan, resources, results, spec, throughput
from tests import toy

STUDY = """\
seeds = 1
[stages.donor]
flagfile = "toy.flags"
flags = { game = "breakout" }
[arms.scratch]
flagfile = "toy.flags"
[arms.conv1]
flagfile = "toy.flags"
needs = { transfer_from = "donor" }
flags = { transfer_layers = ["conv1"] }
"""
ONE_ARM = 'seeds = 1\nflagfile = "toy.flags"\n[arms.a]\n'
ROOT = Path("runs/a")


def list_runs(capsys):
    """Returns "TASK RUN" for each row of a dry run's output."""
    rows = [line.split() for line in capsys.readouterr().out.splitlines() if line.endswith(" GB")]
    return [f"{task} {run}" for task, run, *_ in rows]


def read_statuses():
    return json.loads((ROOT / "summary.json").read_text())["runs"]


def wait_until(condition, timeout_seconds=60):
    deadline = time.monotonic() + timeout_seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_dry_run_lists_stages_and_tasks_and_writes_nothing(write_study_file, capsys):
    windows_text = "\ufeff" + STUDY.replace("\n", "\r\n")
    assert main([*write_study_file(windows_text), "--dry_run", "--seeds=2"]) == 0
    assert list_runs(capsys) == [
        *("stage donor-seed0", "stage donor-seed1"),
        *("0 scratch-seed0", "1 conv1-seed0", "2 scratch-seed1", "3 conv1-seed1"),
    ]
    assert not Path("runs").exists()


def test_disk_estimate_counts_only_the_replay_that_a_run_fills(tmp_path):
    def get_disk_bytes(total_steps):
        study = spec.make_study({"seeds": 1, "games": "Pong"}, {"total_steps": total_steps})
        return plan.plan_study(study, tmp_path, resources.Machine([0], 64e9), 0).tasks[0].disk_bytes

    frame_bytes = 3 * 84 * 84  # In two kept checkpoints and one in progress.
    difference = get_disk_bytes(200_000) - get_disk_bytes(100_000)
    assert difference == pytest.approx(100_000 * frame_bytes, rel=0.01)
    assert get_disk_bytes(2_000_000) == get_disk_bytes(1_000_000)


def test_shared_stage_runs_once(write_study_file, capsys):
    text = STUDY.replace("[stages.donor]", "[stages.donor]\nshared = true")
    assert main([*write_study_file(text), "--dry_run", "--seeds=3,4"]) == 0
    assert capsys.readouterr().out.count("stage") == 1


def test_command_line_transfer_study(write_study_file, capsys):
    flags = ["--source_game=Breakout", "--transfer_layers=conv1", "--flagfile=plans/toy.flags"]
    assert main(["study", *flags, "--seeds=1", "--dry_run"]) == 0
    assert list_runs(capsys) == ["stage donor-seed0", "0 scratch-seed0", "1 transfer-seed0"]


@pytest.mark.parametrize(
    ("old", "new", "expected_message"),
    [
        ("seeds = 1", "seeds = 1e9", "from 1 to 1000"),
        ("seeds = 1", "seed = 1", "did you mean seeds"),
        ("seeds = 1", "seeds: 1", "line 1"),
        ("seeds = 1", "seeds = 1\nprimary = 'steps'", "thresholds"),
        ("seeds = 1", "seeds = 1\ngames = 'atari6'", "atari5"),
        ("seeds = 1", "seeds = 1000\ngames = 'atari57'", "limit"),
        ("seeds = 1", "seeds = 1\ngames = 'Tetris'\nmargin = 1", "Tetris has no human"),
        ("seeds = 1", "seeds = 1\nsweep.n_step = 3", "must be a list"),
        ("seeds = 1", "seeds = 1\nsweep.n_step = [3, 3]", "unique"),
        ("game =", "gmae =", "stages.donor: unknown flag --gmae; did you mean --game"),
        ('game = "breakout"', "seed = 3", "--seed"),
        ('game = "breakout"', "pixel_scale = 1", "conv1: --transfer_from=donor"),
        ('["conv1"]', '"conv7"', "conv7"),
        ('"donor" }', '"doner" }', "add [stages.doner]"),
        ("[arms.scratch]", '[arms."../up"]', "unique, short name"),
        ("[arms.scratch]", "[arms.scratch]\nflags.replay_capacity = 2e9", "--replay_capacity"),
        ("[arms.scratch]", "[arms.scratch]\nflags.eval_every = 0", "leaves no score"),
    ],
)
def test_invalid_study_starts_nothing(write_study_file, capsys, old, new, expected_message):
    assert main(write_study_file(STUDY.replace(old, new))) == 2
    errors = capsys.readouterr().err
    assert expected_message in errors and errors.count("\n") == 1 and not Path("runs").exists()


@pytest.mark.parametrize("flag", ["--n_step=5", "--trainer=impala"])
def test_arms_that_a_flag_makes_identical_are_refused(write_study_file, capsys, flag):
    command = [*write_study_file(ONE_ARM + "[arms.b]\nflags.n_step = 1"), "--dry_run"]
    assert (main(command), main([*command, flag])) == (0, 2)
    assert "identical" in capsys.readouterr().err


def test_replay_must_fit_the_gpu(write_study_file, set_machine, capsys):
    command = [*write_study_file(ONE_ARM), "--dry_run", "--replay_capacity=1e6"]
    set_machine(host_bytes=2e9, platform="gpu", device_bytes=8e9)
    assert main(command) == 0
    set_machine(platform="gpu", device_bytes=3e9)
    assert main(command) == 2
    assert "GPU" in capsys.readouterr().err


def test_matrix_trains_each_donor_once_per_seed_in_one_worker(write_study_file, pop_jobs):
    flags = ["--flagfile=plans/toy.flags", "--source_games=Pong,Breakout", "--seeds=2"]
    assert main(["study", *flags]) == 0
    jobs = {job["run"]: job for job in pop_jobs()}
    assert len(jobs) == 2 * (2 + 3 * 2) and len({job["pid"] for job in jobs.values()}) == 1
    job = jobs["from_Pong-Breakout-seed1"]
    assert (job["game"], job["transfer_from"]) == ("Breakout", "runs/donor-Pong-seed1")
    assert Path("runs/toy-pong-breakout-to-pong-breakout/matrix.pdf").exists()


@pytest.mark.parametrize(
    ("flags", "expected_copy_count"),
    [([], 2), (["--action_set=NOOP,RIGHT,LEFT"], 0), (["--wandb_project=a"], 0)],
)
def test_only_an_arm_with_its_donors_settings_is_a_copy(
    write_study_file, capsys, flags, expected_copy_count
):
    flags = [*flags, "--source_games=Pong,Breakout", "--total_steps=8", "--seeds=1", "--dry_run"]
    assert main(["study", *flags]) == 0
    output = capsys.readouterr().out
    copies = re.findall(r"scratch-(\w+)-seed0 .* a copy of donor-\1-seed0", output)
    assert len(copies) == output.count("a copy") == expected_copy_count
    assert f": {8 * (8 - expected_copy_count)} steps" in output


def test_added_seeds_arms_and_games_train_only_the_new_runs(write_study_file, pop_jobs):
    assert main(write_study_file(ONE_ARM)) == 0
    pop_jobs()
    command = write_study_file(ONE_ARM + "[arms.b]\nflags.n_step = 1")
    assert main([*command, "--games=Pong,Qbert"]) == 0
    assert [job["run"] for job in pop_jobs()] == ["b-Pong-seed0", "a-Qbert-seed0", "b-Qbert-seed0"]
    assert list(read_statuses().values()) == ["finished"] * 4


def test_failed_and_killed_runs_do_not_stop_the_study(write_study_file, pop_jobs, capsys):
    Path("donor-seed0").write_text("die")
    Path("scratch-seed0").write_text("raise")
    command = [*write_study_file(STUDY), "--seeds=2"]
    assert main(command) == 1
    assert "donor-seed0: failed: signal 9" in capsys.readouterr().err
    statuses = read_statuses()
    assert "a bug" in statuses["scratch-seed0"] and "donor-seed0" in statuses["conv1-seed0"]
    assert statuses["scratch-seed1"] == statuses["conv1-seed1"] == "finished"
    assert "Traceback" in (ROOT / "logs/scratch-seed0.log").read_text()

    for name in ("donor-seed0", "scratch-seed0", "jobs.jsonl"):
        Path(name).unlink()
    assert main(command) == 0
    assert [job["run"] for job in pop_jobs()] == ["donor-seed0", "scratch-seed0", "conv1-seed0"]


def test_saved_curve_counts_as_done_without_its_run(write_study_file, pop_jobs):
    assert main([*write_study_file(STUDY), "--task=1"]) == 0
    assert [job["run"] for job in pop_jobs()] == ["donor-seed0", "conv1-seed0"]
    shutil.rmtree(ROOT / "runs")
    assert main(write_study_file(STUDY)) == 0
    assert [job["run"] for job in pop_jobs()] == ["scratch-seed0"]


def test_changed_settings_are_refused(write_study_file, pop_jobs, capsys):
    command = write_study_file(ONE_ARM)
    assert main([*command, "--task=0"]) == 0
    for flag in ("--learning_rate=0.5", "--eval_epsilon=0.5", "--eval_episodes=7"):
        for seeds in ("--seeds=1", "--seeds=3,4"):
            assert main([*command, flag, seeds, "--dry_run"]) == 2
            assert flag in capsys.readouterr().err


def test_changed_finished_donor_or_extension_is_refused(write_study_file, pop_jobs, capsys):
    Path("mine.py").write_text("")
    command = write_study_file(ONE_ARM + 'recipe = "pong"\nflags.extension = "mine.py"\n')
    command += ["--transfer_from=donor", "--transfer_any_frames"]
    Path("donor").symlink_to(toy.ROOT / "experiments/pretrained/pong")
    assert main([*command, "--task=0"]) == 0
    assert main([*command, "--transfer_from=pretrained:pong", "--dry_run"]) == 0
    Path("donor").unlink()
    Path("donor").symlink_to(toy.ROOT / "experiments/pretrained/breakout")
    Path("mine.py").write_text("# Edited.")
    assert main([*command, "--dry_run"]) == 2
    assert "--extension, a changed --transfer_from" in capsys.readouterr().err


@pytest.mark.parametrize("has_fingerprints", [True, False])
def test_changed_translator_is_refused(write_study_file, pop_jobs, capsys, has_fingerprints):
    text = """
        seeds = 1
        [stages.student]
        recipe = "pretrain"
        flags = { teacher = "pretrained:pong", translator = "%s" }
        [arms.a]
        recipe = "tennis"
        needs.transfer_from = "student"
    """
    assert main([*write_study_file(text % ""), "--task=0"]) == 0
    assert pop_jobs()[0]["teacher"] == "pretrained:pong"
    if not has_fingerprints:  # As in format 1, where only the run's own record tells.
        for path, change in [
            (ROOT / "study.json", {"inputs": {}}),
            (ROOT / "runs/student-seed0/run.json", {"origin": {"translator": None}}),
        ]:
            path.write_text(json.dumps(json.loads(path.read_text()) | change))
    assert main([*write_study_file(text % "pretrained:pong_to_tennis"), "--dry_run"]) == 2
    assert "a changed --translator" in capsys.readouterr().err


def test_used_stage_keeps_its_length(write_study_file, pop_jobs):
    assert main([*write_study_file(STUDY), "--task=1"]) == 0
    pop_jobs()
    assert main([*write_study_file(STUDY), "--total_steps=16", "--seeds=2", "--task=3"]) == 0
    assert [job["total_steps"] for job in pop_jobs()] == ["8", "16"]
    longer_donor = STUDY.replace('"breakout"', '"breakout", total_steps = 99')
    assert main([*write_study_file(longer_donor), "--dry_run"]) == 2


def test_seeds_take_several_finished_donors_in_turn(write_study_file, pop_jobs):
    text = """
        seeds = 3
        recipe = "pong"
        flags.total_steps = 8
        stages.donor.agent = ["pretrained:pong", "pretrained:breakout"]
        arms.a.needs.transfer_from = "donor"
    """
    assert main(write_study_file(text)) == 0
    donors = [job["transfer_from"].removeprefix("pretrained:") for job in pop_jobs()]
    assert donors == ["pong", "breakout", "pong"]


def test_every_arm_inherits_a_finished_donors_torso_and_frames(write_study_file, pop_jobs):
    assert main(["study", "--transfer_from=pretrained:pong", "--total_steps=8", "--seeds=1"]) == 0
    assert [(job["network"], job["crop"]) for job in pop_jobs()] == [("small", "13,79")] * 2


@pytest.fixture
def choose_envs_by_cores(monkeypatch):
    """Makes the automatic `num_envs` 4 for each core, and twice that for IMPALA."""
    resolve_config = registry.resolve_config

    def resolve(config, platform, core_count):
        num_envs = config.num_envs or core_count * (8 if config.trainer == "impala" else 4)
        return resolve_config(dataclasses.replace(config, num_envs=num_envs), platform, core_count)

    monkeypatch.setattr(registry, "resolve_config", resolve)


def test_num_envs_is_chosen_once_for_one_worker(
    write_study_file, pop_jobs, set_machine, choose_envs_by_cores
):
    text = ONE_ARM + "flags.num_envs = 0\n[arms.c]\n"
    text += "[arms.b]\nflags = { trainer = 'impala', num_envs = 0, unroll_length = 4 }\n"
    set_machine(core_count=2)
    assert main(write_study_file(text)) == 0
    assert {job["run"][0]: job["num_envs"] for job in pop_jobs()} == {"a": "8", "b": "8", "c": "2"}
    set_machine(core_count=3)
    text += "[arms.d]\nflags = { n_step = 1, num_envs = 0 }"
    assert main([*write_study_file(text), "--seeds=2", "--task=7"]) == 0
    assert pop_jobs()[0]["num_envs"] == "8"


def test_first_task_of_an_array_job_chooses_for_all(tmp_path):
    for num_envs in (8, 64):
        record = StudyRecord("", ["a"], [0], automatic_options={"num_envs": num_envs})
        assert results.save_study_record(tmp_path, record).automatic_options == {"num_envs": 8}


def test_study_lock_works_without_file_system_locks(tmp_path, monkeypatch):
    def raise_lock_error(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", raise_lock_error)
    monkeypatch.setattr(locks, "LEASE_RENEWAL_SECONDS", 0.05)
    record = results.save_study_record(tmp_path, StudyRecord("", ["a"], [0]))
    assert results.load_study_record(tmp_path) == record


def test_dry_run_estimates_the_time_from_one_measurement_per_workload(
    write_study_file, pop_jobs, set_machine, capsys
):
    set_machine(core_count=2)
    text = ONE_ARM + "sweep.learning_rate = [0.1, 0.2]\n[arms.b]\nflags.batch_size = 4"
    assert main([*write_study_file(text), "--total_steps=90_000", "--seeds=2", "--dry_run"]) == 0
    output = capsys.readouterr().out
    assert "540,000 steps" in output and "45 minutes" in output  # 0.01 s a step, on two workers.
    assert len(pop_jobs("measure")) == 2 and not Path("runs").exists()
    assert cost.format_duration(10 * 86_400) == "10 days"


def test_throughput_is_measured_after_learning_starts(monkeypatch):
    monkeypatch.setattr(throughput, "MEASUREMENT_SECONDS", 0.05)
    config = registry.resolve_config(toy.make_config(), "cpu", 1)
    assert 0 < throughput.measure_seconds_per_step(config) < 10


def test_sigterm_saves_the_active_run(write_study_file, pop_jobs):
    Path("a-seed0").write_text("hang")

    def send_signal():
        wait_until(Path("jobs.jsonl").exists)
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=send_signal).start()
    assert main([*write_study_file(ONE_ARM), "--seeds=2"]) == 143
    assert Path("saved").exists() and len(pop_jobs()) == 1
    assert (ROOT / "logs/a-seed0.status").read_text() == "interrupted"


def test_sigkill_of_the_parent_stops_its_worker(tmp_path, pop_jobs):
    (tmp_path / "run").write_text("hang")
    job = {"kind": "train", "settings": {"workdir": "run"}, "log_path": os.devnull}
    source = f"""if True:
        import os, pathlib, sys, time
        from jaxdqn.studies import pool
        pool.WORKER_COMMAND = [sys.executable, "-m", "tests.studies.fake_worker"]
        resources = pool.WorkerResources([], dict(os.environ))
        workers = pool.WorkerPool([resources], pathlib.Path())
        workers.submit_job(0, {job})
        time.sleep(60)
    """
    with subprocess.Popen([sys.executable, "-c", source], cwd=toy.ROOT) as parent:
        try:
            wait_until((tmp_path / "jobs.jsonl").exists)
            (worker,) = psutil.Process(parent.pid).children()
        finally:
            parent.kill()
    wait_until(lambda: not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE, 20)
    assert (tmp_path / "saved").exists()


def test_real_worker_trains_a_donor_and_its_arm_and_copies_a_duplicate(
    write_study_file, skip_rendering
):
    text = STUDY.replace("[arms.scratch]", "[arms.scratch]\nflags.game = 'breakout'")
    assert main(write_study_file(text)) == 0
    # Equal wall times show that the second run was not trained.
    assert load_metrics(ROOT / "runs/scratch-seed0") == load_metrics(ROOT / "runs/donor-seed0")
    assert read_statuses()["scratch-seed0"] == "finished"
    assert load_metrics(ROOT / "runs/conv1-seed0")[-1]["step"] == 8
    origin = json.loads((ROOT / "curves/conv1-seed0.json").read_text())["origin"]
    assert (origin["donor"], origin["layers"]) == ("donor-seed0", ["conv1"])


def test_documented_study_files_are_valid(tmp_path):
    examples = re.findall(r"```toml\n(.*?)```", (toy.ROOT / "docs/studies.md").read_text(), re.S)
    task_counts = []
    for text in examples:
        (tmp_path / "a.toml").write_text(text)
        study = spec.read_study(tmp_path / "a.toml", {}, {})
        machine = resources.Machine([0], 64e9)
        task_counts.append(len(plan.plan_study(study, tmp_path / "a", machine, 0).tasks))
    assert task_counts == [2 * 5 * 3, 3 * 5]


@pytest.mark.parametrize(
    "path", sorted((toy.ROOT / "experiments/studies").rglob("*.toml")), ids=lambda path: path.stem
)
def test_shipped_study_is_valid_and_extends_its_published_results(path, monkeypatch, tmp_path):
    monkeypatch.chdir(toy.ROOT)
    root = toy.ROOT / "experiments/results" / path.stem
    is_published = path.parent.name == "studies" and root.exists()
    study = spec.read_study(path, {}, {} if is_published else {"replay_capacity": 10_000})
    machine = resources.Machine([0], 64e9)
    tasks = plan.plan_study(study, root if is_published else tmp_path, machine, 0).tasks
    assert {task.is_done for task in tasks} == {is_published}
