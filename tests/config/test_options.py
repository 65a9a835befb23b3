import copy
import dataclasses
import pickle

import pytest

from jaxdqn import Config, UserError, load_config


@pytest.mark.parametrize(
    "name", ["Pong", "pong", "Pong-v5", "ALE/Pong-v5", "PongNoFrameskip-v4", "PONG"]
)
def test_game_spellings_are_equivalent(name):
    assert Config(game=name) == Config(game="Pong")


def test_rom_name_is_accepted():
    assert Config(game="space_invaders").game == "SpaceInvaders"


@pytest.mark.parametrize(
    "setting",
    [
        {"noop_max": -1},
        {"action_set": "0,18"},
        {"action_set": "NOOP,NOOP"},
        {"num_envs": 10**6},
        {"discount": 1.5},
        {"learning_rate": float("inf")},
        {"epsilon": "10:1,5:0"},
        {"epsilon": "0:1,5"},
        {"seed": -1},
        {"dueling": "maybe"},
        {"checkpoint": "newest"},
        {"workdir": "s3://bucket/run"},
        {"output": "gs://bucket/run"},
        {"extension_options": "[1]"},
        {"network": None},
        {"coordinator": "localhost"},
        {"transfer_layers": ""},
    ],
    ids=str,
)
def test_python_values_are_checked_like_flags(setting):
    with pytest.raises(UserError, match=rf"^--{next(iter(setting))}=.*: (give|list) "):
        Config(**setting)


def test_sticky_actions_accepts_probability_or_boolean():
    values = [0.1, True, "false"]
    assert [Config(sticky_actions=value).sticky_actions for value in values] == [0.1, 0.25, 0]


def test_action_sets():
    assert Config(game="Pong").action_ids == (0, 1, 3, 4, 11, 12)
    assert Config(action_set="noop, right, 4").action_ids == (0, 3, 4)
    assert Config(action_set="full").action_ids == tuple(range(18))


def test_explicit_value_overrides_trainer_default():
    assert Config(trainer="IMPALA").batch_size != Config().batch_size
    assert Config(trainer="impala", batch_size=64).batch_size == 64


def test_default_workdirs():
    assert Config(game="Seaquest", seed=2).get_default_workdir() == "runs/dqn-seaquest-seed2"
    assert Config().get_default_workdir("pong") == "runs/pong-seed0"
    assert Config(game="Boxing").get_default_workdir("pong") == "runs/pong-boxing-seed0"


@pytest.mark.parametrize("trainer", ["pqn", "impala", "unit", "pretrain"])
def test_replace_resolves_defaults_for_new_trainer(trainer):
    config = pickle.loads(pickle.dumps(copy.copy(dataclasses.replace(Config(), seed=1))))
    assert dataclasses.replace(config, trainer=trainer) == Config(trainer=trainer, seed=1)
    assert dataclasses.replace(Config(trainer=trainer), trainer="dqn") == Config()


def test_replace_keeps_explicit_values_that_equal_the_old_default():
    explicit = {"batch_size": Config().batch_size, "dueling": Config().dueling}
    expected = Config(trainer="pqn", **explicit)
    assert expected != Config(trainer="pqn")
    assert dataclasses.replace(Config(**explicit), trainer="pqn") == expected
    assert dataclasses.replace(Config(), trainer="pqn", **explicit) == expected
    assert dataclasses.replace(dataclasses.replace(Config(), **explicit), trainer="pqn") == expected


def test_config_is_frozen():
    with pytest.raises(dataclasses.FrozenInstanceError):
        Config().seed = 1


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("lr", "learning_rate"),
        ("gamma", "discount"),
        ("env", "game"),
        ("steps", "total_steps"),
        ("buffer-size", "replay_capacity"),
        ("batchsize", "batch_size"),
        ("recipie", "recipe"),
    ],
)
def test_unknown_flag_suggests_synonym_or_correct_spelling(name, expected):
    with pytest.raises(UserError, match=rf"unknown flag --{name}; did you mean --{expected}\?"):
        load_config(**{name: 1})


@pytest.mark.parametrize("name", ["tau", "verbose", "track", "xyz"])
def test_unrelated_flag_gets_no_suggestion(name):
    with pytest.raises(UserError, match=f"unknown flag --{name}") as error:
        load_config(**{name: 1})
    assert "did you mean" not in str(error.value)
