"""The convolution, written for each platform in the form that XLA runs fastest."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxdqn.runtime.devices import ComputeSpec

# Without a barrier, XLA's CPU backend fuses adjacent transposes into a loop it cannot vectorize.
_materialize = lax.optimization_barrier
# Up to this many elements of patches, a GPU convolution is bound by kernel launches, and a matrix
# product needs fewer kernels than cuDNN.
_MAX_GPU_PATCH_ELEMENTS = 2**23


def convolve(
    x: jax.Array, kernel: jax.Array, stride: int, padding: str, compute: ComputeSpec
) -> jax.Array:
    """Convolves in `compute.precision`.

    Args:
        x: float32 [batch, height, width, channels].
        kernel: float32 [size, size, channels, features].
        stride: The stride on both axes.
        padding: "VALID" or "SAME".
        compute: The precision and platform.

    Returns:
        float32 [batch, output height, output width, features].
    """
    size, features = kernel.shape[0], kernel.shape[-1]
    if padding == "VALID" and x.shape[1:3] == (size, size):
        # A kernel that covers its input is a dense layer.
        flat_output = multiply(x.reshape(len(x), -1), kernel.reshape(-1, features), compute)
        return flat_output[:, None, None]
    pads = lax.padtype_to_pads(x.shape[1:3], (size, size), (stride, stride), padding)
    if compute.precision == "bfloat16" and compute.platform != "tpu" and size % stride == 0:
        padded = jnp.pad(x, [(0, 0), *pads, (0, 0)])
        height, width = (length // stride * stride for length in padded.shape[1:3])
        padded = padded[:, :height, :width]
        if compute.platform == "cpu":
            # XLA's CPU convolution ignores bfloat16 instructions, but its matrix product uses them.
            return _convolve_on_cpu(padded, kernel, stride)
        if padded.size * (size // stride) ** 2 <= _MAX_GPU_PATCH_ELEMENTS:
            return _convolve_shifted_slices(*_remove_stride(padded, kernel, stride), compute)
        if x.shape[-1] < 8:  # cuDNN's tensor-core kernels need 8 channels.
            return _convolve_directly(*_remove_stride(padded, kernel, stride), 1, "VALID", compute)
    return _convolve_directly(x, kernel, stride, pads, compute)


def multiply(x: jax.Array, kernel: jax.Array, compute: ComputeSpec) -> jax.Array:
    """Returns float32 `x @ kernel`. On a CPU, casting the kernel costs what bfloat16 saves."""
    dtype = "float32" if compute.platform == "cpu" else compute.precision
    with compute.set_matmul_precision():
        return (x.astype(dtype) @ kernel.astype(dtype)).astype(jnp.float32)


def _convolve_directly(
    x: jax.Array, kernel: jax.Array, stride: int, padding: Any, compute: ComputeSpec
) -> jax.Array:
    return lax.conv_general_dilated(
        x.astype(compute.precision),
        kernel.astype(compute.precision),
        (stride, stride),
        padding,
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
    ).astype(jnp.float32)


def _remove_stride(x: jax.Array, kernel: jax.Array, stride: int) -> tuple[jax.Array, jax.Array]:
    """Returns the input and kernel of the equivalent convolution with stride 1."""
    taps, features = len(kernel) // stride, kernel.shape[-1]
    kernel = kernel.reshape(taps, stride, taps, -1, features).swapaxes(1, 2)
    return space_to_depth(x, stride), kernel.reshape(taps, taps, -1, features)


def _convolve_shifted_slices(x: jax.Array, kernel: jax.Array, compute: ComputeSpec) -> jax.Array:
    x, offsets = x.astype(compute.precision), range(len(kernel))
    height, width = (length - len(kernel) + 1 for length in x.shape[1:3])
    slices = [x[:, i : i + height, j : j + width] for i in offsets for j in offsets]
    return multiply(jnp.concatenate(slices, -1), kernel.reshape(-1, kernel.shape[-1]), compute)


def space_to_depth(x: jax.Array, stride: int) -> jax.Array:
    """[batch, H, W, C] to [batch, H / stride, W / stride, stride * stride * C]."""
    batch, height, width, _ = x.shape
    rows = x.reshape(batch, height // stride, stride, width // stride, -1)
    return rows.swapaxes(2, 3).reshape(batch, height // stride, width // stride, -1)


def depth_to_space(x: jax.Array, stride: int) -> jax.Array:
    """The inverse of `space_to_depth`."""
    batch, height, width, _ = x.shape
    rows = x.reshape(batch, height, width, stride, -1).swapaxes(2, 3)
    return rows.reshape(batch, height * stride, width * stride, -1)


def _gather_patches(x: jax.Array, size: int, stride: int) -> jax.Array:
    """bfloat16 [batch, output height, output width, size * size * channels]."""
    batch, height, width, channels = x.shape
    origins = jnp.mgrid[:batch, : height - size + 1 : stride, : width - size + 1 : stride]
    starts = jnp.moveaxis(origins, 0, -1) * jnp.array([1, 1, channels])
    # A patch's row is contiguous once columns and channels share an axis.
    rows = _materialize(x.astype(jnp.bfloat16)).reshape(batch, height, -1)
    rows, flat_starts = _materialize((rows, starts.reshape(-1, 3)))
    patches = lax.gather(
        rows,
        flat_starts,
        lax.GatherDimensionNumbers((1, 2), (0,), (0, 1, 2)),
        slice_sizes=(1, size, size * channels),
        mode="promise_in_bounds",
    )
    return _materialize(patches).reshape(*starts.shape[:3], -1)


def _contract(a: jax.Array, b: jax.Array, axis: int) -> jax.Array:
    """Contracts the given axis of `a` with the first of `b`, each with its leading axes merged."""
    a, b = (operand.reshape(-1, operand.shape[-1]) for operand in (a, b))
    return lax.dot_general(a, b, (((axis,), (0,)), ((), ())), preferred_element_type=jnp.float32)


def _multiply_patches(patches: jax.Array, weights: jax.Array) -> jax.Array:
    weights = _materialize(weights.astype(jnp.bfloat16).reshape(patches.shape[-1], -1))
    return _contract(patches, weights, 1).reshape(*patches.shape[:3], -1)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def _convolve_on_cpu(x: jax.Array, kernel: jax.Array, stride: int) -> jax.Array:
    """The stride must divide the sides of both `x` and `kernel`."""
    return _compute_forward(x, kernel, stride)[0]


def _compute_forward(x: jax.Array, kernel: jax.Array, stride: int) -> tuple[jax.Array, Any]:
    patches = _gather_patches(x, len(kernel), stride)
    return _multiply_patches(patches, kernel), (patches, kernel)


def _compute_backward(stride: int, residuals: Any, grad: jax.Array) -> tuple[jax.Array, jax.Array]:
    # Explicit, because autodiff turns the gather into a scatter, one element at a time.
    patches, kernel = residuals
    size, _, channels, features = kernel.shape
    grad = _materialize(grad.astype(jnp.bfloat16))
    grad_kernel = _contract(patches, grad, 0).reshape(kernel.shape)

    # Each stride x stride block of the input contributes to `taps` x `taps` outputs.
    taps = size // stride
    padding = (taps - 1, taps - 1)
    by_tap = kernel.reshape(taps, stride, taps, stride, channels, features)
    flipped = jnp.flip(by_tap, (0, 2)).transpose(0, 2, 5, 1, 3, 4)
    grad_patches = _gather_patches(jnp.pad(grad, [(0, 0), padding, padding, (0, 0)]), taps, 1)
    return depth_to_space(_multiply_patches(grad_patches, flipped), stride), grad_kernel


_convolve_on_cpu.defvjp(_compute_forward, _compute_backward)
