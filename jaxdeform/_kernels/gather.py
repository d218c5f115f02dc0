"""Kernels that read the corners of every sample: the columns, and the gradients to the points.

Each lane works out one sample's corners. Its team then takes the members' samples in turn, so the
arithmetic is done once and every read is a whole row.
"""

import jax
from jax import Array

from jaxdeform._kernels import lanes
from jaxdeform._kernels.lanes import Ref
from jaxdeform._kernels.layouts import Columns, team_for
from jaxdeform._kernels.samples import Points, Sample, blend, take_corners
from jaxdeform._kernels.teams import repeat
from jaxdeform._sampling.sampler import Sampler
from jaxdeform._shapes.indexing import Index, unravel


def columns(sampler: Sampler, x: Array, points: Points, layout: Columns) -> Array:
    """The weighted samples of `x`, which is `(images, pixels, groups, depth)`."""
    team = team_for(layout, x)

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
    team = team_for(layout, x)

    def gather_gradients(
        lane: Array, x: Ref, points: Points, cotangent: Ref, out: tuple[Points, Ref]
    ) -> None:
        gradients, columns = out
        sample = Sample.read(sampler, points, *unravel(lane, points.shape))
        weights = sample.weights() if with_columns else None
        own = sample.corners(team.vectors), weights, layout.row(sample, team.width)

        def add_chunk(chunk: Index, dots: list[Array]) -> list[Array]:
            column = team.column(chunk)
            target = layout.offset(points, column, team.width)

            def step(member: Index, dots: list[Array]) -> list[Array]:
                corners, weights, row = team.share(own, member)
                incoming = lanes.widen(team.take(cotangent, row + target, column))
                values = take_corners(x, team, corners, column)
                if weights is not None:
                    team.put(columns, row + target, column, blend(values, weights))
                return team.add_dots(member, dots, incoming, values)

            return repeat(team.size, step, dots, unroll=2)

        dots = repeat(team.chunks, add_chunk, [lanes.zeros()] * len(sampler.corners), unroll=1)
        sample.put_gradients(gradients, dots)

    columns = jax.ShapeDtypeStruct(layout.shape(points), x.dtype) if with_columns else None
    out = points.gradient_types(), columns
    return lanes.run(gather_gradients, (x, points, cotangent), out, lanes=points.count)
