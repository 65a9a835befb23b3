import numpy as np

from jaxdqn.inference.dormancy import DormancyMonitor
from jaxdqn.networks.network import build_network
from jaxdqn.storage.metrics import load_metrics
from tests import toy
from tests.fake_envs import CORRIDOR, OBSERVATIONS


def test_units_far_below_layer_mean_on_counted_rows_are_dormant():
    network = build_network(toy.make_config(**CORRIDOR))
    params = {
        name: {key: np.zeros(x.shape, x.dtype) for key, x in layer.items()}
        for name, layer in network.get_parameter_shapes().items()
    }
    params["hidden"]["bias"][:] = np.repeat([1, 0.05, 0.001, -1], 8)
    params["hidden"]["kernel"][25, -1] = 100  # Active only in the third cell, which is not counted.
    monitor = DormancyMonitor(
        network, {"params": params, "background": np.zeros((84, 84), np.uint8)}
    )
    monitor.add_observations(OBSERVATIONS, np.arange(2))
    assert monitor.get_metrics() == {"eval/dormant_fraction": 0.5}


def test_evaluation_logs_dormant_fraction(finished_run):
    assert 0 < load_metrics(finished_run)[-1]["eval/dormant_fraction"] < 1
