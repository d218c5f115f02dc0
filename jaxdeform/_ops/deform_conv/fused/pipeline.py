"""Stages of shared memory, which are filled with tiles for all of a block's warpgroups to read."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from jaxdeform._mosaic import registers, shared_memory, tma
from jaxdeform._mosaic.memory import Ref
from jaxdeform._mosaic.ptx import WARPGROUP
from jaxdeform._mosaic.tiles import Tile
from jaxdeform._shapes.indexing import Index, split_index


@dataclasses.dataclass(frozen=True)
class Feed:
    """Tiles 0 to `count - 1` of a matrix in global memory, and who takes them."""

    source: Ref
    corner: Callable[[Array], tuple[Array, Index]]  # a tile's first row and vector
    count: int
    warpgroup: Array
    scratch: Any


@dataclasses.dataclass(frozen=True)
class _Pipeline:
    rows: int
    vectors: int
    warpgroups: int
    stages: int

    def _stage(self, i: Array) -> Array:
        return split_index(i, self.stages)[1]

    def _tile(self, ref: Ref, i: Array) -> Tile:
        return Tile(ref, self._stage(i), self.rows, self.vectors)


@dataclasses.dataclass(frozen=True)
class ByThreads(_Pipeline):
    """On any card: every thread copies its share of a tile, and the whole block waits for it."""

    def scratch(self, dtype: DTypeLike) -> list[Any]:
        return [Tile.array(self.stages, self.rows, self.vectors, dtype)]

    def start(self, feed: Feed) -> None:
        self._fetch(feed, jnp.int32(0))

    def wait(self, feed: Feed, i: Array) -> Tile:
        shared_memory.finish_copies()
        shared_memory.block_barrier()  # by which all are also done with the tile before
        pl.when(i + 1 < feed.count)(lambda: self._fetch(feed, i + 1))
        return self._tile(feed.scratch[0], i)

    def release(self, feed: Feed, i: Array) -> None:
        """Says that this warpgroup's products with tile `i` are done. `i` may be -1."""

    def _fetch(self, feed: Feed, i: Array) -> None:
        thread = feed.warpgroup * WARPGROUP + registers.thread_index()
        tile = self._tile(feed.scratch[0], i)
        tile.copy(feed.source, *feed.corner(i), thread, self.warpgroups * WARPGROUP)


@dataclasses.dataclass(frozen=True)
class ByTma(_Pipeline):
    """On Hopper: the first warpgroup is also the producer, and the others wait for no one."""

    def scratch(self, dtype: DTypeLike) -> list[Any]:
        full = plgpu.Barrier(num_barriers=self.stages)
        empty = plgpu.Barrier(num_arrivals=self.warpgroups, num_barriers=self.stages)
        return [tma.array(self.stages, self.rows, self.vectors, dtype), full, empty]

    def start(self, feed: Feed) -> None:
        @pl.when(feed.warpgroup == 0)
        def _() -> None:
            for i in range(min(self.stages, feed.count)):
                self._fetch(feed, jnp.int32(i))

    def wait(self, feed: Feed, i: Array) -> Tile:
        (stages, _), full, _ = feed.scratch
        tma.wait(full, self._stage(i))
        return self._tile(stages, i)

    def release(self, feed: Feed, i: Array) -> None:
        *_, empty = feed.scratch

        @pl.when((i >= 0) & (i + self.stages < feed.count))
        def refill() -> None:
            tma.arrive(empty, self._stage(i))

            @pl.when(feed.warpgroup == 0)
            def _() -> None:
                tma.wait(empty, self._stage(i))
                self._fetch(feed, i + self.stages)

    def _fetch(self, feed: Feed, i: Array) -> None:
        stages, full, _ = feed.scratch
        tma.copy(feed.source, *feed.corner(i), stages, self._stage(i), full)


Pipeline = ByThreads | ByTma
