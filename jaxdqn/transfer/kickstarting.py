"""Kickstarting (Schmitt et al., 2018): a frozen teacher's policy is distilled as the student plays.

The teacher has its own torso and preprocessing. It scores each observation once, when the student
acts, and its policy is stored with that step.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxdqn.config.config import Config
from jaxdqn.config.games import ACTION_NAMES
from jaxdqn.config.parsers import Schedule
from jaxdqn.envs.atari import check_model_compatibility
from jaxdqn.envs.preprocessing import estimate_background
from jaxdqn.envs.rollout import StepInputs, make_empty_stacks
from jaxdqn.errors import UserError, prefix_errors
from jaxdqn.inference.agent import Agent, load_agent
from jaxdqn.inference.policy import observe_step
from jaxdqn.networks.network import Network, Variables, build_network
from jaxdqn.runtime.devices import ComputeSpec
from jaxdqn.runtime.schedules import evaluate_schedule
from jaxdqn.transfer.initialization import describe_model


@dataclasses.dataclass(frozen=True)
class Kickstarter:
    """The teacher's policy, and the loss toward it.

    Attributes:
        network: The teacher's network.
        action_indices: For each of the student's actions, the teacher's output, or -1.
        teacher_temperature: Divides the teacher's scores before the softmax.
        student_temperature: Divides the student's.
        weight: The weight of the loss, by step.
    """

    network: Network
    action_indices: tuple[int, ...]
    teacher_temperature: float
    student_temperature: float
    weight: Schedule

    def make_initial_stacks(self, num_envs: int) -> np.ndarray:
        return make_empty_stacks(num_envs, self.network.preprocessor.frame_size)

    def observe_step(
        self, variables: Variables, stacks: jax.Array, inputs: StepInputs
    ) -> tuple[jax.Array, jax.Array]:
        """Returns the teacher's new stacks, and its probabilities [envs, student actions]."""
        stacks, scores = observe_step(self.network, variables, stacks, inputs)
        indices = np.array(self.action_indices)
        logits = scores[:, indices] / self.teacher_temperature
        return stacks, jax.nn.softmax(logits, where=indices >= 0)

    def compute_loss(
        self, student_scores: jax.Array, teacher_policy: jax.Array, step: jax.Array
    ) -> jax.Array:
        """Returns the weighted cross-entropy [...] of two arrays [..., actions]."""
        logits = student_scores / self.student_temperature
        # The temperature factor keeps the gradient on each score within the weight.
        scale = self.student_temperature * evaluate_schedule(self.weight, step)
        return scale * jnp.asarray(optax.softmax_cross_entropy(logits, teacher_policy))


class KickstartTeacher(NamedTuple):
    kickstarter: Kickstarter
    variables: Variables  # On the host.
    origin: dict[str, Any]  # The run's `origin` entry `kickstart_from`.


def load_teacher_agent(config: Config) -> Agent:
    """Loads `--kickstart_from`. Raises `UserError` if it cannot teach the student."""
    with prefix_errors("--kickstart_from"):
        teacher = load_agent(config.kickstart_from, extension=config.extension)
        if teacher.config.game == config.game:
            check_model_compatibility(teacher.config, config)
        if len(set(teacher.config.action_ids) & set(config.action_ids)) < 2:
            names = ",".join(ACTION_NAMES[action] for action in teacher.config.action_ids)
            raise UserError(f"the student must have at least two of its actions, {names}")
    return teacher


def load_kickstart_teacher(config: Config, compute: ComputeSpec) -> KickstartTeacher | None:
    """Returns the teacher of `--kickstart_from`, or None if the run has none."""
    if not config.kickstart_from:
        return None
    teacher = load_teacher_agent(config)
    action_ids = teacher.config.action_ids
    kickstarter = Kickstarter(
        network=build_network(teacher.config, compute),
        action_indices=tuple(
            action_ids.index(action) if action in action_ids else -1 for action in config.action_ids
        ),
        teacher_temperature=config.kickstart_temperature if teacher.network.has_q_values else 1.0,
        student_temperature=config.kickstart_temperature
        if build_network(config).has_q_values
        else 1.0,
        weight=config.kickstart_weight,
    )
    background: Any = teacher.background
    if teacher.config.game != config.game:
        background = estimate_background(
            dataclasses.replace(config, background=teacher.config.background)
        )
    variables = jax.device_get(Variables(params=teacher.params, background=background))
    return KickstartTeacher(kickstarter, variables, describe_model(teacher))
