"""The gradient to an attention's values with no sort, and the same bits on every run.

    points     (images, queries, groups, points), each with coordinates and a weight
    cotangent  (images, queries, groups, depth)
    result     (images, pixels, groups, depth)

Each level is cut into tiles of pixels. In `mark_tiles` a thread owns a sample, and marks it in the
bitset of each tile that it touches. In `sum_tiles` a warp owns one tile of one group, and adds its
marked samples in the order of their numbers. A block is four such warps.

The warp's four subwarps take a corner each: the one whose row and column have the subwarp's
parities. So only one thread ever touches an accumulator, and it can keep that in shared memory with
no atomics or barriers.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxdeform._mosaic import grid, memory, registers, shared_memory, warp
from jaxdeform._mosaic.loops import loop
from jaxdeform._mosaic.memory import Ref, masked
from jaxdeform._mosaic.ptx import WARP
from jaxdeform._mosaic.subwarp import Subwarp
from jaxdeform._runtime.op import Spec
from jaxdeform._runtime.routes import Route
from jaxdeform._sampling.image_gradient.by_bitsets import bitsets
from jaxdeform._sampling.image_gradient.by_bitsets.tiles import LevelTiles
from jaxdeform._sampling.positions import LevelSampler
from jaxdeform._sampling.sampler import coefficient
from jaxdeform._sampling.samples import Points, Sample
from jaxdeform._shapes.indexing import Index, every, ravel, split_index, unravel, within

CORNER_LANES = WARP // 4
MAX_EDGE = 8  # of a tile, whose float32 accumulators for 32 channels take 8 KB
_OWN_PIXELS = MAX_EDGE // 2, MAX_EDGE // 2  # a thread has an accumulator for each
_OUTSIDE = math.prod(_OWN_PIXELS)  # the accumulator of a corner that is not in the tile


@dataclasses.dataclass(frozen=True)
class ByBitsets(Route):
    name = "bitsets"

    subwarp: Subwarp  # which must cover a row at once
    edges: tuple[int, ...]  # of each level's tiles

    @property
    def scratch(self) -> list[Any]:
        return [shared_memory.accumulators(math.prod(_OWN_PIXELS), self.subwarp.width)]

    @property
    def shared_bytes(self) -> int:
        return shared_memory.size(self.scratch)


class _Local(NamedTuple):
    """A sample, as seen from a tile's origin."""

    query: Array
    low: Sequence[Array]
    fractions: Sequence[Array]
    weight: Any


class _Corner(NamedTuple):
    query: Array
    accumulator: Array
    coefficient: Array


