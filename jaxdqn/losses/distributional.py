"""The losses of C51 and of quantile regression."""

import chex
import jax
import jax.numpy as jnp
import optax


def project_onto_support(
    atoms: jax.Array, probabilities: jax.Array, support: jax.Array
) -> jax.Array:
    """The Cramer projection (Bellemare et al., 2017).

    Args:
        atoms: [batch, n] locations of probability mass.
        probabilities: [batch, n].
        support: [m] evenly spaced, increasing locations.

    Returns:
        [batch, m] probabilities.
    """
    atoms = jnp.clip(atoms, support[0], support[-1])
    # Unlike the floor and ceiling form, this keeps the mass of an atom that is on the support.
    distance = jnp.abs(atoms[:, None] - support[:, None]) / (support[1] - support[0])
    return (jax.nn.relu(1 - distance) * probabilities[:, None]).sum(-1)


def compute_categorical_loss(
    logits_tm1: jax.Array,
    r_t: jax.Array,
    discount_t: jax.Array,
    probabilities_t: jax.Array,
    support: jax.Array,
) -> jax.Array:
    """The cross-entropy to the projected Bellman target.

    Args:
        logits_tm1: [batch, atoms], for the action taken.
        r_t: [batch] rewards.
        discount_t: [batch] discounts.
        probabilities_t: [batch, atoms], for the action to bootstrap from.
        support: [atoms].

    Returns:
        [batch].
    """
    chex.assert_equal_shape([logits_tm1, probabilities_t])
    atoms = r_t[:, None] + discount_t[:, None] * support
    target = jax.lax.stop_gradient(project_onto_support(atoms, probabilities_t, support))
    return jnp.asarray(optax.softmax_cross_entropy(logits_tm1, target))


def compute_quantile_loss(
    quantiles_tm1: jax.Array, tau_tm1: jax.Array, target_samples: jax.Array
) -> jax.Array:
    """The quantile Huber loss with kappa 1 (Dabney et al., 2018).

    Args:
        quantiles_tm1: [batch, n], for the action taken.
        tau_tm1: [batch, n], their cumulative probabilities.
        target_samples: [batch, m] samples of the return.

    Returns:
        [batch]: the sum over n of the mean over m.
    """
    chex.assert_equal_shape([quantiles_tm1, tau_tm1])
    errors = jax.lax.stop_gradient(target_samples)[:, None] - quantiles_tm1[..., None]
    weights = jnp.abs(tau_tm1[..., None] - (errors < 0))
    return (weights * optax.huber_loss(errors)).mean(-1).sum(-1)
