"""The routes and tile sizes of `depthwise_conv`'s kernels."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

from jax.typing import DTypeLike

from jaxdeform._mosaic import grid, shared_memory
from jaxdeform._mosaic.mma import SIDE
from jaxdeform._mosaic.ptx import WARPGROUP
from jaxdeform._ops.depthwise_conv.planes import STRIPS, Planes, Tile
from jaxdeform._ops.depthwise_conv.reference import Activation
from jaxdeform._ops.depthwise_conv.tensor_cores import Plan, in_2d, scratch
from jaxdeform._ops.depthwise_conv.tiling import Config
from jaxdeform._runtime.device import Device
from jaxdeform._runtime.op import Spec
from jaxdeform._shapes.indexing import Shape, cdiv, even_part
from jaxdeform._shapes.window import Window

# How much faster tensor cores must promise to be. Their kernel takes longer to compile.
_MARGIN = 1.15


@dataclasses.dataclass(frozen=True)
class _Work:
    """What a pass on tensor cores would do, in 2-D."""

    size: Shape  # of the window
    shape: Shape  # of the targets
    dtype: DTypeLike
    targets: bool = True  # whether it gives `y` or `dx`
    taps: bool = False  # whether it gives the kernel's gradient
    dy: bool = False  # whether it leaves room for an epilogue's

    def scratch(self, tile: Tile) -> list[Any]:
        return scratch(tile, self.size, self.dtype, self.targets, self.taps or self.dy)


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
        forward = _on_tensor_cores(_Work(size, y, x.dtype, dy=activation is not None), device)
        if any(wanted[:2]):
            backward = _on_tensor_cores(_Work(size, in_2d(x.shape), x.dtype, *wanted[:2]), device)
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


def _on_tensor_cores(work: _Work, device: Device) -> Plan | None:
    """The fastest plan, unless tiles in registers would do nearly as well."""
    cycles = {plan: _cycles(work, plan, device) for plan in _plans(work, device)}
    best = min(cycles, key=cycles.__getitem__, default=None)
    # No plan beats the memory's bandwidth, of about 11 bytes a cycle for each multiprocessor.
    floor = 0.18 * (1 + work.targets + work.taps) * math.prod(work.shape) / device.multiprocessors
    wins = best and max(cycles[best], floor) * _MARGIN < _cycles_in_registers(work, device)
    return best if wins else None


def _plans(work: _Work, device: Device) -> Iterator[Plan]:
    """Each way to lay out the strips, with as many rows as cover the image evenly, that fits."""
    layouts = (s for s in itertools.product((1, 2, 4, 8, 16), repeat=3) if math.prod(s) == STRIPS)
    for channels, strips, most_rows in itertools.product((8, 16, 32), layouts, (2, 4, 8)):
        tile = Tile(channels, strips, even_part(cdiv(work.shape[1], strips[1]), most_rows))
        *tiles, groups = tile.counts(work.shape)
        reach, height = Planes(tile, work.size).reach, work.size[0]
        # The code has a product for each row of a strip and each unrolled row of the window, and an
        # epilogue makes two kernels of it. More would take over ten seconds to compile.
        unrolled = min(height, tile.rows + height % tile.rows)
        if (1 + work.dy) * unrolled * tile.rows * cdiv(reach, 2) > 220:
            continue
        # A warp holds the chunks within a strip's reach. Four blocks leave it 128 registers.
        most = 4 if tile.rows * reach <= 24 else 2 if tile.rows * reach <= 40 else 0
        fit = shared_memory.blocks_that_fit(work.scratch(tile), device.shared_memory)
        for blocks in range(1, min(most, fit) + 1):
            splits = min(math.prod(tiles), max(1, blocks * device.multiprocessors // groups))
            batch = min(12 // blocks, 6)  # a pass in flight takes 32 registers
            yield Plan(tile, splits, grid.Residency(blocks, device.multiprocessors), batch)


def _cycles(work: _Work, plan: Plan, device: Device) -> float:
    """An estimate for the busiest multiprocessor. The weights are fitted to times on Hopper.

    Accesses to global and to shared memory wait for each other, so their times add up.
    """
    tile, planes, blocks = plan.tile, Planes(plan.tile, work.size), plan.residency.blocks
    *counts, groups = tile.counts(work.shape)
    tiles, channels, results = math.prod(counts), work.shape[-1] / groups, work.targets + work.taps
    halo = tile.shape[0], planes.rows, planes.chunks * SIDE
    # A pixel is one request, however few of its channels a block takes. Padding is none.
    axes = zip(work.shape, counts, halo, tile.shape, strict=False)
    sources = math.prod(min(n, (n + (count - 1) * (a - b)) / count) for n, count, a, b in axes)
    requests = sources + results * math.prod(work.shape[:-1]) / tiles
    if work.shape[-1] % 16:  # every other pixel straddles the sectors of memory
        requests *= 1.35
    # Loads in flight need the L1 cache, which has what shared memory leaves.
    roomy = shared_memory.blocks_that_fit(work.scratch(tile), device.shared_memory * 3 // 4)
    transposed = tile.channels * (math.prod(halo) + results * math.prod(tile.shape)) / SIDE**2
    products = channels * tile.rows * work.size[0] * cdiv(planes.reach, 2)
    each = (1.5 if blocks <= roomy else 1.9) * requests + 2.5 * transposed
    each += (1.5 * work.targets + 2.2 * work.taps) * products
    # What one block does in turn, other blocks cannot hide.
    in_turn = cdiv(plan.splits * groups, blocks * device.multiprocessors) * cdiv(tiles, plan.splits)
    busy = cdiv(tiles * groups, device.multiprocessors) * each + 100 * in_turn * results * channels
    busy *= 1.25 if blocks == 1 else 1  # with no other block to run while it waits for memory
    return 3500 + busy


def _cycles_in_registers(work: _Work, device: Device) -> float:
    """The same for `kernels`, which skip the rows of a window that are padding."""
    each = min(work.size[0], work.shape[1]) * (1.1 * work.size[1] + 2) + 18
    # However small the call, a thread has the accumulators of a row.
    lanes = WARPGROUP * device.multiprocessors
    sums = max(math.prod(work.shape) / lanes, 2 * even_part(work.shape[2], 28))
    return (work.targets + 1.2 * work.taps) * (4000 + each * sums)
