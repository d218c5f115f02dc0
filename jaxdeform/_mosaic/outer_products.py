"""Sums of `a.T @ b` over tiles of 64 rows, where `a` is one line wide.

`add` waits for the warpgroup, which has just written `a`. The sums come out as `Pieces`, in
`shares` that are still to be added.
"""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxdeform._mosaic import mma, registers, shared_memory, tiles, warp
from jaxdeform._mosaic.products import Products, Sums
from jaxdeform._mosaic.tiles import ATOM, LINE, QUAD, ROWS, Tile
from jaxdeform._shapes.indexing import Index, split_index

_SIDE = 32  # the float32s in a line
MAX_FLOAT32_COLUMNS = warp.IN_A_WARPGROUP * _SIDE


class Pieces(NamedTuple):
    """A thread's vectors of the sums."""

    share: Index  # which may be past the last, in a warp that had no work
    row: Array
    vector: Array  # of the row, in units of the values
    values: dict[tuple[int, int], Array]  # by how many rows and vectors each is past that place


@dataclasses.dataclass(frozen=True)
class Halves:
    """Tensor cores can read 16-bit tiles transposed."""

    products: Products
    columns: int
    shares = 1

    def zeros(self) -> Sums:
        return tiles.zeros(self.columns)

    def add(self, sums: Sums, a: Tile, b: Tile) -> Sums:
        self.products.publish()
        return self.products.multiply_transposed(sums, a, b)

    def pieces(self, sums: Sums) -> Pieces:
        pairs = enumerate(self.products.wait(sums))
        values = {(ATOM * (k & 1), QUAD * (k >> 1)): pair for k, pair in pairs}
        return Pieces(0, tiles.row(0), tiles.vector(0), values)


@dataclasses.dataclass(frozen=True)
class Floats:
    """No instruction transposes float32, so threads load plain vectors, and each number of a vector
    goes to another `mma`. A warp sums 32 x 32 for one line of `b`, over a share of the rows.
    """

    columns: int

    @property
    def shares(self) -> int:
        return MAX_FLOAT32_COLUMNS // self.columns

    def zeros(self) -> Sums:
        return [registers.zeros(2)] * 16

    def add(self, sums: Sums, a: Tile, b: Tile) -> Sums:
        shared_memory.barrier()
        (share, line), sums = self._place(), list(sums)
        atoms, works = ROWS // ATOM // self.shares, share < self.shares

        def load(tile: Tile, line: Index, atom: int, k: int) -> list[Array]:
            # The lanes of a quad take every second row, and so meet different banks.
            index = tile.index(mma.column() + k, mma.row()) + tile.distance(share * atoms, line)
            vector = shared_memory.load(tile.ref, index, works, offset=tile.distance(atom))
            return [registers.pack([number]) for number in registers.unpack(vector)]

        # Four rows at a time, since eight would take operands from two vectors, and so moves.
        for atom, k in np.ndindex(atoms, 2):
            left, right = load(a, 0, atom, k), load(b, line, atom, k)
            for m, n in np.ndindex(2, 4):
                own = slice(8 * m + 2 * n, 8 * m + 2 * n + 2)
                sums[own] = mma.multiply(sums[own], left[2 * m : 2 * m + 2], [right[n]])
        return sums

    def pieces(self, sums: Sums) -> Pieces:
        (share, line), values = self._place(), {}
        for m, r in np.ndindex(2, 2):
            pairs = map(registers.unpack, sums[8 * m + r : 8 * m + 8 : 2])
            for k, numbers in enumerate(zip(*pairs, strict=True)):
                values[2 * m + r, k] = registers.pack(numbers)
        return Pieces(share, QUAD * mma.row(), line * LINE + mma.column(), values)

    def _place(self) -> tuple[Array, Array]:
        return split_index(warp.index(), self.columns // _SIDE)


def of(products: Products, dtype: DTypeLike, columns: int) -> Halves | Floats:
    """For a `b` of so many columns."""
    return Floats(columns) if dtype == jnp.float32 else Halves(products, columns)
