import pytest

from jaxdqn.studies.resources import Machine, allocate_workers

GB = 1e9


@pytest.mark.parametrize(
    ("max_count", "state_bytes", "expected"),
    [(9, 0, [1] * 4), (9, 3 * GB, [2, 2]), (1, 0, [4]), (3, 0, [2, 1, 1]), (9, 99 * GB, [4])],
)
def test_cores_and_memory_limit_cpu_workers(max_count, state_bytes, expected):
    workers = allocate_workers(Machine([0, 1, 2, 3], 10 * GB), max_count, state_bytes)
    assert [len(worker.cores) for worker in workers] == expected
    assert sorted(core for worker in workers for core in worker.cores) == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("host_bytes", "max_count", "devices_per_run", "expected"),
    [
        (99 * GB, 9, 1, ["4", "6", "4", "6"]),
        (99 * GB, 2, 1, ["4", "6"]),
        (5 * GB, 9, 1, ["4", "6", "4"]),  # Less than one replay, and enough for three processes.
        (99 * GB, 2, 2, ["4,6", "4,6"]),
    ],
)
def test_gpus_are_shared_last(monkeypatch, host_bytes, max_count, devices_per_run, expected):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,6")
    machine = Machine(list(range(16)), host_bytes, "gpu", 2, 20 * GB)
    workers = allocate_workers(machine, max_count, 7 * GB, devices_per_run)
    assert [worker.environment["CUDA_VISIBLE_DEVICES"] for worker in workers] == expected


@pytest.mark.parametrize("variable", ["XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"])
def test_workers_divide_the_users_memory_fraction(monkeypatch, variable):
    monkeypatch.setenv(variable, "0.5")
    for worker in allocate_workers(Machine([0, 1], 99 * GB, "gpu", 1, 40 * GB), 2, GB):
        assert 0.23 < float(worker.environment["XLA_CLIENT_MEM_FRACTION"]) < 0.25
        assert "XLA_PYTHON_CLIENT_MEM_FRACTION" not in worker.environment
