"""A block adds its buckets to the pixels around their cells, which it keeps in shared memory.

A subwarp owns a cell. It walks that bucket in order, loading each sample's cotangent once, with an
accumulator for each corner. A warp owns two strips of cells. All warps take their first strips and
then their second, and a strip is long enough that those on its two sides share no pixel.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxdeform._mosaic import registers, shared_memory, warp
from jaxdeform._mosaic.loops import loop, unrolled
from jaxdeform._mosaic.memory import Ref
from jaxdeform._mosaic.ptx import WARP
from jaxdeform._mosaic.subwarp import Subwarp
from jaxdeform._sampling.image_gradient.by_bins.buckets import SharedBuckets
from jaxdeform._sampling.image_gradient.by_bins.tiles import CellTiles
from jaxdeform._shapes.indexing import Index, Shape, cdiv, ravel, split_index, total, unravel

STRIPS = 2 * warp.IN_A_WARPGROUP


@dataclasses.dataclass(frozen=True)
class Walk:
    strip: int  # cells
    rows_in_flight: int
    longest: int  # of the buckets that a subwarp walks alone. A whole warp takes any other.


@dataclasses.dataclass(frozen=True)
class Walker:
    config: Walk
    tiles: CellTiles
    subwarp: Subwarp
    buckets: SharedBuckets
    sums: Ref  # (the tile's pixels * lanes, width)
    # From whether an entry exists, and its words, to this lane's vector and each corner's factor.
    read: Callable[[Array, Array], tuple[Array, Sequence[Any]]]

    def add_buckets(self) -> None:
        strip = self.config.strip

        def add_strip(second: Index, _: None) -> None:
            def add_cells(i: Index, _: None) -> None:
                index = i * self._subwarps + self._subwarp
                cell = (2 * warp.index() + second) * strip + index
                self._add_cells(cell, (index < strip) & (cell < self.tiles.cells))

            unrolled(cdiv(strip, self._subwarps), add_cells, None)
            shared_memory.barrier()

        unrolled(2, add_strip, None)

    def _add_cells(self, cell: Array, exists: Array) -> None:
        """First each subwarp walks its own bucket. Then all of them walk each long one."""
        first, end = self.buckets.extent(cell, exists)
        long = end - first > self.config.longest

        def add_next(i: Array, waiting: Array) -> Array:
            alone, owner = i == 0, warp.first_of(waiting)
            its_first = warp.shuffle(first, owner) + self._subwarp
            its_end = jnp.where(waiting != 0, warp.shuffle(end, owner), 0)
            log_step = jnp.where(alone, 0, self._subwarps.bit_length() - 1)
            sums = self._walk(
                jnp.where(alone, first, its_first),
                jnp.where(alone, jnp.where(~long, end, 0), its_end),
                log_step,
            )
            owns = warp.lane() - self.subwarp.lane() == owner
            where = jnp.where(alone, ~long & (first < end), owns)
            self._add_to_pixels(cell, loop(log_step, self._add_other_half, sums), where)
            return jnp.where(alone, waiting, waiting & (waiting - 1))

        waiting = warp.ballot(long & (self.subwarp.lane() == 0))
        walks = jnp.where(first < end, 1 + registers.popcount(waiting), 0)
        loop(warp.reduce_max(walks), add_next, waiting)

    def _walk(self, first: Array, end: Array, log_step: Array) -> list[Array]:
        """Each corner's sum over `range(first, end, 1 << log_step)`."""
        in_flight = self.config.rows_in_flight

        def add_rows(_: Array, state: tuple[Array, list[Array]]) -> tuple[Array, list[Array]]:
            index, sums = state
            *indices, following = (index + (j << log_step) for j in range(in_flight + 1))
            entries = [shared_memory.load(self.buckets.entries, i, i < end) for i in indices]
            rows = [self.read(i < end, entry) for i, entry in zip(indices, entries, strict=True)]
            terms = [list(map(functools.partial(registers.scale, v), c)) for v, c in rows]
            return following, list(map(total, zip(sums, *terms, strict=True)))

        iterations = warp.iterations(((end - first - 1) >> log_step) + 1, in_flight)
        zeros = [registers.zeros(self.subwarp.width)] * len(self._corners)
        return loop(iterations, add_rows, (first, zeros))[1]

    def _add_other_half(self, bit: Array, sums: list[Array]) -> list[Array]:
        other = warp.lane() ^ (self.subwarp.lanes << bit)
        return [
            registers.pack([n + warp.shuffle(n, other) for n in registers.unpack(values)])
            for values in sums
        ]

    def _add_to_pixels(self, cell: Array, sums: Sequence[Array], where: Array) -> None:
        tiles, lanes = self.tiles, self.subwarp.lanes
        low = ravel(unravel(cell, tiles.edges), tiles.reach) * lanes + self.subwarp.lane()
        for corner, values in zip(self._corners, sums, strict=True):
            index = low + ravel(corner, tiles.reach) * lanes
            shared_memory.store(
                self.sums, index, shared_memory.load(self.sums, index, where) + values, where
            )
            warp.sync()

    @property
    def _corners(self) -> list[Shape]:
        return list(itertools.product(range(self.tiles.halo + 1), repeat=len(self.tiles.edges)))

    @property
    def _subwarps(self) -> int:
        return WARP // self.subwarp.lanes

    @property
    def _subwarp(self) -> Array:
        """Which of its warp's this thread is in."""
        return split_index(warp.lane(), self.subwarp.lanes)[0]
