"""The tile sizes of the route by sorting."""

import math

import jax.numpy as jnp
from jax.experimental import pallas as pl

from jaxdeform._mosaic.ptx import WARPGROUP
from jaxdeform._mosaic.subwarp import CACHE_LINE_LANES, Subwarp
from jaxdeform._runtime.device import Device
from jaxdeform._runtime.op import Spec
from jaxdeform._runtime.routes import choose
from jaxdeform._sampling.config import SHORT_KERNEL_WARPGROUPS, are_sparse, row_subwarp
from jaxdeform._sampling.image_gradient.by_sorting.buckets import entry_words
from jaxdeform._sampling.image_gradient.by_sorting.counting.chunks import Chunking
from jaxdeform._sampling.image_gradient.by_sorting.counting.kernels import CountingSort, Parts
from jaxdeform._sampling.image_gradient.by_sorting.counting.zones import Zones
from jaxdeform._sampling.image_gradient.by_sorting.kernels import BySorting
from jaxdeform._sampling.image_gradient.by_sorting.radix import RadixSort
from jaxdeform._sampling.layouts import Layout, Sums
from jaxdeform._sampling.positions import LevelSampler
from jaxdeform._sampling.sampler import Sampler
from jaxdeform._sampling.samples import Points
from jaxdeform._shapes.indexing import cdiv, even_size

_PREFETCHES = 2  # rows, for each lane
_CACHED_BYTES = 2**26  # more than most cards have of L2
# A block's samples. Fewer would be mostly its set-up. A larger zone's entries would take shared
# memory from the L1 cache, which limits how many scattered loads can be in flight.
_SMALLEST_CHUNK, _LARGEST_CHUNK = 256, 2048
_SMALLEST_ZONE, _LARGEST_ZONE, _MOST_STAGED = 300, 1024, 12 * WARPGROUP
# Each warp has a counter for every zone, and then for every cell of a zone.
_MOST_ZONES, _MOST_BITS = 2048, 10
# Each chunk has a run for each zone, so their table grows with the square of a plane's samples.
_LARGEST_PLANE = 2**20
# Sharing out crowded zones takes two more launches, and one block sorts this many soon enough.
_MOST_UNSPLIT = 2**14


