import jax
import numpy as np
import optax
import pytest

from jaxdqn import Config
from jaxdqn.storage.array_schema import decode_optimizer, encode_optimizer
from jaxdqn.training.optimizers import OPTIMIZERS, Optimizer, ParameterLayout
from tests import toy

PARAMS = {"conv1": {"kernel": np.zeros(1, np.float32)}, "q": {"kernel": np.zeros(1, np.float32)}}
GRADS = {"conv1": {"kernel": np.float32([3])}, "q": {"kernel": np.float32([4])}}


def apply_first_update(step, **settings):
    optimizer = Optimizer.from_config(Config(adam_epsilon=1e-12, **settings), ["conv1"])
    return optimizer.apply_gradients(PARAMS, GRADS, optimizer.init(PARAMS), np.int32(step))


@pytest.mark.parametrize(
    ("step", "settings", "copied_rate", "other_rate"),
    [
        (50, {"learning_rate": 0.1}, 0.1, 0.1),
        (50, {"learning_rate": "0:1,200:0"}, 0.75, 0.75),
        (50, {"learning_rate": "100:1,200:0"}, 1, 1),
        (300, {"learning_rate": "0:1,200:0,400:0.5"}, 0.25, 0.25),
        (900, {"learning_rate": "0:1,200:0.5"}, 0.5, 0.5),
        (50, {"learning_rate": 0.1, "transfer_learning_rate": 0.01}, 0.01, 0.1),
        (50, {"learning_rate": 0.1, "transfer_freeze": 50}, 0, 0.1),
        (51, {"learning_rate": 0.1, "transfer_freeze": 50}, 0.1, 0.1),
        (10**9, {"learning_rate": 0.1, "transfer_freeze": "forever"}, 0, 0.1),
    ],
)
def test_first_adam_step_equals_layer_learning_rate(step, settings, copied_rate, other_rate):
    params, _ = apply_first_update(step, **settings)
    actual = [-params[name]["kernel"][0] for name in ("conv1", "q")]
    np.testing.assert_allclose(actual, [copied_rate, other_rate], rtol=1e-4)


@pytest.mark.parametrize(("max_norm", "expected_gradient"), [(0, 4), (10, 4), (1, 0.8)])
def test_clipping_uses_global_norm(max_norm, expected_gradient):
    _, state = apply_first_update(1, max_grad_norm=max_norm)
    np.testing.assert_allclose(
        optax.tree.get(state, "mu")["q"]["kernel"], 0.1 * expected_gradient, rtol=1e-5
    )


def make_lion(config):
    return optax.lion(1.0)


@pytest.mark.parametrize("name", [*OPTIMIZERS, make_lion])
def test_optimizer_descends_in_both_layouts_and_state_round_trips(name):
    config = Config(optimizer=name, learning_rate=0.1, transfer_learning_rate=0.01, max_grad_norm=1)
    optimizer = Optimizer.from_config(config, ["conv1"])

    @jax.jit
    def apply_updates(params, state):
        results = []
        for flat in (False, True):
            layout = ParameterLayout(optimizer, params, flat)
            results.append(
                layout.unravel(
                    layout.optimizer.apply_gradients(*layout.ravel((params, GRADS, state)), 1)
                )
            )
        return results

    (params, state), flat_result = apply_updates(PARAMS, optimizer.init(PARAMS))
    assert params["q"]["kernel"] < 5 * params["conv1"]["kernel"] < 0
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-5), (params, state), flat_result
    )
    decoded = decode_optimizer(optimizer.init(PARAMS), encode_optimizer(state, np.int32(1)))
    assert toy.are_trees_equal(decoded, (state, 1))
