"""Suites of games and human-normalised scores. data/README.md credits the tables."""

import csv
import functools
from collections.abc import Iterable
from importlib import resources
from typing import NamedTuple

import numpy as np


class ReferenceScores(NamedTuple):
    random: float
    human: float

    def normalize(self, score: np.ndarray | float) -> np.ndarray:
        """Returns the human-normalised score: 0 for random play and 1 for a human."""
        return (np.asarray(score) - self.random) / (self.human - self.random)

    def denormalize(self, normalized_score: float) -> float:
        return self.random + normalized_score * (self.human - self.random)


@functools.cache
def _read_table(name: str) -> list[dict[str, str]]:
    path = resources.files("jaxdqn.studies") / "data" / name
    return list(csv.DictReader(path.read_text(encoding="utf-8").splitlines()))


def get_reference_scores(game: str) -> ReferenceScores | None:
    """Returns the random and human scores of `game`, or None if it is not in Atari-57."""
    for row in _read_table("human_random_scores.csv"):
        if row["game"] == game:
            return ReferenceScores(float(row["random"]), float(row["human"]))
    return None


def get_subset_weights() -> dict[str, dict[str, float]]:
    """Returns each game's regression weight, for "atari3", "atari5" and "atari10"."""
    weights: dict[str, dict[str, float]] = {}
    for row in _read_table("atari_subsets.csv"):
        weights.setdefault(row["subset"], {})[row["game"]] = float(row["weight"])
    return weights


def expand_suites(names: Iterable[str]) -> list[str]:
    """Replaces each suite in `names` by its games, and drops duplicates."""
    rows = _read_table("human_random_scores.csv")
    suites = {name: sorted(weights) for name, weights in get_subset_weights().items()}
    suites["atari57"] = [row["game"] for row in rows]
    suites["atari100k"] = [row["game"] for row in rows if row["in_atari_100k"] == "1"]
    return list(dict.fromkeys(game for name in names for game in suites.get(name, [name])))


def estimate_atari57_median(scores: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Predicts the Atari-57 median from a subset of games (Aitchison et al., arXiv 2210.02019).

    Args:
        scores: Human-normalised scores, [..., seeds, games].
        weights: The subset's weights, [games].

    Returns:
        The estimate in percent, [...].
    """
    percentages = 100 * np.maximum(0, scores.mean(axis=-2))
    return 10 ** (np.log10(1 + percentages) @ weights) - 1
