"""The routes and tile sizes of `depthwise_conv`'s kernels."""

import itertools
import math

from jaxdeform._mosaic import grid, shared_memory
from jaxdeform._mosaic.mma import SIDE
from jaxdeform._ops.depthwise_conv import tensor_cores
from jaxdeform._ops.depthwise_conv.planes import Planes, Tile
from jaxdeform._ops.depthwise_conv.tensor_cores import Plan, Plans
from jaxdeform._runtime.device import Device
from jaxdeform._ops.depthwise_conv.reference import Activation
from jaxdeform._ops.depthwise_conv.tiling import Config
from jaxdeform._runtime.op import Spec
from jaxdeform._shapes.indexing import cdiv
from jaxdeform._shapes.window import Window


def select(window: Window, activation: Activation, x: Spec, kernel: Spec, device: Device) -> Config:
    channels, features = x.shape[-1], kernel.shape[-1]
    width, targets, taps = _tile(window)
    return Config(
        # With a multiplier, neighbouring features no longer read neighbouring channels.
        width=math.gcd(width, channels) if features == channels else 1,
        targets=(1, *targets)[-window.rank :],
        taps=(1, *taps)[-window.rank :],
        # Finding which segments are padding takes two reductions, which two segments don't repay.
        skip_padding_above=2,
        # Enough to fill a large GPU. Each one more adds a partial sum of the kernel's gradient.
        gradient_threads=2**17,
        fused_backward=activation is not None and features == channels and _has_short_halo(window),
        both_gradients=None,
        tensor_cores=_plans(window, activation, x, device) if features == channels else None,
    )


def _plans(window: Window, activation: Activation, x: Spec, device: Device) -> Plans | None:
    return None


def _plan(tile, shape, size, dtype, kernel, other, device, most=4, ahead=0, batch=3, prefetch=False, compute=1):
    arrays = tensor_cores.scratch(tile, size, dtype, kernel, other)
    blocks = min(most, shared_memory.blocks_that_fit(arrays, device.shared_memory))
    assert blocks
    *tiles, groups = tile.counts(shape)
    splits = max(1, min(math.prod(tiles), blocks * device.multiprocessors // groups))
    return Plan(tile, splits, grid.Residency(blocks, device.multiprocessors), batch, ahead, prefetch, compute)


def _has_short_halo(window: Window) -> bool:
    """Whether to recompute `dz` around each tile, rather than write it out.

    One kernel moves `x`, `dy` and `dx`: three arrays, where writing `dz` and reading it for each
    gradient moves seven. But it repeats the sums of a halo, which up to 8 taps is under half of a
    tile of 16. In 2-D even a 3x3 window's halo is nearly as large as its tile. The kernel takes no
    stride or dilation.
    """
    return window.strides == window.dilation == (1,) and window.taps <= 8


def _tile(window: Window) -> tuple[int, tuple[int, int], tuple[int, int]]:
    """Channels, then targets and taps along the last two axes.

    A thread has registers for about 60 accumulators. Few channels of many pixels share the most
    loads.
    """
    largest = max(window.size[-2:])
    if window.rank > 1 and largest <= 3:
        # Bound by memory: unroll both axes. Dilation leaves a tile few pixels that share any.
        return (2, (4, 8), (3, 3)) if max(window.dilation) == 1 else (4, (2, 4), (3, 3))
    if window.rank > 1 and largest <= 5 and max(*window.strides, *window.dilation) == 1:
        return 2, (4, 4), (5, 5)  # the largest window whose taps fit beside the accumulators
    # Bound by arithmetic: a row of the window at a time, against as long a row as there is.
    short = cdiv(window.output[-1], window.dilation[-1]) <= 14
    width, targets, taps = (4, 14, 16) if short else (2, 28, 32)
    if window.rank == 1:  # with one row to load, only more warps can hide the wait for it
        targets = min(targets, 16)
    # Under a long stride targets share little, and each would add its own loads to the code.
    return width, (1, min(targets, cdiv(2 * targets, window.strides[-1]))), (1, taps)
