"""Nearest upsampling and its gradient.

    x      (images, *image, channels)
    y, dy  (images, *size, channels)

A thread owns a vector of one pixel of `x`, and the box of pixels of `y` that read it. A block owns
128 such vectors that are side by side in `x`.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxdeform._mosaic import grid, memory, registers
from jaxdeform._mosaic.loops import unrolled
from jaxdeform._mosaic.memory import Ref
from jaxdeform._shapes.indexing import Index, Shape, cdiv, every, ravel, scale_index, unravel


@dataclasses.dataclass(frozen=True)
class Config:
    width: int
    pixels_in_flight: int


def upsample(config: Config, x: Array, size: Shape) -> Array:
    boxes = _Boxes(x, config.width, x.shape[1:-1], size)

    def copy_to_boxes(thread: Array, x: Ref, out: Ref) -> None:
        values = memory.load(x, thread, config.width, where=thread < boxes.threads)
        place = boxes.places(thread)

        def copy(i: Index, _: None) -> None:
            memory.store(out, values=values, **place(i))

        unrolled(boxes.most_pixels, copy, None, config.pixels_in_flight)

    out = jax.ShapeDtypeStruct((len(x), *size, x.shape[-1]), x.dtype)
    return grid.run(copy_to_boxes, (x,), out, threads=boxes.threads)


def gradient(config: Config, dy: Array, image: Shape) -> Array:
    boxes = _Boxes(dy, config.width, image, dy.shape[1:-1])

    def sum_boxes(thread: Array, dy: Ref, out: Ref) -> None:
        place = boxes.places(thread)

        def add(i: Index, values: Array) -> Array:
            return values + registers.widen(memory.load(dy, width=config.width, **place(i)))

        values = registers.zeros(config.width)
        values = unrolled(boxes.most_pixels, add, values, config.pixels_in_flight)
        memory.store(out, thread, values, where=thread < boxes.threads)

    out = jax.ShapeDtypeStruct((len(dy), *image, dy.shape[-1]), dy.dtype)
    return grid.run(sum_boxes, (dy,), out, threads=boxes.threads)


class _Boxes:
    def __init__(self, like: Array, width: int, image: Shape, size: Shape) -> None:
        self._source, self._target = (
            (len(like), *axes, like.shape[-1] // width) for axes in (image, size)
        )
        self._largest = [cdiv(out, n) for n, out in zip(image, size, strict=True)]
        self.threads, self.most_pixels = math.prod(self._source), math.prod(self._largest)

    def places(self, thread: Array) -> Callable[[Index], dict[str, Any]]:
        """The `index` and `where` of the `i`-th pixel in a thread's box."""
        image, *pixel, vector = unravel(thread, self._source)
        bounds = list(map(_bounds, pixel, self._source[1:-1], self._target[1:-1]))

        def place(i: Index) -> dict[str, Any]:
            within = unravel(jnp.int32(i), self._largest)
            target = [start + j for (start, _), j in zip(bounds, within, strict=True)]
            inside = [end is None or t < end for t, (_, end) in zip(target, bounds, strict=True)]
            index = ravel((image, *target, vector), self._target)
            return {"index": index, "where": every([thread < self.threads, *inside])}

        return place


def _bounds(pixel: Array, length: int, out: int) -> tuple[Array, Array | None]:
    """Where a pixel's box starts along one axis, and where it ends if boxes are uneven."""
    if out % length == 0:
        return pixel * (out // length), None
    # Counted from the far end, rounding down rounds up.
    start, end = (out - scale_index(length - p, out, length) for p in (pixel, pixel + 1))
    return start, end
