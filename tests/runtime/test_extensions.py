import dataclasses
import functools
import os
from pathlib import Path

import pytest

import jaxdqn
from jaxdqn import Config, UserError, load_config
from jaxdqn.config.config import make_config
from jaxdqn.config.flagfiles import format_flagfile, parse_arguments
from jaxdqn.losses import td_error
from jaxdqn.main import main
from jaxdqn.networks.torsos import Torso
from jaxdqn.runtime.extensions import find_component, pin_extensions
from tests import toy

OPTIONS_SOURCE = 'OPTIONS = {"width": (8, "Units."), "scale": 0.5, "flip": True, "label": "a"}\n'


@pytest.fixture(autouse=True)
def use_empty_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_extension(source):
    path = Path("mine.py")
    path.write_text(source)
    os.utime(path, (0, 0))  # An edit must be noticed even if the size and the time are unchanged.
    return str(path)


def find_loss(name, extension=""):
    return find_component("loss", name, {"huber": 0}, "LOSSES", extension)


def test_edited_file_is_reloaded():
    assert find_loss("mine", write_extension('LOSSES = {"Mine": 1}')) == 1
    assert find_loss("mine", write_extension('LOSSES = {"Mine": 2}')) == 2


def test_unchanged_file_is_executed_once():
    extension = write_extension('LOSSES = {"mine": object()}')
    assert find_loss("mine", extension) is find_loss("mine", extension)


def test_edit_is_ignored_while_pinned():
    with pin_extensions():
        assert find_loss("mine", write_extension('LOSSES = {"mine": 1}')) == 1
        assert find_loss("mine", write_extension("LOSSES = {")) == 1


@pytest.mark.parametrize(
    ("source", "expected_message"),
    [
        ("TORSO = {}", "did you mean TORSOS"),
        ("OPTIMISERS: dict = {}", "did you mean OPTIMIZERS"),
        ("WIDTHS = {}", "rename it _WIDTHS"),
        ("LOSSES = [1]", "must be a dict"),
        ('LOSSES = {"Huber": 1}', "is built in"),
        ("\nLOSSES = {", "line 2"),
        ('OPTIONS = {}\nOPTIONS["width"] = 1', "literals"),
    ],
)
def test_invalid_file_is_refused(source, expected_message):
    with pytest.raises(UserError, match=expected_message):
        find_loss("huber", write_extension(source))


def test_private_and_imported_dicts_are_not_tables():
    source = "from jaxdqn.config.games import PROTOCOLS\n_WIDTHS = {}\nSIZE = 3"
    assert find_loss("huber", write_extension(source)) == 0


def test_options_are_set_by_command_line_flagfile_and_load_config():
    extension = write_extension(OPTIONS_SOURCE + "raise SystemExit('must not run')")
    Path("a.flags").write_text("--width = 1e2\n--flip\n--label=it's mine")
    flags = ["--scale", "-2", "--noflip", "train", "--flagfile=a.flags", f"--extension={extension}"]
    config = make_config(parse_arguments(flags, ["train"]).settings)
    assert (config.width, config.scale, config.flip, config.label) == (100, -2, False, "it's mine")
    expected = load_config(extension=extension, width=100, scale=-2, flip=False, label="it's mine")
    assert {config} == {expected}


def test_option_defaults_apply_to_plain_config():
    config = Config(extension=write_extension(OPTIONS_SOURCE))
    assert dataclasses.replace(config, seed=1).width == 8
    assert not hasattr(config, "height")


def test_stored_options_need_no_file_and_can_be_overridden():
    config = load_config(extension=write_extension(OPTIONS_SOURCE), width=3, scale=2)
    Path("a.flags").write_text(format_flagfile(config))
    repeated = load_config(flagfile="a.flags", width=4)
    assert (repeated.width, repeated.scale) == (4, 2)
    Path("mine.py").unlink()
    assert Config.from_stored_settings(config.to_settings()) == config


@pytest.mark.parametrize(
    ("source", "flag", "expected_message"),
    [
        (OPTIONS_SOURCE, "--widht=1", "did you mean --width"),
        (OPTIONS_SOURCE, "--width=1.5", "--width=1.5: give an integer"),
        (OPTIONS_SOURCE, "--scale=nan", "--scale=nan"),
        (OPTIONS_SOURCE, "--label", "requires a value"),
        ('OPTIONS = {"seed": 1}', "--seed=1", "seed is built in"),
        ('OPTIONS = {"action_ids": 1}', "--seed=1", "action_ids is built in"),
        ('OPTIONS = {"sizes": [1]}', "--seed=1", "must be a bool, int"),
        ('OPTIONS = {"My Flag": 1}', "--seed=1", "identifier"),
        ('OPTIONS = {"width": int("1")}', "--seed=1", "literals"),
    ],
)
def test_invalid_option_is_refused(source, flag, expected_message, capsys):
    assert main([f"--extension={write_extension(source)}", flag]) == 2
    assert expected_message in capsys.readouterr().err


def test_help_lists_options_of_extension(capsys):
    assert main(["train", "--help", f"--extension={write_extension(OPTIONS_SOURCE)}"]) == 0
    assert ["--width=8", "Units."] in map(str.split, capsys.readouterr().out.splitlines())


def test_run_stores_options_and_loads_without_file(capsys):
    settings = toy.TOY | {"extension": write_extension(OPTIONS_SOURCE), "workdir": "run"}
    jaxdqn.train(load_config(**settings | {"total_steps": 4}, width=3))
    with pytest.raises(UserError, match="width"):
        jaxdqn.train(load_config(**settings, width=4))
    assert main(["evaluate", "--workdir=run", "--extension=mine.py", "--width=4"]) == 2
    assert "--width=4 has no effect" in capsys.readouterr().err
    Path("mine.py").unlink()
    assert jaxdqn.load_agent("run").config.width == 3


def scale_loss(scale, *arguments):
    return scale


def test_configs_keep_their_own_objects_of_one_name():
    first, second = (Config(loss=functools.partial(scale_loss, scale)) for scale in (1, 2))
    assert first != second and first.to_settings()["loss"] == "scale_loss"
    assert find_loss(dataclasses.replace(first, seed=1).loss)() == 1
    assert find_loss(second.loss)() == 2


def test_object_with_built_in_name_is_refused():
    def huber():
        pass

    with pytest.raises(UserError, match="built-in"):
        find_loss(Config(loss=huber).loss)


def test_torso_and_loss_objects_train_and_load():
    traced_calls = []

    def flat_torso(pixels, conv):
        return conv(2, 6, stride=6, name="only")(pixels).reshape(len(pixels), -1)

    def absolute_loss(online, target, batch, config):
        error = td_error(online, target, batch, config)
        traced_calls.append(config.loss)
        return abs(error), error

    run = toy.train("run", network=Torso(flat_torso), loss=absolute_loss, total_steps=48)
    agent = jaxdqn.load_agent(run)
    assert agent.config.network == "flat_torso" and "only" in agent.params
    assert traced_calls
