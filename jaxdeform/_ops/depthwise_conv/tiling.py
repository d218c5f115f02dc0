"""How a depthwise convolution is cut into a tile of pixels, and segments of taps, for a thread."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence

import numpy as np
from jax import Array

from jaxdeform._ops.depthwise_conv.sliding import Progression, Slide
from jaxdeform._runtime.routes import Route
from jaxdeform._shapes.indexing import Index, Shape, unravel
from jaxdeform._shapes.window import Window


@dataclasses.dataclass(frozen=True)
class InRegisters(Route):
    """A kernel for each of `y`, `dx` and `dkernel`."""

    name = "registers"

    width: int  # a thread's channels
    targets: Shape  # the most pixels of its tile, along each axis
    taps: Shape  # the most taps of a segment, along each axis
    skip_padding_above: int  # segments along the first axis
    gradient_threads: int


@dataclasses.dataclass(frozen=True)
class Slides:
    """A `Slide` for each axis."""

    slides: Sequence[Slide]

    @classmethod
    def of(cls, config: InRegisters, window: Window, transposed: bool) -> "Slides":
        limits = zip(config.targets, config.taps, strict=True)
        return cls([Slide(window, axis, transposed, *limit) for axis, limit in enumerate(limits)])

    tile = property(lambda self: tuple(slide.tile for slide in self.slides))
    tiles = property(lambda self: tuple(slide.tiles for slide in self.slides))
    segment = property(lambda self: tuple(slide.segment for slide in self.slides))
    segments = property(lambda self: tuple(slide.segments for slide in self.slides))

    def unravel_tile(self, index: Array) -> tuple[Array, list[Array]]:
        """An image and a tile. Tiles follow each other down the image, where they overlap most."""
        image, *tile = unravel(index, (-1, *self.tiles[::-1]))
        return image, tile[::-1]

    def indices(
        self, tile: Sequence[Array], segment: Sequence[Index]
    ) -> list[Sequence[Progression]]:
        """Those of the targets, the sources and the taps, each with a progression an axis."""
        return list(zip(*map(Slide.indices, self.slides, tile, segment), strict=True))

    def tap_always_exists(self, tap: Shape) -> bool:
        return all(map(Slide.tap_always_exists, self.slides, tap))

    def target_always_exists(self, target: Shape) -> bool:
        return all(map(Slide.target_always_exists, self.slides, target))

    def products(self) -> Iterator[tuple[Shape, list[tuple[Shape, Shape]]]]:
        """Each source of a tile, in memory order, with the (target, tap) pairs that meet there."""
        strides = [slide.stride for slide in self.slides]

        def source(pair: tuple[Shape, Shape]) -> Shape:
            return tuple(j * s + u for j, u, s in zip(*pair, strides, strict=True))

        pairs = itertools.product(np.ndindex(self.tile), np.ndindex(self.segment))
        by_source = itertools.groupby(sorted(pairs, key=source), source)
        return ((place, list(group)) for place, group in by_source)
