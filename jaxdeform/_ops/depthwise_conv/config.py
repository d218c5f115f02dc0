"""The routes and tile sizes of `depthwise_conv`'s kernels, and its form on XLA."""

import dataclasses
import math
from collections.abc import Sequence

from jax import Array

from jaxdeform._mosaic.mma import SIDE
from jaxdeform._ops.depthwise_conv.fused_backward import ThroughActivation
from jaxdeform._ops.depthwise_conv.kernels import BothGradients
from jaxdeform._ops.depthwise_conv.reference import Activation
from jaxdeform._ops.depthwise_conv.tensor_cores import config as tensor_cores
from jaxdeform._ops.depthwise_conv.tensor_cores.kernels import OnTensorCores, Work, in_2d
from jaxdeform._ops.depthwise_conv.tiling import InRegisters
from jaxdeform._runtime.device import Device
from jaxdeform._runtime.op import Spec
from jaxdeform._runtime.routes import choose
from jaxdeform._shapes.indexing import cdiv
from jaxdeform._shapes.window import Window

_CANNOT = None, False
# Below this many products, XLA's convolution is done in milliseconds, and compiles sooner.
_FEWEST_FOR_SHIFTS = 2**20


@dataclasses.dataclass(frozen=True)
class Config:
    """The forward route also gives the backward pass its sums, so both find the same signs."""

    forward: OnTensorCores | InRegisters
    backward: ThroughActivation | OnTensorCores | BothGradients | InRegisters


def select(
    window: Window,
    activation: Activation,
    packed: bool,
    x: Spec,
    kernel: Spec,
    wanted: Sequence[bool],
    device: Device,
) -> Config:
    (images, *_, channels), features = x.shape, kernel.shape[-1]
    width, targets, taps = _tile(window)
    in_registers = InRegisters(
        # With a multiplier, neighbouring features no longer read neighbouring channels.
        width=math.gcd(width, channels) if features == channels else 1,
        targets=(1, *targets)[-window.rank :],
        taps=(1, *taps)[-window.rank :],
        # Finding which segments are padding takes two reductions, which two segments don't repay.
        skip_padding_above=2,
        # Enough to fill a large GPU. Each one more adds a partial sum of the kernel's gradient.
        gradient_threads=2**17,
    )
    plain = features == channels and max(*window.strides, *window.dilation) == 1
    vectors = x.dtype.itemsize == 2 and channels % SIDE == 0  # tiles move 8 channels at a time
    # Up to 16 taps, tiles in registers are bound by memory already.
    banded = device.has_mma and plain and vectors and window.taps > 16 and window.rank <= 2
    banded &= not packed  # a band has the same taps for every output

    def on_tensor_cores(shape: Sequence[int], *results: bool) -> tuple[OnTensorCores | None, bool]:
        if not banded or not any(results):
            return _CANNOT
        work = Work(in_2d(window.size, 2), in_2d(tuple(shape)), x.dtype, *results)
        return tensor_cores.select(work, device)

    through = None
    if activation and plain and _has_short_halo(window):
        through = ThroughActivation(in_registers.width, targets[-1], in_registers.gradient_threads)
    y = images, *window.output, channels
    return Config(
        choose(device, on_tensor_cores(y, True, False, bool(activation)), (in_registers, True)),
        choose(
            device,
            (through, True),
            on_tensor_cores(x.shape, *wanted[:2]),
            _both_gradients(window, in_registers) if plain and all(wanted[:2]) else _CANNOT,
            (in_registers, True),
        ),
    )


def takes_shifts(window: Window, x: Array, kernel: Array) -> bool:
    """On a CPU, XLA's grouped convolution is tens of times slower than shifted slices.

    But those write the padding out, which must not dwarf the job.
    """
    products = math.prod((*x.shape[: -window.rank - 1], *window.output, *kernel.shape))
    padded = math.prod(
        n + sum(map(abs, p)) for n, p in zip(window.image, window.padding, strict=True)
    )
    job = math.prod(window.image) + math.prod(window.output)
    return products >= _FEWEST_FOR_SHIFTS and padded <= 4**window.rank * job


def _both_gradients(window: Window, tile: InRegisters) -> tuple[BothGradients | None, bool]:
    """One kernel for both gradients moves three arrays, where two kernels move four.

    That pays while they are bound by memory. It does not under dilation, nor on a small map, where
    many tiles overhang. A thread holds its pixels of `x` beside those of `dx`, so in 2-D it has
    half of the forward pass's tile.
    """
    if window.rank > 2 or max(window.size) > (8 if window.rank == 1 else 3):
        return _CANNOT
    targets = (16,) if window.rank == 1 else (4, 4)
    return BothGradients(dataclasses.replace(tile, targets=targets)), min(window.image) >= 32


def _has_short_halo(window: Window) -> bool:
    """Whether to recompute `dz` around each tile, rather than write it out.

    One kernel moves `x`, `dy` and `dx`: three arrays, where writing `dz` and reading it for each
    gradient moves seven. But it repeats the sums of a halo, which up to 8 taps is under half of a
    tile of 16. In 2-D even a 3x3 window's halo is nearly as large as its tile.
    """
    return window.rank == 1 and window.taps <= 8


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
