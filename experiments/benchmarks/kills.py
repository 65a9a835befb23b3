"""Kills a run of pong.flags at random moments, resumes it each time, and scores the result.

python experiments/benchmarks/kills.py WORKDIR SEED
"""

import json
import random
import subprocess
import sys
import time
from pathlib import Path

from timing import BENCHMARK_DIRECTORY, JAXDQN, run_command

from jaxdqn import Config
from jaxdqn.config.flagfiles import read_flagfile
from jaxdqn.storage.metrics import load_metrics

KILL_COUNT = 20
FLAGFILE = BENCHMARK_DIRECTORY.parent / "pong.flags"


def main(workdir: Path, seed: int) -> None:
    command = [*JAXDQN, f"--flagfile={FLAGFILE}", f"--workdir={workdir}", f"--seed={seed}"]
    command += ["--checkpoint_every=4_000", "--log_every=2_000"]
    rng = random.Random(seed)
    total_steps = Config(**read_flagfile(FLAGFILE)).total_steps
    for step in sorted(rng.sample(range(total_steps - 10_000), KILL_COUNT)):
        with subprocess.Popen(command) as process:
            while not any(row["step"] >= step for row in load_metrics(workdir)):
                if process.poll() is not None:
                    sys.exit(f"the run ended by itself, with code {process.returncode}")
                time.sleep(0.2)
            # Saves follow rows, so short waits often land in one.
            time.sleep(rng.expovariate(1 / 2))
            process.kill()
        uncommitted = [x for x in workdir.glob("checkpoints/*") if not (x / "jaxdqn.json").exists()]
        print(f"Killed after step {step:,}{', during a save' * bool(uncommitted)}", flush=True)
    subprocess.run(command, check=True)

    steps = [row["step"] for row in load_metrics(workdir)]
    print(f"Rows in order, none twice: {steps == sorted(set(steps))}")
    result = run_command(*JAXDQN, "evaluate", f"--workdir={workdir}", "--eval_episodes=30")
    print(f"Mean of 30 episodes: {json.loads(result)['mean']:.1f}")


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
