import jax
import numpy as np
import pytest

from jaxdqn import Config, UserError
from jaxdqn.networks.network import build_network
from jaxdqn.transfer import layer_copying

TORSO = ["conv1", "conv2", "conv3", "hidden"]


def get_shapes(**settings):
    return build_network(Config(**settings)).get_parameter_shapes()


@pytest.mark.parametrize(
    ("requested", "donor", "same_actions", "expected"),
    [
        (["conv2", "conv1"], {}, True, ["conv1", "conv2"]),
        (["convolutions"], {}, True, TORSO[:3]),
        (["convolutions", "hidden"], {}, True, TORSO),
        (["all"], {}, True, ["advantage", *TORSO, "value"]),
        (["all"], {"game": "Breakout"}, False, [*TORSO, "value"]),
        (["all"], {"game": "Qbert"}, False, [*TORSO, "value"]),  # Six actions, but other ones.
        (["all"], {"trainer": "impala"}, True, [*TORSO, "value"]),
        (["all"], {"dueling": False}, True, TORSO),
    ],
)
def test_layer_names_are_resolved(requested, donor, same_actions, expected):
    assert (
        layer_copying.resolve_layer_names(
            requested, get_shapes(), get_shapes(**donor), same_actions
        )
        == expected
    )


def test_shape_mismatch_lists_both_shapes_and_compatible_layers():
    message = r"advantage is .*512x4.* donor and .*512x6.* conv1, conv2, conv3, hidden, value$"
    with pytest.raises(UserError, match=message):
        layer_copying.copy_layers(get_shapes(), get_shapes(game="Breakout"), ["advantage"])


def test_missing_layer_is_refused():
    with pytest.raises(UserError, match=r"conv9 is missing .* conv1, conv2"):
        layer_copying.copy_layers(get_shapes(), get_shapes(), ["conv9"])


def test_all_refuses_different_torso():
    initial, donor = get_shapes(), get_shapes(network="small")
    with pytest.raises(UserError, match=r"conv1 is .*8x8x4x16.*8x8x4x32"):
        layer_copying.copy_layers(
            initial, donor, layer_copying.resolve_layer_names(["all"], initial, donor, True)
        )


def test_shuffle_permutes_values_across_filters():
    kernel = np.arange(240.0).reshape(2, 2, 6, 10)
    shuffled = layer_copying.shuffle_weights(
        {"conv1": {"kernel": kernel}}, np.random.default_rng(0)
    )
    actual = shuffled["conv1"]["kernel"]
    assert actual.shape == kernel.shape and sorted(actual.flat) == sorted(kernel.flat)
    assert set(actual[..., 0].flat) != set(kernel[..., 0].flat) and set(actual[0].flat) != set(
        kernel[0].flat
    )


def make_labeled_params(label, **settings):
    return jax.tree.map(lambda x: np.broadcast_to(label, x.shape), get_shapes(**settings))


@pytest.mark.parametrize(
    ("donor_settings", "expected_keys"),
    [
        ({"layer_norm": True}, {"kernel", "bias", "norm_scale", "norm_bias"}),
        ({"noisy": True}, {"kernel", "bias", "kernel_sigma", "bias_sigma"}),
    ],
)
def test_norm_and_noise_transfer_with_their_layer(donor_settings, expected_keys):
    initial = make_labeled_params(0, layer_norm=True, noisy=True)
    layer = layer_copying.copy_layers(
        initial, make_labeled_params(1, **donor_settings), ["hidden"]
    )["hidden"]
    assert layer.keys() == initial["hidden"].keys()
    assert {key for key, array in layer.items() if array.all()} == expected_keys


def test_layer_is_not_copied_without_its_norm():
    with pytest.raises(UserError, match="norm_scale"):
        layer_copying.copy_layers(get_shapes(), get_shapes(layer_norm=True), ["conv1"])
