"""A few neighbouring lanes of a warp, which move a row of channels as one coalesced access."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from jaxdeform._mosaic import memory, registers, warp
from jaxdeform._mosaic.loops import unrolled
from jaxdeform._mosaic.memory import Ref, masked
from jaxdeform._mosaic.ptx import VECTOR_BYTES, WARPGROUP
from jaxdeform._shapes.indexing import Index, cdiv, total, unravel

T = TypeVar("T")
Factors = tuple[Array, Sequence[Array]]  # a slab of a float32 row, and of those to multiply it by

CACHE_LINE_LANES = 128 // VECTOR_BYTES  # the lanes whose vectors fill a cache line


@dataclasses.dataclass(frozen=True)
class Subwarp:
    """Covers a row of `vectors` vectors in slabs, with a vector of each slab for each lane."""

    width: int  # channels in a vector
    vectors: int
    lanes: int

    @classmethod
    def covering(cls, channels: int, width: int, max_lanes: int = CACHE_LINE_LANES) -> "Subwarp":
        """For a `select`: the most lanes of which at least three quarters have work."""
        vectors, lanes = channels // width, max_lanes
        while 3 * lanes * cdiv(vectors, lanes) > 4 * vectors:
            lanes //= 2
        return cls(width, vectors, lanes)

    @property
    def slabs(self) -> int:
        return cdiv(self.vectors, self.lanes)

    def lane(self) -> Array:
        """This thread's place in its subwarp."""
        return registers.thread_index() & (self.lanes - 1)

    def vector(self, slab: Index) -> Array:
        """The vector of a row that this lane moves."""
        return slab * self.lanes + self.lane()

    def threads(self, items: int) -> int:
        """The size of a grid that has a thread for each of `items` and each slab."""
        return cdiv(items, WARPGROUP) * WARPGROUP * self.slabs

    def slab_and_item(self, thread: Array) -> tuple[Array, Array]:
        """Those of a thread in such a grid.

        A block keeps to one slab, so more of the rows that it reads stay in the L1 cache.
        """
        batch, slab, item = unravel(thread, (-1, self.slabs, WARPGROUP))
        return slab, batch * WARPGROUP + item

    def load(self, ref: Ref, index: Array, vector: Array, prefetch: bool = True) -> Array:
        """`memory.load`, but not for a lane whose `vector` is past the row's end."""
        return memory.load(ref, self._within_row(index, vector), self.width, prefetch=prefetch)

    def store(self, ref: Ref, index: Array, vector: Array, values: Array) -> None:
        memory.store(ref, self._within_row(index, vector), values)

    def broadcast(self, values: T, lane: Index) -> T:
        """Gives every lane one lane's pytree of numbers."""
        if self.lanes == 1:
            return values
        return jax.tree.map(lambda value: warp.shuffle(value, lane, self.lanes), values)

    def all_reduce(self, number: Array, stride: int = 1) -> Array:
        """The sum over the lanes, or over every `stride`-th of them, in each of those."""
        for bit in range(stride.bit_length() - 1, self.lanes.bit_length() - 1):
            number += warp.shuffle_xor(number, 1 << bit)
        return number

    def reduce_scatter(self, numbers: Sequence[Array], period: int | None = None) -> list[Array]:
        """Each number's sum over the lanes. They get an equal part of the sums each, in order.

        With a `period`, only so many lanes share out the sums, and the next ones get the same.
        """
        bit = period = period or self.lanes
        while bit := bit // 2:
            upper, half = self.lane() & bit != 0, len(numbers) // 2
            numbers = [
                jnp.where(upper, b, a) + warp.shuffle_xor(jnp.where(upper, a, b), bit)
                for a, b in zip(numbers[:half], numbers[half:], strict=True)
            ]
        return [self.all_reduce(number, period) for number in numbers]

    def add_dots(
        self, lanes: int, load: Callable[[Index], Factors], dots: list[Array], in_flight: int
    ) -> list[Array]:
        """Adds, in each of the first `lanes`, the dot products of what `load(lane)` gives.

        Shuffles compete with loads for the L1 cache. So the dots of the lanes `in_flight`, a power
        of two, are summed together, which takes about as many shuffles as those of one lane.
        """

        def add(first: Index, count: int, dots: list[Array]) -> list[Array]:
            terms = [
                total(registers.unpack(row * registers.widen(other)))
                for row, others in [load(first + i) for i in range(count)]
                for other in others
            ]
            mine, sums = self.lane() & -count == first, self.reduce_scatter(terms, count)
            return [jnp.where(mine, dot + s, dot) for dot, s in zip(dots, sums, strict=True)]

        whole, rest = divmod(lanes, in_flight)
        dots = unrolled(whole, lambda i, dots: add(i * in_flight, in_flight, dots), dots)
        return unrolled(rest, lambda i, dots: add(whole * in_flight + i, 1, dots), dots)

    def has(self, vector: Array) -> Array | bool:
        """Whether a lane's `vector` is before the row's end."""
        return self.vectors % self.lanes == 0 or vector < self.vectors

    def _within_row(self, index: Array, vector: Array) -> Array:
        return index if self.vectors % self.lanes == 0 else masked(index, vector < self.vectors)
