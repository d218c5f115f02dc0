"""torchvision's function, for line-by-line ports."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxdeform import deform_conv
from jaxdeform._runtime.op import Implementation
from jaxdeform._shapes import checks
from jaxdeform._shapes.forms import plain


def deform_conv2d(
    input: ArrayLike,
    offset: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    stride: int | Sequence[int] = (1, 1),
    padding: int | Sequence[int] = (0, 0),
    dilation: int | Sequence[int] = (1, 1),
    mask: ArrayLike | None = None,
    *,
    precision: lax.PrecisionLike = None,
    implementation: Implementation = None,
    reproducible: bool = True,
) -> Array:
    """`torchvision.ops.deform_conv2d`, channels first. `jaxdeform.deform_conv` needs no transposes.

    Args:
      input: `(N, C, H, W)`.
      offset: `(N, G * K * 2, out H, out W)`, as (dy, dx) for each of `K` taps in `G` groups.
      weight: `(F, C / weight groups, window H, window W)`.
      bias: `(F,)`.
      stride: an int or a pair, like `padding` and `dilation`.
      mask: `(N, G * K, out H, out W)`.
      precision: it, `implementation` and `reproducible` are as in `jaxdeform.deform_conv`.

    Returns:
      `(N, F, out H, out W)`.

    Example:
      >>> x, weight = jnp.ones((2, 3, 10, 10)), jnp.ones((5, 3, 3, 3))
      >>> jd.convert.deform_conv2d(x, jnp.zeros((2, 18, 8, 8)), weight).shape
      (2, 5, 8, 8)
    """
    x, offset = _channels_last("input", input), _channels_last("offset", offset)
    kernel = jnp.moveaxis(_channels_last("weight", weight), 0, -1)
    mask = None if mask is None else _channels_last("mask", mask)
    try:
        y = deform_conv(
            x,
            offset,
            kernel,
            bias,
            mask=mask,
            strides=plain(stride),
            padding=plain(padding),
            kernel_dilation=plain(dilation),
            precision=precision,
            implementation=implementation,
            reproducible=reproducible,
        )
    except ValueError as error:
        error.add_note(
            "deform_conv2d takes channels first. The shapes above are those that it passed on, "
            "channels last, with input as x and weight as kernel."
        )
        raise
    return jnp.moveaxis(y, -1, 1)


def _channels_last(name: str, array: ArrayLike) -> Array:
    array = checks.floating(name, array)
    if array.ndim != 4:
        raise ValueError(f"{name} must have four axes, channels second, but it is {array.shape}.")
    return jnp.moveaxis(array, 1, -1)
