import dataclasses
import shutil
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxdqn import Config, UserError, load_config
from jaxdqn.config.config import OPTIONS, make_config
from jaxdqn.config.flagfiles import expand_settings, format_flagfile, parse_arguments, read_flagfile
from tests import toy

EXPECTED_SETTINGS = {"game": "Breakout", "total_steps": 1_000_000, "double_q": False}


@pytest.fixture
def parse_flagfile(tmp_path):
    def parse(text):
        (tmp_path / "a.flags").write_bytes(text.encode() if isinstance(text, str) else text)
        return read_flagfile(tmp_path / "a.flags")

    return parse


@pytest.mark.parametrize(
    "text",
    [
        "--game=Breakout\n--total_steps=1000000\n--double_q=false\n",
        "\ufeff--game=Breakout\r\n--total_steps=1e6\r\n--nodouble_q",
        "  # indented\n\t--game=BREAKOUT  # isn't Pong\n\n// too\n"
        "--total_steps=1_000_000 \n--nodouble_q",
        "--game='breakout'\n--total_steps=\"1000000\"\n--double_q=False",
        "--game Breakout\n--total_steps = 1000000\n--double_q= no",
        "--game=ALE/Breakout-v5 --total_steps=1000000 \\\n  --double_q=0\xa0",
        "--game=Pong\n--game=BreakoutNoFrameskip-v4\r--total_steps=1.0e+6\r--nodouble_q",
    ],
)
def test_formatting_variants_give_equal_settings(parse_flagfile, text):
    assert parse_flagfile(text) == EXPECTED_SETTINGS


def test_values_keep_their_spaces_and_hashes(parse_flagfile):
    settings = parse_flagfile(
        "--workdir=my runs/a#1 # note\n--output='b # c'\n--epsilon=0:1, 1e3:0.1"
    )
    assert settings == {
        "workdir": "my runs/a#1",
        "output": "b # c",
        "epsilon": ((0, 1.0), (1000, 0.1)),
    }


def test_home_is_expanded(parse_flagfile):
    assert parse_flagfile("--workdir=~/runs") == {"workdir": str(Path.home() / "runs")}


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("game=Pong", "not a flag"),
        ("--double_q false", "--double_q=false"),
        ("--learning_rate=nan", "--learning_rate=nan"),
        ("--total_steps=1.5", "integer"),
        ("--lerning_rate=1", "did you mean --learning_rate"),
        ("--game=Brekout", "did you mean Breakout"),
        ("--workdir='open", "quote"),
        ("--seed", "--seed"),
        ("--workdir --seed=1", "give a path"),
        ("--recipe=pnog", "did you mean pong"),
        ("--protocol=dopamine", "machado"),
        ("--flagfile=a.flags", "includes itself"),
        ("--flagfile=missing.flags", "No such file"),
    ],
)
def test_invalid_line_error_names_file_and_line(parse_flagfile, line, cause):
    with pytest.raises(UserError, match=rf"a\.flags, line 2: .*{cause}"):
        parse_flagfile(f"--seed=1\n{line}\n")


def test_non_utf8_file_is_refused(parse_flagfile):
    with pytest.raises(UserError, match="UTF-8"):
        parse_flagfile("--seed=1".encode("utf-16"))


def test_includes_are_relative_to_their_file_and_overridden_by_it(tmp_path):
    (tmp_path / "inner").mkdir()
    (tmp_path / "base.flags").write_text("--seed=1\n--num_envs=3\n--n_step=2")
    (tmp_path / "inner/top.flags").write_text("--seed=2\n--flagfile=../base.flags")
    arguments = parse_arguments(
        ["--num_envs=4", f"--flagfile={tmp_path}/inner/top.flags", "evaluate"]
    )
    assert arguments.settings == {"seed": 2, "num_envs": 4, "n_step": 2}
    assert arguments.positionals == ["evaluate"]


