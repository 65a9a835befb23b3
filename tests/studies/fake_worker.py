"""A study worker that writes a run's files without training.

It appends each job to jobs.jsonl in $FAKE_WORKER_DIRECTORY, where a file named after a run makes
that run "raise", "die" or "hang".
"""

import json
import os
import signal
import time
from pathlib import Path

from jaxdqn.config.config import make_config
from jaxdqn.studies.worker import serve_jobs
from tests.studies.synthetic import write_run

DIRECTORY = Path(os.environ["FAKE_WORKER_DIRECTORY"])


def execute_job(job):
    config = make_config(job["settings"])
    workdir = Path(config.workdir)
    if job["kind"] == "train" and config.transfer_from.startswith("runs/"):
        assert Path(config.transfer_from, "run.json").exists()
    fault_path = DIRECTORY / workdir.name
    fault = fault_path.read_text() if fault_path.exists() else ""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with (DIRECTORY / "jobs.jsonl").open("a") as file:
            entry = {"pid": os.getpid(), "kind": job["kind"], "run": workdir.name}
            print(json.dumps(job["settings"] | entry), file=file)
        if fault == "hang":
            time.sleep(60)
    except KeyboardInterrupt:
        (DIRECTORY / "saved").touch()
        raise
    if fault == "die":
        os.kill(os.getpid(), signal.SIGKILL)
    if fault == "raise":
        raise ZeroDivisionError("a bug")
    if job["kind"] == "measure":
        return {"is_reusable": True, "seconds_per_step": 0.01}
    row = {"step": config.total_steps, "wall_s": 1, "eval/return": config.seed, "eval/length": 9}
    donor = {"donor": config.transfer_from, "game": "Breakout", "layers": ["conv1"]}
    write_run(workdir, config, [row], donor if config.transfer_from else None)
    return {"is_reusable": True}


if __name__ == "__main__":
    serve_jobs(execute_job)
