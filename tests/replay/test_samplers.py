import functools

import jax
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from jaxdqn.replay import buffer
from jaxdqn.replay.samplers import RolloutSampler, SampleRequest

ENV_COUNT, LENGTH, DISCOUNT, LAMBDA = 2, 6, 0.9, 0.65
SAMPLER = RolloutSampler(
    batch_size=4, unroll_length=LENGTH, discount=DISCOUNT, td_lambda=LAMBDA, value_key="value"
)
insert_step = jax.jit(buffer.insert_step)


@jax.jit
@functools.partial(jax.vmap, in_axes=(None, None, 0))
def sample_updates(replay, insert_count, gradient_step):
    return SAMPLER.sample_batch(
        replay, SampleRequest(insert_count, jax.random.key(0), gradient_step, None, 0)
    )


def compute_direct_return(start, reward, value, terminal, last):
    """The lambda-weighted mean of the n-step returns, within the rollout and the episode."""
    end = next(
        t for t in range(start + 1, len(reward)) if terminal[t] or last[t] or t == len(reward) - 1
    )
    n_step_returns = [
        sum(DISCOUNT**k * reward[start + 1 + k] for k in range(n))
        + DISCOUNT**n * value[start + n] * ~terminal[start + n]
        for n in range(1, end - start + 1)
    ]
    weights = LAMBDA ** np.arange(len(n_step_returns))
    weights[:-1] *= 1 - LAMBDA
    return weights @ n_step_returns


@given(seed=st.integers(0, 10_000), rollout_count=st.integers(1, 3))
def test_each_epoch_has_every_transition_with_its_direct_lambda_return(seed, rollout_count):
    rng, count = np.random.default_rng(seed), rollout_count * LENGTH + 1
    reward, value = rng.normal(size=(2, ENV_COUNT, count)).astype(np.float32)
    terminal, last = rng.random((2, ENV_COUNT, count)) < 0.15
    number = np.arange(ENV_COUNT * count).reshape(ENV_COUNT, count)
    replay = buffer.make_buffer(
        ENV_COUNT, buffer.get_min_capacity(LENGTH), 1, {"value": np.float32(0)}
    )
    for t in range(count):
        fields = (number[..., None, None], number, reward, terminal, last)
        new = buffer.ReplayState(*(x[:, t] for x in fields), extras={"value": value[:, t]})
        replay = insert_step(replay, t, new)

    samples, batch = jax.device_get(sample_updates(replay, count, np.arange(6)))
    numbers = batch.s_tm1[..., -1, 0, 0].reshape(2, -1).astype(int)
    assert (np.sort(numbers) == number[:, -LENGTH - 1 : -1].ravel()).all()
    assert (numbers[0] != numbers[1]).any()
    assert (batch.a_tm1.ravel() == numbers.ravel() + 1).all() and not batch.discount_t.any()
    env, start = np.divmod(numbers.ravel(), count)
    assert (samples.weight.ravel() == ~last[env, start]).all()
    expected = [
        compute_direct_return(t, reward[e], value[e], terminal[e], last[e])
        for e, t in zip(env, start, strict=True)
    ]
    np.testing.assert_allclose(batch.r_t.ravel(), expected, atol=1e-5)
