"""A warp's correlation of one channel of a tile, as products with banded matrices.

For a row `w` of the window, a chunk of targets is the sum over `d` of the source chunk `d` further
on, times the 8x8 matrix `band[d][i, j] = w[8 * d + i - j]`, which is zero off the window.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxdeform._mosaic import mma, registers, shared_memory, warp
from jaxdeform._mosaic.loops import loop, unrolled
from jaxdeform._mosaic.memory import Ref
from jaxdeform._mosaic.mma import SIDE
from jaxdeform._mosaic.ptx import WARPGROUP
from jaxdeform._ops.depthwise_conv.planes import Chunk, Planes, Region, transpose
from jaxdeform._shapes.indexing import Index, Shape, cdiv, ravel, split_index, total, unravel, within

MOVE = False
Sums = list[list[Chunk]]  # for each row of a strip, and each chunk


@dataclasses.dataclass(frozen=True)
class Bands:
    """A block's taps in shared memory, each paired with the one before, as a lane needs them."""

    channels: int
    size: Shape
    ref: Ref = None

    def array(self, dtype: DTypeLike) -> Any:
        return shared_memory.array(math.prod(self._shape), dtype, 2)

    def fill(self, kernel: Region, flipped: bool) -> None:
        channels, rows, pairs = self._shape

        def move(i: Index, _: None) -> None:
            number = i * WARPGROUP + registers.thread_index()
            row, pair, vector = unravel(number, (rows, pairs, channels // SIDE))
            tap = (rows - 1 - row, self.size[1] - pair) if flipped else (row, pair)
            view = kernel.view(SIDE, (0, tap[0], tap[1] - 1, vector * SIDE))
            taps = [view.read((0, 0)), view.read((0, 1))]
            for k, values in enumerate(transpose(taps[::-1] if flipped else taps)):
                index = ravel((vector * SIDE + k, row, pair), self._shape)
                shared_memory.store(self.ref, index, values, row < rows)

        unrolled(cdiv(rows * pairs * channels // SIDE, WARPGROUP), move, None)

    def load(self, channel: Array, row: Index) -> list[Array]:
        """Each `band[d]`, transposed."""
        diagonal = mma.column() - mma.row()
        return [self.pair(channel, row, SIDE * d + diagonal) for d in range(reach(self.size))]

    def pair(self, channel: Array, row: Index, tap: Array) -> Array:
        """A tap and the next."""
        index = ravel((channel, row, tap + 1), self._shape)
        return shared_memory.load(self.ref, index, within(tap + 1, self._shape[2]))

    @property
    def _shape(self) -> Shape:
        return self.channels, self.size[0], self.size[1] + 1


def reach(size: Shape) -> int:
    """The source chunks that a chunk of targets reads."""
    return cdiv(SIDE + size[1] - 1, SIDE)


def correlate(
    source: Region,
    planes: Planes,
    bands: Bands,
    channel: Array,
    unroll: int,
    finish: Callable[[Index, Index, Chunk], None],
) -> None:
    """Calls `finish(row, chunk, sums)` once the plane is read. The last call for a chunk counts."""
    tile = planes.tile

    def add_row(row: Index, state: tuple[list[list[Chunk]], Sums]) -> Any:
        rows = [*state[0], planes.load_row(channel, row + (tile.strip - 1))]
        band = bands.load(channel, row)
        sums = [
            [_add_band(total, chunks, first, band) for first, total in enumerate(totals)]
            for chunks, totals in zip(rows, state[1], strict=True)
        ]
        return rows[1:], sums

    rows = [planes.load_row(channel, row) for row in range(tile.strip - 1)]
    sums: Sums = [[[registers.zeros(2)] * 2] * tile.chunks] * tile.strip
    _, sums = unrolled(planes.size[0], add_row, (rows, sums), unroll)
    warp.sync()
    for row, chunks in enumerate(sums):
        for chunk, values in enumerate(chunks):
            finish(row, chunk, values)

    # A band's zeros make NaN of an infinite pixel, in every column of the chunks that read it.
    # So one column tells whether to start again, a tap at a time.
    def redo(i: Array, _: None) -> None:
        row, chunk = split_index(i, tile.chunks)
        values = _by_taps(source, planes, bands, channel, row, chunk)
        warp.sync()
        finish(row, chunk, values)

    spoilt = any_not_finite([half for row in sums for chunk in row for half in chunk])
    loop(spoilt * tile.strip * tile.chunks, redo, None)


def any_not_finite(fragments: Sequence[Array]) -> Array:
    """1 for a whole warp if the sum is not finite in some even column, and else 0."""
    finite = jnp.abs(registers.unpack(total(fragments))[0]) < jnp.inf
    return warp.reduce_max((~finite).astype(jnp.int32))


def _add_band(sums: Chunk, chunks: list[Chunk], first: int, band: list[Array]) -> Chunk:
    """Two chunks go in one product if they were loaded together, and so need not be moved."""
    d = 0
    while d < len(band):
        count = 1 if (first + d) % 2 and (len(band) % 2 or not MOVE) else min(2, len(band) - d)
        sources = [half for chunk in chunks[first + d :][:count] for half in chunk]
        sums, d = mma.multiply(sums, sources, band[d : d + count]), d + count
    return sums


def _by_taps(
    source: Region, planes: Planes, bands: Bands, channel: Array, row: Array, chunk: Array
) -> Chunk:
    def add_tap(i: Array, sums: Chunk) -> Chunk:
        down, across = split_index(i + registers.zeros(dtype=jnp.int32), planes.size[1])
        tap = registers.unpack(registers.widen(bands.pair(channel, down, across)))[0]

        def pixels(half: int) -> Array:
            image, top = planes.strip_start(half, mma.row())
            column = chunk * SIDE + mma.column() + across
            view = source.view(1, (image, top + row + down, column, channel))
            return transpose([view.load((0, 0)), view.load((0, 1))])[0]

        return [sums[half] + registers.scale(pixels(half), tap) for half in (0, 1)]

    return loop(math.prod(planes.size), add_tap, [registers.zeros(2)] * 2)
