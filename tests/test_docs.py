"""Runs the examples in the docs."""

import json
import re
import shlex

import pytest

import jaxdqn
from jaxdqn.cli import reference
from jaxdqn.config.config import EXPANDING_FLAGS, OPTIONS
from jaxdqn.main import main
from tests import toy

PAGES = [*toy.ROOT.glob("*.md"), *(toy.ROOT / "docs").glob("*.md")]
# The flags of benchmarks, of other programs and of examples.
OTHER_FLAGS = {"name", "help", "version", "logdir", "nodueling", "nodistil", "workloads", "rounds"}
OTHER_FLAGS |= {
    "peer_venv",
    "peer_python",
    "worker",
    "command",
    "nodes",
    "signal",
    "num_bins",
    "array",
    "mem",
    "wrap",
}


def get_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (toy.ROOT / "docs" / page).read_text(), re.S)


def run_commands(block):
    for line in block.replace("\\\n", "").splitlines():
        assert main(shlex.split(line, comments=True)[1:]) == 0, line


@pytest.fixture(autouse=True)
def use_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_flag_reference_is_up_to_date():
    assert (toy.ROOT / "docs/flags.md").read_text() == reference.format_markdown() + "\n"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_flags_exist(page):
    text = page.read_text()
    for link in re.findall(r"\]\(([^)#:]+)[)#]", text):
        assert (page.parent / link).exists(), link
    assert set(re.findall(r"[ `]--([a-z_]+)[=`]", text)) <= {
        *OPTIONS,
        *EXPANDING_FLAGS,
        *OTHER_FLAGS,
    }


def test_torso_and_loss_example(tmp_path, capsys):
    (tmp_path / "mine.py").write_text(get_code_blocks("extending.md", "python")[0])
    run_commands(get_code_blocks("extending.md", "sh")[0])
    assert json.loads(capsys.readouterr().out)["lengths"] == [200]
    assert jaxdqn.load_agent("runs/mine", extension="mine.py").params["norm1"]["bias"].any()
    with pytest.raises(jaxdqn.UserError, match="--extension"):
        jaxdqn.load_agent("runs/mine")


def test_head_example(tmp_path):
    source = get_code_blocks("extending.md", "python")[1]
    assert len(source.splitlines()) <= 40
    (tmp_path / "hl_gauss.py").write_text(source)
    run_commands(get_code_blocks("extending.md", "sh")[1])
    agent = jaxdqn.load_agent("runs/hl_gauss", extension="hl_gauss.py")
    assert agent.config.num_bins == 21
    assert agent.params["value"]["bias"].shape == (21,) and agent.params["value"]["bias"].any()


def test_python_examples_run_and_shipped_agent_wins_in_gymnasium(capsys):
    pytest.importorskip("ale_py")
    for example in get_code_blocks("agents.md", "python"):
        exec(example, {})
    trained, score, activation_shape = capsys.readouterr().out.splitlines()
    assert (
        trained == "320 (8, 8, 4, 32)"
        and float(score) > 0
        and activation_shape == "(1, 20, 20, 16)"
    )
