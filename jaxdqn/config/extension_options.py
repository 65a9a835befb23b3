"""The flags that an extension file declares in its `OPTIONS` dict.

The dict is read from the file's syntax tree. So parsing flags runs none of the file's code, and
cannot initialize JAX before the backend and the hosts are configured.
"""

import ast
import re
import sys
from pathlib import Path
from typing import Any, NamedTuple

from jaxdqn.config import parsers
from jaxdqn.errors import UserError

_PARSERS_BY_TYPE = {
    bool: parsers.parse_bool,
    int: parsers.make_int_parser(-(2**53), 2**53),
    float: parsers.make_float_parser(-sys.float_info.max, sys.float_info.max),
    str: str,
}


class ExtensionOption(NamedTuple):
    default: bool | int | float | str
    help: str = ""

    def parse(self, text: str) -> Any:
        """Converts the flag's text to the type of the default."""
        return _PARSERS_BY_TYPE[type(self.default)](text)  # type: ignore[operator]


def read_extension_source(extension: str) -> bytes:
    """Returns the content of the file `--extension=extension`."""
    path = Path(extension)
    if path.suffix != ".py" or not path.is_file():
        raise UserError(f"--extension={extension} is not a Python file; give a .py file's path")
    return path.read_bytes()


def find_assignments(extension: str, source: bytes) -> dict[str, ast.expr]:
    """Returns the expression assigned to each name at the top level of an extension's source."""
    try:
        statements = ast.parse(source, extension).body
    except SyntaxError as error:
        raise UserError(f"--extension={extension}, line {error.lineno}: {error.msg}") from None
    return {
        target.id: statement.value
        for statement in statements
        if isinstance(statement, ast.Assign | ast.AnnAssign) and statement.value
        for target in (
            statement.targets if isinstance(statement, ast.Assign) else [statement.target]
        )
        if isinstance(target, ast.Name)
    }


def evaluate_options_literal(extension: str, source: bytes) -> dict[Any, Any]:
    """Returns the `OPTIONS` dict of an extension's source, or {} if it has none."""
    expression = find_assignments(extension, source).get("OPTIONS")
    try:
        table = ast.literal_eval(expression) if expression else {}
    except (ValueError, TypeError):
        table = None
    if not isinstance(table, dict):
        raise make_literal_error(extension)
    return table


def make_literal_error(extension: str) -> UserError:
    return UserError(
        f"--extension={extension}: OPTIONS must be assigned once, as a dict of literals "
        'such as {"width": 64, "scale": (0.5, "Help text.")}'
    )


def read_extension_options(extension: str) -> dict[str, ExtensionOption]:
    """Returns the options that the file `extension` declares, by name, or {} for ""."""
    if not extension:
        return {}
    options = {}
    for name, entry in evaluate_options_literal(
        extension, read_extension_source(extension)
    ).items():
        default, help = entry if isinstance(entry, tuple) and len(entry) == 2 else (entry, "")
        if not (isinstance(name, str) and re.fullmatch(r"[a-z][a-z0-9_]*", name)):
            raise UserError(
                f"--extension={extension}: the option name {name!r} is not a lower-case identifier"
            )
        if type(default) not in _PARSERS_BY_TYPE or not isinstance(help, str):
            raise UserError(
                f"--extension={extension}: OPTIONS[{name!r}] must be a bool, int, float or str, "
                "or a tuple of one and its help text"
            )
        options[name] = ExtensionOption(default, help)
    return options
