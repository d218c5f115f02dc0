"""Cuts an image's cells into tiles.

A cell is the gap between pixels that a sample falls in, so each sample is in one tile. A tile's
samples reach `halo` more pixels along each axis than it has cells. The pixels that two tiles reach
are their seam.
"""

import dataclasses
import math
from collections.abc import Sequence

from jax import Array

from jaxdeform._sampling.samples import Sample
from jaxdeform._shapes.indexing import Shape, cdiv, every, ravel, split_index, unravel, within


@dataclasses.dataclass(frozen=True)
class CellTiles:
    image: Shape
    halo: int
    edges: Shape  # of a tile, in cells

    @property
    def grid(self) -> Shape:
        """The tiles along each axis."""
        return tuple(map(cdiv, self._all_cells, self.edges))

    @property
    def count(self) -> int:
        return math.prod(self.grid)

    @property
    def cells(self) -> int:
        """In a tile."""
        return math.prod(self.edges)

    @property
    def reach(self) -> Shape:
        """The pixels that a tile's samples read, along each axis."""
        return tuple(edge + self.halo for edge in self.edges)

    def locate(self, sample: Sample) -> tuple[Array, Array, Array]:
        """A sample's tile, its cell in that, and whether it reads any pixel."""
        place = [axis.low + self.halo for axis in sample.stencil.axes]
        tile, cell = zip(*map(split_index, place, self.edges), strict=True)
        inside = every([sample.valid, sample.stencil.live, *map(within, place, self._all_cells)])
        return ravel(tile, self.grid), ravel(cell, self.edges), inside

    def pixel(self, tile: Array, local: Sequence[Array]) -> tuple[Array, Array]:
        """A pixel that a tile reaches, as an index in the image, and whether it is inside that."""
        axes = zip(unravel(tile, self.grid), self.edges, local, strict=True)
        place = [number * edge + i - self.halo for number, edge, i in axes]
        return ravel(place, self.image), every(map(within, place, self.image))

    @property
    def _all_cells(self) -> Shape:
        return tuple(size + self.halo for size in self.image)
