"""Reads the corners of a step's samples straight into a tile's slots.

That is three calls: `numbers`, `stencils` and `read`. The fused kernels have few warps to hide a
wait for memory, so they make each call as far ahead of the next as their registers allow.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxdeform._kernels import lanes, tiles
from jaxdeform._kernels.lanes import Ref
from jaxdeform._kernels.samples import Points, Sample
from jaxdeform._kernels.teams import Team, scaled
from jaxdeform._sampling.sampler import Sampler
from jaxdeform._shapes.indexing import Index, cdiv, split_index

_VECTORS = tiles.SIZE // tiles.WIDTH  # in a chunk


class Step(NamedTuple):
    tile: Array
    chunk: Array
    tap: Array


class Slot(NamedTuple):
    """A vector of each of a sample's corners. Only the first is cleared if it is outside.

    Clearing takes instructions, and leaving a term out does not.
    """

    corners: list[Array]
    weights: list[Array]
    values: list[Array]

    def blend(self) -> Array:
        total = scaled(self.values[0], self.weights[0])
        for corner, weight, values in list(zip(*self, strict=True))[1:]:
            inside = lanes.pack([corner >= 0] * tiles.WIDTH)
            total = jnp.where(inside, total + scaled(values, weight), total)
        return total.astype(self.values[0].dtype)


@dataclasses.dataclass(frozen=True)
class Corners:
    """Lanes in one group of channels work out a share each of the stencils that they all need."""

    sampler: Sampler
    x: Ref
    points: Points
    pixel: Callable[[Array, Array], Array]  # of a tile's row, through all images or past them
    one_group_a_step: bool

    def vector(self, chunk: Array, h: Index) -> Array:
        """The vector, among all channels, that this lane reads `h`-th.

        Odd quads start with the other half of a cache line, which is in other banks.
        """
        return chunk * _VECTORS + tiles.vector(h ^ _odd_quad())

    def numbers(self, step: Step) -> list[Any]:
        """The offsets and masks of this lane's share of the samples."""
        return [self.points.take(*place) for place in self._places(step)]

    def stencils(self, step: Step, numbers: Sequence[Any]) -> list[Any]:
        pairs = zip(self._places(step), numbers, strict=True)
        samples = [Sample.read(self.sampler, self.points, *place, numbers=n) for place, n in pairs]
        return [(sample.corners(self._team.vectors), sample.weights()) for sample in samples]

    def read(self, stencils: Sequence[Any], chunk: Array, r: int) -> list[Slot]:
        """The two slots of row `r`, in the order of `vector`."""
        team = self._team
        owners = [divmod(slot, team.size) for slot in range(r, self._stencils, 2)]
        shared = [team.share(stencils[i], member) for i, member in owners]
        slots = []
        for h in 0, 1:
            (corners, weights), (_, column) = shared[h % len(shared)], self._place(chunk, h)
            where = column < team.vectors if team.vectors % _VECTORS else lanes.iota() >= 0
            values = [
                lanes.take(self.x, jnp.maximum(corner, 0) + column, tiles.WIDTH, where=where)
                if i
                else lanes.take(self.x, corner + column, tiles.WIDTH, where=where & (corner >= 0))
                for i, corner in enumerate(corners)
            ]
            slots.append(Slot(corners, weights, values))
        return slots

    def _places(self, step: Step) -> list[Any]:
        places = []
        for first in range(0, self._stencils, self._team.size):
            slot = first + self._team.member()
            pixel = self.pixel(step.tile, tiles.row(slot & 1))
            image, query = split_index(pixel, self.points.shape[1])
            places.append((image, query, self._place(step.chunk, slot >> 1)[0], step.tap))
        return places

    def _place(self, chunk: Array, h: Index) -> tuple[Array, Array]:
        """A group, and a vector of it."""
        if not self.one_group_a_step:
            return split_index(self.vector(chunk, h), self._team.vectors)
        group, chunk = split_index(chunk, cdiv(self._team.vectors, _VECTORS))
        return lanes.zeros(dtype=jnp.int32) + group, self.vector(chunk, h)

    @property
    def _stencils(self) -> int:
        """How many a lane needs: one for each row, or one for each slot."""
        return 2 if self.one_group_a_step else 4

    @property
    def _team(self) -> Team:
        vectors = self.x.shape[-1] // tiles.WIDTH
        return Team(tiles.WIDTH, vectors, 2 if self.one_group_a_step else math.gcd(vectors, 4))


def stagger(row: Sequence[Array]) -> list[Array]:
    """A row's two slots, from the order of `Corners.vector` to that of the tile, or back."""
    return [lanes.choose(_odd_quad() == 1, row[1 - h], row[h]) for h in (0, 1)]


def blend_tile(rows: Sequence[Sequence[Slot]]) -> Array:
    """The columns, from both rows of `Corners.read`."""
    blended = [[slot.blend() for slot in row] for row in rows]
    return tiles.join([slot for pair in zip(*map(stagger, blended), strict=True) for slot in pair])


def _odd_quad() -> Array:
    return (lanes.iota() >> 2) & 1
