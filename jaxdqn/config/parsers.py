"""Parsers from a flag's text to a validated value, and the inverse, `format_value`.

A parser raises `UserError` with the accepted values. Its caller prepends the flag's name.
"""

import itertools
import json
import math
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from jaxdqn.config.recipes import PRETRAINED_PREFIX
from jaxdqn.errors import UserError

# A constant, or (step, value) breakpoints, interpolated linearly and constant beyond the ends.
type Schedule = float | tuple[tuple[int, float], ...]

# Steps are counted in int32 on the device.
MAX_STEPS = 2_000_000_000
MAX_SEEDS = 1000


def format_value(value: Any) -> str:
    """Returns the flag text that parses to `value`."""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, Mapping):
        return json.dumps(dict(value), sort_keys=True, default=str)
    if isinstance(value, tuple | list) and len(value) == 1 and isinstance(value[0], int):
        return f"{value[0]},"  # A list of one seed, which must not read as a count.
    if isinstance(value, tuple | list):
        return ",".join(
            ":".join(map(str, item)) if isinstance(item, tuple | list) else str(item)
            for item in value
        )
    return "" if value is None else str(value)


def _parse_number(text: str) -> float:
    """Returns NaN for invalid text, which then fails any range check."""
    try:
        return float(text)
    except ValueError:
        return math.nan


def make_float_parser(low: float, high: float) -> Callable[[str], float]:
    """Returns a parser of a number in [low, high]."""

    def parse(text: str) -> float:
        if not low <= (value := _parse_number(text)) <= high:
            raise UserError(f"give a number from {low:g} to {high:g}")
        return value

    return parse


def make_int_parser(low: int, high: int = MAX_STEPS) -> Callable[[str], int]:
    """Returns a parser of an integer in [low, high], which may be written 1e6 or 1_000_000."""

    def parse(text: str) -> int:
        if not (low <= (value := _parse_number(text)) <= high and value.is_integer()):
            raise UserError(f"give an integer from {low} to {high}")
        return int(value)

    return parse


def make_range_parser(limit: int) -> Callable[[str], tuple[int, int]]:
    """Returns a parser of FROM,TO, where 0 <= FROM < TO <= limit."""

    def parse(text: str) -> tuple[int, int]:
        bounds = [_parse_number(word) for word in text.replace(",", " ").split()]
        if not (
            len(bounds) == 2
            and 0 <= bounds[0] < bounds[1] <= limit
            and all(map(float.is_integer, bounds))
        ):
            raise UserError(f"give FROM,TO: two increasing integers from 0 to {limit}")
        return int(bounds[0]), int(bounds[1])

    return parse


def make_schedule_parser(low: float, high: float) -> Callable[[str], Schedule]:
    """Returns a parser of a `Schedule` whose values are in [low, high]."""
    parse_value, parse_step = make_float_parser(low, high), make_int_parser(0)

    def parse(text: str) -> Schedule:
        if ":" not in text:
            return parse_value(text)
        pairs = [pair.partition(":") for pair in text.split(",")]
        try:
            breakpoints = tuple((parse_step(step), parse_value(value)) for step, _, value in pairs)
        except UserError:
            raise UserError(
                f"give STEP:VALUE,STEP:VALUE,... with values from {low:g} to {high:g}"
            ) from None
        if any(before[0] >= after[0] for before, after in itertools.pairwise(breakpoints)):
            raise UserError("list the steps in increasing order")
        return breakpoints

    return parse


def get_breakpoints(value: Schedule) -> tuple[list[int], list[float]]:
    """Returns a schedule's steps and values, as `interp` takes them."""
    pairs = value if isinstance(value, tuple) else ((0, value),)
    return [step for step, _ in pairs], [level for _, level in pairs]


def make_choice_parser(*choices: Any) -> Callable[[str], Any]:
    """Returns a case-insensitive parser of one of `choices`."""
    by_text = {str(choice): choice for choice in choices}

    def parse(text: str) -> Any:
        if text.lower() not in by_text:
            raise UserError(f"give one of {', '.join(by_text)}")
        return by_text[text.lower()]

    return parse


