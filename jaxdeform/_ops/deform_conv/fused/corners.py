"""Loads the corners of a step's samples, and blends them straight into a tile's fragments.

Loading is three calls: `numbers`, `tabulate` and `load`. The fused kernels have few warps to hide a
wait for memory, so they make each call as far ahead of the next as their registers allow.

Their time also grows with every instruction. So lanes in one group of channels divide up the
stencils that they all need, for a round of steps at a time, and hand them to each other through a
table in shared memory.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdeform._mosaic import memory, registers, shared_memory, tiles, warp
from jaxdeform._mosaic.memory import Ref
from jaxdeform._mosaic.ptx import WARPGROUP
from jaxdeform._mosaic.registers import always
from jaxdeform._mosaic.tiles import LINE, QUAD
from jaxdeform._ops.deform_conv.fused.tiling import Tiling
from jaxdeform._sampling.sampler import Sampler
from jaxdeform._sampling.samples import Points, Sample
from jaxdeform._shapes.indexing import Index, cdiv, split_index

# Tensor cores cut float32 down to tf32, which takes this much of a number on average. Adding it to
# a sample's weight beforehand rounds the sample, with no instruction for each channel. It is under
# one unit in tf32's last place, so a sample that tf32 holds exactly stays as it is.
_CUT = 2**-11 / (2 * math.log(2))


class Step(NamedTuple):
    pixel_tile: Array
    slab: Array
    tap: Array


class Corners(NamedTuple):
    """What blends into one fragment. The values of a corner outside are zeros, or are `left_out`.

    In float32, clearing takes instructions and leaving a term out does not. In pairs it is the
    other way round.
    """

    coefficients: list[Array]
    values: list[Array]
    left_out: list[Array]  # for each corner after the first, unless they are in pairs

    def blend(self) -> Array:
        terms = list(zip(self.values, self.coefficients, strict=True))
        if not self.left_out:
            zeros = registers.zeros(self.values[0].shape[1], jnp.bfloat16)
            return functools.reduce(lambda sums, t: registers.add_scaled(sums, *t), terms, zeros)
        total = registers.scale(*terms[0])
        for term, outside in zip(terms[1:], self.left_out, strict=True):
            outside = registers.pack([outside] * total.shape[1])
            total = jnp.where(outside, total, total + registers.scale(*term))
        return total.astype(self.values[0].dtype)


@dataclasses.dataclass(frozen=True)
class Sharing:
    """How `lanes` lanes divide up stencils. Each needs one a row, or else one a fragment."""

    lanes: int
    needed: int  # by each of them, in a step

    @classmethod
    def of(cls, tiling: Tiling) -> "Sharing":
        """Among as many lanes as can share."""
        return cls(QUAD, 2) if tiling.one_group_a_step else cls(math.gcd(tiling.vectors, QUAD), 4)

    @property
    def round(self) -> int:
        """The steps that it takes for every lane to have one to work out."""
        return cdiv(self.lanes, self.needed)

    @property
    def each(self) -> int:
        """How many a lane works out in a round."""
        return cdiv(self.needed, self.lanes)

    def table(self, warpgroups: int, tiling: Tiling) -> list[Any]:
        """The types of `CornerLoader.table`. A lane that is alone in its group needs none."""
        count, dtypes = warpgroups * self.each * WARPGROUP, (jnp.int32, _coefficient_dtype(tiling))
        arrays = [shared_memory.array(count, dtype, tiling.corners) for dtype in dtypes]
        return arrays if self.lanes > 1 else []


@dataclasses.dataclass(frozen=True)
class CornerLoader:
    tiling: Tiling
    sharing: Sharing
    sampler: Sampler
    x: Ref
    points: Points
    step: Callable[[Index], Step]
    pixel: Callable[[Array, Array], Array]  # of a tile's row, through all images or past them
    table: Sequence[Ref]  # the corners' rows, and their coefficients
    warpgroup: Array

    def numbers(self, first: Index) -> list[Any]:
        """The offsets and masks that this thread takes in the round from step `first` on."""
        return [self.points.load(*place) for place, _ in self._places(first)]

    def tabulate(self, first: Index, numbers: Sequence[Any]) -> list[Any]:
        """Puts that round's stencils in place of the last one's, and returns this thread's own."""
        scale, own = 1 + _CUT if self.x.dtype == jnp.float32 else 1, []
        for (place, start), its_numbers in zip(self._places(first), numbers, strict=True):
            sample = Sample.at(self.sampler, self.points, *place, numbers=its_numbers)
            rows = [row + start for row in sample.corners(self.tiling.vectors)]
            coefficients = sample.stencil.coefficients(sample.weight * scale)
            own.append((rows, [c.astype(_coefficient_dtype(self.tiling)) for c in coefficients]))
        if self.table:
            warp.sync()
            for slot, bundle in np.ndindex(len(own), 2):
                index, entry = self._slot(slot) + self._lane(), registers.pack(own[slot][bundle])
                shared_memory.store(self.table[bundle], index, entry, always())
            warp.sync()
        return own

    def load(self, first: Index, k: int, r: int, own: Sequence[Any] = ()) -> list[Corners]:
        """For row `r` in that round's `k`-th step: two fragments, in the order of `vector`.

        Without a table it needs what `tabulate` returned.
        """
        sharing, tiling = self.sharing, self.tiling

        @functools.cache
        def stencil(fragment: int) -> Sequence[list[Array]]:
            slot, lane = divmod(k * sharing.needed + fragment, sharing.lanes)
            entry = [shared_memory.load(t, self._slot(slot), always(), lane) for t in self.table]
            return list(map(registers.unpack, entry)) or own[slot]

        fragments = []
        for h in 0, 1:
            rows, coefficients = stencil((2 * h + r) % sharing.needed)
            offset, where = vector(h) if tiling.one_group_a_step else self._lane(), always()
            if tiling.one_group_a_step and tiling.vectors % LINE:
                where = self._start(self.step(first + k), h)[1] + offset < tiling.vectors
            load = functools.partial(memory.load, self.x, width=tiling.width, offset=offset)
            cleared, others = (rows, []) if tiling.in_pairs else (rows[:1], rows[1:])
            values = [load(row, where=where & (row >= 0)) for row in cleared]
            values += [load(jnp.maximum(row, 0), where=where) for row in others]
            fragments.append(Corners(coefficients, values, [row < 0 for row in others]))
        return fragments

    def _places(self, first: Index) -> Sequence[tuple[Sequence[Array], Array]]:
        """This thread's samples, and the first vector that its lanes read of each one's corners."""
        sharing, places = self.sharing, []
        for slot in range(sharing.each):
            k, fragment = split_index(slot * sharing.lanes + self._lane(), sharing.needed)
            step = self.step(first + k if sharing.round > 1 else first)
            pixel = self.pixel(step.pixel_tile, tiles.row(fragment & 1))
            group, start = self._start(step, fragment >> 1)
            places.append(((*split_index(pixel, self.points.shape[1]), group, step.tap), start))
        return places

    def _start(self, step: Step, h: Index) -> tuple[Array, Array]:
        """A group, and the first of its vectors that these lanes read."""
        if not self.tiling.one_group_a_step:
            first = step.slab * LINE + vector(h) - self._lane()
            return split_index(first, self.tiling.vectors)
        group, slab = split_index(step.slab, cdiv(self.tiling.vectors, LINE))
        return registers.zeros(dtype=jnp.int32) + group, slab * LINE

    def _slot(self, k: int) -> Array:
        """Where these lanes' `k`-th stencils start in the table."""
        own = self.warpgroup * self.sharing.each + k
        return own * WARPGROUP + (registers.thread_index() & -self.sharing.lanes)

    def _lane(self) -> Array:
        return registers.thread_index() & (self.sharing.lanes - 1)


def vector(h: Index) -> Array:
    """The vector of a step's line that this thread loads `h`-th.

    Odd quads start with the other half, which is in other banks.
    """
    return tiles.vector(h ^ _odd_quad())


def swap_in_odd_quads(row: Sequence[Array]) -> list[Array]:
    """A row's two fragments, from the order of `vector` to the tile's, or back."""
    return [registers.where(_odd_quad() == 1, row[1 - h], row[h]) for h in (0, 1)]


def blend_fragments(rows: Sequence[Sequence[Corners]]) -> list[Array]:
    """The columns, from both rows of `CornerLoader.load`."""
    blended = [[corners.blend() for corners in row] for row in rows]
    pairs = zip(*map(swap_in_odd_quads, blended), strict=True)
    return [fragment for pair in pairs for fragment in pair]


def _coefficient_dtype(tiling: Tiling) -> Any:
    return tiling.dtype if tiling.in_pairs else jnp.float32


def _odd_quad() -> Array:
    return (registers.thread_index() >> 2) & 1
