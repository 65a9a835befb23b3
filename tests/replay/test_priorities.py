import jax
import numpy as np
import pytest

from jaxdqn.replay import buffer, priorities

# In three blocks, one of them the last and partly empty.
STARTS = buffer.SampleIndices(np.array([0, 0, 1, 1]), np.array([3, 255, 0, 599]), np.ones(4))
ERRORS = np.array([1.0, -4.0, 9.0, 16.0])
sample = jax.jit(priorities.sample_prioritized, static_argnums=2)


@pytest.fixture(scope="module")
def state():
    return jax.jit(priorities.update_priorities)(
        priorities.make_priorities(2, 600, 256), STARTS, ERRORS, 0.5
    )


def test_samples_follow_priorities_with_importance_weights(state):
    samples = jax.device_get(sample(state, jax.random.key(0), 5000, 0.5))
    assert samples.weight.all()
    for env, index, probability in zip(STARTS.env, STARTS.start, [0.1, 0.2, 0.3, 0.4], strict=True):
        matches = (samples.env == env) & (samples.start == index)
        assert matches.mean() == pytest.approx(probability, abs=0.015)
        np.testing.assert_allclose(samples.weight[matches], probability**-0.5, rtol=1e-5)


def test_new_transitions_get_maximum_priority(state):
    replay = buffer.make_buffer(2, 600, 1)._replace(last=np.zeros((2, 600), bool))
    inserted = jax.jit(priorities.insert_step)(state, replay, 20, 3, np.arange(2))
    np.testing.assert_allclose(inserted.values[:, 0, 17], [4, 4])
    np.testing.assert_allclose(inserted.block_sums, inserted.values.sum(axis=-1))


def test_zero_error_remains_sampleable(state):
    updated = jax.jit(priorities.update_priorities)(state, STARTS, np.zeros(4), 0.5)
    assert sample(updated, jax.random.key(0), 5000, 0.5).weight.all()


def test_empty_buffer_gives_zero_weights():
    assert not sample(
        priorities.make_priorities(2, 600, 256), jax.random.key(0), 5000, 0.5
    ).weight.any()
