"""The `export` command."""

from pathlib import Path

from jaxdqn.cli.agent_loading import load_command_agent
from jaxdqn.cli.translator_loading import has_translator, load_command_translator
from jaxdqn.config.config import Config
from jaxdqn.errors import UserError
from jaxdqn.inference.model_io import export_model
from jaxdqn.runtime.console import log_message


def run(config: Config, given: set[str]) -> None:
    """Writes the agent or translator in `config.workdir` to the directory `config.output`."""
    if not config.output:
        raise UserError("export requires --output, a new directory")
    model = (
        load_command_translator(config)
        if has_translator(config)
        else load_command_agent(config, given)[0]
    )
    export_model(model, Path(config.output))
    log_message(
        f"Wrote {config.output}: {model}. --checkpoint={config.checkpoint} is step {model.step}."
    )
