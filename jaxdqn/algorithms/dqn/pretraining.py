"""Pretraining by distillation (Yang & Wu): a student learns a teacher's values in another game.

The student sees translated frames and has the target game's actions. The teacher and the
translator are frozen, so each frame is translated and valued once, at its insertion into replay.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from jaxdqn.algorithms.dqn import teacher
from jaxdqn.algorithms.dqn.acting import Actor
from jaxdqn.algorithms.dqn.learner import BufferSpec
from jaxdqn.algorithms.dqn.student_loss import StudentLoss
from jaxdqn.algorithms.dqn.trainer import DqnTrainer
from jaxdqn.algorithms.dqn.update import Loss
from jaxdqn.config.config import Config
from jaxdqn.envs.atari import AtariEnv
from jaxdqn.envs.preprocessing import push_frame
from jaxdqn.envs.rollout import RolloutCollector, make_empty_stacks, select_epsilon_greedy
from jaxdqn.errors import UserError
from jaxdqn.inference.agent import make_agent
from jaxdqn.inference.evaluation import run_episodes, summarize_episodes
from jaxdqn.networks.network import Network, Variables
from jaxdqn.runtime import devices
from jaxdqn.runtime.packing import PackedArrays
from jaxdqn.runtime.rng import make_rng
from jaxdqn.storage.array_schema import TeacherTargets, TrainerState
from jaxdqn.storage.metrics import Metrics
from jaxdqn.storage.serialization import Checkpoint
from jaxdqn.transfer.action_maps import get_student_indices
from jaxdqn.transfer.initialization import check_same_model

_MIN_ACTION_GAP = 0.05  # Between the teacher's two largest Q-values, in a clear state.
_EVALUATION_ENV_COUNT, _EVALUATION_STEP_COUNT, _EVALUATION_EPSILON = 8, 600, 0.05
_TARGET_EPISODE_COUNT, _MAX_TARGET_EPISODE_STEPS = 16, 1500


class PretrainTrainer(DqnTrainer):
    def __init__(self, config: Config, mesh: Mesh) -> None:
        super().__init__(config, mesh)
        models = teacher.load_frozen_models(config)
        self._model_origin = models.get_origin()
        self.env_config = teacher.make_source_config(config, models.teacher)
        compute = devices.resolve_compute(config, mesh)
        self._teacher_actor, self._host_variables = teacher.make_teacher_actor(
            config, models, compute
        )
        self._teacher_variables = self._host_variables

    @classmethod
    def validate_config(cls, config: Config, device_count: int) -> None:
        if flags := config.format_differing_flags(
            Config(trainer="pretrain"), ("background", "n_step")
        ):
            raise UserError(f"--trainer=pretrain requires {flags}")
        StudentLoss.from_config(config)
        super().validate_config(config, device_count)

    @classmethod
    def make_buffer_spec(cls, config: Config) -> BufferSpec:
        targets = TeacherTargets(
            q_tm1=jax.ShapeDtypeStruct((len(config.action_map),), np.float32),
            value_t=jax.ShapeDtypeStruct((), np.float32),
        )
        return super().make_buffer_spec(config).with_extras(targets)

    def make_loss(self) -> Loss:
        return StudentLoss.from_config(self.config)

    def make_actor(self) -> Actor:
        return self._teacher_actor

    def get_actor_variables(self, learner_variables: Variables) -> Any:
        return self._teacher_variables

    def init(self, checkpoint: Checkpoint | None) -> None:
        for flag, entry in self._model_origin.items():
            check_same_model(self.config, checkpoint, flag, entry)
        self._teacher_variables = devices.put_on_mesh(
            self.mesh, devices.REPLICATED, self._host_variables
        )
        super().init(checkpoint)

    def evaluate(
        self, step: int, agent: Variables, on_step: Callable[[], None]
    ) -> tuple[float, Metrics]:
        """Compares the student with the teacher, on new episodes, and plays the target game."""
        rng = make_rng(self.config.seed, "evaluation in training", step)
        variables = jax.device_put((self._host_variables, agent))
        policy = functools.partial(_compare_policies, self._teacher_actor, self.network, *variables)
        select_actions = functools.partial(select_epsilon_greedy, _EVALUATION_EPSILON, rng)
        state = (
            self._teacher_actor.make_initial_state(_EVALUATION_ENV_COUNT),
            make_empty_stacks(_EVALUATION_ENV_COUNT, self.config.frame_size),
            np.zeros((_EVALUATION_ENV_COUNT, len(self.config.action_ids)), np.float32),
        )
        teacher_q, student_q = [], []
        with AtariEnv(self.env_config, _EVALUATION_ENV_COUNT, rng) as envs:
            collector = RolloutCollector(envs, self.env_config.action_ids, state)
            for _ in range(_EVALUATION_STEP_COUNT):
                on_step()
                collector.receive()
                teacher_q.append(collector.act(policy, select_actions))
                student_q.append(np.asarray(collector.actor_state[-1]))
        metrics = compute_agreement(
            np.concatenate(teacher_q), np.concatenate(student_q), get_student_indices(self.config)
        )
        return metrics["eval/agreement"], metrics | self._evaluate_in_target_game(
            step, agent, on_step
        )

    def _evaluate_in_target_game(
        self, step: int, agent: Variables, on_step: Callable[[], None]
    ) -> Metrics:
        config = dataclasses.replace(
            self.config,
            eval_episodes=_TARGET_EPISODE_COUNT,
            eval_steps=0,
            max_episode_steps=min(self.config.max_episode_steps, _MAX_TARGET_EPISODE_STEPS),
        )
        rng = make_rng(config.seed, "evaluation in target game", step)
        summary = summarize_episodes(
            "eval", run_episodes(make_agent(config, step, agent), config, rng, on_step)
        )
        return {f"eval/target_{name}": summary[f"eval/{name}"] for name in ("length", "return")}

    def get_state(self) -> TrainerState:
        state = super().get_state()
        return state._replace(origin=state.origin | self._model_origin)


def compute_agreement(
    teacher_q: np.ndarray, student_q: np.ndarray, student_indices: Sequence[int]
) -> Metrics:
    """Returns how often the student's best mapped action is the teacher's.

    Args:
        teacher_q: [states, entries of the action map].
        student_q: [states, student actions].
        student_indices: The student's action for each entry of the action map.
    """
    mapped = np.unique(student_indices)
    # Several of the teacher's actions can map to one of the student's.
    expected = np.stack(
        [teacher_q[:, np.equal(student_indices, index)].max(1) for index in mapped], 1
    )
    agrees = expected.argmax(1) == student_q[:, mapped].argmax(1)
    has_action_gap = (expected > expected.max(1, keepdims=True) - _MIN_ACTION_GAP).sum(1) == 1
    return {
        "eval/agreement": float(agrees[has_action_gap].mean()) if has_action_gap.any() else 0.0,
        "eval/clear_states": int(has_action_gap.sum()),
        "eval/agreement_everywhere": float(agrees.mean()),
    }


@functools.partial(jax.jit, static_argnums=(0, 1))
def _compare_policies(
    actor: teacher.TeacherActor,
    student: Network,
    teacher_variables: Any,
    student_variables: Variables,
    state: Any,
    packed: PackedArrays,
) -> tuple[Any, jax.Array]:
    """A policy whose state is the teacher's state, the student's stacks and its Q-values."""
    teacher_state, stacks, _ = state
    inputs = packed.unpack()
    outputs = actor(teacher_variables, teacher_state, inputs, None)
    stacks = push_frame(stacks, outputs.frame, inputs.first)
    return (
        outputs.state,
        stacks,
        student.apply(student_variables, stacks).q_values,
    ), outputs.scores
