"""A worker process, which executes one job after another to reuse imports and compiled programs.

Each line of stdin is a JSON job, and each line of stdout the reply to one. The end of stdin means
that the study has stopped or died: the worker then saves its run and exits.
"""

import contextlib
import ctypes
import gc
import json
import os
import platform
import queue
import shutil
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil
from tqdm import tqdm

from jaxdqn.config.config import make_config
from jaxdqn.errors import UserError
from jaxdqn.storage.paths import get_temporary_name

INTERRUPTED = "interrupted"
# A worker that retains more than this after a job is replaced, so that the next run has its memory.
_MAX_RETAINED_BYTES = 1e9

# "kind", "settings", "log_path" and, for training, "lock_path" and an optional "original_path".
type Job = dict[str, Any]


def serve_jobs(execute_job: Callable[[Job], dict[str, Any]]) -> None:
    """Replies to each job with the result of `execute_job`, or with an "error"."""
    jobs: queue.SimpleQueue[str] = queue.SimpleQueue()
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "w")

    def read_jobs() -> None:
        for line in sys.stdin:
            jobs.put(line)
        jobs.put("")
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=read_jobs, daemon=True).start()
    with contextlib.suppress(BrokenPipeError, KeyboardInterrupt):
        for job in map(json.loads, iter(jobs.get, "")):
            with Path(job["log_path"]).open("a") as log:
                for stream in (sys.stdout, sys.stderr):
                    os.dup2(log.fileno(), stream.fileno())
            reply = _catch_errors(execute_job, job)
            sys.stdout.flush()
            print(json.dumps(reply), file=replies, flush=True)
    os._exit(0)  # The interpreter cannot shut down cleanly while a thread reads stdin.


def _catch_errors(execute_job: Callable[[Job], dict[str, Any]], job: Job) -> dict[str, Any]:
    try:
        return execute_job(job)
    except KeyboardInterrupt:
        return {"error": INTERRUPTED}
    except (UserError, OSError) as error:
        print("jaxdqn:", error, file=sys.stderr)
        return {"error": f"failed: {error}"}
    except Exception as error:
        traceback.print_exc()
        return {"error": f"failed: {type(error).__name__}: {error}"}


def _copy_run(original: Path, workdir: Path) -> None:
    """Copies the run in `original` to `workdir` atomically, unless `workdir` exists."""
    if not workdir.exists():
        temporary_directory = workdir.with_name(get_temporary_name(workdir.name))
        shutil.rmtree(temporary_directory, ignore_errors=True)
        shutil.copytree(original, temporary_directory).rename(workdir)


def _release_memory() -> None:
    """Returns the last job's memory to the system, so that the next run's memory check sees it."""
    gc.collect()
    if platform.libc_ver()[0] == "glibc":  # `configure_allocator` has disabled automatic trimming.
        ctypes.CDLL(None).malloc_trim(0)


class _Executor:
    """Executes jobs. It imports JAX only once the first job's log receives the output."""

    def __init__(self) -> None:
        self._baseline_bytes = 0

    def execute_job(self, job: Job) -> dict[str, Any]:
        import absl.logging
        import jax

        from jaxdqn.algorithms.launch import train
        from jaxdqn.storage.locks import hold_lock
        from jaxdqn.studies.throughput import measure_seconds_per_step

        absl.logging.set_verbosity(absl.logging.FATAL)
        config, reply = make_config(job["settings"]), dict[str, Any]()
        if job["kind"] == "measure":
            reply["seconds_per_step"] = measure_seconds_per_step(config)
        else:
            # Another task of an array job may be training this stage. This call then ends at once.
            with hold_lock(Path(job["lock_path"])):
                if "original_path" in job:
                    _copy_run(Path(job["original_path"]), Path(config.workdir))
                train(config)
        _release_memory()
        resident_bytes = psutil.Process().memory_info().rss
        self._baseline_bytes = self._baseline_bytes or resident_bytes
        array_bytes = sum(array.nbytes for array in jax.live_arrays())
        retained_bytes = max(array_bytes, resident_bytes - self._baseline_bytes)
        return reply | {"is_reusable": retained_bytes < _MAX_RETAINED_BYTES}


if __name__ == "__main__":
    tqdm.set_lock(threading.RLock())  # Its default is a semaphore, which a signal would leak.
    serve_jobs(_Executor().execute_job)
