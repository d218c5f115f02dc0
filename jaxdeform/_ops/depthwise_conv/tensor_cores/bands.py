"""A warp's correlation of one channel of a tile, as products with banded matrices.

For a row `w` of the window, an octet of targets is the sum over `d` of the source octet `d` further
on, times the 8x8 matrix `band[d][i, j] = w[8 * d + i - j]`, which is zero off the window. Most
of a band is zeros, but tensor cores multiply many times faster than threads do.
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
from jaxdeform._ops.depthwise_conv.tensor_cores.planes import (
    Octet,
    Plane,
    Region,
    TileShape,
    transpose,
)
from jaxdeform._ops.depthwise_conv.tensor_cores.threads import Threads
from jaxdeform._shapes.indexing import Index, Shape, cdiv, ravel, split_index, total, unravel


@dataclasses.dataclass(frozen=True)
class Bands:
    """A block's taps in shared memory, in pairs of neighbours, as a lane needs them."""

    channels: int
    size: Shape
    ref: Ref = None

    def array(self, dtype: DTypeLike) -> Any:
        return shared_memory.array(math.prod(self._shape), dtype, 2)

    def fill(self, threads: Threads, kernel: Region, flipped: bool) -> None:
        """Pair `k` of a row is its taps `k - 2` and `k - 1`, so its first and last are zeros."""
        channels, rows, pairs = self._shape

        def move(i: Index, _: None) -> None:
            row, pair, vector = unravel(threads.item(i), (rows, pairs, channels // SIDE))
            tap = (rows - 1 - row, self.size[1] - pair) if flipped else (row, pair - 2)
            view = kernel.view(SIDE, (0, *tap, vector * SIDE))
            taps = [view.read((0, 0)), view.read((0, 1))]
            for k, values in enumerate(transpose(taps[::-1] if flipped else taps)):
                index = ravel((vector * SIDE + k, row, pair), self._shape)
                shared_memory.store(self.ref, index, values, row < rows)

        unrolled(cdiv(rows * pairs * channels // SIDE, threads.count), move, None, unroll=4)

    def find(self, channel: Array, row: Index, tap: Array) -> Array:
        """The index of a `tap` and the next. Far off the window, it is that of a row's zeros."""
        return ravel((channel, row, jnp.clip(tap + 2, 0, self._shape[2] - 1)), self._shape)

    def load(self, index: Array, down: int = 0) -> Array:
        """The pair that is so many rows `down` from one that was found."""
        return shared_memory.load(self.ref, index, registers.always(), down * self._shape[2])

    @property
    def _shape(self) -> Shape:
        return self.channels, self.size[0], self.size[1] + 3


def correlate(
    source: Region,
    plane: Plane,
    bands: Bands,
    channel: Array,
    finish: Callable[[Index, Octet], None],
) -> None:
    """Calls `finish(row, sums)` once the plane is read. The last call for a row counts."""
    tile, reach = plane.planes.tile, plane.planes.reach

    def add_rows(strip: Index, count: int, state: tuple[list[Any], list[Octet]]) -> Any:
        (rows, sums), below = state, plane.below(strip)
        taps = (d * SIDE + mma.column() - mma.row() for d in range(reach))  # of `band[d].T`
        indices = [bands.find(channel, strip * tile.rows, tap) for tap in taps]
        for row in range(count):
            rows = [*rows, below.load(row + tile.rows - 1)]
            band = [bands.load(index, row) for index in indices]
            for i, d in enumerate(range(0, reach, 2)):
                pairs = zip(sums, rows, strict=True)
                sums = [mma.multiply(own, octets[i], band[d : d + 2]) for own, octets in pairs]
            rows = rows[1:]
        return rows, sums

    rows = [plane.load(row) for row in range(tile.rows - 1)]
    sums: list[Octet] = [[registers.zeros(2)] * 2] * tile.rows
    _, sums = plane.planes.down_window(add_rows, (rows, sums))
    warp.sync()
    for row, values in enumerate(sums):
        finish(row, values)

    # A band's zeros make NaN of an infinite pixel, in every column of the octets that read it.
    # So one column tells whether to start again, a tap at a time.
    def redo(row: Array, _: None) -> None:
        values = _by_taps(source, tile, bands, channel, row)
        warp.sync()
        finish(row, values)

    loop(any_not_finite([half for row in sums for half in row]) * tile.rows, redo, None)


def any_not_finite(fragments: Sequence[Array]) -> Array:
    """1 for a whole warp if the sum is not finite in some even column, and else 0."""
    finite = jnp.abs(registers.unpack(total(fragments))[0]) < jnp.inf
    return warp.anywhere(~finite)


def _by_taps(source: Region, tile: TileShape, bands: Bands, channel: Array, row: Array) -> Octet:
    """A row's sums from global memory, with no product but those of its windows."""

    def add_tap(i: Array, sums: Octet) -> Octet:
        down, across = split_index(i + registers.zeros(dtype=jnp.int32), bands.size[1])
        tap = registers.unpack(registers.widen(bands.load(bands.find(channel, down, across))))[0]

        def pixels(half: int) -> Array:
            image, top, left = tile.strip_start(half * SIDE + mma.row())
            view = source.view(1, (image, top + row + down, left + mma.column() + across, channel))
            return transpose([view.load((0, 0)), view.load((0, 1))])[0]

        return [sums[half] + registers.scale(pixels(half), tap) for half in (0, 1)]

    return loop(math.prod(bands.size), add_tap, [registers.zeros(2)] * 2)
