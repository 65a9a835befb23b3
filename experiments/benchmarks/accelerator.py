"""Checks and times a GPU or a TPU. From the checkout, with the `dev` extra installed:

    python experiments/benchmarks/accelerator.py [CHECK ...]

`study` and `paper` write under runs/, and resume there.
"""

import argparse
import subprocess
import sys

from timing import BENCHMARK_DIRECTORY, JAXDQN

THROUGHPUT = (sys.executable, BENCHMARK_DIRECTORY / "throughput.py")
PYTEST = (sys.executable, "-m", "pytest", "-q")
CHECKS = {
    "tests": PYTEST,
    "far_rows": (*PYTEST, "-k", "beyond_int32_index"),
    "rates": (*THROUGHPUT, "classic", "defaults", "pqn", "impala", "btr", "unit", "evaluation"),
    "pong": (*THROUGHPUT, "pong"),
    "study": (
        *JAXDQN,
        "study",
        "--games=atari3",
        "--recipe=fast",
        "--total_steps=1e5",
        "--seeds=2",
    ),
    "paper": (*JAXDQN, "--recipe=yang_wu/pong"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("checks", nargs="*", help=", ".join(CHECKS))
    for name in parser.parse_args().checks or CHECKS:
        subprocess.run(CHECKS[name], check=True)


if __name__ == "__main__":
    main()
