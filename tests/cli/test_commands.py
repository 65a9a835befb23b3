import json
import shutil
import subprocess
import sys
import tomllib

import imageio.v2 as imageio
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image

import jaxdqn
from jaxdqn.config.config import OPTIONS
from jaxdqn.main import main
from tests import toy


def test_module_prints_help_without_importing_jax():
    command = [sys.executable, "-X", "importtime", "-m", "jaxdqn", "--help"]
    result = subprocess.run(command, cwd=toy.ROOT, text=True, capture_output=True, check=True)
    assert all(f"--{name}=" in result.stdout for name in (*OPTIONS, "recipe", "protocol"))
    modules = {line.split()[-1] for line in result.stderr.splitlines()}
    assert "jaxdqn.main" in modules and "jax" not in modules


@pytest.mark.parametrize(
    ("command", "included", "excluded"),
    [
        ("train", "learning_rate", "seeds"),
        ("evaluate", "eval_episodes", "learning_rate"),
        ("play", "output", "eval_episodes"),
        ("export", "reverse", "game"),
        ("study", "seeds", "reverse"),
        ("report", "workdir", "seeds"),
    ],
)
def test_command_help_lists_only_its_flags(command, included, excluded, capsys):
    assert main([command, "--help"]) == 0
    text = capsys.readouterr().out
    assert f"--{included}=" in text and f"--{excluded}=" not in text


def test_version_matches_package_metadata(capsys):
    project = tomllib.loads((toy.ROOT / "pyproject.toml").read_text())["project"]
    assert main(["--version"]) == 0
    assert capsys.readouterr().out.split() == ["jaxdqn", project["version"]]


def test_dir_lists_every_public_name():
    assert set(dir(jaxdqn)) == {*jaxdqn.__all__, "__version__"}
    assert all(getattr(jaxdqn, name).__name__ == name for name in jaxdqn.__all__)


