"""Cuts an attention's levels into square tiles of pixels, numbered through all levels."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxdeform._sampling.positions import LevelSampler
from jaxdeform._shapes.indexing import cdiv, pick, ravel, split_index


@dataclasses.dataclass(frozen=True)
class Level:
    """A level's tiles. Fields are numbers outside a kernel, and a number a thread inside."""

    height: Any
    width: Any
    log_edge: Any
    across: Any  # tiles side by side
    first_tile: Any
    first_pixel: Any
    first_point: Any

    @property
    def edge(self) -> Any:
        return 1 << self.log_edge

    def tile_of(self, pixel: Sequence[Array]) -> Array:
        return self.first_tile + ravel([i >> self.log_edge for i in pixel], (-1, self.across))

    def origin(self, tile: Array) -> list[Array]:
        return [i << self.log_edge for i in split_index(tile - self.first_tile, self.across)]

    def pixel(self, origin: Sequence[Array], place: Sequence[Array]) -> tuple[Array, list[Array]]:
        """A tile's pixel, as a flat index, and how many there are from it to each far side."""
        sizes = self.height, self.width
        axes = zip(sizes, origin, place, strict=True)
        room = [jnp.minimum(size - start, self.edge) - i for size, start, i in axes]
        return self.first_pixel + ravel(origin, sizes) + ravel(place, sizes), room


@dataclasses.dataclass(frozen=True)
class LevelTiles:
    sampler: LevelSampler
    levels: Sequence[Level]
    firsts: Sequence[int]  # each level's first tile, and then their count

    @classmethod
    def of(cls, sampler: LevelSampler, edges: Sequence[int]) -> "LevelTiles":
        levels, firsts, first_pixel, first_point = [], [0], 0, 0
        for size, points, edge in zip(sampler.levels, sampler.points, edges, strict=True):
            down, across = (cdiv(n, edge) for n in size)
            grid = size[0], size[1], edge.bit_length() - 1, across
            levels.append(Level(*grid, firsts[-1], first_pixel, first_point))
            firsts.append(firsts[-1] + down * across)
            first_pixel, first_point = first_pixel + math.prod(size), first_point + points
        return cls(sampler, levels, firsts)

    @property
    def count(self) -> int:
        return self.firsts[-1]

    def level_of_point(self, point: Array) -> Level:
        return self._level(lambda values: self.sampler.on_level(point, values))

    def level_of_tile(self, tile: Array) -> Level:
        return self._level(lambda values: pick(tile, self.firsts, values))

    def _level(self, choose: Callable[[Sequence[int]], Any]) -> Level:
        return Level(*map(choose, zip(*map(dataclasses.astuple, self.levels), strict=True)))
