"""Imports the file named by `--extension`, and finds components in its tables."""

import contextlib
import contextvars
import functools
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import ModuleType

from jaxdqn.config import component_registry, extension_options
from jaxdqn.errors import UserError, format_suggestion

TABLES = ("TORSOS", "LOSSES", "HEADS", "OPTIMIZERS", "OPTIONS")

_pinned_sources = contextvars.ContextVar[dict[str, bytes] | None]("pinned_sources", default=None)


def find_component[Entry](
    flag: str, name: str, built_in: Mapping[str, Entry], table: str, extension: str
) -> Entry:
    """Returns the component that `--flag=name` selects.

    Args:
        flag: The option's name, such as "network".
        name: Its value in a `Config`.
        built_in: The package's components, by name.
        table: The name of the extension's dict for this option, such as "TORSOS".
        extension: The path of the extension file, or "".
    """
    entries = component_registry.get_registered_components(flag) | dict(built_in)
    if extension:
        for key, entry in getattr(import_extension(extension), table, {}).items():
            # A shadowed name would load as the built-in one wherever the file is not given.
            if key.lower() in built_in:
                raise UserError(f"--extension={extension}: {key} is built in; rename it in {table}")
            entries[key.lower()] = entry
    if isinstance(name, component_registry.ComponentName):
        if built_in.get(name, name.component) is not name.component:
            raise UserError(f"{flag}={name} has the name of a built-in one; rename the object")
        return name.component
    if name not in entries:
        raise UserError(
            f"--{flag}={name} is not one of {', '.join(dict(built_in) | entries)}; "
            "if it is defined in a Python file, give that file as --extension"
        )
    return entries[name]


def import_extension(extension: str) -> ModuleType:
    """Returns the module of the file `extension`, which is executed again after each edit."""
    sources = _pinned_sources.get()
    sources = {} if sources is None else sources
    if extension not in sources:
        sources[extension] = extension_options.read_extension_source(extension)
    return _execute_source(str(Path(extension).resolve()), sources[extension])


@contextlib.contextmanager
def pin_extensions() -> Iterator[None]:
    """Reads each extension file at most once in the block, so that an edit cannot affect a run."""
    token = _pinned_sources.set(dict(_pinned_sources.get() or {}))
    try:
        yield
    finally:
        _pinned_sources.reset(token)


@functools.cache
def _execute_source(path: str, source: bytes) -> ModuleType:
    # Not through importlib, whose bytecode cache misses an edit of equal size within one second.
    assigned_names = extension_options.find_assignments(path, source)
    module = ModuleType(f"jaxdqn_extension_{Path(path).stem}")
    module.__file__ = path
    sys.modules[module.__name__] = module  # Dataclasses, and so Flax modules, look it up here.
    exec(compile(source, path, "exec"), vars(module))
    for name in assigned_names:
        is_table = isinstance(getattr(module, name, None), Mapping)
        if name in TABLES and not is_table:
            raise UserError(f"--extension={path}: {name} must be a dict keyed by name")
        if is_table and name.isupper() and not name.startswith("_") and name not in TABLES:
            raise UserError(
                f"--extension={path}: {name} is not one of the tables {', '.join(TABLES)}"
                + (format_suggestion(name, TABLES) or f"; if it is a constant, rename it _{name}")
            )
    if getattr(module, "OPTIONS", {}) != extension_options.evaluate_options_literal(path, source):
        raise extension_options.make_literal_error(path)
    return module
