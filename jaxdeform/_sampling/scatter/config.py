"""The sizes of the scatter's tiles and lists, and which way it adds, for every op."""

import dataclasses
import math

from jax.experimental import pallas as pl

from jaxdeform._mosaic import shared_memory
from jaxdeform._mosaic.grid import Residency
from jaxdeform._mosaic.memory import vector_width
from jaxdeform._mosaic.ptx import WARP
from jaxdeform._mosaic.subwarp import CACHE_LINE_LANES, Subwarp
from jaxdeform._runtime.device import Device
from jaxdeform._runtime.op import Spec
from jaxdeform._runtime.routes import choose
from jaxdeform._sampling.layouts import Layout, Sums
from jaxdeform._sampling.sampler import Sampler
from jaxdeform._sampling.samples import Points
from jaxdeform._sampling.scatter.adder import Adder
from jaxdeform._sampling.scatter.in_shared import InShared
from jaxdeform._sampling.scatter.kernels import Scatter
from jaxdeform._sampling.scatter.lists import Listing
from jaxdeform._sampling.scatter.products import QUAD, Products
from jaxdeform._sampling.scatter.tiles import Tiles
from jaxdeform._shapes.indexing import Shape, cdiv, even_size

BYTES_A_SAMPLE = 24  # of scratch: about the most that the lists, and the making of them, take

_WARPS_TO_FILL = 16  # a multiprocessor
_RANKING_WARPS = 32
_LARGEST_PRODUCT = 32  # pixels
_MOST_ACCUMULATORS = 64
_LANE_VECTORS = 2
_MOST_SUMS = 2048
_MOST_TERMS = 32
_FEWEST_SAMPLES = 128
_FEW_BINS = 1024
_SAMPLES_A_BIN = 1024
_SHORTEST_PART = 1024
_IN_FLIGHT = 4
_ENTRIES = 8
_WARPGROUPS = 0
_MOST_TAG_BITS = 14
_FILLING = 16
_PREFETCH = True
_ROOM = 32
_ABREAST = 2
_LINES = None


