"""The tile sizes of `roi_align`'s kernels, and the steps of its loop on XLA."""

import dataclasses
import math
from collections.abc import Sequence

from jax import Array
from jax.core import max_dim, min_dim
from jax.export import is_symbolic_dim

from jaxdeform._mosaic.memory import vector_width
from jaxdeform._mosaic.ptx import WARP
from jaxdeform._mosaic.subwarp import Subwarp
from jaxdeform._ops.roi_align.map_gradient.kernels import MapGradient
from jaxdeform._ops.roi_align.pooling import Pooling
from jaxdeform._ops.roi_align.reference import Steps
from jaxdeform._runtime.op import Spec
from jaxdeform._sampling.config import SHORT_KERNEL_WARPGROUPS
from jaxdeform._shapes.indexing import cdiv

# Trips to memory, one after another: tens of microseconds, as long as the whole pass should take.
_PART_COST = 128
_BINS_IN_FLIGHT = 2
_MOST_SLABS = 4  # of channels, whose sums and a row of four pixels fit in a thread's registers
# The fewest and the most numbers in a step of XLA's loop. A CPU is fastest on what its caches hold.
# A GPU waits for the host after each step, so it takes large ones.
_CPU_STEP = 0, 2**19
_ACCELERATOR_STEP = 2**22, 2**26
_NUMBERS_A_SAMPLE = 32  # beside its channels: its bin's row, and its corners' indices and weights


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
    at_once = max(n for n in range(1, _MOST_SLABS + 1) if subwarp.slabs % n == 0)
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


def select_steps(table: Array, x: Array) -> tuple[Steps, Steps]:
    """For a CPU, and for an accelerator. The limits are on the whole batch's numbers.

    A step has a sample for each bin. With more, much of each level's last step would be empty.
    """
    *batch, boxes, bins, _ = table.shape
    numbers = max_dim(math.prod(batch), 1) * (x.shape[-1] + _NUMBERS_A_SAMPLE)

    def samples(limits: tuple[int, int]) -> int:
        fewest, most = (max_dim(limit // numbers, 1) for limit in limits)
        return min_dim(max_dim(boxes * bins, fewest), most)

    return Steps(samples(_CPU_STEP), on_cpu=True), Steps(samples(_ACCELERATOR_STEP))


def merges_batch(adaptive: bool, table: Array, maps: Sequence[Array]) -> bool:
    """Whether XLA is to pool a batch as one example, so that no image waits for a busier one.

    The table numbers the maps in floats, and an int32 numbers their pixels.
    """
    pixels = [math.prod(x.shape[:-1]) for x in maps]
    if not adaptive or any(map(is_symbolic_dim, (*pixels, table.size))) or not table.size:
        return False
    sources = math.prod(maps[0].shape[:-3]) * len(maps)
    return math.prod(table.shape[:-3]) > 1 and sources <= 2**24 and max(pixels) < 2**31
