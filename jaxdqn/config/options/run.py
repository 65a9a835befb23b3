"""Options that identify a run and its files."""

import dataclasses

from jaxdqn.config.option_spec import (
    AGENT_TRAINERS,
    MODEL_COMMANDS,
    TRAINERS,
    TrainerDefault,
    define_option,
)
from jaxdqn.config.parsers import (
    make_choice_parser,
    make_int_parser,
    parse_checkpoint,
    parse_json_object,
    parse_local_path,
    parse_workdir,
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunOptions:
    """Run"""

    trainer: str = define_option(
        "dqn", make_choice_parser(*TRAINERS), "dqn, pqn, impala, unit or pretrain."
    )
    seed: int = define_option(
        0,
        make_int_parser(0, 2**32 - 1),
        "Seed of every random stream.",
        commands=("evaluate", "play", "translate"),
    )
    workdir: str = define_option(
        "",
        parse_workdir,
        "Run, export or study directory, or pretrained:NAME. Empty: a name under runs/.",
        commands=(*MODEL_COMMANDS, "study", "report"),
        fixed=False,
    )
    total_steps: int = define_option(
        TrainerDefault(10_000_000, unit=10_000, pretrain=1_000_000),
        make_int_parser(1),
        "Steps to train for.",
        fixed=False,
    )
    num_envs: int = define_option(
        0,
        make_int_parser(0, 4096),
        "Parallel environments, over all devices. 0: chosen for the machine.",
        trainers=AGENT_TRAINERS,
        automatic=True,
    )
    extension: str = define_option(
        "",
        parse_local_path,
        "Python file with your own components and flags.",
        commands=MODEL_COMMANDS,
        fixed=False,
    )
    extension_options: str = define_option(
        "",
        parse_json_object,
        "The values of the extension's own flags, as a run stores them: a JSON object.",
    )
    checkpoint: str = define_option(
        "best",
        parse_checkpoint,
        "Agent to read from a run or a donor: best, latest or a step.",
        trainers=AGENT_TRAINERS,
        commands=MODEL_COMMANDS,
    )
    output: str = define_option(
        "",
        parse_local_path,
        "The file or directory to write.",
        trainers=(),
        commands=(*MODEL_COMMANDS, "study", "report"),
        fixed=False,
    )
