"""The gradients to the points, from the dot products of the columns' cotangent with each corner.

    dots    (groups, slabs of channels, taps, images, queries, corners), float32
    points  (images, queries, groups, taps), each with an offset and a mask

A thread owns a sample, and sums its dots over the slabs. A block has nothing in common.
"""

import operator

import jax.numpy as jnp
from jax import Array

from jaxdeform._mosaic import grid, memory, registers
from jaxdeform._mosaic.loops import unrolled
from jaxdeform._mosaic.memory import Ref
from jaxdeform._ops.deform_conv.fused.layout import ByStep
from jaxdeform._sampling.sampler import Sampler
from jaxdeform._sampling.samples import Points, Sample
from jaxdeform._shapes.indexing import Index, unravel


def point_gradients(
    sampler: Sampler, points: Points, layout: ByStep, dots: Array, warpgroups: int, in_flight: int
) -> Points:
    corners = len(sampler.corners)

    def sum_dots(thread: Array, points: Points, dots: Ref, out: Points) -> None:
        sample = Sample.at(sampler, points, *unravel(thread, points.shape))

        def add_slab(slab: Index, sums: list[Array]) -> list[Array]:
            terms = memory.load_row(dots, layout.index(sample, slab), corners, sample.valid)
            return list(map(operator.add, sums, terms))

        sums = unrolled(layout.slabs, add_slab, [registers.zeros()] * corners, in_flight)
        pairs = zip(sample.stencil.pixels(), sums, strict=True)
        sample.store_gradients(out, [jnp.where(inside, dot, 0) for (_, inside), dot in pairs])

    out = points.gradient_types()
    return grid.run(sum_dots, (points, dots), out, threads=points.count, warpgroups=warpgroups)
