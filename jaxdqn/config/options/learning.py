"""Options of the learning algorithms, of transfer and of evaluation."""

import dataclasses
import functools

from jaxdqn.config import games
from jaxdqn.config.option_spec import (
    AGENT_TRAINERS,
    REPLAY_TRAINERS,
    TrainerDefault,
    define_option,
)
from jaxdqn.config.parsers import (
    Schedule,
    make_choice_parser,
    make_float_parser,
    make_int_parser,
    make_optional_parser,
    make_schedule_parser,
    parse_bool,
    parse_directory,
    parse_freeze_steps,
    parse_name,
    parse_names,
)

_parse_weight = make_float_parser(0, 1e3)
_define_replay = functools.partial(define_option, trainers=REPLAY_TRAINERS)
_define_dqn = functools.partial(define_option, trainers=("dqn",))
_define_impala = functools.partial(define_option, trainers=("impala",))
_define_pqn = functools.partial(define_option, trainers=("pqn",))
_define_transfer = functools.partial(define_option, trainers=AGENT_TRAINERS)
_define_kickstart = functools.partial(define_option, trainers=("dqn", "pqn", "impala"))
_define_pretraining = functools.partial(define_option, trainers=("pretrain",))
_define_evaluation = functools.partial(
    define_option, trainers=("dqn", "pqn", "impala"), commands=("evaluate",), fixed=False
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class LearningOptions:
    """Learning"""

    batch_size: int = define_option(
        TrainerDefault(64, pqn=128, impala=256, unit=2),
        make_int_parser(1, 16_384),
        "Steps in one update, over all devices.",
    )
    optimizer: str = define_option(
        TrainerDefault("adam", pqn="radam"), parse_name, "adam, radam, rmsprop or your own."
    )
    learning_rate: Schedule = define_option(
        TrainerDefault(3e-4, pqn=2.5e-4, impala=5e-4, unit=5e-4),
        make_schedule_parser(0, 10),
        "A number, or STEP:VALUE,STEP:VALUE,...",
    )
    adam_epsilon: float = define_option(
        TrainerDefault(1.5e-4, pqn=1e-8, unit=1e-8),
        make_float_parser(1e-12, 1),
        "Added to the optimizer's denominator.",
    )
    max_grad_norm: float = define_option(
        TrainerDefault(10.0, impala=40.0, unit=0.0),
        make_float_parser(0, 1e9),
        "Clip the gradient's global norm. 0: no clipping.",
    )
    discount: float = define_option(
        0.99, make_float_parser(0, 1), "Discount factor per step.", trainers=AGENT_TRAINERS
    )
    epsilon: Schedule = define_option(
        TrainerDefault(((0, 1.0), (100_000, 0.01)), pqn="0:1,1000000:0.001", pretrain=0.2),
        make_schedule_parser(0, 1),
        "Probability of a random action: a number, or STEP:VALUE,STEP:VALUE,...",
        trainers=(*REPLAY_TRAINERS, "pqn"),
    )
    unroll_length: int = define_option(
        TrainerDefault(16, pqn=32),
        make_int_parser(1, 1000),
        "Consecutive steps of one environment in a V-trace or lambda return.",
        trainers=("pqn", "impala"),
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class DqnOptions:
    """DQN"""

    loss: str = _define_replay(
        TrainerDefault("huber", pretrain="squared"),
        parse_name,
        "For the scalar head: huber, squared or your own.",
    )
    double_q: bool = _define_dqn(
        True, parse_bool, "The online network selects the action to bootstrap from."
    )
    n_step: int = _define_replay(
        TrainerDefault(3, pretrain=1),
        make_int_parser(1, 100),
        "Steps of reward summed before bootstrapping.",
    )
    munchausen: bool = _define_dqn(
        False,
        parse_bool,
        "Add the log-policy to the reward, and bootstrap softly. Replaces double Q.",
    )
    munchausen_alpha: float = _define_dqn(
        0.9, make_float_parser(0, 1), "Weight on that log-policy."
    )
    munchausen_temperature: float = _define_dqn(
        0.03, make_float_parser(1e-6, 1e3), "Softmax temperature of that policy."
    )
    munchausen_network: str = _define_dqn(
        "target",
        make_choice_parser("target", "online"),
        "The network of that log-policy: target, or online, which saves a forward pass.",
    )
    augmentation: bool = _define_replay(
        False, parse_bool, "Random shifts and intensity changes of sampled observations (DrQ)."
    )
    learning_starts: int = _define_replay(
        10_000, make_int_parser(0), "Steps before the first update."
    )
    update_every: int = _define_replay(
        16, make_int_parser(1), "Steps between updates, which sets the replay ratio."
    )
    gradient_steps: int = _define_replay(
        1, make_int_parser(1, 256), "Updates every --update_every steps."
    )
    target_every: int = _define_dqn(
        2_000,
        make_int_parser(1),
        "Steps between hard copies to the target network (no Polyak averaging).",
    )
    replay_capacity: int = _define_replay(
        500_000, make_int_parser(1), "Steps kept in replay (7 KB each at 84x84)."
    )
    prioritized: bool = _define_replay(False, parse_bool, "Prioritized experience replay (PER).")
    priority_exponent: float = _define_replay(
        0.5, make_float_parser(0, 1), "A priority is the absolute error to this power."
    )
    importance_exponent: Schedule = _define_replay(
        0.5,
        make_schedule_parser(0, 1),
        "Exponent of the importance weights: a number or a schedule.",
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class PqnOptions:
    """PQN"""

    td_lambda: float = _define_pqn(0.65, make_float_parser(0, 1), "Lambda of the Q(lambda) return.")
    num_epochs: int = _define_pqn(2, make_int_parser(1, 100), "Passes over each rollout.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class ImpalaOptions:
    """IMPALA"""

    num_actors: int = _define_impala(
        2, make_int_parser(1, 1024), "Actors, each with an equal share of the environments."
    )
    value_weight: float = _define_impala(
        0.5, _parse_weight, "Weight on half the squared value error."
    )
    entropy_weight: float = _define_impala(0.01, _parse_weight, "Weight on the policy's entropy.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class TransferOptions:
    """Transfer"""

    transfer_from: str = _define_transfer(
        "", parse_directory, "The donor: a run directory or an export."
    )
    transfer_layers: tuple[str, ...] = _define_transfer(
        ("convolutions",), parse_names, "convolutions, all, or a list such as conv1,conv2."
    )
    transfer_freeze: int = _define_transfer(
        0, parse_freeze_steps, "Steps for which the copied layers are frozen, or forever."
    )
    transfer_learning_rate: Schedule | None = _define_transfer(
        None,
        make_optional_parser(make_schedule_parser(0, 10)),
        "For the copied layers. Empty: --learning_rate.",
    )
    transfer_shuffle: bool = _define_transfer(
        False, parse_bool, "A control: shuffle the donor's weights within each layer."
    )
    transfer_shrink: float = _define_transfer(
        1.0, make_float_parser(0, 1), "Shrink-and-perturb: the factor on the donor's weights."
    )
    transfer_perturb: float = _define_transfer(
        0.0,
        make_float_parser(0, 1),
        "Shrink-and-perturb: the factor on the random initial weights added to them.",
    )
    transfer_any_frames: bool = _define_transfer(
        False, parse_bool, "Accept a donor whose frames were preprocessed differently."
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class KickstartOptions:
    """Kickstarting"""

    kickstart_from: str = _define_kickstart(
        "",
        parse_directory,
        "A teacher whose policy is distilled while the agent plays.",
        fixed=False,
    )
    kickstart_weight: Schedule = _define_kickstart(
        "0:1,100000:0",
        make_schedule_parser(0, 1e3),
        "Weight on the distillation loss: a number or a schedule.",
    )
    kickstart_temperature: float = _define_kickstart(
        0.03, make_float_parser(1e-6, 1e3), "Softmax temperature that turns Q-values into a policy."
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class PretrainingOptions:
    """Pretraining"""

    teacher: str = _define_pretraining(
        "", parse_directory, "A Q-learning agent for the source game.", fixed=False
    )
    translator: str = _define_pretraining(
        "",
        parse_directory,
        "A UNIT run or export. Empty: the student sees untranslated frames.",
        fixed=False,
    )
    action_map: tuple[tuple[str, str], ...] = _define_pretraining(
        (),
        games.parse_action_map,
        "The student's action for each of the teacher's: NOOP:FIRE,RIGHT:LEFTFIRE,...",
    )
    distil: bool = _define_pretraining(
        True,
        parse_bool,
        "Regress on the teacher's value of each mapped action. false: on a TD target.",
    )
    distil_temperature: float = _define_pretraining(
        0.0,
        make_float_parser(0, 1e3),
        "If above 0, regress on the teacher's softmax policy at this temperature, not its values.",
    )
    source_scale: float = _define_pretraining(
        1.0,
        make_float_parser(0.1, 1),
        "Factor on the width of preprocessed source frames, about their center.",
    )
    opponent_rows: int = _define_pretraining(
        0,
        make_int_parser(0),
        "Bottom rows of the student's frames, which each sample moves by a random offset.",
    )
    mirror: bool = _define_pretraining(
        False, parse_bool, "Mirror half of the samples, with LEFT and RIGHT exchanged."
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class EvaluationOptions:
    """Evaluation"""

    eval_every: int = define_option(
        TrainerDefault(250_000, unit=1000, pretrain=50_000),
        make_int_parser(0),
        "Steps between evaluations. 0: no evaluation.",
        fixed=False,
    )
    eval_episodes: int = _define_evaluation(
        10, make_int_parser(1, 100_000), "Episodes in one evaluation."
    )
    eval_steps: int = _define_evaluation(
        0, make_int_parser(0), "If above 0, start episodes until this many steps are taken."
    )
    eval_epsilon: float = _define_evaluation(
        0.01,
        make_float_parser(0, 1),
        "Probability of a random action in evaluation.",
        commands=("evaluate", "play"),
    )
