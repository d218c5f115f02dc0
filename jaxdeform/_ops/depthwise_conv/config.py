"""The routes and tile sizes of `depthwise_conv`'s kernels."""

import math
from collections.abc import Sequence

from jaxdeform._mosaic.mma import SIDE
from jaxdeform._ops.depthwise_conv.reference import Activation
from jaxdeform._ops.depthwise_conv.tensor_cores import config as tensor_cores
from jaxdeform._ops.depthwise_conv.tensor_cores.config import Work
from jaxdeform._ops.depthwise_conv.tensor_cores.kernels import in_2d
from jaxdeform._ops.depthwise_conv.tiling import Config
from jaxdeform._runtime.device import Device
from jaxdeform._runtime.op import Spec
from jaxdeform._shapes.indexing import Shape, cdiv
from jaxdeform._shapes.window import Window


def select(
    window: Window,
    activation: Activation,
    x: Spec,
    kernel: Spec,
    wanted: Sequence[bool],
    device: Device,
) -> Config:
    (images, *_, channels), features = x.shape, kernel.shape[-1]
    width, targets, taps = _tile(window)
    plain = features == channels and max(*window.strides, *window.dilation) == 1
    forward = backward = None
    vectors = x.dtype.itemsize == 2 and channels % SIDE == 0  # tiles move 8 channels at a time
    # Up to 16 taps, tiles in registers are bound by memory already.
    if plain and window.taps > 16 and window.rank <= 2 and vectors:
        size, y = in_2d(window.size, 2), in_2d((images, *window.output, channels))
        # One plan gives the sums in both passes, so that an activation finds the same signs.
        forward = tensor_cores.select(Work(size, y, x.dtype, dy=activation is not None), device)
        if any(wanted[:2]):
            backward = tensor_cores.select(Work(size, in_2d(x.shape), x.dtype, *wanted[:2]), device)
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
        both_gradients=_tile_for_both(window) if plain and all(wanted[:2]) else None,
        forward=forward,
        backward=backward,
    )


def _tile_for_both(window: Window) -> Shape | None:
    """One kernel for both gradients moves three arrays, where two kernels move four.

    That pays while they are bound by memory. It does not under dilation, nor on a small map, where
    many tiles overhang. A thread holds its pixels of `x` beside those of `dx`, so in 2-D it has
    half of the forward pass's tile.
    """
    if min(window.image) < 32:
        return None
    if window.rank == 1:
        return (16,) if window.taps <= 8 else None
    return (4, 4) if window.rank == 2 and max(window.size) <= 3 else None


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
