"""The fraction of dormant hidden units (Sokar et al., 2023), over an evaluation's observations."""

import functools
import itertools

import jax
import numpy as np

from jaxdqn.networks.network import Network, Variables
from jaxdqn.storage.metrics import Metrics

_THRESHOLD = 0.025  # Of the layer's mean activation.
_SAMPLE_PERIOD = 16  # In vector steps.


class DormancyMonitor:
    """Sums the activations of the dense layers `hidden` and `*_hidden`."""

    def __init__(self, network: Network, variables: Variables) -> None:
        self._compute_activations = functools.partial(
            _compute_hidden_activations, network, variables
        )
        self._calls = itertools.count()
        self._sums: dict[str, np.ndarray] = {}

    def add_observations(self, stacks: jax.Array, rows: np.ndarray) -> None:
        """Takes prepared uint8 [envs, 4, size, size], of which `rows` count."""
        if next(self._calls) % _SAMPLE_PERIOD == 0:
            for name, activations in self._compute_activations(stacks).items():
                self._sums[name] = self._sums.get(name, 0) + np.asarray(activations)[rows].sum(0)

    def get_metrics(self) -> Metrics:
        """Returns `eval/dormant_fraction`, or nothing for a network without such layers."""
        is_dormant = [sums <= _THRESHOLD * sums.mean() for sums in self._sums.values()]
        return (
            {"eval/dormant_fraction": float(np.concatenate(is_dormant).mean())}
            if is_dormant
            else {}
        )


@functools.partial(jax.jit, static_argnums=0)
def _compute_hidden_activations(
    network: Network, variables: Variables, stacks: jax.Array
) -> dict[str, jax.Array]:
    """Returns [envs, units] for each hidden layer. IQN's are averaged over its quantiles."""
    return {
        name: jax.nn.relu(output).reshape(len(stacks), -1, output.shape[-1]).mean(1)
        for name, output in network.compute_activations(variables, stacks).items()
        if name.rpartition("_")[2] == "hidden"
    }
