"""Adds up a tile in shared memory, in any dtype and on any card.

A subwarp takes a sample, and its lanes the channels. All subwarps add to their first corner, then
to their second, and so on. Two of them would meet at a pixel only if their samples had the same
first corner, so such samples are added to each other beforehand, in registers.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxdeform._mosaic import registers, shared_memory, warp
from jaxdeform._mosaic.loops import unrolled, while_any
from jaxdeform._mosaic.ptx import WARP
from jaxdeform._sampling.scatter.adder import Adder, Piece, Round, Task
from jaxdeform._sampling.scatter.tiles import Tiles
from jaxdeform._shapes.indexing import Index, cdiv, every, pick, ravel, split_index, unravel, within


@dataclasses.dataclass(frozen=True)
class InShared(Adder):
    name = "shared-memory"
    loads_ahead = True

    unrolled_axes: int  # the last ones, whose corners are all in registers at once
    pieces_in_flight: int

    def array(self, tiles: Tiles) -> Any:
        vectors = warp.IN_A_WARPGROUP * tiles.pixels * self.subwarp.lanes
        return shared_memory.array(vectors, jnp.float32, self.subwarp.width)

    def add_up(self, task: Task) -> None:
        pieces, vector = self._pieces(task), self.subwarp.vector(task.slab)
        in_flight = min(self.pieces_in_flight, pieces)

        def clear(i: Index, _: None) -> None:
            index, exists = self._piece(task, i)[1:]
            shared_memory.store(task.shared, index, registers.zeros(self.subwarp.width), exists)

        def write(i: Index, _: None) -> None:
            places = (self._piece(task, i * in_flight + j) for j in range(in_flight))
            load = functools.partial(shared_memory.load, task.shared)
            task.write([Piece(pixel, vector, load(at, exists)) for pixel, at, exists in places])

        def load(row: Array) -> list[Array]:
            starts = (self.subwarp.broadcast(row, i) for i in range(self.subwarp.lanes))
            return [task.load(start, vector) for start in starts]

        unrolled(pieces, clear, None, in_flight)
        warp.sync()
        task.in_rounds(load, lambda samples, rows, _: self._add(task, samples, rows), None)
        unrolled(cdiv(pieces, in_flight), write, None)

    def _add(self, task: Task, samples: Round, rows: list[Array]) -> None:
        subwarp, halo = self.subwarp, task.tiles.halo
        # One word says where a sample is, whether it leads those in its cell, and which is next.
        sizes = [2 * edge for edge in task.tiles.edges]
        cell = jnp.where(samples.valid, ravel([i + halo for i in samples.low], sizes), 0)
        key = jnp.where(samples.valid, cell * subwarp.lanes + subwarp.lane(), -1 - warp.lane())
        peers = warp.match(key)
        follower = warp.first_of(peers & (-2 << warp.lane()))
        leads = samples.valid & (warp.count_before(peers) == 0)
        fields = -1, 2, 2 * WARP
        word = ravel((cell, leads.astype(jnp.int32), follower), fields)

        for lane, row in enumerate(rows):
            its_word, fractions = subwarp.broadcast((word, samples.fractions), lane)
            weight = samples.weight
            weight = subwarp.broadcast(weight, lane) if isinstance(weight, Array) else weight
            cell, leads, follower = unravel(its_word, fields)
            low = [i - halo for i in unravel(cell, sizes)]
            follower = (follower & -subwarp.lanes) + subwarp.lane()
            self._add_corners(task, row, low, fractions, weight, leads != 0, follower)

    def _add_corners(
        self,
        task: Task,
        row: Array,
        low: Sequence[Array],
        fractions: Sequence[Array],
        weight: Any,
        leads: Array,
        follower: Array,
    ) -> None:
        sampler, edges, lanes = task.tiles.sampler, task.tiles.edges, self.subwarp.lanes
        span, outer = sampler.span, sampler.rank - self.unrolled_axes
        weights, row = list(map(sampler.interpolation.weights, fractions)), registers.widen(row)
        corners = list(itertools.product(range(span), repeat=self.unrolled_axes))

        def add_some(number: Index, _: None) -> None:
            steps = unravel(number + 0 * follower, (span,) * outer) if outer else []
            scale = math.prod(map(pick, steps, [range(span)] * outer, weights), start=weight)
            factors = (math.prod(each, start=scale) for each in itertools.product(*weights[outer:]))
            terms = _with_followers([registers.scale(row, factor) for factor in factors], follower)
            first = [*map(jnp.add, low, steps), *low[outer:]]
            index = self._index(task, ravel(first, edges))
            wanted = every([leads, *map(within, first[:outer], edges)])
            inside = [
                [within(i + step, edge) for step in range(span)]
                for i, edge in zip(first[outer:], edges[outer:], strict=True)
            ]
            for corner, term, each in zip(corners, terms, itertools.product(*inside), strict=True):
                offset, where = ravel(corner, edges[outer:]) * lanes, every([wanted, *each])
                before = shared_memory.load(task.shared, index, where, offset)
                shared_memory.store(task.shared, index, before + term, where, offset)
                warp.sync()

        unrolled(span**outer, add_some, None)

    def _index(self, task: Task, pixel: Array) -> Array:
        return (warp.index() * task.tiles.pixels + pixel) * self.subwarp.lanes + self.subwarp.lane()

    def _pieces(self, task: Task) -> int:
        """For each lane."""
        return cdiv(task.tiles.pixels * self.subwarp.lanes, WARP)

    def _piece(self, task: Task, i: Index) -> tuple[Array, Array, Array]:
        """Its pixel, its place in shared memory, and whether the tile has that."""
        pixel, _ = split_index(i * WARP + warp.lane(), self.subwarp.lanes)
        return pixel, self._index(task, pixel), pixel < task.tiles.pixels


def _with_followers(terms: list[Array], follower: Array) -> list[Array]:
    """Each lane's sums over itself, its follower, that one's follower, and so on.

    A lane with no follower names one past the warp. Each step doubles the lanes that a sum covers.
    """

    def double(state: tuple[list[Array], Array]) -> tuple[list[Array], Array]:
        terms, follower = state
        exists = follower < WARP
        terms = [registers.where(exists, t + warp.shuffle(t, follower), t) for t in terms]
        return terms, jnp.where(exists, warp.shuffle(follower, follower), follower)

    return while_any(lambda state: state[1] < WARP, double, (terms, follower))[0]
