"""Reads and formats `metrics.jsonl`."""

import json
import os
from collections.abc import Iterable

from jaxdqn.storage import paths
from jaxdqn.storage.schema import METRICS_FILE

type Metrics = dict[str, float]


def load_metrics(workdir: str | os.PathLike[str]) -> list[Metrics]:
    """Reads the metrics of a run, which may still be training.

    Args:
        workdir: The run directory, or its gs:// URL.

    Returns:
        One dict for each row, in step order, as `pandas.DataFrame` accepts them. The list is empty
        before the first row is written. Lines that are not valid rows are skipped.
    """
    return parse_rows(paths.read_optional_bytes(paths.parse_path(workdir) / METRICS_FILE))[0]


def parse_rows(content: bytes) -> tuple[list[Metrics], int]:
    """Returns the valid rows of a `metrics.jsonl`, and the number of invalid lines."""
    lines = [line for line in content.splitlines() if line.strip()]
    rows = [row for line in lines if (row := _parse_row(line))]
    return rows, len(lines) - len(rows)


def format_rows(rows: Iterable[Metrics]) -> bytes:
    """Returns the lines of `metrics.jsonl` for `rows`."""
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def _parse_row(line: bytes) -> Metrics | None:
    try:
        row = json.loads(line)
    except ValueError:
        return None
    return row if isinstance(row, dict) and isinstance(row.get("step"), int | float) else None
