"""PQN (Gallici et al., 2025): Q(lambda) on each rollout, with no replay or target network.

The rollout is kept in a short replay buffer, so PQN shares DQN's acting loop and learner.
"""

import dataclasses
from collections.abc import Collection

import jax
import numpy as np

from jaxdqn.algorithms.dqn.acting import Actor, QActor
from jaxdqn.algorithms.dqn.learner import BufferSpec
from jaxdqn.algorithms.dqn.trainer import DqnTrainer, choose_pool_count
from jaxdqn.algorithms.dqn.update import NetworkFunction, UpdateSchedule, UpdateSpec
from jaxdqn.config.config import Config
from jaxdqn.errors import UserError
from jaxdqn.losses.q_learning import LossOutputs, select_action_values
from jaxdqn.replay import buffer
from jaxdqn.replay.samplers import RolloutSampler
from jaxdqn.runtime import devices
from jaxdqn.storage.array_schema import MAX_Q_VALUE
from jaxdqn.training.optimizers import Optimizer


@dataclasses.dataclass(frozen=True)
class ReturnRegressionLoss:
    """Half the squared error to `batch.r_t`, which is the whole lambda return."""

    metric_names = ()

    def __call__(
        self, online: NetworkFunction, target: NetworkFunction, batch: buffer.Transitions
    ) -> LossOutputs:
        error = batch.r_t - select_action_values(online(batch.s_tm1).q_values, batch.a_tm1)
        return LossOutputs(0.5 * error**2, error)


class PqnTrainer(DqnTrainer):
    @classmethod
    def validate_config(cls, config: Config, device_count: int) -> None:
        devices.check_divisible(config, device_count, "num_envs", "batch_size")
        choose_pool_count(config, "cpu", device_count)
        if (rollout_size := config.num_envs * config.unroll_length) % config.batch_size:
            raise UserError(
                f"--batch_size={config.batch_size} does not divide a rollout of {rollout_size} "
                f"steps (--num_envs={config.num_envs} times --unroll_length={config.unroll_length})"
            )

    @classmethod
    def make_buffer_spec(cls, config: Config) -> BufferSpec:
        value = jax.ShapeDtypeStruct((), np.float32)
        capacity = buffer.get_min_capacity(config.unroll_length)
        return BufferSpec(config.num_envs, capacity, config.frame_size).with_extras(
            {MAX_Q_VALUE: value}
        )

    def make_update_spec(self, copied_layers: Collection[str] = ()) -> UpdateSpec:
        config = self.config
        rollout_size = config.num_envs * config.unroll_length
        update_count = config.num_epochs * rollout_size // config.batch_size
        return UpdateSpec(
            network=self.network,
            loss=ReturnRegressionLoss(),
            optimizer=Optimizer.from_config(config, copied_layers),
            sampler=RolloutSampler(
                config.batch_size // self.mesh.size,
                config.unroll_length,
                config.discount,
                config.td_lambda,
                MAX_Q_VALUE,
            ),
            # The first vector step inserts the first frames, and no transition.
            schedule=UpdateSchedule(config.num_envs, rollout_size, update_count, target_every=0),
        )

    def make_actor(self) -> Actor:
        return QActor(self.network, stores_values=True)
