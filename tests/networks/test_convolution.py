import jax
import numpy as np
import pytest

from jaxdqn.networks.convolution import convolve
from jaxdqn.runtime.devices import ComputeSpec
from tests.toy import get_relative_error


@pytest.mark.parametrize("path", ["cpu", "gpu", "gpu_large"])
@pytest.mark.parametrize(
    ("frame_size", "channels", "size", "stride", "padding"),
    [
        (84, 4, 8, 4, "VALID"),
        (21, 16, 4, 2, "SAME"),
        (21, 4, 4, 2, "VALID"),
        (9, 8, 3, 1, "SAME"),
        (11, 8, 3, 2, "VALID"),
        (7, 8, 7, 1, "VALID"),
    ],
)
def test_bfloat16_matches_float32_within_one_percent(
    frame_size, channels, size, stride, padding, path, monkeypatch
):
    platform = path.removesuffix("_large")
    if path == "gpu_large":
        monkeypatch.setattr("jaxdqn.networks.convolution._MAX_GPU_PATCH_ELEMENTS", 0)
    rng = np.random.default_rng(0)
    x = rng.normal(size=(2, frame_size, frame_size, channels)).astype(np.float32)
    kernel = rng.normal(size=(size, size, channels, 5)).astype(np.float32)

    def convolve_reference(x, kernel):
        layout = ("NHWC", "HWIO", "NHWC")
        return jax.lax.conv_general_dilated(
            x, kernel, (stride, stride), padding, dimension_numbers=layout, precision="highest"
        )

    def convolve_bfloat16(x, kernel):
        return convolve(x, kernel, stride, padding, ComputeSpec("bfloat16", platform))

    weights = rng.normal(size=jax.eval_shape(convolve_reference, x, kernel).shape).astype(
        np.float32
    )

    def compute_output_and_gradients(function):
        output, vjp = jax.vjp(function, x, kernel)
        return output, *vjp(weights)

    results = (
        jax.jit(compute_output_and_gradients, static_argnums=0)(f)
        for f in (convolve_bfloat16, convolve_reference)
    )
    for actual, expected in zip(*results, strict=True):
        assert actual.dtype == np.float32
        assert get_relative_error(actual, expected) < 0.01
