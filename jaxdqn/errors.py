"""The exceptions that end a command without a traceback, and helpers for their messages."""

import contextlib
import difflib
from collections.abc import Iterable, Iterator

_MIN_SIMILARITY = 0.75  # difflib's ratio. Below it, matches are mostly unrelated words.


class UserError(ValueError):
    """An error in the user's input. The message is one line: the cause, then the remedy."""


class Interrupted(KeyboardInterrupt):
    """A signal stopped the run after it had saved a checkpoint."""

    def __init__(self, signal_number: int, message: str) -> None:
        super().__init__(message)
        self.exit_code = 128 + signal_number


@contextlib.contextmanager
def prefix_errors(prefix: object) -> Iterator[None]:
    """Prepends `prefix` (a flag, a file or an arm) to any `UserError` raised in the block."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{prefix}: {error}") from None


def find_closest_match(name: str, candidates: Iterable[str]) -> str:
    """Returns the candidate most similar to `name`, ignoring case, however dissimilar it is."""
    return max(candidates, key=lambda candidate: _get_similarity(name, candidate))


def format_suggestion(name: str, candidates: Iterable[str], prefix: str = "") -> str:
    """Returns "; did you mean PREFIXCANDIDATE?", or "" if no candidate is similar to `name`."""
    similar = [text for text in candidates if _get_similarity(name, text) >= _MIN_SIMILARITY]
    return f"; did you mean {prefix}{find_closest_match(name, similar)}?" if similar else ""


def _get_similarity(name: str, candidate: str) -> float:
    return difflib.SequenceMatcher(a=candidate.lower(), b=name.lower()).ratio()
