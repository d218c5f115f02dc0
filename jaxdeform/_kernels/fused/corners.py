"""Reads the corners of a step's samples straight into a tile's slots."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxdeform._indexing import Index, split_index
from jaxdeform._kernels import lanes, tiles
from jaxdeform._kernels.lanes import Ref
from jaxdeform._kernels.patches import Patches
from jaxdeform._kernels.samples import Points, Sample
from jaxdeform._kernels.teams import Team
from jaxdeform._sampler import Sampler

_STAGGER = True


@dataclasses.dataclass(frozen=True)
class Corners:
    """Lanes in one group of channels work out a share each of the stencils that they all need."""

    sampler: Sampler
    x: Ref
    points: Points
    patches: Patches
    one_group_a_step: bool

    def pixel(self, tile: Array, r: Index) -> Array:
        """The output pixel, through all images, of this lane's row `r`."""
        return self.patches.pixel(tile * tiles.SIZE + tiles.row(r))

    def vector(self, chunk: Array, h: Index) -> Array:
        """The vector, among all channels, that this lane reads `h`-th."""
        return chunk * (tiles.SIZE // tiles.WIDTH) + tiles.vector(h ^ self._odd() if self._staggered else h)

    def places(self, tile: Array, chunk: Array, tap: Array) -> list[Any]:
        """This lane's share of the samples."""
        places = []
        for first in range(0, self._stencils, self._team.size):
            slot = first + self._team.member()
            image, query = split_index(self.pixel(tile, slot & 1), self.points.shape[1])
            places.append((image, query, self._place(chunk, slot >> 1)[0], tap))
        return places

    def numbers(self, *step: Array) -> list[Any]:
        return [self.points.take(*place) for place in self.places(*step)]

    def stencils(self, step, numbers) -> list[Any]:
        samples = [Sample.read(self.sampler, self.points, *p, n) for p, n in zip(self.places(*step), numbers)]
        return [(s.corners(self._team.vectors), s.weights()) for s in samples]

    def walk(self, count, step_of, visit, ahead) -> None:
        def numbers(i):
            return self.numbers(*step_of(i))

        def turn(i, state):
            if ahead == 0:
                own = self.stencils(step_of(i), numbers(i))
            elif ahead == 1:
                own, state = self.stencils(step_of(i), state), numbers(i + 1)
            else:
                own = state[0]
            if ahead == 2:
                slots = self.read(own, step_of(i)[1])
                state = self.stencils(step_of(i + 1), state[1]), numbers(i + 2)
                visit(i, lambda: slots)
            else:
                visit(i, lambda: self.read(own, step_of(i)[1]))
            return state

        zero = jnp.int32(0)
        state = None if ahead == 0 else numbers(zero) if ahead == 1 else (self.stencils(step_of(zero), numbers(zero)), numbers(zero + 1))
        lanes.loop(count, turn, state)

    def read(self, stencils: Sequence[Any], chunk: Array) -> list[tuple[list[Array], list[Array]]]:
        """Each slot's corners and their weights."""
        team = self._team
        shared = [team.share(own, member) for own in stencils for member in range(team.size)]
        slots = []
        for slot in range(4):
            (corners, weights), (_, column) = shared[slot % len(shared)], self._place(chunk, slot >> 1)
            where = [corner >= 0 for corner in corners]
            if self.one_group_a_step and team.vectors % 8:
                where = [w & (column < team.vectors) for w in where]
            values = [
                lanes.take(self.x, corner + column, tiles.WIDTH, where=w)
                for corner, w in zip(corners, where, strict=True)
            ]
            slots.append((values, weights))
        return slots

    def stagger(self, slots: Sequence[Array]) -> list[Array]:
        """From a tile's order of slots to the order in which this lane reads them, or back."""
        if not self._staggered:
            return list(slots)
        return [lanes.choose(self._odd() == 1, slots[i ^ 2], slots[i]) for i in range(4)]

    @property
    def _staggered(self) -> bool:
        return _STAGGER

    def _odd(self) -> Array:
        return (lanes.iota() >> 2) & 1

    def _place(self, chunk: Array, h: Index) -> tuple[Array, Array]:
        """A group, and a vector of it."""
        if not self.one_group_a_step:
            return split_index(self.vector(chunk, h), self._team.vectors)
        group, chunk = split_index(chunk, -(-self._team.vectors // 8))
        return lanes.zeros(dtype=jnp.int32) + group, self.vector(chunk, h)

    @property
    def _stencils(self) -> int:
        return 2 if self.one_group_a_step else 4

    @property
    def _team(self) -> Team:
        vectors = self.x.shape[-1] // tiles.WIDTH
        return Team(tiles.WIDTH, vectors, 2 if self.one_group_a_step else math.gcd(vectors, 4))
