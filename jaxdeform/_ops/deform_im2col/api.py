"""`deform_im2col`: its documentation, and the checks of its arguments."""

from collections.abc import Sequence

from jax import Array
from jax.typing import ArrayLike

from jaxdeform._ops.deform_im2col.op import DeformIm2col
from jaxdeform._runtime.call import call
from jaxdeform._runtime.op import Implementation, check_implementation
from jaxdeform._sampling.positions import WindowSampler
from jaxdeform._sampling.sampler import Border
from jaxdeform._shapes import checks
from jaxdeform._shapes.window import Padding, Steps, Window, window_size


def deform_im2col(
    x: ArrayLike,
    offset: ArrayLike,
    *,
    kernel_size: Sequence[int],
    mask: ArrayLike | None = None,
    strides: Steps = 1,
    padding: Padding = "SAME",
    kernel_dilation: Steps = 1,
    border: Border = "zeros",
    implementation: Implementation = None,
) -> Array:
    """The samples that `deform_conv` would multiply with its kernel.

    Args:
      x: `(..., *image, C)`.
      offset: `(..., *out, G * K * rank)`.
      kernel_size: the window, with a size for each spatial axis.
      mask: `(..., *out, G * K)`. It and the other options are as in `deform_conv`.

    Returns:
      `(..., *out, K, C)`, in the dtype of `x`.

    Example:
      >>> x = jnp.array([[10.0], [20.0], [40.0]])
      >>> offset = jnp.array([[0.0, 0.0], [0.5, -1.0]])
      >>> jd.deform_im2col(x, offset, kernel_size=(2,), padding="VALID")[..., 0].tolist()
      [[10.0, 20.0], [30.0, 20.0]]
    """
    x, size = checks.floating("x", x), window_size("kernel_size", kernel_size)
    batch, image, _ = checks.image(x, len(size))
    window = Window.of(image, size, strides, padding, kernel_dilation)
    offset = checks.floating("offset", offset)
    checks.offset_groups(window, x, offset, window.taps)
    mask = None if mask is None else checks.tap_weights("mask", mask, offset, window.rank)
    window, x = window.pad(x)
    sampler = WindowSampler.over(window, border)
    check_implementation(implementation)
    op = DeformIm2col(sampler)
    return call(op, implementation, len(batch), x, offset, mask)[0]
