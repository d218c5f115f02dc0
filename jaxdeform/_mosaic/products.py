"""A warpgroup's products of `tiles`, by `mma` on any card or by `wgmma` on Hopper.

float32 is multiplied as tf32: the tensor cores cut off all but its first 10 bits of mantissa.
"""

import dataclasses
from collections.abc import Sequence

from jax import Array

from jaxdeform._mosaic import mma, registers, shared_memory, warp, wgmma
from jaxdeform._mosaic.tiles import ATOM, QUAD, ROWS, Tile

Sums = list[Array]


@dataclasses.dataclass(frozen=True)
class Mma:
    """Each warp multiplies its 16 rows, and loads all of the other matrix for itself."""

    def multiply(self, sums: Sums, a: Sequence[Array] | Tile, b: Tile) -> Sums:
        """sums + a @ b.T"""
        lane, sums = warp.lane(), list(sums)
        for h in range(b.vectors // QUAD):
            if isinstance(a, Tile):
                row = 16 * warp.index() + (lane & 15)
                left = [f for k in (0, 2) for f in _load(a, row, QUAD * h + k + (lane >> 4))]
            else:
                left = mma.in_order([_words(a[2 * h + r]) for r in (0, 1)])
            for n in range(b.rows // ATOM):
                right = _load(b, lane & 7, QUAD * h + (lane >> 3), atoms=n)
                for k in 0, 2:
                    own = slice(2 * n, 2 * n + 2)
                    sums[own] = mma.multiply(sums[own], left[2 * k : 2 * k + 4], right[k : k + 2])
        return sums

    def multiply_transposed(self, sums: Sums, a: Tile, b: Tile) -> Sums:
        """sums + a.T @ b, in 16 bits."""
        lane, sums = warp.lane(), list(sums)
        for atom in range(0, ROWS // ATOM, 2):
            row, vector = (lane & 7) + (lane >> 4) * ATOM, 2 * warp.index() + (lane >> 3 & 1)
            left = _load(a, row, vector, atom, transposed=True)
            for n in range(0, b.vectors, 2):
                right = _load(b, lane & 15, n + (lane >> 4), atom, transposed=True)
                for k in 0, 2:
                    own = slice(2 * n + k, 2 * n + k + 2)
                    sums[own] = mma.multiply(sums[own], left, right[k : k + 2])
        return sums

    def wait(self, sums: Sequence[Array] = ()) -> Sums:
        """For all products so far, after which `sums` may be read and their operands changed."""
        return list(sums)

    def publish(self) -> None:
        """Lets the warpgroup's products read what its threads have written to shared memory."""
        shared_memory.barrier()


@dataclasses.dataclass(frozen=True)
class Wgmma:
    """As `Mma`. These run in the background, and read a tile once for all four warps."""

    def multiply(self, sums: Sums, a: Sequence[Array] | Tile, b: Tile) -> Sums:
        return wgmma.multiply(sums, a, b)

    def multiply_transposed(self, sums: Sums, a: Tile, b: Tile) -> Sums:
        return wgmma.multiply(sums, a, b, transposed=True)

    def wait(self, sums: Sequence[Array] = ()) -> Sums:
        return wgmma.finish(sums)

    def publish(self) -> None:
        wgmma.fence()
        shared_memory.barrier()


Products = Mma | Wgmma


def _load(
    tile: Tile, row: Array, vector: Array, atoms: int = 0, transposed: bool = False
) -> list[Array]:
    return mma.load(tile.ref, tile.index(row, vector) + tile.distance(atoms), 4, transposed)


def _words(fragment: Array) -> list[Array]:
    numbers, run = registers.unpack(fragment), fragment.shape[1] // 4
    return [registers.pack(numbers[i : i + run]) for i in range(0, len(numbers), run)]
