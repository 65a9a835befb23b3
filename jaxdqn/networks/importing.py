"""Converts parameters from another framework's layout, and validates them against a network."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxdqn.errors import UserError
from jaxdqn.networks.network import Network, Params


def import_parameters(network: Network, source: Mapping[str, Any]) -> Params:
    """Returns float32 parameters for `network`, from a Flax tree or a PyTorch state dict."""
    source = source.get("params", source)
    if any(name.endswith(".weight") for name in source):
        source = _convert_state_dict(source, network.get_feature_shape())
    params = {
        name: {key: np.asarray(x, np.float32) for key, x in dict(layer).items()}
        for name, layer in source.items()
    }

    actual, expected = (
        _get_shapes_by_name(params),
        _get_shapes_by_name(network.get_parameter_shapes()),
    )
    for name in sorted(actual.keys() | expected.keys()):
        if actual.get(name) != expected.get(name):
            raise UserError(
                f"{name} is {actual.get(name, 'missing')} in the weights and "
                f"{expected.get(name, 'missing')} in the network, whose layers are "
                f"{', '.join(network.get_parameter_shapes())}"
            )
    return params


def _convert_state_dict(state_dict: Mapping[str, Any], feature_shape: tuple[int, ...]) -> Params:
    params: Params = {}
    for name, value in state_dict.items():
        layer, _, key = name.rpartition(".")
        array = np.asarray(value)
        if key == "weight" and array.ndim == 4:
            key, array = "kernel", array.transpose(2, 3, 1, 0)  # OIHW to HWIO.
        elif key == "weight" and array.ndim == 2:
            key, array = "kernel", array.T
            if len(feature_shape) == 3 and len(array) == np.prod(feature_shape):
                # PyTorch flattens the last convolution as CHW, and Flax as HWC.
                height, width, channels = feature_shape
                array = (
                    array.reshape(channels, height, width, -1)
                    .transpose(1, 2, 0, 3)
                    .reshape(array.shape)
                )
        params.setdefault(layer, {})[key] = array
    return params


def _get_shapes_by_name(params: Params) -> dict[str, tuple[int, ...]]:
    return {
        jax.tree_util.keystr(path, simple=True, separator="."): leaf.shape
        for path, leaf in jax.tree.leaves_with_path(params)
    }
