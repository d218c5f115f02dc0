"""Depthwise convolution as a sum of shifted slices, which XLA's CPU code runs in vector loops.

Its derivatives are such sums too. Autodiff would not find them: it makes a reduction over the
whole batch for each tap. So the sum is a primitive, whose two transposes are itself.
"""

import itertools
import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxdeform._runtime.op import widen
from jaxdeform._runtime.sharding import vary_together
from jaxdeform._shapes.indexing import Shape, cdiv, even_size, total, unravel
from jaxdeform._shapes.window import Window

# The slices that are added in one pass over the output. A loop does the rest, so that the time to
# compile does not grow with the window.
_MOST_SLICES = 64
# XLA writes out a padded image that several slices share. Where a pixel is read fewer times than
# this, as by a 3x3 window under a stride, it is faster for each slice to check its own bounds.
_FEWEST_READS = 3
# With one vector of channels as the last axis, a pass keeps its taps in registers and its pixels in
# the first cache. That repays the transposes from this many reads, and as many outputs.
_FEWEST_TO_TRANSPOSE = 256
_VECTOR = 8
_MOST_SLICES_IN_REGISTERS = 32


class _Axis(NamedTuple):
    """Output `o` and tap `t` meet at `o * stride + t * dilation - low`, and pixel `i` lies at
    `i * spacing`. All else is zero."""

    outputs: int
    stride: int
    dilation: int
    low: int
    spacing: int

    @property
    def reach(self) -> int:
        return (self.outputs - 1) * self.stride + 1


