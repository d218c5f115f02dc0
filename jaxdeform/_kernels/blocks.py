"""Copies each window of an image into a row, and sums such rows back into an image.

Both kernels write whole, coalesced rows, and gather what goes in them. Where a row is ordered by
channel, that means single numbers, which the L1 cache serves: it does the transposition.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxdeform._kernels import lanes
from jaxdeform._kernels.lanes import Ref
from jaxdeform._kernels.teams import repeat, vector_width
from jaxdeform._shapes.indexing import Index, cdiv, every, ravel, unravel, within
from jaxdeform._shapes.window import Window

# A lane takes this many windows, or pixels, so that their reads overlap and share index arithmetic.
_WINDOWS = 8
_PIXELS = 8
# Neighbouring strips of pixels read the same rows, which a larger block keeps in one L1 cache.
_WARPGROUPS = 2


@dataclasses.dataclass(frozen=True)
class _Row:
    """The order of a row's units. A unit is the most channels that are together in both arrays."""

    window: Window
    by_channel: bool
    unit: int
    units: int  # in a pixel

    @classmethod
    def of(cls, window: Window, by_channel: bool, channels: int, dtype: Any) -> "_Row":
        unit = 1 if by_channel and window.taps > 1 else vector_width(dtype, channels)
        return cls(window, by_channel, unit, channels // unit)

    @property
    def length(self) -> int:
        return self.units * self.window.taps

    def index(self, channel: Array, tap: Sequence[Array]) -> Array:
        if self.by_channel:
            return ravel((channel, *tap), (self.units, *self.window.size))
        return ravel((*tap, channel), (*self.window.size, self.units))

    def unravel(self, index: Array) -> tuple[Array, list[Array]]:
        if self.by_channel:
            channel, *tap = unravel(index, (self.units, *self.window.size))
        else:
            *tap, channel = unravel(index, (*self.window.size, self.units))
        return channel, tap


def expand(window: Window, x: Array, by_channel: bool) -> Array:
    """`(images, *out, C * K)`, from `(images, *image, C)`."""
    row = _Row.of(window, by_channel, x.shape[-1], x.dtype)
    # The units in a lane's store. A warp that spans many rows of a large window reads slowly.
    most = 8 if window.taps <= 64 else 2
    units = vector_width(x.dtype, row.length, most) if row.unit == 1 else 1
    stores, last = row.length // units, window.rank - 1
    tiles = (len(x), *window.output[:-1], cdiv(window.output[-1], _WINDOWS))
    step = window.strides[-1]

    def expand_blocks(lane: Array, x: Ref, out: Ref) -> None:
        image, *place, store = unravel(lane, (*tiles, stores))
        place[-1] *= _WINDOWS
        sources = []
        for i in range(units):
            channel, tap = row.unravel(store * units + i)
            pixel = list(map(window.position, range(window.rank), place, tap))
            inside = [_inside(window, axis, pixel[axis]) for axis in range(last)]
            at = ravel((image, *pixel, channel), (*x.shape[:-1], row.units))
            sources.append((at, every(inside), pixel[-1]))

        target = ravel((image, *place, store), (*out.shape[:-1], stores))
        for j in range(_WINDOWS):
            exists = (image < tiles[0]) & (place[-1] + j < window.output[-1])
            values = []
            for at, inside, column in sources:
                where = every([exists, inside, _inside(window, last, column + j * step)])
                values.append(lanes.take(x, at, row.unit, shift=j * step * row.units, where=where))
            joined = values[0] if units == 1 else lanes.pack([lanes.unpack(v)[0] for v in values])
            lanes.put(out, target, joined, shift=j * stores, where=exists)

    out = jax.ShapeDtypeStruct((len(x), *window.output, row.length * row.unit), x.dtype)
    return lanes.run(expand_blocks, (x,), out, lanes=math.prod(tiles) * stores)


def shrink(window: Window, blocks: Array, by_channel: bool) -> Array:
    """The transpose of `expand`. A lane takes a strip of pixels down the first axis."""
    channels = blocks.shape[-1] // window.taps
    row = _Row.of(window, by_channel, channels, blocks.dtype)
    covers = [window.covers(axis) for axis in range(window.rank)]
    # Where windows overlap down the strip, each pixel has enough reads of its own.
    most = _PIXELS // 2 if covers[0] > 1 and window.output[0] > 1 else _PIXELS
    strip = min(window.image[0], most if row.unit == 1 else 2)
    tiles = (len(blocks), cdiv(window.image[0], strip), *window.image[1:], row.units)

    def shrink_blocks(lane: Array, blocks: Ref, out: Ref) -> None:
        image, top, *rest, channel = unravel(lane, tiles)
        pixels = [[top * strip + i, *rest] for i in range(strip)]
        exists = [(image < blocks.shape[0]) & (pixel[0] < window.image[0]) for pixel in pixels]

        def read(pixel: Sequence[Array], exists: Array, numbers: Sequence[Array]) -> Array:
            place, tap = zip(*map(window.cover, range(window.rank), pixel, numbers), strict=True)
            inside = map(within, (*place, *tap), (*window.output, *window.size))
            at = ravel((image, *place), blocks.shape[:-1]) * row.length + row.index(channel, tap)
            return lanes.widen(lanes.take(blocks, at, row.unit, where=every([exists, *inside])))

        def add(cover: Index, sums: list[Array]) -> list[Array]:
            numbers = unravel(jnp.int32(cover), covers)
            return [s + read(p, e, numbers) for s, p, e in zip(sums, pixels, exists, strict=True)]

        sums = repeat(math.prod(covers), add, [lanes.zeros(row.unit)] * strip, min(covers[-1], 4))
        for pixel, where, values in zip(pixels, exists, sums, strict=True):
            at = ravel((image, *pixel, channel), (*out.shape[:-1], row.units))
            lanes.put(out, at, values, where=where)

    out = jax.ShapeDtypeStruct((len(blocks), *window.image, channels), blocks.dtype)
    return lanes.run(shrink_blocks, (blocks,), out, lanes=math.prod(tiles), warpgroups=_WARPGROUPS)


def _inside(window: Window, axis: int, pixel: Array) -> Any:
    """Whether a pixel under a window is in the image, as all are on an axis without padding."""
    return max(window.padding[axis]) <= 0 or within(pixel, window.image[axis])
