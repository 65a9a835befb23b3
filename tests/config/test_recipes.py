from pathlib import Path

import pytest

from jaxdqn import Config, UserError, load_config
from jaxdqn.config.flagfiles import read_flagfile
from jaxdqn.config.recipes import find_recipe, list_recipes, resolve_model_path
from jaxdqn.main import main
from tests import toy


@pytest.fixture(autouse=True)
def use_empty_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", ["pong", "yang_wu/pong"])
def test_recipe_equals_flagfile_under_experiments(name):
    assert load_config(name) == load_config(flagfile=toy.ROOT / f"experiments/{name}.flags")


def test_every_listed_recipe_is_valid_and_found_by_name():
    recipes = list_recipes()
    assert {"pong", "yang_wu/pong"} <= {recipe.name for recipe in recipes}
    for recipe in recipes:
        assert find_recipe(recipe.name) == recipe.path
        assert load_config(recipe.name) != Config()


def test_recipes_command_lists_descriptions_and_pretrained_models(capsys):
    assert main(["recipes"]) == 0
    lines = [line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines()]
    first_comment = find_recipe("pong").read_text().splitlines()[0].removeprefix("# ")
    assert ["pong", first_comment] in lines and ["pretrained:breakout"] in lines


def test_every_description_ends_a_sentence():
    assert [recipe.name for recipe in list_recipes() if not recipe.description.endswith(".")] == []


def test_flagfile_overrides_recipe_that_it_includes():
    Path("a.flags").write_text("--game=Boxing\n--recipe=pong_impala")
    settings = read_flagfile(Path("a.flags"))
    assert (settings["game"], settings["trainer"]) == ("Boxing", "impala")


def test_default_workdir_is_named_after_recipe(monkeypatch):
    configs = []
    monkeypatch.setattr("jaxdqn.cli.train.train", configs.append)
    assert main(["--recipe=pong", "--seed=2"]) == 0
    assert configs == [load_config("pong", seed=2)]
    assert configs[0].workdir == "runs/pong-seed2"


@pytest.mark.parametrize("name", ["nothing_like_it", "../experiments/pong", "benchmarks/classic"])
def test_unknown_recipe_is_refused(name):
    with pytest.raises(UserError, match="no such recipe"):
        load_config(name)


def test_pretrained_name_stays_in_config_and_resolves_to_export():
    config = Config(transfer_from="pretrained:breakout")
    assert config.transfer_from == "pretrained:breakout"
    assert Path(resolve_model_path(config.transfer_from), "jaxdqn.json").is_file()
    assert resolve_model_path(Path("runs/pong")) == "runs/pong"


def test_pretrained_model_is_not_a_training_workdir():
    with pytest.raises(UserError, match="--transfer_from=pretrained:pong"):
        Config(workdir="pretrained:pong")


def test_python_example_of_configuration_page(capsys):
    text = (toy.ROOT / "docs/configuration.md").read_text()
    example = text.partition("```python")[2].partition("```")[0]
    exec(example, {})
    assert f"# {capsys.readouterr().out}" in example
