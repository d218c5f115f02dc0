"""A tile in shared memory with a plane for each channel, which is how tensor cores need it.

An octet is 8 pixels of a row, and one vector of a plane. A strip is a few octets, one below
another, and a tile is 16 strips. The 16 rows of a matrix product are the same row of each strip, so
what a warp has loaded for one row of the window is what the strips' next row needs for another. The
first 8 strips are the upper half of the product, and the rest the lower.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxdeform._mosaic import mma, registers, shared_memory, warp
from jaxdeform._mosaic.loops import unrolled
from jaxdeform._mosaic.memory import Ref
from jaxdeform._mosaic.mma import SIDE
from jaxdeform._ops.depthwise_conv.sliding import Progression
from jaxdeform._ops.depthwise_conv.tensor_cores.threads import Threads
from jaxdeform._ops.depthwise_conv.view import View
from jaxdeform._shapes.indexing import Index, Shape, cdiv, even_size, split_index, unravel

STRIPS = 2 * SIDE
Octet = Sequence[Array]  # one of each strip: the fragments of the upper half and of the lower
T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class TileShape:
    channels: int  # a power of two from 8 to 64
    strips: Shape  # along the images, the rows and the columns
    rows: int  # of a strip

    @property
    def shape(self) -> Shape:
        return self.strips[0], self.strips[1] * self.rows, self.strips[2] * SIDE

    def counts(self, shape: Shape) -> Shape:
        """The tiles along each axis of `(images, rows, columns, channels)`."""
        return tuple(map(cdiv, shape, (*self.shape, self.channels)))

    def strip_start(self, strip: Array) -> tuple[Array, Array, Array]:
        """The image, the row and the column."""
        image, down, across = unravel(strip, self.strips)
        return image, down * self.rows, across * SIDE


class Region(NamedTuple):
    """An `(images, rows, columns, channels)` ref from a corner on, which may be outside it."""

    ref: Ref
    image: Index
    row: Index
    column: Index
    channel: Index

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

    tile: TileShape
    size: Shape = (1, 1)
    ref: Ref = None
    threads: Threads = dataclasses.field(default_factory=Threads)

    @property
    def reach(self) -> int:
        """The octets under the windows of one octet."""
        return cdiv(SIDE + self.size[1] - 1, SIDE)

    @property
    def rows(self) -> int:
        return self.tile.shape[1] + self.size[0] - 1

    @property
    def octets(self) -> int:
        return self.tile.strips[2] + self.reach - 1

    @property
    def strip_pitch(self) -> int:
        return _staggered(self.tile.rows * self.octets, self.tile.strips[1:])

    @property
    def passes(self) -> int:
        """In each, a thread moves 8 channels of an octet's pixels."""
        return self._passes(self.rows, self.octets)

    def array(self, dtype: DTypeLike) -> Any:
        return shared_memory.array(self.tile.channels * self._plane_pitch + SIDE, dtype, SIDE)

    def read(self, region: Region, number: int) -> list[Array]:
        """A thread's pixels in a pass."""
        place, _, exists = self._item(self.rows, self.octets, number)
        view = region.view(SIDE, place, exists)
        return [view.read((0, pixel)) for pixel in range(SIDE)]

    def write(self, number: int, pixels: list[Array]) -> None:
        """Transposes what was `read`, in registers, and stores it in the planes."""
        _, index, exists = self._item(self.rows, self.octets, number)
        for channel, octet in enumerate(transpose(pixels)):
            shared_memory.store(self.ref, index, octet, exists, channel * self._plane_pitch)

    def prefetch(self, region: Region, number: int) -> None:
        """Eight threads, of this block and others, share a pixel's cache line. Each takes one."""
        (image, row, column, channel), _, exists = self._item(self.rows, self.octets, number)
        pixel = ((channel + region.channel) >> 3) & (SIDE - 1)
        region.view(SIDE, (image, row, column + pixel, channel), exists).prefetch()

    def drain(self, region: Region) -> None:
        """The inverse of `fill`, for the tile without its halo."""
        size = self.tile.shape[1], self.tile.strips[2]

        def move(i: Index, _: None) -> None:
            place, index, exists = self._item(*size, i)
            offsets = (channel * self._plane_pitch for channel in range(SIDE))
            octets = [shared_memory.load(self.ref, index, exists, offset) for offset in offsets]
            view = region.view(SIDE, place, exists)
            for pixel, channels in enumerate(transpose(octets)):
                view.store((0, pixel), channels)

        unrolled(self._passes(*size), move, None)

    def plane(self, channel: Array) -> "Plane":
        def start(strip: Array) -> Array:
            image, down, across = unravel(strip, self.tile.strips)
            return self._index(channel, image, 0, across) + down * self.strip_pitch

        lane = warp.lane()
        return Plane(
            self,
            straight=start(lane & (STRIPS - 1)) + (lane >> 4),
            transposed=start((lane >> 4) * SIDE + (lane & (SIDE - 1))),
            second=(lane >> 3) & 1,
            own=[start(half * SIDE + mma.row()) for half in (0, 1)],
        )

    def down_window(self, add_rows: Callable[[Index, int, T], T], state: T) -> T:
        """Takes the window's rows a strip's worth at a time: `add_rows(strip, count, state)`.

        After so many, each row of sources is back in the registers that it began in. Among them,
        addresses differ by constants.
        """
        whole, rest = divmod(self.size[0], self.tile.rows)
        state = unrolled(whole, lambda i, state: add_rows(i, self.tile.rows, state), state)
        return add_rows(whole, rest, state)

    def row_offset(self, row: Index) -> Index:
        """Rows past a strip's end are the next strips', or the halo's."""
        rows = self.tile.rows
        strip = row // rows if isinstance(row, int) else split_index(row, rows)[0]
        return row * self.octets + strip * (self.strip_pitch - rows * self.octets)

    def _passes(self, rows: int, octets: int) -> int:
        items = self.tile.shape[0] * rows * octets * self.tile.channels // SIDE
        return cdiv(items, self.threads.count)

    def _item(self, rows: int, octets: int, number: Index) -> tuple[Sequence[Array], Array, Array]:
        """A thread's place in a pass, its index, and whether it has one."""
        shape = self.tile.shape[0], rows, octets, self.tile.channels // SIDE
        image, row, octet, vector = unravel(self.threads.item(number), shape)
        index = self._index(vector * SIDE, image, row, octet)
        return (image, row, octet * SIDE, vector * SIDE), index, image < shape[0]

    def _index(self, channel: Array, image: Array, row: Index, octet: Array) -> Array:
        # The 8 threads of one access in a pass share the banks out among their channels.
        skew = (channel >> 3) * (SIDE * SIDE // self.tile.channels)
        plane = channel * self._plane_pitch + skew
        return plane + image * self._image_pitch + self.row_offset(row) + octet

    @property
    def _image_pitch(self) -> int:
        return _staggered(int(self.row_offset(self.rows - 1)) + self.octets, self.tile.strips)

    @property
    def _plane_pitch(self) -> int:
        return self.tile.shape[0] * self._image_pitch


@dataclasses.dataclass(frozen=True)
class Plane:
    """A warp's channel of the planes, with the indices that a lane gives for the strips' start."""

    planes: Planes
    straight: Array  # for both halves of an octet, and then of the next
    transposed: Array  # for the upper half twice, and then the lower
    second: Array  # 1 in the lanes of each repeat, which may so load the next octet
    own: Sequence[Array]  # for this lane's row of each half

    def below(self, strips: Index) -> "Plane":
        """For `load` and `load_columns`, so many strips further down."""
        offset = strips * self.planes.strip_pitch
        return dataclasses.replace(
            self, straight=self.straight + offset, transposed=self.transposed + offset
        )

    def load(self, row: int) -> list[list[Array]]:
        """The octets within a row's reach, two to a product."""
        index, reach = self.straight + self.planes.row_offset(row), self.planes.reach
        counts = {first: 2 * min(2, reach - first) for first in range(0, reach, 2)}
        return [mma.load(self.planes.ref, index + first, n) for first, n in counts.items()]

    def load_columns(self, row: int) -> list[list[Array]]:
        """The same, with each two transposed. An octet that is left over is paired with itself."""
        index, reach = self.transposed + self.planes.row_offset(row), self.planes.reach
        octets = [d + self.second if d + 1 < reach else d for d in range(0, reach, 2)]
        return [mma.load(self.planes.ref, index + octet, 4, True) for octet in octets]

    def load_own(self, row: Index, transposed: bool = False) -> Octet:
        return mma.load(self.planes.ref, self.straight + self.planes.row_offset(row), 2, transposed)

    def store(self, row: Index, values: Octet) -> None:
        for index, fragment in zip(self.own, values, strict=True):
            mma.store(self.planes.ref, index + self.planes.row_offset(row), fragment)


def fill(inputs: Sequence[tuple[Planes, Region]], batch: int) -> None:
    """Copies each region to its planes. A `batch` of passes waits for memory together."""
    passes = [(planes, region, n) for planes, region in inputs for n in range(planes.passes)]
    batch = even_size(len(passes), batch)
    for some in (passes[first : first + batch] for first in range(0, len(passes), batch)):
        loaded = [planes.read(region, number) for planes, region, number in some]
        for (planes, _, number), pixels in zip(some, loaded, strict=True):
            planes.write(number, pixels)


def prefetch(inputs: Sequence[tuple[Planes, Region]]) -> None:
    """Starts to bring what `fill` will read into the L2 cache."""
    for planes, region in inputs:
        for number in range(planes.passes):
            planes.prefetch(region, number)


def transpose(vectors: Sequence[Array]) -> list[Array]:
    """Of the matrix whose rows are a thread's vectors."""
    return [registers.pack(column) for column in zip(*map(registers.unpack, vectors), strict=True)]


def _staggered(length: int, strips: Shape) -> int:
    """A pitch for the first of these axes, at which a fragment's 8 strips meet different banks."""
    inner = math.prod(strips[1:])
    return length if inner >= SIDE or strips[0] == 1 else length + (inner - length) % (2 * inner)
