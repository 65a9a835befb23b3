"""Locates the recipes and pretrained models that ship with the package."""

import os
from pathlib import Path
from typing import NamedTuple

from jaxdqn.errors import UserError, format_suggestion

PRETRAINED_PREFIX = "pretrained:"

_PACKAGE_DIRECTORY = Path(__file__).parents[1]
# The wheel has experiments/ inside the package, and a checkout has it at the top level.
EXPERIMENTS_DIRECTORY = (
    _PACKAGE_DIRECTORY / "experiments"
    if (_PACKAGE_DIRECTORY / "experiments").is_dir()
    else _PACKAGE_DIRECTORY.parent / "experiments"
)
_RECIPE_DIRECTORIES = (_PACKAGE_DIRECTORY / "recipes", EXPERIMENTS_DIRECTORY)
_UNPACKAGED_DIRECTORIES = ("benchmarks", "results")


class Recipe(NamedTuple):
    name: str
    description: str  # The first comment line of the flagfile.
    path: Path


def find_recipe(name: str) -> Path:
    """Returns the flagfile of `--recipe=name`, where `name` is such as "dqn" or "yang_wu/pong"."""
    paths = _get_recipe_paths()
    if path := paths.get(name.lower().removesuffix(".flags").replace("-", "_")):
        return path
    hint = "; for a file, use --flagfile" if name.endswith(".flags") else ""
    hint = hint or format_suggestion(name, paths) or "; `jaxdqn recipes` lists them"
    raise UserError(f"--recipe={name}: no such recipe{hint}")


def list_recipes() -> list[Recipe]:
    """Returns every recipe, except the partial ones under a `common` directory."""
    return [
        Recipe(name, _read_description(path), path)
        for name, path in _get_recipe_paths().items()
        if "common" not in name.split("/")
    ]


def list_pretrained_models() -> list[str]:
    """Returns each NAME for which `pretrained:NAME` is an agent or a translator."""
    return sorted(path.name for path in EXPERIMENTS_DIRECTORY.glob("pretrained/*") if path.is_dir())


def resolve_model_path(text: str | os.PathLike[str]) -> str:
    """Returns the directory of `pretrained:NAME`, and any other path unchanged."""
    text = os.fspath(text)
    if not text.startswith(PRETRAINED_PREFIX):
        return text
    name, names = text.removeprefix(PRETRAINED_PREFIX).lower(), list_pretrained_models()
    if name not in names:
        raise UserError(f"{text}: no such pretrained model; give one of {', '.join(names)}")
    return str(EXPERIMENTS_DIRECTORY / "pretrained" / name)


def _get_recipe_paths() -> dict[str, Path]:
    paths: dict[str, Path] = {}
    for directory in _RECIPE_DIRECTORIES:
        for path in sorted(directory.rglob("*.flags"), key=lambda path: (path.parent, path.stem)):
            relative_path = path.relative_to(directory)
            if relative_path.parts[0] not in _UNPACKAGED_DIRECTORIES:
                paths.setdefault(relative_path.with_suffix("").as_posix(), path)
    return paths


def _read_description(path: Path) -> str:
    lines = path.read_text(encoding="utf-8").splitlines()
    return next((line.lstrip("# ") for line in lines if line.startswith("#")), "")
