"""The gradient to the values under a decoder's few queries, where a sort would be half the work.

Each level is cut into squares. One kernel marks each sample in the squares that it touches. In a
second, a warp takes one square of one head, and adds its samples in the order of their numbers.

The warp's four teams take a corner each: the one whose row and column have the team's parities. So
only one lane ever touches a sum, and it can keep that in shared memory with no atomics or barriers.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxdeform._kernels import bitsets, lanes
from jaxdeform._kernels.lanes import WARP, Ref
from jaxdeform._kernels.samples import Points, Sample
from jaxdeform._kernels.squares import EDGE, Squares
from jaxdeform._kernels.teams import Team, only
from jaxdeform._sampling.positions import LevelSampler
from jaxdeform._sampling.sampler import corner_weight
from jaxdeform._shapes.indexing import Index, every, ravel, split_index, unravel, within

_TEAM = WARP // 4
_SLOTS = EDGE // 2, EDGE // 2  # a lane's pixels
_NOWHERE = math.prod(_SLOTS)  # the slot of a corner outside the square
_MOST_SAMPLES = 5120  # on a level, for one head: a lane holds five words of their set


class _Placed(NamedTuple):
    """A sample, as seen from a square's origin."""

    query: Array
    low: Sequence[Array]
    fractions: Sequence[Array]
    weight: Any


class _Corner(NamedTuple):
    query: Array
    slot: Array
    weight: Array


