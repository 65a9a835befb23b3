"""Temporal-difference targets: Q-learning, double Q-learning, Munchausen and Q(lambda)."""

import dataclasses
import types
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

import chex
import jax
import jax.numpy as jnp
import optax

from jaxdqn.config.config import Config

type QFunction = Callable[[jax.Array], jax.Array]  # From observations to [batch, actions].

PENALTIES = {"huber": optax.huber_loss, "squared": jnp.square}
_MIN_LOG_POLICY = -1.0  # l_0 of Vieillard et al. (2020).


class LossOutputs(NamedTuple):
    """Arrays of shape [batch]."""

    loss: jax.Array
    error: jax.Array  # Its absolute value sets the sample's priority.
    metrics: Mapping[str, jax.Array] = types.MappingProxyType({})


class TdTarget(NamedTuple):
    """The return `reward + discount * sum(policy * values_t)`, for any representation of values."""

    reward: jax.Array  # [batch]
    discount: jax.Array  # [batch]
    policy: jax.Array  # [batch, actions]: the distribution of the action to bootstrap from.

    def average_actions(self, values_t: jax.Array) -> jax.Array:
        """Reduces [batch, actions, ...] to its expectation [batch, ...] under `policy`."""
        return (_expand_to(self.policy, values_t) * values_t).sum(1)

    def compute_return(self, values_t: jax.Array) -> jax.Array:
        """Maps values [batch, actions, ...] to targets [batch, ...], which carry no gradient."""
        v_t = self.average_actions(values_t)
        td_target = _expand_to(self.reward, v_t) + _expand_to(self.discount, v_t) * v_t
        return jax.lax.stop_gradient(td_target)


def select_action_values(values: jax.Array, actions: jax.Array) -> jax.Array:
    """Indexes values [batch, actions, ...] by int actions [batch]. Returns [batch, ...]."""
    chex.assert_shape(actions, values.shape[:1])
    is_selected = actions[:, None] == jnp.arange(values.shape[1])
    return jnp.where(_expand_to(is_selected, values), values, 0).sum(1)


def make_greedy_target(r_t: jax.Array, discount_t: jax.Array, q_t_selector: jax.Array) -> TdTarget:
    """Q-learning (Mnih et al., 2015), or double Q-learning (van Hasselt et al., 2016).

    Args:
        r_t: [batch] rewards.
        discount_t: [batch] discounts.
        q_t_selector: [batch, actions], whose argmax is the action to bootstrap from.
    """
    chex.assert_rank([r_t, discount_t, q_t_selector], [1, 1, 2])
    policy = jax.nn.one_hot(q_t_selector.argmax(-1), q_t_selector.shape[-1])
    return TdTarget(r_t, discount_t, policy)


def make_munchausen_target(
    q_tm1: jax.Array,
    a_tm1: jax.Array,
    r_t: jax.Array,
    discount_t: jax.Array,
    q_t: jax.Array,
    alpha: float,
    temperature: float,
) -> TdTarget:
    """Munchausen DQN (Vieillard et al., 2020). The entropy of the soft value joins the reward.

    Args:
        q_tm1: [batch, actions], which defines the log-policy bonus.
        a_tm1: int [batch] actions.
        r_t: [batch] rewards.
        discount_t: [batch] discounts.
        q_t: [batch, actions], from the target network.
        alpha: The weight on the bonus.
        temperature: The softmax temperature.
    """
    log_policy_tm1, log_policy_t = (jax.nn.log_softmax(q / temperature) for q in (q_tm1, q_t))
    scaled_log_policy = temperature * select_action_values(log_policy_tm1, a_tm1)
    bonus = alpha * jnp.clip(scaled_log_policy, _MIN_LOG_POLICY, 0)
    policy_t = jnp.exp(log_policy_t)
    entropy_t = -(policy_t * log_policy_t).sum(-1)
    reward = r_t + bonus + discount_t * temperature * entropy_t
    return TdTarget(*jax.lax.stop_gradient((reward, discount_t, policy_t)))


@dataclasses.dataclass(frozen=True)
class TargetSpec:
    """Selects among the targets above. Each field is the flag of the same name."""

    double_q: bool
    munchausen: bool
    munchausen_alpha: float
    munchausen_temperature: float
    munchausen_network: str

    @classmethod
    def from_config(cls, config: Config) -> Self:
        return cls(*(getattr(config, field.name) for field in dataclasses.fields(cls)))

    def make_target(self, online: QFunction, target: QFunction, batch: Any) -> TdTarget:
        """Takes the arguments of a loss, as `td_error` does."""
        if not self.munchausen:
            q_t_selector = (online if self.double_q else target)(batch.s_t)
            return make_greedy_target(batch.r_t, batch.discount_t, q_t_selector)
        return make_munchausen_target(
            (online if self.munchausen_network == "online" else target)(batch.s_tm1),
            batch.a_tm1,
            batch.r_t,
            batch.discount_t,
            target(batch.s_t),
            self.munchausen_alpha,
            self.munchausen_temperature,
        )


def td_error(online: QFunction, target: QFunction, batch: Any, config: Config) -> jax.Array:
    """The TD error under `config`'s `double_q` and `munchausen` flags.

    Args:
        online: The online network. Gradients flow through its value of `batch.s_tm1` alone.
        target: The target network.
        batch: `Transitions`.
        config: The run's settings.

    Returns:
        [batch]: the target minus the online Q-value.
    """
    td_target = TargetSpec.from_config(config).make_target(online, target, batch)
    q_tm1 = select_action_values(online(batch.s_tm1), batch.a_tm1)
    return td_target.compute_return(target(batch.s_t)) - q_tm1


def compute_lambda_returns(
    r_t: jax.Array, discount_t: jax.Array, v_t: jax.Array, lambda_t: jax.Array
) -> jax.Array:
    """Peng's Q(lambda) returns, as in PQN (Gallici et al., 2025).

    Args:
        r_t: [T, ...] rewards.
        discount_t: [T, ...] discounts, 0 at a terminal state.
        v_t: [T, ...], the largest Q-value of each resulting state.
        lambda_t: [T, ...] trace decays, 0 where the trace is cut.

    Returns:
        [T, ...]. The last step bootstraps from `v_t[-1]` alone.
    """
    chex.assert_equal_shape([r_t, discount_t, v_t, lambda_t])

    def accumulate(next_return: jax.Array, inputs: Any) -> tuple[jax.Array, jax.Array]:
        reward, discount, value, decay = inputs
        current = reward + discount * (decay * next_return + (1 - decay) * value)
        return current, current

    return jax.lax.scan(accumulate, v_t[-1], (r_t, discount_t, v_t, lambda_t), reverse=True)[1]


def _expand_to(array: jax.Array, reference: jax.Array) -> jax.Array:
    """Appends unit axes, so that `array` broadcasts over the trailing axes of `reference`."""
    return array.reshape(array.shape + (1,) * (reference.ndim - array.ndim))
