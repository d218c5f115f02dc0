"""Windows as rows, and back, in `jax.numpy`."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxdeform._runtime.op import widen
from jaxdeform._shapes.forms import exceeds
from jaxdeform._shapes.indexing import ravel, unravel
from jaxdeform._shapes.window import Window

# XLA runs a stack of slices faster than a gather, but takes long to compile many, and can
# fail to compile a strided one that feeds a matrix product on a GPU.
_MOST_SLICES = 32


def expand(window: Window, by_channel: bool, x: Array) -> Array:
    return _rows(window, by_channel, widen(x) if window.overlaps else x).astype(x.dtype)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def expand_by_gather(window: Window, x: Array) -> Array:
    """`expand`, by channel. Its tangent is the definition's, whose transpose is no scatter."""
    x = lax.pad(x, jnp.zeros((), x.dtype), [(*pads, 0) for pads in (*window.padding, (0, 0))])
    shape = *window.output, x.shape[-1], *window.size
    numbers = unravel(lax.iota(jnp.int32, math.prod(shape)), shape)
    outputs, channel, taps = numbers[: window.rank], numbers[window.rank], numbers[-window.rank :]
    steps = zip(outputs, window.strides, taps, window.dilation, strict=True)
    pixel = [output * stride + tap * dilation for output, stride, tap, dilation in steps]
    index = ravel((*pixel, channel), x.shape)
    return jnp.take(x.ravel(), index, mode="clip").reshape(*window.output, -1)


@expand_by_gather.defjvp
def _tangent(window: Window, primals: Any, tangents: Any) -> tuple[Array, Array]:
    return expand_by_gather(window, *primals), expand(window, True, *tangents)


def shrink(window: Window, by_channel: bool, blocks: Array) -> Array:
    rows = widen(blocks) if window.overlaps else blocks
    image = jnp.zeros_like(rows, shape=(*window.image, rows.shape[-1] // window.taps))
    (image,) = jax.linear_transpose(lambda x: _rows(window, by_channel, x), image)(rows)
    return image.astype(blocks.dtype)


def _rows(window: Window, by_channel: bool, x: Array) -> Array:
    unwritten = [_is_mostly_padding(window, axis) for axis in range(window.rank)]
    padding = [
        (0, 0) if skip else pads for skip, pads in zip(unwritten, window.padding, strict=True)
    ]
    x = lax.pad(x, jnp.zeros((), x.dtype), [(*pads, 0) for pads in (*padding, (0, 0))])
    # From the last axis to the first, each becomes two: (output, tap).
    for axis in reversed(range(window.rank)):
        out, size, stride = window.output[axis], window.size[axis], window.strides[axis]
        if unwritten[axis]:
            pixels = _pixels(window, axis) - window.padding[axis][0]
            pixels = jnp.where(pixels < 0, window.image[axis], pixels)
            x = jnp.take(x, pixels, axis, mode="fill", fill_value=0)
        elif size == window.extent[axis] and (stride == size or out == 1):
            x = lax.slice_in_dim(x, 0, out * size, axis=axis)
            x = x.reshape(*x.shape[:axis], out, size, *x.shape[axis + 1 :])
        elif size > _MOST_SLICES or (stride > 1 and out != 1):
            x = jnp.take(x, _pixels(window, axis), axis, mode="clip")
        else:
            firsts = range(0, window.extent[axis], window.dilation[axis])
            x = jnp.stack([lax.slice_in_dim(x, i, i + out, axis=axis) for i in firsts], axis + 1)
    outputs, taps, channel = range(0, x.ndim - 1, 2), range(1, x.ndim - 1, 2), x.ndim - 1
    row = [channel, *taps] if by_channel else [*taps, channel]
    return x.transpose(*outputs, *row).reshape(*window.output, -1)


def _is_mostly_padding(window: Window, axis: int) -> bool:
    """Whether the padding is longer than the image and all its taps, as under a huge dilation."""
    spare = sum(window.padding[axis]) - window.image[axis] - window.output[axis] * window.size[axis]
    return exceeds(spare, 0)


def _pixels(window: Window, axis: int) -> Array:
    """`(outputs, taps)`: where each tap is in the padded image."""
    outputs, taps = jnp.indices((window.output[axis], window.size[axis]))
    return window.position(axis, outputs, taps) + window.padding[axis][0]