def depthwise_conv(window: Window, x: Array, kernel: Array) -> Array:
    """`reference.depthwise_conv`, with any batch axes."""
    image, taps = vary_together([widen(x), widen(kernel)[..., 0, :]])
    image = jnp.repeat(image, taps.shape[-1] // x.shape[-1], axis=-1)
    taps = lax.broadcast(taps, x.shape[: -taps.ndim])
    fields = zip(window.output, window.strides, window.dilation, window.padding, strict=True)
    axes = tuple(_Axis(n, stride, dilation, low, 1) for n, stride, dilation, (low, _) in fields)
    return _correlate_p.bind(image, taps, axes=axes)


def _correlate(image: Array, taps: Array, *, axes: tuple[_Axis, ...]) -> Array:
    """Both arrays are `(*batch, *sizes, channels)`, and so is the result."""
    shape, place = _shape(image, axes), -len(axes) - 2
    outputs = math.prod(axis.outputs for axis in axes)
    if min(_reads(taps, axes), outputs) < _FEWEST_TO_TRANSPOSE or shape[-1] % _VECTOR:
        return _add_slices(image, taps, axes, _MOST_SLICES)

    def by_vector(array: Array) -> Array:
        vectors = array.reshape(*array.shape[:-1], shape[-1] // _VECTOR, _VECTOR)
        return jnp.moveaxis(vectors, -2, place)

    y = _add_slices(by_vector(image), by_vector(taps), axes, _MOST_SLICES_IN_REGISTERS)
    return jnp.moveaxis(y, place, -2).reshape(shape)


def _add_slices(image: Array, taps: Array, axes: tuple[_Axis, ...], most: int) -> Array:
    """`_correlate`, in passes of `most` slices or fewer."""
    batch, size = taps.shape[: -len(axes) - 1], _sizes(taps, axes)
    dense = all(axis.spacing == 1 for axis in axes)
    if dense and _reads(taps, axes) < _FEWEST_READS and math.prod(size) <= most:
        places = itertools.product(*map(range, size))
        return total(_padded_slice(image, axes, tap) * _factor(taps, tap) for tap in places)

    pads = [(0, 0, 0)] * len(batch)
    for axis, pixels, count in zip(axes, _sizes(image, axes), size, strict=True):
        needed = axis.reach + (count - 1) * axis.dilation
        high = needed - axis.low - (pixels - 1) * axis.spacing - 1
        pads.append((axis.low, high, axis.spacing - 1))
    image = lax.pad(image, image.dtype.type(0), [*pads, (0, 0, 0)])

    def piece(array: Array, starts: Any, sizes: Any) -> Array:
        starts = [jnp.int32(start) for start in (*[0] * len(batch), *starts, 0)]
        sizes = *batch, *sizes, array.shape[-1]
        return lax.dynamic_slice(array, starts, sizes, allow_negative_indices=False)

    def block(first: Any, block_size: Shape) -> Array:
        """The sum over a block of taps."""
        starts = [tap * axis.dilation for tap, axis in zip(first, axes, strict=True)]
        extent = [a.reach + (n - 1) * a.dilation for a, n in zip(axes, block_size, strict=True)]
        pixels, factors = piece(image, starts, extent), piece(taps, first, block_size)
        return total(
            pixels[..., *map(_under, axes, tap), :] * _factor(factors, tap)
            for tap in itertools.product(*map(range, block_size))
        )

    if math.prod(size) <= most:
        return block([0] * len(size), size)
    # A block is one tap long on the axes before `cut`, and whole on those after it.
    cut = next(i for i in range(len(size)) if math.prod(size[i + 1 :]) <= most)
    before, after = size[:cut], size[cut + 1 :]

    def add_blocks(y: Array, start: int, count: int, length: int) -> Array:
        """Adds the `count` blocks of `length` taps that follow tap `start` along `cut`."""

        def add(number: Array, y: Array) -> Array:
            *outer, step = unravel(number, (*before, count))
            first = *outer, start + step * length, *[0] * len(after)
            return y + block(first, (*[1] * cut, length, *after))

        return lax.fori_loop(jnp.int32(0), jnp.int32(math.prod(before) * count), add, y)

    length = even_size(size[cut], most // math.prod(after))
    whole, rest = divmod(size[cut], length)
    y = add_blocks(jnp.zeros(_shape(image, axes), image.dtype), 0, whole, length)
    return add_blocks(y, whole * length, 1, rest) if rest else y


def _padded_slice(image: Array, axes: tuple[_Axis, ...], tap: Shape) -> Array:
    """What one tap reads, from an image that has no padding."""
    slices, pads = [], [(0, 0, 0)] * (image.ndim - len(axes) - 1)
    for axis, pixels, t in zip(axes, _sizes(image, axes), tap, strict=True):
        first = t * axis.dilation - axis.low
        before, end = (min(max(cdiv(p - first, axis.stride), 0), axis.outputs) for p in (0, pixels))
        start = max(first + before * axis.stride, 0)
        slices.append(slice(start, start + (end - before) * axis.stride, axis.stride))
        pads.append((before, axis.outputs - end, 0))
    return lax.pad(image[..., *slices, :], image.dtype.type(0), [*pads, (0, 0, 0)])


def _reads(taps: Array, axes: tuple[_Axis, ...]) -> float:
    """How often a pixel is read, away from the edges."""
    return math.prod(_sizes(taps, axes)) / math.prod(axis.stride for axis in axes)


def _factor(taps: Array, tap: Shape) -> Array:
    return taps[..., *(slice(t, t + 1) for t in tap), :]


def _under(axis: _Axis, tap: int) -> slice:
    return slice(tap * axis.dilation, tap * axis.dilation + axis.reach, axis.stride)


def _sizes(array: Any, axes: tuple[_Axis, ...]) -> Shape:
    return array.shape[-len(axes) - 1 : -1]


def _shape(image: Any, axes: tuple[_Axis, ...]) -> Shape:
    return *image.shape[: -len(axes) - 1], *(axis.outputs for axis in axes), image.shape[-1]


def _to_image(dy: Array, image: Any, taps: Array, *, axes: tuple[_Axis, ...]) -> Array:
    back = tuple(
        _Axis(pixels, a.spacing, a.dilation, (count - 1) * a.dilation - a.low, a.stride)
        for a, pixels, count in zip(axes, _sizes(image.aval, axes), _sizes(taps, axes), strict=True)
    )
    return _correlate_p.bind(dy, jnp.flip(taps, range(-len(axes) - 1, -1)), axes=back)


def _to_taps(dy: Array, image: Array, taps: Any, *, axes: tuple[_Axis, ...]) -> Array:
    swapped = tuple(
        axis._replace(outputs=count, stride=axis.dilation, dilation=axis.stride)
        for axis, count in zip(axes, _sizes(taps.aval, axes), strict=True)
    )
    return _correlate_p.bind(image, dy, axes=swapped)


def _vmap(axis: Any, arrays: Any, dims: Any, *, axes: tuple[_Axis, ...]) -> tuple[Array, Any]:
    if all(dim is None for dim in dims):
        return _correlate_p.bind(*arrays, axes=axes), None
    arrays = [
        batching.bdim_at_front(array, dim, axis.size, axis.explicit_mesh_axis)
        for array, dim in zip(arrays, dims, strict=True)
    ]
    return _correlate_p.bind(*arrays, axes=axes), 0


_correlate_p = Primitive("jaxdeform_correlate")
_correlate_p.def_impl(_correlate)
_correlate_p.def_abstract_eval(lambda image, _, axes: image.update(shape=_shape(image, axes)))
mlir.register_lowering(_correlate_p, mlir.lower_fun(_correlate, multiple_results=False))
ad.defbilinear(_correlate_p, _to_image, _to_taps)
batching.fancy_primitive_batchers[_correlate_p] = _vmap
