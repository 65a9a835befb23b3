"""Owns a Q-learner's device state, and dispatches its acting steps and updates without waiting."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxdqn.algorithms.dqn import update
from jaxdqn.algorithms.dqn.acting import Actor, InsertionState, insert_and_act
from jaxdqn.algorithms.dqn.update import LearnerState, UpdateInputs, UpdateSpec
from jaxdqn.networks.network import Params, Variables
from jaxdqn.replay import buffer
from jaxdqn.replay.priorities import Priorities, make_priorities
from jaxdqn.runtime import devices
from jaxdqn.runtime.devices import REPLICATED, SHARDED
from jaxdqn.runtime.packing import PackedArrays
from jaxdqn.runtime.rng import make_key
from jaxdqn.storage import array_schema, checkpoints
from jaxdqn.storage.metrics import Metrics
from jaxdqn.storage.serialization import Checkpoint
from jaxdqn.training.metric_sums import pop_metric_means

_LEARNER_SPECS: Any = LearnerState._make([*[REPLICATED] * 3, SHARDED, REPLICATED, REPLICATED])
_INSERTION_SPECS: Any = InsertionState._make([SHARDED, SHARDED, REPLICATED, REPLICATED])
# Bounds the memory of a dispatch's batches, and the delay before a signal is handled.
_MAX_SAMPLES_PER_DISPATCH = 2048


@dataclasses.dataclass(frozen=True)
class BufferSpec:
    """The shape of replay. `capacity` is for each environment."""

    num_envs: int
    capacity: int
    frame_size: int
    n_step: int = 1
    prioritized: bool = False
    extras: tuple[Any, Any] = ((), jax.tree.structure(None))  # One frame's, as a flattened tree.

    def with_extras(self, shapes: Mapping[str, Any]) -> "BufferSpec":
        """Returns a copy that also stores arrays of `shapes` with each frame."""
        leaves, structure = jax.tree.flatten({**(self._get_extras() or {}), **shapes})
        return dataclasses.replace(self, extras=(tuple(leaves), structure))

    def make_buffer(self, num_envs: int) -> tuple[buffer.ReplayState, Priorities | None]:
        """Returns empty replay and priorities for `num_envs` of the environments."""
        replay = buffer.make_buffer(num_envs, self.capacity, self.frame_size, self._get_extras())
        if not self.prioritized:
            return replay, None
        return replay, make_priorities(num_envs, self.capacity, array_schema.PRIORITY_BLOCK_SIZE)

    def _get_extras(self) -> Any:
        return jax.tree.unflatten(self.extras[1], self.extras[0])

    def get_shapes(self) -> Any:
        return jax.eval_shape(lambda: self.make_buffer(self.num_envs))


class Programs:
    """The compiled programs of a Q-learner. Each compiles at its first call."""

    def __init__(self, mesh: Mesh, spec: UpdateSpec, buffer_spec: BufferSpec, actor: Actor) -> None:
        def compile_update(function: Any, *static: Any, in_specs: Any) -> Any:
            return devices.compile_data_parallel(
                mesh, function, *static, in_specs=in_specs, out_specs=_LEARNER_SPECS, donate=(0,)
            )

        row_count = spec.sampler.batch_size * spec.network.head.rows_per_sample
        self.max_update_count = max(1, _MAX_SAMPLES_PER_DISPATCH // row_count)
        groups_per_step = max(1, buffer_spec.num_envs // spec.schedule.update_every)
        self.scan_length = min(
            groups_per_step * spec.schedule.gradient_steps, self.max_update_count
        )

        in_specs = (_LEARNER_SPECS, SHARDED, REPLICATED)
        self.apply_update = compile_update(update.apply_update, spec, in_specs=in_specs)
        self.scan_updates = compile_update(
            update.scan_updates, spec, self.scan_length, in_specs=in_specs
        )
        self.loop_updates = compile_update(
            update.loop_updates, spec, in_specs=(*in_specs, REPLICATED)
        )
        self.copy_target = compile_update(update.copy_target, in_specs=(_LEARNER_SPECS,))
        self.insert_and_act = devices.compile_data_parallel(
            mesh,
            insert_and_act,
            actor,
            buffer_spec.n_step,
            in_specs=(_INSERTION_SPECS, SHARDED, REPLICATED, REPLICATED, SHARDED),
            out_specs=(_INSERTION_SPECS, SHARDED, SHARDED),
            donate=(0,),
        )
        self.make_state = devices.compile_data_parallel(
            mesh,
            _make_state,
            spec,
            buffer_spec,
            in_specs=(REPLICATED,),
            out_specs=(_LEARNER_SPECS, SHARDED),
        )


class QLearner:
    """The networks, optimizer and replay of DQN, PQN or pretraining.

    Attributes:
        uses_device_loops: Whether several updates are one dispatch. XLA's CPU convolutions are ten
            times slower inside a loop, whereas an accelerator idles between dispatches.
    """

    def __init__(
        self,
        mesh: Mesh,
        spec: UpdateSpec,
        buffer_spec: BufferSpec,
        actor: Actor,
        seed: int,
        variables: Variables,
        checkpoint: Checkpoint | None = None,
    ) -> None:
        """Starts from `variables`, or from `checkpoint` if there is one."""
        self.programs = Programs(mesh, spec, buffer_spec, actor)
        self.uses_device_loops = not devices.is_cpu(mesh)
        self._spec = spec
        self.state, self.replay = self.programs.make_state(variables["params"])
        self._background = devices.put_on_mesh(mesh, REPLICATED, variables["background"])
        insert_count = checkpoint.step // buffer_spec.num_envs if checkpoint else 0
        if checkpoint:
            self._restore(checkpoint, insert_count)
        self._update_count = self._logged_update_count = int(self.state.update_count)
        keys = make_key(seed, "replay"), make_key(seed, "acting noise")
        self._update_key, self._acting_key = devices.put_on_mesh(mesh, REPLICATED, keys)
        counters = np.int32(insert_count), np.int32(0)
        self._insert_count, self._pool_index = devices.put_on_mesh(mesh, REPLICATED, counters)

    @property
    def variables(self) -> Variables:
        return Variables(params=self.state.params, background=self._background)

    def insert_and_act(
        self, actor_variables: Any, actor_state: Any, packed: PackedArrays
    ) -> tuple[Any, jax.Array]:
        """Dispatches the next pool's step. Returns the actor's new state and its scores."""
        insertion = InsertionState(
            self.replay, self.state.priorities, self._insert_count, self._pool_index
        )
        insertion, actor_state, scores = self.programs.insert_and_act(
            insertion, actor_state, actor_variables, self._acting_key, packed
        )
        self.replay, priorities, self._insert_count, self._pool_index = insertion
        self.state = self.state._replace(priorities=priorities)
        return actor_state, scores

    def count_pending_updates(self, step: int) -> int:
        return max(0, self._spec.schedule.count_due_updates(step) - self._update_count)

    def dispatch_updates(self, step: int) -> None:
        """Dispatches the updates that are due at `step`, up to `programs.max_update_count`."""
        programs, schedule = self.programs, self._spec.schedule
        first = self._update_count
        self._update_count += min(self.count_pending_updates(step), programs.max_update_count)
        inputs = self.replay, UpdateInputs(self._background, self._update_key, self._insert_count)
        program, count = (
            (programs.scan_updates, programs.scan_length)
            if self.uses_device_loops
            else (programs.apply_update, 1)
        )
        while first < self._update_count:
            last = first + count - 1
            if last >= self._update_count or schedule.count_target_copies(
                last
            ) > schedule.count_target_copies(first):
                self.state = programs.loop_updates(
                    self.state, *inputs, np.int32(self._update_count - first)
                )
                return
            self.state = program(self.state, *inputs)
            if schedule.is_followed_by_copy(last):
                self.state = programs.copy_target(self.state)
            first += count

    def pop_metrics(self) -> Metrics:
        """Returns the update counts, and the means since the last call."""
        metrics: Metrics = {"updates": self._update_count}
        if self._spec.schedule.target_every:
            metrics["target_updates"] = self._spec.schedule.count_target_copies(self._update_count)
        count, self._logged_update_count = (
            self._update_count - self._logged_update_count,
            self._update_count,
        )
        self.state, means = pop_metric_means(self.state, self._spec.metric_names, count)
        return metrics | means

    def get_stored_state(self) -> array_schema.TrainerState:
        learner = array_schema.StoredLearner(
            adam=array_schema.encode_optimizer(self.state.optimizer_state, self.state.update_count),
            target=self.state.target_params,
            priorities=array_schema.encode_fields(
                self.state.priorities, array_schema.PRIORITY_NAMES
            ),
        )
        replay = array_schema.encode_fields(self.replay, array_schema.REPLAY_NAMES)
        return array_schema.TrainerState(self.variables, learner, replay)

    def _restore(self, checkpoint: Checkpoint, insert_count: int) -> None:
        agent, learner, replay, _ = checkpoints.restore_state(checkpoint, self.get_stored_state())
        optimizer_state, update_count = array_schema.decode_optimizer(
            self.state.optimizer_state, learner["adam"]
        )
        self.state = self.state._replace(
            params=agent["params"],
            target_params=learner["target"],
            optimizer_state=optimizer_state,
            priorities=array_schema.decode_fields(
                self.state.priorities, learner["priorities"], array_schema.PRIORITY_NAMES
            ),
            update_count=update_count,
        )
        self._background = agent["background"]
        replay = array_schema.decode_fields(self.replay, replay, array_schema.REPLAY_NAMES)
        self.replay = buffer.truncate_episodes(replay, insert_count)


def _make_state(
    spec: UpdateSpec, buffer_spec: BufferSpec, params: Params
) -> tuple[LearnerState, buffer.ReplayState]:
    replay, priorities = buffer_spec.make_buffer(
        buffer_spec.num_envs // jax.lax.axis_size(devices.AXIS)
    )
    state = LearnerState(
        params=jax.tree.map(jnp.copy, params),
        target_params=jax.tree.map(jnp.copy, params) if spec.schedule.target_every else None,
        optimizer_state=spec.optimizer.init(params),
        priorities=priorities,
        update_count=jnp.int32(0),
        metric_sums=jnp.zeros(len(spec.metric_names)),
    )
    return state, replay
