"""Cuts an op's images into tiles of pixels, and groups neighbouring tiles into bins.

A sample is listed once, in the bin of the first pixel that it reads. Its other pixels may be in the
next tile along each axis, and so in the next bin. Its tag says which tiles it touches: along each
axis, it has a bit for each of the bin's tiles, and one for any next tile that they reach.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxdeform._sampling.sampler import Sampler
from jaxdeform._sampling.samples import Sample
from jaxdeform._shapes.indexing import (
    Shape,
    cdiv,
    every,
    pick,
    ravel,
    split_index,
    starts,
    total,
    unravel,
    within,
)


class Level(NamedTuple):
    """One of the images. Its fields are numbers outside a kernel, and may be arrays inside."""

    size: Any
    tiles: Any  # along each axis
    bins: Any
    first_pixel: Any
    first_tile: Any
    first_bin: Any


class Tile(NamedTuple):
    level: Level
    place: Sequence[Array]  # among the level's tiles


@dataclasses.dataclass(frozen=True)
class Tiles:
    sampler: Sampler
    edges: Shape  # of a tile, in pixels. None is shorter than the halo.
    in_a_bin: Shape  # tiles along each axis

    @property
    def halo(self) -> int:
        """How many pixels a sample reads after its first, along each axis."""
        return self.sampler.span - 1

    @property
    def pixels(self) -> int:
        """In a tile."""
        return math.prod(self.edges)

    @property
    def count(self) -> int:
        return sum(math.prod(level.tiles) for level in self._levels)

    @property
    def bins(self) -> int:
        return sum(math.prod(level.bins) for level in self._levels)

    @property
    def reach(self) -> Shape:
        """The pixels that a bin's samples may read, along each axis."""
        return tuple(edge + self.halo for edge in self._bin_edges)

    @property
    def reached(self) -> Shape:
        """The tiles that hold those pixels."""
        return tuple(map(cdiv, self.reach, self.edges))

    @property
    def sources(self) -> Shape:
        """The bins whose samples may touch a tile, along each axis: its own, and the one before."""
        return (1 + bool(self.halo),) * len(self.edges)

    @property
    def tag_bits(self) -> int:
        return sum(self.reached)

    def tag(self, place: Sequence[Array]) -> Array:
        """The bits of the samples that touch one of the `reached` tiles."""
        return total(1 << first + i for first, i in zip(starts(self.reached), place, strict=False))

    def locate(self, sample: Sample) -> tuple[Array, Array, Array]:
        """A sample's bin, its tag, and whether it reads any pixel."""
        level = self._level(lambda values: self.sampler.on_level(sample.point, values))
        axes, place, firsts, lasts = sample.stencil.axes, [], [], []
        for axis, edge, bin_edge in zip(axes, self.edges, self._bin_edges, strict=True):
            number, first = split_index(jnp.maximum(axis.low, 0), bin_edge)
            last = jnp.minimum(axis.low + self.halo, axis.size - 1) - number * bin_edge
            place.append(number)
            firsts.append(split_index(first, edge)[0])
            lasts.append(split_index(jnp.maximum(last, 0), edge)[0])
        reads = (within(axis.low + self.halo, axis.size + self.halo) for axis in axes)
        inside = every([sample.valid, sample.stencil.live, *reads])
        tag = jnp.where(inside, self.tag(firsts) | self.tag(lasts), 0)
        return level.first_bin + ravel(place, level.bins), tag, inside

    def numbered(self, number: Array) -> Tile:
        firsts = [level.first_tile for level in self._levels]
        level = self._level(lambda values: pick(number, firsts, values))
        return Tile(level, unravel(number - level.first_tile, level.tiles))

    def reached_by(self, bin: Array, which: Array) -> tuple[Array, Array]:
        """The number of one of a bin's `reached` tiles, and whether the image has it."""
        level, corner = self._bin(bin)
        axes = zip(corner, self.in_a_bin, unravel(which, self.reached), strict=True)
        place = [number * count + i for number, count, i in axes]
        return level.first_tile + ravel(place, level.tiles), every(map(within, place, level.tiles))

    def in_reach(self, bin: Array, number: Array) -> tuple[Level, list[Array]]:
        """One of the pixels in a bin's `reach`, which may be past the image's edge."""
        level, corner = self._bin(bin)
        axes = zip(corner, self._bin_edges, unravel(number, self.reach), strict=True)
        return level, [first * edge + i for first, edge, i in axes]

    def reaching(self, level: Level, pixel: Sequence[Array], which: Array) -> tuple[Array, ...]:
        """One of a pixel's `sources`: the bin, the pixel's number in its `reach`, and if any."""
        bin, place, exists = self._source(pixel, which, self._bin_edges, self.reach)
        return level.first_bin + ravel(bin, level.bins), ravel(place, self.reach), exists

    def source(self, tile: Tile, which: Array) -> tuple[Array, list[Array], Array]:
        """One of a tile's `sources`: the bin, which of its `reached` tiles this is, and if any."""
        bin, place, exists = self._source(tile.place, which, self.in_a_bin, self.reached)
        return tile.level.first_bin + ravel(bin, tile.level.bins), place, exists

    def origin(self, place: Sequence[Array]) -> list[Array]:
        """The first pixel of the tile at a place."""
        return [i * edge for i, edge in zip(place, self.edges, strict=True)]

    def pixel(self, place: Sequence[Array], number: Array, size: Any) -> tuple[Array, Array]:
        """A tile's pixel as an index into a box of some size, and whether it is inside that."""
        pairs = zip(self.origin(place), unravel(number, self.edges), strict=True)
        pixel = [first + i for first, i in pairs]
        inside = (i < n for i, n in zip(pixel, size, strict=True))
        return ravel(pixel, size), every([number < self.pixels, *inside])

    def _bin(self, number: Array) -> tuple[Level, list[Array]]:
        firsts = [level.first_bin for level in self._levels]
        level = self._level(lambda values: pick(number, firsts, values))
        return level, unravel(number - level.first_bin, level.bins)

    def _source(
        self, place: Sequence[Array], which: Array, in_a_bin: Shape, reach: Shape
    ) -> tuple[list[Array], list[Array], Array]:
        """For a place that is counted in tiles, or in pixels."""
        bin, there = [], []
        for i, count, step in zip(place, in_a_bin, unravel(which, self.sources), strict=True):
            bin.append(split_index(i, count)[0] - step)
            there.append(i - bin[-1] * count)
        reaches = [(b >= 0) & (i < n) for b, i, n in zip(bin, there, reach, strict=True)]
        return bin, there, every([which < math.prod(self.sources), *reaches])

    @property
    def _bin_edges(self) -> Shape:
        return tuple(edge * count for edge, count in zip(self.edges, self.in_a_bin, strict=True))

    @property
    def _levels(self) -> list[Level]:
        grids = [
            [tuple(map(cdiv, size, edges)) for size in self.sampler.levels]
            for edges in ((1,) * len(self.edges), self.edges, self._bin_edges)
        ]
        firsts = (starts(list(map(math.prod, each))) for each in grids)
        return list(map(Level, *grids, *firsts))

    def _level(self, choose: Callable[[Sequence[int]], Any]) -> Level:
        sizes, tiles, bins, *firsts = zip(*self._levels, strict=True)
        grids = (list(map(choose, zip(*each, strict=True))) for each in (sizes, tiles, bins))
        return Level(*grids, *map(choose, firsts))
