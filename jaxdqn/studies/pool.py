"""Starts, feeds and stops a study's worker processes."""

import collections
import contextlib
import json
import os
import signal
import subprocess
import sys
from collections.abc import Hashable
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any, NamedTuple, Self

import psutil

from jaxdqn.studies.worker import Job

WORKER_COMMAND = [sys.executable, "-P", "-m", "jaxdqn.studies.worker"]


class WorkerResources(NamedTuple):
    cores: list[int]
    environment: dict[str, str]  # All environment variables of the worker.
    gpu_ids: str = ""


class WorkerPool[Key: Hashable]:
    """A process for each `WorkerResources`, started on demand and replaced after a failure."""

    def __init__(self, resources: list[WorkerResources], directory: Path) -> None:
        """Creates the pool. The paths in jobs are relative to `directory`."""
        self._resources, self._directory = resources, directory
        self._processes: dict[int, subprocess.Popen[str]] = {}
        self._jobs: dict[int, tuple[Key, Job]] = {}

    @property
    def active_keys(self) -> list[Key]:
        return [key for key, _ in self._jobs.values()]

    @property
    def has_idle_worker(self) -> bool:
        return len(self._jobs) < len(self._resources)

    def submit_job(self, key: Key, job: Job) -> None:
        """Sends `job` to an idle worker on the GPU with the fewest jobs."""
        loads = collections.Counter(self._resources[index].gpu_ids for index in self._jobs)
        idle_indices = [index for index in range(len(self._resources)) if index not in self._jobs]
        index = min(idle_indices, key=lambda index: loads[self._resources[index].gpu_ids])
        if index not in self._processes or self._processes[index].poll() is not None:
            self._processes[index] = self._start_process(self._resources[index])
        self._jobs[index] = key, job
        with contextlib.suppress(BrokenPipeError):  # `collect_replies` reports the worker's death.
            print(json.dumps(job), file=self._processes[index].stdin, flush=True)

    def collect_replies(self, timeout_seconds: float) -> dict[Key, dict[str, Any]]:
        """Waits for jobs to end, and returns their replies. A dead worker's has an "error"."""
        indices: dict[Any, int] = {self._processes[index].stdout: index for index in self._jobs}
        streams: list[Any] = wait(list(indices), timeout_seconds)
        replies = {}
        for stream in streams:
            key, job = self._jobs.pop(index := indices[stream])
            line = stream.readline()
            replies[key] = json.loads(line) if line else self._describe_death(index, job)
            if not replies[key].get("is_reusable"):
                self._stop_process(index)
        return replies

    def request_stop(self) -> None:
        """Makes every worker save its run and exit."""
        for process in self._processes.values():
            _close_stdin(process)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.request_stop()
        for index in list(self._processes):
            self._stop_process(index)

    def _start_process(self, resources: WorkerResources) -> subprocess.Popen[str]:
        # The worker starts in another directory, and must import this same jaxdqn.
        search_paths = [
            str(Path(__file__).parents[2]),
            *os.environ.get("PYTHONPATH", "").split(os.pathsep),
        ]
        python_path = os.pathsep.join(str(Path(path).resolve()) for path in search_paths if path)
        process = subprocess.Popen(
            WORKER_COMMAND,
            cwd=self._directory,
            env=resources.environment | {"PYTHONPATH": python_path},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        if psutil.LINUX:
            with contextlib.suppress(psutil.NoSuchProcess):
                psutil.Process(process.pid).cpu_affinity(resources.cores)
        return process

    def _stop_process(self, index: int) -> None:
        with self._processes.pop(index) as process:
            _close_stdin(process)

    def _describe_death(self, index: int, job: Job) -> dict[str, Any]:
        code, log_path = self._processes[index].wait(), self._directory / job["log_path"]
        if code < 0:
            return {"error": f"failed: signal {-code} ({signal.strsignal(-code)})"}
        text = log_path.read_text(errors="replace") if log_path.exists() else ""
        return {"error": f"failed with exit code {code}: {''.join(text.splitlines()[-1:])}"}


def _close_stdin(process: subprocess.Popen[str]) -> None:
    if process.stdin:
        with contextlib.suppress(BrokenPipeError):
            process.stdin.close()
