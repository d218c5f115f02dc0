"""Adds up a tile on tensor cores, as coefficients[pixel, sample] @ rows[sample, channel].

Each lane writes its sample's few coefficients into a matrix in shared memory, which is otherwise
zeros. The rows go straight from global memory into registers, where the sums are too.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxdeform._mosaic import mma, registers, shared_memory, warp
from jaxdeform._mosaic.loops import loop, unrolled
from jaxdeform._mosaic.mma import SIDE
from jaxdeform._mosaic.ptx import WARP
from jaxdeform._sampling.scatter.adder import Adder, Piece, Round, Warp
from jaxdeform._sampling.scatter.tiles import Tiles
from jaxdeform._shapes.indexing import Index, cdiv, every, ravel, unravel, within

QUAD = WARP // SIDE  # the lanes that share a row of a fragment
Sums = list[list[Array]]  # for each of a lane's vectors, and each eight pixels


@dataclasses.dataclass(frozen=True)
class Products(Adder):
    """A quad is its subwarp. A tile's pixels are a multiple of 16."""

    name = "products"

    dtype: str
    vectors: int  # of a slab, for each lane

    @property
    def slabs(self) -> int:
        return cdiv(self.subwarp.slabs, self.vectors)

    def array(self, tiles: Tiles) -> Any:
        return shared_memory.array(warp.IN_A_WARPGROUP * tiles.pixels * WARP, self.dtype)

    def start(self, own: Warp) -> Sums:
        def clear(i: Index, _: None) -> None:
            zeros = registers.zeros(SIDE, self.dtype)
            shared_memory.store(own.shared, _fragments(own) + i * WARP, zeros, registers.always())

        unrolled(own.tiles.pixels // SIDE, clear, None)
        warp.sync()
        return [[registers.zeros(self.subwarp.width)] * (own.tiles.pixels // SIDE)] * self.vectors

    def add(self, own: Warp, samples: Round, sums: Sums) -> Sums:
        tiles, vectors = own.tiles, self._vectors(own)
        starts = [warp.shuffle(samples.row, first + mma.row()) for first in range(0, WARP, SIDE)]
        rows = [[mma.transpose(own.load(row, vector)) for row in starts] for vector in vectors]

        low = _entry(own, ravel(samples.low, tiles.edges), warp.lane())
        coefficients = tiles.sampler.coefficients(samples.fractions, samples.weight)
        inside = [
            every([samples.valid, *map(within, map(jnp.add, samples.low, corner), tiles.edges)])
            for corner in tiles.sampler.corners
        ]

        def set_entries(numbers: list[Array]) -> None:
            for corner, number, where in zip(tiles.sampler.corners, numbers, inside, strict=True):
                offset = ravel(corner, tiles.edges) * WARP
                shared_memory.store(own.shared, low, number, where, offset)
            warp.sync()

        def multiply(_: Array, sums: Sums) -> Sums:
            sums, index, always = list(map(list, sums)), _fragments(own), registers.always()
            for i in range(0, tiles.pixels // SIDE, 2):
                a = [
                    shared_memory.load(own.shared, index, always, j * WARP, SIDE)
                    for j in (i, i + 1)
                ]
                for each, b in zip(sums, rows, strict=True):
                    each[i : i + 2] = mma.multiply_vectors(each[i : i + 2], a, b)
            return sums

        def add_one(lane: Array, sums: Sums) -> Sums:
            return self._add_one(own, samples, lane, sums)

        set_entries(coefficients)
        # The matrix's zeros would spread a NaN or an infinity over the tile.
        spreads = self._any_not_finite(rows)
        sums = loop(WARP * spreads, add_one, loop(1 - spreads, multiply, sums))
        warp.sync()
        set_entries([registers.zeros()] * len(inside))
        return sums

    def finish(self, own: Warp, sums: Sums, write: Callable[[list[Piece]], None]) -> None:
        write(
            [
                Piece(i * SIDE + mma.row(), vector, values)
                for vector, each in zip(self._vectors(own), sums, strict=True)
                for i, values in enumerate(each)
            ]
        )

    def _vectors(self, own: Warp) -> list[Array]:
        return [self.subwarp.vector(own.slab * self.vectors + i) for i in range(self.vectors)]

    def _any_not_finite(self, rows: list[list[Array]]) -> Array:
        """1 or 0. Tensor cores find that in the fewest instructions: as a product with zeros."""
        probe = [registers.zeros(self.subwarp.width)] * 2
        for b in rows:
            probe = mma.multiply_vectors(probe, [registers.zeros(SIDE, self.dtype)] * 2, b)
        anything = sum(registers.unpack(probe[0]), registers.zeros())
        return warp.reduce_max((anything != 0).astype(jnp.int32))

    def _add_one(self, own: Warp, samples: Round, lane: Array, sums: Sums) -> Sums:
        """One lane's sample, to its own pixels alone."""
        row, *low = (warp.shuffle(number, lane) for number in (samples.row, *samples.low))
        rows = [own.load(row, vector) for vector in self._vectors(own)]
        sums = list(map(list, sums))
        for i in range(own.tiles.pixels // SIDE):
            pixel = i * SIDE + mma.row()
            steps = map(jnp.subtract, unravel(pixel, own.tiles.edges), low)
            reads = every(within(step, own.tiles.sampler.span) for step in steps)
            factor = shared_memory.load(own.shared, _entry(own, pixel, lane), reads)
            for each, values in zip(sums, rows, strict=True):
                term = registers.scale(values, registers.widen(factor))
                each[i] = registers.where(reads, each[i] + term, each[i])
        return sums


def _entry(own: Warp, pixel: Array, lane: Array) -> Array:
    """A pixel's samples are in such an order that a lane loads all its fragments as one vector."""
    fragment, quad_lane, odd = unravel(lane, (QUAD, QUAD, 2))
    return (warp.index() * own.tiles.pixels + pixel) * WARP + quad_lane * SIDE + fragment * 2 + odd


def _fragments(own: Warp) -> Array:
    """That vector, for the first eight pixels."""
    return warp.index() * (own.tiles.pixels * QUAD) + warp.lane()
