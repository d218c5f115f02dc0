"""Cuts a sampler's cells into bands: consecutive cells, whose samples one block sorts."""

import dataclasses

from jax import Array

from jaxdeform._shapes.indexing import Shape, cdiv, pick, starts


@dataclasses.dataclass(frozen=True)
class Bands:
    cells: Shape  # of each level
    bits: Shape  # on each level, a band has `2**bits` cells

    @property
    def count(self) -> int:
        return self._firsts[-1]

    @property
    def most_bits(self) -> int:
        return max(self.bits)

    def locate(self, cell: Array) -> Array:
        """A cell's band and its place in that, joined."""
        firsts = starts(self.cells)
        first_cell, first_band, bits = (
            pick(cell, firsts, values) for values in (firsts[:-1], self._firsts[:-1], self.bits)
        )
        band = (cell - first_cell) >> bits
        return self.join(first_band + band, cell - first_cell - (band << bits))

    def extent(self, band: Array) -> tuple[Array, Array]:
        """A band's first cell, and how many it has."""
        firsts = starts(self.cells)
        first_cell, end, first_band, bits = (
            pick(band, self._firsts, values)
            for values in (firsts[:-1], firsts[1:], self._firsts[:-1], self.bits)
        )
        first = first_cell + ((band - first_band) << bits)
        return first, (end - first).clip(max=1 << bits)

    def join(self, number: Array, place: Array) -> Array:
        """Any number, and a place in a band, in one word."""
        return number << self.most_bits | place

    def split(self, word: Array) -> tuple[Array, Array]:
        return word >> self.most_bits, word & (2**self.most_bits - 1)

    @property
    def _firsts(self) -> list[int]:
        return starts([cdiv(n, 2**bits) for n, bits in zip(self.cells, self.bits, strict=True)])