def sum_by_bitsets(
    config: ByBitsets, sampler: LevelSampler, like: Spec, points: Points, cotangent: Array
) -> Array:
    images, queries, groups, _ = points.shape
    tiles, subwarp, most = LevelTiles.of(sampler, config.edges), config.subwarp, max(sampler.points)
    # Tiles count backwards here: coarse levels, whose tiles have the most samples, go first.
    sets = tiles.count, images, groups

    def mark_tiles(thread: Array, points: Points, marks: Ref) -> None:
        sample = Sample.at(sampler, points, *unravel(thread, points.shape))
        level = tiles.level_of_point(sample.point)
        number = sample.query * most + sample.point - level.first_point
        lows = [axis.low for axis in sample.stencil.axes]
        for corner, (_, inside) in zip(sampler.corners, sample.stencil.pixels(), strict=True):
            pixel = [low + step for low, step in zip(lows, corner, strict=True)]
            crosses = [i & (level.edge - 1) == 0 for i, s in zip(pixel, corner, strict=True) if s]
            tile = tiles.count - 1 - level.tile_of(pixel)
            which = ravel((tile, sample.image, sample.group), sets)
            bitsets.insert(marks, which, number, every([sample.valid, inside, *crosses]))

    def sum_tiles(
        thread: Array, points: Points, marks: Ref, cotangent: Ref, out: Ref, accumulators: Ref
    ) -> None:
        from_last, image, group, *parity, lane = unravel(thread, (*sets, 2, 2, CORNER_LANES))
        tile = tiles.count - 1 - from_last
        level, marked = tiles.level_of_tile(tile), bitsets.Bitset.load(marks, thread)
        origin, count = level.origin(tile), warp.reduce_max(marked.size)
        vector = jnp.minimum(lane, subwarp.vectors - 1)
        first_row = ravel((image, 0, group, vector), (*points.shape[:3], subwarp.vectors))

        def find(batch: Index) -> Any:
            """The place and the numbers of this thread's sample, among the warp's next 32."""
            n = batch * WARP + (thread & (WARP - 1))
            query, point = split_index(marked.nth(n), most)
            point += level.first_point
            place = jnp.where(n < marked.size, image, images), query, group, point
            return place, points.load(*place)

        def load_row(query: Array) -> Array:
            # Loads that need no predicate are issued together. Past the last sample, query 0's.
            index = first_row + query * (groups * subwarp.vectors)
            always = registers.zeros(dtype=jnp.int32) == 0
            return memory.load(cotangent, index, subwarp.width, where=always)

        def add_all() -> None:
            def add_batch(batch: Array, found: Any) -> Any:
                (place, numbers), following = found, find(batch + 1)
                own = _local(Sample.at(sampler, points, *place, numbers=numbers), origin)

                def add_eight(i: Array, _: None) -> None:
                    source = i * CORNER_LANES + lane
                    sample = jax.tree.map(lambda a: warp.shuffle(a, source), own)
                    corner = _corner(sample, parity, level.edge)
                    _add_corners(subwarp, accumulators, load_row, corner)

                loop(_cdiv(jnp.minimum(count - batch * WARP, WARP), CORNER_LANES), add_eight, None)
                return following

            loop(_cdiv(count, WARP), add_batch, find(0))

        sums = shared_memory.with_accumulators(accumulators, add_all)
        for (down, across), values in zip(np.ndindex(_OWN_PIXELS), sums, strict=True):
            pixel, (height, width) = level.pixel(origin, (2 * down + parity[0], parity[1]))
            index = ravel((image, pixel, group, lane), (*like.shape[:3], subwarp.vectors))
            where = (tile >= 0) & (lane < subwarp.vectors) & (height > 0) & (width > 2 * across)
            offset = 2 * across * groups * subwarp.vectors
            memory.store(out, index, values, offset=offset, where=where)

    marks = bitsets.empty(math.prod(sets), queries * most)
    marks = grid.run(mark_tiles, (points,), marks, threads=points.count)
    inputs, threads = (points, marks, cotangent), math.prod(sets) * WARP
    return grid.run(sum_tiles, inputs, like, threads=threads, scratch=config.scratch)


def _local(sample: Sample, origin: Sequence[Array]) -> _Local:
    axes = sample.stencil.axes
    low = [masked(axis.low - i, sample.valid) for axis, i in zip(axes, origin, strict=True)]
    query = jnp.where(sample.valid, sample.query, 0)
    return _Local(query, low, [axis.fraction for axis in axes], sample.weight)


def _corner(sample: _Local, parity: Sequence[Array], edge: Array) -> _Corner:
    """The corner whose row and column have these parities."""
    corner = [(i + bit) & 1 for i, bit in zip(sample.low, parity, strict=True)]
    pixel = [i + step for i, step in zip(sample.low, corner, strict=True)]
    inside = every(within(i, edge) for i in pixel)
    accumulator = jnp.where(inside, ravel([i >> 1 for i in pixel], _OWN_PIXELS), _OUTSIDE)
    factor = coefficient(ravel(corner, (2, 2)), sample.fractions, sample.weight)
    return _Corner(sample.query, accumulator, factor)


def _add_corners(
    subwarp: Subwarp, accumulators: Ref, load_row: Callable[[Array], Array], own: _Corner
) -> None:
    """Adds the corner that each lane has worked out.

    Shuffles and shared memory have one pipe, which limits the kernel. So a query and its
    accumulator travel as one word.
    """
    packed = own.query * (2 * _OUTSIDE) + own.accumulator
    words = [subwarp.broadcast(packed, lane) for lane in range(CORNER_LANES)]
    rows = [load_row(word >> _OUTSIDE.bit_length()) for word in words]
    for lane, (word, row) in enumerate(zip(words, rows, strict=True)):
        factor, inside = subwarp.broadcast(own.coefficient, lane), word & _OUTSIDE == 0
        index = word & (_OUTSIDE - 1)
        shared_memory.accumulate(accumulators, index, registers.widen(row), factor, inside)


def _cdiv(count: Array, size: int) -> Array:
    return lax.div(count + (size - 1), size)
