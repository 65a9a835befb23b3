import json
import sys

import pytest
from matplotlib.figure import Figure

from jaxdqn.studies import pool, resources
from tests import toy


@pytest.fixture
def skip_rendering(monkeypatch):
    """Figures are built and not rasterised, which is most of a report's time."""
    monkeypatch.setattr(Figure, "savefig", lambda *args, **kwargs: None)


@pytest.fixture
def set_machine(monkeypatch):
    """Returns a function that replaces the detected machine. It starts as one core and 64 GB."""
    core = resources.detect_machine("cpu").cores[0]

    def set_resources(core_count=1, host_bytes=64e9, **accelerators):
        machine = resources.Machine([core] * core_count, host_bytes, **accelerators)
        monkeypatch.setattr(resources, "detect_machine", lambda backend: machine)

    set_resources()
    return set_resources


@pytest.fixture
def write_study_file(tmp_path, monkeypatch, set_machine):
    """Returns a function that writes plans/a.toml and returns the arguments that run it."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "plans").mkdir()
    flags = toy.make_flags(total_steps=8, eval_every=4)
    (tmp_path / "plans/toy.flags").write_text("\n".join(flags))

    def write(text):
        (tmp_path / "plans/a.toml").write_bytes(text.encode())
        return ["study", "--study=plans/a.toml"]

    return write


@pytest.fixture
def pop_jobs(tmp_path, monkeypatch, skip_rendering):
    """Installs fake_worker.py, and returns a function that returns its jobs since the last call."""
    monkeypatch.setattr(pool, "WORKER_COMMAND", [sys.executable, "-m", "tests.studies.fake_worker"])
    monkeypatch.setenv("FAKE_WORKER_DIRECTORY", str(tmp_path))

    def pop(kind="train"):
        path = tmp_path / "jobs.jsonl"
        lines = path.read_text().splitlines() if path.exists() else []
        path.unlink(missing_ok=True)
        return [job for job in map(json.loads, lines) if job["kind"] == kind]

    return pop
