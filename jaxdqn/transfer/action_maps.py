"""Resolves `--action_map`, from a teacher's actions to a student's, to output indices."""

from jaxdqn.config.config import Config
from jaxdqn.config.games import ACTION_NAMES
from jaxdqn.errors import UserError


def get_student_indices(config: Config) -> tuple[int, ...]:
    """Returns, for each entry of `--action_map`, the student's output that it maps to."""
    if not config.action_map:
        raise UserError(
            "--trainer=pretrain requires the student's action for each of the teacher's, "
            "as in --action_map=NOOP:FIRE,RIGHT:LEFTFIRE,LEFT:RIGHTFIRE"
        )
    names = _get_action_names(config)
    for _, action in config.action_map:
        if action not in names:
            raise UserError(f"--action_map maps to {action}; the student has {','.join(names)}")
    return tuple(names.index(action) for _, action in config.action_map)


def get_teacher_indices(config: Config, teacher_config: Config) -> tuple[int, ...]:
    """Returns, for each entry of `--action_map`, the teacher's output that it maps from."""
    names, mapped = _get_action_names(teacher_config), [action for action, _ in config.action_map]
    if sorted(names) != sorted(mapped):
        raise UserError(
            f"--action_map maps from {','.join(mapped)}; give the teacher's {','.join(names)}"
        )
    return tuple(names.index(action) for action in mapped)


def get_mirrored_indices(config: Config) -> tuple[int, ...]:
    """Returns, for each of the student's outputs, the one with LEFT and RIGHT exchanged."""
    names = _get_action_names(config)
    mirrored = [
        name.replace("LEFT", "RIGHT") if "LEFT" in name else name.replace("RIGHT", "LEFT")
        for name in names
    ]
    if missing := [name for name in mirrored if name not in names]:
        raise UserError(f"--mirror requires {','.join(missing)} in --action_set")
    return tuple(map(names.index, mirrored))


def _get_action_names(config: Config) -> list[str]:
    return [ACTION_NAMES[action] for action in config.action_ids]
