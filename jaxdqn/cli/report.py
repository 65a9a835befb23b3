"""The `report` command."""

from pathlib import Path

from jaxdqn.config.config import Config
from jaxdqn.runtime.console import log_message
from jaxdqn.studies.collection import collect_runs
from jaxdqn.studies.report import PAGE_FILE, write_report


def run(config: Config, given: set[str]) -> None:
    """Writes the report of `config.workdir`, and prints its findings."""
    workdir = Path(config.workdir)
    output_directory = Path(config.output or workdir)
    collection = collect_runs(workdir, config.score, config.baseline)
    for finding in write_report(collection, output_directory, config.wall_time):
        print(finding)
    log_message(f"Wrote {output_directory / PAGE_FILE}")
