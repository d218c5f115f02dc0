"""torchvision's functions, for line-by-line ports."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import Tracer
from jax.typing import ArrayLike

from jaxdeform import deform_conv
from jaxdeform._ops.roi_align import api as pooling
from jaxdeform._runtime.op import Implementation, check_implementation
from jaxdeform._shapes import checks
from jaxdeform._shapes.forms import as_array, from_tensor, is_int, plain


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
) -> Array:
    """`torchvision.ops.deform_conv2d`, channels first. `jaxdeform.deform_conv` needs no transposes.

    Args:
      input: `(N, C, H, W)`.
      offset: `(N, G * K * 2, out H, out W)`, as (dy, dx) for each of `K` taps in `G` groups.
      weight: `(F, C / weight groups, window H, window W)`.
      bias: `(F,)`.
      stride: an int or a pair, like `padding` and `dilation`.
      mask: `(N, G * K, out H, out W)`.
      precision: it and `implementation` are as in `jaxdeform.deform_conv`.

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
        )
    except ValueError as error:
        error.add_note(
            "deform_conv2d takes channels first. The shapes above are those that it passed on, "
            "channels last, with input as x and weight as kernel."
        )
        raise
    return jnp.moveaxis(y, -1, 1)


def roi_align(
    input: ArrayLike,
    boxes: ArrayLike | Sequence[ArrayLike],
    output_size: int | Sequence[int],
    spatial_scale: float = 1.0,
    sampling_ratio: int = -1,
    aligned: bool = False,
    *,
    implementation: Implementation = None,
) -> Array:
    """`torchvision.ops.roi_align`, channels first. `jaxdeform.roi_align` needs no transposes.

    Args:
      input: `(N, C, H, W)`.
      boxes: `(K, 5)`, as (image, x1, y1, x2, y2), or a list with an `(L, 4)` for each image. An
        image's number that is not one of `input`'s is an error, or if it is traced, gives NaN.
      output_size: the bins down and across, or an int for both.
      spatial_scale: the map's pixels for each of the boxes'.
      sampling_ratio: the samples along each side of a bin. Zero or less is adaptive.
      aligned: it and `implementation` are as in `jaxdeform.roi_align`, where
        `aligned` is true by default.

    Returns:
      `(K, C, *output_size)`, with the boxes in the order given.

    Example:
      >>> x, boxes = jnp.ones((2, 3, 10, 10)), [jnp.ones((4, 4)), jnp.ones((1, 4))]
      >>> jd.convert.roi_align(x, boxes, 7).shape
      (5, 3, 7, 7)
    """
    x = _channels_last("input", input)
    if 0 in x.shape:
        raise ValueError(f"input can have no empty axis, but its shape is {np.shape(input)}.")
    if not is_int(ratio := plain(sampling_ratio)):
        raise ValueError(f"sampling_ratio must be an int, or -1 for adaptive, not {ratio!r}.")
    scale = checks.number("spatial_scale", spatial_scale)
    options = output_size, scale, ratio if ratio > 0 else None, aligned, 0.0
    binning = pooling.check_options([x.shape[1:3]], *options)
    check_implementation(implementation)
    split = _from_list if isinstance(boxes, Sequence) else _from_rows
    images, corners = split(boxes, x.shape[0])
    corners, _, _ = pooling.check_boxes(binning, corners, None, None)
    y = pooling.pool_boxes(binning, implementation, [x], corners, None, None, images)
    return jnp.moveaxis(y, -1, 1)


def _from_list(boxes: Any, count: int) -> tuple[Array, Array]:
    """Each box's image, and its corners."""
    arrays = [as_array(each) for each in boxes]
    if len(arrays) > count or any(a.ndim != 2 or a.shape[1] != 4 for a in arrays):
        raise ValueError(
            f"A list of boxes must hold an (L, 4) for each of input's {count} images, but it holds "
            f"{[a.shape for a in arrays]}. Rows of (image, x1, y1, x2, y2) must be one array."
        )
    images = [jnp.full(a.shape[:1], number, jnp.int32) for number, a in enumerate(arrays)]
    if not arrays:
        return jnp.zeros(0, jnp.int32), jnp.zeros((0, 4))
    return jnp.concatenate(images), jnp.concatenate(arrays)


def _from_rows(boxes: Any, count: int) -> tuple[Array, Array]:
    """The same, with an image of -1 where a traced number names none."""
    if len(shape := tuple(np.shape(boxes))) != 2 or shape[1] != 5:
        raise ValueError(
            "boxes must be (K, 5), as (image, x1, y1, x2, y2), or a list with an (L, 4) for each "
            f"image, but its shape is {shape}."
        )
    known = not isinstance(boxes, Tracer)
    numbers = np.asarray(jax.device_get(from_tensor(boxes)))[:, 0] if known else boxes[:, 0]
    numbers = numbers.astype(float)
    valid = (numbers >= 0) & (numbers < count) & (numbers.round() == numbers)
    if known and not valid.all():
        raise ValueError(
            f"Each row of boxes must start with an image's number, from 0 to {count - 1}, but one "
            f"starts with {numbers[~valid][0]:g}."
        )
    return jnp.where(valid, numbers, -1).astype(jnp.int32), as_array(boxes)[:, 1:]


def _channels_last(name: str, array: ArrayLike) -> Array:
    array = checks.floating(name, array)
    if array.ndim != 4:
        raise ValueError(f"{name} must have four axes, channels second, but it is {array.shape}.")
    return jnp.moveaxis(array, 1, -1)
