"""Writes every sample, as im2col does; and finds the gradients to the points from their cotangent.

    x                   (images, pixels, groups, depth)
    points              (images, queries, groups, points), each with coordinates and a weight
    columns, cotangent  a row of `depth` channels for each sample, as `Columns` lays them out

A thread owns one sample, and works out its corners. Its subwarp then loads the corners of one
lane's sample after another, so the arithmetic is done once and every load is a whole row. A block
owns 128 samples: one slab of their channels going forward, and all of them for the gradients.
With few and wide samples, the GPU would then wait on a few long threads. So for the gradients, only
some of a subwarp's lanes may own one.
"""

import dataclasses
import math

import jax
import jax.numpy as jnp
from jax import Array

from jaxdeform._mosaic import grid, registers
from jaxdeform._mosaic.loops import unrolled
from jaxdeform._mosaic.memory import Ref
from jaxdeform._mosaic.subwarp import Factors, Subwarp
from jaxdeform._runtime.routes import Route
from jaxdeform._sampling.layouts import Columns
from jaxdeform._sampling.sampler import Sampler
from jaxdeform._sampling.samples import Points, Sample, blend, load_corners
from jaxdeform._shapes.indexing import Index, split_index, unravel


@dataclasses.dataclass(frozen=True)
class Gather(Route):
    name = "columns"

    subwarp: Subwarp
    samples_in_flight: int
    owners: int  # the first lanes of a subwarp, which own a sample each for the gradients


def columns(config: Gather, sampler: Sampler, x: Array, points: Points, layout: Columns) -> Array:
    subwarp = config.subwarp

    def gather_columns(thread: Array, x: Ref, points: Points, out: Ref) -> None:
        slab, index = subwarp.slab_and_item(thread)
        sample = Sample.at(sampler, points, *unravel(index, points.shape))
        corners = sample.corners(subwarp.vectors)
        own = corners, sample.coefficients(), layout.row(sample, subwarp.width)
        filling = sample.stencil.filling(sampler.fill) if sampler.fill else None
        vector = subwarp.vector(slab)
        offset = layout.offset(points, vector, subwarp.width)

        def copy_sample(lane: Index, _: None) -> None:
            corners, coefficients, row = subwarp.broadcast(own, lane)
            values = blend(load_corners(x, subwarp, corners, vector), coefficients)
            if filling is not None:
                values += registers.pack([subwarp.broadcast(filling, lane)] * subwarp.width)
            subwarp.store(out, row + offset, vector, values)

        unrolled(subwarp.lanes, copy_sample, None, config.samples_in_flight)

    out = jax.ShapeDtypeStruct(layout.shape(points), x.dtype)
    return grid.run(gather_columns, (x, points), out, threads=subwarp.threads(points.count))


def point_gradients(
    config: Gather,
    sampler: Sampler,
    x: Array,
    points: Points,
    layout: Columns,
    cotangent: Array,
    *,
    with_columns: bool = False,
) -> tuple[Points, Array | None]:
    """`with_columns` also returns the columns, which are almost free once the corners are read."""
    subwarp, fills = config.subwarp, bool(sampler.fill) and math.isfinite(sampler.fill)

    def gather_gradients(
        thread: Array, x: Ref, points: Points, cotangent: Ref, out: tuple[Points, Ref]
    ) -> None:
        gradients, columns = out
        index = thread
        if config.owners < subwarp.lanes:
            number, lane = split_index(thread, subwarp.lanes)
            index = jnp.where(lane < config.owners, number * config.owners + lane, points.count)
        sample = Sample.at(sampler, points, *unravel(index, points.shape))
        coefficients = sample.coefficients() if with_columns else None
        own = sample.corners(subwarp.vectors), coefficients, layout.row(sample, subwarp.width)

        def add_slab(slab: Index, dots: list[Array]) -> list[Array]:
            vector = subwarp.vector(slab)
            offset = layout.offset(points, vector, subwarp.width)

            def load(lane: Index) -> Factors:
                corners, coefficients, row = subwarp.broadcast(own, lane)
                incoming = registers.widen(subwarp.load(cotangent, row + offset, vector))
                values = load_corners(x, subwarp, corners, vector)
                if coefficients is not None:
                    subwarp.store(columns, row + offset, vector, blend(values, coefficients))
                ones = [registers.zeros(subwarp.width) + 1] if fills else []
                return incoming, values + ones

            return subwarp.add_dots(config.owners, load, dots, config.samples_in_flight)

        dots = [registers.zeros()] * (len(sampler.corners) + fills)
        sample.store_gradients(gradients, unrolled(subwarp.slabs, add_slab, dots))

    columns = jax.ShapeDtypeStruct(layout.shape(points), x.dtype) if with_columns else None
    out = points.gradient_types(), columns
    threads = points.count * subwarp.lanes // config.owners
    return grid.run(gather_gradients, (x, points, cotangent), out, threads=threads)
