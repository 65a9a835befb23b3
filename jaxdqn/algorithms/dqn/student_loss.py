"""The loss of a student in pretraining, and the augmentations that only it uses."""

import dataclasses
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxdqn.algorithms.dqn.update import NetworkFunction
from jaxdqn.config.config import Config
from jaxdqn.errors import UserError
from jaxdqn.losses.q_learning import PENALTIES, LossOutputs, select_action_values
from jaxdqn.replay.buffer import Transitions
from jaxdqn.transfer.action_maps import get_mirrored_indices, get_student_indices

# The student's Q-value for an action of probability 1. It is well above the noise of Q-learning,
# and well below a reward.
_POLICY_SCALE = 0.3
_AUGMENTATION_STREAM = 2  # Folded into the batch's key. The networks use 0 and 1.


@dataclasses.dataclass(frozen=True)
class StudentLoss:
    """Regression on the teacher's Q-values, on its policy, or on a TD target from its value.

    Attributes:
        action_indices: The student's outputs, in the order of the action map.
        mirrored_indices: With `--mirror`, the output for each action's mirror image.
        distil, penalty, temperature, opponent_rows: `--distil`, `--loss`, `--distil_temperature`
            and `--opponent_rows`.
    """

    action_indices: tuple[int, ...]
    distil: bool
    penalty: str
    temperature: float = 0.0
    mirrored_indices: tuple[int, ...] = ()
    opponent_rows: int = 0
    metric_names = ()

    @classmethod
    def from_config(cls, config: Config) -> Self:
        """Raises `UserError` if the flags contradict each other."""
        if config.loss not in PENALTIES:
            raise UserError(f"--loss={config.loss}: --trainer=pretrain requires huber or squared")
        if config.distil_temperature and not config.distil:
            raise UserError("--distil=false requires --distil_temperature=0")
        if 2 * config.opponent_rows > config.frame_size:
            raise UserError(
                f"--opponent_rows={config.opponent_rows} exceeds half of "
                f"--frame_size={config.frame_size}"
            )
        return cls(
            action_indices=get_student_indices(config),
            distil=config.distil,
            penalty=config.loss,
            temperature=config.distil_temperature,
            mirrored_indices=get_mirrored_indices(config) if config.mirror else (),
            opponent_rows=config.opponent_rows,
        )

    def __call__(
        self, online: NetworkFunction, target: NetworkFunction, batch: Transitions
    ) -> LossOutputs:
        q_tm1, indices = self._compute_q_values(online, batch), np.array(self.action_indices)
        if self.temperature:
            policy = jax.nn.softmax(batch.extras["q_tm1"] / self.temperature)
            errors = _POLICY_SCALE * policy @ np.eye(q_tm1.shape[1])[indices] - q_tm1
        elif self.distil:
            errors = batch.extras["q_tm1"] - q_tm1[:, indices]
        else:
            td_target = batch.r_t + batch.discount_t * batch.extras["value_t"]
            errors = (td_target - select_action_values(q_tm1[:, indices], batch.a_tm1))[:, None]
        return LossOutputs(PENALTIES[self.penalty](errors).mean(1), jnp.abs(errors).mean(1))

    def _compute_q_values(self, online: NetworkFunction, batch: Transitions) -> jax.Array:
        """Returns the student's Q-values on augmented stacks, by unmirrored action."""
        stacks = batch.s_tm1
        if self.opponent_rows:
            key = jax.random.fold_in(batch.key, _AUGMENTATION_STREAM)
            stacks = displace_bottom_rows(stacks, self.opponent_rows, key)
        if not self.mirrored_indices:
            return online(stacks).q_values
        # A batch is in random order, so every second sample is a random half.
        is_mirrored = np.arange(len(stacks))[:, None] % 2 == 1
        q_values = online(
            jnp.where(is_mirrored[..., None, None], stacks[..., ::-1], stacks)
        ).q_values
        return jnp.where(is_mirrored, q_values[:, np.array(self.mirrored_indices)], q_values)


def displace_bottom_rows(stacks: jax.Array, row_count: int, key: jax.Array) -> jax.Array:
    """Moves the bottom rows of each stack upward and sideways, by up to a third of the frame.

    Args:
        stacks: uint8 [batch, 4, size, size], with a background of 0.
        row_count: The rows that move. They are drawn over the rest, and wrap horizontally.
        key: Draws one offset for each stack.
    """
    size = stacks.shape[-1]
    limit = size // 3

    def displace_stack(stack: jax.Array, key: jax.Array) -> jax.Array:
        up, right = jax.random.randint(key, (2,), np.array([0, -limit]), limit)
        band = jnp.roll(stack[:, -row_count:], right, axis=-1)
        moved = jax.lax.dynamic_update_slice_in_dim(
            jnp.zeros_like(stack), band, size - row_count - up, axis=1
        )
        return jnp.maximum(stack.at[:, -row_count:].set(0), moved)

    return jax.vmap(displace_stack)(stacks, jax.random.split(key, len(stacks)))
