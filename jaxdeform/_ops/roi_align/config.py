"""The tile sizes of `roi_align`'s kernels."""

import dataclasses

from jaxdeform._mosaic.memory import vector_width
from jaxdeform._mosaic.ptx import WARP
from jaxdeform._mosaic.subwarp import Subwarp
from jaxdeform._ops.roi_align.map_gradient.kernels import MapGradient
from jaxdeform._ops.roi_align.pooling import Pooling
from jaxdeform._runtime.op import Spec
from jaxdeform._sampling.config import SHORT_KERNEL_WARPGROUPS
from jaxdeform._shapes.indexing import cdiv

# Trips to memory, one after another: tens of microseconds, as long as the whole pass should take.
_PART_COST = 128
_BINS_IN_FLIGHT = 2
_MOST_TILES = 4  # of channels, whose sums and a row of four pixels fit in a thread's registers


@dataclasses.dataclass(frozen=True)
class Config:
    pooling: Pooling
    table_gradient: Subwarp  # which leads to those of the boxes and offsets
    map_gradient: MapGradient


def select(table: Spec, x: Spec) -> Config:
    """For any one of the maps."""
    (_, boxes, bins, _), channels = table.shape, x.shape[-1]
    width = vector_width(x.dtype, channels)
    # A warp works out the pixels of all its bins at once, so each gets only a cache line of lanes.
    subwarp = Subwarp.covering(channels, width)
    at_once = max(n for n in range(1, _MOST_TILES + 1) if subwarp.tiles % n == 0)
    # A larger tile of pixels reads fewer bins twice, but a lane has registers for only 64 sums.
    tile = (2, 4) if width > 4 else (4, 4)
    # The partial sums take half as many bytes as the output.
    slots = cdiv(boxes * bins * x.dtype.itemsize, 2 * 4 * tile[0] * tile[1])
    whole_warp = Subwarp(width, channels // width, WARP)
    return Config(
        Pooling(subwarp, at_once, SHORT_KERNEL_WARPGROUPS),
        Subwarp.covering(channels, width, WARP),
        MapGradient(whole_warp, tile, slots, _PART_COST, _BINS_IN_FLIGHT),
    )
