"""V-trace and the actor-critic loss of IMPALA (Espeholt et al., 2018)."""

from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp

from jaxdqn.losses.q_learning import select_action_values


class ActorCriticTerms(NamedTuple):
    policy: jax.Array
    value: jax.Array  # Half the squared error.
    entropy: jax.Array


def compute_vtrace(
    values: jax.Array,
    r_t: jax.Array,
    discount_t: jax.Array,
    rho_tm1: jax.Array,
    max_rho: float = 1.0,
    max_policy_rho: float = 1.0,
) -> tuple[jax.Array, jax.Array]:
    """V-trace over one unroll.

    Args:
        values: [T + 1] state values.
        r_t: [T] rewards.
        discount_t: [T] discounts.
        rho_tm1: [T] importance ratios. Where one is 0, the target is the value itself and the
            trace is cut.
        max_rho: Clips the ratio in the TD errors. In the trace, it is clipped at 1.
        max_policy_rho: Clips the ratio in the advantages.

    Returns:
        The value targets [T] and the policy advantages [T].
    """
    chex.assert_rank(values, 1)
    chex.assert_equal_shape([values[1:], r_t, discount_t, rho_tm1])
    v_tm1, v_t = values[:-1], values[1:]
    errors = jnp.minimum(rho_tm1, max_rho) * (r_t + discount_t * v_t - v_tm1)
    decays = discount_t * jnp.minimum(rho_tm1, 1)

    def accumulate(
        next_correction: jax.Array, inputs: tuple[jax.Array, jax.Array]
    ) -> tuple[jax.Array, jax.Array]:
        error, decay = inputs
        correction = error + decay * next_correction
        return correction, correction

    targets = v_tm1 + jax.lax.scan(accumulate, 0 * errors[0], (errors, decays), reverse=True)[1]
    next_targets = jnp.append(targets[1:], values[-1])
    advantages = jnp.minimum(rho_tm1, max_policy_rho) * (r_t + discount_t * next_targets - v_tm1)
    return targets, advantages


def compute_actor_critic_terms(
    logits_tm1: jax.Array,
    values: jax.Array,
    behavior_logits_tm1: jax.Array,
    a_tm1: jax.Array,
    r_t: jax.Array,
    discount_t: jax.Array,
    is_transition: jax.Array,
) -> ActorCriticTerms:
    """The three terms of IMPALA's loss, at each step of one unroll.

    Args:
        logits_tm1: [T, actions], of the learner's policy.
        values: [T + 1] state values.
        behavior_logits_tm1: [T, actions], of the policy that acted.
        a_tm1: int [T] actions.
        r_t: [T] rewards.
        discount_t: [T] discounts.
        is_transition: bool [T], false on the reset step between two episodes.

    Returns:
        Arrays [T], which are 0 where `is_transition` is false.
    """
    log_policy = jax.nn.log_softmax(logits_tm1)
    log_probability = select_action_values(log_policy, a_tm1)
    behavior_log_probability = select_action_values(jax.nn.log_softmax(behavior_logits_tm1), a_tm1)
    rho = jnp.exp(log_probability - behavior_log_probability)
    targets, advantages = jax.lax.stop_gradient(
        compute_vtrace(values, r_t, discount_t, jnp.where(is_transition, rho, 0))
    )
    return ActorCriticTerms(
        policy=-advantages * log_probability,
        value=0.5 * jnp.square(targets - values[:-1]),
        entropy=-(jnp.exp(log_policy) * log_policy).sum(axis=-1) * is_transition,
    )
