"""IMPALA's compiled update. Every function is pure, and runs on one device's shard."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh

from jaxdqn.algorithms.impala.actors import Unrolls
from jaxdqn.losses.vtrace import ActorCriticTerms, compute_actor_critic_terms
from jaxdqn.networks.network import Network, Params, Variables
from jaxdqn.runtime import devices
from jaxdqn.runtime.devices import AXIS, REPLICATED, SHARDED
from jaxdqn.runtime.packing import PackedArrays
from jaxdqn.training.optimizers import Optimizer
from jaxdqn.transfer.kickstarting import Kickstarter

METRIC_NAMES = ("loss", "value_loss", "entropy", "policy_lag")


@dataclasses.dataclass(frozen=True)
class UpdateSpec:
    """The compile-time constants of an update."""

    network: Network
    optimizer: Optimizer
    batch_size: int  # In steps, over all devices.
    discount: float
    value_weight: float
    entropy_weight: float
    kickstarter: Kickstarter | None = None


class LearnerState(NamedTuple):
    """What an update changes in place. The parameters are not donated, since actors use them."""

    optimizer_state: optax.OptState
    update_count: Any
    metric_sums: Any  # By METRIC_NAMES, since they were last logged.


def compile_update(mesh: Mesh, spec: UpdateSpec) -> Any:
    """Returns the program `(variables, state, step, packed unrolls) -> (params, state)`."""
    in_specs = (REPLICATED, REPLICATED, REPLICATED, SHARDED)
    return devices.compile_data_parallel(
        mesh, _apply_update, spec, in_specs=in_specs, out_specs=REPLICATED, donate=(1,)
    )


def compute_gradient(
    spec: UpdateSpec, variables: Variables, batch: Unrolls, step: Any = 0
) -> tuple[tuple[jax.Array, ActorCriticTerms], Params]:
    """Returns `((loss, terms), gradient)`. The loss is summed over the whole batch's steps."""

    def compute_summed_loss(params: Params) -> tuple[jax.Array, ActorCriticTerms]:
        unroll_count, length, *stack_shape = batch.observations.shape
        outputs = spec.network.apply(
            Variables(params=params, background=variables["background"]),
            batch.observations.reshape(-1, *stack_shape),
        )
        logits = outputs.policy_logits.reshape(unroll_count, length, -1)[:, :-1]
        terms = jax.vmap(compute_actor_critic_terms)(
            logits,
            outputs.value.reshape(unroll_count, length),
            batch.logits,
            batch.action,
            batch.reward,
            spec.discount * ~batch.terminal,
            ~batch.last,
        )
        losses = (
            terms.policy + spec.value_weight * terms.value - spec.entropy_weight * terms.entropy
        )
        if spec.kickstarter:
            losses += spec.kickstarter.compute_loss(logits, batch.teacher_policy[:, :-1], step)
        return losses.mean() * spec.batch_size, terms

    return devices.compute_mean_gradient(compute_summed_loss, variables["params"])


def _apply_update(
    spec: UpdateSpec,
    variables: Variables,
    state: LearnerState,
    step: jax.Array,
    packed: PackedArrays,
) -> tuple[Params, LearnerState]:
    batch: Unrolls = packed.unpack()
    (loss, terms), grads = compute_gradient(spec, variables, batch, step)
    params, optimizer_state = spec.optimizer.apply_gradients(
        variables["params"], grads, state.optimizer_state, step
    )
    policy_lag = (state.update_count - batch.policy_version).mean()
    means = jax.lax.pmean(jnp.stack([terms.value.mean(), terms.entropy.mean(), policy_lag]), AXIS)
    metric_sums = state.metric_sums + jnp.append(loss / spec.batch_size, means)
    return params, LearnerState(optimizer_state, state.update_count + 1, metric_sums)
