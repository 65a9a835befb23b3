import os
import shutil

import hypothesis
import jax
import pytest

from tests.toy import TOY, UNIT

# Several test processes share a GPU, where there is one.
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
os.environ["XLA_FLAGS"] = " ".join(
    [
        "--xla_gpu_deterministic_ops=true",  # There too, runs must repeat bit for bit.
        # The toy programs take far longer to compile than to run.
        *(["--xla_backend_optimization_level=0"] if not shutil.which("nvidia-smi") else []),
        "--xla_llvm_disable_expensive_passes=true",
    ]
)
# Every test can then use one device or two.
jax.config.update("jax_num_cpu_devices", 2)
if jax.default_backend() != "cpu":
    # An accelerator rounds the factors of a float32 product, by more than the tests allow.
    jax.config.update("jax_default_matmul_precision", "highest")
    os.environ["JAX_DEFAULT_MATMUL_PRECISION"] = "highest"

hypothesis.settings.register_profile("quick", derandomize=True, deadline=None, max_examples=30)
hypothesis.settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def use_test_compilation_cache(tmp_path_factory, worker_id):
    """Shared by the tests and their subprocesses, and separate from the user's cache.

    Set JAXDQN_TEST_CACHE to a directory to keep it between test runs.
    """
    from jaxdqn.runtime import devices

    base = tmp_path_factory.getbasetemp()
    default = (base if worker_id == "master" else base.parent) / "cache"
    os.environ["XDG_CACHE_HOME"] = os.environ.get("JAXDQN_TEST_CACHE", str(default))
    devices.configure_allocator()
    devices.enable_compilation_cache()


@pytest.fixture(scope="session")
def finished_run(tmp_path_factory):
    """A toy Pong run with evaluations and snapshots. Copy it before changing it."""
    import jaxdqn

    workdir = tmp_path_factory.mktemp("finished") / "run"
    return jaxdqn.train(jaxdqn.Config(**TOY | FINISHED, workdir=workdir))


@pytest.fixture(scope="session")
def translator_run(tmp_path_factory):
    """A toy UNIT run between Pong and Tennis, evaluated once."""
    import jaxdqn

    workdir = tmp_path_factory.mktemp("translator") / "run"
    return jaxdqn.train(jaxdqn.Config(**TOY | UNIT | {"eval_every": 16}, workdir=workdir))


FINISHED = {"eval_every": 80, "snapshot_every": 60, "checkpoint_every": 40}
