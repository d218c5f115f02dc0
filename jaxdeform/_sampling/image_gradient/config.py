"""Which route the gradient to the image takes, for every op, and with what tile sizes."""

import math

from jax.experimental import pallas as pl

from jaxdeform._mosaic.subwarp import CACHE_LINE_LANES, Subwarp
from jaxdeform._runtime.device import Device
from jaxdeform._runtime.op import Spec
from jaxdeform._sampling.config import are_sparse, row_subwarp
from jaxdeform._sampling.image_gradient import ByAtomics, BySorting, ByTiles, ImageGradient
from jaxdeform._sampling.image_gradient.buckets import Sort
from jaxdeform._sampling.image_gradient.by_tiles import CORNER_LANES, MAX_EDGE
from jaxdeform._sampling.layouts import Layout
from jaxdeform._sampling.positions import LevelSampler
from jaxdeform._sampling.sampler import Sampler
from jaxdeform._sampling.samples import Points
from jaxdeform._shapes.indexing import Shape

# Atomics cost by the 32-byte sector and sorting by the sample, so only rows of one sector gain.
_SECTOR_FLOATS = 8
# If all of a level's samples fall in one tile, one warp adds them alone. That stays under four
# times the usual time for this many, and one more for every `_SAMPLES_A_CROWDED_ONE` of the launch.
_CROWD, _SAMPLES_A_CROWDED_ONE = 768, 128
# On a level, for one head: a lane holds five words of their bitset, and more would spill.
_MOST_MARKED = 5 * 32 * 32
# A tile's samples are added one by one, so a dense level gets tiles with about this many.
_SAMPLES_A_TILE = 320
# For kernels so short that starting their blocks would otherwise limit them.
SHORT_KERNEL_WARPGROUPS = 4


def select(
    sampler: Sampler, x: Spec, points: Points, layout: Layout, device: Device, reproducible: bool
) -> ImageGradient:
    """For an `(images, pixels, groups, depth)` image, whose samples' cotangent is in `layout`."""
    if not reproducible and x.shape[-1] <= _SECTOR_FLOATS:
        return by_atomics(x, layout, device)
    # Under a decoder's few queries, a sort would be half of the work.
    if isinstance(sampler, LevelSampler) and sampler.linear and are_sparse(sampler, points):
        tiles, crowd = by_tiles(sampler, x, points), points.shape[1] * max(sampler.points)
        most = min(_CROWD + points.count // _SAMPLES_A_CROWDED_ONE, _MOST_MARKED)
        if crowd <= most and tiles.subwarp.tiles == 1:
            return tiles
    return by_sorting(sampler, x, points, layout)


def by_atomics(x: Spec, layout: Layout, device: Device) -> ByAtomics:
    # One instruction of a subwarp must fill whole sectors, so a lane adds 16 bytes at most.
    # Vector atomics came with Hopper.
    most = 4 if device.capability >= (9, 0) else 1
    width = math.gcd(row_subwarp(x, layout).width, most)
    return ByAtomics(Subwarp.covering(x.shape[-1], width), samples_in_flight=2)


def by_tiles(sampler: LevelSampler, x: Spec, points: Points) -> ByTiles:
    depth, queries = x.shape[-1], points.shape[1]
    # The narrowest vector with which a corner's lanes cover a row: its float32 sums take 16 bytes.
    width = math.gcd(depth, 4 if depth > 2 * CORNER_LANES else 2)
    edges = map(_tile_edge, sampler.levels, [queries * count for count in sampler.points])
    return ByTiles(Subwarp(width, depth // width, CORNER_LANES), tuple(edges))


def by_sorting(sampler: Sampler, x: Spec, points: Points, layout: Layout) -> BySorting:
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


def _tile_edge(size: Shape, samples: int) -> int:
    """A tile gets the samples of `(edge + 1) ** 2` cells, and holds at least one of each corner."""
    edge = MAX_EDGE
    while edge > 2 and (edge + 1) ** 2 * samples > _SAMPLES_A_TILE * math.prod(size):
        edge //= 2
    return edge
