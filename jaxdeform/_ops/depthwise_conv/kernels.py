"""Depthwise convolution and its two gradients, tiled in registers.

    x       (images, *image, channels)
    kernel  (*window, 1, features)
    y, dy   (images, *output, features)

Packed rows also have `first_taps`, as `packing.py` says.

A thread owns a few channels of a tile of pixels. It loads each source pixel once, and adds it to
every accumulator that needs it. For the kernel's gradient it owns those channels of a segment of
the taps, over one split of the tiles; `both_gradients` writes those tiles of `dx` as it goes.
Neighbouring threads own neighbouring channels, and a block has nothing in common but its cache.
"""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdeform._mosaic import grid, registers, warp
from jaxdeform._mosaic.loops import loop, unrolled
from jaxdeform._mosaic.memory import Ref
from jaxdeform._ops.depthwise_conv.epilogue import Epilogue
from jaxdeform._ops.depthwise_conv.packing import Packing
from jaxdeform._ops.depthwise_conv.tiling import InRegisters, Slides
from jaxdeform._ops.depthwise_conv.view import Accumulators, View, add_product
from jaxdeform._runtime.routes import Route
from jaxdeform._shapes.indexing import Index, cdiv, every, split_index, unravel
from jaxdeform._shapes.window import Window


@dataclasses.dataclass(frozen=True)
class BothGradients(Route):
    """One kernel for `dx` and `dkernel`."""

    name = "both-gradients"

    tile: InRegisters


def correlate(
    config: InRegisters,
    window: Window,
    source: Array,
    kernel: Array,
    first_taps: Array | None,
    channels: int,
    transposed: bool,
    epilogue: Epilogue | None = None,
) -> Array:
    """The convolution of `x`, or, `transposed`, the gradient to `x` from `dy`.

    `channels` is the number that `x` has. An `epilogue` takes the sums before they are rounded.
    """
    images, features, width = len(source), kernel.shape[-1], config.width
    tiling, multiplier = Slides.of(config, window, transposed), features // channels
    # An input channel gathers from each of its features, one after another.
    iterations = (*tiling.segments, multiplier if transposed else 1)
    vectors = (channels if transposed else features) // width

    def depthwise_correlate(
        thread: Array,
        source: Ref,
        kernel: Ref,
        first_taps: Ref,
        epilogue: Epilogue | None,
        out: Ref,
    ) -> None:
        index, vector = split_index(thread, vectors)
        image, tile = tiling.unravel_tile(index)

        def add_segment(i: Index, sums: Accumulators) -> Accumulators:
            *segment, copy = unravel(jnp.int32(i), iterations)
            target_indices, source_indices, tap_indices = tiling.indices(tile, segment)
            feature = vector * multiplier + copy if transposed else vector
            channel = feature if transposed else split_index(vector, multiplier)[0]
            sources = View(source, width, image, source_indices, channel)
            taps = View(kernel, width, 0, tap_indices, feature)
            outputs = source_indices if transposed else target_indices
            packing = Packing(first_taps, image, outputs, tap_indices)
            sums, load_tap = dict(sums), functools.cache(taps.load)
            for place, pairs in tiling.products():
                values = sources.load(place)
                for target, tap in pairs:
                    exists = tiling.tap_always_exists(tap) or taps.has(tap)
                    exists = every([exists, packing.counts(place if transposed else target, tap)])
                    sums[target] = add_product(sums[target], values, load_tap(tap), exists)
            return sums

        sums = dict.fromkeys(np.ndindex(tiling.tile), registers.zeros(width))
        if tiling.segments[0] > config.skip_padding_above:
            # Skip the window's rows that lie in the padding for a whole warp.
            live = tiling.slides[0].live_segments(tile[0])
            start, end = (segment * math.prod(iterations[1:]) for segment in live)
            start, end = -warp.reduce_max(-start), warp.reduce_max(end)
            sums = loop(end - start, lambda i, sums: add_segment(start + i, sums), sums)
        else:
            sums = unrolled(math.prod(iterations), add_segment, sums)
        target_indices = tiling.indices(tile, [0] * window.rank)[0]
        if epilogue:
            sums = epilogue(sums, vector, lambda dy: View(dy, width, image, target_indices, vector))
        targets = View(out, width, image, target_indices, vector)
        for target, values in sums.items():
            targets.store(target, values)

    size = window.image if transposed else window.output
    out = jax.ShapeDtypeStruct((images, *size, vectors * width), source.dtype)
    threads = images * math.prod(tiling.tiles) * vectors
    kernel = kernel.reshape(1, *window.size, features)
    inputs = source, kernel, first_taps, epilogue
    return grid.run(depthwise_correlate, inputs, out, threads=threads)


