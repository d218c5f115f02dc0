"""The tile sizes of the route by sorting."""

import math

import jax.numpy as jnp
from jax.experimental import pallas as pl

from jaxdeform._mosaic.subwarp import CACHE_LINE_LANES, Subwarp
from jaxdeform._runtime.op import Spec
from jaxdeform._sampling.config import SHORT_KERNEL_WARPGROUPS, are_sparse, row_subwarp
from jaxdeform._sampling.image_gradient.by_sorting.buckets import Sort
from jaxdeform._sampling.image_gradient.by_sorting.kernels import BySorting
from jaxdeform._sampling.layouts import Layout
from jaxdeform._sampling.sampler import Sampler
from jaxdeform._sampling.samples import Points


def select(sampler: Sampler, x: Spec, points: Points, layout: Layout) -> BySorting:
    _, queries, groups, taps = points.shape
    subwarp = row_subwarp(x, layout)
    rows_in_flight = max(subwarp.lanes, 4)  # a row for each lane, but enough to hide a miss
    # Where finding the samples is most of the work, half as many lanes repeat it.
    whole_tiles = layout.contiguous(x.shape[-1]) % (subwarp.lanes * subwarp.width) == 0
    if subwarp.lanes >= 4 and whole_tiles and are_sparse(sampler, points):
        rows_in_flight = 16 // subwarp.lanes  # the rows are twice as long for each lane
        subwarp = Subwarp(2 * subwarp.width, subwarp.vectors // 2, subwarp.lanes // 2)

    # In a bucket, a pixel walks up to `segment` entries and `queries * taps / segment` segments.
    # The first is the common case, so segments are well short of the square root that would balance
    # the two. Each possible segment costs a subwarp, and usually only a pyramid's top has any.
    shortest = 128 if len(sampler.levels) == 1 else 64
    segment = max(shortest, pl.next_power_of_2(math.isqrt(queries * taps)) // 8)

    # Single lanes share no cache lines across groups, so a block takes more pixels instead.
    single = subwarp.lanes == 1 and groups > 1
    return BySorting(
        Sort(
            key_dtype="uint16" if sampler.cells < 2**16 else "uint32",  # half the radix passes
            warpgroups=SHORT_KERNEL_WARPGROUPS,
            samples_per_thread=4,  # each has only one load to wait for
        ),
        subwarp,
        segment,
        rows_in_flight,
        segments_in_flight=2,  # they are float32 and rare, so they get no more registers than rows
        patch_height=8 if single else 4,
        patch_lanes=2 if single else CACHE_LINE_LANES,
        warpgroups=2 if single else 1,
    )


def scratch_bytes(config: BySorting, sampler: Sampler, x: Spec, points: Points) -> int:
    """While the entries are written: they, the sorted pairs, the buckets' bounds and segments."""
    images, _, groups, depth = x.shape
    per_sample = 4 * (2 + sampler.rank) + jnp.dtype(config.sort.key_dtype).itemsize + 4
    segments = points.count // config.segment * len(sampler.corners) * depth
    return points.count * per_sample + 8 * images * groups * sampler.cells + 4 * segments
