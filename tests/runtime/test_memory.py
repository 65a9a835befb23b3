from types import SimpleNamespace

import pytest

from jaxdqn.runtime.memory import get_free_host_bytes

MACHINE_BYTES = 10_000
V2_JOB = {"memory.max": 900, "memory.current": 500, "memory.stat": "anon 300\ninactive_file 200"}
V1_JOB = {
    "memory.limit_in_bytes": 900,
    "memory.usage_in_bytes": 500,
    "memory.stat": "total_active_file 150\ntotal_inactive_file 50",
}


@pytest.fixture(autouse=True)
def fake_machine_memory(monkeypatch):
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=MACHINE_BYTES))


def write_files(directory, contents_by_name):
    directory.mkdir(parents=True, exist_ok=True)
    for name, content in contents_by_name.items():
        (directory / name).write_text(f"{content}\n")


@pytest.mark.parametrize(
    ("membership", "mount", "limited_directory", "files", "expected"),
    [
        ("0::/slurm/job/step", ("/", "cgroup2"), "slurm/job", V2_JOB, 600),
        ("0::/", ("/", "cgroup2"), ".", V2_JOB, 600),
        ("0::/slurm/job/step", ("/", "cgroup2"), "slurm/other_job", V2_JOB, MACHINE_BYTES),
        ("5:cpu:/a\n4:memory:/slurm/job/step", ("/", "cgroup"), "slurm/job", V1_JOB, 600),
        ("4:memory:/docker/abc", ("/docker/abc", "cgroup"), ".", V1_JOB, 600),
    ],
    ids=["v2 ancestor", "v2 container", "v2 sibling", "v1 ancestor", "v1 container"],
)
def test_free_bytes_follow_cgroup_limit_and_exclude_page_cache(
    tmp_path, membership, mount, limited_directory, files, expected
):
    root, filesystem_type = mount
    mountinfo = f"30 25 0:26 {root} {tmp_path}/cgroup rw shared:4 - {filesystem_type} cgroup rw"
    write_files(tmp_path / "process", {"cgroup": membership, "mountinfo": mountinfo})
    write_files(tmp_path / "cgroup/slurm/job/step", {"memory.max": "max"})
    write_files(tmp_path / "cgroup" / limited_directory, files)
    assert get_free_host_bytes(tmp_path / "process") == expected


def test_free_bytes_without_cgroups_are_those_of_machine(tmp_path):
    assert get_free_host_bytes(tmp_path) == MACHINE_BYTES
