"""Depthwise convolution and its two gradients, tiled in registers.

A lane takes a few channels of a tile of pixels. It reads each source pixel once, and adds it to
every sum of the tile that needs it. Neighbouring lanes take neighbouring channels.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdeform._kernels import lanes
from jaxdeform._kernels.lanes import Ref
from jaxdeform._kernels.sliding import Line, Slide
from jaxdeform._kernels.teams import repeat
from jaxdeform._shapes.indexing import (
    Index,
    Shape,
    cdiv,
    every,
    ravel,
    split_index,
    unravel,
    within,
)
from jaxdeform._shapes.window import Window

# Enough lanes to fill a large GPU. Each one more adds a partial sum of the kernel's gradient.
_GRADIENT_LANES = 2**17


@dataclasses.dataclass(frozen=True)
class Tiling:
    """The most that a lane takes: channels, then targets and taps along the last two axes."""

    width: int
    targets: tuple[int, int]
    taps: tuple[int, int]


def tiling(window: Window) -> Tiling:
    """A lane keeps about 60 sums. Few channels of many pixels share the most reads."""
    if window.rank > 1 and max(window.size[-2:]) <= 3:
        # Bound by memory: unroll both axes. Dilation leaves a tile few pixels that share any.
        return Tiling(2, (4, 8), (3, 3)) if max(window.dilation) == 1 else Tiling(4, (2, 4), (3, 3))
    plain = max(*window.strides, *window.dilation) == 1
    if window.rank > 1 and max(window.size[-2:]) <= 5 and plain:
        return Tiling(2, (4, 4), (5, 5))  # the largest window whose taps fit beside a tile's sums
    # Bound by arithmetic: a row of the window at a time, against as long a row as there is.
    short = cdiv(window.output[-1], window.dilation[-1]) <= 14
    width, targets, taps = (4, 14, 16) if short else (2, 28, 32)
    if window.rank == 1:  # with one row to read, only more warps can hide the wait for it
        targets = min(targets, 16)
    # Under a long stride targets share little, and each would add its own reads to the code.
    return Tiling(width, (1, min(targets, cdiv(2 * targets, window.strides[-1]))), (1, taps))


def correlate(
    window: Window, source: Array, kernel: Array, channels: int, transposed: bool
) -> Array:
    """The convolution of `x`, or, `transposed`, the gradient to `x` from the output's cotangent.

    `channels` is the number that `x` has.
    """
    images, features = len(source), kernel.shape[-1]
    plan = _Plan.of(window, channels, features, transposed)
    # An input channel gathers from each of its features in turn.
    turns = (*plan.segments, plan.multiplier if transposed else 1)
    vectors = (channels if transposed else features) // plan.width

    def depthwise_correlate(lane: Array, source: Ref, kernel: Ref, out: Ref) -> None:
        index, vector = split_index(lane, vectors)
        image, tile = plan.unravel_tile(index)

        def add_segment(turn: Index, sums: dict[Shape, Array]) -> dict[Shape, Array]:
            *segment, copy = unravel(jnp.int32(turn), turns)
            _, sources, taps = plan.lines(tile, segment)
            feature = vector * plan.multiplier + copy if transposed else vector
            channel = feature if transposed else split_index(vector, plan.multiplier)[0]
            pixels = _Grid(source, plan.width, image, sources, channel)
            weights = _Grid(kernel, plan.width, 0, taps, feature)
            sums, weight = dict(sums), functools.cache(weights.take)
            for place, links in plan.links():
                values = pixels.take(place)
                for target, tap in links:
                    exists = plan.tap_always_exists(tap) or weights.has(tap)
                    sums[target] = _add_product(sums[target], values, weight(tap), exists)
            return sums

        sums = dict.fromkeys(np.ndindex(plan.tile), lanes.zeros(plan.width))
        if turns[0] > 2:
            # Skip the window's rows that lie in the padding for a whole warp.
            start, end = (s * math.prod(turns[1:]) for s in plan.slides[0].live_segments(tile[0]))
            start, end = -lanes.longest(-start), lanes.longest(end)
            sums = lanes.loop(end - start, lambda i, sums: add_segment(start + i, sums), sums)
        else:
            sums = repeat(math.prod(turns), add_segment, sums, unroll=1)
        targets = _Grid(out, plan.width, image, plan.lines(tile, [0] * window.rank)[0], vector)
        for target, values in sums.items():
            targets.put(target, values)

    size = window.image if transposed else window.output
    out = jax.ShapeDtypeStruct((images, *size, vectors * plan.width), source.dtype)
    count = images * math.prod(plan.tiles) * vectors
    kernel = kernel.reshape(1, *window.size, features)
    return lanes.run(depthwise_correlate, (source, kernel), out, lanes=count)


def kernel_gradient(window: Window, x: Array, cotangent: Array) -> Array:
    """`(*window, F)` in float32. A lane sums one segment of taps over its share of the tiles."""
    images, features = len(x), cotangent.shape[-1]
    plan = _Plan.of(window, x.shape[-1], features, transposed=False)
    vectors, tiles = features // plan.width, images * math.prod(plan.tiles)
    lanes_a_part = math.prod(plan.segments) * vectors
    turns = cdiv(tiles, cdiv(_GRADIENT_LANES, lanes_a_part))
    parts = cdiv(tiles, turns)

    def depthwise_kernel_gradient(lane: Array, x: Ref, cotangent: Ref, out: Ref) -> None:
        part, *segment, vector = unravel(lane, (parts, *plan.segments, vectors))
        channel = split_index(vector, plan.multiplier)[0]

        def add_tile(turn: Array, sums: dict[Shape, Array]) -> dict[Shape, Array]:
            # Parts interleave, so that neighbouring tiles are in the caches at the same time.
            image, tile = plan.unravel_tile(turn * parts + part)
            targets, sources, _ = plan.lines(tile, segment)
            outputs = _Grid(cotangent, plan.width, image, targets, vector)
            pixels = _Grid(x, plan.width, image, sources, channel)
            sums, incoming = dict(sums), functools.cache(outputs.take)
            for place, links in plan.links():
                values = pixels.take(place)
                for target, tap in links:
                    exists = plan.target_always_exists(target) or outputs.has(target)
                    sums[tap] = _add_product(sums[tap], values, incoming(target), exists)
            return sums

        sums = dict.fromkeys(np.ndindex(plan.segment), lanes.zeros(plan.width))
        sums = lanes.loop(turns, add_tile, sums)
        taps = _Grid(out, plan.width, part, plan.lines([part] * window.rank, segment)[2], vector)
        for tap, values in sums.items():
            taps.put(tap, values)

    out = jax.ShapeDtypeStruct((parts, *window.size, features), jnp.float32)
    count = parts * lanes_a_part
    return lanes.run(depthwise_kernel_gradient, (x, cotangent), out, lanes=count).sum(0)


def _add_product(total: Array, a: Array, b: Array, exists: Any) -> Array:
    """Tiles are rounded up with zeros, but zero times an infinite pixel would not be zero."""
    if exists is True:
        return total + a * b
    return jnp.where(lanes.pack([exists] * total.shape[1]), total + a * b, total)


@dataclasses.dataclass(frozen=True)
class _Plan:
    """A `Slide` for each axis."""

    slides: Sequence[Slide]
    width: int
    multiplier: int

    @classmethod
    def of(cls, window: Window, channels: int, features: int, transposed: bool) -> "_Plan":
        most = tiling(window)
        limits = list(zip((1, *most.targets), (1, *most.taps), strict=True))[-window.rank :]
        slides = [Slide(window, axis, transposed, *limit) for axis, limit in enumerate(limits)]
        # With a multiplier, neighbouring features no longer read neighbouring channels.
        width = math.gcd(most.width, channels) if features == channels else 1
        return cls(slides, width, features // channels)

    tile = property(lambda self: tuple(slide.tile for slide in self.slides))
    tiles = property(lambda self: tuple(slide.tiles for slide in self.slides))
    segment = property(lambda self: tuple(slide.segment for slide in self.slides))
    segments = property(lambda self: tuple(slide.segments for slide in self.slides))

    def unravel_tile(self, index: Array) -> tuple[Array, list[Array]]:
        """An image and a tile. Tiles follow each other down the image, where they overlap most."""
        image, *tile = unravel(index, (-1, *self.tiles[::-1]))
        return image, tile[::-1]

    def lines(self, tile: Sequence[Array], segment: Sequence[Index]) -> list[Sequence[Line]]:
        """The targets, the sources and the taps, each with a line an axis."""
        return list(zip(*map(Slide.lines, self.slides, tile, segment), strict=True))

    def tap_always_exists(self, tap: Shape) -> bool:
        return all(map(Slide.tap_always_exists, self.slides, tap))

    def target_always_exists(self, target: Shape) -> bool:
        return all(map(Slide.target_always_exists, self.slides, target))

    def links(self) -> Iterator[tuple[Shape, list[tuple[Shape, Shape]]]]:
        """Each source of a tile, in memory order, with the (target, tap) pairs that meet there."""
        strides = [slide.stride for slide in self.slides]

        def source(link: tuple[Shape, Shape]) -> Shape:
            return tuple(j * s + u for j, u, s in zip(*link, strides, strict=True))

        links = sorted(
            itertools.product(np.ndindex(self.tile), np.ndindex(self.segment)), key=source
        )
        return ((place, list(group)) for place, group in itertools.groupby(links, source))


class _Grid:
    """A lane's places in an `(images, *axes, channels)` ref, numbered along a line an axis."""

    def __init__(self, ref: Ref, width: int, image: Index, lines: Sequence[Line], vector: Array):
        self._ref, self._width, self._lines = ref, width, lines
        self._shape = (*ref.shape[:-1], ref.shape[-1] // width)
        self._start = ravel((image, *(line.first for line in lines), vector), self._shape)
        self._exists = lanes.zeros(dtype=jnp.int32) + image < ref.shape[0]
        self._within = functools.cache(
            lambda line, i: within(lines[line].first + i * lines[line].step, lines[line].size)
        )

    def has(self, place: Shape) -> Array:
        return every([self._exists, *itertools.starmap(self._within, enumerate(place))])

    def take(self, place: Shape) -> Array:
        return lanes.widen(lanes.take(self._ref, self._start, self._width, **self._at(place)))

    def put(self, place: Shape, values: Array) -> None:
        lanes.put(self._ref, self._start, values, **self._at(place))

    def _at(self, place: Shape) -> dict[str, Any]:
        steps = [i * line.step for i, line in zip(place, self._lines, strict=True)]
        return {"shift": ravel((0, *steps, 0), self._shape), "where": self.has(place)}
