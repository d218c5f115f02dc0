"""The sizes of the scatter's tiles and lists, and which way it adds, for every op."""

import dataclasses
import math
from collections.abc import Sequence

from jax.experimental import pallas as pl

from jaxdeform._mosaic import shared_memory, warp
from jaxdeform._mosaic.grid import Residency
from jaxdeform._mosaic.memory import vector_width
from jaxdeform._mosaic.mma import SIDE
from jaxdeform._mosaic.ptx import WARP
from jaxdeform._mosaic.subwarp import CACHE_LINE_LANES, Subwarp
from jaxdeform._runtime.device import Device
from jaxdeform._runtime.op import Spec
from jaxdeform._runtime.routes import choose
from jaxdeform._sampling.config import SHORT_KERNEL_WARPGROUPS
from jaxdeform._sampling.layouts import Layout
from jaxdeform._sampling.sampler import Sampler
from jaxdeform._sampling.samples import Points
from jaxdeform._sampling.scatter.adder import Adder
from jaxdeform._sampling.scatter.in_shared import InShared
from jaxdeform._sampling.scatter.kernels import Scatter
from jaxdeform._sampling.scatter.lists import Listing
from jaxdeform._sampling.scatter.products import QUAD, STEP, Products
from jaxdeform._sampling.scatter.tiles import Tiles
from jaxdeform._shapes.indexing import Shape, cdiv, even_size

BYTES_A_SAMPLE = 24  # of scratch: about the most that the lists, and the making of them, take

_WARPS_TO_FILL = 16  # a multiprocessor
# Enough to hide the waits of `rank_samples`. Each one more has a counter for every bin.
_RANKING_WARPS = 32
_MOST_SUMS = 2048  # of a warp, in shared memory
_MOST_TERMS = 32  # of a sample, in a lane's registers
_FEWEST_SAMPLES = 128  # of a tile. Fewer would be mostly its set-up.
_SHORTEST_LIST = 3 * WARP  # samples
_FEW_BINS = 1024  # of a plane, which a warp soon counts its way through
_MOST_TAG_BITS = 14  # which leave the rest of a word to a sample's rank
_SHORTEST_PART = 1024  # samples
_BYTES_A_POINT = 16  # its coordinates, its weight and its entry
_CACHED_BYTES = 2**25
_DENSE = 4  # samples a cell. A decoder has fewer, and so has a convolution with a stride.
_IN_FLIGHT = 4
_ENTRIES_A_LANE = 8