def is_faster(sampler: LevelSampler, x: Array, points: Points) -> bool:
    """Whether it is, and would take under four times as long with all samples in one square.

    One warp would then add that crowd alone, so it must be a small part of the whole.
    """
    crowd = points.shape[1] * max(sampler.points)
    few = crowd <= min(768 + points.count // 128, _MOST_SAMPLES) and points.are_sparse(sampler)
    return few and sampler.linear and _team(x.shape[-1]).chunks == 1


def image_gradient(sampler: LevelSampler, x: Array, points: Points, cotangent: Array) -> Array:
    """The gradient to `x`, of which only the type is used."""
    images, queries, groups, _ = points.shape
    squares, team, most = Squares.of(sampler, queries), _team(x.shape[-1]), max(sampler.points)
    # Squares count backwards here: coarse levels, whose squares have the most samples, go first.
    sets = squares.count, images, groups

    def mark_squares(lane: Array, points: Points, marks: Ref) -> None:
        sample = Sample.read(sampler, points, *unravel(lane, points.shape))
        level = squares.level_of_point(sample.point)
        number = sample.query * most + sample.point - level.first_point
        lows = [axis.low for axis in sample.stencil.axes]
        for corner, (_, inside) in zip(sampler.corners, sample.stencil.pixels(), strict=True):
            pixel = [low + step for low, step in zip(lows, corner, strict=True)]
            crosses = [i & (level.edge - 1) == 0 for i, s in zip(pixel, corner, strict=True) if s]
            square = squares.count - 1 - level.square_of(pixel)
            which = ravel((square, sample.image, sample.group), sets)
            bitsets.insert(marks, which, number, every([sample.valid, inside, *crosses]))

    def sum_squares(lane: Array, points: Points, marks: Ref, cotangent: Ref, out: Ref) -> None:
        later, image, group, *parity, column = unravel(lane, (*sets, 2, 2, _TEAM))
        square = squares.count - 1 - later
        level, marked = squares.level_of_square(square), bitsets.Bitset.read(marks, lane)
        origin, count = level.origin(square), lanes.longest(marked.size)
        vector = jnp.minimum(column, team.vectors - 1)
        first_row = ravel((image, 0, group, vector), (*points.shape[:3], team.vectors))

        def find(batch: Index) -> Any:
            """The place and the numbers of this lane's sample, among the warp's next 32."""
            n = batch * WARP + (lane & (WARP - 1))
            query, point = split_index(marked.nth(n), most)
            point += level.first_point
            place = jnp.where(n < marked.size, image, images), query, group, point
            return place, points.take(*place)

        def take_row(query: Array) -> Array:
            # Reads that need no test are issued together. Past the last sample, query 0's.
            at = first_row + query * (groups * team.vectors)
            return lanes.take(cotangent, at, team.width, where=lanes.zeros(dtype=jnp.int32) == 0)

        def add_all(sums: Ref) -> None:
            def add_batch(batch: Array, found: Any) -> Any:
                (place, numbers), following = found, find(batch + 1)
                own = _place(Sample.read(sampler, points, *place, numbers=numbers), origin)

                def add_turn(turn: Array, _: None) -> None:
                    source = turn * _TEAM + column
                    placed = jax.tree.map(lambda a: lanes.share(a, source, WARP), own)
                    _add_corners(team, sums, take_row, _corner(placed, parity, level.edge))

                lanes.loop(_parts(jnp.minimum(count - batch * WARP, WARP), _TEAM), add_turn, None)
                return following

            lanes.loop(_parts(count, WARP), add_batch, find(0))

        sums = lanes.sum_in_slots(math.prod(_SLOTS), team.width, add_all)
        for (down, across), values in zip(np.ndindex(_SLOTS), sums, strict=True):
            pixel, (height, width) = level.pixel(origin, (2 * down + parity[0], parity[1]))
            at = ravel((image, pixel, group, column), (*x.shape[:3], team.vectors))
            where = (square >= 0) & (column < team.vectors) & (height > 0) & (width > 2 * across)
            lanes.put(out, at, values, shift=2 * across * groups * team.vectors, where=where)

    marks = bitsets.empty(math.prod(sets), queries * most)
    marks = lanes.run(mark_squares, (points,), marks, lanes=points.count)
    inputs, out = (points, marks, cotangent), jax.ShapeDtypeStruct.like(x)
    return lanes.run(sum_squares, inputs, out, lanes=math.prod(sets) * WARP)


def _place(sample: Sample, origin: Sequence[Array]) -> _Placed:
    axes = sample.stencil.axes
    low = [only(sample.valid, axis.low - i) for axis, i in zip(axes, origin, strict=True)]
    query = jnp.where(sample.valid, sample.query, 0)
    return _Placed(query, low, [axis.fraction for axis in axes], sample.weight)


def _corner(sample: _Placed, parity: Sequence[Array], edge: Array) -> _Corner:
    """The corner whose row and column have these parities."""
    corner = [(i + bit) & 1 for i, bit in zip(sample.low, parity, strict=True)]
    pixel = [i + step for i, step in zip(sample.low, corner, strict=True)]
    inside = every(within(i, edge) for i in pixel)
    slot = jnp.where(inside, ravel([i >> 1 for i in pixel], _SLOTS), _NOWHERE)
    weight = corner_weight(ravel(corner, (2, 2)), sample.fractions, sample.weight)
    return _Corner(sample.query, slot, weight)


def _add_corners(team: Team, sums: Ref, take_row: Callable[[Array], Array], own: _Corner) -> None:
    """Adds the corner that each member has worked out.

    Shuffles and shared memory have one pipe, which limits the kernel. So a query and its slot
    travel as one word.
    """
    packed = own.query * (2 * _NOWHERE) + own.slot
    words = [team.share(packed, member) for member in range(_TEAM)]
    rows = [take_row(word >> _NOWHERE.bit_length()) for word in words]
    for member, (word, row) in enumerate(zip(words, rows, strict=True)):
        share, where = team.share(own.weight, member), word & _NOWHERE == 0
        lanes.add_to_slot(sums, word & (_NOWHERE - 1), lanes.widen(row), share, where)


def _parts(count: Array, size: int) -> Array:
    return lax.div(count + (size - 1), size)


def _team(depth: int) -> Team:
    width = math.gcd(depth, 4 if depth > 2 * _TEAM else 2)
    return Team(width, depth // width, _TEAM)
