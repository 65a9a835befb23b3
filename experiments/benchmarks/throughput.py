"""Prints the emulator's rate and jaxdqn's for each workload, as a Markdown table.

    python experiments/benchmarks/throughput.py [--peer_python=PYTHON] [WORKLOAD ...]

Rates are steady ones, after compilation and once learning has begun. On a CPU, `btr` and `pong`
run only if named. Run it on an idle machine.
"""

import argparse
import dataclasses
import tempfile
import time
from statistics import fmean

import jax
import limits
import numpy as np
from timing import BENCHMARK_DIRECTORY, measure_training_rate, run_command

import jaxdqn
from jaxdqn.inference.evaluation import run_episodes
from jaxdqn.runtime import devices

PONG_SEED = 20  # The recipe was tuned on seeds from 100 up.
PONG_TARGET = 18
SHORT_WARMUP = {"game": "Pong", "learning_starts": 500}

# Each workload's label, its flags, and its warm-up steps on a CPU and on an accelerator.
TRAINING_WORKLOADS = {
    "classic": ("Classic DQN", {"flagfile": BENCHMARK_DIRECTORY / "classic.flags"}, 1_200, 10_000),
    "defaults": ("DQN at its defaults", SHORT_WARMUP, 800, 10_000),
    "pqn": ("`--recipe=pqn`", {"recipe": "pqn"}, 8_192, 20_000),
    "impala": ("`--trainer=impala`", {"trainer": "impala"}, 1_500, 20_000),
    "btr": ("`--recipe=btr`", {"recipe": "btr"} | SHORT_WARMUP, 700, 2_000),
}
WORKLOADS = (*TRAINING_WORKLOADS, "unit", "evaluation", "pong")


def measure_unit(is_cpu: bool, seconds: float) -> tuple[str, str]:
    recipe = "unit" if is_cpu else "yang_wu/unit"
    config = jaxdqn.load_config(recipe=recipe, unit_frames=100, source_agent="", target_agent="")
    rate, _ = measure_training_rate(config, 10 if is_cpu else 100, seconds)
    return f"UNIT, `--recipe={recipe}`", f"{rate:,.1f} iterations/s"


def measure_evaluation_rate() -> float:
    agent, rng = jaxdqn.load_agent("pretrained:pong"), np.random.default_rng(0)
    config = dataclasses.replace(agent.config, eval_steps=0, eval_episodes=32)
    run_episodes(agent, dataclasses.replace(config, max_episode_steps=5), rng)  # Compiles.
    start = time.perf_counter()
    episodes = run_episodes(agent, config, rng)
    return sum(episode.length for episode in episodes) / (time.perf_counter() - start)


def measure_pong() -> str:
    with tempfile.TemporaryDirectory() as workdir:
        config = jaxdqn.load_config(recipe="pong", seed=PONG_SEED, workdir=workdir)
        start = time.perf_counter()
        jaxdqn.train(config)
        total_seconds = time.perf_counter() - start
        rows, agent = jaxdqn.load_metrics(workdir), jaxdqn.load_agent(workdir, "latest")
    # The first row includes compilation, so its steps count at the rate of the rest.
    seconds = (rows[-1]["wall_s"] - rows[0]["wall_s"]) / (1 - rows[0]["step"] / rows[-1]["step"])
    episodes = run_episodes(
        agent, dataclasses.replace(config, eval_episodes=30), np.random.default_rng(0)
    )
    score = fmean(episode.score for episode in episodes)
    outcome = "reached" if score >= PONG_TARGET else "missed"
    return f"{outcome}: {score:.1f} after {seconds:.0f} s of training, {total_seconds:.0f} s in all"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workloads", nargs="*", help=", ".join(WORKLOADS))
    parser.add_argument("--seconds", type=float, default=10, help="length of each measurement")
    parser.add_argument(
        "--peer_python", help="an interpreter that has Stable-Baselines3 and ale-py"
    )
    arguments = parser.parse_args()
    devices.configure_allocator()
    devices.enable_compilation_cache()
    is_cpu, core_count = jax.default_backend() == "cpu", devices.get_core_count()
    names = arguments.workloads or [
        name for name in WORKLOADS if not (is_cpu and name in ("btr", "pong"))
    ]
    emulator_rate = limits.measure_emulator_rate("Pong", 16 * core_count)

    def print_rate(label: str, num_envs: int, rate: float) -> None:
        print(
            f"| {label} | {num_envs} | {rate:,.0f} steps/s | {rate / emulator_rate:.0%} |",
            flush=True,
        )

    print(f"{jax.devices()[0].device_kind}, {core_count} cores, JAX {jax.__version__}\n")
    print("| Workload | Envs | Measured | Of the emulator |\n|---|---|---|---|")
    print_rate("The emulator alone", 16 * core_count, emulator_rate)
    for name in names:
        if name in TRAINING_WORKLOADS:
            label, flags, *warmup_steps = TRAINING_WORKLOADS[name]
            config = jaxdqn.load_config(**flags)
            rate, num_envs = measure_training_rate(
                config, warmup_steps[not is_cpu], arguments.seconds
            )
            print_rate(label, num_envs, rate)
        elif name == "evaluation":
            print_rate("Evaluation, 32 episodes", 32, measure_evaluation_rate())
        elif name == "unit":
            print("| {} | | {} | |".format(*measure_unit(is_cpu, arguments.seconds)), flush=True)
        else:
            print(f"| `--recipe=pong` to {PONG_TARGET} | | {measure_pong()} | |", flush=True)
    if arguments.peer_python:
        peer = [arguments.peer_python, BENCHMARK_DIRECTORY / "stable_baselines3_peer.py", "dqn"]
        for num_envs, vectorizer in ((16, "serial"), (max(4, core_count), "processes")):
            rate = float(run_command(*peer, num_envs, vectorizer, arguments.seconds))
            print_rate(f"Stable-Baselines3's classic DQN ({vectorizer})", num_envs, rate)


if __name__ == "__main__":
    main()