def select(sampler: Sampler, x: Spec, points: Points, layout: Layout, device: Device) -> Scatter:
    """For an `(images, pixels, groups, depth)` image, whose samples' rows are in `layout`."""
    depth, contiguous = x.shape[-1], layout.contiguous(x.shape[-1])
    row_bytes = depth * x.dtype.itemsize
    abreast = _planes_abreast(sampler, points, row_bytes)

    def on_tiles(adder: Adder, pixels: range, warpgroups: Sequence[int]) -> Scatter:
        tiles = _in_bins(sampler, _edges(sampler, points, adder, pixels, device), points, row_bytes)
        listing = _listing(tiles, depth, points, device)
        alone = Residency(1, device.multiprocessors)
        config = Scatter(tiles, listing, adder, abreast, 2 * _IN_FLIGHT, alone)
        fit = shared_memory.blocks_that_fit(config.scratch, device.shared_memory, max(warpgroups))
        warps = x.shape[0] * x.shape[2] * tiles.count * adder.slabs
        blocks = _fullest_waves([min(count, fit or 1) for count in warpgroups], warps, device)
        return dataclasses.replace(config, residency=Residency(blocks, alone.multiprocessors))

    adder = _in_shared(sampler, depth, contiguous)
    sums = min(_MOST_SUMS, device.shared_memory // (4 * _WARPS_TO_FILL))
    slab = adder.subwarp.lanes * adder.subwarp.width  # a lane holds as much of two rounds' rows
    in_shared = on_tiles(adder, range(1, sums // slab), [4, 6] if slab <= 8 else [4])

    on_tensor_cores = None
    has_products = device.has_mma or x.dtype == "float16"
    if has_products and (products := _products(sampler, x, points, contiguous)):
        # A register that spills goes to the L2 cache. A lane has 128 of them beside four
        # warpgroups, and 168 beside three. Where samples are few, a tile's set-up counts most.
        words = products.vectors * products.splits * products.subwarp.width
        sparse = points.shape[1] * points.shape[3] < _DENSE * sampler.cells
        large = words <= 4 or (words <= 8 and sparse)
        pixels = range(STEP, (4 if large else 2) * STEP)
        on_tensor_cores = on_tiles(products, pixels, [4 if words * pixels.stop <= 256 else 3])
    return choose(device, (on_tensor_cores, depth >= SIDE), (in_shared, True))


def _planes_abreast(sampler: Sampler, points: Points, row_bytes: int) -> int:
    """Each level reads a plane's rows and points again, so they should stay in the L2 cache.

    With more planes abreast, fewer of the long coarse tiles are left until last.
    """
    images, queries, groups, taps = points.shape
    if len(sampler.levels) == 1:
        return groups
    plane_bytes = queries * (row_bytes + taps * _BYTES_A_POINT)
    return even_size(images * groups, max(_CACHED_BYTES // plane_bytes, 1))


def _fullest_waves(warpgroups: Sequence[int], warps: int, device: Device) -> int:
    """How many are to share a multiprocessor. A last wave takes as long however thin it is."""
    each = cdiv(warps, warp.IN_A_WARPGROUP * device.multiprocessors)
    return min(warpgroups, key=lambda count: count * cdiv(each, count))


def _in_shared(sampler: Sampler, depth: int, contiguous: int) -> InShared:
    width = max(n for n in (1, 2, 3, 4) if contiguous % n == 0)
    lanes = min(pl.next_power_of_2(depth // width), CACHE_LINE_LANES)
    axes = max(n for n in range(1, sampler.rank + 1) if sampler.span**n * width <= _MOST_TERMS)
    return InShared(Subwarp(width, depth // width, lanes), axes, pieces_in_flight=_IN_FLIGHT)


def _products(sampler: Sampler, x: Spec, points: Points, contiguous: int) -> Products | None:
    """Coefficients are rounded to 16 bits, and float16 has no room for a wider weight's range."""
    depth, splits = x.shape[-1], x.dtype.itemsize // 2
    dtype = "bfloat16" if splits > 1 else x.dtype.name
    in_range = dtype == "bfloat16" or points.weights is None or points.weights.dtype == dtype
    if sampler.span > 2 or contiguous % 2 or not in_range:
        return None
    width = max(min(vector_width(x.dtype, contiguous), pl.next_power_of_2(cdiv(depth, QUAD))), 2)
    subwarp = Subwarp(width, depth // width, QUAD)
    return Products(subwarp, dtype, splits, vectors=1 if subwarp.slabs % 2 else 2)


def _edges(sampler: Sampler, points: Points, adder: Adder, pixels: range, device: Device) -> Shape:
    """The largest tiles, since those share the fewest samples, of which there are enough."""
    images, queries, groups, taps = points.shape
    edges: Shape = (pl.next_power_of_2(max(sampler.span - 1, 1)),) * sampler.rank
    while True:
        larger = _doubled(edges, _extent(sampler))
        count = Tiles(sampler, larger, (1,) * sampler.rank).count
        fills = images * groups * count * adder.slabs >= _WARPS_TO_FILL * device.multiprocessors
        covers = all(edge >= size for edge, size in zip(edges, _extent(sampler), strict=True))
        pays = (fills or queries * taps <= _FEWEST_SAMPLES * count) and not covers
        if math.prod(edges) >= pixels.start and not (pays and math.prod(larger) <= pixels.stop):
            return edges
        edges = larger


def _in_bins(sampler: Sampler, edges: Shape, points: Points, row_bytes: int) -> Tiles:
    """The smallest bins that can be listed quickly. Their tiles read the fewest entries in vain.

    As many warps can rank as all planes have samples in a bin. Long rows make that count for less.
    A few tiles also share a bin where each has so few samples that its list is mostly set-up.
    """
    tiles, box = Tiles(sampler, edges, (1,) * sampler.rank), edges
    most = max(_FEW_BINS, points.count // (256 if row_bytes >= 128 else 1024))
    well_filled = max(points.shape[1] * points.shape[3] // _SHORTEST_LIST, len(sampler.levels))
    while tiles.bins > (min(most, well_filled) if math.prod(tiles.in_a_bin) < 4 else most):
        box = _doubled(box, _extent(sampler))
        larger = Tiles(sampler, edges, tuple(map(cdiv, box, edges)))
        if larger.tag_bits > _MOST_TAG_BITS:
            break
        tiles = larger
    return tiles


def _extent(sampler: Sampler) -> Shape:
    return tuple(map(max, zip(*sampler.levels, strict=True)))


def _doubled(box: Shape, image: Shape) -> Shape:
    """Along its shortest axis, the last among equals, that does not yet cover the image."""
    axis = min(range(len(box)), key=lambda i: (box[i] >= image[i], box[i], -i))
    return tuple(edge << (i == axis) for i, edge in enumerate(box))


def _listing(tiles: Tiles, depth: int, points: Points, device: Device) -> Listing:
    (_, queries, _, taps), levels = points.shape, len(tiles.sampler.levels)
    run, uneven = divmod(taps, levels)
    by_level = 1 < levels <= 2 * _IN_FLIGHT and not uneven and WARP % run == 0
    run, in_flight = (run, levels) if by_level else (WARP, _IN_FLIGHT)
    samples, step = queries * taps, in_flight * WARP
    # A chunk has a counter for each bin, so it has at least as many samples, if the plane does.
    # Beside short rows those are much of the memory, so it has more, while enough warps are left.
    chunk = points.count // (_RANKING_WARPS * device.multiprocessors)
    chunk = max(chunk, tiles.bins, min(2 * tiles.bins, 4 * chunk) if depth < 64 else 0)
    chunk = even_size(samples, cdiv(min(chunk, 2**31 >> tiles.tag_bits), step) * step)
    chunk = cdiv(chunk, step) * step
    # A part's sums go through memory. So a usual bin has one part, if there are enough bins, and
    # the sums take at most four bytes a sample, and one more for every eight channels past 16.
    usual = samples // (tiles.bins * levels)
    share = points.count // (_WARPS_TO_FILL * device.multiprocessors)
    usual = min(usual, share * math.prod(tiles.in_a_bin))
    roomy = 4 * math.prod(tiles.reach) * depth // max(4, 2 + depth // 8)
    part = cdiv(max(_SHORTEST_PART, 2 * usual, roomy), _ENTRIES_A_LANE * WARP) * WARP
    return Listing(
        chunk,
        samples_in_flight=in_flight,
        run=run,
        warpgroups=SHORT_KERNEL_WARPGROUPS,
        tag_bits=tiles.tag_bits,
        ranks_have_bins=(tiles.bins + 1) * chunk << tiles.tag_bits <= 2**31,
        words=1 if samples << tiles.tag_bits < 2**31 else 2,
        width=_ENTRIES_A_LANE,
        part=part,
        samples=samples,
    )
