"""A trained agent: loading, saving and acting."""

import dataclasses
import functools
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxdqn.config.config import Config
from jaxdqn.config.constants import FRAME_SIZE, STACK_SIZE
from jaxdqn.envs.atari import resolve_game_options
from jaxdqn.envs.preprocessing import estimate_background
from jaxdqn.errors import UserError
from jaxdqn.inference.model_io import count_inherited_steps, export_model, find_checkpoint
from jaxdqn.networks.importing import import_parameters
from jaxdqn.networks.network import Network, Params, Variables, build_network
from jaxdqn.runtime.devices import compile_for_platform


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Agent:
    """A network with its own action set and frame preprocessing.

    Its methods take uint8 [N, 4, 84, 84] stacks of standard grayscale frames, newest last.

    Attributes:
        config: The settings that it was trained with.
        step: The steps that it was trained for.
        params: The parameters, by layer.
        background: uint8 [84, 84], the game's background.
        inherited_steps: The training steps of its donor and teacher, and of theirs.
    """

    config: Config
    step: int
    params: Params
    background: jax.Array
    inherited_steps: int = 0

    def act(self, stacks: Any) -> np.ndarray:
        """Returns the greedy ALE action ids [N]."""
        return np.take(self.config.action_ids, self.scores(stacks).argmax(axis=-1))

    def scores(self, stacks: Any) -> np.ndarray:
        """Returns Q-values or policy logits [N, actions], in the order of `config.action_ids`."""
        return np.asarray(self.apply(self.params, stacks))

    def apply(self, params: Params, stacks: Any, *, return_activations: bool = False) -> Any:
        """`scores` as a pure function, which works under `jit`, `grad` and `vmap`.

        Args:
            params: A tree with the structure of `self.params`.
            stacks: uint8 [N, 4, 84, 84].
            return_activations: Whether to also return each layer's output, before its
                nonlinearity, by layer name.

        Returns:
            The scores [N, actions], or `(scores, activations)`.
        """
        stacks = stacks if isinstance(stacks, jax.Array) else np.asarray(stacks)
        if stacks.dtype != np.uint8 or stacks.shape[1:] != (STACK_SIZE, FRAME_SIZE, FRAME_SIZE):
            raise UserError(
                f"an agent takes uint8 [N, {STACK_SIZE}, {FRAME_SIZE}, {FRAME_SIZE}] stacks of "
                f"grayscale frames, not {stacks.dtype} {list(stacks.shape)}"
            )
        variables = Variables(params=params, background=self.background)
        return self._programs[return_activations](variables, stacks)

    @functools.cached_property
    def network(self) -> Network:
        return build_network(self.config)

    @functools.cached_property
    def _programs(self) -> list[Any]:
        """By `return_activations`. Looked up once, since hashing the network would slow `act`."""
        return [
            compile_for_platform("", _apply_network, self.network, flag) for flag in (False, True)
        ]

    @property
    def variables(self) -> Variables:
        return Variables(params=self.params, background=self.background)

    def __repr__(self) -> str:
        return f"Agent({self.config.game}, {self.config.network}, step {self.step})"


def _apply_network(
    network: Network, return_activations: bool, variables: Variables, stacks: jax.Array
) -> Any:
    observations = network.preprocessor.prepare(stacks, variables["background"])
    scores = network.apply(variables, observations).scores
    if return_activations:
        return scores, network.compute_activations(variables, observations)
    return scores


def make_agent(config: Config, step: int, variables: Variables) -> Agent:
    """Returns an agent on the default device, with its own copy of `variables`."""
    return Agent(config, step, **jax.tree.map(jnp.array, jax.device_get(variables)))


def load_agent(
    path: str | os.PathLike[str],
    checkpoint: str | int = "best",
    extension: str | os.PathLike[str] = "",
) -> Agent:
    """Loads the agent in a run directory or an export. Writes nothing, and runs none of its code.

    Args:
        path: The directory, or `pretrained:NAME`.
        checkpoint: For a run directory: "best", "latest" or a step.
        extension: The Python file that defines the agent's torso or head, if it is not built in.
    """
    stored, config = find_checkpoint(path, checkpoint, extension)
    if config.trainer == "unit":
        raise UserError(f"{path} holds a translator, not an agent")
    template = Variables(
        params=build_network(config).get_parameter_shapes(),
        background=jax.ShapeDtypeStruct((FRAME_SIZE, FRAME_SIZE), np.uint8),
    )
    agent = make_agent(config, stored.step, stored.read("agent", template))
    inherited_steps = count_inherited_steps(stored.notes.get("origin", {}))
    return dataclasses.replace(agent, inherited_steps=inherited_steps)


def save_agent(
    path: str | os.PathLike[str], config: Config, params: Mapping[str, Any], step: int = 0
) -> Agent:
    """Writes weights from elsewhere as an export, which can then be evaluated or be a donor.

    Args:
        path: A new directory.
        config: The game, action set, preprocessing and network that the weights were trained for.
        params: A Flax tree `{layer: {"kernel": ..., "bias": ...}}`, or a PyTorch state dict of
            NumPy arrays `{"layer.weight": ..., "layer.bias": ...}`, with jaxdqn's layer names.
        step: The steps that the weights were trained for.

    Raises:
        UserError: A layer is missing, is unexpected or has another shape.
    """
    config = resolve_game_options(config)
    imported = import_parameters(build_network(config), params)
    agent = make_agent(
        config, step, Variables(params=imported, background=estimate_background(config))
    )
    export_model(agent, Path(path).expanduser())
    return agent
