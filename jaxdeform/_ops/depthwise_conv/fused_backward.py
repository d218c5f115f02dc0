"""All the gradients of a short 1-D window with an activation, in one kernel that writes no `dz`.

    x, dx   (images, pixels, channels)
    kernel  (taps, 1, channels), with no stride or dilation
    dy      (images, outputs, channels)

A thread owns a few channels of one split of the tiles. A tile is a run of outputs, and the pixel
under the first tap of each. Those pixels also come under the `taps - 1` outputs before the tile,
its halo. The thread recomputes `dz` there too, so that threads exchange nothing. The gradients to
the kernel and the bias count only a tile's own outputs, and XLA adds up the splits.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxdeform._mosaic import grid, memory, registers, warp
from jaxdeform._mosaic.loops import loop
from jaxdeform._mosaic.memory import Ref
from jaxdeform._ops.depthwise_conv import packing
from jaxdeform._ops.depthwise_conv.epilogue import Epilogue
from jaxdeform._ops.depthwise_conv.sliding import Progression
from jaxdeform._ops.depthwise_conv.view import View, add_product
from jaxdeform._runtime.routes import Route
from jaxdeform._shapes.indexing import Index, cdiv, even_size, every, ravel, split_index
from jaxdeform._shapes.window import Window

Sums = dict[str, list[Array]]


@dataclasses.dataclass(frozen=True)
class ThroughActivation(Route):
    name = "through-activation"

    width: int  # a thread's channels
    targets: int  # the most outputs of its tile
    gradient_threads: int


def _every_tap(place: int, tap: int) -> bool:
    return True


def gradients(
    config: ThroughActivation,
    window: Window,
    wanted: Sequence[bool],
    x: Array,
    kernel: Array,
    first_taps: Array | None,
    epilogue: Epilogue,
) -> list[Array | None]:
    """Those that are `wanted` of `dx`, `dkernel` and `dbias`. The last two are float32."""
    (images, pixels, channels), (outputs,), (taps,) = x.shape, window.output, window.size
    width, low, halo = config.width, window.padding[0][0], taps - 1
    # The tiles reach every output and every pixel, whatever the padding adds or cuts off.
    start, end = min(0, low), max(outputs, low + pixels)
    tile = even_size(end - start, config.targets)
    image_tiles, vectors = cdiv(end - start, tile), channels // width
    split_tiles = cdiv(images * image_tiles, cdiv(config.gradient_threads, vectors))
    splits = cdiv(images * image_tiles, split_tiles)
    own = range(halo, halo + tile)  # places count from the start of the halo
    places = range(halo + tile) if wanted[0] else own

    def depthwise_fused_backward(
        thread: Array, x: Ref, kernel: Ref, starts: Ref, epilogue: Epilogue, out: dict[str, Ref]
    ) -> None:
        split, vector = split_index(thread, vectors)
        weights = [
            registers.widen(memory.load(kernel, vector, width, offset=tap * vectors))
            for tap in range(taps)
        ]

        def locate(i: Index) -> tuple[Array, Array]:
            """A split's tiles follow each other, so a halo is what the thread has just read."""
            return split_index(split * split_tiles + i, image_tiles)

        def add_tile(i: Array, sums: Sums, counts: Callable[[int, int], Any] = _every_tap) -> Sums:
            """`counts(place, tap)` says whether that tap reads the place's own sequence."""
            image, index = locate(i)
            first = index * tile + (start - halo)

            def view(ref: Ref, shift: int = 0) -> View:
                axis = Progression(first + shift, 1, ref.shape[1])
                return View(ref, width, image, [axis], vector)

            targets, sources = view(epilogue.dy), view(x, -low)
            source = functools.cache(lambda place: sources.load((place,)))
            zeros = registers.zeros(width)

            def correlate(place: int) -> Array:
                """In the forward kernel's order, so that both passes find the same sign."""
                z = zeros
                for t in range(taps):
                    z = add_product(z, source(place + t), weights[t], counts(place, t))
                return z

            found = epilogue({(place,): correlate(place) for place in places}, vector, view)
            # Outside the output `dy` is zero, but the activation's slope there may be NaN.
            exists = {place: targets.has((place,)) for place in places}
            dz = {place: registers.where(exists[place], found[place,], zeros) for place in places}

            for place in own:
                if "x" in out:
                    dx = dz[place] * weights[0]
                    if (counted := counts(place, 0)) is not True:
                        dx = registers.where(counted, dx, zeros)
                    for t in range(1, taps):
                        dx = add_product(dx, dz[place - t], weights[t], counts(place - t, t))
                    view(out["x"], -low).store((place,), dx)
                if "kernel" in out:
                    real = [every([exists[place], counts(place, t)]) for t in range(taps)]
                    dkernel = [
                        add_product(partial, source(place + t), dz[place], real[t])
                        for t, partial in enumerate(sums["kernel"])
                    ]
                    sums = sums | {"kernel": dkernel}
                if "bias" in out:
                    sums = sums | {"bias": [sums["bias"][0] + dz[place]]}
            return sums

        def starts_in(i: Index) -> Array:
            image, index = locate(i)
            return memory.load(starts, image * image_tiles + index, where=image < images)

        def add_packed_tile(i: Array, state: tuple[Sums, Array]) -> tuple[Sums, Array]:
            """Among masks, ptxas no longer starts a tile's loads together, which doubles its time.

            So only the few tiles in which a sequence starts get them.
            """
            (sums, word), following = state, starts_in(i + 1)

            def counts(place: int, tap: int) -> Any:
                """Whether no sequence starts after the tap's pixel, up to the output's own."""
                return tap == halo or word & (2 ** (halo - tap) - 1) << (place + tap + 1) == 0

            masked = warp.anywhere(word != 0)
            # Each `zero` keeps the compiler from lifting what the branches share out of them.
            sums = loop(1 - masked, lambda zero, sums: add_tile(i + zero, sums), sums)
            sums = loop(masked, lambda zero, sums: add_tile(i + zero, sums, counts), sums)
            return sums, following

        sums = {n: [registers.zeros(width)] * ref.shape[1] for n, ref in out.items() if n != "x"}
        if starts is None:
            sums = loop(split_tiles, add_tile, sums)
        else:
            sums, _ = loop(split_tiles, add_packed_tile, (sums, starts_in(0)))
        for name, rows in sums.items():
            for row, values in enumerate(rows):
                index = ravel((split, row, vector), (splits, len(rows), vectors))
                memory.store(out[name], index, values, where=split < splits)

    types: dict[str, Any] = {
        "x": jax.ShapeDtypeStruct(x.shape, x.dtype),
        "kernel": jax.ShapeDtypeStruct((splits, taps, channels), jnp.float32),
        "bias": jax.ShapeDtypeStruct((splits, 1, channels), jnp.float32),
    }
    out = {name: types[name] for name, asked in zip(types, wanted, strict=False) if asked}
    starts = None  # a word for each tile
    if first_taps is not None:
        firsts = tile * jnp.arange(image_tiles) + (start - 2 * halo)
        starts = packing.starts(window, first_taps, firsts, 2 * halo + tile)
    inputs = x, kernel, starts, epilogue
    out = grid.run(depthwise_fused_backward, inputs, out, threads=splits * vectors)
    return [out.get("x"), *(out[n].sum(0) if n in out else None for n in ("kernel", "bias"))]
