"""Options of image translation with UNIT."""

import dataclasses
import functools

from jaxdqn.config import games
from jaxdqn.config.constants import ALL_ROWS, FRAME_SIZE
from jaxdqn.config.option_spec import (
    define_option,
)
from jaxdqn.config.parsers import (
    make_choice_parser,
    make_float_parser,
    make_int_parser,
    make_optional_parser,
    make_range_parser,
    parse_bool,
    parse_directory,
)

_parse_weight = make_float_parser(0, 1e3)
_define_source = functools.partial(define_option, trainers=("unit", "pretrain"))
_define_unit = functools.partial(define_option, trainers=("unit",))


@dataclasses.dataclass(frozen=True, kw_only=True)
class TranslationOptions:
    """Translation"""

    source_game: str | None = _define_source(
        None,
        make_optional_parser(games.parse_game),
        "The game translated into --game. In a study without a file, the donors' game.",
        commands=("study",),
    )
    source_crop: tuple[int, int] = _define_source(
        ALL_ROWS, make_range_parser(FRAME_SIZE), "--crop, for the source game."
    )
    source_rotation: int = _define_source(
        0, make_choice_parser(0, 90, 180, 270), "--rotation, for the source game."
    )
    source_agent: str = _define_unit(
        "",
        parse_directory,
        "The policy that collects the source game's frames. Empty: random.",
        commands=("evaluate", "translate"),
    )
    target_agent: str = _define_unit(
        "", parse_directory, "The same, for --game.", commands=("evaluate", "translate")
    )
    reverse: bool = define_option(
        False,
        parse_bool,
        "Translate from --game to the source game.",
        trainers=(),
        commands=("evaluate", "export", "translate"),
        fixed=False,
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class UnitOptions:
    """UNIT"""

    unit_frames: int = _define_unit(
        3000, make_int_parser(10, 100_000), "Frames of each game; 30% are held out."
    )
    unit_roll: bool = _define_unit(
        True, parse_bool, "Train on frames rolled horizontally by a random offset."
    )
    unit_width: int = _define_unit(
        8, make_int_parser(1, 256), "A quarter of the latent's channels."
    )
    unit_depth: int = _define_unit(
        2, make_int_parser(1, 16), "Residual blocks in each encoder and decoder."
    )
    unit_shared: int = _define_unit(
        1, make_int_parser(0, 16), "How many of those blocks the two games share."
    )
    unit_fold: int = _define_unit(
        4,
        make_choice_parser(1, 2, 4),
        "Space-to-depth block size, which replaces strided layers: 1, 2 or 4.",
    )
    discriminator_width: int = _define_unit(
        16, make_int_parser(1, 256), "Channels of its first layer."
    )
    discriminator_depth: int = _define_unit(
        3, make_int_parser(1, 4), "Its strided layers, at each of three scales."
    )
    gan_weight: float = _define_unit(1.0, _parse_weight, "Weight on the adversarial loss.")
    reconstruction_weight: float = _define_unit(
        10.0, _parse_weight, "Weight on the reconstruction loss."
    )
    cycle_weight: float = _define_unit(10.0, _parse_weight, "Weight on the cycle-consistency loss.")
    code_weight: float = _define_unit(
        0.01, _parse_weight, "Weight on the mean square of the latents."
    )
    object_weight: float = _define_unit(
        20.0, _parse_weight, "Extra weight on foreground pixels in reconstructions and cycles."
    )
    geometry_weight: float = _define_unit(
        0.3, _parse_weight, "Weight on preserving each object's position."
    )
    weight_decay: float = _define_unit(
        1e-4, make_float_parser(0, 1), "L2 coefficient, added to the gradient."
    )
