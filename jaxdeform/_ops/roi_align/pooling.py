"""Pools the bins.

    table     (examples, R, bins, COLUMNS)
    each map  (examples, images, H, W, C)
    out       (examples, R, bins, C)

A subwarp owns a few slabs of one bin's channels, and a block neighbouring bins, which read the same
pixels. Instructions limit it, not memory. So it takes two by two samples at a time, and reads each
of their pixels once, with a weight for its row times one for its column: of the 16 corners, only 4
to 9 differ in most bins.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxdeform._mosaic import grid, memory, registers, warp
from jaxdeform._mosaic.loops import loop
from jaxdeform._mosaic.memory import Ref, masked
from jaxdeform._mosaic.subwarp import Subwarp
from jaxdeform._ops.roi_align.bins import COLUMNS, Bin, Samples, along
from jaxdeform._runtime.op import Spec
from jaxdeform._shapes.indexing import every, split_index, unravel

Sums = list[Array]  # a vector for each of a thread's slabs


@dataclasses.dataclass(frozen=True)
class Pooling:
    subwarp: Subwarp
    slabs: int  # of a thread. They divide the subwarp's.
    warpgroups: int


class _Pair(NamedTuple):
    """The pixels that two neighbouring samples read along an axis, each once."""

    pixels: list[Array]  # four, negative where there is none
    weights: list[Array]
    span: Array  # from 2 to 4: how many of those the warp must go through

    @classmethod
    def of(cls, samples: Samples, number: Array, size: int) -> "_Pair":
        a, b = (along(samples.position(2 * number + k), size) for k in (0, 1))
        low = jnp.where(2 * number < samples.length, a.low, -2)
        high = jnp.where(2 * number + 1 < samples.length, b.low, -2)
        same, adjacent = high == low, high == low + 1
        weights = [
            1 - a.fraction + jnp.where(same, 1 - b.fraction, 0),
            a.fraction + jnp.where(same, b.fraction, jnp.where(adjacent, 1 - b.fraction, 0)),
            b.fraction,
            1 - b.fraction,
        ]
        pixels = [low, low + 1, masked(high + 1, ~same), masked(high, ~same & ~adjacent)]
        pixels = [masked(pixel, pixel < size) for pixel in pixels]
        third, fourth = ((pixel >= 0).astype(jnp.int32) for pixel in pixels[2:])
        span = 2 + (third | fourth) + fourth
        return cls(pixels, weights, warp.reduce_max(span))

    def advanced(self) -> "_Pair":
        """With the next pixel first, since a loop cannot index registers."""
        pixels, weights = (each[1:] + each[-1:] for each in (self.pixels, self.weights))
        return _Pair(pixels, weights, self.span)


def pool(config: Pooling, table: Array, maps: Sequence[Array]) -> Array:
    subwarp, rows = config.subwarp, math.prod(table.shape[:3])
    shares = subwarp.slabs // config.slabs

    def pool_bins(thread: Array, table: Ref, maps: Sequence[Ref], out: Ref) -> None:
        row, share, _ = unravel(thread, (-1, shares, subwarp.lanes))
        bin = Bin.of(memory.load_row(table, row, COLUMNS, row < rows))
        image, level = bin.image_and_level(len(maps))
        image += split_index(row, math.prod(table.shape[1:3]))[0] * maps[0].shape[1]
        vector = subwarp.vector(share * config.slabs)

        # A thread cannot choose among refs, so each level has a loop, empty for the others' bins.
        sums = [registers.zeros(subwarp.width)] * config.slabs
        for number, x in enumerate(maps):
            its_rows = bin.y._replace(length=jnp.where(level == number, bin.y.length, 0))
            sums = _add_samples(subwarp, x, image, bin._replace(y=its_rows), vector, sums)
        for slab, values in enumerate(sums):
            own = vector + slab * subwarp.lanes
            index = masked(row * subwarp.vectors + own, row < rows)
            subwarp.store(out, index, own, registers.scale(values, bin.weight))

    out = Spec((*table.shape[:3], maps[0].shape[-1]), maps[0].dtype)
    threads = rows * shares * subwarp.lanes
    return grid.run(pool_bins, (table, maps), out, threads=threads, warpgroups=config.warpgroups)


def _add_samples(
    subwarp: Subwarp, x: Ref, image: Array, bin: Bin, vector: Array, sums: Sums
) -> Sums:
    height, width = x.shape[-3:-1]

    def add_pixel(y: Array, column: Array, weight: Array, sums: Sums) -> Sums:
        index = ((image * height + y) * width + column) * subwarp.vectors + vector
        offsets = range(0, len(sums) * subwarp.lanes, subwarp.lanes)
        wheres = (every([(y | column) >= 0, subwarp.has(vector + at)]) for at in offsets)
        values = (
            memory.load(x, index, subwarp.width, offset=offset, where=where)
            for offset, where in zip(offsets, wheres, strict=True)
        )
        return [s + registers.scale(v, weight) for s, v in zip(sums, values, strict=True)]

    def add_two_rows(i: Array, sums: Sums) -> Sums:
        down = _Pair.of(bin.y, i, height)

        def add_two_columns(j: Array, sums: Sums) -> Sums:
            across = _Pair.of(bin.x, j, width)

            def add_row(span: int, _: Array, state: tuple[Sums, _Pair]) -> tuple[Sums, _Pair]:
                sums, rows = state
                for column, other in zip(across.pixels[:span], across.weights, strict=False):
                    sums = add_pixel(rows.pixels[0], column, rows.weights[0] * other, sums)
                return sums, rows.advanced()

            # A loop for each span, two of them empty, so that a row's loads are in flight together.
            for span in 2, 3, 4:
                count = jnp.where(across.span == span, down.span, 0)
                sums, _ = loop(count, functools.partial(add_row, span), (sums, down))
            return sums

        return loop(warp.iterations(bin.x.length, 2), add_two_columns, sums)

    return loop(warp.iterations(bin.y.length, 2), add_two_rows, sums)
