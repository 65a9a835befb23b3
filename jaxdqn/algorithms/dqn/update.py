"""The compiled Q-learning update. Every function is pure, and runs on one device's shard."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import optax

from jaxdqn.config.parsers import Schedule
from jaxdqn.losses.q_learning import LossOutputs
from jaxdqn.networks.heads import NetworkOutputs
from jaxdqn.networks.network import Network, Params, Variables
from jaxdqn.replay.buffer import ReplayState, SampleIndices, Transitions
from jaxdqn.replay.priorities import Priorities, update_priorities
from jaxdqn.replay.samplers import ReplaySampler, RolloutSampler, SampleRequest
from jaxdqn.runtime.devices import AXIS, compute_mean_gradient
from jaxdqn.runtime.schedules import evaluate_schedule, has_crossed_multiple
from jaxdqn.training.optimizers import Optimizer, ParameterLayout

type NetworkFunction = Callable[[jax.Array], NetworkOutputs]

# Folded into an update's key. Smaller values select the batches of further gradient steps.
_LOSS_STREAM = 2**30


class Loss(Protocol):
    """A hashable loss over a batch of transitions."""

    @property
    def metric_names(self) -> tuple[str, ...]: ...

    def __call__(
        self, online: NetworkFunction, target: NetworkFunction, batch: Transitions
    ) -> LossOutputs: ...


@dataclasses.dataclass(frozen=True)
class UpdateSchedule:
    """`gradient_steps` updates are due every `update_every` steps after `first_step`."""

    first_step: int
    update_every: int
    gradient_steps: int
    target_every: int  # 0: there is no target network.

    def count_due_updates(self, step: int) -> int:
        return max(0, step - self.first_step) // self.update_every * self.gradient_steps

    def get_step(self, update_index: Any) -> Any:
        """Returns the step at which an update is due."""
        return self.first_step + (update_index // self.gradient_steps + 1) * self.update_every

    def count_target_copies(self, update_count: int) -> int:
        group_count = update_count // self.gradient_steps
        return self.target_every and min(
            group_count, group_count * self.update_every // self.target_every
        )

    def is_followed_by_copy(self, update_index: Any) -> Any:
        before, after = (
            count // self.gradient_steps * self.update_every
            for count in (update_index, update_index + 1)
        )
        return has_crossed_multiple(self.target_every, before, after)


@dataclasses.dataclass(frozen=True)
class UpdateSpec:
    """The compile-time constants of an update. It excludes the seed, so runs share programs."""

    network: Network
    loss: Loss
    optimizer: Optimizer
    sampler: ReplaySampler | RolloutSampler
    schedule: UpdateSchedule
    augmentation: bool = False
    priority_exponent: float = 0.0
    importance_exponent: Schedule = 0.0

    @property
    def metric_names(self) -> tuple[str, ...]:
        return ("loss", "td_error", *self.loss.metric_names)


class LearnerState(NamedTuple):
    """What an update changes."""

    params: Params
    target_params: Params | None
    optimizer_state: optax.OptState
    priorities: Priorities | None
    update_count: jax.Array
    metric_sums: jax.Array  # By `UpdateSpec.metric_names`, since they were last logged.


class UpdateInputs(NamedTuple):
    """What an update reads, apart from replay. All of it is already on the device."""

    background: jax.Array
    key: jax.Array
    insert_count: jax.Array


class Minibatch(NamedTuple):
    """The part of an update that does not depend on the online parameters."""

    samples: SampleIndices
    transitions: Transitions
    target_tm1: NetworkOutputs  # XLA removes whichever of these the loss does not read.
    target_t: NetworkOutputs


def apply_update(
    spec: UpdateSpec, state: LearnerState, replay: ReplayState, inputs: UpdateInputs
) -> LearnerState:
    """Applies one update, without the target copy that may follow it."""
    minibatch = sample_minibatch(spec, state, replay, inputs, state.update_count)
    layout = ParameterLayout(spec.optimizer, state.params, flat=False)
    state = _learn_from_minibatch(spec, layout, state, inputs, minibatch)
    return state._replace(update_count=state.update_count + 1)


def scan_updates(
    spec: UpdateSpec, count: int, state: LearnerState, replay: ReplayState, inputs: UpdateInputs
) -> LearnerState:
    """Applies `count` updates, among which no target copy falls.

    Without priorities, all the batches and target outputs are computed at once, before the loop.
    """
    layout = ParameterLayout(spec.optimizer, state.params, flat=True)

    def convert(function: Callable[[Any], Any], state: LearnerState) -> LearnerState:
        return state._replace(
            params=function(state.params), optimizer_state=function(state.optimizer_state)
        )

    def sample(state: LearnerState, update_index: jax.Array) -> Minibatch:
        return sample_minibatch(spec, state, replay, inputs, update_index)

    def apply_next(state: LearnerState, item: Any) -> tuple[LearnerState, None]:
        minibatch = item if state.priorities is None else sample(state, item)
        return _learn_from_minibatch(spec, layout, state, inputs, minibatch), None

    items: Any = state.update_count + jnp.arange(count)
    if state.priorities is None:
        items = jax.vmap(functools.partial(sample, state))(items)
    state, _ = jax.lax.scan(apply_next, convert(layout.ravel, state), items)
    return convert(layout.unravel, state)._replace(update_count=state.update_count + count)


def loop_updates(
    spec: UpdateSpec, state: LearnerState, replay: ReplayState, inputs: UpdateInputs, count: Any
) -> LearnerState:
    """Applies a run-time number of updates, and the target copies that follow them."""

    def apply_next(_: jax.Array, state: LearnerState) -> LearnerState:
        is_copy_due = spec.schedule.is_followed_by_copy(state.update_count)
        return copy_target(apply_update(spec, state, replay, inputs), is_copy_due)

    return jax.lax.fori_loop(0, count, apply_next, state)


def copy_target(state: LearnerState, is_due: Any = True) -> LearnerState:
    """Copies the online parameters to the target network, if `is_due`."""
    if state.target_params is None:
        return state
    return state._replace(target_params=optax.tree.where(is_due, state.params, state.target_params))


def sample_minibatch(
    spec: UpdateSpec,
    state: LearnerState,
    replay: ReplayState,
    inputs: UpdateInputs,
    update_index: jax.Array,
) -> Minibatch:
    """Samples the batch of one update, and runs the target network on it."""
    step = spec.schedule.get_step(update_index)
    gradient_step = update_index % spec.schedule.gradient_steps
    key = jax.random.fold_in(jax.random.fold_in(inputs.key, step), jax.lax.axis_index(AXIS))
    importance_exponent = evaluate_schedule(spec.importance_exponent, step)
    request = SampleRequest(
        inputs.insert_count, key, gradient_step, state.priorities, importance_exponent
    )
    samples, batch = spec.sampler.sample_batch(replay, request)
    batch = batch._replace(key=jax.random.fold_in(key, _LOSS_STREAM + gradient_step), step=step)
    if state.target_params is None:
        return Minibatch(samples, batch, NetworkOutputs(), NetworkOutputs())
    target = _bind_network(spec, state.target_params, inputs.background, batch, is_target=True)
    return Minibatch(samples, batch, target(batch.s_tm1), target(batch.s_t))


def compute_gradient(
    spec: UpdateSpec, state: LearnerState, background: jax.Array, minibatch: Minibatch
) -> tuple[tuple[jax.Array, LossOutputs], Params]:
    """Returns `((mean loss, outputs), gradient)`. The mean is over all devices."""
    samples, batch, target_tm1, target_t = minibatch

    def target(observations: jax.Array) -> NetworkOutputs:
        if observations is batch.s_tm1 or observations is batch.s_t:
            return target_t if observations is batch.s_t else target_tm1
        return _bind_network(spec, state.target_params, background, batch, is_target=True)(
            observations
        )

    def compute_weighted_loss(params: Params) -> tuple[jax.Array, LossOutputs]:
        online = _bind_network(spec, params, background, batch, is_target=False)
        outputs = spec.loss(online, target, batch)
        return (samples.weight * outputs.loss).mean(), outputs._replace(
            metrics=dict(outputs.metrics)
        )

    return compute_mean_gradient(compute_weighted_loss, state.params)


def _learn_from_minibatch(
    spec: UpdateSpec,
    layout: ParameterLayout,
    state: LearnerState,
    inputs: UpdateInputs,
    minibatch: Minibatch,
) -> LearnerState:
    """`state.params` and `state.optimizer_state` are in `layout`."""
    unraveled = state._replace(params=layout.unravel(state.params))
    (loss, outputs), grads = compute_gradient(spec, unraveled, inputs.background, minibatch)
    params, optimizer_state = layout.optimizer.apply_gradients(
        state.params, layout.ravel(grads), state.optimizer_state, minibatch.transitions.step
    )
    priorities = state.priorities and update_priorities(
        state.priorities, minibatch.samples, outputs.error, spec.priority_exponent
    )
    per_sample = [
        jnp.abs(outputs.error),
        *(outputs.metrics[name] for name in spec.loss.metric_names),
    ]
    metrics = jnp.append(loss, jax.lax.pmean(jnp.stack(per_sample).mean(1), AXIS))
    return state._replace(
        params=params,
        optimizer_state=optimizer_state,
        priorities=priorities,
        metric_sums=state.metric_sums + metrics,
    )


def _bind_network(
    spec: UpdateSpec, params: Any, background: jax.Array, batch: Transitions, is_target: bool
) -> NetworkFunction:
    """Each network has its own noise for each observation. Both see the same augmentation."""
    cache: dict[int, tuple[jax.Array, NetworkOutputs]] = {}

    def apply_network(observations: jax.Array) -> NetworkOutputs:
        if id(observations) not in cache:
            key = jax.random.fold_in(batch.key, int(observations is batch.s_t))
            online_key, target_key, augmentation_key = jax.random.split(key, 3)
            outputs = spec.network.apply(
                Variables(params=params, background=background),
                observations,
                target_key if is_target else online_key,
                in_loss=True,
                augmentation_key=augmentation_key if spec.augmentation else None,
            )
            cache[id(observations)] = observations, outputs  # The reference keeps the id unique.
        return cache[id(observations)][1]

    return apply_network
