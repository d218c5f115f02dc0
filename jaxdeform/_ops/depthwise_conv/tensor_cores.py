"""A 16-bit depthwise convolution with no stride or dilation, and its gradients, on tensor cores.

    x       (images, rows, columns, channels). In 1-D the images are the rows of a single one.
    kernel  (*window, 1, channels)
    y, dy   (images, *output, channels)

A block owns a few channels of one split of the tiles. It transposes a tile of sources, with its
halo, into planes in shared memory. A warp then takes a channel at a time, and leaves the targets
in the sources' place, for the block to transpose back. Other blocks hide the wait for memory.

In the backward pass the sources are `dy` and the window is flipped. The gradient to the kernel
pairs those same sources with `x`, which lies where the targets do, so `dy` is read once for both.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxdeform._mosaic import grid, memory, registers, shared_memory, warp
from jaxdeform._mosaic.loops import loop
from jaxdeform._mosaic.memory import Ref
from jaxdeform._ops.depthwise_conv import bands, diagonals
from jaxdeform._ops.depthwise_conv.bands import Bands
from jaxdeform._ops.depthwise_conv.epilogue import Epilogue
from jaxdeform._ops.depthwise_conv.planes import Chunk, Planes, Region, Tile
from jaxdeform._shapes.indexing import Index, Shape, ravel, split_index, unravel
from jaxdeform._shapes.window import Window



@dataclasses.dataclass(frozen=True)
class Plan:
    tile: Tile
    splits: int
    residency: grid.Residency
    batch: int  # the chunks that a thread loads before it waits for any
    ahead: int = 0
    prefetch: bool = False
    compute: int = 1


@dataclasses.dataclass(frozen=True)
class Plans:
    forward: Plan
    backward: Plan
    input_gradient: Plan | None  # unless the `backward` kernel gives both gradients


def correlate(
    plans: Plans, window: Window, x: Array, kernel: Array, epilogue: Epilogue | None = None
) -> Array:
    dy = epilogue and epilogue.dy
    epilogue = epilogue and dataclasses.replace(epilogue, dy=None)
    return _run(plans.forward, window, False, x, kernel, dy, epilogue)["targets"]


def gradients(
    plans: Plans, window: Window, wanted: Sequence[bool], x: Array, kernel: Array, dy: Array
) -> list[Array | None]:
    """Those that are `wanted` of `dx` and `dkernel`, which is float32."""
    out, apart = {}, plans.input_gradient
    if wanted[0] and apart:
        out = _run(apart, window, True, dy, kernel, None)
    operands = kernel if wanted[0] and not apart else None, x if wanted[1] else None
    if any(operand is not None for operand in operands):
        out |= _run(plans.backward, window, True, dy, *operands)
    dkernel = jnp.moveaxis(jnp.flip(out["taps"].sum(0), (1, 2)), 0, -1) if wanted[1] else None
    return [out.get("targets"), dkernel]


def in_2d(shape: Shape) -> Shape:
    return (1, *shape)[-4:]


def scratch(tile: Tile, size: Shape, dtype: DTypeLike, kernel: bool, other: bool) -> list[Any]:
    """A block's shared memory, given which operands it has beside the sources."""
    parts = Planes(tile, size), *[Bands(tile.channels, size)] * kernel, *[Planes(tile)] * other
    return [part.array(dtype) for part in parts]


