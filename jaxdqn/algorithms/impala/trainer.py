"""IMPALA (Espeholt et al., 2018): actors play with stale policies while the learner updates.

Each actor has one unroll in progress or waiting, and the learner takes them round-robin. As it
takes one, it gives that actor the newest policy, so the lag is fixed and a seed repeats.
"""

import collections
import contextlib
import dataclasses
import functools
import threading
from collections.abc import Callable, Collection
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, Self

import jax
import numpy as np
from jax.sharding import Mesh

from jaxdqn.algorithms.impala import update
from jaxdqn.algorithms.impala.actors import (
    Actor,
    ActorResult,
    ActorState,
    UnrollBatcher,
    Unrolls,
    compute_policy_logits,
)
from jaxdqn.config.config import Config
from jaxdqn.config.constants import STACK_SIZE
from jaxdqn.envs.atari import AtariEnv, Episode
from jaxdqn.envs.rollout import RewardAverager, RolloutCollector, make_empty_stacks
from jaxdqn.errors import UserError
from jaxdqn.inference.evaluation import evaluate_in_training
from jaxdqn.networks.network import Variables, build_network
from jaxdqn.runtime import devices, distributed
from jaxdqn.runtime.devices import REPLICATED, SHARDED
from jaxdqn.runtime.packing import pack_arrays
from jaxdqn.runtime.rng import make_rng
from jaxdqn.runtime.timers import PhaseTimer
from jaxdqn.storage import array_schema, checkpoints
from jaxdqn.storage.metrics import Metrics
from jaxdqn.storage.serialization import Checkpoint
from jaxdqn.training.metric_sums import pop_metric_means
from jaxdqn.training.optimizers import Optimizer
from jaxdqn.transfer.initialization import check_same_model, initialize_agent
from jaxdqn.transfer.kickstarting import load_kickstart_teacher

# These bound the duration of `advance`, and so the delay before a signal is handled.
_ACTOR_TIMEOUT_SECONDS = 1.0
_MAX_UPDATES_PER_ADVANCE = 8


