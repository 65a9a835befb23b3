import os

import jax
import pytest

from jaxdqn import Config
from jaxdqn.runtime import devices


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="JAX uses the GPU")
def test_unused_nvidia_gpu_prints_install_command(monkeypatch, tmp_path):
    config = Config()
    mesh = devices.make_mesh(config)
    monkeypatch.setattr(devices, "_NVIDIA_DRIVER", tmp_path / "absent")
    assert "pip install" not in devices.describe_devices(config, mesh)
    monkeypatch.setattr(devices, "_NVIDIA_DRIVER", tmp_path)
    assert 'pip install -U "jax[cuda12]"' in devices.describe_devices(config, mesh)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="the batch size decides")
def test_all_cpu_devices_are_used_by_default():
    assert devices.make_mesh(Config()).size == jax.local_device_count()


@pytest.mark.parametrize(
    ("settings", "min_count", "expected"),
    [
        ({"batch_size": 32}, 0, 1),
        ({"batch_size": 256}, 0, 4),
        ({"batch_size": 4096}, 0, 8),
        ({"batch_size": 32}, 2.5, 4),
        ({"batch_size": 768, "num_envs": 12}, 0, 6),
        ({"trainer": "impala", "batch_size": 500, "unroll_length": 50}, 0, 2),
    ],
)
def test_device_count_follows_batch_size_and_memory(settings, min_count, expected):
    assert (
        devices.choose_device_count(Config(**{"num_envs": 64} | settings), 8, min_count) == expected
    )


def test_tpu_memory_includes_tile_padding():
    frames = jax.ShapeDtypeStruct((16, 1000, 84, 84), "uint8")
    assert devices.get_padded_bytes(frames, "gpu") == 16_000 * 84 * 84
    assert devices.get_padded_bytes(frames, "tpu") == 16_000 * 88 * 128


def test_compilation_cache_is_in_user_cache_directory():
    assert jax.config.jax_compilation_cache_dir == f"{os.environ['XDG_CACHE_HOME']}/jaxdqn"
