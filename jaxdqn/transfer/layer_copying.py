"""Pure functions on parameter trees, whose top level is layers."""

from collections.abc import Collection, Sequence
from typing import Any

import jax
import numpy as np

from jaxdqn.errors import UserError
from jaxdqn.networks.heads import ACTION_LAYERS, HEAD_LAYERS
from jaxdqn.networks.layers import NOISE_PARAMETERS, NORM_PARAMETERS
from jaxdqn.networks.network import Params


def resolve_layer_names(
    requested: Sequence[str],
    initial_params: Params,
    donor_params: Params,
    same_actions: bool,
    same_head: bool = True,
) -> list[str]:
    """Expands `--transfer_layers` to sorted layer names.

    `all` is the whole torso, and each layer of the head that has the same role in both networks.
    That requires `same_head`, the same representation of values, and for a layer with outputs for
    each action also `same_actions`.
    """

    def has_same_role(name: str) -> bool:
        is_compatible = _is_compatible(initial_params.get(name), donor_params.get(name))
        return is_compatible and same_head and (same_actions or name not in ACTION_LAYERS)

    groups = {
        "convolutions": [
            name
            for name, layer in initial_params.items()
            if any(leaf.ndim == 4 for leaf in jax.tree.leaves(layer))
        ],
        "all": [name for name in initial_params if name not in HEAD_LAYERS or has_same_role(name)],
    }
    expansions = {name.lower(): [name] for name in initial_params} | groups
    return sorted({name for word in requested for name in expansions.get(word, [word])})


def copy_layers(initial_params: Params, donor_params: Params, layers: Collection[str]) -> Params:
    """Returns `initial_params` with the donor's arrays in `layers`.

    LayerNorm and noise parameters that the donor lacks keep their initial values.

    Raises:
        UserError: A layer is missing from either network, or has another shape.
    """
    compatible = [
        name
        for name in sorted(initial_params)
        if _is_compatible(initial_params[name], donor_params.get(name))
    ]
    params = dict(initial_params)
    for name in layers:
        if name not in compatible:
            raise UserError(
                f"--transfer_layers: {name} is {_format_shapes(donor_params.get(name))} in the "
                f"donor and {_format_shapes(initial_params.get(name))} here; compatible layers: "
                f"{', '.join(compatible) or 'none'}"
            )
        donor_arrays = dict(jax.tree.leaves_with_path(donor_params[name]))
        params[name] = jax.tree.map_with_path(donor_arrays.get, params[name])
    return params


def shrink_and_perturb(
    params: Params, initial_params: Params, layers: Collection[str], shrink: float, perturb: float
) -> Params:
    """Returns `shrink * params + perturb * initial_params` in `layers` (Ash & Adams, 2020)."""

    def combine(copied: Any, initial: Any) -> Any:
        # An array that the donor lacked is still the initial one, and keeps its value.
        return initial if copied is initial else shrink * copied + perturb * initial

    return params | {
        name: jax.tree.map(combine, params[name], initial_params[name]) for name in layers
    }


def shuffle_weights(params: Params, rng: np.random.Generator) -> Params:
    """Permutes the elements of each array, which preserves their distribution and nothing else."""
    return dict(jax.tree.map(lambda x: rng.permutation(np.ravel(x)).reshape(x.shape), params))


def _is_compatible(layer: Any, donor_layer: Any) -> bool:
    """A donor's noise can be dropped, but not its LayerNorm, on which its kernel depends."""
    shapes, donor_shapes = _get_shapes(layer), _get_shapes(donor_layer)
    optional = NOISE_PARAMETERS | (NORM_PARAMETERS - donor_shapes.keys())
    required = (shapes.keys() | donor_shapes.keys()) - optional
    return bool(required) and all(shapes.get(key) == donor_shapes.get(key) for key in required)


def _get_shapes(layer: Any) -> dict[str, tuple[int, ...]]:
    leaves = jax.tree.leaves_with_path(layer)
    return {jax.tree_util.keystr(path, simple=True): leaf.shape for path, leaf in leaves}


def _format_shapes(layer: Any) -> str:
    arrays = [f"{key} {'x'.join(map(str, shape))}" for key, shape in _get_shapes(layer).items()]
    return f"({', '.join(arrays)})" if arrays else "missing"
