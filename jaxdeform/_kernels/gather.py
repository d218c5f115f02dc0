"""Kernels that read the corners of every sample: the columns, and the gradients to the points.

Each lane works out one sample's corners. Its team then takes the members' samples in turn, so the
arithmetic is done once and every read is a whole row.
"""

import operator

import jax
import jax.numpy as jnp
from jax import Array

from jaxdeform._indexing import Index, unravel
from jaxdeform._kernels import lanes
from jaxdeform._kernels.lanes import Ref
from jaxdeform._kernels.samples import Columns, Points, Sample, blend, take_corners
from jaxdeform._kernels.teams import Team, dot, put_numbers, repeat, total, vector_width
from jaxdeform._sampler import Sampler


def team_for(x: Array, layout: Columns) -> Team:
    depth = x.shape[-1]
    return Team.covering(depth, vector_width(x.dtype, depth, layout.block))


def columns(sampler: Sampler, x: Array, points: Points, layout: Columns) -> Array:
    """The weighted samples of `x`, which is `(images, pixels, groups, depth)`."""
    team = team_for(x, layout)

    def gather_columns(lane: Array, x: Ref, points: Points, out: Ref) -> None:
        chunk, index = team.deal(lane)
        sample = Sample.read(sampler, points, *unravel(index, points.shape))
        own = sample.corners(team.vectors), sample.weights(), layout.row(sample, team.width)
        column = team.column(chunk)
        target = layout.offset(points, column, team.width)

        def step(member: Index, _: None) -> None:
            corners, weights, row = team.share(own, member)
            values = blend(take_corners(x, team, corners, column), weights)
            team.put(out, row + target, column, values)

        repeat(team.size, step, None, unroll=2)

    out = jax.ShapeDtypeStruct(layout.shape(points), x.dtype)
    return lanes.run(gather_columns, (x, points), out, lanes=team.lanes_to_deal(points.count))


def point_gradients(
    sampler: Sampler,
    x: Array,
    points: Points,
    layout: Columns,
    cotangent: Array,
    *,
    with_columns: bool = False,
) -> tuple[Points, Array | None]:
    """The gradients to the coordinates and the weights, from the cotangent of the samples.

    `with_columns` also returns the columns, which come almost free once the corners are read.
    """
    team = team_for(x, layout)

    def gather_gradients(
        lane: Array, x: Ref, points: Points, cotangent: Ref, out: tuple[Points, Ref]
    ) -> None:
        gradients, columns = out
        sample = Sample.read(sampler, points, *unravel(lane, points.shape))
        weights = sample.weights() if with_columns else None
        own = sample.corners(team.vectors), weights, layout.row(sample, team.width)

        def step(member: Index, dots: list[Array]) -> list[Array]:
            corners, weights, row = team.share(own, member)

            def add_chunk(chunk: Index, sums: list[Array]) -> list[Array]:
                column = team.column(chunk)
                at = row + layout.offset(points, column, team.width)
                incoming = lanes.widen(team.take(cotangent, at, column))
                values = take_corners(x, team, corners, column)
                if weights is not None:
                    team.put(columns, at, column, blend(values, weights))
                return [dot(incoming, v, start=s) for v, s in zip(values, sums, strict=True)]

            sums = repeat(team.chunks, add_chunk, [lanes.zeros()] * len(corners), unroll=2)
            mine = team.member() == member
            return [jnp.where(mine, team.sum(s), d) for s, d in zip(sums, dots, strict=True)]

        # The cotangent's dot product with each corner; every gradient is a blend of these.
        dots = [lanes.zeros()] * len(sampler.corners)
        dots = repeat(team.size, step, dots, unroll=1 if team.chunks > 1 else 2)

        def combine(factors: list[Array]) -> Array:
            return total(map(operator.mul, dots, factors))

        rank = points.coordinates.shape[-1]
        slopes = [combine(sample.stencil.slopes(axis, sample.weight)) for axis in range(rank)]
        put_numbers(gradients.coordinates, sample.valid, lane, slopes)
        if points.weights is not None:
            put_numbers(gradients.weights, sample.valid, lane, [combine(sample.stencil.weights())])

    out = (
        jax.tree.map(jax.ShapeDtypeStruct.like, points._replace(first=None)),
        jax.ShapeDtypeStruct(layout.shape(points), x.dtype) if with_columns else None,
    )
    return lanes.run(gather_gradients, (x, points, cotangent), out, lanes=points.count)
