"""Options of frame preprocessing and the network."""

import dataclasses
import functools

from jaxdqn.config.constants import ALL_ROWS, FRAME_SIZE
from jaxdqn.config.option_spec import (
    AGENT_TRAINERS,
    REPLAY_TRAINERS,
    TrainerDefault,
    define_option,
)
from jaxdqn.config.parsers import (
    make_choice_parser,
    make_float_parser,
    make_int_parser,
    make_range_parser,
    parse_bool,
    parse_name,
)

_define_agent = functools.partial(define_option, trainers=AGENT_TRAINERS)
_define_dqn = functools.partial(define_option, trainers=("dqn",))


@dataclasses.dataclass(frozen=True, kw_only=True)
class PreprocessingOptions:
    """Frames"""

    frame_size: int = define_option(
        TrainerDefault(FRAME_SIZE),
        make_choice_parser(84, 42),
        "Height and width of a stored frame: 84 or 42.",
    )
    background: str = define_option(
        TrainerDefault("subtract", unit="remove", pretrain="remove"),
        make_choice_parser("keep", "subtract", "remove"),
        "keep the game's background, subtract it, or remove it (darker pixels become 0).",
    )
    crop: tuple[int, int] = define_option(
        TrainerDefault(ALL_ROWS),
        make_range_parser(FRAME_SIZE),
        "The rows kept, as FROM,TO. They are resized to fill the frame.",
    )
    rotation: int = define_option(
        TrainerDefault(0),
        make_choice_parser(0, 90, 180, 270),
        "Degrees counter-clockwise: 0, 90, 180 or 270.",
    )
    pixel_scale: float = _define_agent(
        TrainerDefault(64.0), make_float_parser(1e-3, 1e6), "Pixels are divided by this."
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class NetworkOptions:
    """Network"""

    network: str = _define_agent(
        TrainerDefault("nature"),
        parse_name,
        "Torso: nature, dopamine, conv4, conv3, resnet, btr, small or your own.",
    )
    layer_norm: bool = _define_agent(
        TrainerDefault(False, pqn=True),
        parse_bool,
        "LayerNorm before the activation of hidden layers.",
    )
    layer_norm_scope: str = _define_agent(
        TrainerDefault("all"),
        make_choice_parser("all", "dense"),
        "The layers that --layer_norm applies to: all, or dense alone.",
    )
    dueling: bool = define_option(
        TrainerDefault(True, pqn=False),
        parse_bool,
        "Q is a state value plus centered advantages.",
        trainers=(*REPLAY_TRAINERS, "pqn"),
    )
    head: str = _define_dqn(
        "scalar",
        parse_name,
        "scalar, categorical (C51), quantile (QR-DQN), implicit_quantile (IQN) or your own.",
    )
    num_atoms: int = _define_dqn(51, make_int_parser(2, 1001), "Atoms of the categorical head.")
    v_min: float = _define_dqn(-10.0, make_float_parser(-1e6, 1e6), "Its lowest atom.")
    v_max: float = _define_dqn(10.0, make_float_parser(-1e6, 1e6), "Its highest atom.")
    num_quantiles: int = _define_dqn(
        200, make_int_parser(1, 1000), "Quantiles of the quantile head."
    )
    num_tau_samples: int = _define_dqn(
        64, make_int_parser(1, 256), "Quantile samples of the implicit_quantile head, in the loss."
    )
    num_acting_tau_samples: int = _define_dqn(
        32, make_int_parser(1, 256), "Its quantile samples when it selects an action."
    )
    noisy: bool = _define_dqn(False, parse_bool, "Noisy dense layers, for exploration.")
    noisy_sigma: float = _define_dqn(0.5, make_float_parser(0, 10), "Initial scale of their noise.")
