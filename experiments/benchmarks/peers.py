"""Times jaxdqn and Stable-Baselines3 in turn on the same work, and prints a table.

    python experiments/benchmarks/peers.py

The peer is installed once, in an environment of its own. It is first tried with several numbers
of envs, and the rounds use its fastest. Run this on an idle machine.
"""

import argparse
import statistics
import sys
from pathlib import Path
from typing import NamedTuple

from timing import BENCHMARK_DIRECTORY, measure_command_rate, run_command

PEER_PACKAGES = ["stable-baselines3>=2.9,<3", "ale-py", "opencv-python-headless"]


class Workload(NamedTuple):
    flagfile: str
    peer: str
    peer_vectorizations: list[tuple[int, str]]  # The number of envs, and how they are stepped.


WORKLOADS = {
    "dqn": Workload(
        "classic.flags", "dqn", [(1, "serial"), (16, "serial"), (64, "serial"), (4, "processes")]
    ),
    "impala": Workload(
        "impala.flags", "a2c", [(8, "serial"), (16, "serial"), (32, "serial"), (8, "processes")]
    ),
}


def install_peer(directory: Path) -> Path:
    python = directory / "bin" / "python"
    if not python.exists():
        run_command(sys.executable, "-m", "venv", directory)
    run_command(python, "-m", "pip", "install", *PEER_PACKAGES)
    return python


def time_peer(
    python: Path, algorithm: str, vectorization: tuple[int, str], seconds: float
) -> float:
    return float(
        run_command(
            python,
            BENCHMARK_DIRECTORY / "stable_baselines3_peer.py",
            algorithm,
            *vectorization,
            seconds,
        )
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--peer_venv", type=Path, default=Path(".venv-peer"))
    arguments = parser.parse_args()
    python = install_peer(arguments.peer_venv)

    print("| Workload | jaxdqn steps/s | Peer | Peer steps/s | Ratio in each round |")
    print("|---|---|---|---|---|")
    for name in arguments.workloads:
        flagfile, peer, vectorizations = WORKLOADS[name]
        trials = {
            vectorization: time_peer(python, peer, vectorization, 5)
            for vectorization in vectorizations
        }
        print(
            peer,
            {vectorization: round(rate) for vectorization, rate in trials.items()},
            file=sys.stderr,
        )
        best = max(trials, key=trials.__getitem__)
        rounds = [
            (
                measure_command_rate(f"--flagfile={BENCHMARK_DIRECTORY / flagfile}"),
                time_peer(python, peer, best, 12),
            )
            for _ in range(arguments.rounds)
        ]
        own_rate, peer_rate = (statistics.median(rates) for rates in zip(*rounds, strict=True))
        ratios = ", ".join(f"{a / b:.2f}" for a, b in rounds)
        label = f"{peer.upper()}, {best[0]} envs ({best[1]})"
        print(
            f"| `{flagfile}` | {own_rate:,.0f} | {label} | {peer_rate:,.0f} | {ratios} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
