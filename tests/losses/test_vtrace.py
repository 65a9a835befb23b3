import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxdqn.losses import vtrace


@pytest.mark.parametrize(
    ("batch", "column", "targets", "advantages"),
    [
        (
            1,
            0,
            [0.200182, 2.709682, 8.513628, 11.932397, 7.33],
            [0.200182, 1.709682, 6.513628, 10.876614, 1.98],
        ),
        (
            5,
            4,
            [1.654995, 8.223335, 31.861155, 76.130182, 79.17],
            [0.854995, 6.423335, 33.616118, 64.791320, 44.22],
        ),
    ],
)
def test_vtrace_matches_scalable_agent_values(batch, column, targets, advantages):
    k = np.arange(5.0) * batch + column
    rho = np.exp(5 * (k / (5 * batch) - 0.5))
    values, discounts = np.append(k / batch, column + 1), np.full(5, 0.9 / (column + 1))
    actual = vtrace.compute_vtrace(values, k, discounts, rho, max_rho=3.7, max_policy_rho=2.2)
    np.testing.assert_allclose(actual, [targets, advantages], rtol=1e-5)


T = 7
compute_terms = jax.jit(vtrace.compute_actor_critic_terms)


def make_random_unroll(seed, events):
    """`events[t]` is what action t led to. The step after an episode's end is a reset."""
    rng = np.random.default_rng(seed)
    is_transition = [True]
    for event in events[:-1]:
        is_transition.append(event in ("step", "life") or not is_transition[-1])
    return {
        "logits_tm1": rng.normal(size=(T, 3)),
        "values": rng.normal(size=T + 1),
        "behavior_logits_tm1": rng.normal(size=(T, 3)),
        "a_tm1": rng.integers(3, size=T),
        "r_t": rng.normal(size=T),
        "discount_t": np.array([0 if event in ("life", "game over") else 0.9 for event in events]),
        "is_transition": np.array(is_transition),
    }


@given(
    st.integers(0, 1000),
    st.lists(
        st.sampled_from(["step", "step", "life", "game over", "time limit"]), min_size=T, max_size=T
    ),
)
def test_terms_match_direct_sum_within_each_episode(seed, events):
    unroll = make_random_unroll(seed, events)
    logits, values, behavior_logits, actions, rewards, discounts, is_transition = unroll.values()
    policy, behavior_policy = (
        np.exp(x) / np.exp(x).sum(-1, keepdims=True) for x in (logits, behavior_logits)
    )
    probability = policy[range(T), actions]
    rho = np.minimum(1, probability / behavior_policy[range(T), actions])

    def compute_target(s):
        episode_end = next((t for t in range(s, T) if not is_transition[t]), T)
        return values[s] + sum(
            np.prod(discounts[s:t] * rho[s:t])
            * rho[t]
            * (rewards[t] + discounts[t] * values[t + 1] - values[t])
            for t in range(s, episode_end)
        )

    expected = np.zeros((3, T))
    for s in np.flatnonzero(is_transition):
        advantage = rho[s] * (rewards[s] + discounts[s] * compute_target(s + 1) - values[s])
        expected[:, s] = [
            -advantage * np.log(probability[s]),
            0.5 * (compute_target(s) - values[s]) ** 2,
            -np.sum(policy[s] * np.log(policy[s])),
        ]
    np.testing.assert_allclose(compute_terms(**unroll), expected, rtol=1e-4, atol=1e-5)


def test_episode_after_truncation_does_not_affect_previous_one():
    unroll = make_random_unroll(0, ["step", "step", "time limit", *["step"] * 4])
    before = np.array(compute_terms(**unroll))
    unroll["values"][4:] += 5
    unroll["r_t"][3:] += 5
    after = np.array(compute_terms(**unroll))
    assert np.array_equal(before[:, :4], after[:, :4])
    assert not np.allclose(before[:, 4:], after[:, 4:])
