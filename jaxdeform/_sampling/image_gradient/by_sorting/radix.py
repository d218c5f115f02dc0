"""Sorts samples into buckets with XLA's radix sort, which takes any shapes.

    points  (images, queries, groups, points), each with coordinates and a weight
    result  `Buckets`

One kernel writes each sample's cell, XLA sorts by that, and a second kernel writes out what the
samples' corners will need, in the new order. In both, a thread owns a sample, and a block has
nothing in common.
"""

import dataclasses
import functools

import jax.numpy as jnp
from jax import Array, lax

from jaxdeform._mosaic import grid, memory
from jaxdeform._mosaic.memory import Ref, masked
from jaxdeform._runtime.op import Spec
from jaxdeform._runtime.routes import Route
from jaxdeform._sampling.image_gradient.by_sorting.buckets import Buckets, entry_of
from jaxdeform._sampling.layouts import Layout
from jaxdeform._sampling.sampler import Sampler
from jaxdeform._sampling.samples import Points, Sample
from jaxdeform._shapes.indexing import unravel


@dataclasses.dataclass(frozen=True)
class RadixSort(Route):
    name = "radix-sort"

    key_dtype: str
    warpgroups: int
    samples_per_thread: int


def sort_by_radix(
    config: RadixSort, sampler: Sampler, points: Points, layout: Layout, width: int, segment: int
) -> Buckets:
    """Rows are counted in vectors of `width`. Samples outside the image are in an extra cell.

    Samples go into a stable sort by image and then by group, so the cell alone is key enough. Where
    the image's number fits in the key as well it goes first, which keeps the buckets of
    neighbouring pixels together.
    """
    (images, queries, groups, taps), count = points.shape, points.count
    shape = images, groups, queries, taps
    fits = images * (sampler.cells + 1) - 1 <= jnp.iinfo(config.key_dtype).max
    image_stride = sampler.cells + 1 if fits else 0

    def sample_at(points: Points, index: Array) -> Sample:
        image, group, query, point = unravel(index, shape)
        return Sample.at(sampler, points, image, query, group, point)

    def find_cells(thread: Array, points: Points, out: tuple[Ref, Ref]) -> None:
        sample = sample_at(points, thread)
        cell, inside = sample.stencil.cell()
        key = sample.image * image_stride + jnp.where(inside, cell, sampler.cells)
        for ref, value in zip(out, (key, thread), strict=True):
            memory.store(ref, thread, value, where=thread < count)

    def write_entries(thread: Array, points: Points, keys: Ref, order: Ref, out: Buckets) -> None:
        def bucket_at(index: Array) -> Array:
            """That of the `index`-th sample after the sort, masked if it has none."""
            valid = (index >= 0) & (index < count)
            image, group, _, _ = unravel(memory.load(order, index, where=valid), shape)
            cell = memory.load(keys, index, where=valid).astype(jnp.int32) - image * image_stride
            return masked(out.number(image, cell, group), valid & (cell < sampler.cells))

        valid = thread < count
        sample = sample_at(points, memory.load(order, thread, where=valid))
        memory.store(out.entries, thread, entry_of(sample, layout, width), where=valid)
        before, bucket = bucket_at(thread - 1), bucket_at(thread)
        out.store_owner(valid, thread, bucket, segment)
        memory.store(out.bounds, 2 * bucket, thread, where=(bucket != before) & (bucket >= 0))
        memory.store(out.bounds, 2 * before + 1, thread, where=(bucket != before) & (before >= 0))

    # One thread past the last sample closes the last bucket.
    run = functools.partial(grid.run, threads=count + 1, warpgroups=config.warpgroups)
    pairs = [Spec((count,), dtype) for dtype in (config.key_dtype, "int32")]
    pairs = run(find_cells, (points,), pairs, items_per_thread=config.samples_per_thread)
    keys, order = lax.sort(pairs, num_keys=1, is_stable=True)
    out = Buckets.types(sampler, points, segment)
    out = out._replace(bounds=jnp.zeros(out.bounds.shape, jnp.int32))
    return run(write_entries, (points, keys, order), out)