def parse_bool(text: str) -> bool:
    if text.lower() not in ("true", "yes", "on", "1", "false", "no", "off", "0"):
        raise UserError("give true or false")
    return text.lower() in ("true", "yes", "on", "1")


def parse_sticky_probability(text: str) -> float:
    """Parses a probability, or a boolean, where true is the 0.25 of Machado et al. (2018)."""
    return 0.25 * parse_bool(text) if text.isalpha() else make_float_parser(0, 0.99)(text)


def parse_name(text: str) -> str:
    if not re.fullmatch(r"[\w.-]+", text):
        raise UserError("give a name of letters, digits and underscores")
    return text.lower()


def parse_names(text: str) -> tuple[str, ...]:
    return tuple(parse_name(word) for word in text.replace(",", " ").split() or [""])


def parse_seeds(text: str) -> tuple[int, ...]:
    """Parses a count of seeds from 0, or a list of seeds, which must have a comma."""
    if "," not in text:
        return tuple(range(make_int_parser(1, MAX_SEEDS)(text)))
    seeds = tuple(make_int_parser(0)(word) for word in text.split(",") if word.strip())
    if not 0 < len(set(seeds)) == len(seeds) <= MAX_SEEDS:
        raise UserError(f"give from 1 to {MAX_SEEDS} different seeds")
    return seeds


def parse_freeze_steps(text: str) -> int:
    try:
        return MAX_STEPS if text.lower() == "forever" else make_int_parser(0)(text)
    except UserError:
        raise UserError("give a number of steps, or forever") from None


def make_optional_parser(parse: Callable[[str], Any]) -> Callable[[str], Any]:
    """Returns a parser like `parse` that maps empty text to None."""
    return lambda text: parse(text) if text else None


def parse_local_path(text: str) -> str:
    if text.startswith("--") or not text.isprintable():
        raise UserError("give a path")
    if "://" in text:
        raise UserError("give a path on this machine")
    try:
        return str(Path(text).expanduser()) if text else ""
    except RuntimeError:
        raise UserError("no such home directory; give the full path") from None


def is_bucket_path(path: object) -> bool:
    return str(path).startswith("gs://")


def parse_directory(text: str) -> str:
    """Parses a local path, `pretrained:NAME` or a gs:// URL."""
    if re.fullmatch(r"gs://[\w.-]+(/[\w.=+-]+)+/?", text):
        return text.removesuffix("/")
    if "://" in text:
        raise UserError("give a path on this machine, or gs://BUCKET/DIRECTORY")
    return parse_local_path(text)


def parse_workdir(text: str) -> str:
    """Parses a directory that may be written to."""
    if text.startswith(PRETRAINED_PREFIX):
        raise UserError(
            f"a pretrained model is read-only; to train from it, use --transfer_from={text}"
        )
    return parse_directory(text)


def parse_json_object(text: str) -> str:
    """Returns the canonical text of a flat JSON object, or "" if it is empty."""
    try:
        values = json.loads(text or "{}")
    except ValueError:
        values = None
    if not isinstance(values, dict) or not all(
        isinstance(value, int | float | str) for value in values.values()
    ):
        raise UserError('give a JSON object such as {"width": 64}')
    return format_value(values) if values else ""


def parse_address(text: str) -> str:
    if text.lower() in ("", "auto"):
        return text.lower()
    if not (match := re.fullmatch(r"[\w.-]+:([0-9]{1,5})", text)) or not 0 < int(match[1]) < 2**16:
        raise UserError("give HOST:PORT or auto")
    return text


def parse_checkpoint(text: str) -> str:
    if text.lower() in ("best", "latest"):
        return text.lower()
    try:
        return str(make_int_parser(0)(text))
    except UserError:
        raise UserError("give best, latest or a step") from None
