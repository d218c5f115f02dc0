"""Teams of neighbouring lanes, which move a row of channels as one coalesced access."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxdeform._kernels import lanes
from jaxdeform._kernels.lanes import Ref
from jaxdeform._shapes.indexing import Index, cdiv, total, unravel

T = TypeVar("T")


def vector_width(dtype: DTypeLike, *channels: int) -> int:
    """The most channels that one access can move without straddling any of these counts."""
    return math.gcd(lanes.VECTOR_BYTES // jnp.dtype(dtype).itemsize, *channels)


@dataclasses.dataclass(frozen=True)
class Team:
    """`size` lanes that cover a row of `vectors` vectors, a chunk of `size` vectors at a time."""

    width: int  # channels in a vector
    vectors: int
    size: int

    @classmethod
    def covering(cls, channels: int, width: int, largest: int = 8) -> "Team":
        """The largest team that idles a quarter at most. Eight lanes fill a cache line."""
        vectors = channels // width
        size = largest
        while 3 * size * cdiv(vectors, size) > 4 * vectors:
            size //= 2
        return cls(width, vectors, size)

    @property
    def chunks(self) -> int:
        return cdiv(self.vectors, self.size)

    def member(self) -> Array:
        """This lane's place in its team."""
        return lanes.iota() & (self.size - 1)

    def column(self, chunk: Index) -> Array:
        """The vector of a row that this lane moves."""
        return chunk * self.size + self.member()

    def deal(self, lane: Array) -> tuple[Array, Array]:
        """Splits a launch's lane into a chunk and a lane of that chunk.

        A block keeps to one chunk, so more of the rows that it reads stay in the L1 cache.
        """
        batch, chunk, index = unravel(lane, (-1, self.chunks, lanes.WARPGROUP))
        return chunk, batch * lanes.WARPGROUP + index

    def lanes_to_deal(self, each: int) -> int:
        """The size of a launch in which `deal` gives every chunk `each` lanes."""
        return cdiv(each, lanes.WARPGROUP) * lanes.WARPGROUP * self.chunks

    def take(self, ref: Ref, at: Array, column: Array, prefetch: bool = True) -> Array:
        """`lanes.take`, but not for a lane whose column is past the row's end."""
        return lanes.take(ref, self._within_row(at, column), self.width, prefetch=prefetch)

    def put(self, ref: Ref, at: Array, column: Array, values: Array) -> None:
        lanes.put(ref, self._within_row(at, column), values)

    def share(self, values: T, member: Index) -> T:
        """Gives the whole team one member's pytree of numbers."""
        if self.size == 1:
            return values
        return jax.tree.map(lambda value: lanes.share(value, member, self.size), values)

    def sum(self, number: Array) -> Array:
        """The sum over the team, in every member."""
        for bit in range(self.size.bit_length() - 1):
            number += lanes.swap(number, 1 << bit)
        return number

    def sum_apart(self, numbers: Sequence[Array]) -> list[Array]:
        """Each number's sum over the team. The members get an equal run of them each, in order."""
        bit = self.size
        while bit := bit // 2:
            upper, half = self.member() & bit != 0, len(numbers) // 2
            numbers = [
                jnp.where(upper, b, a) + lanes.swap(jnp.where(upper, a, b), bit)
                for a, b in zip(numbers[:half], numbers[half:], strict=True)
            ]
        return list(numbers)

    def add_dots(
        self, member: Index, dots: Sequence[Array], row: Array, others: Sequence[Array]
    ) -> list[Array]:
        """Adds, in one member, the dot products of a chunk of a float32 row with some others."""
        sums = [self.sum(total(lanes.unpack(row * lanes.widen(other)))) for other in others]
        mine = self.member() == member
        return [jnp.where(mine, dot + s, dot) for dot, s in zip(dots, sums, strict=True)]

    def add(self, ref: Ref, at: Array, column: Array, values: Array) -> None:
        lanes.add(ref, self._within_row(at, column), values)

    def _within_row(self, at: Array, column: Array) -> Array:
        return at if self.vectors % self.size == 0 else only(column < self.vectors, at)


def only(valid: Array, at: Array) -> Array:
    """An index that is outside where it is not valid."""
    return jnp.where(valid, at, lanes.OUTSIDE)


def take_numbers(ref: Ref, valid: Array, row: Array, count: int) -> list[Array]:
    """The numbers of `ref.reshape(-1, count)[row]` in float32, in as few reads as are aligned."""
    width = vector_width(ref.dtype, count)
    places = [only(valid, row * (count // width) + i) for i in range(count // width)]
    return [n for at in places for n in lanes.unpack(lanes.widen(lanes.take(ref, at, width)))]


def put_numbers(ref: Ref, valid: Array, row: Array, numbers: Sequence[Array]) -> None:
    """The inverse of `take_numbers`."""
    width = vector_width(ref.dtype, len(numbers))
    parts = len(numbers) // width
    for i in range(parts):
        values = lanes.pack(numbers[i * width : (i + 1) * width])
        lanes.put(ref, only(valid, row * parts + i), values)


def scaled(values: Array, factor: Array) -> Array:
    """Each lane's vector times its number, in float32."""
    return lanes.widen(values) * lanes.pack([factor] * values.shape[1])


def repeat(count: int, step: Callable[[Index, T], T], state: T, unroll: int) -> T:
    """`lanes.loop`, with `unroll` steps a turn, so that their loads overlap."""

    def steps(first: Index, number: int, state: T) -> T:
        for i in range(number):
            state = step(first + i, state)
        return state

    turns = count // unroll if count > unroll else 0
    if turns:
        state = lanes.loop(turns, lambda i, state: steps(i * unroll, unroll, state), state)
    return steps(turns * unroll, count - turns * unroll, state)
