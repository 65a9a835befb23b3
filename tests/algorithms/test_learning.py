"""Each algorithm learns a small MDP through its own actor."""

import jax
import numpy as np
import pytest

from tests import toy
from tests.fake_envs import CORRIDOR, OBSERVATIONS, OPTIMAL_Q_VALUES, CorridorEnv

requires_two_devices = pytest.mark.skipif(jax.local_device_count() < 2, reason="one device")
REPLAY = {
    "replay_capacity": 2000,
    "batch_size": 32,
    "target_every": 40,
    "n_step": 1,
    "epsilon": 0.6,
}


@pytest.fixture(autouse=True)
def use_corridor(monkeypatch):
    for package in ("dqn", "impala"):
        monkeypatch.setattr(f"jaxdqn.algorithms.{package}.trainer.AtariEnv", CorridorEnv)


def train_outputs(total_steps, rate=0.01, **settings):
    """Returns the trained network's outputs for the three cells."""
    schedule = f"{total_steps // 2}:{rate},{total_steps}:0"
    with toy.make_initialized_trainer(
        toy.make_config(**CORRIDOR | settings, learning_rate=schedule)
    ) as trainer:
        toy.advance_to(trainer, total_steps)
    return jax.jit(trainer.network.apply)(jax.device_get(trainer.get_state().agent), OBSERVATIONS)


@pytest.mark.parametrize(
    "settings",
    [
        {"double_q": False, "dueling": False, "update_every": 8, "gradient_steps": 2},
        pytest.param({"prioritized": True, "num_devices": 2}, marks=requires_two_devices),
        {
            "trainer": "pqn",
            "td_lambda": 0,
            "batch_size": 16,
            "unroll_length": 8,
            "num_epochs": 4,
            "optimizer": "adam",
        },
    ],
    ids=["plain", "double-dueling-prioritized-two-devices", "pqn"],
)
def test_q_values_converge_to_optimal(settings):
    np.testing.assert_allclose(
        train_outputs(2000, **REPLAY | settings).q_values, OPTIMAL_Q_VALUES, atol=0.02
    )


def test_n_step_returns_converge_to_values_of_behavior_policy():
    # The behavior policy moves on with probability 0.7, and 3-step returns are not corrected.
    q_1 = 0.8 * (0.7 * 1 + 0.3 * 0.2)
    q_0 = 0.8 * (0.7 * q_1 + 0.3 * 0.2)
    q_values = train_outputs(4000, **REPLAY | {"n_step": 3}).q_values
    np.testing.assert_allclose(q_values[:, 1], [q_0, q_1, 1], atol=0.04)


def test_munchausen_widens_action_gap():
    q_values = train_outputs(3000, **REPLAY, munchausen=True).q_values
    np.testing.assert_allclose(q_values[:, 1], [0.64, 0.8, 1], atol=0.02)
    np.testing.assert_allclose(q_values[:, 0], 0.2 - 0.9, atol=0.03)  # The bonus is clipped at -1.


def test_noisy_layers_explore_without_epsilon():
    q_values = train_outputs(3000, **REPLAY | {"epsilon": 0}, noisy=True).q_values
    np.testing.assert_allclose(q_values[:, 1], [0.64, 0.8, 1], atol=0.03)


def test_impala_learns_optimal_policy_and_values():
    outputs = train_outputs(6000, trainer="impala", batch_size=32, num_envs=8)
    assert (jax.nn.softmax(outputs.policy_logits)[:, 1] > 0.95).all()
    np.testing.assert_allclose(outputs.value, [0.64, 0.8, 1], atol=0.05)


def test_categorical_head_recovers_return_distribution(monkeypatch):
    monkeypatch.setattr(CorridorEnv, "final_rewards", (0, 4, 4, 4))
    support = {"num_atoms": 5, "v_min": 0, "v_max": 4, "discount": 0.5}
    logits = train_outputs(4000, 0.03, **REPLAY | support, head="categorical").distribution
    expected = [[0.25, 0.75, 0, 0, 0], [0.25, 0, 0.75, 0, 0], [0.25, 0, 0, 0, 0.75]]
    np.testing.assert_allclose(jax.nn.softmax(logits[:, 1]), expected, atol=0.05)


@pytest.mark.parametrize("head", ["quantile", "implicit_quantile"])
def test_quantile_head_recovers_return_distribution(head, monkeypatch):
    # The rewards are large beside kappa, so that the Huber loss's minimum is near the quantiles.
    monkeypatch.setattr(CorridorEnv, "final_rewards", (4, 16))
    sizes = {"num_quantiles": 4, "num_tau_samples": 8, "num_acting_tau_samples": 4}
    quantiles = train_outputs(4000, **REPLAY | sizes, head=head).distribution
    expected = np.outer([0.64, 0.8, 1], [4, 4, 16, 16])
    np.testing.assert_allclose(quantiles[:, 1], expected, atol=2.5)  # The modes are over 7 apart.
