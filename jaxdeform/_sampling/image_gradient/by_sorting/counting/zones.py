"""Cuts a sampler's cells into zones: consecutive cells, whose samples one block sorts."""

import dataclasses

from jax import Array

from jaxdeform._shapes.indexing import Shape, cdiv, pick, starts


@dataclasses.dataclass(frozen=True)
class Zones:
    cells: Shape  # of each level
    bits: Shape  # on each level, a zone has `2**bits` cells

    @property
    def count(self) -> int:
        return self._firsts[-1]

    @property
    def most_bits(self) -> int:
        return max(self.bits)

    def locate(self, cell: Array) -> Array:
        """A cell's zone and its place in that, joined."""
        firsts = starts(self.cells)
        first_cell, first_zone, bits = (
            pick(cell, firsts, values) for values in (firsts[:-1], self._firsts[:-1], self.bits)
        )
        zone = (cell - first_cell) >> bits
        return self.join(first_zone + zone, cell - first_cell - (zone << bits))

    def extent(self, zone: Array) -> tuple[Array, Array]:
        """A zone's first cell, and how many it has."""
        firsts = starts(self.cells)
        first_cell, end, first_zone, bits = (
            pick(zone, self._firsts, values)
            for values in (firsts[:-1], firsts[1:], self._firsts[:-1], self.bits)
        )
        first = first_cell + ((zone - first_zone) << bits)
        return first, (end - first).clip(max=1 << bits)

    def join(self, number: Array, place: Array) -> Array:
        """Any number, and a place in a zone, in one word."""
        return number << self.most_bits | place

    def split(self, word: Array) -> tuple[Array, Array]:
        return word >> self.most_bits, word & (2**self.most_bits - 1)

    @property
    def _firsts(self) -> list[int]:
        return starts([cdiv(n, 2**bits) for n, bits in zip(self.cells, self.bits, strict=True)])
