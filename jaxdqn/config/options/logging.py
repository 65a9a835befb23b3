"""Options of metrics, checkpoints and profiling."""

import dataclasses
import functools
import re

from jaxdqn.config.option_spec import TrainerDefault, define_option
from jaxdqn.config.parsers import make_float_parser, make_int_parser, parse_bool
from jaxdqn.errors import UserError

_define_mutable = functools.partial(define_option, fixed=False)


def _parse_project_name(text: str) -> str:
    if not re.fullmatch(r"[^/\\#?%:\n]{0,128}", text):
        raise UserError("give up to 128 characters, without / \\ # ? % or :")
    return text


@dataclasses.dataclass(frozen=True, kw_only=True)
class LoggingOptions:
    """Logs and checkpoints"""

    log_every: int = _define_mutable(
        TrainerDefault(10_000, unit=250), make_int_parser(1), "Steps between rows of metrics."
    )
    checkpoint_every: int = _define_mutable(
        0, make_int_parser(0), "Steps between checkpoints. 0: by --checkpoint_minutes alone."
    )
    checkpoint_minutes: float = _define_mutable(
        9.0, make_float_parser(0, 1e6), "Maximum minutes between checkpoints. 0: no limit."
    )
    snapshot_every: int = _define_mutable(
        0, make_int_parser(0), "Steps between permanent copies of the agent. 0: none."
    )
    profile: bool = _define_mutable(
        False,
        parse_bool,
        "Write a trace of two seconds of training to the run's profile/.",
        per_host=True,
    )
    wandb_project: str = _define_mutable(
        "", _parse_project_name, "Weights & Biases project to log to. Empty: none."
    )
