import jax
import numpy as np
import pytest

import jaxdqn
from jaxdqn.networks.network import build_network
from jaxdqn.networks.torsos import Torso
from tests import toy
from tests.fake_envs import CORRIDOR, OBSERVATIONS, CorridorEnv

ACTIONS = {"action_set": "NOOP,FIRE,RIGHT"}


def get_cell_indicators(pixels, conv):
    return pixels[:, 10:60:20, 0, -1]


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    """It prefers FIRE, NOOP and FIRE in the three cells, which the rewards do not teach.

    Its torso, frame size and order of actions all differ from the student's.
    """
    settings = {"network": Torso(get_cell_indicators), "frame_size": 84, "dueling": False}
    config = toy.make_config(**settings, action_set="FIRE,UP,NOOP")
    kernel = np.array([[1, 5, 0], [0, 5, 1], [1, 5, 0]])
    path = tmp_path_factory.mktemp("teacher") / "export"
    jaxdqn.save_agent(path, config, {"q": {"kernel": kernel, "bias": np.zeros(3)}}, step=7)
    return path


@pytest.mark.parametrize("trainer_name", ["dqn", "pqn", "impala"])
def test_student_follows_teacher_until_weight_decays(trainer_name, teacher, monkeypatch):
    for package in ("dqn", "impala"):
        monkeypatch.setattr(f"jaxdqn.algorithms.{package}.trainer.AtariEnv", CorridorEnv)
    settings = {"trainer": trainer_name, "learning_rate": 0.01, "batch_size": 16, "epsilon": 1}
    settings |= {"kickstart_from": teacher, "kickstart_weight": "800:10,801:0", "n_step": 1}
    settings |= {"kickstart_temperature": 0.5}
    config = toy.make_config(
        **CORRIDOR | settings, td_lambda=0, optimizer="adam", entropy_weight=0.1
    )
    apply_network, greedy_actions = jax.jit(build_network(config).apply), []
    with toy.make_initialized_trainer(config) as trainer:
        for first_step, last_step in ((0, 800), (800, 3200)):
            toy.advance_to(trainer, last_step, first_step)
            outputs = apply_network(jax.device_get(trainer.get_state().agent), OBSERVATIONS)
            greedy_actions.append(outputs.scores.argmax(1).tolist())
    assert greedy_actions == [[1, 0, 1], [1, 1, 1]]


def test_resume_requires_same_teacher_and_counts_its_steps(teacher, tmp_path):
    run = toy.train(tmp_path, **toy.TINY, **ACTIONS, kickstart_from=teacher, total_steps=2)
    with pytest.raises(jaxdqn.UserError, match="--kickstart_from= is not the one"):
        toy.train(run, **toy.TINY, **ACTIONS, total_steps=4)
    agent = jaxdqn.load_agent(
        toy.train(run, **toy.TINY, **ACTIONS, kickstart_from=teacher, total_steps=4),
        extension=toy.TINY["extension"],
    )
    assert (agent.step, agent.inherited_steps) == (4, 7)


def test_teacher_without_shared_actions_is_refused(teacher):
    with pytest.raises(jaxdqn.UserError, match="at least two of its actions"):
        toy.make_initialized_trainer(
            toy.make_config(kickstart_from=teacher, action_set="NOOP,LEFT")
        )
