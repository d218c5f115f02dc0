"""The weighted sum of each query's samples, and its gradients to the points.

A team takes one group of one query. Its members work out a sample's corners each, and then read
them together, a sample at a time. No sample is ever written.
"""

from collections.abc import Callable
from typing import TypeVar

import jax
from jax import Array

from jaxdeform._kernels import lanes
from jaxdeform._kernels.lanes import Ref
from jaxdeform._kernels.layouts import Sums, team_for
from jaxdeform._kernels.patches import Patches
from jaxdeform._kernels.samples import Points, Sample, take_corners
from jaxdeform._kernels.teams import Team, only, repeat, scaled
from jaxdeform._sampling.sampler import Sampler
from jaxdeform._shapes.indexing import Index, Shape, ravel, split_index, total, unravel

T = TypeVar("T")


def weighted_sum(sampler: Sampler, x: Array, points: Points, queries: Shape) -> Array:
    """`(images, queries, groups, depth)`. `queries` is their shape, if they lie on a grid."""
    team, (images, _, groups, _) = team_for(Sums(x.shape[-1]), x), points.shape
    patches, query_lanes = Patches.over(images, queries, height=4), groups * team.chunks * team.size

    def sum_samples(lane: Array, x: Ref, points: Points, out: Ref) -> None:
        query, query_lane = patches.deal(lane, query_lanes)
        group, chunk, _ = unravel(query_lane, (groups, team.chunks, team.size))
        column = team.column(chunk)

        def add_samples(sample: Sample, count: int, values: Array) -> Array:
            own = sample.corners(team.vectors), sample.weights()

            def add(member: Index, values: Array) -> Array:
                corners, weights = team.share(own, member)
                return total(
                    [values, *map(scaled, take_corners(x, team, corners, column), weights)]
                )

            # More reads at once cost registers, and so the warps that hide the rest of the wait.
            return repeat(count, add, values, unroll=2)

        values = _walk(team, sampler, points, query, group, add_samples, lanes.zeros(team.width))
        team.put(out, _row(team, points, query, group) + column, column, values)

    out = jax.ShapeDtypeStruct((*points.shape[:3], x.shape[-1]), x.dtype)
    count = patches.lanes_to_deal(query_lanes)
    return lanes.run(sum_samples, (x, points), out, lanes=count)


def point_gradients(
    sampler: Sampler, x: Array, points: Points, queries: Shape, cotangent: Array
) -> Points:
    """The gradients to the coordinates and the weights."""
    team, (images, _, groups, _) = team_for(Sums(x.shape[-1]), x), points.shape
    patches, query_lanes = Patches.over(images, queries, height=4), groups * team.size
    # Sparse samples miss the caches, so they have longer waits to overlap.
    unroll = 2 if points.are_sparse(sampler) else 1

    def sum_gradients(lane: Array, x: Ref, points: Points, cotangent: Ref, out: Points) -> None:
        query, query_lane = patches.deal(lane, query_lanes)
        group, _ = split_index(query_lane, team.size)
        row = _row(team, points, query, group)

        def finish_samples(sample: Sample, count: int, _: None) -> None:
            own = sample.corners(team.vectors)

            def add_chunk(chunk: Index, dots: list[Array]) -> list[Array]:
                column = team.column(chunk)
                incoming = lanes.widen(team.take(cotangent, row + column, column))

                def step(member: Index, dots: list[Array]) -> list[Array]:
                    values = take_corners(x, team, team.share(own, member), column)
                    return team.add_dots(member, dots, incoming, values)

                return repeat(count, step, dots, unroll)

            sample.put_gradients(out, repeat(team.chunks, add_chunk, [lanes.zeros()] * len(own), 1))

        _walk(team, sampler, points, query, group, finish_samples, None)

    count = patches.lanes_to_deal(query_lanes)
    inputs, out = (x, points, cotangent), points.gradient_types()
    return lanes.run(sum_gradients, inputs, out, lanes=count)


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
