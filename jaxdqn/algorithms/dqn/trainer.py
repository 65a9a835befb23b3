"""DQN (Mnih et al., 2015), and the acting loop that PQN and pretraining share with it."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Collection
from typing import Any, Self

import jax
import numpy as np
from jax.sharding import Mesh

from jaxdqn.algorithms.dqn.acting import Actor, QActor
from jaxdqn.algorithms.dqn.kickstarting import KickstartActor, KickstartLoss
from jaxdqn.algorithms.dqn.learner import BufferSpec, QLearner
from jaxdqn.algorithms.dqn.loss_adapters import build_loss
from jaxdqn.algorithms.dqn.update import Loss, UpdateSchedule, UpdateSpec
from jaxdqn.config.config import Config
from jaxdqn.config.parsers import get_breakpoints
from jaxdqn.envs.atari import AtariEnv, Episode
from jaxdqn.envs.rollout import RewardAverager, RolloutCollector, select_epsilon_greedy
from jaxdqn.errors import UserError
from jaxdqn.inference.evaluation import evaluate_in_training
from jaxdqn.losses.q_learning import PENALTIES
from jaxdqn.networks.network import Variables, build_network
from jaxdqn.replay import buffer
from jaxdqn.replay.samplers import ReplaySampler
from jaxdqn.runtime import devices, distributed
from jaxdqn.runtime.extensions import find_component
from jaxdqn.runtime.packing import PackedArrays
from jaxdqn.runtime.rng import make_rng
from jaxdqn.runtime.timers import PhaseTimer
from jaxdqn.storage.array_schema import TEACHER_POLICY, TrainerState
from jaxdqn.storage.metrics import Metrics
from jaxdqn.storage.serialization import Checkpoint
from jaxdqn.training.optimizers import Optimizer
from jaxdqn.transfer.initialization import check_same_model, initialize_agent
from jaxdqn.transfer.kickstarting import load_kickstart_teacher


class DqnTrainer:
    """Acts epsilon-greedily, stores every step, and learns from replay."""

    def __init__(self, config: Config, mesh: Mesh) -> None:
        self.config, self.mesh = config, mesh
        self.network = build_network(config, devices.resolve_compute(config, mesh))
        self.env_config = config  # The game that the actor plays.
        self._num_pools = choose_pool_count(config, devices.get_platform(mesh), mesh.size)
        self._epsilon_breakpoints = get_breakpoints(config.epsilon)
        self._timer, self._rewards = PhaseTimer(), RewardAverager()
        self._inserted_step = 0  # Ahead of the loop's step while updates are pending.

    @classmethod
    def get_experience_shapes(cls, config: Config) -> Any:
        return cls._make_full_buffer_spec(config).get_shapes()

    @classmethod
    def _make_full_buffer_spec(cls, config: Config) -> BufferSpec:
        spec, policy = (
            cls.make_buffer_spec(config),
            jax.ShapeDtypeStruct((len(config.action_ids),), np.float32),
        )
        return spec.with_extras({TEACHER_POLICY: policy}) if config.kickstart_from else spec

    # PQN and pretraining override the methods from here to `init`.

    @classmethod
    def validate_config(cls, config: Config, device_count: int) -> None:
        devices.check_divisible(config, device_count, "num_envs", "batch_size")
        choose_pool_count(config, "cpu", device_count)
        find_component("loss", config.loss, PENALTIES, "LOSSES", config.extension)
        min_capacity = buffer.get_min_capacity(config.n_step) * config.num_envs
        if config.replay_capacity < min_capacity:
            raise UserError(
                f"--replay_capacity={config.replay_capacity} is too small for {config.num_envs} "
                f"environments and {config.n_step}-step returns; give at least {min_capacity}"
            )

    @classmethod
    def make_buffer_spec(cls, config: Config) -> BufferSpec:
        capacity = config.replay_capacity // config.num_envs
        return BufferSpec(
            config.num_envs, capacity, config.frame_size, config.n_step, config.prioritized
        )

    def make_loss(self) -> Loss:
        return build_loss(self.config, self.network.head)

    def make_update_spec(self, copied_layers: Collection[str] = ()) -> UpdateSpec:
        config = self.config
        # Until each environment has taken n steps, there is nothing to sample.
        first_step = max(config.learning_starts, (config.n_step + 1) * config.num_envs)
        return UpdateSpec(
            network=self.network,
            loss=self.make_loss(),
            optimizer=Optimizer.from_config(config, copied_layers),
            sampler=ReplaySampler(
                config.batch_size // self.mesh.size, config.n_step, config.discount
            ),
            schedule=UpdateSchedule(
                first_step, config.update_every, config.gradient_steps, config.target_every
            ),
            augmentation=config.augmentation,
            priority_exponent=config.priority_exponent,
            importance_exponent=config.importance_exponent,
        )

    def make_actor(self) -> Actor:
        return QActor(self.network)

    def get_actor_variables(self, learner_variables: Variables) -> Any:
        return learner_variables

    def init(self, checkpoint: Checkpoint | None) -> None:
        config, self._actor = self.config, self.make_actor()
        agent = initialize_agent(config, checkpoint)
        spec, self._origin = self.make_update_spec(agent.copied_layers), agent.origin
        teacher = load_kickstart_teacher(config, devices.resolve_compute(config, self.mesh))
        check_same_model(config, checkpoint, "kickstart_from", teacher.origin if teacher else None)
        self._kickstart_variables = teacher and devices.put_on_mesh(
            self.mesh, devices.REPLICATED, teacher.variables
        )
        if teacher:
            self._actor = KickstartActor(self._actor, teacher.kickstarter)
            spec = dataclasses.replace(spec, loss=KickstartLoss(spec.loss, teacher.kickstarter))
            self._origin = self._origin | {"kickstart_from": teacher.origin}
        self.learner = QLearner(
            self.mesh,
            spec,
            self._make_full_buffer_spec(config),
            self._actor,
            config.seed,
            agent.variables,
            checkpoint,
        )
        first_step = checkpoint.step if checkpoint else 0
        self._rng = make_rng(config.seed, "acting", first_step, *distributed.get_stream_indices())

    def __enter__(self) -> Self:
        pool_size = self.config.num_envs // distributed.get_host_count() // self._num_pools
        self.collectors = []
        with contextlib.ExitStack() as cleanup:
            for _ in range(self._num_pools):
                envs = cleanup.enter_context(AtariEnv(self.env_config, pool_size, self._rng))
                state = self._actor.make_initial_state(pool_size)
                state = devices.put_on_mesh(self.mesh, devices.SHARDED, state)
                self.collectors.append(RolloutCollector(envs, self.env_config.action_ids, state))
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *error: Any) -> None:
        self._cleanup.close()

    def advance(self, step: int) -> tuple[int, list[Episode]]:
        """Takes one vector step. Its updates run while the emulator takes the next.

        If they exceed one dispatch, further calls dispatch the rest, and return `step` unchanged
        until the last.
        """
        episodes: list[Episode] = []
        if self._inserted_step > step:
            with self._timer.measure("learner"):
                jax.block_until_ready(self.learner.state.update_count)
                self.learner.dispatch_updates(self._inserted_step)
        else:
            self._inserted_step = step + self.config.num_envs
            epsilon = self._get_epsilon(self._inserted_step)
            select_actions = functools.partial(select_epsilon_greedy, epsilon, self._rng)
            for collector in self.collectors:
                with self._timer.measure("emulator"):
                    timestep = collector.receive()
                with self._timer.measure("learner"):
                    is_last_pool = collector is self.collectors[-1]
                    collector.act(
                        functools.partial(self._dispatch_step, is_last_pool), select_actions
                    )
                episodes += timestep.episodes.values()
                self._rewards.add_rewards(timestep.raw_reward)
        is_complete = not self.learner.count_pending_updates(self._inserted_step)
        return self._inserted_step if is_complete else step, episodes

    def evaluate(
        self, step: int, agent: Variables, on_step: Callable[[], None]
    ) -> tuple[float, Metrics]:
        return evaluate_in_training(self.config, step, agent, on_step)

    def get_metrics(self, step: int) -> Metrics:
        metrics = self.learner.pop_metrics() | {
            "epsilon": self._get_epsilon(step),
            "devices": self.mesh.size,
        }
        return metrics | self._rewards.pop_metrics() | self._timer.pop_metrics()

    def get_state(self) -> TrainerState:
        return self.learner.get_stored_state()._replace(origin=self._origin)

    def _dispatch_step(
        self, is_last_pool: bool, actor_state: Any, packed: PackedArrays
    ) -> tuple[Any, jax.Array]:
        variables = self.get_actor_variables(self.learner.variables)
        if self._kickstart_variables:
            variables = variables, self._kickstart_variables
        actor_state, scores = self.learner.insert_and_act(variables, actor_state, packed)
        scores.copy_to_host_async()
        if is_last_pool:
            self.learner.dispatch_updates(self._inserted_step)
        return actor_state, scores

    def _get_epsilon(self, step: int) -> float:
        return float(np.interp(step, *self._epsilon_breakpoints))


def choose_pool_count(config: Config, platform: str, device_count: int) -> int:
    """Returns `--num_pools`, or a count based on the platform and the thread count.

    With two pools, one steps while the device selects the other's actions. That is faster on an
    accelerator, with at least one environment in a pool for each emulator thread.
    """
    envs_per_device = config.num_envs // device_count
    if not config.num_pools:
        thread_count = (
            config.env_threads or devices.get_core_count()
        ) * distributed.get_host_count()
        is_saturated = config.num_envs >= 2 * thread_count
        return 2 if is_saturated and envs_per_device % 2 == 0 and platform != "cpu" else 1
    if envs_per_device % config.num_pools:
        raise UserError(
            f"--num_pools={config.num_pools} does not divide a device's {envs_per_device} "
            "environments; give a divisor, or 0"
        )
    return config.num_pools
