"""A 16-bit depthwise convolution with no stride or dilation, and its gradients, on tensor cores.

    x       (images, rows, columns, channels). In 1-D the images are the rows of a single one.
    kernel  (*window, 1, channels), where the channels are a multiple of 8
    y, dy   (images, *output, channels)

A block owns a few channels of one split of the tiles. It transposes a tile of sources, with its
halo, into `planes` in shared memory. A warp then takes a channel at a time, multiplies it by the
window's `bands`, and leaves the targets in the sources' place, for the block to transpose back.

Blocks that share a multiprocessor hide each other's waits for memory. But a block moves only its
own channels of a pixel, so narrow ones make many requests. Where those are the limit, one block of
two warpgroups has all of the shared memory, and so twice the channels.

In the backward pass the sources are `dy` and the window is flipped. The gradient to the kernel,
in `diagonals`, pairs those same sources with `x`, which lies where the targets do. So `dy` is read
once for both.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxdeform._mosaic import grid, memory, registers, shared_memory
from jaxdeform._mosaic.loops import loop
from jaxdeform._mosaic.memory import Ref
from jaxdeform._ops.depthwise_conv.epilogue import Epilogue
from jaxdeform._ops.depthwise_conv.tensor_cores import bands, diagonals, planes
from jaxdeform._ops.depthwise_conv.tensor_cores.bands import Bands
from jaxdeform._ops.depthwise_conv.tensor_cores.planes import Octet, Planes, Region, TileShape
from jaxdeform._ops.depthwise_conv.tensor_cores.threads import Threads
from jaxdeform._runtime.routes import Route
from jaxdeform._shapes.indexing import Index, Shape, split_index, unravel
from jaxdeform._shapes.window import Window


@dataclasses.dataclass(frozen=True)
class Work:
    """What a pass would do, in 2-D."""

    size: Shape  # of the window
    shape: Shape  # of the targets
    dtype: DTypeLike
    targets: bool = True  # whether it gives `y` or `dx`
    taps: bool = False  # whether it gives the kernel's gradient
    dy: bool = False  # whether it leaves room for an epilogue's


@dataclasses.dataclass(frozen=True)
class OnTensorCores(Route):
    name = "tensor-cores"

    work: Work
    tile: TileShape
    splits: int  # the most that the tiles are dealt into
    residency: grid.Residency
    batch: int  # the passes that a thread loads before it waits for any
    prefetch: bool = True  # whether the next tile is brought into the L2 cache meanwhile

    @property
    def shared_bytes(self) -> int:
        arrays = self.scratch(self.work.targets, self.work.taps or self.work.dy)
        return shared_memory.size(arrays, self.residency.blocks)

    def scratch(self, kernel: bool, other: bool) -> list[Any]:
        """A block's shared memory, given which operands it has beside the sources."""
        tile, size, dtype = self.tile, self.work.size, self.work.dtype
        arrays = [Planes(tile, size).array(dtype)]
        arrays += [Bands(tile.channels, size).array(dtype)] * kernel
        return arrays + [Planes(tile).array(dtype)] * other


def correlate(
    plan: OnTensorCores, window: Window, x: Array, kernel: Array, epilogue: Epilogue | None
) -> Array:
    """The convolution. An `epilogue` takes the sums before they are rounded."""
    dy = epilogue.dy if epilogue else None
    epilogue = epilogue and dataclasses.replace(epilogue, dy=None)
    return _run(plan, window, False, x, kernel, dy, epilogue)["targets"]


def gradients(
    plan: OnTensorCores, window: Window, wanted: Sequence[bool], x: Array, kernel: Array, dy: Array
) -> list[Array | None]:
    """Those that are `wanted` of `dx` and `dkernel`, which is float32."""
    out = _run(plan, window, True, dy, kernel if wanted[0] else None, x if wanted[1] else None)
    dkernel = jnp.moveaxis(jnp.flip(out["taps"].sum(0), (1, 2)), 0, -1) if wanted[1] else None
    return [out.get("targets"), dkernel]


def in_2d(shape: Shape, axes: int = 4) -> Shape:
    """A 1-D array's shape, or with two `axes` a window's, as the kernel sees it."""
    return (1, *shape)[-axes:]


