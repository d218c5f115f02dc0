"""Adds up a tile on tensor cores, as coefficients[pixel, sample] @ rows[sample, channel].

Each lane writes its sample's few coefficients into a matrix in shared memory, which is otherwise
zeros. The rows go straight from global memory into registers, where the sums are too.

A float32 number is split into two bfloat16 ones, its high and low bits, and takes three products.

The matrix's zeros would spread a NaN or an infinity over the tile. So a tile whose sums are not
finite is added up again, one sample at a time. That also mends a factor that overflowed 16 bits.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxdeform._mosaic import mma, registers, shared_memory, warp
from jaxdeform._mosaic.loops import loop, while_any
from jaxdeform._mosaic.memory import masked
from jaxdeform._mosaic.mma import SIDE
from jaxdeform._mosaic.ptx import WARP
from jaxdeform._sampling.sampler import Sampler
from jaxdeform._sampling.scatter.adder import Adder, Piece, Round, Task
from jaxdeform._sampling.scatter.tiles import Tiles
from jaxdeform._shapes.indexing import cdiv, every, pick, ravel, split_index, total, unravel, within

QUAD = WARP // SIDE  # the lanes that share a row of a fragment
STEP = 2 * SIDE  # the pixels of one instruction, and its samples
Rows = list[list[Array]]  # for each of a lane's vectors, and each eight samples
Sums = list[list[Array]]  # for each of a lane's vectors, and each of its pixels


@dataclasses.dataclass(frozen=True)
class Products(Adder):
    """A quad is its subwarp. A tile's pixels are a multiple of `STEP`."""

    name = "products"
    loads_ahead = False

    dtype: str  # of the factors
    splits: int  # how many of those stand for one number
    vectors: int  # of a slab, for each lane

    @property
    def slabs(self) -> int:
        return cdiv(self.subwarp.slabs, self.vectors)

    def array(self, tiles: Tiles) -> Any:
        matrices = warp.IN_A_WARPGROUP * self.splits
        return shared_memory.array(matrices * tiles.pixels * WARP, self.dtype)

    def add_up(self, task: Task) -> None:
        def attempt(state: tuple[Sums, Array]) -> tuple[Sums, Array]:
            """It leaves 1 if another attempt is due, and more if none is."""
            number = state[1]
            carefully = warp.anywhere(number == 1)
            load, add = (functools.partial(f, task, carefully) for f in (self._load, self._add))
            sums = task.in_rounds(load, add, zeros)
            everything = total(registers.unpack(total(itertools.chain(*sums))))
            return sums, jnp.where(everything * 0 == 0, number + 2, 2 * number + 1)

        index, always = self._own_vector(task), registers.always()
        nothing = registers.zeros(SIDE, self.dtype)
        for i in range(self.splits * task.tiles.pixels // SIDE):
            shared_memory.store(task.shared, index, nothing, always, i * WARP)
        warp.sync()
        zeros = [[registers.zeros(self.subwarp.width)] * (task.tiles.pixels // SIDE)] * self.vectors
        sums, _ = while_any(lambda state: state[1] < 2, attempt, (zeros, 0 * warp.lane()))
        pixels = _pixels(task)
        task.write(
            [
                Piece(pixel, vector, values * (1 / self._gain))
                for vector, each in zip(self._vectors(task), sums, strict=True)
                for pixel, values in zip(pixels, each, strict=True)
            ]
        )

    def _load(self, task: Task, carefully: Array, row: Array) -> Rows:
        # Zeros are cheaper than a branch around the products.
        row = masked(row, registers.always() & (carefully == 0))
        starts = [warp.shuffle(row, first + mma.row()) for first in range(0, WARP, SIDE)]
        return [[task.load(start, vector) for start in starts] for vector in self._vectors(task)]

    def _add(self, task: Task, carefully: Array, samples: Round, rows: Rows, sums: Sums) -> Sums:
        tiles, size = task.tiles, task.tiles.pixels * WARP
        samples = samples._replace(weight=samples.weight * self._gain)
        corners, coefficients = zip(*_staggered(tiles.sampler, samples), strict=True)
        entries = self._entries(task, [_swizzled(tiles, corner) for corner in corners])
        wanted = samples.valid & (carefully == 0)
        inside = [every([wanted, *map(within, corner, tiles.edges)]) for corner in corners]

        def set_entries(numbers: Sequence[Sequence[Array]]) -> None:
            for entry, halves, where in zip(entries, numbers, inside, strict=True):
                for i, half in enumerate(halves):
                    shared_memory.store(task.shared, entry, half, where, i * size)
            warp.sync()

        def add_one(lane: Array, sums: Sums) -> Sums:
            return self._add_one(task, samples, lane, sums)

        set_entries(list(map(self._split, coefficients)))
        sums = loop(WARP * carefully, add_one, self._multiply(task, rows, sums))
        warp.sync()
        set_entries([[registers.zeros()] * self.splits] * len(corners))
        return sums

    def _multiply(self, task: Task, rows: Rows, sums: Sums) -> Sums:
        steps, sums = task.tiles.pixels // STEP, list(map(list, sums))
        index, always = self._own_vector(task), registers.always()
        rights = [[list(map(mma.transpose, self._split(row))) for row in each] for each in rows]
        # Tensor cores round their sums toward zero, which over many rounds would show in float32.
        apart, zeros = self.splits > 1, [registers.zeros(self.subwarp.width)] * 2
        for m in range(steps):
            pixels = slice(2 * m, 2 * m + 2)
            results = [zeros if apart else each[pixels] for each in sums]
            for k, half in itertools.product(range(WARP // STEP), range(self.splits)):
                offset = ((half * 2 + k) * steps + m) * WARP
                left = shared_memory.load(task.shared, index, always, offset, SIDE)
                for v, right in enumerate(rights):
                    halves = list(zip(*right[2 * k : 2 * k + 2], strict=True))
                    for b in halves[: self.splits - half]:  # not low by low
                        results[v] = mma.multiply_vectors(results[v], left, b)
            for each, result in zip(sums, results, strict=True):
                each[pixels] = map(jnp.add, each[pixels], result) if apart else result
        return sums

    def _add_one(self, task: Task, samples: Round, lane: Array, sums: Sums) -> Sums:
        """One lane's sample, to its own pixels alone, and in float32."""
        tiles, span, sums = task.tiles, task.tiles.sampler.span, list(map(list, sums))
        numbers = samples.row, samples.low, samples.fractions, samples.weight + registers.zeros()
        start, low, fractions, weight = jax.tree.map(lambda n: warp.shuffle(n, lane), numbers)
        rows = [registers.widen(task.load(start, vector)) for vector in self._vectors(task)]
        weights = list(map(tiles.sampler.interpolation.weights, fractions))
        for i, pixel in enumerate(_pixels(task)):
            steps = list(map(jnp.subtract, unravel(pixel, tiles.edges), low))
            reads = every([start >= 0, *(within(step, span) for step in steps)])
            factor = math.prod(map(pick, steps, [range(span)] * len(steps), weights), start=weight)
            for each, row in zip(sums, rows, strict=True):
                each[i] = registers.where(reads, each[i] + registers.scale(row, factor), each[i])
        return sums

    @property
    def _gain(self) -> float:
        """What coefficients are scaled by, so that a small weight's do not underflow."""
        return 1024 if self.dtype == "float16" else 1

    def _split(self, values: Array) -> list[Array]:
        high = values.astype(self.dtype)
        if self.splits == 1:
            return [high]
        return [high, (values - registers.widen(high)).astype(self.dtype)]

    def _vectors(self, task: Task) -> list[Array]:
        return [self.subwarp.vector(task.slab * self.vectors + i) for i in range(self.vectors)]

    def _first(self, task: Task) -> Array:
        """The first entry of this warp's matrices."""
        return warp.index() * (self.splits * task.tiles.pixels * WARP)

    def _own_vector(self, task: Task) -> Array:
        """This lane's, of the first operand."""
        return (self._first(task) >> 3) + warp.lane()

    def _entries(self, task: Task, pixels: Sequence[Array]) -> list[Array]:
        """Of this lane's sample, at `_swizzled` pixels. An operand is then one vector a lane."""
        step, fragment, quad_lane, odd = unravel(warp.lane(), (-1, 2, QUAD, 2))
        shape = -1, task.tiles.pixels // 2, QUAD, 2, 2, 2
        first = self._first(task) + ravel((step, 0, quad_lane, fragment, 0, odd), shape)
        return [first + (pixel >> 1) * WARP + (pixel & 1) * 2 for pixel in pixels]


def _staggered(sampler: Sampler, samples: Round) -> Iterator[tuple[Sequence[Array], Array]]:
    """A sample's corners and their coefficients, in an order that avoids bank conflicts.

    Lanes that differ only in bits 0 and 4 have their entries in the same four banks, and a pixel's
    parities say in which. So those lanes start from corners of different parities.
    """
    axes, span = [], sampler.span
    for axis, (low, fraction) in enumerate(zip(samples.low, samples.fractions, strict=True)):
        first = (low ^ warp.lane() >> 4 * (axis % 2)) & (span - 1)
        weights, steps = sampler.interpolation.weights(fraction), (first ^ i for i in range(span))
        axes.append([(low + step, pick(step, range(span), weights)) for step in steps])
    for corner in itertools.product(*axes):
        pixel, factors = zip(*corner, strict=True)
        yield pixel, math.prod(factors, start=samples.weight)


def _swizzled(tiles: Tiles, pixel: Sequence[Array]) -> Array:
    """A pixel's number in the matrix. Its low bits say whether it is odd along each axis."""
    halves, parities = _halved(tiles)
    high, low = zip(*map(split_index, pixel, parities), strict=True)
    return ravel((*high, *low), (*halves, *parities))


def _pixels(task: Task) -> list[Array]:
    """Those whose sums this lane has: two of each step, whose `_swizzled` numbers adjoin."""
    (halves, parities), own, pixels = _halved(task.tiles), 2 * mma.row(), []
    for first, odd in itertools.product(range(0, task.tiles.pixels, STEP), (0, 1)):
        digits = unravel(own + (first + odd), (*halves, *parities))
        pixel = [digits[a] * count + digits[len(halves) + a] for a, count in enumerate(parities)]
        pixels.append(ravel(pixel, task.tiles.edges))
    return pixels


def _halved(tiles: Tiles) -> tuple[list[int], list[int]]:
    """Along each axis, a tile's pairs of pixels, and the pixels in one."""
    return [cdiv(edge, 2) for edge in tiles.edges], [min(edge, 2) for edge in tiles.edges]
