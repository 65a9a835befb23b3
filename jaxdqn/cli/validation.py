"""Refuses the flags on a command line that would have no effect.

A flagfile serves several commands and trainers, so its flags are not checked here.
"""

from collections.abc import Set

from jaxdqn.config import parsers
from jaxdqn.config.config import OPTIONS, PATH_FLAGS, Config
from jaxdqn.config.option_spec import MODEL_COMMANDS, get_options
from jaxdqn.config.options.game import GameOptions
from jaxdqn.config.options.learning import EvaluationOptions
from jaxdqn.config.options.translation import TranslationOptions
from jaxdqn.errors import UserError

_AGENT_ONLY_FLAGS = get_options(GameOptions).keys() | get_options(EvaluationOptions).keys()
_TRANSLATOR_ONLY_FLAGS = get_options(TranslationOptions).keys()
_HEAD_FLAGS = {
    "scalar": ("loss",),
    "categorical": ("num_atoms", "v_min", "v_max"),
    "quantile": ("num_quantiles",),
    "implicit_quantile": ("num_tau_samples", "num_acting_tau_samples"),
}
# The flags that only a component reads, by the Boolean flag that enables it.
_COMPONENT_FLAGS = {
    "layer_norm": ("layer_norm_scope",),
    "noisy": ("noisy_sigma",),
    "munchausen": ("munchausen_alpha", "munchausen_temperature", "munchausen_network"),
    "prioritized": ("priority_exponent", "importance_exponent"),
}


def check_command_flags(command: str, config: Config, explicit_names: Set[str]) -> None:
    """Raises `UserError` for a flag that neither `command` nor the runs that it names can read."""
    for name in sorted(explicit_names & OPTIONS.keys()):
        if not _is_accepted(name, command, config, "workdir" in explicit_names):
            raise UserError(_format_refusal(name, command, config))
    if command == "train" and not config.extension:  # An extension may read any flag.
        _check_component_flags(config, explicit_names)
    if command == "train" and (config.study or config.dry_run):
        raise UserError("--study and --dry_run require the study command: jaxdqn study ...")
    if command != "train" and config.coordinator:
        raise UserError(f"--coordinator has no effect on {command}; remove it")
    if command in ("study", "report") and parsers.is_bucket_path(config.workdir):
        raise UserError(f"{command} needs a --workdir on a file system; copy or mount the bucket")


def check_model_flags(command: str, config: Config, explicit_names: Set[str]) -> None:
    """Raises `UserError` for a flag that `command` ignores and the model was not trained with."""
    conditional_flags = _AGENT_ONLY_FLAGS | _TRANSLATOR_ONLY_FLAGS
    read_flags = {name for name, option in OPTIONS.items() if command in option.commands}
    if explicit_names <= read_flags - conditional_flags:
        return
    from jaxdqn.inference.model_io import find_checkpoint  # It imports JAX.

    stored = find_checkpoint(config.workdir, config.checkpoint)[1]
    read_flags -= _AGENT_ONLY_FLAGS if stored.trainer == "unit" else _TRANSLATOR_ONLY_FLAGS
    for name in sorted(explicit_names - read_flags):
        if name not in OPTIONS and not hasattr(config, name):
            name = name.removeprefix("no")
        value, stored_value = getattr(config, name), getattr(stored, name, None)
        if value != stored_value and not _may_differ_from_stored(name, value, stored.trainer):
            raise UserError(
                f"--{name}={parsers.format_value(value)} has no effect on {command}, and "
                f"{config.workdir} has {parsers.format_value(stored_value) or 'none'}; remove it"
            )


def _check_component_flags(config: Config, explicit_names: Set[str]) -> None:
    selected_head = config.head if config.trainer == "dqn" else "scalar"
    disabled = {
        f"--head={head}": names for head, names in _HEAD_FLAGS.items() if head != selected_head
    } | {
        f"--{flag}": names for flag, names in _COMPONENT_FLAGS.items() if not getattr(config, flag)
    }
    for component, names in disabled.items():
        if unread := sorted(explicit_names & set(names)):
            raise UserError(
                f"--{unread[0]} has no effect without {component}; add it, or remove --{unread[0]}"
            )


def _is_accepted(name: str, command: str, config: Config, has_workdir: bool) -> bool:
    option = OPTIONS[name]
    if command == "train":
        return config.trainer in option.trainers
    if command in option.commands:
        return True
    if command == "report":  # The flags of a run or a study select its default workdir.
        return not has_workdir and bool(option.trainers or "study" in option.commands)
    return command in (*MODEL_COMMANDS, "study") and bool(option.trainers)


def _format_refusal(name: str, command: str, config: Config) -> str:
    option = OPTIONS[name]
    readers = []
    if option.trainers:
        readers.append(
            f"--trainer={' or '.join(option.trainers)}" if command == "train" else "train"
        )
    if option.commands:
        readers.append(f"the {' or '.join(option.commands)} command")
    subject = f"--trainer={config.trainer}" if command == "train" else command
    return f"--{name} has no effect on {subject}; remove it, or use {', or '.join(readers)}"


def _may_differ_from_stored(name: str, value: object, trainer: str) -> bool:
    """Returns whether `value` may have trained a model whose stored value is different."""
    option = OPTIONS.get(name)
    if option is None or trainer not in option.trainers:
        return False
    return not option.fixed or name in PATH_FLAGS or (option.automatic and not value)
