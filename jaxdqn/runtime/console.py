"""Messages on stderr."""

import sys

from tqdm import tqdm


def log_message(text: str) -> None:
    """Prints a line to stderr, above any progress bar."""
    tqdm.write(text, file=sys.stderr)
