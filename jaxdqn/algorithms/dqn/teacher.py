"""A frozen teacher in the source game, and the frames that its student sees of that game."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxdqn.algorithms.dqn.acting import ActorOutputs
from jaxdqn.config.config import Config
from jaxdqn.config.constants import FRAME_SIZE
from jaxdqn.envs.atari import check_model_compatibility
from jaxdqn.envs.preprocessing import Preprocessor, estimate_background, resize_frames, scale_width
from jaxdqn.envs.rollout import StepInputs, make_empty_stacks
from jaxdqn.errors import UserError, prefix_errors
from jaxdqn.inference.agent import Agent, load_agent
from jaxdqn.inference.policy import observe_step
from jaxdqn.inference.translator import Translator, load_translator
from jaxdqn.networks.network import Network, build_network
from jaxdqn.networks.unit import Unit, build_unit
from jaxdqn.runtime.devices import ComputeSpec
from jaxdqn.storage.array_schema import TeacherTargets
from jaxdqn.transfer.action_maps import get_teacher_indices
from jaxdqn.transfer.initialization import describe_model


class FrozenModels(NamedTuple):
    teacher: Agent
    translator: Translator | None

    def get_origin(self) -> dict[str, Any]:
        """Returns the run's `origin` entries."""
        return {flag: model and describe_model(model) for flag, model in self._asdict().items()}


@dataclasses.dataclass(frozen=True)
class TeacherActor:
    """Acts with the teacher, and stores the student's frame with the teacher's values.

    Its state is the teacher's frame stacks and its previous Q-values.
    """

    network: Network
    action_indices: tuple[int, ...]  # The teacher's outputs, in the order of the action map.
    source_preprocessor: Preprocessor
    source_scale: float
    unit: Unit | None
    source_domain: int
    student_frame_size: int

    def make_initial_state(self, num_envs: int) -> tuple[np.ndarray, np.ndarray]:
        stacks = make_empty_stacks(num_envs, self.network.preprocessor.frame_size)
        return stacks, np.zeros((num_envs, len(self.action_indices)), np.float32)

    def __call__(
        self, variables: Any, state: Any, inputs: StepInputs, key: jax.Array | None
    ) -> ActorOutputs:
        stacks, q_tm1 = state
        stacks, q_t = observe_step(self.network, variables["teacher"], stacks, inputs)
        q_t = q_t[:, jnp.array(self.action_indices)]
        frame = self.source_preprocessor.prepare(inputs.frame, variables["source_background"])
        frame = scale_width(frame, self.source_scale)
        if self.unit:
            frame = self.unit.translate(variables["translator"], frame, self.source_domain)
        targets = TeacherTargets(q_tm1=q_tm1, value_t=q_t.max(1))
        return ActorOutputs(
            (stacks, q_t), q_t, resize_frames(frame, self.student_frame_size), targets
        )


def load_frozen_models(config: Config) -> FrozenModels:
    """Loads `--teacher` and `--translator`. Raises `UserError` if they do not match `config`."""
    if not config.teacher:
        raise UserError("--trainer=pretrain requires --teacher (a Q-learning agent)")
    with prefix_errors("--teacher"):
        teacher = load_agent(config.teacher, config.checkpoint, config.extension)
        game = teacher.config.game
        if not teacher.network.has_q_values:
            raise UserError(f"{config.teacher} has no Q-values; give a DQN or PQN agent")
        if config.source_game not in (None, game):
            raise UserError(f"{config.teacher} plays {game}; give one for {config.source_game}")
        source_config = dataclasses.replace(config.source, game=game)
        check_model_compatibility(teacher.config, source_config)
    get_teacher_indices(config, teacher.config)
    if not config.translator:
        return FrozenModels(teacher, None)

    with prefix_errors("--translator"):
        translator = load_translator(config.translator)
        if translator.source.game != game:
            translator = translator.reversed()
        source, target = translator.source, translator.target
        if (source.game, target.game) != (game, config.game):
            raise UserError(
                f"{config.translator} is between {target.game} and {source.game}; "
                f"give one between {game} and {config.game}"
            )
        check_model_compatibility(source, source_config)
        check_model_compatibility(target, config)
        expected = dataclasses.replace(
            target, source_crop=source.crop, source_rotation=source.rotation
        )
        frame_flags = ("crop", "rotation", "source_crop", "source_rotation")
        if flags := config.format_differing_flags(expected, frame_flags):
            raise UserError(
                f"{config.translator} was trained on differently preprocessed frames; use {flags}"
            )
    return FrozenModels(teacher, translator)


def make_source_config(config: Config, teacher: Agent) -> Config:
    """Returns the source game under the run's protocol, with the actions of the action map."""
    actions = ",".join(action for action, _ in config.action_map)
    return dataclasses.replace(config.source, game=teacher.config.game, action_set=actions)


def make_teacher_actor(
    config: Config, models: FrozenModels, compute: ComputeSpec
) -> tuple[TeacherActor, dict[str, Any]]:
    """Returns the actor, and its variables as host arrays."""
    teacher, translator = models
    source_config = make_source_config(config, teacher)
    actor = TeacherActor(
        network=build_network(teacher.config, compute),
        action_indices=get_teacher_indices(config, teacher.config),
        source_preprocessor=dataclasses.replace(
            Preprocessor.from_config(source_config), frame_size=FRAME_SIZE
        ),
        source_scale=config.source_scale,
        unit=build_unit(translator.config, compute) if translator else None,
        source_domain=translator.source_domain if translator else 0,
        student_frame_size=config.frame_size,
    )
    variables = {
        "teacher": teacher.variables,
        "translator": translator and translator.params,
        "source_background": (
            translator.background[actor.source_domain]
            if translator
            else estimate_background(source_config)
        ),
    }
    return actor, jax.device_get(variables)