def kernel_gradient(
    config: InRegisters, window: Window, x: Array, first_taps: Array | None, dy: Array
) -> Array:
    """`(*window, features)` in float32."""
    images, features, width = len(x), dy.shape[-1], config.width
    tiling, multiplier = Slides.of(config, window, transposed=False), features // x.shape[-1]
    vectors, tiles = features // width, images * math.prod(tiling.tiles)
    split_threads = math.prod(tiling.segments) * vectors
    split_tiles = cdiv(tiles, cdiv(config.gradient_threads, split_threads))
    splits = cdiv(tiles, split_tiles)

    def depthwise_kernel_gradient(
        thread: Array, x: Ref, first_taps: Ref, dy: Ref, out: Ref
    ) -> None:
        split, *segment, vector = unravel(thread, (splits, *tiling.segments, vectors))
        channel = split_index(vector, multiplier)[0]

        def add_tile(i: Array, sums: Accumulators) -> Accumulators:
            # Splits interleave, so that neighbouring tiles are in the caches at the same time.
            image, tile = tiling.unravel_tile(i * splits + split)
            target_indices, source_indices, tap_indices = tiling.indices(tile, segment)
            packing = Packing(first_taps, image, target_indices, tap_indices)
            targets = View(dy, width, image, target_indices, vector)
            sources = View(x, width, image, source_indices, channel)
            sums, load_target = dict(sums), functools.cache(targets.load)
            for place, pairs in tiling.products():
                values = sources.load(place)
                for target, tap in pairs:
                    exists = tiling.target_always_exists(target) or targets.has(target)
                    exists = every([exists, packing.counts(target, tap)])
                    sums[tap] = add_product(sums[tap], values, load_target(target), exists)
            return sums

        sums = dict.fromkeys(np.ndindex(tiling.segment), registers.zeros(width))
        sums = loop(split_tiles, add_tile, sums)
        taps = View(out, width, split, tiling.indices([split] * window.rank, segment)[2], vector)
        for tap, values in sums.items():
            taps.store(tap, values)

    out = jax.ShapeDtypeStruct((splits, *window.size, features), jnp.float32)
    threads = splits * split_threads
    return grid.run(depthwise_kernel_gradient, (x, first_taps, dy), out, threads=threads).sum(0)


def both_gradients(
    route: BothGradients,
    window: Window,
    x: Array,
    kernel: Array,
    first_taps: Array | None,
    dy: Array,
) -> list[Array]:
    """`dx` and the float32 `dkernel`, for a window of one segment with no stride or multiplier.

    Both pair a pixel of `x` with the same pixels of `dy`, so a thread loads those once for both.
    """
    (images, *_, channels), config, width = x.shape, route.tile, route.tile.width
    tiling = Slides.of(config, window, transposed=True)
    vectors, tiles = channels // width, images * math.prod(tiling.tiles)
    split_tiles = cdiv(tiles, cdiv(config.gradient_threads, vectors))
    splits, segment = cdiv(tiles, split_tiles), [0] * window.rank

    def depthwise_both_gradients(
        thread: Array, x: Ref, kernel: Ref, first_taps: Ref, dy: Ref, out: Any
    ) -> None:
        split, vector = split_index(thread, vectors)
        tap_indices = tiling.indices([split] * window.rank, segment)[2]  # the same for any tile
        taps = View(kernel, width, 0, tap_indices, vector)
        weights = {tap: taps.load(tap) for tap in np.ndindex(window.size)}

        def add_tile(i: Array, dkernel: Accumulators) -> Accumulators:
            image, tile = tiling.unravel_tile(i * splits + split)
            image = jnp.where(split < splits, image, images)
            target_indices, source_indices, _ = tiling.indices(tile, segment)
            sources = View(dy, width, image, source_indices, vector)
            targets = [View(ref, width, image, target_indices, vector) for ref in (x, out[0])]
            packing = Packing(first_taps, image, source_indices, tap_indices)
            dkernel, load_target = dict(dkernel), functools.cache(targets[0].load)
            dx = dict.fromkeys(np.ndindex(tiling.tile), registers.zeros(width))
            for place, pairs in tiling.products():
                values, exists = sources.load(place), sources.has(place)
                for target, tap in pairs:
                    counts = packing.counts(place, tap)
                    dx[target] = add_product(dx[target], values, weights[tap], counts)
                    pixel, counts = load_target(target), every([exists, counts])
                    dkernel[tap] = add_product(dkernel[tap], values, pixel, counts)
            for target, values in dx.items():
                targets[1].store(target, values)
            return dkernel

        dkernel = loop(split_tiles, add_tile, dict.fromkeys(weights, registers.zeros(width)))
        partial = View(out[1], width, split, tap_indices, vector)
        for tap, values in dkernel.items():
            partial.store(tap, values)

    partials = jax.ShapeDtypeStruct((splits, *window.size, channels), jnp.float32)
    out = jax.ShapeDtypeStruct(x.shape, x.dtype), partials
    operands = x, kernel.reshape(1, *window.size, channels), first_taps, dy
    dx, dkernel = grid.run(depthwise_both_gradients, operands, out, threads=splits * vectors)
    return [dx, dkernel.sum(0)]
