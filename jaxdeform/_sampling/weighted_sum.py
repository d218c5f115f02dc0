"""Sums each query's weighted samples, never writing one; and finds the gradients to the points.

    x                (images, pixels, groups, depth)
    points           (images, queries, groups, points), each with coordinates and a weight
    sums, cotangent  (images, queries, groups, depth)

A subwarp owns one group of one query: a slab of its channels going forward, and all of them for
the gradients. Each lane works out the corners of one point, and the subwarp then loads them
together, a point at a time. A block owns a patch of queries, whose samples lie near each other.
"""

import dataclasses
from collections.abc import Callable
from typing import TypeVar

import jax
from jax import Array

from jaxdeform._mosaic import grid, registers
from jaxdeform._mosaic.loops import unrolled
from jaxdeform._mosaic.memory import Ref, masked
from jaxdeform._mosaic.subwarp import Factors, Subwarp
from jaxdeform._runtime.routes import Route
from jaxdeform._sampling.patches import Patches
from jaxdeform._sampling.sampler import Sampler
from jaxdeform._sampling.samples import Points, Sample, load_corners
from jaxdeform._shapes.indexing import Index, Shape, ravel, split_index, total, unravel

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class WeightedSum(Route):
    name = "sums"

    subwarp: Subwarp
    query_grid: Shape  # how an image's queries lie, so that a block can take neighbours
    patch_height: int
    samples_in_flight: int


def sums(config: WeightedSum, sampler: Sampler, x: Array, points: Points) -> Array:
    subwarp, (images, _, groups, _) = config.subwarp, points.shape
    patches = Patches.over(images, config.query_grid, config.patch_height)
    query_threads = groups * subwarp.slabs * subwarp.lanes

    def sum_samples(thread: Array, x: Ref, points: Points, out: Ref) -> None:
        query, thread = patches.pixel_and_thread(thread, query_threads)
        group, slab, _ = unravel(thread, (groups, subwarp.slabs, subwarp.lanes))
        vector = subwarp.vector(slab)

        def add_samples(sample: Sample, lanes: int, values: Array) -> Array:
            own = sample.corners(subwarp.vectors), sample.coefficients()

            def add_sample(lane: Index, values: Array) -> Array:
                corners, coefficients = subwarp.broadcast(own, lane)
                rows = load_corners(x, subwarp, corners, vector)
                return total([values, *map(registers.scale, rows, coefficients)])

            return unrolled(lanes, add_sample, values, config.samples_in_flight)

        values = registers.zeros(subwarp.width)
        values = _over_points(subwarp, sampler, points, query, group, add_samples, values)
        subwarp.store(out, _row(subwarp, points, query, group) + vector, vector, values)

    out = jax.ShapeDtypeStruct((*points.shape[:3], x.shape[-1]), x.dtype)
    return grid.run(sum_samples, (x, points), out, threads=patches.threads(query_threads))


def point_gradients(
    config: WeightedSum, sampler: Sampler, x: Array, points: Points, cotangent: Array
) -> Points:
    subwarp, (images, _, groups, _) = config.subwarp, points.shape
    patches = Patches.over(images, config.query_grid, config.patch_height)
    query_threads = groups * subwarp.lanes

    def sum_gradients(thread: Array, x: Ref, points: Points, cotangent: Ref, out: Points) -> None:
        query, thread = patches.pixel_and_thread(thread, query_threads)
        group, _ = split_index(thread, subwarp.lanes)
        row = _row(subwarp, points, query, group)

        def finish_samples(sample: Sample, lanes: int, _: None) -> None:
            own = sample.corners(subwarp.vectors)

            def add_slab(slab: Index, dots: list[Array]) -> list[Array]:
                vector = subwarp.vector(slab)
                incoming = registers.widen(subwarp.load(cotangent, row + vector, vector))

                def load(lane: Index) -> Factors:
                    return incoming, load_corners(x, subwarp, subwarp.broadcast(own, lane), vector)

                return subwarp.add_dots(lanes, load, dots, config.samples_in_flight)

            dots = unrolled(subwarp.slabs, add_slab, [registers.zeros()] * len(own))
            sample.store_gradients(out, dots)

        _over_points(subwarp, sampler, points, query, group, finish_samples, None)

    inputs, out = (x, points, cotangent), points.gradient_types()
    return grid.run(sum_gradients, inputs, out, threads=patches.threads(query_threads))


def _over_points(
    subwarp: Subwarp,
    sampler: Sampler,
    points: Points,
    query: Array,
    group: Array,
    visit: Callable[[Sample, int, T], T],
    state: T,
) -> T:
    """Calls `visit(sample, lanes, state)` with the next points' samples in the first `lanes`."""
    image, query = split_index(query, points.shape[1])
    whole, rest = divmod(points.shape[3], subwarp.lanes)

    def visit_next(i: Index, state: T, lanes: int = subwarp.lanes) -> T:
        point = i * subwarp.lanes + subwarp.lane()
        return visit(Sample.at(sampler, points, image, query, group, point), lanes, state)

    state = unrolled(whole, visit_next, state)
    return visit_next(whole, state, rest) if rest else state


def _row(subwarp: Subwarp, points: Points, query: Array, group: Array) -> Array:
    """Where a group's row starts, for a query that is counted through all images."""
    images, queries, groups, _ = points.shape
    valid = query < images * queries
    return masked(ravel((query, group, 0), (-1, groups, subwarp.vectors)), valid)
