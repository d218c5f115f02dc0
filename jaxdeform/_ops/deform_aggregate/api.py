"""The core of DCNv3 and DCNv4."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from jax import Array
from jax.typing import ArrayLike

from jaxdeform._kernels.samples import Points
from jaxdeform._runtime import launch as _launch
from jaxdeform._runtime.op import Implementation
from jaxdeform._sampling.op import SummingOp, arrange_window
from jaxdeform._sampling.positions import WindowSampler
from jaxdeform._sampling.sampler import Border
from jaxdeform._shapes import checks
from jaxdeform._shapes.indexing import Shape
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
    reproducible: bool = True,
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
    sampler = WindowSampler.over(window, border, offset_scale, remove_center)
    checks.offset_groups(window, x, offset, sampler.points)
    weights = checks.tap_weights("weights", weights, offset, window.rank)
    checks.implementation(implementation)
    op = DeformAggregate(sampler, bool(reproducible))
    return _launch.call(op, implementation, len(batch), x, offset, weights)[0]


@dataclasses.dataclass(frozen=True)
class DeformAggregate(SummingOp):
    sampler: WindowSampler

    name = "deform_aggregate"

    def arrange(self, x: Array, coordinates: Array, weights: Any = None) -> tuple[Array, Points]:
        return arrange_window(self.sampler, x, coordinates, weights)

    def output_shape(self, x: Array, coordinates: Array, *_: Array) -> Shape:
        return *self.sampler.window.output, x.shape[-1]

    def query_grid(self, points: Points) -> Shape:
        return self.sampler.window.output
