"""A tile in shared memory with a plane for each channel, which is how tensor cores need it.

A chunk is 8 pixels of a row, and one vector of a plane. A strip is a few rows. A matrix product
takes the same row of each of a tile's 16 strips, so what a warp has loaded for one row of the
window is what a strip's next row needs for another. The first 8 strips are the upper half of the
product, and the rest the lower.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxdeform._mosaic import mma, registers, shared_memory, warp
from jaxdeform._mosaic.loops import loop, unrolled
from jaxdeform._mosaic.memory import Ref
from jaxdeform._mosaic.mma import SIDE
from jaxdeform._mosaic.ptx import WARPGROUP
from jaxdeform._ops.depthwise_conv.sliding import Progression
from jaxdeform._ops.depthwise_conv.view import View
from jaxdeform._shapes.indexing import Index, Shape, cdiv, even_part, unravel

Chunk = Sequence[Array]  # of all strips: the fragments of the upper half and of the lower


@dataclasses.dataclass(frozen=True)
class Tile:
    channels: int  # 8, 16 or 32
    images: int  # 1, or one for each half
    strip: int  # its rows: 1, 2 or 4
    chunks: int  # in a row

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.images, 2 * SIDE * self.strip // self.images, SIDE * self.chunks

    def counts(self, shape: Shape) -> Shape:
        """The tiles along each axis of `(images, rows, columns, channels)`."""
        return tuple(map(cdiv, shape, (*self.shape, self.channels)))


class Region(NamedTuple):
    """The part of an `(images, rows, columns, channels)` ref from a corner on, which may be outside."""

    ref: Ref
    image: Array
    row: Array
    column: Array
    channel: Array

    def view(self, width: int, place: Sequence[Index], exists: Any = True) -> View:
        """`width` channels, from the `place` that is so far from the corner along each axis."""
        zero, (images, rows, columns, channels) = registers.zeros(dtype=jnp.int32), self.ref.shape
        image, row, column, channel = (zero + a + b for a, b in zip(self[1:], place, strict=True))
        image = jnp.where((channel < channels) & exists, image, images)
        axes = Progression(row, 1, rows), Progression(column, 1, columns)
        return View(self.ref, width, image, axes, channel >> (width.bit_length() - 1))


@dataclasses.dataclass(frozen=True)
class Planes:
    """Those of a tile, and of the halo that a window of `size` adds to it."""

    tile: Tile
    size: Shape = (1, 1)
    ref: Ref = None

    @property
    def rows(self) -> int:
        return self.tile.shape[1] + self.size[0] - 1

    @property
    def chunks(self) -> int:
        return cdiv(self.tile.shape[2] + self.size[1] - 1, SIDE)

    def array(self, dtype: DTypeLike) -> Any:
        return shared_memory.array(self._index(self.tile.channels, 0, 0, 0), dtype, SIDE)

    def read(self, region: Region, passes: Sequence[Index]) -> list[list[Array]]:
        """In each pass a thread loads 8 channels of a chunk's pixels."""
        items = (self._item(self.rows, self.chunks, number) for number in passes)
        views = [region.view(SIDE, place, exists) for place, _, exists in items]
        return [[view.read((0, pixel)) for pixel in range(SIDE)] for view in views]

    def write(self, passes: Sequence[Index], loaded: list[list[Array]]) -> None:
        """Transposes what was `read`, in registers, and stores it in the planes."""
        for number, pixels in zip(passes, loaded, strict=True):
            _, index, exists = self._item(self.rows, self.chunks, number)
            for channel, chunk in enumerate(transpose(pixels)):
                shared_memory.store(self.ref, index, chunk, exists, channel * self._plane_pitch)

    @property
    def passes(self) -> int:
        return self._passes(self.rows, self.chunks)

    def fill(self, region: Region, batch: int, start: int = 0) -> None:
        if start == self.passes:
            return
        batch = even_part(self.passes - start, batch)

        def move(i: Index, _: None) -> None:
            passes = [start + i * batch + k for k in range(batch)]
            self.write(passes, self.read(region, passes))

        unrolled(cdiv(self.passes - start, batch), move, None)

    def drain(self, region: Region) -> None:
        """The inverse of `fill`, without the halo."""
        size = self.tile.shape[1], self.tile.chunks

        def move(i: Index, _: None) -> None:
            place, index, exists = self._item(*size, i)
            offsets = (channel * self._plane_pitch for channel in range(SIDE))
            chunks = [shared_memory.load(self.ref, index, exists, offset) for offset in offsets]
            view = region.view(SIDE, place, exists)
            for pixel, channels in enumerate(transpose(chunks)):
                view.store((0, pixel), channels)

        unrolled(self._passes(*size), move, None)

    def load_row(self, channel: Array, row: Index, transposed: bool = False) -> list[Chunk]:
        """A row of every strip. Those past a strip's end are the next strips', or the halo's."""
        chunks: list[Chunk] = []
        index = self._load_index(channel, row)
        for first in range(0, self.chunks, 2):
            count = 2 * min(2, self.chunks - first)
            fragments = mma.load(self.ref, index + first, count, transposed)
            chunks += [fragments[i : i + 2] for i in range(0, count, 2)]
        return chunks

    def load_columns(self, channel: Array, row: Index) -> list[list[Array]]:
        """The same, transposed, as the left factor of a product for every two chunks."""
        half, chunk, strip = unravel(warp.lane(), (2, 2, SIDE))
        index = self._index(channel, *self.strip_start(half, strip), chunk)
        index += self._index(0, 0, row, 0)
        return [mma.load(self.ref, index + first, 4, True) for first in range(0, self.chunks, 2)]

    def load(self, channel: Array, row: Index, chunk: Index) -> Chunk:
        return mma.load(self.ref, self._load_index(channel, row) + chunk, 2)

    def store(self, channel: Array, row: Index, chunk: Index, values: Chunk) -> None:
        for half, fragment in enumerate(values):
            index = self._index(channel, *self.strip_start(half, mma.row()), chunk)
            mma.store(self.ref, index + self._index(0, 0, row, 0), fragment)

    def strip_start(self, half: Index, strip: Array) -> tuple[Index, Array]:
        """The image and the row."""
        if self.tile.images == 2:
            return half, strip * self.tile.strip
        return 0, (half * SIDE + strip) * self.tile.strip

    def _load_index(self, channel: Array, row: Index) -> Array:
        chunk, half, strip = unravel(warp.lane(), (2, 2, SIDE))
        start = self._index(channel, *self.strip_start(half, strip), chunk)
        return start + self._index(0, 0, row, 0)

    def _passes(self, rows: int, chunks: int) -> int:
        return cdiv(self.tile.images * rows * chunks * self.tile.channels // SIDE, WARPGROUP)

    def _item(self, rows: int, chunks: int, number: Index) -> tuple[Sequence[Array], Array, Array]:
        """A thread's place in a pass, its index, and whether it has one."""
        shape = self.tile.images, rows, chunks, self.tile.channels // SIDE
        image, row, chunk, vector = unravel(number * WARPGROUP + registers.thread_index(), shape)
        index = self._index(vector * SIDE, image, row, chunk)
        return (image, row, chunk * SIDE, vector * SIDE), index, image < shape[0]

    def _index(self, channel: Index, image: Index, row: Index, chunk: Index) -> Any:
        strip, row = row >> (self.tile.strip.bit_length() - 1), row & (self.tile.strip - 1)
        # The 8 threads of one access in `fill` share the banks out among their channels.
        skew = (channel >> 3) * (SIDE * SIDE // self.tile.channels)
        plane = channel * self._plane_pitch + skew + image * (self._plane_pitch // self.tile.images)
        return plane + strip * self._strip_pitch + row * self.chunks + chunk

    @property
    def _strip_pitch(self) -> int:
        return self.tile.strip * self.chunks | 1  # odd, so a fragment's rows meet different banks

    @property
    def _plane_pitch(self) -> int:
        strips, rows = divmod(self.rows - 1, self.tile.strip)
        return self.tile.images * (strips * self._strip_pitch + (rows + 1) * self.chunks)


def transpose(vectors: Sequence[Array]) -> list[Array]:
    """Of the matrix whose rows are a thread's vectors."""
    return [registers.pack(column) for column in zip(*map(registers.unpack, vectors), strict=True)]
