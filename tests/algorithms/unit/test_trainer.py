import jax
import numpy as np

from tests import toy


def test_device_loop_matches_single_iterations_and_stops_at_logging_steps():
    config = toy.make_config(**toy.UNIT | {"log_every": 3, "total_steps": 4})
    single, looped = (toy.make_initialized_trainer(config) for _ in range(2))
    single.uses_device_loops, looped.uses_device_loops = False, True
    toy.advance_to(single, 4)
    assert [looped.advance(step)[0] for step in (0, 3)] == [3, 4]

    expected, actual = single.get_metrics(4), looped.get_metrics(4)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-3), actual, expected)
    terms = ("gan", "reconstruction", "cycle", "code", "geometry")
    weighted_sum = sum(getattr(config, f"{term}_weight") * actual[f"loss/{term}"] for term in terms)
    np.testing.assert_allclose(actual["loss"], weighted_sum, rtol=1e-5)
