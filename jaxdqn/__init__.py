"""Fast Atari agents in JAX, and transfer between games."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jaxdqn.algorithms.launch import train
    from jaxdqn.config.config import Config
    from jaxdqn.config.flagfiles import load_config
    from jaxdqn.errors import Interrupted, UserError
    from jaxdqn.inference.agent import Agent, load_agent, save_agent
    from jaxdqn.inference.translator import Translator, load_translator
    from jaxdqn.storage.metrics import load_metrics
    from jaxdqn.training.callbacks import Callback

__version__ = "0.2.0"
__all__ = [
    "Agent",
    "Callback",
    "Config",
    "Interrupted",
    "Translator",
    "UserError",
    "load_agent",
    "load_config",
    "load_metrics",
    "load_translator",
    "save_agent",
    "train",
]

# Imported on first use, so that `--help` and flag errors do not wait for JAX.
_MODULES_BY_NAME = {
    "Agent": "jaxdqn.inference.agent",
    "Callback": "jaxdqn.training.callbacks",
    "Config": "jaxdqn.config.config",
    "Interrupted": "jaxdqn.errors",
    "Translator": "jaxdqn.inference.translator",
    "UserError": "jaxdqn.errors",
    "load_agent": "jaxdqn.inference.agent",
    "load_config": "jaxdqn.config.flagfiles",
    "load_metrics": "jaxdqn.storage.metrics",
    "load_translator": "jaxdqn.inference.translator",
    "save_agent": "jaxdqn.inference.agent",
    "train": "jaxdqn.algorithms.launch",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES_BY_NAME:
        raise AttributeError(f"module 'jaxdqn' has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULES_BY_NAME[name]), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
