"""The gradient to the image by float32 atomics, whose order differs from run to run."""

import math

import jax.numpy as jnp
from jax import Array

from jaxdeform._kernels import lanes
from jaxdeform._kernels.lanes import Ref
from jaxdeform._kernels.layouts import Layout, team_for
from jaxdeform._kernels.samples import Points, Sample
from jaxdeform._kernels.teams import Team, repeat, scaled
from jaxdeform._sampling.sampler import Sampler
from jaxdeform._shapes.indexing import Index, unravel

# Atomics cost by the 32-byte sector and sorting by the sample, so only rows of one sector gain.
_DEEPEST = 8


def is_faster(depth: int) -> bool:
    return depth <= _DEEPEST


def image_gradient(
    sampler: Sampler, x: Array, points: Points, layout: Layout, cotangent: Array
) -> Array:
    """The float32 gradient to `x`, of which only the shape is used."""
    # One instruction of a team must fill whole sectors, so a lane takes 16 bytes of sums at most.
    most = 4 if lanes.capability() >= (9, 0) else 1
    team = Team.covering(x.shape[-1], math.gcd(team_for(layout, x).width, most))

    def add_to_corners(lane: Array, points: Points, cotangent: Ref, out: Ref) -> None:
        chunk, index = team.deal(lane)
        sample = Sample.read(sampler, points, *unravel(index, points.shape))
        own = sample.corners(team.vectors), sample.weights(), layout.row(sample, team.width)
        column = team.column(chunk)

        def step(member: Index, _: None) -> None:
            corners, weights, row = team.share(own, member)
            values = team.take(cotangent, row + layout.offset(points, column, team.width), column)
            for corner, weight in zip(corners, weights, strict=True):
                team.add(out, corner + column, column, scaled(values, weight))

        repeat(team.size, step, None, unroll=2)

    out, count = lanes.Zeros(x.shape, jnp.float32), team.lanes_to_deal(points.count)
    return lanes.run(add_to_corners, (points, cotangent), out, lanes=count)