def _run(
    plan: Plan,
    window: Window,
    transposed: bool,
    source: Array,
    kernel: Array | None,
    other: Array | None,
    epilogue: Epilogue | None = None,
) -> dict[str, Array]:
    """A `kernel` gives "targets". The `other` array, of their shape, is the epilogue's `dy` or,
    `transposed`, is `x` and gives each split's sums for the flipped "taps"."""
    tile, channels, size = plan.tile, source.shape[-1], (1, *window.size)[-2:]
    shape = len(source), *(window.image if transposed else window.output), channels
    lows = (0, *(low for low, _ in window.padding))[-2:]
    lows = tuple(n - 1 - low for n, low in zip(size, lows, strict=True)) if transposed else lows
    *tiles, groups = tile.counts(in_2d(shape))

    def depthwise_on_tensor_cores(
        block: Array, source: Ref, kernel: Ref, other: Ref, epilogue: Any, out: Any, *shared: Ref
    ) -> None:
        split, group = split_index(block, groups)
        first = group * tile.channels
        sources, others = Planes(tile, size, shared[0]), Planes(tile, ref=shared[-1])
        taps = Bands(tile.channels, size, shared[1] if kernel is not None else None)
        if kernel is not None:
            taps.fill(Region(kernel, 0, 0, 0, first), flipped=transposed)

        def regions(i: Index) -> tuple[Region, Region]:
            place = unravel(i * plan.splits + split, tiles)
            image, row, column = (n * step for n, step in zip(place, tile.shape, strict=True))
            halo = Region(source, image, row - lows[0], column - lows[1], first)
            return halo, Region(other, image, row, column, first)

        ahead = range(min(plan.ahead, sources.passes))

        def run_tile(i: Array, loaded: Any) -> Any:
            halo, own = regions(i)

            def run_channel(k: Array, _: None) -> None:
                channel = k * warp.IN_A_WARPGROUP + warp.index()
                exists = first + channel < channels

                def add(tap: Array, value: Array, where: Array) -> None:
                    """Barriers lie between the tiles, so a sum has one order."""
                    index = (split * channels + first + channel) * window.taps + tap
                    memory.store(out["taps"], index, value, where=exists & where & (i == 0))
                    memory.atomic_add(out["taps"], index, value, exists & where & (i > 0))

                def finish(row: Index, sums: Chunk) -> None:
                    if epilogue:
                        dy = [None] * 2 if other is None else beside.load_own(row)
                        sums = [epilogue.apply(z, bias, d) for z, d in zip(sums, dy, strict=True)]
                    plane.store(row, sums)

                plane, beside, bias = sources.plane(channel), others.plane(channel), None
                if epilogue and epilogue.bias is not None:
                    bias = memory.load(epilogue.bias, first + channel, where=exists)
                    bias = registers.pack([bias] * 2)
                if "taps" in out:
                    diagonals.tap_gradients(halo, plane, own, beside, channel, add)
                if "targets" in out:
                    bands.correlate(halo, plane, taps, channel, finish)

            if other is not None:
                mine = others.read(own, range(others.passes))
            sources.write(ahead, loaded)
            sources.fill(halo, plan.batch, len(ahead))
            if other is not None:
                others.write(range(others.passes), mine)
            loaded = sources.read(regions(i + 1)[0], ahead)
            if plan.prefetch:
                sources.prefetch(regions(i + 1)[0])
                if other is not None:
                    others.prefetch(regions(i + 1)[1])
            shared_memory.barrier()
            if plan.compute:
                loop(tile.channels // warp.IN_A_WARPGROUP * plan.compute, run_channel, None)
            if "targets" in out:
                shared_memory.barrier()
                sources.drain(own._replace(ref=out["targets"]))
            shared_memory.barrier()
            return loaded

        count = split_index(math.prod(tiles) + plan.splits - 1 - split, plan.splits)[0]
        loop(count, run_tile, sources.read(regions(0)[0], ahead))

    out = {}
    if kernel is not None:
        kernel = kernel.reshape(1, *size, channels)
        out["targets"] = jax.ShapeDtypeStruct(in_2d(shape), source.dtype)
    if transposed and other is not None:
        out["taps"] = jax.ShapeDtypeStruct((plan.splits, channels, *size), jnp.float32)
    source, other = jax.tree.map(lambda a: a.reshape(in_2d(a.shape)), (source, other))
    return grid.run_resident(
        depthwise_on_tensor_cores,
        (source, kernel, other, epilogue),
        out,
        blocks=plan.splits * groups,
        scratch=scratch(tile, size, source.dtype, kernel is not None, other is not None),
        residency=plan.residency,
    )
