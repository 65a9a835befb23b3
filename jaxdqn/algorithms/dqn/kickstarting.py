"""Adds a kickstarting teacher to the actor and the loss of DQN or PQN."""

import dataclasses
from typing import Any

import jax
import numpy as np

from jaxdqn.algorithms.dqn.acting import Actor, ActorOutputs
from jaxdqn.algorithms.dqn.update import Loss, NetworkFunction
from jaxdqn.envs.rollout import StepInputs
from jaxdqn.losses.q_learning import LossOutputs
from jaxdqn.replay.buffer import Transitions
from jaxdqn.storage.array_schema import TEACHER_POLICY
from jaxdqn.transfer.kickstarting import Kickstarter


@dataclasses.dataclass(frozen=True)
class KickstartActor:
    """Acts as `student` does, and stores the teacher's policy before each transition."""

    student: Actor
    kickstarter: Kickstarter

    def make_initial_state(self, num_envs: int) -> Any:
        policy = np.zeros((num_envs, len(self.kickstarter.action_indices)), np.float32)
        return (
            self.student.make_initial_state(num_envs),
            self.kickstarter.make_initial_stacks(num_envs),
            policy,
        )

    def __call__(
        self, variables: Any, state: Any, inputs: StepInputs, key: jax.Array
    ) -> ActorOutputs:
        (student_variables, teacher_variables), (student_state, stacks, policy_tm1) = (
            variables,
            state,
        )
        outputs = self.student(student_variables, student_state, inputs, key)
        stacks, policy = self.kickstarter.observe_step(teacher_variables, stacks, inputs)
        extras = (outputs.extras or {}) | {TEACHER_POLICY: policy_tm1}
        return outputs._replace(state=(outputs.state, stacks, policy), extras=extras)


@dataclasses.dataclass(frozen=True)
class KickstartLoss:
    """`base` plus the distillation loss. Priorities follow `base` alone."""

    base: Loss
    kickstarter: Kickstarter

    @property
    def metric_names(self) -> tuple[str, ...]:
        return (*self.base.metric_names, "kickstart_loss")

    def __call__(
        self, online: NetworkFunction, target: NetworkFunction, batch: Transitions
    ) -> LossOutputs:
        outputs = self.base(online, target, batch)
        loss = self.kickstarter.compute_loss(
            online(batch.s_tm1).q_values, batch.extras[TEACHER_POLICY], batch.step
        )
        return LossOutputs(
            outputs.loss + loss, outputs.error, {**outputs.metrics, "kickstart_loss": loss}
        )
