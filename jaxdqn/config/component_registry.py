"""Torsos, losses, heads and optimizers that are passed to `Config` as Python objects."""

import functools
import re
from typing import Any

COMPONENT_FLAGS = ("network", "loss", "head", "optimizer")

# The latest object of each name, so that this process can load the agents that it trained.
_registry: dict[tuple[str, str], Any] = {}


class ComponentName(str):
    """The name under which a run stores an object. It also carries the object itself.

    Two configs with different objects of one name are therefore unequal, and each uses its own.
    """

    component: Any

    def __eq__(self, other: object) -> bool:
        if isinstance(other, ComponentName) and self.component is not other.component:
            return False
        return str.__eq__(self, other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = str.__hash__


def is_component_object(flag: str, value: Any) -> bool:
    """Returns whether `value` is a component itself, and not a name."""
    return flag in COMPONENT_FLAGS and not isinstance(value, str | int | float | None)


def register_component(flag: str, component: Any) -> ComponentName:
    """Registers `component` for `--flag`, under the name of its function or else its class."""
    name = ComponentName(re.sub(r"\W", "", _get_object_name(component)).lower())
    name.component = _registry[flag, str(name)] = component
    return name


def get_registered_components(flag: str) -> dict[str, Any]:
    """Returns the objects that this process has passed for `--flag`, by name."""
    return {name: component for (key, name), component in _registry.items() if key == flag}


def _get_object_name(component: Any) -> str:
    if isinstance(component, functools.partial):
        return _get_object_name(component.func)
    if hasattr(component, "__name__"):
        return str(component.__name__)
    # A wrapper such as `Torso(function)` is named after its function.
    fields = (
        component if isinstance(component, tuple) else getattr(component, "__dict__", {}).values()
    )
    function = next(iter(fields), None)
    return _get_object_name(function) if callable(function) else type(component).__name__
