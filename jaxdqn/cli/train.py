"""The `train` command."""

from jaxdqn.algorithms.launch import train
from jaxdqn.config.config import Config


def run(config: Config, given: set[str]) -> None:
    """Trains or resumes the run in `config.workdir`."""
    train(config)
