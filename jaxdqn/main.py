"""The command line's entry point. It reports each expected error as one line."""

import re
import sys
from collections.abc import Sequence

import absl.logging

from jaxdqn.cli import commands
from jaxdqn.errors import Interrupted, UserError

# XLA has no exception class for a failed allocation, and its status code varies with the backend.
_OUT_OF_MEMORY = re.compile(r"RESOURCE_EXHAUSTED|Out of memory")


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command in `argv` (default: the process's arguments), and returns its exit code."""
    # Orbax logs a traceback, through absl, for each error that it then raises.
    absl.logging.set_verbosity(absl.logging.FATAL)
    sys.unraisablehook = _ignore_closed_event_loop
    try:
        commands.dispatch_command(sys.argv[1:] if argv is None else argv)
    except UserError as error:
        return _report_error(str(error), 2)
    except OSError as error:
        message = f"{error.filename}: {error.strerror}" if error.filename else str(error)
        return _report_error(message, 1)
    except Interrupted as error:
        return _report_error(str(error), error.exit_code)
    except KeyboardInterrupt:
        return _report_error("interrupted", 130)
    except (MemoryError, RuntimeError, ValueError) as error:
        if not (isinstance(error, MemoryError) or _OUT_OF_MEMORY.search(str(error))):
            raise
        detail = str(error).partition("\n")[0] or type(error).__name__
        return _report_error(
            f"out of memory ({detail}); reduce --batch_size, --num_envs or --replay_capacity", 2
        )
    return 0


def _ignore_closed_event_loop(unraisable: "sys.UnraisableHookArgs") -> None:
    """When one of Orbax's writes fails, it closes the event loop that the others report to."""
    if str(unraisable.exc_value) != "Event loop is closed":
        sys.__unraisablehook__(unraisable)


def _report_error(message: str, exit_code: int) -> int:
    print("jaxdqn:", *message.splitlines(), file=sys.stderr)
    return exit_code


if __name__ == "__main__":
    sys.exit(main())