def select(sampler: Sampler, x: Spec, points: Points, layout: Layout, device: Device) -> BySorting:
    _, queries, groups, taps = points.shape
    subwarp = row_subwarp(x, layout)
    rows_in_flight = max(subwarp.lanes, 4)  # a row for each lane, but enough to hide a miss
    # Where finding the samples is most of the work, half as many lanes repeat it.
    whole_slabs = layout.contiguous(x.shape[-1]) % (subwarp.lanes * subwarp.width) == 0
    if subwarp.lanes >= 4 and whole_slabs and are_sparse(sampler, points):
        rows_in_flight = 16 // subwarp.lanes  # the rows are twice as long for each lane
        subwarp = Subwarp(2 * subwarp.width, subwarp.vectors // 2, subwarp.lanes // 2)

    # In a bucket, a pixel walks up to `segment` entries and `queries * taps / segment` segments.
    # The first is the common case, so segments are well short of the square root that would balance
    # the two. Each possible segment costs a subwarp, and usually only a pyramid's top has any.
    shortest = 128 if len(sampler.levels) == 1 else 64
    segment = max(shortest, pl.next_power_of_2(math.isqrt(queries * taps)) // 8)

    # A sample's own row is read once, so it comes from memory unless all of them fit in L2. Asking
    # ahead pays where a walk has several steps, but a cell's rows take only a few requests.
    prefetch = (
        not isinstance(layout, Sums)
        and points.count * x.shape[-1] * x.dtype.itemsize > _CACHED_BYTES
        and subwarp.lanes == CACHE_LINE_LANES
        and not are_sparse(sampler, points)
        and queries * taps <= _PREFETCHES * subwarp.lanes * sampler.cells
    )

    # Single lanes share no cache lines across groups, so a block takes more pixels instead.
    single = subwarp.lanes == 1 and groups > 1
    return BySorting(
        choose(device, _counting_sort(sampler, points, device), (radix_sort(sampler), True)),
        subwarp,
        segment,
        rows_in_flight,
        segments_in_flight=2,  # they are float32 and rare, so they get no more registers than rows
        prefetches=_PREFETCHES if prefetch else 0,
        patch_height=8 if single else 4,
        patch_lanes=2 if single else CACHE_LINE_LANES,
        warpgroups=2 if single else 1,
    )


def radix_sort(sampler: Sampler) -> RadixSort:
    return RadixSort(
        key_dtype="uint16" if sampler.cells < 2**16 else "uint32",  # half the radix passes
        warpgroups=SHORT_KERNEL_WARPGROUPS,
        samples_per_thread=4,  # each has only one load to wait for
    )


def _counting_sort(
    sampler: Sampler, points: Points, device: Device
) -> tuple[CountingSort | None, bool]:
    """A candidate for `choose`."""
    images, queries, groups, taps = points.shape
    planes, samples = images * groups, queries * taps
    share = points.count // (4 * device.multiprocessors)
    zone = max(min(share, _LARGEST_ZONE), _SMALLEST_ZONE, 3 * samples // _MOST_ZONES)
    zones, usual = _zones(sampler, queries, taps, zone)
    chunk = even_size(samples, min(max(share, 2 * zones.count, _SMALLEST_CHUNK), _LARGEST_CHUNK))
    in_flight = even_size(cdiv(chunk, WARPGROUP), 4)
    chunk = cdiv(chunk, in_flight * WARPGROUP) * in_flight * WARPGROUP

    # Tiny planes and empty cells leave blocks with little to do. The radix sort's launches cost
    # about as much as 32 blocks a multiprocessor, and 256 of its samples as much as one more.
    blocks = planes * (cdiv(samples, chunk) + zones.count + sampler.cells // 512)
    pays = blocks <= 32 * device.multiprocessors + points.count // 256
    if samples > _LARGEST_PLANE or zones.count > _MOST_ZONES:
        return None, False

    # A zone usually has at most three standard deviations more than its share.
    staged = min(cdiv(math.ceil(usual + 3 * math.sqrt(usual)), WARPGROUP) * WARPGROUP, _MOST_STAGED)
    part = max(2 * chunk, _LARGEST_CHUNK)
    parts = Parts(part, crowd=2 * part, samples_in_flight=2, counts_in_flight=8)
    sort = CountingSort(
        zones,
        Chunking(chunk, in_flight),
        cdiv(samples, chunk),
        samples_in_flight=even_size(staged // WARPGROUP, 5),
        staged=staged,
        words=entry_words(sampler),
        parts=parts if samples > _MOST_UNSPLIT else None,
    )
    return sort, pays


def _zones(sampler: Sampler, queries: int, taps: int, samples: int) -> tuple[Zones, float]:
    """The longest that usually have at most so many samples, and how many the fullest has."""
    cells, bits, usual = sampler.level_cells, [], []
    counts = sampler.points if isinstance(sampler, LevelSampler) else (taps,)
    for n, count in zip(cells, counts, strict=True):
        length = max(samples * n // max(queries * count, 1), 1)
        bits.append(min(length.bit_length() - 1, (n - 1).bit_length(), _MOST_BITS))
        usual.append(queries * count * min(2 ** bits[-1] / n, 1))
    return Zones(cells, tuple(bits)), max(usual)


def scratch_bytes(config: BySorting, sampler: Sampler, x: Spec, points: Points) -> int:
    """The entries, the radix sort's pairs, the buckets' bounds and segments. Counting is alike."""
    images, _, groups, depth = x.shape
    per_sample = 4 * (2 + sampler.rank) + jnp.dtype(radix_sort(sampler).key_dtype).itemsize + 4
    segments = points.count // config.segment * len(sampler.corners) * depth
    return points.count * per_sample + 8 * images * groups * sampler.cells + 4 * segments
