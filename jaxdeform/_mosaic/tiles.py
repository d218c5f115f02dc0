"""The matrices that tensor cores multiply: tiles in shared memory, and 64 rows in registers.

All is counted in vectors of 16 bytes, so that it holds for 16-bit numbers and for float32.

In registers, a quad of four neighbouring lanes holds two rows. Fragment `2 * h + r` is a thread's
`vector(h)` of its `row(r)`. The tensor cores take a row's columns from the four lanes in turn, a
word or a pair of sums at a time. Rather than move numbers between lanes, the matrix on the other
side of the product is reordered to match: `interleave`.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxdeform._mosaic import registers, shared_memory
from jaxdeform._mosaic.memory import Ref
from jaxdeform._mosaic.ptx import VECTOR_BYTES, WARPGROUP
from jaxdeform._shapes.indexing import Index, split_index

ROWS = 64  # of a warpgroup's product
QUAD = 4
LINE = 8  # the vectors in 128 bytes, which are a cache line and all the banks
ATOM = 8  # the rows of a swizzle's pattern


@dataclasses.dataclass(frozen=True)
class Tile:
    """The `number`-th matrix of an array in shared memory, in Hopper's 128-byte swizzle.

    It is stored atom by atom, and an atom line by line. Each row of a line has its vectors in
    another order, so a column of vectors meets every bank once.
    """

    ref: Ref
    number: Index
    rows: int
    vectors: int  # in a row

    @staticmethod
    def array(count: int, rows: int, vectors: int, dtype: DTypeLike) -> Any:
        """The type of `count` tiles, for a kernel's `scratch`."""
        return shared_memory.array(count * rows * vectors, dtype, width(dtype))

    @property
    def start(self) -> Index:
        return self.number * (self.rows * self.vectors)

    def index(self, row: Any, vector: Any) -> Any:
        return self.start + self.distance(row >> 3, vector >> 3) + _within_line(row, vector)

    def distance(self, atoms: Any = 0, lines: Any = 0) -> Any:
        """From an `index` to the one so many atoms down and lines along."""
        return (atoms * self.vectors + lines * LINE) * ATOM

    def slice(self, k: Index, count: int) -> "Tile":
        """The `k`-th of `count` equal runs of its rows."""
        return Tile(self.ref, self.number * count + k, self.rows // count, self.vectors)

    def copy(self, source: Ref, row: Index, vector: Index, thread: Array, threads: int) -> None:
        """Starts to fill the tile from this corner of a matrix in global memory, by `cp.async`."""
        length, size = source.shape[1] // width(source.dtype), self.rows * self.vectors
        for first in range(0, size, threads):
            r, v = split_index(first + thread, self.vectors)
            there = (row + r) * length + vector + v
            shared_memory.start_copy(self.ref, self.index(r, v), source, there, r < self.rows)


def _within_line(row: Any, vector: Any) -> Any:
    return (row & (ATOM - 1)) * LINE + ((vector ^ row) & (LINE - 1))


def width(dtype: DTypeLike) -> int:
    """The numbers in a vector."""
    return VECTOR_BYTES // jnp.dtype(dtype).itemsize


def row(r: Index) -> Array:
    """Which of the 64 rows is this thread's row `r`. A warp has 16 rows, and 8 quads."""
    return (registers.thread_index() >> 5) * 16 + r * 8 + ((registers.thread_index() >> 2) & 7)


def vector(h: Index) -> Array:
    """Which vector of a row is this thread's `h`-th."""
    return h * QUAD + (registers.thread_index() & (QUAD - 1))


def interleave(array: Array, axis: int, run: int) -> Array:
    """Outside a kernel, from the order of vectors to that of lanes which take a `run` in turn."""
    order = jnp.arange(array.shape[axis]).reshape(-1, QUAD, width(array.dtype) // run, run)
    # XLA takes several times as long over the same thing as a transposition.
    return jnp.take(array, order.swapaxes(1, 2).ravel(), axis, mode="clip")


def zeros(columns: int) -> list[Array]:
    """A product's sums. Pair `2 * n + r` is of the thread's row `r` and the `n`-th 8 columns."""
    return [registers.zeros(2)] * (ROWS * columns // (2 * WARPGROUP))


def as_fragments(sums: Sequence[Array], width: int) -> list[Array]:
    """For a product whose columns were interleaved in pairs."""
    firsts = range(0, len(sums), width)
    return [registers.pack(sums[h + r : h + width : 2]) for h in firsts for r in (0, 1)]