def select(sampler: Sampler, x: Spec, points: Points, layout: Layout, device: Device) -> Scatter:
    """For an `(images, pixels, groups, depth)` image, whose samples' rows are in `layout`."""
    depth, contiguous = x.shape[-1], layout.contiguous(x.shape[-1])

    def with_adder(adder: Adder, most_pixels: int, fewest_pixels: int = 1) -> Scatter:
        edges = _edges(sampler, points, adder, fewest_pixels, most_pixels, device)
        tiles = _in_bins(sampler, edges, points)
        listing = _listing(tiles, x, points, device)
        prefetches = _PREFETCH and not isinstance(layout, Sums) and depth * x.dtype.itemsize >= 64
        pyramid = len(sampler.levels) > 1
        abreast = math.gcd(x.shape[2], _ABREAST) if pyramid else x.shape[2]
        lines = not pyramid if _LINES is None else _LINES
        alone = Scatter(tiles, listing, adder, abreast, lines, prefetches, 8, Residency(1, device.multiprocessors))
        wide = isinstance(adder, Products) and adder.vectors * adder.splits * adder.subwarp.width > 8
        most = _WARPGROUPS or (6 if isinstance(adder, InShared) else 3 if wide else 4)
        blocks = shared_memory.blocks_that_fit(alone.scratch, device.shared_memory, most)
        return dataclasses.replace(alone, residency=Residency(blocks, device.multiprocessors))

    shared = _in_shared(sampler, depth, contiguous)
    sums = min(_MOST_SUMS, device.shared_memory // (4 * _WARPS_TO_FILL))
    in_shared = with_adder(shared, sums // (shared.subwarp.lanes * shared.subwarp.width))

    products = None
    if device.has_mma and sampler.span <= 2 and contiguous % 2 == 0:
        width = max(min(math.gcd(8, contiguous), pl.next_power_of_2(cdiv(depth, QUAD))), 2)
        subwarp = Subwarp(width, depth // width, QUAD)
        splits = x.dtype.itemsize // 2
        vectors = 1 if subwarp.slabs % 2 or splits > 1 else _LANE_VECTORS
        pixels = min(_LARGEST_PRODUCT, 8 * _MOST_ACCUMULATORS // (splits * vectors * width))
        dtype = "bfloat16" if splits > 1 else x.dtype.name
        # Coefficients are rounded to that dtype, and float16 would lose a wider weight's range.
        if dtype == "bfloat16" or points.weights is None or points.weights.dtype == dtype:
            products = with_adder(Products(subwarp, dtype, splits, vectors), pixels, 16)
    return choose(device, (products, depth >= 8), (in_shared, True))


def _in_shared(sampler: Sampler, depth: int, contiguous: int) -> InShared:
    width = max(n for n in (1, 2, 3, 4) if contiguous % n == 0)
    lanes = min(pl.next_power_of_2(depth // width), CACHE_LINE_LANES)
    axes = max(n for n in range(1, sampler.rank + 1) if sampler.span**n * width <= _MOST_TERMS)
    return InShared(Subwarp(width, depth // width, lanes), axes, pieces_in_flight=_IN_FLIGHT)


def _edges(
    sampler: Sampler, points: Points, adder: Adder, fewest: int, most: int, device: Device
) -> Shape:
    """The largest tiles, since those share the fewest samples, of which there are enough."""
    images, queries, groups, taps = points.shape
    edges: Shape = (pl.next_power_of_2(max(sampler.span - 1, 1)),) * sampler.rank
    while True:
        larger = _doubled(edges, sampler.levels[0])
        count = Tiles(sampler, larger, (1,) * sampler.rank).count
        fills = images * groups * count * adder.slabs >= _FILLING * device.multiprocessors
        covered = all(edge >= size for edge, size in zip(edges, sampler.levels[0], strict=True))
        pays = (fills or queries * taps <= _FEWEST_SAMPLES * count) and not covered
        if math.prod(edges) >= fewest and not (pays and math.prod(larger) <= most):
            return edges
        edges = larger


def _in_bins(sampler: Sampler, edges: Shape, points: Points) -> Tiles:
    """The smallest bins that can be listed quickly. Their tiles read the fewest entries in vain."""
    tiles, box = Tiles(sampler, edges, (1,) * sampler.rank), edges
    while tiles.bins > max(_FEW_BINS, points.count // _SAMPLES_A_BIN):
        box = _doubled(box, sampler.levels[0])
        larger = Tiles(sampler, edges, tuple(map(cdiv, box, edges)))
        if larger.tag_bits > _MOST_TAG_BITS:
            break
        tiles = larger
    return tiles


def _doubled(box: Shape, image: Shape) -> Shape:
    """Along its shortest axis, the last among equals, that does not yet cover the image."""
    axis = min(range(len(box)), key=lambda i: (box[i] >= image[i], box[i], -i))
    return tuple(edge << (i == axis) for i, edge in enumerate(box))


def _listing(tiles: Tiles, x: Spec, points: Points, device: Device) -> Listing:
    samples, step = points.shape[1] * points.shape[3], _IN_FLIGHT * WARP
    # No chunk has more counters than samples.
    chunk = max(points.count // (_RANKING_WARPS * device.multiprocessors), tiles.bins)
    chunk = min(chunk, 2**31 >> tiles.tag_bits)
    chunk = cdiv(even_size(samples, cdiv(chunk, step) * step), step) * step
    # A part's sums go through memory, so a usual bin has one part, and the sums take little room.
    depth = x.shape[-1]
    part = max(
        _SHORTEST_PART,
        2 * samples // (tiles.bins * len(tiles.sampler.levels)),
        _ROOM * math.prod(tiles.reach) * depth // (80 + depth),
    )
    return Listing(
        chunk,
        samples_in_flight=_IN_FLIGHT,
        warpgroups=4,
        tag_bits=tiles.tag_bits,
        words=1 if samples << tiles.tag_bits < 2**31 else 2,
        width=_ENTRIES,
        part=cdiv(part, _ENTRIES * WARP) * WARP,
    )
