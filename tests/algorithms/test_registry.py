import pytest

from jaxdqn import Config, UserError
from jaxdqn.algorithms import registry
from jaxdqn.config.option_spec import TRAINERS


def test_every_trainer_is_registered():
    assert registry.ALGORITHMS.keys() == set(TRAINERS)


@pytest.mark.parametrize(
    ("settings", "platform", "core_count", "expected"),
    [
        ({}, "cpu", 64, 16),
        ({"trainer": "impala"}, "cpu", 2, 32),
        ({"trainer": "impala", "num_actors": 3}, "cpu", 2, 33),
        ({}, "gpu", 16, 256),
        ({}, "tpu", 12, 128),
        ({"num_envs": 4}, "gpu", 16, 4),
        ({"total_steps": 160_000}, "gpu", 16, 64),
        ({"replay_capacity": 1000}, "gpu", 16, 16),
        ({"trainer": "pqn"}, "gpu", 16, 128),
    ],
)
def test_automatic_env_count(settings, platform, core_count, expected):
    assert registry.resolve_config(Config(**settings), platform, core_count).num_envs == expected


@pytest.mark.parametrize(
    ("settings", "expected_message"),
    [
        ({"trainer": "pqn", "batch_size": 100}, "--batch_size=100 does not divide a rollout"),
        ({"replay_capacity": 100}, "give at least 112"),
        ({"num_envs": 16, "num_pools": 3}, "--num_pools=3"),
        ({"loss": "l1"}, "--loss=l1 is not one of"),
        ({"optimizer": "sgd"}, "--optimizer=sgd is not one of"),
        ({"teacher": "runs/pong"}, "--teacher has no effect with --trainer=dqn"),
        ({"trainer": "unit"}, "requires --source_game"),
    ],
)
def test_invalid_settings_are_refused(settings, expected_message):
    with pytest.raises(UserError, match=expected_message):
        registry.validate_config(registry.resolve_config(Config(**settings), "cpu", 2))
