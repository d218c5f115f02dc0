"""Sorts samples into buckets, one for each cell of each plane: an image's group of channels."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxdeform._indexing import unravel
from jaxdeform._kernels import lanes
from jaxdeform._kernels.lanes import Ref
from jaxdeform._kernels.layouts import Layout
from jaxdeform._kernels.samples import Points, Sample
from jaxdeform._kernels.teams import only
from jaxdeform._sampler import Sampler


class Buckets(NamedTuple):
    """An entry for each sample, in the order of the buckets, which is (cell, image, group)."""

    bucket: Any  # (entries,): samples outside the image come last, past every real bucket
    row: Any  # (entries,): where the sample's row starts in the layout
    weight: Any  # (corners, entries)
    start: Any = None  # (buckets + 1,): each bucket's first entry

    def span(self, valid: Array, bucket: Array) -> tuple[Array, Array]:
        """Inside a kernel, a bucket's first entry and its length."""
        first, end = (lanes.take(self.start, only(valid, bucket + i)) for i in (0, 1))
        return first, end - first


def scratch_per_sample(sampler: Sampler) -> int:
    """Bytes: an entry, and the sort's key and value on both sides of it."""
    return 4 * (len(sampler.corners) + 6)


def sort_samples(sampler: Sampler, points: Points, layout: Layout, width: int) -> Buckets:
    """Samples keep their order within a bucket. Rows are counted in vectors of `width`."""
    images, queries, groups, taps = points.shape
    entries, planes = points.count, images * groups

    # Samples go into a stable sort plane by plane, so the cell alone is key enough. On most
    # images that takes 16 bits, which halves the passes of a radix sort.
    def read(points: Points, index: Array) -> tuple[Sample, Array]:
        image, group, query, point = unravel(index, (images, groups, queries, taps))
        sample = Sample.read(sampler, points, image, query, group, point)
        cell, inside = sample.stencil.cell()
        return sample, jnp.where(inside, cell, sampler.cells)

    def find_cells(lane: Array, points: Points, keys: Ref) -> None:
        lanes.put(keys, only(lane < entries, lane), read(points, lane)[1])

    def write_entries(lane: Array, points: Points, order: Ref, out: Buckets) -> None:
        at = only(lane < entries, lane)
        sample, cell = read(points, lanes.take(order, at))
        lanes.put(out.bucket, at, (cell * images + sample.image) * groups + sample.group)
        lanes.put(out.row, at, layout.row(sample, width))
        for corner, weight in enumerate(sample.weights()):
            lanes.put(out.weight, at + corner * entries, weight)

    def find_starts(lane: Array, bucket: Ref, start: Ref) -> None:
        def halve(i: Array, before: Array) -> Array:
            further = before + (2 ** (entries.bit_length() - 1) >> i)
            exists = further <= entries
            smaller = lanes.take(bucket, only(exists, further - 1)) < lane
            return jnp.where(exists & smaller, further, before)

        before = lanes.loop(entries.bit_length(), halve, lanes.zeros(dtype=jnp.int32))
        lanes.put(start, only(lane < start.shape[0], lane), before)

    keys = jax.ShapeDtypeStruct((entries,), jnp.uint16 if sampler.cells < 2**16 else jnp.uint32)
    keys = lanes.run(find_cells, (points,), keys, lanes=entries)
    _, order = lax.sort((keys, lax.iota(jnp.int32, entries)), num_keys=1, is_stable=True)

    index = jax.ShapeDtypeStruct((entries,), jnp.int32)
    weight = jax.ShapeDtypeStruct((len(sampler.corners), entries), jnp.float32)
    out = lanes.run(write_entries, (points, order), Buckets(index, index, weight), lanes=entries)
    # Covering the outside samples' buckets too lets `run` check that every bucket fits an int32.
    start = jax.ShapeDtypeStruct(((sampler.cells + 1) * planes + 1,), jnp.int32)
    return out._replace(start=lanes.run(find_starts, (out.bucket,), start, lanes=start.shape[0]))
