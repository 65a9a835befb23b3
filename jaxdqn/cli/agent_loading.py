"""Loads the agent of `evaluate`, `play` and `export`, and resolves the game options for it."""

import dataclasses

from jaxdqn.config.config import Config
from jaxdqn.config.option_spec import get_options
from jaxdqn.config.options.game import GameOptions
from jaxdqn.config.options.network import NetworkOptions, PreprocessingOptions
from jaxdqn.errors import UserError
from jaxdqn.inference.agent import Agent, load_agent
from jaxdqn.runtime import devices

# These define the agent. A flagfile may repeat them, but cannot change them.
_AGENT_FLAGS = (
    "trainer",
    "action_set",
    *get_options(NetworkOptions),
    *get_options(PreprocessingOptions),
)
# These do not carry over when the agent plays another game.
_GAME_SPECIFIC_FLAGS = ("mode", "difficulty", "max_screen_rows", "action_encoding")


def load_command_agent(config: Config, given: set[str]) -> tuple[Agent, Config]:
    """Loads the agent in `config.workdir`.

    Args:
        config: The command's settings.
        given: The names of the options that the user set.

    Returns:
        The agent, and `config` with the agent's game options, except those that are in `given`
        and that evaluation may override.
    """
    devices.find_devices(config)
    agent = load_agent(config.workdir, config.checkpoint, config.extension)
    requested, stored = config.to_settings(), agent.config.to_settings()
    for name in _AGENT_FLAGS:
        if name in given and requested[name] != stored[name]:
            raise UserError(
                f"--{name}={requested[name]}: the agent in {config.workdir} has {stored[name]}; "
                "remove the flag"
            )
    game_settings = {
        name: getattr(agent.config, name)
        for name, option in get_options(GameOptions).items()
        if name not in given
        or "evaluate" not in option.commands
        or (option.automatic and not getattr(config, name))
    }
    if game_settings.get("game", config.game) != agent.config.game:
        game_settings = {
            name: x for name, x in game_settings.items() if name not in _GAME_SPECIFIC_FLAGS
        }
    return agent, dataclasses.replace(config, **game_settings)
