"""Cuts an attention's levels into squares of pixels, numbered through all levels."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxdeform._sampling.positions import LevelSampler
from jaxdeform._shapes.indexing import Shape, cdiv, pick, ravel, split_index

EDGE = 8  # of the largest square, whose float32 sums for 32 channels take 8 KB
# A square's samples are added one by one, so a dense level gets squares with about this many.
_USUAL_SAMPLES = 320


@dataclasses.dataclass(frozen=True)
class Level:
    """A level's squares. Fields are numbers outside a kernel, and a number a lane inside."""

    height: Any
    width: Any
    shift: Any  # the logarithm of a square's edge
    across: Any  # squares in a row
    first_square: Any
    first_pixel: Any
    first_point: Any

    @property
    def edge(self) -> Any:
        return 1 << self.shift

    def square_of(self, pixel: Sequence[Array]) -> Array:
        return self.first_square + ravel([i >> self.shift for i in pixel], (-1, self.across))

    def origin(self, square: Array) -> list[Array]:
        return [i << self.shift for i in split_index(square - self.first_square, self.across)]

    def pixel(self, origin: Sequence[Array], steps: Sequence[Array]) -> tuple[Array, list[Array]]:
        """A square's pixel, as a flat index, and how many there are from it to each far side."""
        sizes = self.height, self.width
        axes = zip(sizes, origin, steps, strict=True)
        room = [jnp.minimum(size - start, self.edge) - step for size, start, step in axes]
        return self.first_pixel + ravel(origin, sizes) + ravel(steps, sizes), room


@dataclasses.dataclass(frozen=True)
class Squares:
    sampler: LevelSampler
    levels: Sequence[Level]
    firsts: Sequence[int]  # each level's first square, and then their count

    @classmethod
    def of(cls, sampler: LevelSampler, queries: int) -> "Squares":
        levels, firsts, first_pixel, first_point = [], [0], 0, 0
        for size, points in zip(sampler.levels, sampler.points, strict=True):
            edge = _edge(size, queries * points)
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

    def level_of_square(self, square: Array) -> Level:
        return self._level(lambda values: pick(square, self.firsts, values))

    def _level(self, choose: Callable[[Sequence[int]], Any]) -> Level:
        return Level(*map(choose, zip(*map(dataclasses.astuple, self.levels), strict=True)))


def _edge(size: Shape, samples: int) -> int:
    edge = EDGE
    while edge > 2 and (edge + 1) ** 2 * samples > _USUAL_SAMPLES * math.prod(size):
        edge //= 2
    return edge
