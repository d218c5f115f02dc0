"""The weighted sum of each query's samples, and its gradients to the points.

A team takes one group of one query. Its members work out a sample's corners each, and then read
them together, a sample at a time. No sample is ever written.
"""

from collections.abc import Callable
from typing import TypeVar

import jax
from jax import Array

from jaxdeform._indexing import Index, Shape, ravel, split_index, unravel
from jaxdeform._kernels import lanes
from jaxdeform._kernels.lanes import Ref
from jaxdeform._kernels.layouts import Sums
from jaxdeform._kernels.patches import Patches
from jaxdeform._kernels.samples import Points, Sample, take_corners
from jaxdeform._kernels.teams import Team, dot, only, repeat, scaled, total
from jaxdeform._sampler import Sampler

T = TypeVar("T")

_WARPGROUPS = 1
_UNROLL = 4


def weighted_sum(sampler: Sampler, x: Array, points: Points, queries: Shape) -> Array:
    """`(images, queries, groups, depth)`. `queries` is their shape, if they lie on a grid."""
    team, (images, _, groups, _) = Sums(x.shape[-1]).team(x), points.shape
    patches, query_lanes = Patches.over(images, queries, height=4), groups * team.chunks * team.size

    def sum_samples(lane: Array, x: Ref, points: Points, out: Ref) -> None:
        query, query_lane = patches.deal(lane, query_lanes, _WARPGROUPS)
        group, chunk, _ = unravel(query_lane, (groups, team.chunks, team.size))
        column = team.column(chunk)

        def add_samples(sample: Sample, count: int, values: Array) -> Array:
            own = sample.corners(team.vectors), sample.weights()

            def add(member: Index, values: Array) -> Array:
                corners, weights = team.share(own, member)
                return total(
                    [values, *map(scaled, take_corners(x, team, corners, column), weights)]
                )

            return repeat(count, add, values, _UNROLL)

        values = _walk(team, sampler, points, query, group, add_samples, lanes.zeros(team.width))
        team.put(out, _row(team, points, query, group) + column, column, values)

    out = jax.ShapeDtypeStruct((*points.shape[:3], x.shape[-1]), x.dtype)
    count = patches.lanes_to_deal(query_lanes, _WARPGROUPS)
    return lanes.run(sum_samples, (x, points), out, lanes=count, warpgroups=_WARPGROUPS)


def point_gradients(
    sampler: Sampler, x: Array, points: Points, queries: Shape, cotangent: Array
) -> Points:
    """The gradients to the coordinates and the weights."""
    team, (images, _, groups, _) = Sums(x.shape[-1]).team(x), points.shape
    patches, query_lanes = Patches.over(images, queries, height=4), groups * team.size

    def sum_gradients(lane: Array, x: Ref, points: Points, cotangent: Ref, out: Points) -> None:
        query, query_lane = patches.deal(lane, query_lanes, _WARPGROUPS)
        group, _ = split_index(query_lane, team.size)
        row = _row(team, points, query, group)

        def take_incoming(chunk: Index) -> Array:
            column = team.column(chunk)
            return lanes.widen(team.take(cotangent, row + column, column))

        # The usual row is one chunk, which stays in registers for all of its samples.
        held = take_incoming(0) if team.chunks == 1 else None

        def finish_samples(sample: Sample, count: int, _: None) -> None:
            own = sample.corners(team.vectors)

            def step(member: Index, dots: list[Array]) -> list[Array]:
                corners = team.share(own, member)

                def add_chunk(chunk: Index, sums: list[Array]) -> list[Array]:
                    incoming = take_incoming(chunk) if held is None else held
                    values = take_corners(x, team, corners, team.column(chunk))
                    return [dot(incoming, v, start=s) for v, s in zip(values, sums, strict=True)]

                return team.sum_into(member, repeat(team.chunks, add_chunk, zeros, 2), dots)

            zeros = [lanes.zeros()] * len(own)
            sample.put_gradients(out, repeat(count, step, zeros, 1 if held is None else _UNROLL))

        _walk(team, sampler, points, query, group, finish_samples, None)

    count = patches.lanes_to_deal(query_lanes, _WARPGROUPS)
    inputs, out = (x, points, cotangent), points.gradient_types()
    return lanes.run(sum_gradients, inputs, out, lanes=count, warpgroups=_WARPGROUPS)


def _walk(
    team: Team,
    sampler: Sampler,
    points: Points,
    query: Array,
    group: Array,
    visit: Callable[[Sample, int, T], T],
    state: T,
) -> T:
    """Calls `visit(sample, count, state)` with the next samples in the first `count` members."""
    image, query = split_index(query, points.shape[1])
    turns, rest = divmod(points.shape[3], team.size)

    def turn(i: Index, state: T, count: int = team.size) -> T:
        return visit(
            Sample.read(sampler, points, image, query, group, team.column(i)), count, state
        )

    state = repeat(turns, turn, state, unroll=1)
    return turn(turns, state, rest) if rest else state


def _row(team: Team, points: Points, query: Array, group: Array) -> Array:
    """Where a group's row starts, for a query that is counted through all images."""
    images, queries, groups, _ = points.shape
    return only(query < images * queries, ravel((query, group, 0), (-1, groups, team.vectors)))
