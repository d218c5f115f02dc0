"""Copies each window of an image into a row, and sums such rows back into an image.

    x     (images, *image, channels)
    rows  (images, *output, channels * taps)

To expand, a thread owns the same few numbers in the rows of some neighbouring windows. To shrink,
it owns a vector of each pixel in a strip down the first axis. A block's threads store side by side.

So both kernels store whole, coalesced rows, and gather what goes in them. Where a row is ordered by
channel, that means single numbers, which the L1 cache serves: it does the transposition.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxdeform._mosaic import grid, memory, registers
from jaxdeform._mosaic.loops import unrolled
from jaxdeform._mosaic.memory import Ref
from jaxdeform._shapes.indexing import Index, cdiv, every, ravel, unravel, within
from jaxdeform._shapes.window import Window


@dataclasses.dataclass(frozen=True)
class Expand:
    width: int  # the channels in a vector, which are side by side in both arrays
    loads_a_store: int
    windows: int


@dataclasses.dataclass(frozen=True)
class Shrink:
    width: int
    strip: int
    windows_in_flight: int
    warpgroups: int


@dataclasses.dataclass(frozen=True)
class _Row:
    """The order of a row's vectors."""

    window: Window
    by_channel: bool
    vectors: int  # in a pixel

    @property
    def length(self) -> int:
        return self.vectors * self.window.taps

    def index(self, vector: Array, tap: Sequence[Array]) -> Array:
        if self.by_channel:
            return ravel((vector, *tap), (self.vectors, *self.window.size))
        return ravel((*tap, vector), (*self.window.size, self.vectors))

    def unravel(self, index: Array) -> tuple[Array, list[Array]]:
        if self.by_channel:
            vector, *tap = unravel(index, (self.vectors, *self.window.size))
        else:
            *tap, vector = unravel(index, (*self.window.size, self.vectors))
        return vector, tap


def expand(config: Expand, window: Window, by_channel: bool, x: Array) -> Array:
    row, loads = _Row(window, by_channel, x.shape[-1] // config.width), config.loads_a_store
    stores, last, stride = row.length // loads, window.rank - 1, window.strides[-1]
    tiles = (len(x), *window.output[:-1], cdiv(window.output[-1], config.windows))

    def expand_blocks(thread: Array, x: Ref, out: Ref) -> None:
        image, *place, store = unravel(thread, (*tiles, stores))
        place[-1] *= config.windows
        sources = []
        for i in range(loads):
            vector, tap = row.unravel(store * loads + i)
            pixel = list(map(window.position, range(window.rank), place, tap))
            inside = [_inside(window, axis, pixel[axis]) for axis in range(last)]
            index = ravel((image, *pixel, vector), (*x.shape[:-1], row.vectors))
            sources.append((index, every(inside), pixel[-1]))

        target = ravel((image, *place, store), (*out.shape[:-1], stores))
        for j in range(config.windows):
            exists = (image < tiles[0]) & (place[-1] + j < window.output[-1])
            offset, values = j * stride * row.vectors, []
            for index, inside, along in sources:
                where = every([exists, inside, _inside(window, last, along + j * stride)])
                values.append(memory.load(x, index, config.width, offset=offset, where=where))
            if loads > 1:
                values = [registers.pack([registers.unpack(v)[0] for v in values])]
            memory.store(out, target, values[0], offset=j * stores, where=exists)

    out = jax.ShapeDtypeStruct((len(x), *window.output, row.length * config.width), x.dtype)
    return grid.run(expand_blocks, (x,), out, threads=math.prod(tiles) * stores)


def shrink(config: Shrink, window: Window, by_channel: bool, rows: Array) -> Array:
    channels, strip = rows.shape[-1] // window.taps, config.strip
    row = _Row(window, by_channel, channels // config.width)
    covers = [window.covers(axis) for axis in range(window.rank)]
    tiles = (len(rows), cdiv(window.image[0], strip), *window.image[1:], row.vectors)

    def shrink_blocks(thread: Array, rows: Ref, out: Ref) -> None:
        image, top, *rest, vector = unravel(thread, tiles)
        pixels = [[top * strip + i, *rest] for i in range(strip)]
        exists = [(image < rows.shape[0]) & (pixel[0] < window.image[0]) for pixel in pixels]

        def load(pixel: Sequence[Array], exists: Array, numbers: Sequence[Array]) -> Array:
            place, tap = zip(*map(window.cover, range(window.rank), pixel, numbers), strict=True)
            inside = map(within, (*place, *tap), (*window.output, *window.size))
            index = ravel((image, *place), rows.shape[:-1]) * row.length + row.index(vector, tap)
            values = memory.load(rows, index, config.width, where=every([exists, *inside]))
            return registers.widen(values)

        def add_window(cover: Index, sums: list[Array]) -> list[Array]:
            numbers = unravel(jnp.int32(cover), covers)
            return [s + load(p, e, numbers) for s, p, e in zip(sums, pixels, exists, strict=True)]

        sums = [registers.zeros(config.width)] * strip
        sums = unrolled(math.prod(covers), add_window, sums, config.windows_in_flight)
        for pixel, where, values in zip(pixels, exists, sums, strict=True):
            index = ravel((image, *pixel, vector), (*out.shape[:-1], row.vectors))
            memory.store(out, index, values, where=where)

    out = jax.ShapeDtypeStruct((len(rows), *window.image, channels), rows.dtype)
    threads = math.prod(tiles)
    return grid.run(shrink_blocks, (rows,), out, threads=threads, warpgroups=config.warpgroups)


def _inside(window: Window, axis: int, pixel: Array) -> Any:
    """Whether a pixel under a window is in the image, as all are on an axis without padding."""
    return max(window.padding[axis]) <= 0 or within(pixel, window.image[axis])
