"""The gradient to the image by float32 atomics, whose order differs from run to run.

    points     (images, queries, groups, points), each with coordinates and a weight
    cotangent  a row of `depth` channels for each sample, as the `Layout` says
    result     (images, pixels, groups, depth)

A thread owns one sample, and works out its corners. Its subwarp then adds one lane's sample after
another to them. A block owns one tile of the channels of 128 samples.
"""

import dataclasses

import jax.numpy as jnp
from jax import Array

from jaxdeform._mosaic import grid, registers
from jaxdeform._mosaic.loops import unrolled
from jaxdeform._mosaic.memory import Ref
from jaxdeform._mosaic.subwarp import Subwarp
from jaxdeform._runtime.op import Spec
from jaxdeform._sampling.layouts import Layout
from jaxdeform._sampling.sampler import Sampler
from jaxdeform._sampling.samples import Points, Sample
from jaxdeform._shapes.indexing import Index, unravel


@dataclasses.dataclass(frozen=True)
class ByAtomics:
    subwarp: Subwarp
    samples_in_flight: int


def sum_by_atomics(
    config: ByAtomics,
    sampler: Sampler,
    like: Spec,
    points: Points,
    layout: Layout,
    cotangent: Array,
) -> Array:
    subwarp = config.subwarp

    def add_to_corners(thread: Array, points: Points, cotangent: Ref, out: Ref) -> None:
        tile, index = subwarp.tile_and_item(thread)
        sample = Sample.at(sampler, points, *unravel(index, points.shape))
        corners = sample.corners(subwarp.vectors)
        own = corners, sample.coefficients(), layout.row(sample, subwarp.width)
        vector = subwarp.vector(tile)

        def add_sample(lane: Index, _: None) -> None:
            corners, coefficients, row = subwarp.broadcast(own, lane)
            offset = layout.offset(points, vector, subwarp.width)
            values = subwarp.load(cotangent, row + offset, vector)
            for corner, factor in zip(corners, coefficients, strict=True):
                subwarp.atomic_add(out, corner + vector, vector, registers.scale(values, factor))

        unrolled(subwarp.lanes, add_sample, None, config.samples_in_flight)

    out, threads = grid.Zeros(like.shape, jnp.float32), subwarp.threads(points.count)
    return grid.run(add_to_corners, (points, cotangent), out, threads=threads).astype(like.dtype)
