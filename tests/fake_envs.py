"""A small MDP behind `AtariEnv`'s interface, and a recorder for the real emulator."""

import contextlib
import types

import numpy as np

from jaxdqn.envs.atari import AtariEnv, TimeStep
from jaxdqn.networks.torsos import Torso

END = 3  # The cell that stands for any episode's last frame.
FRAMES = np.repeat(64 * np.eye(4, dtype=np.uint8), [20, 20, 20, 24], axis=1)[..., None].repeat(
    84, 2
)
# The network inputs of the three cells.
OBSERVATIONS = FRAMES[:END, None, ::2, ::2].repeat(4, axis=1)


def get_cell_features(pixels, conv):
    return pixels[:, :, 0, -1] / 3


CORRIDOR = {
    "network": Torso(get_cell_features, hidden_units=32),
    "action_set": "NOOP,FIRE",
    "discount": 0.8,
    "num_envs": 4,
    "precision": "float32",
}
OPTIMAL_Q_VALUES = [[0.2, 0.64], [0.2, 0.8], [0.2, 1.0]]


class CorridorEnv(contextlib.AbstractContextManager):
    """Three cells. Action 0 ends the episode with 0.2, and action 1 moves to the next cell.

    Leaving the last cell earns each of `final_rewards` in turn.
    """

    final_rewards = (1.0,)

    def __init__(self, config, num_envs, rng):
        self.num_envs, self._final_count = num_envs, 0
        self._cells, self._rewards = np.zeros(num_envs, int), np.zeros(num_envs, np.float32)

    def send(self, actions, envs=None):
        is_reset = self._cells == END
        is_final = (self._cells == END - 1) & (actions == 1)
        final = is_final * np.take(
            self.final_rewards, self._final_count + is_final.cumsum(), mode="wrap"
        )
        self._final_count += is_final.sum()
        self._rewards = np.float32(np.where(actions, final, 0.2) * ~is_reset)
        self._cells = np.where(is_reset, 0, np.where(actions, self._cells + 1, END))

    def receive(self):
        is_last = self._cells == END
        return TimeStep(
            FRAMES[self._cells, None], self._rewards, is_last, is_last, {}, self._rewards
        )

    def __exit__(self, *error):
        pass


def record_envs(monkeypatch, module_name):
    """Records the actions and time steps of the module's `AtariEnv`, with EnvPool's own stacks."""
    recording = types.SimpleNamespace(timesteps=[], actions=[])

    class RecordingEnv(AtariEnv):
        def __init__(self, *arguments):
            super().__init__(*arguments, stack=4)

        def receive(self):
            recording.timesteps.append(super().receive())
            return recording.timesteps[-1]

        def send(self, actions, envs=None):
            recording.actions.append(actions)
            super().send(actions, envs)

    monkeypatch.setattr(f"{module_name}.AtariEnv", RecordingEnv)
    return recording
