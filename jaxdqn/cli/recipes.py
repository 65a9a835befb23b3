"""The `recipes` command."""

from jaxdqn.config.config import Config
from jaxdqn.config.recipes import PRETRAINED_PREFIX, list_pretrained_models, list_recipes


def run(config: Config, given: set[str]) -> None:
    """Prints each recipe with its description, and then the pretrained models."""
    recipes = list_recipes()
    name_width = max((len(recipe.name) for recipe in recipes), default=0)
    print("Recipes, for --recipe=NAME")
    for recipe in recipes:
        print(f"  {recipe.name:<{name_width}}  {recipe.description}".rstrip())
    print("\nPretrained models, for any flag that takes an agent or a translator")
    for name in list_pretrained_models():
        print(f"  {PRETRAINED_PREFIX}{name}")
