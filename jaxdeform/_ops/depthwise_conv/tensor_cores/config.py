"""Whether a pass goes on tensor cores, and on which tiles, by an estimate of its cycles."""

import dataclasses
import itertools
import math
from collections.abc import Iterator

from jaxdeform._mosaic import grid
from jaxdeform._mosaic.mma import SIDE
from jaxdeform._mosaic.ptx import WARPGROUP
from jaxdeform._ops.depthwise_conv.tensor_cores.kernels import OnTensorCores, Work
from jaxdeform._ops.depthwise_conv.tensor_cores.planes import STRIPS, Planes, TileShape
from jaxdeform._runtime.device import Device
from jaxdeform._runtime.routes import fits
from jaxdeform._shapes.indexing import cdiv, even_size

# How much faster tensor cores must promise to be. Their kernel takes longer to compile.
_MARGIN = 1.15
# The part of the `_floor` that a block spends waiting, when no other runs beside it.
_EXPOSED = 0.2


def select(work: Work, device: Device) -> tuple[OnTensorCores | None, bool]:
    """For `choose`: the fastest plan, which pays unless registers would do nearly as well."""
    cycles = {plan: _cycles(plan, device) for plan in _plans(work, device)}
    if not cycles:
        return None, False
    best, floor = min(cycles, key=cycles.__getitem__), _floor(work, device)
    pays = max(cycles[best], floor) * _MARGIN < _cycles_in_registers(work, device)
    # Many blocks on a busy memory turn the L2 cache over, and lose what they fetched early.
    prefetch = best.residency.blocks == 1 or cycles[best] > floor
    return dataclasses.replace(best, prefetch=prefetch), pays


def _plans(work: Work, device: Device) -> Iterator[OnTensorCores]:
    """Each way to lay out the strips, with as many rows as cover the image evenly, that fits."""
    layouts = (s for s in itertools.product((1, 2, 4, 8, 16), repeat=3) if math.prod(s) == STRIPS)
    for channels, strips, most_rows in itertools.product((8, 16, 32), layouts, (2, 4, 8)):
        tile = TileShape(channels, strips, even_size(cdiv(work.shape[1], strips[1]), most_rows))
        *tiles, groups = tile.counts(work.shape)
        reach, height = Planes(tile, work.size).reach, work.size[0]
        # The code has a product for each row of a strip and each unrolled row of the window, and an
        # epilogue makes two kernels of it. More would take over ten seconds to compile.
        unrolled = min(height, tile.rows + height % tile.rows)
        if (1 + work.dy) * unrolled * tile.rows * cdiv(reach, 2) > 220:
            continue
        # A warp holds the octets within a strip's reach. Four blocks leave it 128 registers.
        most = 4 if tile.rows * reach <= 24 else 2 if tile.rows * reach <= 40 else 0
        for blocks in range(1, most + 1):
            splits = min(math.prod(tiles), max(1, blocks * device.multiprocessors // groups))
            batch = min(12 // blocks, 6)  # a pass in flight takes 32 registers
            # One warp alone on a scheduler would leave it idle at every wait.
            residency = grid.Residency(blocks, device.multiprocessors, 2 if blocks == 1 else 1)
            if fits(plan := OnTensorCores(work, tile, splits, residency, batch), device):
                yield plan


def _cycles(plan: OnTensorCores, device: Device) -> float:
    """An estimate for the busiest multiprocessor. The weights are fitted to times on Hopper.

    Accesses to global and to shared memory wait for each other, so their times add up.
    """
    work, tile, blocks = plan.work, plan.tile, plan.residency.blocks
    planes = Planes(tile, work.size)
    *counts, groups = tile.counts(work.shape)
    tiles, channels, results = math.prod(counts), work.shape[-1] / groups, work.targets + work.taps
    halo = tile.shape[0], planes.rows, planes.octets * SIDE
    # A pixel is one request, however few of its channels a block takes. Padding is none.
    axes = zip(work.shape, counts, halo, tile.shape, strict=False)
    sources = math.prod(min(n, (n + (count - 1) * (a - b)) / count) for n, count, a, b in axes)
    requests = sources + results * math.prod(work.shape[:-1]) / tiles
    if work.shape[-1] % 16:  # every other pixel straddles the sectors of memory
        requests *= 1.35
    # Loads in flight need the L1 cache, which has what shared memory leaves.
    roomy = plan.shared_bytes <= device.shared_memory * 3 // 4 - 4096
    transposed = tile.channels * (math.prod(halo) + results * math.prod(tile.shape)) / SIDE**2
    products = channels * tile.rows * work.size[0] * cdiv(planes.reach, 2)
    each = (1.5 if roomy else 1.9) * requests + 2.5 * transposed
    each += (1.5 * work.targets + 2.2 * work.taps) * products
    # What one block does in turn, other blocks cannot hide.
    in_turn = cdiv(plan.splits * groups, blocks * device.multiprocessors) * cdiv(tiles, plan.splits)
    busy = cdiv(tiles * groups, device.multiprocessors) * each
    busy += 100 * in_turn * results * channels / plan.residency.warpgroups
    return 3500 + busy + (blocks == 1) * _EXPOSED * _floor(work, device)


def _floor(work: Work, device: Device) -> float:
    """No plan beats the memory's bandwidth, of about 11 bytes a cycle for each multiprocessor."""
    return 0.18 * (1 + work.targets + work.taps) * math.prod(work.shape) / device.multiprocessors


def _cycles_in_registers(work: Work, device: Device) -> float:
    """The same for `kernels`, which skip the rows of a window that are padding."""
    each = min(work.size[0], work.shape[1]) * (1.1 * work.size[1] + 2) + 18
    # However small the call, a thread has the accumulators of a row.
    lanes = WARPGROUP * device.multiprocessors
    sums = max(math.prod(work.shape) / lanes, 2 * even_size(work.shape[2], 28))
    return (work.targets + 1.2 * work.taps) * (4000 + each * sums)
