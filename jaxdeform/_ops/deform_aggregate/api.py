"""`deform_aggregate`: its documentation, and the checks of its arguments."""

from collections.abc import Sequence

from jax import Array
from jax.typing import ArrayLike

from jaxdeform._ops.deform_aggregate.op import DeformAggregate
from jaxdeform._runtime.call import call
from jaxdeform._runtime.op import Implementation, check_implementation
from jaxdeform._sampling.positions import WindowSampler
from jaxdeform._sampling.sampler import Border
from jaxdeform._shapes import checks
from jaxdeform._shapes.window import Padding, Steps, Window, window_size


def deform_aggregate(
    x: ArrayLike,
    offset: ArrayLike,
    weights: ArrayLike,
    *,
    kernel_size: Sequence[int] = (3, 3),
    strides: Steps = 1,
    padding: Padding = "SAME",
    kernel_dilation: Steps = 1,
    offset_scale: float = 1.0,
    remove_center: bool = False,
    border: Border = "zeros",
    implementation: Implementation = None,
) -> Array:
    """Each group of channels becomes a weighted sum of its own `K` samples, as in DCNv3 and DCNv4.

    Args:
      x: `(..., *image, C)`.
      offset: `(..., *out, G * K * rank)`, ordered as in `deform_conv`.
      weights: `(..., *out, G * K)`. No softmax is applied.
      kernel_size: the window, with a size for each spatial axis.
      offset_scale: multiplies the offsets, and each tap's distance from the window's centre.
      remove_center: leaves out the middle tap, so that `K` is one fewer.
      strides: it and the other options are as in `deform_conv`.

    Returns:
      `(..., *out, C)`, in the dtype of `x`.

    Example:
      >>> x, offset, weights = jnp.ones((3, 3, 1)), jnp.zeros((3, 3, 18)), jnp.ones((3, 3, 9))
      >>> jd.deform_aggregate(x, offset, weights)[..., 0].tolist()
      [[4.0, 6.0, 4.0], [6.0, 9.0, 6.0], [4.0, 6.0, 4.0]]
    """
    x, offset = checks.floating("x", x), checks.floating("offset", offset)
    size = window_size("kernel_size", kernel_size)
    batch, image, _ = checks.image(x, len(size))
    window = Window.of(image, size, strides, padding, kernel_dilation)
    unpadded, (window, x) = x, window.pad(x)
    sampler = WindowSampler.over(window, border, offset_scale, remove_center)
    checks.offset_groups(window, unpadded, offset, sampler.points)
    weights = checks.tap_weights("weights", weights, offset, window.rank)
    check_implementation(implementation)
    op = DeformAggregate(sampler)
    return call(op, implementation, len(batch), x, offset, weights)[0]
