import jax
import numpy as np
import pytest

from jaxdqn import Config, UserError
from jaxdqn.networks.layers import Dense, compute_spectral_norm
from jaxdqn.networks.network import build_network
from jaxdqn.networks.torsos import TORSOS, apply_adaptive_max_pool
from jaxdqn.networks.unit import build_unit
from jaxdqn.runtime.devices import FLOAT32, ComputeSpec
from tests import toy

STACKS = np.random.default_rng(0).integers(256, size=(2, 4, 84, 84), dtype=np.uint8)


def make_random_variables(network):
    rng = np.random.default_rng(0)
    params = jax.tree.map(
        lambda x: (rng.normal(size=x.shape) * (x.size / x.shape[-1]) ** -0.5).astype(np.float32),
        network.get_parameter_shapes(),
    )
    return {"params": params, "background": np.zeros((84, 84), np.uint8)}


def get_kernel_shapes(**settings):
    shapes = build_network(Config(**settings)).get_parameter_shapes()
    return {name: layer["kernel"].shape for name, layer in shapes.items()}


@pytest.mark.parametrize("name", TORSOS)
def test_torso_agrees_in_both_precisions(name):
    exact, fast = (
        build_network(Config(network=name), compute)
        for compute in (FLOAT32, ComputeSpec("bfloat16"))
    )
    variables = make_random_variables(exact)
    expected, actual = (
        jax.jit(network.apply)(variables, STACKS).q_values for network in (exact, fast)
    )
    assert expected.shape == (2, 6)
    assert fast.get_parameter_shapes() == exact.get_parameter_shapes()
    assert toy.get_relative_error(actual, expected) < 0.02


def test_torsos_have_published_shapes():
    assert get_kernel_shapes(network="nature", dueling=False) == {
        "conv1": (8, 8, 4, 32),
        "conv2": (4, 4, 32, 64),
        "conv3": (3, 3, 64, 64),
        "hidden": (3136, 512),
        "q": (512, 6),
    }
    assert get_kernel_shapes(network="dopamine")["hidden"] == (7744, 512)
    btr = get_kernel_shapes(network="btr", head="implicit_quantile")
    assert btr["tau_embedding"] == (64, 2304) and btr["value_hidden"] == (2304, 512)


def test_float32_requests_highest_matmul_precision():
    """Otherwise an accelerator rounds the operands to TF32 or bfloat16."""
    network, unit = build_network(Config()), build_unit(Config())
    with jax.default_matmul_precision("default"):
        jaxprs = [
            jax.make_jaxpr(
                jax.grad(
                    lambda p: network.apply(
                        {"params": p, "background": STACKS[0, 0]}, STACKS
                    ).scores.sum()
                )
            )(network.get_parameter_shapes()),
            jax.make_jaxpr(lambda p: unit.translate(p, STACKS[0], 0))(unit.get_parameter_shapes()),
        ]
    for jaxpr in jaxprs:
        precisions = [
            equation.params["precision"]
            for equation in jaxpr.eqns
            if "precision" in equation.params
        ]
        assert set(precisions) == {(jax.lax.Precision.HIGHEST,) * 2}


@pytest.mark.parametrize(("head", "size"), [("scalar", 1), ("quantile", 2)])
def test_dueling_centers_advantages(head, size):
    network = build_network(
        Config(network="small", action_set="0,3,4", head=head, num_quantiles=size)
    )
    variables = jax.tree.map(np.zeros_like, make_random_variables(network))
    variables["params"]["value"]["bias"][:] = 10
    variables["params"]["advantage"]["bias"][:] = np.repeat([1, 2, 6], size)
    np.testing.assert_allclose(jax.jit(network.apply)(variables, STACKS).q_values[0], [8, 9, 13])


def test_noise_is_factorized_and_absent_without_key():
    layer, x = Dense(3, noisy_sigma=0.5), np.vstack([np.eye(4), np.zeros(4)])
    variables = jax.jit(layer.init)(jax.random.key(0), x)
    params = variables["params"]
    assert np.abs(params["kernel"]).max() <= 0.5 and (params["kernel_sigma"] == 0.25).all()
    np.testing.assert_allclose(layer.apply(variables, x)[:4], params["kernel"], atol=1e-6)

    keys = jax.random.split(jax.random.key(1), 4000)
    outputs = np.asarray(jax.jit(jax.vmap(lambda key: layer.apply(variables, x, key)))(keys))
    bias_noise = outputs[:, 4] / 0.25
    kernel_noise = (outputs[:, :4] - outputs[:, 4:] - np.asarray(params["kernel"])) / 0.25
    # f(x) ** 2 is |x|, whose mean for a standard normal is sqrt(2 / pi).
    assert np.mean(bias_noise**2) == pytest.approx((2 / np.pi) ** 0.5, rel=0.03)
    input_noise = kernel_noise[0] / bias_noise[0]
    np.testing.assert_allclose(input_noise, input_noise[:, :1].repeat(3, 1), rtol=1e-3)


@pytest.mark.parametrize(
    ("scope", "expected"), [("all", {"conv1", "conv2", "hidden"}), ("dense", {"hidden"})]
)
def test_layer_norm_standardizes_layers_in_scope(scope, expected):
    network = build_network(Config(network="small", layer_norm=True, layer_norm_scope=scope))
    variables = make_random_variables(network)
    for layer in variables["params"].values():
        layer |= {key: layer[key] * 0 + (key == "norm_scale") for key in layer if "norm" in key}
    activations = jax.jit(network.compute_activations)(variables, STACKS)
    assert {
        name for name, x in activations.items() if np.allclose(x.std(-1), 1, atol=0.03)
    } == expected


def test_spectral_norm_and_gradient_match_svd():
    matrix = np.random.default_rng(0).normal(size=(72, 8)).astype(np.float32)
    u, singular_values, vt = np.linalg.svd(matrix)
    value, gradient = jax.jit(jax.value_and_grad(compute_spectral_norm))(matrix)
    assert value == pytest.approx(singular_values[0], rel=1e-4)
    np.testing.assert_allclose(gradient, np.outer(u[:, 0], vt[0]), atol=0.01)


def test_adaptive_max_pool_uses_overlapping_windows():
    ramp = np.arange(11.0)[None, :, None, None] + np.zeros((1, 11, 11, 1))
    pool = jax.jit(apply_adaptive_max_pool, static_argnums=1)
    assert pool(ramp, 6)[0, :, 0, 0].tolist() == [1, 3, 5, 7, 9, 10]
    assert (-pool(-ramp, 6))[0, :, 0, 0].tolist() == [0, 1, 3, 5, 7, 9]


@pytest.mark.parametrize(
    ("settings", "expected_message"),
    [
        ({"network": "conv4", "frame_size": 42}, "--frame_size=42 is too small for conv4"),
        ({"head": "categorical", "v_min": 10}, "--v_min=10 must be below"),
        ({"head": "c51"}, "--head=c51 is not one of"),
    ],
)
def test_invalid_network_is_refused(settings, expected_message):
    with pytest.raises(UserError, match=expected_message):
        build_network(Config(**settings))
