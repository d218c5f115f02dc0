"""`upsample_nearest`: its documentation, and the checks of its arguments."""

import math
from collections.abc import Sequence

from jax import Array
from jax.typing import ArrayLike

from jaxdeform._ops.upsample_nearest.config import DEFAULT
from jaxdeform._ops.upsample_nearest.op import UpsampleNearest
from jaxdeform._runtime.call import call
from jaxdeform._runtime.op import Implementation, check_implementation
from jaxdeform._shapes import checks
from jaxdeform._shapes.forms import as_array, exceeds, plain
from jaxdeform._shapes.window import image_size, window_size


def upsample_nearest(
    x: ArrayLike,
    factor: int | Sequence[int] | None = None,
    *,
    size: Sequence[int] | None = None,
    implementation: Implementation = None,
) -> Array:
    """Repeats pixels: along an axis, output `i` reads pixel `floor(i * in / out)`.

    Args:
      x: `(..., *image, C)`, of any dtype.
      factor: an int for height and width, or an int for each of 1, 2 or 3 spatial axes.
      size: the spatial size of the result, in place of `factor`.
      implementation: "pallas", "xla", or None for XLA, which fuses this op with its neighbours.

    Returns:
      `(..., *size, C)`.

    Example:
      >>> jd.upsample_nearest(jnp.arange(3)[:, None], size=(5,)).ravel().tolist()
      [0, 0, 1, 1, 2]
    """
    x = as_array(x)
    check_implementation(implementation)
    if factor is not None and size is None:
        factor = plain(factor)
        factors = window_size("factor", factor if isinstance(factor, Sequence) else [factor] * 2)
        size = tuple(map(math.prod, zip(checks.image(x, len(factors))[1], factors, strict=True)))
    elif size is not None and factor is None:
        size = image_size("size", size)
    else:
        raise ValueError(f"Give either factor or size. Got factor={factor!r}, size={size!r}.")
    batch, _, channels = checks.image(x, len(size))
    if any(exceeds(length, 2**31 - 1) for length in size):
        raise ValueError(f"The output's axes must be shorter than 2**31, but its size is {size}.")
    checks.addressable("The output", (*batch, *size, channels))
    return call(UpsampleNearest(size), implementation or DEFAULT, len(batch), x)[0]
