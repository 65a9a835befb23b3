"""The entry point of `python -m jaxdqn`."""

import sys

from jaxdqn.main import main

if __name__ == "__main__":
    sys.exit(main())
