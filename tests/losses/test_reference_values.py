"""Compares each loss and its gradient with values that rlax 0.1.9 computed.

The fixture used `q_learning`, `double_q_learning`, `categorical_q_learning`,
`categorical_double_q_learning` and `quantile_q_learning`. rlax has no Munchausen loss, so that case
is its `expected_sarsa`, with the bonus and the soft values written from the paper's definition.
"""

import json

import jax
import numpy as np
import pytest

from jaxdqn import Config
from jaxdqn.algorithms.dqn.loss_adapters import HeadLoss
from jaxdqn.losses import td_error
from jaxdqn.losses.q_learning import TargetSpec, compute_lambda_returns
from jaxdqn.networks import heads
from jaxdqn.replay.buffer import Transitions
from tests import toy

REFERENCE = json.loads((toy.ROOT / "tests/fixtures/rlax_losses.json").read_text())
INPUTS = {name: np.array(values) for name, values in REFERENCE["inputs"].items()}
BATCH = Transitions("tm1", INPUTS["a_tm1"], INPUTS["r_t"], INPUTS["discount_t"], "t")
CATEGORICAL = heads.CategoricalHead(5, -2, 2)
CASES = {
    "q_learning": (heads.ScalarHead("huber"), {}),
    "squared": (heads.ScalarHead("squared"), {}),
    "double_q": (heads.ScalarHead("huber"), {"double_q": True}),
    "munchausen": (heads.ScalarHead("huber"), {"munchausen": True, "munchausen_temperature": 0.3}),
    "categorical": (CATEGORICAL, {}),
    "categorical_double_q": (CATEGORICAL, {"double_q": True}),
    "quantile": (heads.QuantileHead(5), {}),
    "quantile_double_q": (heads.ImplicitQuantileHead(5, 5), {"double_q": True}),
}


def make_outputs(head, values):
    if isinstance(head, heads.QuantileHead):
        return heads.NetworkOutputs(values.mean(-1), values, INPUTS["tau"])
    if isinstance(head, heads.CategoricalHead):
        return heads.NetworkOutputs((jax.nn.softmax(values) * head.support).sum(-1), values)
    return heads.NetworkOutputs(values[..., 0])


@pytest.mark.parametrize("name", CASES)
def test_loss_and_gradient_match_rlax(name):
    head, flags = CASES[name]
    loss_function = HeadLoss(head, TargetSpec.from_config(Config(**{"double_q": False} | flags)))

    def compute_loss(inputs):
        outputs = loss_function(
            lambda time: make_outputs(head, inputs[f"online_{time}"]),
            lambda time: make_outputs(head, inputs[f"target_{time}"]),
            BATCH,
        )
        return outputs.loss.sum(), outputs.loss

    inputs = {key: x for key, x in INPUTS.items() if key.startswith(("online", "target"))}
    gradients, loss = jax.jit(jax.grad(compute_loss, has_aux=True))(inputs)
    np.testing.assert_allclose(loss, REFERENCE[name]["loss"], atol=1e-5)
    np.testing.assert_allclose(gradients.pop("online_tm1"), REFERENCE[name]["gradient"], atol=1e-5)
    assert not any(gradient.any() for gradient in gradients.values())


@pytest.mark.parametrize("name", ["q_learning", "double_q", "munchausen"])
def test_td_error_follows_config(name):
    config = Config(**{"double_q": False} | CASES[name][1])
    error = td_error(
        lambda time: INPUTS[f"online_{time}"][..., 0],
        lambda time: INPUTS[f"target_{time}"][..., 0],
        BATCH,
        config,
    )
    expected_gradient = np.sum(REFERENCE[name]["gradient"], axis=(1, 2))
    np.testing.assert_allclose(-np.clip(error, -1, 1), expected_gradient, atol=1e-5)
    np.testing.assert_allclose(
        np.where(abs(error) < 1, error**2 / 2, abs(error) - 0.5), REFERENCE[name]["loss"], atol=1e-5
    )


def test_lambda_returns_match_rlax():
    inputs = np.array([[1, 0, -1, 2], [0.9, 0, 0.9, 0.9], [0.5, 1, 2, -1], [0.65] * 4], np.float32)
    np.testing.assert_allclose(compute_lambda_returns(*inputs), [1.1575, 0, 0.2735, 1.1], rtol=1e-5)
