"""The arrays of a checkpoint in format 1. The stored names here do not follow Python names.

An array's stored name is its path in a part, joined by dots: `learner` has `adam.mu.conv1.kernel`.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple, TypedDict

import jax
import optax

PRIORITY_BLOCK_SIZE = 256  # The last axis of `priorities.values`.

# Keys of replay's `extras`, beside those of `TeacherTargets`.
MAX_Q_VALUE = "value"  # PQN: the frame's largest Q-value.
TEACHER_POLICY = "teacher_policy_tm1"  # Kickstarting: the teacher's policy before the transition.

# From Python field names to stored names.
REPLAY_NAMES = {
    "frame": "frame",
    "action": "action",
    "reward": "reward",
    "terminal": "terminal",
    "last": "last",
    "extras": "extras",
}
PRIORITY_NAMES = {"values": "values", "block_sums": "sums", "max_priority": "highest"}


class TrainerState(NamedTuple):
    """Everything that a trainer has learned. No shape depends on the number of devices."""

    agent: Any  # `params` and `background`.
    learner: Any  # One of the dicts below.
    replay: Any = None  # Every leaf is [env, index, ...].
    origin: Any = None  # JSON: where the initial parameters came from.


class StoredLearner(TypedDict, total=False):
    """The `learner` part."""

    adam: dict[str, Any]  # `encode_optimizer`, whichever the optimizer.
    target: Any  # DQN and pretraining: the target network's parameters.
    priorities: dict[str, Any] | None  # By PRIORITY_NAMES.
    discriminators: Any  # UNIT.
    discriminator_adam: dict[str, Any]  # UNIT.
    frames: Any  # UNIT: uint8 [domain, frame, 84, 84].


class TeacherTargets(TypedDict):
    """The `extras` of pretraining's replay. Actions are in the order of `--action_map`."""

    q_tm1: Any  # The teacher's Q-values before the transition.
    value_t: Any  # Its largest Q-value after it.


def encode_fields(record: Any, names: Mapping[str, str]) -> dict[str, Any] | None:
    """Returns a named tuple's fields by stored name, or None for None."""
    return record and {stored: getattr(record, field) for field, stored in names.items()}


def decode_fields(template: Any, stored: Any, names: Mapping[str, str]) -> Any:
    """The inverse of `encode_fields`, for a `template` of the expected type."""
    return template and template._replace(**{field: stored[names[field]] for field in names})


def encode_optimizer(state: optax.OptState, update_count: Any) -> dict[str, Any]:
    """Returns `count` with Adam's `mu` and `nu`, or with any other optimizer's `leaves`."""
    if adam := _find_adam_state(state):
        return {"count": update_count, "mu": adam.mu, "nu": adam.nu}
    return {"count": update_count, "leaves": jax.tree.leaves(state)}


def decode_optimizer(template: optax.OptState, stored: Mapping[str, Any]) -> tuple[Any, Any]:
    """The inverse of `encode_optimizer`. Returns the state and the update count."""
    count = stored["count"]
    # Two buffers, because a program cannot donate one twice.
    leaves = (count + 0, stored["mu"], stored["nu"]) if "mu" in stored else stored["leaves"]
    return jax.tree.unflatten(jax.tree.structure(template), jax.tree.leaves(leaves)), count


def _find_adam_state(state: optax.OptState) -> optax.ScaleByAdamState | None:
    nodes = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, optax.ScaleByAdamState))
    return nodes[0] if len(nodes) == 1 and isinstance(nodes[0], optax.ScaleByAdamState) else None
