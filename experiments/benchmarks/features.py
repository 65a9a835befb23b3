"""Times every feature as users call it, beside its limit, and prints a table.

    python experiments/benchmarks/features.py [GROUP ...]

The games are ones that no recipe was tuned on. Run this on an idle machine with 10 GB of memory.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import jax
import limits
import numpy as np
import replay
from timing import (
    BENCHMARK_DIRECTORY,
    JAXDQN,
    measure_command_rate,
    run_command,
    time_command,
    time_function,
)

import jaxdqn
from jaxdqn.algorithms.registry import resolve_config
from jaxdqn.config.flagfiles import parse_arguments
from jaxdqn.networks.unit import build_unit
from jaxdqn.runtime.devices import get_core_count

EXPERIMENTS = BENCHMARK_DIRECTORY.parent
PONG = EXPERIMENTS / "pretrained" / "pong"
SECONDS_AT_LIMIT = 3  # The length of a timed run, were it as fast as its limit.

Rows = Iterator[tuple[str, str, str]]  # The feature, its measurement and its limit.


def parse_flags(*flags: str) -> jaxdqn.Config:
    config = jaxdqn.Config(**parse_arguments(flags).settings)
    return resolve_config(config, jax.default_backend(), get_core_count())


def time_training(scratch_directory: Path) -> Rows:
    base_flagfile = scratch_directory / "base.flags"
    base_flagfile.write_text("--game=Qbert\n--replay_capacity=1e4\n--learning_starts=0\n")
    for variant in [
        "",
        *(f"--network={name}" for name in ("small", "conv3", "conv4", "resnet")),
        "--prioritized --replay_capacity=1e6",
        "--num_envs=256",
        "--trainer=impala",
        "--trainer=pqn",
        "--trainer=impala --network=small --frame_size=42",
    ]:
        flags = [f"--flagfile={base_flagfile}", *variant.split()]
        config = parse_flags(*flags)
        limit = limits.estimate_training_limit(config)
        warm_up = config.num_envs * (6 if config.trainer == "dqn" else config.unroll_length + 1)
        period = max(warm_up, int(limit * SECONDS_AT_LIMIT / 2))
        rate = measure_command_rate(*flags, f"--log_every={period}", f"--total_steps={3 * period}")
        yield f"`{variant}`" if variant else "DQN", f"{rate:,.0f} steps/s", f"{limit:,.0f}"


def time_translation(scratch_directory: Path) -> Rows:
    flags = [f"--flagfile={EXPERIMENTS}/unit.flags", "--unit_frames=100"]
    config, workdir = parse_flags(*flags), scratch_directory / "unit"
    unit = build_unit(config)
    frame = np.zeros((1, 84, 84), np.uint8)
    flops = limits.count_flops(
        lambda params: unit.translate(params, frame, 0), unit.get_parameter_shapes()
    )
    frames_limit = limits.measure_matmul_rate() / flops
    rate = measure_command_rate(*flags, "--total_steps=200", "--log_every=50", workdir=workdir)
    # For each game's batch: two encodings and three decodings, forward and backward.
    limit = frames_limit / (2 * config.batch_size * 2.5 * 3)
    yield "`unit.flags`", f"{rate:,.1f} iterations/s", f"{limit:,.0f}"

    translator = jaxdqn.load_translator(workdir)
    for count in (1, 1024):
        frames = np.random.default_rng(0).integers(256, size=(count, 84, 84), dtype=np.uint8)
        rate = count / time_function(lambda frames=frames: translator.translate(frames))
        yield f"`translate`, {count:,} at a time", f"{rate:,.0f} frames/s", f"{frames_limit:,.0f}"

    short = ["--total_steps=6_000", "--learning_starts=500", "--log_every=1_500"]
    sources = [f"--teacher={PONG}", f"--translator={workdir}"]
    pretraining = measure_command_rate(
        f"--flagfile={EXPERIMENTS}/common/pretrain_values.flags", *short, *sources
    )
    dqn = measure_command_rate(f"--flagfile={EXPERIMENTS}/common/tennis_2m.flags", *short)
    yield (
        "`common/pretrain_values.flags`",
        f"{pretraining:,.0f} steps/s",
        f"{dqn:,.0f} for `common/tennis_2m.flags`",
    )


def time_inference(scratch_directory: Path) -> Rows:
    agent = jaxdqn.load_agent(PONG)
    start = time.perf_counter()
    result = json.loads(run_command(*JAXDQN, "evaluate", f"--workdir={PONG}", "--eval_episodes=10"))
    rate = sum(result["lengths"]) / (time.perf_counter() - start)
    limit = limits.estimate_acting_limit(agent.config, 10, 1)
    yield "`evaluate`, 10 episodes, with start-up", f"{rate:,.0f} steps/s", f"{limit:,.0f}"

    stack = np.zeros((1, 4, 84, 84), np.uint8)
    baseline_program = jax.jit(lambda x: x[:, 0, 0, 0])
    acting = time_function(lambda: agent.act(stack), 200)
    dispatch_seconds = time_function(lambda: np.asarray(baseline_program(stack)), 200)
    yield (
        "`agent.act`, one stack",
        f"{acting * 1e6:,.0f} µs",
        f"{dispatch_seconds * 1e6:,.0f} for an empty call",
    )


def time_startup(scratch_directory: Path) -> Rows:
    python = time_command(sys.executable, "-c", "")
    yield "`--help`", f"{time_command(*JAXDQN, '--help'):.2f} s", f"{python:.2f} to start Python"

    importing = time_command(
        sys.executable, "-c", "import jaxdqn.algorithms.launch, orbax.checkpoint"
    )
    limit = f"{importing:.1f} to import"
    os.environ["XDG_CACHE_HOME"] = str(scratch_directory / "cache")
    for cache in ("cold", "warm"):
        workdir, start = scratch_directory / cache, time.time()
        flags = ["--game=Qbert", "--total_steps=16", "--eval_every=0", f"--workdir={workdir}"]
        run_command(*JAXDQN, *flags)
        # A run's clock starts after the imports, but a row is stored as soon as it is measured.
        first_row = (workdir / "metrics.jsonl").stat().st_mtime - start
        yield f"To the first step, {cache} cache", f"{first_row:.1f} s", limit

    study = EXPERIMENTS / "results" / "pong"
    seconds = time_command(
        *JAXDQN, "report", f"--workdir={study}", f"--output={scratch_directory}/report"
    )
    importing = time_command(sys.executable, "-c", "import jaxdqn.studies.report")
    yield "`report` on a study", f"{seconds:.1f} s", f"{importing:.1f} to import"


def time_saving(scratch_directory: Path) -> Rows:
    measured = replay.measure_checkpointing(scratch_directory / "replay")
    limit = f"{replay.CAPACITY * 84**2 / limits.measure_copy_rate():.1f} to copy it"
    yield "Saving a replay of 1M", f"{measured.saving_s:.1f} s", limit
    yield "Resuming from it", f"{measured.resuming_s:.1f} s", limit
    yield "Peak memory over both", f"{measured.peak_bytes / 1e9:.2f} GB", "7.06 for the frames"
    small, large = map(replay.measure_insertion_microseconds, (10_000, replay.CAPACITY))
    yield "Inserting a vector step", f"{large:.0f} µs", f"{small:.0f} at a capacity of 10,000"


GROUPS = {
    "training": time_training,
    "translation": time_translation,
    "inference": time_inference,
    "startup": time_startup,
    "saving": time_saving,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("groups", nargs="*", help=", ".join(GROUPS))
    groups = [GROUPS[name] for name in parser.parse_args().groups or GROUPS]
    print(f"Matrix products: {limits.measure_matmul_rate() / 1e9:,.0f} GFLOP/s\n")
    print("| Feature | Measured | Limit |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch_directory:
        for group in groups:
            for row in group(Path(scratch_directory)):
                print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
