"""The tile sizes of the route by bins, and the scratch memory that they come to."""

import dataclasses
import math

from jax.experimental import pallas as pl

from jaxdeform._mosaic import shared_memory
from jaxdeform._mosaic.grid import Residency
from jaxdeform._mosaic.ptx import WARP, WARPGROUP
from jaxdeform._mosaic.subwarp import CACHE_LINE_LANES, Subwarp
from jaxdeform._runtime.device import Device
from jaxdeform._runtime.op import Spec
from jaxdeform._runtime.routes import fits
from jaxdeform._sampling.config import SHORT_KERNEL_WARPGROUPS
from jaxdeform._sampling.image_gradient.by_bins.kernels import ByBins
from jaxdeform._sampling.image_gradient.by_bins.lists import Listing, most_parts
from jaxdeform._sampling.image_gradient.by_bins.seams import Seams
from jaxdeform._sampling.image_gradient.by_bins.tiles import CellTiles
from jaxdeform._sampling.image_gradient.by_bins.walk import STRIPS, Walk
from jaxdeform._sampling.layouts import Layout
from jaxdeform._sampling.sampler import Sampler
from jaxdeform._sampling.samples import Points
from jaxdeform._shapes.indexing import Shape, cdiv, even_size

# A thread holds its samples in registers while the block sorts them, and has room for ten.
_LARGEST_BATCH = 10 * WARPGROUP
# The usual samples of a tile, which leave room in a batch for three standard deviations more.
_TILE_SAMPLES = 9 * WARPGROUP
# Fewer cells would be mostly seams. More, or more sums, would leave shared memory for few blocks.
_FEWEST_CELLS, _MOST_CELLS, _MOST_SUMS = 128, 768, 4096
# A lane has an accumulator for each corner of each of its channels.
_MOST_ACCUMULATORS, _WIDEST = 48, 8
# One block adds up all of a bin's extra parts. This many keep the whole GPU busy.
_MOST_PARTS = 256
# Enough to hide the waits of `rank_samples`. Each one more has a counter for every tile.
_RANKING_WARPS = 32  # a multiprocessor
_IN_FLIGHT = 4


def select(
    sampler: Sampler, x: Spec, points: Points, layout: Layout, device: Device
) -> ByBins | None:
    """For one level. Tiles shrink until a block fits, as the wide halo of a volume may need."""
    sizes = _MOST_CELLS, _MOST_CELLS // 2, _FEWEST_CELLS
    configs = (_with_tiles_up_to(cells, sampler, x, points, layout, device) for cells in sizes)
    return next((config for config in configs if fits(config, device)), None)


def _with_tiles_up_to(
    most_cells: int, sampler: Sampler, x: Spec, points: Points, layout: Layout, device: Device
) -> ByBins:
    samples, corners = points.shape[1] * points.shape[3], len(sampler.corners)
    density = samples / sampler.pixels
    cells = min(max(int(_TILE_SAMPLES / density), _FEWEST_CELLS), most_cells)
    subwarp = _subwarp(x.shape[-1], layout, corners, cells)
    cells = min(cells, max(_MOST_SUMS // (subwarp.lanes * subwarp.width), _FEWEST_CELLS))
    tiles, strip = _tiles(sampler, cells, WARP // subwarp.lanes)

    usual = density * math.prod(map(min, tiles.edges, tiles.image))
    expected = max(min(int(usual + 3 * math.sqrt(usual)), samples), 1)
    batch = cdiv(even_size(expected, _LARGEST_BATCH), WARPGROUP) * WARPGROUP
    # A part's sums go through memory. So only a bin with twice the usual samples has extra parts,
    # unless there are too few bins to fill the GPU.
    even = min(2 * expected, points.count // (_MOST_PARTS * 2))
    part = cdiv(max(even, 2 * _LARGEST_BATCH, samples // _MOST_PARTS), batch) * batch

    # 80, 96 or 128 registers a thread, of which the walk needs about 64 beside its accumulators.
    accumulators = corners * subwarp.width
    blocks = 6 if accumulators < 32 else 5 if accumulators < 48 else 4
    config = ByBins(
        tiles,
        subwarp,
        batch,
        1 + (points.weights is not None) + sampler.rank * (sampler.span > 1),
        part,
        parts_in_flight=_IN_FLIGHT,
        listing=_listing(tiles, points, device),
        # Taking a bucket together costs a warp about six rows more, for each of its long ones.
        walk=Walk(strip, rows_in_flight=_IN_FLIGHT if density > 2 else 2, longest=64),
        residency=Residency(1, device.multiprocessors),
    )
    blocks = max(shared_memory.blocks_that_fit(config.scratch, device.shared_memory, blocks), 1)
    return dataclasses.replace(config, residency=Residency(blocks, device.multiprocessors))


def scratch_bytes(config: ByBins, x: Spec, points: Points) -> int:
    """The most at once: while the lists are made, or while they are summed."""
    images, queries, groups, taps = points.shape
    planes, samples, tiles = images * groups, queries * taps, config.tiles
    counts = planes * tiles.count * (cdiv(samples, config.listing.chunk) + 4)
    parts = most_parts(planes, samples, config.part) * math.prod(tiles.reach)
    rows = parts + planes * tiles.count * Seams(tiles).slots
    return 4 * (points.count + max(points.count + counts, rows * x.shape[-1]))


def _subwarp(depth: int, layout: Layout, corners: int, cells: int) -> Subwarp:
    """The widest vectors with which a warp has no more subwarps than a strip has cells."""
    widest = min(max(_MOST_ACCUMULATORS // corners, 1), _WIDEST)
    for width in range(widest, 0, -1):
        lanes = min(pl.next_power_of_2(cdiv(depth, width)), CACHE_LINE_LANES)
        if layout.contiguous(depth) % width == 0 and WARP // lanes <= cells // STRIPS:
            break
    return Subwarp(width, depth // width, lanes)


def _tiles(sampler: Sampler, cells: int, subwarps: int) -> tuple[CellTiles, int]:
    """Tiles of about so many cells, and the length of a strip, in whole rounds of the subwarps."""
    (image,), halo = sampler.levels, sampler.span - 1
    strip = max(cells // STRIPS // subwarps, 1) * subwarps
    cells = strip * STRIPS

    def apart(inner: Shape) -> int:
        """How far in a tile's order two cells can be that share a pixel."""
        return halo * sum(math.prod(inner[axis:]) for axis in range(len(inner) + 1))

    # As near a cube as the strips allow, and then even, so that no last tile is nearly empty.
    edge = round(cells ** (1 / sampler.rank))
    while edge > max(halo, 1) and apart((edge,) * (sampler.rank - 1)) > strip:
        edge -= 1
    inner = tuple(max(even_size(size + halo, edge), halo) for size in image[1:])
    outer = max(even_size(image[0] + halo, max(cells // math.prod(inner), 1)), halo)
    tiles = CellTiles(image, halo, (outer, *inner))
    return tiles, cdiv(max(cdiv(tiles.cells, STRIPS), apart(inner)), subwarps) * subwarps


def _listing(tiles: CellTiles, points: Points, device: Device) -> Listing:
    """No chunk has more counters than samples."""
    samples, step = points.shape[1] * points.shape[3], _IN_FLIGHT * WARP
    chunk = max(points.count // (_RANKING_WARPS * device.multiprocessors), tiles.count)
    chunk = even_size(samples, cdiv(chunk, step) * step)
    return Listing(cdiv(chunk, step) * step, _IN_FLIGHT, SHORT_KERNEL_WARPGROUPS)
