"""The gradient to the image as a gather, with no atomics and so the same bits on every run.

    points     (images, queries, groups, points), each with coordinates and a weight
    cotangent  a row of `depth` channels for each sample, as the `Layout` says
    result     (images, pixels, groups, depth)

The samples are sorted into buckets by cell. In `sum_pixels`, a subwarp owns a slab of one pixel's
channels, and adds up the buckets of the cells around it in a fixed order. A block owns a patch.

Offsets can crowd any number of samples into one bucket. So that a pixel need not walk them all,
`sum_segments` first sums every whole segment of a long bucket, with a subwarp for each.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxdeform._mosaic import grid, memory, registers, warp
from jaxdeform._mosaic.loops import loop, unrolled
from jaxdeform._mosaic.memory import Ref, masked
from jaxdeform._mosaic.subwarp import Subwarp
from jaxdeform._runtime.op import Spec
from jaxdeform._runtime.routes import Route
from jaxdeform._sampling.image_gradient.by_sorting.buckets import Buckets
from jaxdeform._sampling.image_gradient.by_sorting.counting.kernels import (
    CountingSort,
    sort_by_counting,
)
from jaxdeform._sampling.image_gradient.by_sorting.radix import RadixSort, sort_by_radix
from jaxdeform._sampling.layouts import Layout
from jaxdeform._sampling.patches import Patches
from jaxdeform._sampling.sampler import Sampler
from jaxdeform._sampling.samples import Points
from jaxdeform._shapes.indexing import Index, cdiv, pick, ravel, split_index, starts, total, unravel


@dataclasses.dataclass(frozen=True)
class BySorting(Route):
    sort: CountingSort | RadixSort
    subwarp: Subwarp
    segment: int  # entries
    rows_in_flight: int
    segments_in_flight: int
    prefetches: int  # rows, for each lane
    patch_height: int
    patch_lanes: int
    warpgroups: int

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.sort.name

    @property
    def shared_bytes(self) -> int:
        return self.sort.shared_bytes


class _Range(NamedTuple):
    """Entries of a table, and the corner at which they add to each accumulator."""

    first: Array
    length: Array
    corners: Sequence[Index]


class _Table(NamedTuple):
    """Rows to be summed."""

    entry: Callable[..., Any]  # (valid, index, corners) to a row, and a factor or None a corner
    load: Callable[[Array], Array]  # a row to this lane's vector of it


def sum_by_sorting(
    config: BySorting,
    sampler: Sampler,
    like: Spec,
    points: Points,
    layout: Layout,
    cotangent: Array,
) -> Array:
    (images, _, groups, _), corners = points.shape, len(sampler.corners)
    subwarp, segment = config.subwarp, config.segment
    image = sampler.levels[0] if len(sampler.levels) == 1 else (sampler.pixels,)
    patches = Patches.over(images, image, config.patch_height, config.patch_lanes)
    row_threads = subwarp.slabs * subwarp.lanes

    def sample_table(buckets: Buckets, cotangent: Ref, vector: Array) -> _Table:
        offset = layout.offset(points, vector, subwarp.width)
        return _Table(buckets.entry, lambda row: subwarp.load(cotangent, row + offset, vector))

    def segment_table(sums: Ref, vector: Array) -> _Table:
        def entry(valid: Array, number: Array, corner: Sequence[Array]) -> tuple[Array, list[None]]:
            return masked((number * corners + corner[0]) * subwarp.vectors, valid), [None]

        return _Table(entry, lambda row: subwarp.load(sums, row + vector, vector))

    def prefetch_rows(buckets: Buckets, cotangent: Ref, cells: list[_Range], slab: Array) -> None:
        """Each pixel asks for one cell's rows, so that only a walk's first loads miss L2."""
        first = total(jnp.where(cell.corners[0] == 0, cell.first, 0) for cell in cells)
        length = total(jnp.where(cell.corners[0] == 0, cell.length, 0) for cell in cells)
        offset = layout.offset(points, slab * subwarp.lanes, subwarp.width)
        own = [i * subwarp.lanes + subwarp.lane() for i in range(config.prefetches)]
        for row, _ in [buckets.entry(n < length, first + n, []) for n in own]:
            memory.prefetch(cotangent, row + offset, subwarp.width)

    def sum_segments(thread: Array, buckets: Buckets, cotangent: Ref, sums: Ref) -> None:
        # A segment's number is `first entry // segment`, so it holds the entry `last`.
        number, slab, _ = unravel(thread, (-1, subwarp.slabs, subwarp.lanes))
        last, vector = number * segment + (segment - 1), subwarp.vector(slab)
        exists = last < points.count
        bucket = masked(memory.load(buckets.owners, number, where=exists), exists)
        first, length = buckets.extent(bucket)
        skipped = split_index(last - first, segment)[0] * segment
        exists = skipped + segment <= length
        entries = _Range(first + skipped, exists.astype(jnp.int32) * segment, range(corners))
        table = sample_table(buckets, cotangent, vector)
        accumulators = [registers.zeros(subwarp.width)] * corners
        accumulators = _add_rows(subwarp, table, [entries], accumulators, config.rows_in_flight)
        for corner, values in enumerate(accumulators):
            index = masked((number * corners + corner) * subwarp.vectors + vector, exists)
            subwarp.store(sums, index, vector, values)

    def sum_pixels(thread: Array, buckets: Buckets, cotangent: Ref, sums: Ref, out: Ref) -> None:
        pixel, thread = patches.pixel_and_thread(thread, groups * row_threads)
        image, pixel = split_index(pixel, sampler.pixels)
        pixel = sampler.pixels - 1 - pixel  # coarse levels, which have the longest walks, go first
        group, slab, _ = unravel(thread, (groups, subwarp.slabs, subwarp.lanes))
        vector, valid = subwarp.vector(slab), image < images
        segments, rests = [], []
        for cell, corner in sampler.cells_around(pixel):
            first, length = buckets.extent(masked(buckets.number(image, cell, group), valid))
            whole, rest = split_index(length, segment)
            segments.append(_Range(split_index(first, segment)[0], whole, [corner]))
            rests.append(_Range(first + whole * segment, rest, [corner]))

        if config.prefetches:
            prefetch_rows(buckets, cotangent, rests, slab)

        # A segment's row takes no looking up, so each lane works it out alone.
        alone, table = Subwarp(subwarp.width, 1, 1), segment_table(sums, vector)
        values = [registers.zeros(subwarp.width)]
        values = _add_rows(alone, table, segments, values, config.segments_in_flight)
        table = sample_table(buckets, cotangent, vector)
        values = _add_rows(subwarp, table, rests, values, config.rows_in_flight)
        row = masked(ravel((image, pixel, group), like.shape[:3]) * subwarp.vectors, valid)
        subwarp.store(out, row + vector, vector, values[0])

    task = sampler, points, layout, subwarp.width, segment
    if isinstance(config.sort, CountingSort):
        buckets = sort_by_counting(config.sort, *task)
    else:
        buckets = sort_by_radix(config.sort, *task)
    segments = len(buckets.owners)
    sums = jax.ShapeDtypeStruct((segments, corners, like.shape[-1]), jnp.float32)
    sums = grid.run(sum_segments, (buckets, cotangent), sums, threads=segments * row_threads)
    inputs, threads = (buckets, cotangent, sums), patches.threads(groups * row_threads)
    return grid.run(sum_pixels, inputs, like, threads=threads, warpgroups=config.warpgroups)


def _add_rows(
    subwarp: Subwarp,
    table: _Table,
    ranges: Sequence[_Range],
    accumulators: list[Array],
    in_flight: int,
) -> list[Array]:
    """Adds the rows of these ranges to each accumulator, loading `in_flight` of them at a time.

    The ranges are walked as one list: their total varies less from pixel to pixel than each does,
    and a warp waits for its longest walk. Lanes look up an entry each, an iteration before its use.
    """
    bounds = starts([entries.length for entries in ranges])
    shifts = [entries.first - bound for entries, bound in zip(ranges, bounds, strict=False)]
    corners = list(zip(*(entries.corners for entries in ranges), strict=True))
    lookups = cdiv(in_flight, subwarp.lanes)
    rows_an_iteration = lookups * subwarp.lanes

    def look_up(iteration: Index) -> list[Any]:
        entries = []
        for lookup in range(lookups):
            index = (iteration * lookups + lookup) * subwarp.lanes + subwarp.lane()
            corner = [pick(index, bounds, of_each_range) for of_each_range in corners]
            valid = index < bounds[-1]
            entries.append(table.entry(valid, index + pick(index, bounds, shifts), corner))
        return entries

    def add_row(own: Any, lane: Index, accumulators: list[Array]) -> list[Array]:
        row, factors = subwarp.broadcast(own, lane)
        values = table.load(row)
        return [
            accumulator + (values if factor is None else registers.scale(values, factor))
            for accumulator, factor in zip(accumulators, factors, strict=True)
        ]

    def iterate(i: Array, state: tuple[Any, Any]) -> tuple[Any, Any]:
        (accumulators, entries), following = state, look_up(i + 1)
        for own in entries:
            add = functools.partial(add_row, own)
            accumulators = unrolled(subwarp.lanes, add, accumulators, in_flight)
        return accumulators, following

    iterations = lax.div(warp.reduce_max(bounds[-1]) + (rows_an_iteration - 1), rows_an_iteration)
    return loop(iterations, iterate, (accumulators, look_up(0)))[0]
