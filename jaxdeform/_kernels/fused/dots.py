"""Dot products of the columns' cotangent with each corner, and the gradients that they give."""

import operator
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from jaxdeform._kernels import lanes
from jaxdeform._kernels.buckets import LIGHT
from jaxdeform._kernels.fused.corners import Slot
from jaxdeform._kernels.lanes import Ref
from jaxdeform._kernels.layouts import Planes
from jaxdeform._kernels.samples import Points, Sample
from jaxdeform._kernels.teams import repeat, take_numbers
from jaxdeform._sampling.positions import WindowSampler
from jaxdeform._shapes.indexing import Index, total, unravel


def row_dots(cotangents: Sequence[Array], slots: Sequence[Slot]) -> list[Array]:
    """This lane's share of a row's dot product with each corner, even one outside."""
    products = [
        [lanes.unpack(cotangent * lanes.widen(values)) for values in slot.values]
        for cotangent, slot in zip(cotangents, slots, strict=True)
    ]
    return [total(first + second) for first, second in zip(*products, strict=True)]


def point_gradients(sampler: WindowSampler, points: Points, layout: Planes, dots: Array) -> Points:
    """From each chunk's dot products with the corners."""
    corners = len(sampler.corners)

    def sum_dots(lane: Array, points: Points, dots: Ref, out: Points) -> None:
        sample = Sample.read(sampler, points, *unravel(lane, points.shape))

        def add(chunk: Index, sums: list[Array]) -> list[Array]:
            terms = take_numbers(dots, sample.valid, layout.index(sample, chunk), corners)
            return list(map(operator.add, sums, terms))

        sums = repeat(layout.chunks, add, [lanes.zeros()] * corners, unroll=4)
        pairs = zip(sample.stencil.pixels(), sums, strict=True)
        sample.put_gradients(out, [jnp.where(inside, dot, 0) for (_, inside), dot in pairs])

    out = points.gradient_types()
    return lanes.run(sum_dots, (points, dots), out, lanes=points.count, warpgroups=LIGHT)
