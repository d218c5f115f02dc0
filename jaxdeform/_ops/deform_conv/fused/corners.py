"""Loads the corners of a step's samples, and blends them straight into a tile's fragments.

Loading is three calls: `numbers`, `stencils` and `load`. The fused kernels have few warps to hide a
wait for memory, so they make each call as far ahead of the next as their registers allow.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxdeform._mosaic import memory, registers, tiles
from jaxdeform._mosaic.memory import Ref
from jaxdeform._mosaic.subwarp import Subwarp
from jaxdeform._mosaic.tiles import LINE, QUAD
from jaxdeform._sampling.sampler import Sampler
from jaxdeform._sampling.samples import Points, Sample
from jaxdeform._shapes.indexing import Index, cdiv, split_index

# Tensor cores cut float32 down to tf32, which takes this much of a number on average. Adding it to
# a sample's weight beforehand rounds the sample, with no instruction for each channel. It is under
# one unit in tf32's last place, so a sample that tf32 holds exactly stays as it is.
_CUT = 2**-11 / (2 * math.log(2))


class Step(NamedTuple):
    pixel_tile: Array
    channel_tile: Array
    tap: Array


class Corners(NamedTuple):
    """What blends into one fragment. Only the first corner is cleared if it is outside.

    Clearing takes instructions, and leaving a term out does not.
    """

    rows: list[Array]
    coefficients: list[Array]
    values: list[Array]

    def blend(self) -> Array:
        total = registers.scale(self.values[0], self.coefficients[0])
        for row, coefficient, values in list(zip(*self, strict=True))[1:]:
            inside = registers.pack([row >= 0] * values.shape[1])
            total = jnp.where(inside, total + registers.scale(values, coefficient), total)
        return total.astype(self.values[0].dtype)


@dataclasses.dataclass(frozen=True)
class CornerLoader:
    """Lanes in one group of channels divide up the stencils that they all need."""

    sampler: Sampler
    x: Ref
    points: Points
    pixel: Callable[[Array, Array], Array]  # of a tile's row, through all images or past them
    one_group_a_step: bool

    def vector(self, channel_tile: Index, h: Index) -> Array:
        """The vector, among all channels, that this thread loads `h`-th.

        Odd quads start with the other half of a cache line, which is in other banks.
        """
        return channel_tile * LINE + tiles.vector(h ^ _odd_quad())

    def numbers(self, step: Step) -> list[Any]:
        """The offsets and masks of the samples whose stencils this thread works out."""
        return [self.points.load(*place) for place in self._places(step)]

    def stencils(self, step: Step, numbers: Sequence[Any]) -> list[Any]:
        pairs = zip(self._places(step), numbers, strict=True)
        samples = [Sample.at(self.sampler, self.points, *place, numbers=n) for place, n in pairs]
        vectors, scale = self._subwarp.vectors, 1 + _CUT if self.x.dtype == jnp.float32 else 1
        return [(s.corners(vectors), s.stencil.coefficients(s.weight * scale)) for s in samples]

    def load(self, stencils: Sequence[Any], channel_tile: Array, r: int) -> list[Corners]:
        """For the two fragments of row `r`, in the order of `vector`."""
        subwarp = self._subwarp
        owners = [divmod(k, subwarp.lanes) for k in range(r, self._stencil_count, 2)]
        needed = [subwarp.broadcast(stencils[i], lane) for i, lane in owners]
        load, fragments = functools.partial(memory.load, self.x, width=subwarp.width), []
        for h in 0, 1:
            (rows, coefficients), (_, vector) = (
                needed[h % len(needed)],
                self._place(channel_tile, h),
            )
            ragged = subwarp.vectors % LINE
            where = vector < subwarp.vectors if ragged else registers.thread_index() >= 0
            values = [load(rows[0] + vector, where=where & (rows[0] >= 0))]
            values += [load(jnp.maximum(row, 0) + vector, where=where) for row in rows[1:]]
            fragments.append(Corners(rows, coefficients, values))
        return fragments

    def _places(self, step: Step) -> list[Any]:
        places = []
        for first in range(0, self._stencil_count, self._subwarp.lanes):
            fragment = first + self._subwarp.lane()
            pixel = self.pixel(step.pixel_tile, tiles.row(fragment & 1))
            image, query = split_index(pixel, self.points.shape[1])
            group, _ = self._place(step.channel_tile, fragment >> 1)
            places.append((image, query, group, step.tap))
        return places

    def _place(self, channel_tile: Array, h: Index) -> tuple[Array, Array]:
        """A group, and a vector of it."""
        if not self.one_group_a_step:
            return split_index(self.vector(channel_tile, h), self._subwarp.vectors)
        group, tile = split_index(channel_tile, cdiv(self._subwarp.vectors, LINE))
        return registers.zeros(dtype=jnp.int32) + group, self.vector(tile, h)

    @property
    def _stencil_count(self) -> int:
        """How many a thread needs: one for each row, or one for each fragment."""
        return 2 if self.one_group_a_step else 4

    @property
    def _subwarp(self) -> Subwarp:
        """The lanes that need the same stencils."""
        width = tiles.width(self.x.dtype)
        vectors = self.x.shape[-1] // width
        return Subwarp(width, vectors, 2 if self.one_group_a_step else math.gcd(vectors, QUAD))


def swap_in_odd_quads(row: Sequence[Array]) -> list[Array]:
    """A row's two fragments, from the order of `CornerLoader.vector` to the tile's, or back."""
    return [registers.where(_odd_quad() == 1, row[1 - h], row[h]) for h in (0, 1)]


def blend_fragments(rows: Sequence[Sequence[Corners]]) -> list[Array]:
    """The columns, from both rows of `CornerLoader.load`."""
    blended = [[corners.blend() for corners in row] for row in rows]
    pairs = zip(*map(swap_in_odd_quads, blended), strict=True)
    return [fragment for pair in pairs for fragment in pair]


def _odd_quad() -> Array:
    return (registers.thread_index() >> 2) & 1
