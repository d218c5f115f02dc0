"""`deform_conv`: its documentation, and the checks of its arguments."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxdeform._ops.deform_conv.op import DeformConv
from jaxdeform._ops.deform_conv.reference import Product
from jaxdeform._runtime.call import call
from jaxdeform._runtime.op import Implementation, add_bias, check_implementation
from jaxdeform._sampling.positions import WindowSampler
from jaxdeform._sampling.sampler import Border
from jaxdeform._shapes import checks
from jaxdeform._shapes.window import Padding, Steps, Window


def deform_conv(
    x: ArrayLike,
    offset: ArrayLike,
    kernel: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    mask: ArrayLike | None = None,
    strides: Steps = 1,
    padding: Padding = "SAME",
    kernel_dilation: Steps = 1,
    border: Border = "zeros",
    precision: lax.PrecisionLike = None,
    implementation: Implementation = None,
) -> Array:
    """A convolution whose taps each move by a learned offset, in 1-D, 2-D or 3-D.

    With `K` taps and `G` offset groups, input channel `c` moves with group `c // (C / G)`. Both
    `G` and the number of weight groups are read off the shapes.

    Args:
      x: `(..., *image, C)`, with any number of batch axes.
      offset: `(..., *out, G * K * rank)`, in pixels. Channel `(g * K + k) * rank + a` moves tap
        `k` (row-major) of group `g` along axis `a`, so pairs are (dy, dx) in 2-D.
      kernel: `(*window, C / weight groups, F)`.
      bias: `(F,)`.
      mask: `(..., *out, G * K)`, a factor for each sample (DCNv2). No sigmoid is applied.
      strides: an int, or one for each axis.
      padding: "SAME", "VALID", "CIRCULAR", "REFLECT", "CAUSAL" in 1-D, an int, or an int or
        (low, high) for each axis.
      kernel_dilation: an int, or one for each axis.
      border: how samples near the edge behave. "zeros" is torchvision's rule, "mmcv" is that of
        mmcv, detectron2 and Paddle, and "caffe" that of the 2017 layers.
      precision: of the matrix products, as in `jax.lax.dot`.
      implementation: "pallas", "xla", or None for the kernels wherever they run.

    Returns:
      `(..., *out, F)`, in the promoted dtype of `x` and `kernel`.

    Example:
      >>> x = jnp.arange(4.0).reshape(4, 1)  # one row of four pixels
      >>> jd.deform_conv(x, jnp.full((4, 1), 0.5), jnp.ones((1, 1, 1))).ravel().tolist()
      [0.5, 1.5, 2.5, 1.5]
    """
    x, kernel = checks.floating("x", x), checks.kernel(kernel)
    *size, group_channels, features = kernel.shape
    _, image, channels = checks.image(x, len(size))
    if channels % group_channels or features % (channels // group_channels):
        raise ValueError(
            f"kernel {kernel.shape} takes {group_channels} channels a group. That must divide x's "
            f"{channels} channels, and the number of groups must divide its {features} features. "
            f"Got x {x.shape}.{checks.channels_first(x.shape[-len(size) - 1] == group_channels)}"
            f"{checks.torch_kernel(x, kernel)}"
        )
    offset = checks.floating("offset", offset)
    # torch's order can fit the channels by chance, and then shows in the number of taps.
    misread = offset.ndim and offset.shape[-1] % (math.prod(size) * len(size))
    in_torch_order = (
        offset.ndim and offset.shape[-1] % (math.prod(kernel.shape[2:]) * len(size)) == 0
    )
    if misread and in_torch_order and (hint := checks.torch_kernel(x, kernel)):
        raise ValueError(
            f"offset has {offset.shape[-1]} channels, which do not fit the window {tuple(size)} of "
            f"kernel {kernel.shape}.{hint}"
        )
    window = Window.of(image, tuple(size), strides, padding, kernel_dilation)
    groups = checks.offset_groups(window, x, offset, window.taps)
    mask = None if mask is None else checks.tap_weights("mask", mask, offset, window.rank)
    window, x = window.pad(x)
    sampler = WindowSampler.over(window, border)
    check_implementation(implementation)
    precision = checks.precision(precision)
    product = Product(window.taps, channels, groups, channels // group_channels, precision)
    op = DeformConv(sampler, product)
    return _deform_conv(op, implementation, x, offset, kernel, mask, checks.bias(bias, features))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _deform_conv(
    op: DeformConv,
    implementation: Implementation,
    x: Array,
    offset: Array,
    kernel: Array,
    mask: Array | None,
    bias: Array | None,
) -> Array:
    dtype = jnp.result_type(x, kernel)
    operands = x.astype(dtype), offset, kernel.astype(dtype), mask
    (y,) = call(op, implementation, x.ndim - kernel.ndim + 1, *operands)
    return add_bias(y, bias)