def _run(
    plan: OnTensorCores,
    window: Window,
    transposed: bool,
    source: Array,
    kernel: Array | None,
    other: Array | None,
    epilogue: Epilogue | None = None,
) -> dict[str, Array]:
    """Gives "targets" if there is a `kernel`.

    The `other` array has the targets' shape. It is the epilogue's `dy` or, `transposed`, is `x`,
    and then gives each split's sums for the flipped "taps".
    """
    tile, channels, size = plan.tile, source.shape[-1], in_2d(window.size, 2)
    shape = in_2d((len(source), *(window.image if transposed else window.output), channels))
    lows = (0, *(low for low, _ in window.padding))[-2:]
    lows = tuple(n - 1 - low for n, low in zip(size, lows, strict=True)) if transposed else lows
    *tiles, groups = tile.counts(shape)
    splits = min(plan.splits, math.prod(tiles))

    def depthwise_on_tensor_cores(
        block: Array, warpgroup: Index, refs: Any, out: Any, *shared: Ref
    ) -> None:
        source, kernel, other, epilogue = refs
        threads = Threads(plan.residency.warpgroups, warpgroup)
        split, group = split_index(block, groups)
        first = group * tile.channels
        sources = Planes(tile, size, shared[0], threads)
        others = Planes(tile, (1, 1), shared[-1], threads)
        taps = Bands(tile.channels, size, None if kernel is None else shared[1])

        def regions(i: Index) -> tuple[Region, Region]:
            """Of the split's `i`-th tile: the sources, and the targets' place in `other`."""
            place = unravel(i * splits + split, tiles)
            image, row, column = (n * step for n, step in zip(place, tile.shape, strict=True))
            halo = Region(source, image, row - lows[0], column - lows[1], first)
            return halo, Region(other, image, row, column, first)

        def inputs(i: Index) -> list[tuple[Planes, Region]]:
            pairs = zip((sources, others), regions(i), strict=True)
            return [(into, region) for into, region in pairs if region.ref is not None]

        def prefetch(i: Index) -> None:
            if plan.prefetch:
                planes.prefetch(inputs(i))

        def run_channel(i: Array, halo: Region, own: Region, k: Array, _: None) -> None:
            channel = threads.warp_item(k)
            plane, beside, bias = sources.plane(channel), others.plane(channel), None
            if epilogue and epilogue.bias is not None:
                bias = registers.pack([memory.load(epilogue.bias, first + channel)] * 2)

            def add(tap: Array, value: Array, where: Array) -> None:
                """No other block adds here, and barriers part the tiles, so a sum has one order."""
                index = (split * channels + first + channel) * window.taps + tap
                memory.store(out["taps"], index, value, where=where & (i == 0))
                memory.atomic_add(out["taps"], index, value, where & (i > 0))

            def finish(row: Index, sums: Octet) -> None:
                if epilogue:
                    dy = [None, None] if other is None else beside.load_own(row)
                    sums = [epilogue.apply(z, bias, d) for z, d in zip(sums, dy, strict=True)]
                plane.store(row, sums)

            if "taps" in out:
                diagonals.tap_gradients(halo, plane, own, beside, channel, add)
            if "targets" in out:
                bands.correlate(halo, plane, taps, channel, finish)

        def run_tile(i: Array, _: None) -> None:
            halo, own = regions(i)
            planes.fill(inputs(i), plan.batch)
            prefetch(i + 1)
            threads.barrier()
            count = split_index(jnp.minimum(channels - first, tile.channels), threads.warps)
            loop(count[0], functools.partial(run_channel, i, halo, own), None)
            if "targets" in out:
                threads.barrier()
                sources.drain(own._replace(ref=out["targets"]))
            threads.barrier()

        if kernel is not None:
            prefetch(0)
            taps.fill(threads, Region(kernel, 0, 0, 0, first), flipped=transposed)
        loop(split_index(math.prod(tiles) + splits - 1 - split, splits)[0], run_tile, None)

    out = {}
    if kernel is not None:
        kernel = kernel.reshape(1, *size, channels)
        out["targets"] = jax.ShapeDtypeStruct(shape, source.dtype)
    if transposed and other is not None:
        out["taps"] = jax.ShapeDtypeStruct((splits, channels, *size), jnp.float32)
    source, other = jax.tree.map(lambda a: a.reshape(in_2d(a.shape)), (source, other))
    return grid.run_resident(
        depthwise_on_tensor_cores,
        [(source, kernel, other, epilogue)],
        out,
        blocks=splits * groups,
        scratch=plan.scratch(kernel is not None, other is not None),
        residency=plan.residency,
    )