class ImpalaTrainer:
    def __init__(self, config: Config, mesh: Mesh) -> None:
        self.config, self.mesh = config, mesh
        self.network = build_network(config, devices.resolve_compute(config, mesh))
        self._timer, self._rewards = PhaseTimer(), RewardAverager()
        self._batches: collections.deque[Unrolls] = collections.deque()

    @staticmethod
    def validate_config(config: Config, device_count: int) -> None:
        host_count = distributed.get_host_count()
        if config.num_envs % (pool_count := config.num_actors * host_count):
            raise UserError(
                f"--num_envs={config.num_envs} is not divisible by --num_actors="
                f"{config.num_actors} on {host_count} host(s); give a multiple of {pool_count}"
            )
        if config.batch_size % (unit := config.unroll_length * device_count):
            raise UserError(
                f"--batch_size={config.batch_size} is not whole unrolls of --unroll_length="
                f"{config.unroll_length} on {device_count} device(s); give a multiple of {unit}"
            )

    @staticmethod
    def get_experience_shapes(config: Config) -> Any:
        # An unroll exists twice while its steps are stacked.
        stack_count = 2 * config.num_envs * (config.unroll_length + 1)
        return jax.ShapeDtypeStruct(
            (stack_count, STACK_SIZE, config.frame_size, config.frame_size), np.uint8
        )

    def make_update_spec(self, copied_layers: Collection[str] = ()) -> update.UpdateSpec:
        config = self.config
        return update.UpdateSpec(
            network=self.network,
            optimizer=Optimizer.from_config(config, copied_layers),
            batch_size=config.batch_size,
            discount=config.discount,
            value_weight=config.value_weight,
            entropy_weight=config.entropy_weight,
        )

    def init(self, checkpoint: Checkpoint | None) -> None:
        agent = initialize_agent(self.config, checkpoint)
        spec = self.make_update_spec(agent.copied_layers)
        self._origin, self._teacher_variables = agent.origin, None
        teacher = load_kickstart_teacher(
            self.config, devices.resolve_compute(self.config, self.mesh)
        )
        check_same_model(
            self.config, checkpoint, "kickstart_from", teacher.origin if teacher else None
        )
        if teacher:
            spec = dataclasses.replace(spec, kickstarter=teacher.kickstarter)
            self._origin = self._origin | {"kickstart_from": teacher.origin}
            self._teacher_variables = devices.put_on_mesh(self.mesh, REPLICATED, teacher.variables)
        self._update, self._kickstarter = update.compile_update(self.mesh, spec), spec.kickstarter
        optimizer_state = jax.device_get(spec.optimizer.init(agent.variables["params"]))
        state = update.LearnerState(
            optimizer_state, np.int32(0), np.zeros(len(update.METRIC_NAMES), np.float32)
        )
        self._variables, self._state = devices.put_donatable(
            self.mesh, REPLICATED, (agent.variables, state)
        )
        if checkpoint:
            self._variables, learner, *_ = checkpoints.restore_state(checkpoint, self.get_state())
            optimizer_state, count = array_schema.decode_optimizer(optimizer_state, learner["adam"])
            self._state = self._state._replace(optimizer_state=optimizer_state, update_count=count)
        self._update_count = self._logged_update_count = int(self._state.update_count)
        self._collected_step = checkpoint.step if checkpoint else 0

    def __enter__(self) -> Self:
        config, host_count = self.config, distributed.get_host_count()
        # Twice an even share, since an actor spends part of its time waiting.
        core_count = devices.get_core_count()
        thread_count = -(-2 * (config.env_threads or core_count) // config.num_actors)
        actor_config = dataclasses.replace(config, env_threads=min(thread_count, core_count))
        pool_size, stop = config.num_envs // config.num_actors // host_count, threading.Event()
        self._actors = []
        with contextlib.ExitStack() as cleanup:
            for index in range(config.num_actors):
                rng = make_rng(
                    config.seed,
                    "actor",
                    self._collected_step,
                    index,
                    *distributed.get_stream_indices(),
                )
                envs = cleanup.enter_context(AtariEnv(actor_config, pool_size, rng))
                state = ActorState(
                    make_empty_stacks(pool_size, config.frame_size),
                    self._kickstarter and self._kickstarter.make_initial_stacks(pool_size),
                )
                sharding = self._get_actor_variables(index)[0]["background"].sharding
                collector = RolloutCollector(
                    envs, config.action_ids, jax.device_put(state, sharding)
                )
                self._actors.append(Actor(collector, config.unroll_length, rng, stop))
            self._executor = cleanup.enter_context(ThreadPoolExecutor(config.num_actors, "actor"))
            cleanup.callback(stop.set)
            self._cleanup = cleanup.pop_all()
        unroll_count = config.batch_size // config.unroll_length // host_count
        self._batcher = UnrollBatcher(unroll_count, self.mesh.local_devices[0])
        self._futures: collections.deque[tuple[int, Future[ActorResult]]] = collections.deque()
        for index in range(config.num_actors):
            self._start_actor(index)
        return self

    def __exit__(self, *error: Any) -> None:
        self._cleanup.close()

    def advance(self, step: int) -> tuple[int, list[Episode]]:
        """Takes the next actor's unrolls, and learns from the batches that they complete.

        It returns `step` unchanged while that actor or those batches are unfinished.
        """
        episodes = [] if self._batches else self._receive_unrolls()
        with self._timer.measure("learner"):
            for _ in range(min(len(self._batches), _MAX_UPDATES_PER_ADVANCE)):
                packed = devices.put_on_mesh(
                    self.mesh, SHARDED, pack_arrays(self._batches.popleft())
                )
                params, self._state = self._update(
                    self._variables, self._state, np.int32(self._collected_step), packed
                )
                self._variables = self._variables | {"params": params}
                self._update_count += 1
            if self._batches:
                jax.block_until_ready(self._state)
        return step if self._batches else self._collected_step, episodes

    def evaluate(
        self, step: int, agent: Variables, on_step: Callable[[], None]
    ) -> tuple[float, Metrics]:
        return evaluate_in_training(self.config, step, agent, on_step)

    def get_metrics(self, step: int) -> Metrics:
        metrics: Metrics = {"updates": self._update_count, "devices": self.mesh.size}
        count, self._logged_update_count = (
            self._update_count - self._logged_update_count,
            self._update_count,
        )
        self._state, means = pop_metric_means(self._state, update.METRIC_NAMES, count)
        return metrics | means | self._rewards.pop_metrics() | self._timer.pop_metrics()

    def get_state(self) -> array_schema.TrainerState:
        adam = array_schema.encode_optimizer(self._state.optimizer_state, self._state.update_count)
        return array_schema.TrainerState(
            self._variables, array_schema.StoredLearner(adam=adam), origin=self._origin
        )

    def _receive_unrolls(self) -> list[Episode]:
        index, future = self._futures[0]
        host_count = distributed.get_host_count()
        with self._timer.measure("actors"):
            # Hosts must make equal numbers of calls, so with several there is no timeout.
            if wait([future], _ACTOR_TIMEOUT_SECONDS if host_count == 1 else None).not_done:
                return []
        result = self._futures.popleft()[1].result()  # Raises the actor's exception.
        self._timer.merge(result.timer)
        self._rewards.add_rewards(result.raw_rewards)
        with self._timer.measure("learner"):
            jax.block_until_ready(self._variables)
            self._start_actor(index)
            self._batches += self._batcher.add_unrolls(result.unrolls)
        self._collected_step += result.unrolls.action.size * host_count
        return result.episodes

    def _start_actor(self, index: int) -> None:
        program = devices.compile_for_platform(
            devices.get_platform(self.mesh), compute_policy_logits, self.network, self._kickstarter
        )
        policy = functools.partial(program, self._get_actor_variables(index))
        future = self._executor.submit(
            self._actors[index].collect_unrolls, policy, self._update_count
        )
        self._futures.append((index, future))

    def _get_actor_variables(self, index: int) -> Any:
        device_index = index % len(self.mesh.local_devices)
        return jax.tree.map(
            lambda x: x.addressable_shards[device_index].data,
            (self._variables, self._teacher_variables),
        )