@given(st.text(" ab#'\"=\\$é-", min_size=1).map(lambda text: f"x{text}x"))
def test_format_flagfile_round_trips(tmp_path_factory, workdir):
    config = Config(
        workdir=workdir,
        trainer="impala",
        learning_rate=[(0, 1e-3), (10, 0)],
        extension_options={"label": workdir},
    )
    path = tmp_path_factory.mktemp("flags") / "config.flags"
    path.write_text(format_flagfile(config), encoding="utf-8")
    assert read_flagfile(path) == dataclasses.asdict(config)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("bob's and ann's", "bob's and ann's"),
        ("bob's # isn't part of it", "bob's"),
        ("the boys' runs", "the boys' runs"),
        ("'bob's runs'", "bob's runs"),
        ('"bob\'s runs"', "bob's runs"),
        ("runs/'my run'", "runs/my run"),
    ],
)
def test_apostrophes_are_not_quotes(parse_flagfile, text, expected):
    assert parse_flagfile(f"--workdir={text}") == {"workdir": expected}


@pytest.fixture
def copied_run(tmp_path):
    for name in ("config.flags", "run.json"):
        shutil.copy(toy.ROOT / "tests/fixtures/format1/dqn" / name, tmp_path)
    return tmp_path


def test_config_flags_of_a_copied_run_selects_the_copy(copied_run):
    flag = f"--flagfile={copied_run}/config.flags"
    assert parse_arguments([flag]).settings["workdir"] == str(copied_run)
    assert parse_arguments(["--workdir=new", flag]).settings["workdir"] == "new"
    (copied_run / "outer.flags").write_text("--flagfile=config.flags")
    assert read_flagfile(copied_run / "outer.flags")["workdir"] == str(copied_run)


def test_config_flags_outside_a_run_keeps_its_workdir(tmp_path):
    (tmp_path / "config.flags").write_text("--workdir=runs/a")
    assert read_flagfile(tmp_path / "config.flags") == {"workdir": "runs/a"}


@pytest.mark.parametrize(("automatic", "expected"), [(False, 7), (True, 0)])
def test_option_absent_from_config_flags_gets_stored_default(
    copied_run, monkeypatch, automatic, expected
):
    option = dataclasses.replace(OPTIONS["num_envs"], stored_default="7", automatic=automatic)
    monkeypatch.setitem(OPTIONS, "num_envs", option)
    (copied_run / "config.flags").write_text("--seed=1")
    assert load_config(flagfile=copied_run / "config.flags").num_envs == expected


@pytest.mark.parametrize(
    ("file_text", "flag", "expected"),
    [
        ("--eval_episodes=3", "--eval_steps=50", (3, 50)),
        ("--eval_steps=50", "--eval_episodes=3", (3, 0)),
        ("--eval_steps=50 --eval_episodes=3", "--seed=1", (3, 50)),
    ],
)
def test_evaluation_budget_of_higher_precedence_wins(tmp_path, file_text, flag, expected):
    (tmp_path / "a.flags").write_text(file_text)
    config = make_config(parse_arguments([flag, f"--flagfile={tmp_path}/a.flags"]).settings)
    assert (config.eval_episodes, config.eval_steps) == expected


def test_protocol_overrides_includes_and_yields_to_explicit_flags(tmp_path):
    (tmp_path / "a.flags").write_text("--sticky_actions=0.1\n--noop_max=9")
    flags = ["--noop_max=5", "--protocol=Machado", f"--flagfile={tmp_path}/a.flags"]
    settings = parse_arguments(flags).settings
    assert (settings["sticky_actions"], settings["noop_max"]) == (0.25, 5)
    (tmp_path / "b.flags").write_text("--protocol=machado")
    settings = parse_arguments([f"--flagfile={tmp_path}/{name}.flags" for name in "ba"]).settings
    assert (settings["sticky_actions"], settings["life_signal"]) == (0.1, False)


def test_expand_settings_applies_recipe_flagfile_protocol_then_flags(tmp_path):
    (tmp_path / "a.flags").write_text("--game=Boxing --seed=1 --noop_max=9")
    table = {"seed": 2, "protocol": "machado", "flagfile": "a.flags", "recipe": "pong_impala"}
    config = make_config(expand_settings(table, tmp_path))
    assert (config.trainer, config.game, config.noop_max, config.seed) == ("impala", "Boxing", 0, 2)