ON_CPU = pytest.mark.skipif(jax.default_backend() != "cpu", reason="there is an accelerator")


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["--game=Pnog"], "--game=Pnog: no such game; did you mean Pong?"),
        (["--batch_size=0"], "--batch_size=0: give an integer from 1"),
        (["--replay_capacity=2e9"], "--replay_capacity=2000000000 needs 14"),
        (["--replay_capacity=20"], "give at least 112"),
        (["--trainer=impala", "--num_envs=4096", "--unroll_length=1e3", "--batch_size=8e3"], "GB"),
        (["--network=vgg"], "--network=vgg is not one of nature"),
        (["--loss=l7"], "--loss=l7 is not one of huber"),
        (["--extension=nowhere.py"], "is not a Python file"),
        (["--num_devices=99"], "--num_devices=99"),
        pytest.param(["--num_envs=3"], "give a multiple of 2", marks=ON_CPU),
        pytest.param(["--backend=gpu"], "jax[cuda12]", marks=ON_CPU),
        (["--dueling", "false"], "write --dueling=false"),
        (["evalute"], "did you mean evaluate?"),
        (["evaluate", "runs/pong"], "'runs/pong' is not a flag"),
        (["evaluate", "--workdir=nowhere"], "nowhere does not exist"),
        (["play", "--output=game.txt"], "name a .gif or .mp4"),
        (["export"], "--output"),
        (["translate", "--output=grid.txt"], "name a .png, .gif or .mp4"),
        (["--seeds=3"], "--seeds has no effect on --trainer=dqn; remove it, or use the study"),
        (["--entropy_weight=1"], "use --trainer=impala"),
        (["--trainer=impala", "--replay_capacity=9"], "--replay_capacity has no effect"),
        (["--num_atoms=21"], "--num_atoms has no effect without --head=categorical"),
        (["--head=quantile", "--loss=squared"], "--loss has no effect without --head=scalar"),
        (["--noisy_sigma=0.1"], "--noisy_sigma has no effect without --noisy"),
        (["--output=a.json"], "--output has no effect"),
        (["evaluate", "--seeds=3"], "--seeds has no effect on evaluate"),
        (["play", "--reverse", "--output=a.gif"], "--reverse has no effect on play"),
        (["report", "--workdir=a", "--seed=1"], "--seed has no effect on report"),
        (["study", "--source_game=Pong", "--reverse"], "--reverse has no effect on study"),
        (["evaluate", "--workdir=pretrained:pong", "--output=."], "not a regular file"),
        (["evaluate", "--workdir=pretrained:pnog"], "give one of breakout, "),
        (["--workdir=pretrained:pong"], "read-only"),
        (["eval"], "did you mean evaluate?"),
        (["Pong"], "give one of train, evaluate"),
        (["--crop=70,10"], "--crop=70,10: give FROM,TO"),
        (["--source_game=Breakout"], "--source_game"),
        (["--teacher=runs/pong"], "use --trainer=pretrain"),
        (["--trainer=unit"], "--source_game"),
        (["--trainer=unit", "--source_game=Pong", "--frame_size=42"], "--frame_size=84"),
        (["--trainer=unit", "--source_game=Pong", "--unit_shared=3"], "--unit_depth"),
        (["--trainer=pretrain"], "as in --action_map="),
        (["--trainer=pretrain", "--action_map=NOOP:UP"], "UP; the student has NOOP,"),
        (["--trainer=pretrain", "--action_map=NOOP:FIRE,NOOP:LEFT"], "each FROM once"),
        (["--trainer=pretrain", "--n_step=3"], "--n_step=1"),
    ],
    ids=str,
)
def test_invalid_input_prints_one_line_and_writes_nothing(
    arguments, expected_message, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    assert main(arguments) == 2
    out, err = capsys.readouterr()
    assert expected_message in err and err.count("\n") == 1 and not out
    assert not list(tmp_path.iterdir())


def run_evaluate(capsys, *arguments):
    capsys.readouterr()
    assert main(["evaluate", *arguments]) == 0
    return json.loads(capsys.readouterr().out)


def test_evaluate_uses_game_options_of_agent_unless_overridden(finished_run, capsys):
    flags = [f"--workdir={finished_run}", "--eval_episodes=2"]
    default = run_evaluate(capsys, *flags)
    assert (default["lengths"], default["truncated"]) == ([30, 30], [True, True])
    longer = run_evaluate(capsys, *flags, "--max_episode_steps=120")
    assert longer["lengths"] == [120, 120] and longer["mean"] == np.mean(longer["returns"]) < 0


@pytest.mark.parametrize(
    "flag", ["--network=nature", "--learning_rate=1", "--entropy_weight=1", "--reverse"]
)
def test_evaluate_refuses_unread_flag_that_differs_from_run(finished_run, flag, capsys):
    assert main(["evaluate", f"--workdir={finished_run}", flag]) == 2
    assert flag in capsys.readouterr().err


def test_flagfile_is_refused_only_if_it_changes_the_agent(finished_run, tmp_path, capsys):
    flags = ["export", f"--workdir={finished_run}", f"--flagfile={tmp_path}/a.flags"]
    (tmp_path / "a.flags").write_text("--learning_rate=1 --seeds=3")
    assert main([*flags, f"--output={tmp_path}/a"]) == 0
    (tmp_path / "a.flags").write_text("--frame_size=84")
    assert main([*flags, f"--output={tmp_path}/b"]) == 2
    assert "has 42" in capsys.readouterr().err


def test_evaluate_accepts_training_flags_of_run(finished_run, capsys):
    flags = toy.make_flags(workdir=finished_run, total_steps=999)
    assert len(run_evaluate(capsys, *flags)["returns"]) == 2


def test_eval_steps_overrides_eval_episodes_of_flagfile(finished_run, capsys):
    result = run_evaluate(capsys, f"--flagfile={finished_run}/config.flags", "--eval_steps=80")
    assert result["lengths"] == [30] * 3


def test_evaluate_and_export_report_step(finished_run, tmp_path, capsys):
    flags = [f"--workdir={finished_run}", "--checkpoint=120"]
    assert run_evaluate(capsys, *flags, "--eval_episodes=2")["step"] == 120
    assert main(["export", *flags, f"--output={tmp_path}/agent"]) == 0
    assert "step 120" in capsys.readouterr().err


def test_evaluate_writes_output_but_not_over_video_of_flagfile(finished_run, tmp_path, capsys):
    flags = [f"--workdir={finished_run}", "--eval_episodes=2"]
    result = run_evaluate(capsys, *flags, f"--output={tmp_path}/new/scores.json")
    assert json.loads((tmp_path / "new/scores.json").read_text()) == result
    (tmp_path / "a.flags").write_text(f"--output={tmp_path}/pong.gif")
    run_evaluate(capsys, *flags, f"--flagfile={tmp_path}/a.flags")
    assert not (tmp_path / "pong.gif").exists()


def test_config_flags_of_copied_run_never_modifies_original(finished_run, tmp_path):
    original = shutil.copytree(finished_run, tmp_path / "a")
    flags_path = original / "config.flags"
    flags_path.write_text(flags_path.read_text().replace(str(finished_run), str(original)))
    copy, files = shutil.copytree(original, tmp_path / "b"), toy.read_files(original)
    assert main([f"--flagfile={copy}/config.flags", "--total_steps=164", "--eval_every=0"]) == 0
    assert toy.read_files(original) == files
    assert jaxdqn.load_agent(copy, "latest").step == 164


@pytest.mark.parametrize("allocate", [lambda: jnp.zeros(2**48, np.uint8), lambda: bytes(2**60)])
def test_failed_allocation_prints_one_line(allocate, monkeypatch, capsys):
    monkeypatch.setattr("jaxdqn.cli.train.train", lambda config: jax.block_until_ready(allocate()))
    assert main([]) == 2
    error = capsys.readouterr().err
    assert "--batch_size" in error and error.count("\n") == 1


def test_other_runtime_errors_keep_their_traceback(monkeypatch):
    monkeypatch.setattr("jaxdqn.cli.train.train", lambda config: int("a bug"))
    with pytest.raises(ValueError, match="a bug"):
        main([])


def test_flagfile_selects_same_default_workdir_for_every_command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "toy.flags").write_text("\n".join(toy.make_flags(total_steps=4)))
    assert main(["--flagfile=toy.flags"]) == 0
    out, err = capsys.readouterr()
    assert not out and "Devices: 1 x" in err and "Game: Pong, 3 actions" in err and "steps/s" in err
    assert main(["export", "--flagfile=toy.flags", "--output=agent"]) == 0
    from_run = run_evaluate(capsys, "--workdir=runs/toy-pong-seed0", "--eval_episodes=2")
    assert run_evaluate(capsys, "--workdir=agent", "--eval_episodes=2") == from_run


@pytest.mark.parametrize("name", ["game.gif", "-my game.MP4"])
def test_play_writes_color_video(finished_run, tmp_path, name):
    output = tmp_path / "videos" / name
    assert main(["play", f"--workdir={finished_run}", f"--output={output}"]) == 0
    if name.endswith("gif"):
        with Image.open(output) as gif:
            count = gif.n_frames
            gif.seek(count - 1)
            screen = np.asarray(gif.convert("RGB"))
    else:
        frames = imageio.mimread(output, format="mp4")
        count, screen = len(frames), frames[-1][::2, ::2]
    assert count > 15 and screen.shape == (210, 160, 3)
    np.testing.assert_allclose(screen[180, 40], [144, 72, 17], atol=8)  # Pong's brown court.
    assert list(output.parent.iterdir()) == [output]
